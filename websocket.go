package reactor

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"strings"
	"unicode/utf8"
	"unique"
	"unsafe"
)

// This file has a WebSocket's methods and callbacks, its implementation of protocol, and its
// closing handshake.

// A WebSocket is one end of a connection that speaks RFC 6455. [Loop.Upgrade] makes a server's, and
// [Loop.DialWebSocket] a client's. Its methods are safe from any goroutine, and none of them blocks.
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
	pongs  pongBacklog
	held   *heldMessage // or nil
	window []byte       // the end of the inflated messages, if the terms call for it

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
	// OnMessage still gets the messages that the peer sent before its own close frame, unless
	// the peer has first fallen silent; see [WebSocket.Close].
	OnShutdown func(ws *WebSocket) error

	// OnClose comes exactly once and last. err describes the first close frame, whichever
	// side sent it: it is nil for 1000, 1001 or no code, and for any other code errors.As
	// finds a [*CloseError] in it. If a callback's error was the reason, errors.Is finds
	// that too.
	//
	// If there was no close frame, or we closed first and output or half of a last message was lost,
	// err says why: it is [ErrHeartbeat], io.ErrUnexpectedEOF, or what a [Handler]'s OnClose would get.
	// err does not report what the peer chose to give up: the output that was still queued when it
	// closed first, or a message that it broke off with a close frame.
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
	OnEOF:  func(c *Conn, in *Buffer) error { c.protocol.(*WebSocket).handleEOF(in); return nil },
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

func (ws *WebSocket) midMessage(in *Buffer) bool {
	return ws.reader.op != opContinuation || in != nil && in.Len() > 0 && !opcode(in.Bytes()[0]&opcodeBits).isControl()
}

func (ws *WebSocket) heldInput() (size int64) {
	if x := ws.extras; x != nil {
		if size = int64(cap(x.window)); x.held != nil {
			size += int64(unsafe.Sizeof(*x.held)) + x.held.size
		}
	}
	return size
}

func (ws *WebSocket) end(err error) error {
	x := ws.extras
	if x == nil {
		return err
	}
	x.held.drop()
	if x.held, x.window = nil, nil; x.hasVerdict {
		return x.verdict
	}
	return err
}

// However a WebSocket's Conn comes to close gracefully, it asks farewell for its last output. So
// the closing handshake has one close frame from us, and no message can follow it.

// The close codes that this package sends by itself.
const (
	closeNormal        = 1000
	closeGoingAway     = 1001
	closeProtocolError = 1002
	closeBadData       = 1007
	closeTooBig        = 1009
	closeInternalError = 1011
	closeRestarting    = 1012 // This one is sent only by a user.
)

const maxCloseReason = maxShortLength - 2

// A CloseError holds the code and reason of a close frame. Use it as a pointer. OnClose gets a
// *CloseError for any code but 1000 and 1001, whichever side sent the frame.
//
// A callback can return a *CloseError to close with that code and reason. A code that
// [WebSocket.Close] would refuse is then sent as 1011, and a long reason is cut short.
type CloseError struct {
	_      struct{} // Fields may be added.
	Code   int
	Reason string
}

// Error gives the code and the reason. It quotes the reason, which may be the peer's.
func (e *CloseError) Error() string {
	if e.Reason == "" {
		return fmt.Sprintf("reactor: WebSocket closed with code %d", e.Code)
	}
	return fmt.Sprintf("reactor: WebSocket closed with code %d: %q", e.Code, e.Reason)
}

// unlessNormal returns what OnClose gets after this close frame.
func (e *CloseError) unlessNormal() error {
	if e == nil || e.Code == closeNormal || e.Code == closeGoingAway {
		return nil
	}
	return e
}

func protocolError(reason string) error { return &CloseError{Code: closeProtocolError, Reason: reason} }

func badText() error { return &CloseError{Code: closeBadData, Reason: errNotUTF8.Error()} }

func tooBig(limit int) error {
	return &CloseError{Code: closeTooBig, Reason: fmt.Sprintf("the message is over %d bytes", limit)}
}

// isCloseCode reports whether a close frame may carry code. The codes from 1004 to 1006,
// and 1015, are only for reporting within a program.
func isCloseCode(code int) bool {
	return code >= 1000 && code <= 1003 || code >= 1007 && code <= 1014 || code >= 3000 && code <= 4999
}

// Close sends a close frame behind all that was written, and closes the connection as
// [Conn.Close] does. No message follows the frame, from any goroutine or Group. The FIN
// waits for the peer's close frame, for at most a second after the peer has ours, not counting the
// time for which its messages wait for your work. The codes 1001
// and 1012 are no fault of the peer, so the messages that it sent before its own close frame still
// reach OnMessage. After any other code they are dropped, as they are, with an error, if a
// [Conn.PauseRead] outlasts that second. With those two codes, a peer that has not answered is heard
// after the FIN too, until it has been silent for half a second. In the middle of a message it has the
// whole close timeout, and OnClose gets an error if the rest does not come. Under TLS, a message begins
// with its first whole record. A peer that falls silent within that record is not waited for, but
// OnClose gets an error, unless the connection is bridged.
//
// On a WebSocket that is already closing, Close returns net.ErrClosed and sends nothing. A code
// other than 1000, 1001 and 1012 then still keeps any further message from OnMessage.
//
// The code is 1000 to 1003, 1007 to 1014, or 3000 to 4999, and the reason is at most 123
// bytes of UTF-8. Anything else is an error, and the WebSocket stays open.
func (ws *WebSocket) Close(code int, reason string) error {
	switch {
	case !isCloseCode(code):
		return opError("Close", fmt.Errorf("%d is not a code that can be sent", code))
	case len(reason) > maxCloseReason || !utf8.ValidString(reason):
		return opError("Close", fmt.Errorf("the reason must be at most %d bytes of UTF-8", maxCloseReason))
	}
	return ws.c.CloseWithError(&CloseError{Code: code, Reason: reason})
}

// parseClose reads the payload of the peer's close frame.
func parseClose(payload []byte) (*CloseError, error) {
	switch {
	case len(payload) == 0:
		return &CloseError{Code: closeNormal}, nil
	case len(payload) == 1 || !isCloseCode(int(binary.BigEndian.Uint16(payload))):
		return nil, protocolError("the close code is not valid")
	case !utf8.Valid(payload[2:]):
		return nil, badText()
	}
	return &CloseError{Code: int(binary.BigEndian.Uint16(payload)), Reason: string(payload[2:])}, nil
}

func (*WebSocket) farewell(cause error, stopping bool) (frame []byte, next change, forOnClose error) {
	if cause == errNoCloseFrame { // No code would fit.
		return nil, closeCalled, cause
	}
	sent, chosen := errors.AsType[*CloseError](cause)
	switch {
	case cause == nil && stopping:
		sent = &CloseError{Code: closeGoingAway}
	case cause == nil:
		sent = &CloseError{Code: closeNormal}
	case !chosen || sent == nil || !isCloseCode(sent.Code):
		sent = &CloseError{Code: closeInternalError}
		forOnClose = fromCallback{sent, cause}
	case sent.unlessNormal() != nil:
		forOnClose = cause
	}
	reason := strings.ToValidUTF8(sent.Reason[:min(len(sent.Reason), maxCloseReason)], "")
	payload := append(binary.BigEndian.AppendUint16(nil, uint16(sent.Code)), reason...)
	if next = answerAwaited; sent.Code == closeGoingAway || sent.Code == closeRestarting {
		next = partingBegun
	}
	return appendFrame(nil, opClose, payload), next, forOnClose
}

// A fromCallback is the close frame that was sent, and the error that led to it.
type fromCallback struct {
	sent  *CloseError
	cause error
}

func (e fromCallback) Error() string   { return fmt.Sprintf("%v: %v", e.sent, e.cause) }
func (e fromCallback) Unwrap() []error { return []error{e.sent, e.cause} }

var errNoCloseFrame = fmt.Errorf("reactor: the WebSocket ended with no close frame: %w", io.ErrUnexpectedEOF)

// handleEOF ends a WebSocket whose peer has sent no close frame.
func (ws *WebSocket) handleEOF(in *Buffer) {
	c := ws.c
	c.mu.Lock()
	defer c.unlock()
	if c.parting() && !ws.midMessage(in) {
		c.close(nil)
	} else {
		c.close(errNoCloseFrame)
	}
}

// handleCloseFrame answers the peer's close frame, unless that is itself the answer to ours.
func (ws *WebSocket) handleCloseFrame(payload []byte) {
	frame, err := parseClose(payload)
	c := ws.c
	c.mu.Lock()
	defer c.unlock()
	if c.stage >= aborted { // The messages before this frame were dropped.
		return
	}
	c.traits |= peerClosed
	c.apply(peerEnded)
	c.take(pendingEOF)
	switch x := ws.ensureExtras(); {
	case c.traits&saidAll != 0: // The reset came after this frame, so it ends nothing.
		x.hasVerdict, x.verdict = true, c.causeBeforeLast()
		c.close(nil)
	case c.output != outputOpen:
		x.hasVerdict, x.verdict = c.out.flushed(), c.cause()
		c.close(nil)
	case err != nil:
		c.close(err)
	default:
		x.hasVerdict, x.verdict = true, frame.unlessNormal()
		c.cancelContext(frame)
		c.close(frame) // The answer repeats the peer's code.
	}
}
