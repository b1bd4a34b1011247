package reactor

import "time"

// A watchdog enforces a connection's timeouts with one timer. Messages only note
// the time; when the timer fires it works out whether a timeout has really
// passed, and sets itself again if not. A connection with no timeout to enforce
// has a nil watchdog, on which the note methods do nothing.
type watchdog struct {
	timer *Timer
	phase phase
	began int64 // the phase; while closing, the last progress

	lastRead  int64 // or when reading resumed
	lastMoved int64 // either way
	sent      int64
	acked     int64 // at the last look
	waiting   bool  // for an acknowledgement, at the last look
	silent    bool  // all is acknowledged, and nothing has moved for lingerQuiet
}

type phase uint8

const (
	phaseUntimed phase = iota
	phaseOpening
	phaseServing
	phaseClosing
)

const (
	lingerQuiet = 500 * time.Millisecond

	// The kernel has no event for an acknowledgement, so a connection asks: up
	// to four times in an idle timeout, and this often while closing.
	closeCheck = lingerQuiet / 4
)

func (w *watchdog) noteRead() {
	if w != nil {
		w.lastRead = clock()
		w.lastMoved = w.lastRead
	}
}

func (w *watchdog) noteResume() {
	if w != nil {
		w.lastRead = clock()
	}
}

func (w *watchdog) noteSent(n int) {
	if w != nil {
		w.sent += int64(n)
		w.lastMoved = clock()
	}
}

func (w *watchdog) quiet() bool { return w != nil && w.silent }

func (w *watchdog) stop() {
	if w != nil {
		w.timer.Stop()
	}
}

func (c *Conn) phase() phase {
	switch {
	case c.stage < stageEstablished && c.cfg.openTimeout > 0:
		return phaseOpening
	case c.closing():
		return phaseClosing
	case c.stage >= stageEstablished && (c.cfg.idleTimeout > 0 || c.cfg.readTimeout > 0):
		return phaseServing
	}
	return phaseUntimed
}

// armWatchdog starts the timeouts afresh if the connection has changed phase.
func (c *Conn) armWatchdog() {
	p, w := c.phase(), c.watchdog
	if w == nil && p == phaseUntimed || w != nil && w.phase == p {
		return
	}
	w.stop()
	if c.watchdog = nil; p == phaseUntimed {
		return
	}
	now := clock()
	w = &watchdog{phase: p, began: now, lastRead: now, lastMoved: now, acked: -1} // earlier output may be waiting
	c.watchdog = w
	w.timer = c.ch.loop.AfterFunc(time.Duration(c.nextCheck(now)-now), c.checkTimeouts)
}

func deadline(since int64, timeout time.Duration) int64 {
	if timeout == 0 {
		return never
	}
	return after(since, timeout)
}

func (c *Conn) nextCheck(now int64) int64 {
	switch w := c.watchdog; w.phase {
	case phaseOpening:
		return deadline(w.began, c.cfg.openTimeout)
	case phaseServing:
		return min(deadline(now, c.cfg.idleTimeout/4), c.servingDeadline())
	default:
		return min(after(now, closeCheck), deadline(w.began, c.cfg.closeTimeout))
	}
}

func (c *Conn) servingDeadline() int64 {
	return min(deadline(c.watchdog.lastMoved, c.cfg.idleTimeout), deadline(c.watchdog.lastRead, c.cfg.readTimeout))
}

// checkTimeouts is the timer's function. It takes mu.
func (c *Conn) checkTimeouts() {
	c.mu.Lock()
	defer c.mu.Unlock()
	w, now := c.watchdog, clock()
	if w.phase != phaseServing || now >= c.servingDeadline() {
		// A loop that is behind has not seen every event yet, which is no fault of the peer.
		if c.visit(Readable); c.watchdog != w || c.stage >= stageBroken {
			return
		}
	}
	switch w.phase {
	case phaseOpening:
		c.drop(errOpenTimeout)
	case phaseServing:
		c.checkServing(now)
	case phaseClosing:
		c.checkClosing(now)
	}
	w.timer.Reset(time.Duration(c.nextCheck(now) - clock()))
}

func (c *Conn) checkServing(now int64) {
	w := c.watchdog
	if c.eof || c.paused() {
		w.lastRead = now
	}
	// A slow reader can take a long time over what the kernel already holds.
	if w.acked != w.sent && now >= deadline(w.lastMoved, c.cfg.idleTimeout/4) {
		unacked, progressed := c.askKernel()
		if progressed && (unacked > 0 || w.waiting || c.blocked) {
			w.lastMoved = now
		}
		w.waiting = unacked > 0
	}
	if now >= deadline(w.lastRead, c.cfg.readTimeout) {
		c.drop(errReadTimeout)
	} else if now >= deadline(w.lastMoved, c.cfg.idleTimeout) {
		c.drop(errIdleTimeout)
	}
}

func (c *Conn) checkClosing(now int64) {
	w := c.watchdog
	unacked, progressed := c.askKernel()
	if progressed {
		w.began, w.lastMoved = now, now
	}
	delivered := unacked == 0 && c.flushed()
	timedOut := now >= deadline(w.began, c.cfg.closeTimeout)
	switch {
	case delivered && c.lost:
		c.drop(nil) // the reset can no longer cost the peer anything
	case delivered && c.output == outputLingering && now >= after(w.lastMoved, c.quietTime()):
		w.silent = true
		c.poke()
	case timedOut:
		c.drop(errCloseTimeout)
	}
}

// quietTime keeps a short close timeout from failing a close that went well.
func (c *Conn) quietTime() time.Duration {
	if t := c.cfg.closeTimeout; t > 0 {
		return min(lingerQuiet, t)
	}
	return lingerQuiet
}

// askKernel reports whether the peer has acknowledged output since the last call.
func (c *Conn) askKernel() (unacked int, progressed bool) {
	if c.sock == noSocket {
		return 0, false
	}
	w, unacked := c.watchdog, c.sock.unacked()
	acked := w.sent - int64(unacked)
	progressed, w.acked = acked != w.acked, acked
	return unacked, progressed
}
