package reactor

// This file is a connection's last visit.

// finished reports whether there is nothing left to wait for. A graceful close
// lingers, because closing a socket that still has input to come would make the
// kernel reset it and drop the output that the peer has not acknowledged.
func (c *Conn) finished() bool {
	switch {
	case c.stage >= broken:
		return c.stage == aborted
	case c.output == outputLingering:
		return c.input == inputFinished || c.watchdog.foundQuiet()
	}
	return c.output == outputDetaching && c.flushed()
}

// finish closes the socket, releases mu and calls OnClose.
func (c *Conn) finish() {
	var handOver func()
	if c.output == outputDetaching && c.stage == established {
		handOver = c.takeForDetach()
	}
	c.apply(socketClosed)
	if c.sock() != noSocket {
		c.ch.SetInterest(0) // Or a duplicate of the descriptor would keep it in the poller's set.
		c.closeSocket()
	}
	l, err, source, onClose := c.ch.loop, c.cause(), c.cfg.source, c.handler.OnClose
	inGroups := c.groups != nil
	c.release()
	c.unlock()

	if inGroups {
		c.leaveGroups()
	}
	l.counters.countClose(err)
	if source != nil {
		source.connClosed()
	}
	if onClose != nil {
		l.callback(c.RemoteAddr(), func() { l.cfg.contain(c.peer, func() { onClose(c, err) }) })
	}
	if handOver != nil {
		go handOver()
	}
	c.ch.Close() // This comes last, since Shutdown waits for it.
}

// closeSocket leaves the socket to Control, if that is using it.
func (c *Conn) closeSocket() {
	if c.extras != nil && c.extras.controls > 0 {
		return
	}
	if reset := c.loss == lostUnseen; reset || c.exposed {
		c.sock().resetOnClose(reset) // SO_LINGER would make close block or drop output.
	}
	c.sock().closeQuickly()
}

// release lets go of all that a closed connection holds or is held by.
func (c *Conn) release() {
	c.in, c.setup, c.handler = nil, nil, Handler{}
	c.stopWatchdog()
	c.transport.stop()
	c.transport.wire().clear()
	c.recount()
	c.chargeInput()
	if x := c.extras; x != nil {
		x.detached = nil
		x.timers.stop(c.ch.loop)
		c.cancelWork()
		if x.work != nil {
			x.work.awaited = fifo[*awaitJob]{}
		}
		c.leaveFlowControl()
	}
}
