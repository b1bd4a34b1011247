package reactor

import (
	"errors"
	"fmt"
	"net"
)

// Close ends the connection without losing output, and returns at once. From
// now on input is discarded. What was written is sent, with the replies that Go
// still owes, then a FIN; the socket is closed when the peer's EOF comes, or
// once the peer has acknowledged everything and been silent for half a second.
// [WithCloseTimeout] bounds the wait. OnClose tells how it went.
//
// If nothing is queued, Close cancels a dial or first handshake that is under
// way, and OnClose gets net.ErrClosed. On a connection that is already closing,
// Close returns net.ErrClosed.
func (c *Conn) Close() error { return c.CloseWithError(nil) }

// CloseWithError is Close, and OnClose gets cause. If the close then fails,
// OnClose gets an error that wraps both.
func (c *Conn) CloseWithError(cause error) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closing() {
		return net.ErrClosed
	}
	c.addCause(cause)
	c.beginClose()
	return nil
}

// CloseWrite sends what was written, then a FIN, after close_notify under TLS.
// Reading goes on. When the peer's EOF has come too, the connection closes
// itself. If writing has already ended, CloseWrite returns net.ErrClosed.
func (c *Conn) CloseWrite() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.setOutput(outputEnding)
}

// Abort drops the queued output and resets the connection, even one that is
// closing. OnClose gets cause, or net.ErrClosed if there is no other.
func (c *Conn) Abort(cause error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.drop(cause)
}

// Detach takes the connection off its loop, and returns at once. Reading stops
// and queued output is sent, within the close timeout. Then OnClose gets nil,
// and f is called on a goroutine of its own with a blocking *net.TCPConn or
// *net.UnixConn, which f must close, and the input that OnData had not consumed.
// If the connection fails first, OnClose gets the error and f is not called.
//
// A TLS connection cannot be detached: the error is errors.ErrUnsupported.
func (c *Conn) Detach(f func(nc net.Conn, unread []byte)) error {
	if f == nil {
		return errNoFunc
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.writable() && c.underTLS() {
		return opError("Detach under TLS", errors.ErrUnsupported)
	}
	err := c.setOutput(outputDetaching)
	if err == nil {
		c.extra().detached = f
	}
	return err
}

// takeForDetach returns the call of the user's function, or nil after a failure.
func (c *Conn) takeForDetach() func() {
	nc, err := c.sock.netConn()
	if err != nil {
		c.drop(err)
		return nil
	}
	f, unread := c.rare.detached, []byte(nil)
	if c.in != nil {
		unread = c.in.Bytes()
	}
	return func() { f(nc, unread) }
}

func (c *Conn) cause() error {
	if c.rare == nil {
		return nil
	}
	return c.rare.err
}

// addCause keeps the first reason for closing, and what went wrong after it.
func (c *Conn) addCause(err error) {
	switch first := c.cause(); {
	case err == nil || errors.Is(first, err):
	case first == nil:
		c.extra().err = err
	default:
		c.rare.err = fmt.Errorf("%w; then %w", first, err)
	}
}

// release lets go of all that a closed connection holds or is held by.
func (c *Conn) release() {
	c.in = nil
	c.watchdog.stop()
	if x := c.rare; x != nil {
		x.timers.stop(c.ch.loop)
		if x.cancel != nil {
			x.cancel()
		}
		c.leaveFlowControl()
	}
}
