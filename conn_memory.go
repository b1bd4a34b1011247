package reactor

// This file is a connection's part in Stats.Memory and WithMemoryLimit. Outboxes
// charge for themselves.

// chargeInput brings the account up to date with the input that is held. While
// a callback may be using that, it is only for a connection that is aborted.
func (c *Conn) chargeInput() {
	var size int64
	if c.stage < aborted {
		size = int64(c.transport.heldInput())
		if c.in != nil {
			size += int64(c.in.Cap())
		}
	}
	if size != c.inputCharged {
		c.ch.loop.account.charge(size - c.inputCharged)
		c.inputCharged = size
	}
}

func (c *Conn) keptAlive() int64 {
	return c.inputCharged + c.out.keptAlive() + c.transport.wire().keptAlive()
}

// held and evict make a Conn a holder. They take mu.

func (c *Conn) held() int64 {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.keptAlive()
}

// evict frees at least half of what the connection holds.
func (c *Conn) evict() {
	c.mu.Lock()
	defer c.settleAndUnlock()
	before := c.keptAlive()
	for range before/sendBudget + 1 { // Its output may be waiting only for its loop.
		c.send()
	}
	if c.keptAlive() > before/2 {
		c.abortWith(ErrMemoryLimit)
	}
}
