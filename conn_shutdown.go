package reactor

// This file is how Drain and Shutdown ask a connection to finish.

// shutdown and abort are how the loop ends a connection. They take mu.

func (c *Conn) shutdown() {
	c.mu.Lock()
	defer c.unlock()
	c.askToFinish()
}

func (c *Conn) abort(cause error) { c.Abort(cause) }

func (c *Conn) askToFinish() {
	if !c.stopping {
		c.stopping = true
		c.pending |= pendingShutdown
	}
}

func (c *Conn) owesShutdown() bool {
	hasHandler := c.stage != awaitingHeader && !c.has(pendingSetup)
	return c.has(pendingShutdown) && hasHandler && !c.owesOpen() && !c.closing() &&
		(c.handler.OnShutdown != nil || !c.awaiting())
}

func (c *Conn) announceShutdown() {
	if !c.owesShutdown() {
		return
	}
	c.take(pendingShutdown)
	if c.handler.OnShutdown == nil {
		c.close(nil)
	}
	c.notify(c.handler.OnShutdown)
}
