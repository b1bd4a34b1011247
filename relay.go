package reactor

import (
	"cmp"
	"fmt"
	"net"
	"time"
)

// Relay returns src's handler for one direction of a proxy, which sets up the other
// with Relay(dst, src). It may also be given to [Conn.SetHandler], after some input
// was inspected. The two may be on any loops, and under TLS or not.
//
// Relay throttles src by dst, so a stalled relay holds only dst's watermarks. The
// end of src's input becomes dst's CloseWrite, and each closes itself when both
// directions have ended. If src fails, dst gets half a second to deliver what came
// before, and is then reset; its OnClose gets an error that wraps src's. A dst that
// has closed ends src in the same way. At Shutdown or Drain the relay carries on.
//
// Between plain sockets, bulk data goes by splice(2). It then bypasses OnData, but
// is counted in Stats. That takes one pipe for each loop, and none for a connection.
func Relay(src, dst *Conn) Handler {
	src.ThrottleBy(dst)
	// An error from dst is never returned. That would close src gracefully, and its
	// peer would think that all was well.
	return Handler{
		OnOpen: func(*Conn) error {
			if closing, _, cause := dst.ending(); closing {
				src.resetAfterOutput(cause)
			}
			return nil
		},
		OnData: func(_ *Conn, in *Buffer) error {
			if n, err := in.WriteTo(dst); err != nil {
				in.Reset()
				src.endWithout(dst)
			} else if n >= largeWrite {
				src.spliceTo(dst)
			}
			return nil
		},
		OnEOF:      func(*Conn, *Buffer) error { dst.CloseWrite(); return nil },
		OnShutdown: func(*Conn) error { return nil },
		OnClose: func(_ *Conn, err error) {
			if err == nil {
				dst.CloseWrite() // src may have been closed before its EOF.
			} else {
				dst.resetAfterOutput(err)
			}
		},
	}
}

// relayGrace is how long a reset waits for the output before it.
const relayGrace = 500 * time.Millisecond

// The functions here take mu.

// endWithout ends a source whose input dst has refused.
func (c *Conn) endWithout(dst *Conn) {
	_, failed, cause := dst.ending()
	if !failed {
		c.resetAfterOutput(cause)
		return
	}
	// What dst's peer said last may be on its way to c. If so, dst's OnClose follows it.
	c.PauseRead()
	c.AfterFunc(relayGrace, func() { c.resetAfterOutput(cause) })
}

func (c *Conn) resetAfterOutput(otherSide error) {
	cause := fmt.Errorf("reactor: relay: the other side ended: %w", cmp.Or(otherSide, net.ErrClosed))
	c.mu.Lock()
	open := c.stage < broken && c.loss != lostUnseen
	if open {
		c.close(cause)
		c.loss = lostUnseen
	}
	c.unlock()
	if open {
		c.AfterFunc(relayGrace, func() { c.Abort(nil) })
	}
}
