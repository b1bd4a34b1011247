package reactor

import "math"

// This file is a connection's part in Stats.Memory and WithMemoryLimit. Outboxes update the
// account themselves, so only input is charged here.

// chargeInput updates the account with the memory that c's input takes. While a callback may be
// using the input, call chargeInput only if c is aborted.
func (c *Conn) chargeInput() {
	var size int64
	if c.stage < aborted {
		size = int64(c.transport.heldInput()) + c.heldByReader()
		if c.protocol != nil {
			size += c.protocol.heldInput()
		}
		if c.in != nil {
			size += int64(c.in.Cap())
		}
	}
	if size = min(size, math.MaxUint32); size != int64(c.inputCharged) {
		c.ch.loop.account.charge(size - int64(c.inputCharged))
		c.inputCharged = uint32(size)
	}
}

func (c *Conn) keptAlive() int64 {
	return int64(c.inputCharged) + c.out.keptAlive() + c.transport.wire().keptAlive()
}

// stuck returns the outbox whose first segment cannot be sent now, or nil. Either the kernel
// has refused that segment, or the segment waits for a reply or a handshake.
func (c *Conn) stuck() *outbox {
	switch wire := c.transport.wire(); {
	case !wire.empty() && c.blocked:
		return wire
	case c.out.empty() || c.hasOutput():
		return nil
	}
	return c.out
}

// noteIfStuck records when the connection's output stopped making progress.
func (c *Conn) noteIfStuck() {
	if box := c.stuck(); box != nil && box.stuckAt == 0 {
		box.stuckAt = c.clock()
	}
}

// worthAsking is the least memory that a connection must hold for lastProgress to spend a
// system call on it.
const worthAsking = 16 << 10

// lastProgress returns when the input or the output last moved, whichever the connection holds
// more of. Only the kernel records that time for input.
func (c *Conn) lastProgress() (when int64) {
	kept, now := c.keptAlive(), c.clock()
	holdsInput := 2*int64(c.inputCharged) > kept
	if c.noteIfStuck(); !holdsInput {
		if c.stuck() == nil {
			return now
		}
		when = c.stuck().stuckAt
	}
	if kept < worthAsking || c.cfg.unix {
		return when
	}
	c.transport.control(c.sock(), func(s socket) {
		switch sent, received, known := s.silence(); {
		case known && holdsInput:
			when = now - int64(received)
		case known:
			when = max(when, now-int64(sent))
		}
	})
	return when
}

// weigh and evict implement the holder interface. They take mu.

func (c *Conn) weigh() holding {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.keptAlive() == 0 {
		return holding{}
	}
	share := int64(c.inputCharged) + c.out.fairShare() + c.transport.wire().fairShare()
	return holding{kept: c.keptAlive(), share: share, since: c.lastProgress()}
}

func (c *Conn) evict(weighed int64, needed func() bool) (aborted bool) {
	c.mu.Lock()
	defer c.settleAndUnlock()
	tooMuch := func() bool { return c.keptAlive() > weighed/2 }
	if aborted = c.stillHasAfterSending(tooMuch) && needed(); aborted {
		c.abortWith(ErrMemoryLimit)
	}
	return aborted
}
