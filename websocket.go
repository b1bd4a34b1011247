package reactor

import (
	"bytes"
	"errors"
	"sync"
	"time"
	"unicode/utf8"
	"unique"
)

// This file is a WebSocket's public face, and how messages are written. The WebSocket
// files are a layer above Conn and Group. They reach inside a Conn only through
// conn_protocol.go.

// A WebSocket is the server's end of a connection that speaks RFC 6455. [Loop.Upgrade] makes
// one. Its methods are safe from any goroutine, and none of them blocks.
type WebSocket struct {
	// Fixed.
	c     *Conn
	terms unique.Handle[webSocketTerms]

	// Loop only. An idle subscriber holds all this, so it is kept small.
	onMessage  func(*WebSocket, Message) error
	onDrain    func(*WebSocket) error
	onClose    func(*WebSocket, error)
	reader     messageReader
	peerClosed bool         // The client's close frame has come.
	inflater   *inflater    // nil unless a message is being inflated
	pongs      *pongBacklog // nil unless the client has pinged a congested connection
	heartbeat  heartbeat
}

// webSocketTerms are what the options and the handshake have settled. WebSockets with the
// same terms share one copy.
type webSocketTerms struct {
	subprotocol  string
	compress     bool // The client has agreed to permessage-deflate.
	messageLimit int
	heartbeat    time.Duration // 0 if there is none
}

// A WebSocketHandler is a WebSocket's callbacks. Any may be nil. As with a [Handler],
// they run one at a time on the connection's loop and must not block.
//
// A callback's error closes the WebSocket with code 1011, and the error's text is never
// sent. If the error is or wraps a [*CloseError], its code and reason are sent instead.
// The same holds for the then callback of [Conn.Await]. A panic is logged and aborts
// this connection alone.
type WebSocketHandler struct {
	_ struct{} // Fields may be added. This comes first, because as the last field it would take a word.

	// OnMessage gets each message when it is whole, inflated and, if it is text, known to be
	// UTF-8. m.Data is valid only until OnMessage returns, so copy what you keep. If OnMessage
	// is nil, messages are checked and discarded.
	OnMessage func(ws *WebSocket, m Message) error

	// OnDrain says that the connection is no longer congested; see [Conn.Congested].
	OnDrain func(ws *WebSocket) error

	// OnShutdown says that [Reactor.Shutdown] or [Reactor.Drain] is waiting for ws to
	// close. If it is nil, the WebSocket is closed with code 1001.
	OnShutdown func(ws *WebSocket) error

	// OnClose comes exactly once and last. err describes the first close frame, whichever
	// side sent it: it is nil for 1000, 1001 or no code, and for any other code errors.As
	// finds a [*CloseError] in it. If a callback's error was the reason, errors.Is finds
	// that too.
	//
	// If there was no close frame, or we closed first and output was lost, err says why: it is
	// [ErrHeartbeat], io.ErrUnexpectedEOF, or what a [Handler]'s OnClose would get. A client that
	// closes first need not read what was still queued for it, and err does not report that.
	OnClose func(ws *WebSocket, err error)
}

// A Message is one WebSocket message.
type Message struct {
	_    struct{} // Fields may be added.
	Data []byte
	Text bool // Data is UTF-8 text, which a browser gets as a string. Otherwise it is binary.
}

// AppendFrame appends m to b as one uncompressed frame, which any client accepts. The
// frame can be kept in a history and passed to [Conn.Write] or [Conn.WriteShared], or
// be the reply of [Conn.Go]. AppendFrame does not check that text is UTF-8.
func (m Message) AppendFrame(b []byte) []byte { return appendFrame(b, m.opcode(), m.Data) }

func (m Message) opcode() opcode {
	if m.Text {
		return opText
	}
	return opBinary
}

var errNotUTF8 = errors.New("the text is not UTF-8")

func (m Message) check() error {
	if m.Text && !utf8.Valid(m.Data) {
		return errNotUTF8
	}
	return nil
}

// Conn returns the connection beneath ws, for groups, timers, pauses, Await and options.
// Whatever is written to it must be whole frames; see [Message.AppendFrame]. Its Close sends a
// close frame. So does its CloseWithError, with the code that the same error would get from a
// callback. Do not call its SetHandler, StartTLS or Detach.
func (ws *WebSocket) Conn() *Conn { return ws.c }

// Subprotocol returns the subprotocol that was agreed, or "". See [WithSubprotocols].
func (ws *WebSocket) Subprotocol() string { return ws.terms.Value().subprotocol }

// Write sends m as [Conn.Write] would: whole, in order, without blocking and without
// keeping m.Data. Text that is not UTF-8 is an error, and nothing is sent. Once a close
// frame has been queued, the error is net.ErrClosed.
func (ws *WebSocket) Write(m Message) error {
	if err := m.check(); err != nil {
		return opError("Write", err)
	}
	if len(m.Data) >= smallestCompressed && ws.terms.Value().compress {
		d := deflaters.Get().(*deflater)
		defer deflaters.Put(d)
		if frame := d.frame(m); frame != nil {
			_, err := ws.c.Write(frame)
			return err
		}
	}
	return ws.writeFrame(m.opcode(), m.Data)
}

// largestJoined is the largest payload that is copied behind its header, so that the
// connection gets one piece. For a larger one, the copy costs more than a second piece.
const largestJoined = 16 << 10

var frameBuffers = sync.Pool{New: func() any { return new([]byte) }}

func (ws *WebSocket) writeFrame(op opcode, payload []byte) (err error) {
	buf := frameBuffers.Get().(*[]byte)
	if len(payload) <= largestJoined {
		*buf = appendFrame((*buf)[:0], op, payload)
		_, err = ws.c.Write(*buf)
	} else {
		*buf = appendHeader((*buf)[:0], finalBit|byte(op), len(payload))
		_, err = ws.c.Writev(*buf, payload)
	}
	frameBuffers.Put(buf)
	return err
}

// WriteMessage is [Group.Write] for members that are WebSockets. It frames m once. If any
// member has agreed to compression, it also compresses m once, on the caller's goroutine;
// the other members get the plain frame. Text that is not UTF-8 is an error.
func (g *Group) WriteMessage(m Message) error {
	return opError("WriteMessage", g.publishMessage(m, nil))
}

// WriteMessageIf is [Group.WriteMessage] for the members for which want returns true, as
// with [Group.WriteIf].
func (g *Group) WriteMessageIf(m Message, want func(*Conn) bool) error {
	if want == nil {
		return errNoFunc
	}
	return opError("WriteMessageIf", g.publishMessage(m, want))
}

func (g *Group) publishMessage(m Message, want func(*Conn) bool) error {
	if err := m.check(); err != nil {
		return err
	}
	var compressed func() []byte
	if len(m.Data) >= smallestCompressed {
		compressed = func() []byte {
			d := deflaters.Get().(*deflater)
			defer deflaters.Put(d)
			return bytes.Clone(d.frame(m))
		}
	}
	buf := frameBuffers.Get().(*[]byte)
	*buf = m.AppendFrame((*buf)[:0])
	g.publish(*buf, compressed, want)
	if cap(*buf) <= largestPooled {
		frameBuffers.Put(buf)
	}
	return nil
}

// largestPooled keeps one huge message from leaving a huge buffer in a pool.
const largestPooled = 2 << 20

// start takes the user's callbacks, and returns the ones for the connection.
func (ws *WebSocket) start(h WebSocketHandler) Handler {
	ws.onMessage, ws.onDrain, ws.onClose = h.OnMessage, h.OnDrain, h.OnClose
	ws.startHeartbeat()
	forConn := Handler{OnData: ws.handleData, OnEOF: endWithoutCloseFrame, OnDrain: ws.handleDrain, OnClose: ws.handleClose}
	if onShutdown := h.OnShutdown; onShutdown != nil {
		forConn.OnShutdown = func(*Conn) error { return onShutdown(ws) }
	}
	return forConn
}

func (ws *WebSocket) handleDrain(*Conn) error {
	ws.sendOwedPong()
	if ws.onDrain == nil {
		return nil
	}
	return ws.onDrain(ws)
}

func (ws *WebSocket) handleClose(_ *Conn, err error) {
	ws.stopHeartbeat()
	ws.releaseInflater()
	if ws.peerClosed { // A client that has sent its close frame may hang up without waiting for our answer.
		frame, _ := errors.AsType[*CloseError](err)
		err = frame.unlessNormal()
	}
	onClose := ws.onClose
	ws.onMessage, ws.onDrain, ws.onClose, ws.pongs = nil, nil, nil, nil
	if onClose != nil {
		onClose(ws, err)
	}
}
