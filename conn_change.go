package reactor

import "net"

// This file changes what a connection was set up with.

// SetHandler replaces the connection's callbacks, for a protocol that gives way to
// another. It takes effect when the current callback returns, and [Frames] stops
// there. Called during setup, it wins over what setup returns.
//
// The new handler hears of what it missed: OnOpen once the connection is
// established, which after StartTLS is when the handshake is done; then the input
// that was left; then OnEOF and OnShutdown, if those have come. Only the last
// handler gets OnClose. Pauses, sinks, timers and groups stay as they are.
func (c *Conn) SetHandler(h Handler) {
	c.mu.Lock()
	defer c.unlock()
	if c.stage == closed {
		return
	}
	c.handler = h
	c.stopSplicing()
	c.pending |= pendingOpen | pendingHandler
	if c.input == inputEnded || c.input == inputFinished {
		c.pending |= pendingEOF
	}
	if c.stopping {
		c.pending |= pendingShutdown
	}
	c.offerAgain()
}

// SetOptions changes this connection's timeouts, watermarks and limits, as after a
// login: it takes WithIdleTimeout, WithReadTimeout, WithOpenTimeout,
// WithCloseTimeout, WithWatermarks, WithInputLimit, WithOutputLimit and
// WithMaxInFlight. All timeouts then count from this call, though package net, if it
// is dialling a name or with [WithDialer], gets no longer than it had. After an error
// nothing has changed.
func (c *Conn) SetOptions(opts ...SocketOption) error {
	c.mu.Lock()
	defer c.unlock()
	cfg := &socketConfig{connConfig: *c.cfg}
	if err := cfg.applyAll(bySetOptions, opts); err != nil {
		return opError("SetOptions", err)
	}
	if c.stage >= aborted {
		return net.ErrClosed
	}
	c.cfg = c.ch.loop.configs.share(&cfg.connConfig)
	c.setPause(pausedForWork, c.inFlight() >= c.cfg.maxInFlight)
	c.recount()
	c.restartWatchdog()
	return nil
}
