package reactor

import (
	"unique"
)

// This file is a WebSocket's public face, and its part as the protocol of a Conn.

// A WebSocket is one end of a connection that speaks RFC 6455. [Loop.Upgrade] makes a server's,
// and [Loop.DialWebSocket] a client's. Its methods are safe from any goroutine, and none of them blocks.
type WebSocket struct {
	// Fixed.
	c     *Conn
	terms unique.Handle[webSocketTerms]

	// Loop only. An idle subscriber holds all this, so it is kept small.
	onMessage func(*WebSocket, Message) error
	onDrain   func(*WebSocket) error
	onClose   func(*WebSocket, error)
	reader    messageReader

	extras *webSocketExtras // nil until it is needed; guarded by c.mu
}

// webSocketExtras is what most WebSockets need only at their end, if at all.
type webSocketExtras struct {
	pongs     pongBacklog
	inflation *inflation // nil unless a message is being inflated off the loop
	window    []byte     // the end of the inflated messages, if the terms call for it

	// Once the peer's close frame has come, a failure of the socket loses nothing that matters.
	hasVerdict bool
	verdict    error // for OnClose
}

func (ws *WebSocket) ensureExtras() *webSocketExtras {
	if ws.extras == nil {
		ws.extras = new(webSocketExtras)
	}
	return ws.extras
}

// webSocketTerms are what the options and the handshake have settled. WebSockets with the
// same terms share one copy.
type webSocketTerms struct {
	subprotocol  string
	compress     bool // Both sides have agreed to permessage-deflate.
	keepsWindow  bool // The server's messages may refer to its earlier ones.
	form         form
	messageLimit int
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
	// close. If it is nil, the WebSocket is closed with code 1001. After that code or 1012,
	// OnMessage still gets the messages that the peer sent before its own close frame.
	OnShutdown func(ws *WebSocket) error

	// OnClose comes exactly once and last. err describes the first close frame, whichever
	// side sent it: it is nil for 1000, 1001 or no code, and for any other code errors.As
	// finds a [*CloseError] in it. If a callback's error was the reason, errors.Is finds
	// that too.
	//
	// If there was no close frame, or we closed first and output was lost, err says why: it is
	// [ErrHeartbeat], io.ErrUnexpectedEOF, or what a [Handler]'s OnClose would get. A peer that
	// closes first need not read what was still queued for it, and err does not report that.
	OnClose func(ws *WebSocket, err error)
}

// Conn returns the connection beneath ws, for groups, timers, pauses, Await and options. It keeps
// the protocol whole: it takes only whole frames, and refuses calls such as Detach. Its Close sends
// a close frame. So does its CloseWithError, with the code that the same error would get from a
// callback.
func (ws *WebSocket) Conn() *Conn { return ws.c }

// Subprotocol returns the subprotocol that was agreed, or "". See [WithSubprotocols].
func (ws *WebSocket) Subprotocol() string { return ws.terms.Value().subprotocol }

// Write sends m as [Conn.Write] would: whole, in order, without blocking and without
// keeping m.Data. Text that is not UTF-8 is an error, and nothing is sent. Once a close
// frame has been queued, the error is net.ErrClosed.
func (ws *WebSocket) Write(m Message) error { return ws.c.WriteMessage(m) }

// start calls the user's setup, and returns the callbacks for the connection.
func (ws *WebSocket) start(c *Conn, setup func(*WebSocket) WebSocketHandler) Handler {
	ws.c = c
	h := setup(ws)
	ws.onMessage, ws.onDrain, ws.onClose = h.OnMessage, h.OnDrain, h.OnClose
	forConn := webSocketCallbacks
	if onShutdown := h.OnShutdown; onShutdown != nil {
		forConn.OnShutdown = func(*Conn) error { return onShutdown(ws) }
	}
	return forConn
}

// webSocketCallbacks find their WebSocket through the Conn, so that it needs no closures.
var webSocketCallbacks = Handler{
	OnData: func(c *Conn, in *Buffer) error { return c.protocol.(*WebSocket).handleData(in) },
	OnEOF:  func(c *Conn, _ *Buffer) error { c.protocol.(*WebSocket).handleEOF(); return nil },
	OnDrain: func(c *Conn) error {
		ws := c.protocol.(*WebSocket)
		if ws.sendOwedPong(); ws.onDrain == nil {
			return nil
		}
		return ws.onDrain(ws)
	},
	OnClose: func(c *Conn, err error) {
		ws := c.protocol.(*WebSocket)
		onClose := ws.onClose
		if ws.onMessage, ws.onDrain, ws.onClose = nil, nil, nil; onClose != nil {
			onClose(ws, err)
		}
	},
}

// These methods implement protocol, together with skim, roomAhead and farewell.

func (ws *WebSocket) form() form { return ws.terms.Value().form }

var pingFrame = appendFrame(nil, opPing, nil)

func (ws *WebSocket) keepAlive() (output []byte, answered bool) { return pingFrame, true }

func (ws *WebSocket) heldInput() (size int64) {
	if x := ws.extras; x != nil {
		if size = int64(cap(x.window)); x.inflation != nil {
			size += x.inflation.held
		}
	}
	return size
}

func (ws *WebSocket) end(err error) error {
	x := ws.extras
	if x == nil {
		return err
	}
	x.inflation.cancel()
	if x.inflation = nil; x.hasVerdict && !isPanic(err) {
		return x.verdict
	}
	return err
}
