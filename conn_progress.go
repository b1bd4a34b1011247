package reactor

// This file is how the watchdog learns whether a peer is sending and receiving.

// noteHeard follows input. Once TLS has failed, input no longer prolongs the close.
func (c *Conn) noteHeard() {
	if w := c.watchdog; w != nil && c.stage != failing {
		w.lastMoved = clock()
		c.advanceReadClockTo(w.lastMoved)
		w.silence = 0
	}
}

// advanceReadClock comes before a pause begins or ends, and before the sinks change.
func (c *Conn) advanceReadClock() {
	if c.watchdog != nil {
		c.advanceReadClockTo(clock())
	}
}

// advanceReadClockTo leaves out the time for which a sink was full. A connection
// with no input does not hear when such a pause begins or ends.
func (c *Conn) advanceReadClockTo(now int64) {
	w := c.watchdog
	if now <= w.silenceAt || c.cfg.readTimeout == 0 {
		return
	}
	if paused := c.timeSinksWereFull(now); c.pauses == 0 && c.input == inputOpen {
		w.silence += max(0, now-w.silenceAt-paused)
	}
	w.silenceAt = now
}

// noteAcknowledged moves lastMoved on if the peer is taking our output. A slow
// reader can take a long time over what the kernel already holds.
func (c *Conn) noteAcknowledged(now int64) {
	w := c.watchdog
	wasWaiting := w.waiting
	switch progressed, _ := c.askKernel(); {
	case progressed && (wasWaiting || w.waiting):
		w.lastMoved = now
	case !wasWaiting: // It was acknowledged at once, or has only just been sent.
		w.lastMoved = max(w.lastMoved, w.lastSent)
	}
}

// askKernel reports whether the peer has acknowledged output since the last call.
// Where the kernel does not say, all that it has taken counts as acknowledged.
func (c *Conn) askKernel() (progressed, known bool) {
	w, unacked := c.watchdog, 0
	if c.stage != connecting {
		unacked, known = c.sock().unacked()
	}
	acked := c.bytesOut - int64(unacked)
	progressed = acked > w.acked
	w.acked, w.waiting = acked, unacked > 0
	return progressed, known
}

func (c *Conn) noteSent() {
	if w := c.watchdog; w != nil {
		w.lastSent = clock()
		// A Unix socket counts the memory that unread output takes, not its bytes, so
		// more output would hide the progress that a reader has made.
		if c.cfg.unix && w.waiting && w.phase == phaseServing {
			c.noteAcknowledged(w.lastSent)
		}
	}
}
