package reactor

import (
	"net"
)

// This file is the graceful ways in which a connection ends.

// Close ends the connection without losing output, and returns at once. From
// now on input is discarded. What was written is sent, with the replies that Go
// still owes, then a FIN; the socket is closed when the peer's EOF comes, or
// once the peer has acknowledged everything and been silent for half a second.
// [WithCloseTimeout] bounds the wait. OnClose tells how it went.
//
// If nothing is queued, Close cancels a dial or handshake that is under way, and
// OnClose gets net.ErrClosed. On a connection that is already closing, Close
// returns net.ErrClosed.
func (c *Conn) Close() error { return c.CloseWithError(nil) }

// CloseWithError is Close, and OnClose gets cause. If the close then fails,
// OnClose gets an error that wraps both.
func (c *Conn) CloseWithError(cause error) error {
	cause = vetted(cause)
	c.mu.Lock()
	defer c.unlock()
	if c.closing() {
		return net.ErrClosed
	}
	c.close(cause)
	return nil
}

// CloseWrite sends what was written, then a FIN, after close_notify under TLS.
// Reading goes on. When the peer's EOF has come too, the connection closes
// itself. If writing has already ended, CloseWrite returns net.ErrClosed.
func (c *Conn) CloseWrite() error {
	c.mu.Lock()
	defer c.unlock()
	if !c.writable() {
		return net.ErrClosed
	}
	c.apply(closeWriteCalled)
	return nil
}

// close begins a graceful close. Only an error turns a Detach into one.
func (c *Conn) close(cause error) {
	if c.stage == closed {
		return
	}
	c.addCause(cause)
	if c.closing() && (c.output != outputDetaching || cause == nil) {
		return
	}
	c.apply(closeCalled)
	switch {
	case c.stage >= established || !c.out.empty():
	case c.stage == handshaking && !c.cfg.secure: // What came before StartTLS is still owed.
		c.giveUpTLS(lostUnseen, nil)
	default:
		c.abortWith(nil)
	}
}

// canSendFIN is false after a loss that a FIN would hide. The watchdog then sends
// a reset, once the peer has all that came before.
func (c *Conn) canSendFIN() bool {
	return (c.output == outputEnding || c.output == outputClosing) && c.flushed() && c.loss != lostUnseen
}

func (c *Conn) canAdvanceClosing() bool { return c.bothEnded() || c.canSendFIN() }

func (c *Conn) advanceClosing() {
	if c.bothEnded() {
		c.close(nil)
	}
	if c.canSendFIN() && c.transport.end() {
		c.send()
	}
	if !c.canSendFIN() {
		return
	}
	// If the peer's FIN has come, closing the socket is next, and that sends ours.
	if c.output == outputEnding || c.input != inputFinished {
		if err := c.sock().closeWrite(); err != nil {
			c.failSocket(err)
		}
	}
	c.apply(finSent)
}
