package reactor

// This file is a connection's part in Stats.Memory and WithMemoryLimit. Outboxes
// charge for themselves.

// chargeInput brings the account up to date with the input that is held. While
// a callback may be using that, it is only for a connection that is aborted.
func (c *Conn) chargeInput() {
	var size int64
	if c.stage < aborted {
		size = int64(c.transport.heldInput()) + c.heldByReader() + c.decodedInput()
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

// refused returns the outbox whose front the kernel has refused, or nil.
func (c *Conn) refused() *outbox {
	switch wire := c.transport.wire(); {
	case !c.blocked:
		return nil
	case !wire.empty():
		return wire
	}
	return c.out
}

// noteRefusal starts the time for which the connection has made no progress.
func (c *Conn) noteRefusal() {
	if box := c.refused(); box != nil && box.refusedAt == 0 {
		box.refusedAt = c.clock()
	}
}

// weigh and evict make a Conn a holder. They take mu.

func (c *Conn) weigh() holding {
	c.mu.Lock()
	defer c.mu.Unlock()
	h := holding{kept: c.keptAlive()}
	h.share = c.inputCharged + c.out.fairShare() + c.transport.wire().fairShare()
	switch {
	case 2*c.inputCharged > h.kept, !c.blocked && !c.hasOutput():
		// An unfinished message makes no progress, and nor does output that cannot be offered yet.
	case c.refused() != nil:
		h.since = c.refused().refusedAt
	default:
		h.since = c.clock()
	}
	return h
}

func (c *Conn) evict(weighed int64, needed func() bool) {
	c.mu.Lock()
	defer c.settleAndUnlock()
	tooMuch := func() bool { return c.keptAlive() > weighed/2 }
	if c.stillHasAfterSending(tooMuch) && needed() {
		c.abortWith(ErrMemoryLimit)
	}
	c.recount()
}
