package reactor

// This file takes queued output to the kernel.

// sendBudget is the most that a connection sends before others get a turn.
const sendBudget = 1 << 20

// hasOutput reports whether send would do something.
func (c *Conn) hasOutput() bool {
	return c.canSend() && (c.stage == established && c.out.ready() || c.transport.wire().ready())
}

// flushed reports whether the kernel has all the output.
func (c *Conn) flushed() bool {
	return (c.stage == established || c.stage == failing) && c.out.empty() && c.transport.wire().empty()
}

// send gives the kernel as much output as it will take.
func (c *Conn) send() {
	for budget := sendBudget; budget > 0; {
		box := c.prepareSend()
		if box == nil {
			break
		}
		n, offered, err := c.sock().sendFront(box)
		box.consume(n)
		c.completeSend(n, offered, err)
		budget -= n
	}
	c.recount()
}

// prepareSend returns the outbox whose front is to be sent now, or nil.
func (c *Conn) prepareSend() *outbox {
	for c.hasOutput() {
		box, err := c.transport.encode(c.out)
		if err != nil {
			c.failTransport(err)
			continue
		}
		box.passMarks()
		if box.ready() {
			return box
		}
	}
	return nil
}

// completeSend notes that the kernel took n of the bytes that it was offered.
func (c *Conn) completeSend(n, offered int, err error) {
	if n > 0 {
		c.bytesOut += int64(n)
		c.ch.loop.counters.bytesOut.Add(int64(n))
		c.noteSent()
	}
	switch {
	case err == errWouldBlock || err == nil && n < offered:
		c.blocked = true
	case err == errShortFile:
		c.abortWith(err)
	case err != nil:
		c.failSocket(err)
	}
}
