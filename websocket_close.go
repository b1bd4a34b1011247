package reactor

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"strings"
	"unicode/utf8"
)

// This file is the closing handshake. However a WebSocket's Conn comes to close
// gracefully, it asks farewell for its last output. So there is one close frame, and
// no message can follow it.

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

// Error gives the code and the reason. It quotes the reason, which may be a client's.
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
// waits for the peer's close frame, for at most a second after the peer has ours. The codes 1001
// and 1012 are no fault of the peer, so the messages that it sent before its own close frame still
// reach OnMessage. After any other code they are dropped. On a WebSocket that is already closing it returns net.ErrClosed.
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

// parseClose reads the payload of a client's close frame.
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
func (ws *WebSocket) handleEOF() {
	c := ws.c
	c.mu.Lock()
	defer c.unlock()
	if c.parting() {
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
	c.apply(peerEnded)
	c.take(pendingEOF)
	switch x := ws.ensureExtras(); {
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
