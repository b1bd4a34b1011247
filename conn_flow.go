package reactor

import (
	"maps"
	"math"
	"slices"
)

// Buffered returns how many bytes of output wait for the kernel to take them,
// those of SendFile included.
func (c *Conn) Buffered() int {
	c.mu.Lock()
	defer c.mu.Unlock()
	return int(min(c.queued(), math.MaxInt))
}

// Congested reports whether queued output has passed the high watermark and not
// yet fallen to the low one. If it is true, OnDrain or OnClose follows: a
// producer on the loop writes until Congested and goes on in OnDrain.
func (c *Conn) Congested() bool { return c.congested.Load() }

// PauseRead stops OnData and OnEOF until ResumeRead; input waits in the kernel,
// which slows the peer. It is independent of pauses for congestion and Go, and
// does not nest. Called off the loop, it does not wait for a callback that is
// under way.
func (c *Conn) PauseRead() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.pausedByUser = true
}

// ResumeRead undoes PauseRead. Input that OnData left is offered again before
// any more is read. So an OnData that waits for the rest of a message must not
// pause: it would be offered the same bytes for ever.
func (c *Conn) ResumeRead() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.pausedByUser {
		c.pausedByUser = false
		c.resume()
	}
}

// resume has the loop look again, after a reason to pause has gone.
func (c *Conn) resume() {
	c.owed |= oweInput
	c.watchdog.noteResume()
	c.poke()
}

// paused also notes, if so, that leftover input is to be offered again: a sink
// can recover before word of it reaches us.
func (c *Conn) paused() bool {
	paused := c.pausedByUser || c.ownSink && c.congested.Load()
	if x := c.rare; x != nil && !paused {
		paused = x.inFlight >= c.cfg.maxInFlight || slices.ContainsFunc(x.sinks, (*Conn).Congested)
	}
	if paused {
		c.owed |= oweInput
	}
	return paused
}

// wantsFrame is Frames's check between frames. It takes mu.
func (c *Conn) wantsFrame() bool {
	c.mu.Lock()
	wants := c.stage != stageHandshaking && !c.closing() && !c.paused()
	c.mu.Unlock()
	return wants
}

// ThrottleBy pauses reading from c while any of sinks is congested, in place of
// the sinks it had. They may be on any loop, and one that closes is let go. A
// proxy calls a.ThrottleBy(b) and b.ThrottleBy(a).
//
// At first a connection is its own sink, so a peer that does not read its
// replies is not read either. A dialled one has none: if both ends stopped
// reading for their own output, they could wait for each other for ever.
//
// A subscriber's output comes from elsewhere, so pausing it only hides its input,
// its answers to a heartbeat say. Call ThrottleBy with no sinks to keep reading;
// [WithOutputLimit] then bounds the queue.
func (c *Conn) ThrottleBy(sinks ...*Conn) {
	others := slices.DeleteFunc(slices.Clone(sinks), func(s *Conn) bool { return s == c || s == nil })
	// Enlisting comes first, so that c never waits on a sink that would not wake it.
	c.enlist(others, +1)
	c.mu.Lock()
	if c.stage != stageClosed {
		if c.paused() {
			c.resume()
		}
		c.ownSink = slices.Contains(sinks, c)
		others, c.extra().sinks = c.extra().sinks, others
	}
	c.mu.Unlock()
	c.enlist(others, -1)
}

// enlist adds c to, or takes it from, the sources of each sink. It needs mu
// free. Counting makes concurrent calls come out right in any order.
func (c *Conn) enlist(sinks []*Conn, delta int) {
	for _, sink := range sinks {
		sink.mu.Lock()
		if sink.stage != stageClosed {
			x := sink.extra()
			if x.sources == nil {
				x.sources = make(map[*Conn]int)
			}
			if x.sources[c] += delta; x.sources[c] == 0 {
				delete(x.sources, c)
			}
		}
		sink.mu.Unlock()
	}
}

func (c *Conn) announceDrain() {
	if c.pay(oweDrain) {
		c.wakeSources()
		c.notify(c.handler.OnDrain)
	}
}

// wakeSources resumes the connections that c throttles. It releases mu meanwhile.
func (c *Conn) wakeSources() {
	if c.rare == nil || len(c.rare.sources) == 0 {
		return
	}
	sources, closed := slices.Collect(maps.Keys(c.rare.sources)), c.stage == stageClosed
	c.mu.Unlock()
	defer c.mu.Lock()
	for _, source := range sources {
		source.mu.Lock()
		if x := source.extra(); closed {
			x.sinks = slices.DeleteFunc(x.sinks, func(s *Conn) bool { return s == c })
		}
		source.resume()
		source.mu.Unlock()
	}
}

// leaveFlowControl unties a closed connection. It releases mu meanwhile.
func (c *Conn) leaveFlowControl() {
	c.wakeSources()
	sinks := c.rare.sinks
	c.rare.sinks, c.rare.sources = nil, nil
	c.mu.Unlock()
	defer c.mu.Lock()
	c.enlist(sinks, -1)
}

func (c *Conn) queued() int64 {
	if c.tls != nil {
		return c.out.size() + c.tls.wire.size()
	}
	return c.out.size()
}

// queueChanged applies the watermarks.
func (c *Conn) queueChanged() {
	n := c.queued()
	if n != c.counted {
		c.ch.loop.counters.queued.Add(n - c.counted)
		c.counted = n
	}
	if n += c.out.upkeep; c.tls != nil {
		n += c.tls.wire.upkeep
	}
	switch congested := c.congested.Load(); {
	case !congested && n > int64(c.cfg.highMark):
		c.congested.Store(true)
		c.owed &^= oweDrain
	case congested && n <= int64(c.cfg.lowMark):
		c.congested.Store(false)
		c.owed |= oweDrain
		if c.poke(); c.ownSink {
			c.resume()
		}
	}
}
