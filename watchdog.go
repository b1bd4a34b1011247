package reactor

import (
	"cmp"
	"time"
)

// This file enforces a connection's timeouts and runs its heartbeat. It also records the progress
// that postpones them, by which the memory limit chooses whom to evict.

// A watchdog is the one record of a connection's progress. The timeouts, the heartbeat and the
// memory limit all judge by it. It has one timer for them all. A message does not reset the
// timer, but only records the time. The timer schedules a visit, which works out whether a
// timeout has really passed, and sets the timer again if not.
type watchdog struct {
	timer    Timer
	firedAt  int64  // when the timer ran, until a visit has dealt with that; else 0
	began    int64  // when the phase began; after that, the peer's last sign of life, or while closing its last acknowledgement
	probe    *probe // nil unless a keep-alive is unanswered
	answerBy int64  // while closing, when the answer to a farewell is overdue

	silence   int64 // the read clock: how long reading has gone on, unpaused, with no input
	silenceAt int64 // when silence was last updated

	lastMoved int64 // when a byte was last received or acknowledged
	lastSent  int64 // when the kernel last took output
	acked     int64 // the bytes that were acknowledged when the kernel was last asked
	waiting   bool  // Some output was unacknowledged when the kernel was last asked.
	quiet     bool  // All is acknowledged, and nothing has moved for lingerQuiet.
	overdue   bool  // answerBy has passed.
	phase     phase
}

// A probe follows a keep-alive on its way to the peer, which may be behind much other output.
// It counts the connection's bytes from the start.
type probe struct {
	sentAt   int64 // the output that is ahead of the keep-alive
	taken    int64 // the output that the peer had acknowledged at the last look
	arrived  bool  // The peer has acknowledged the keep-alive. On a Unix socket, taken can fall again.
	answered bool  // An acknowledgement is not enough.
}

// A phase says which timeouts apply.
type phase uint8

const (
	phaseUntimed phase = iota
	phaseOpening
	phaseServing
	phaseClosing
)

const (
	// lingerQuiet is how long a peer that has all the output must be silent for Close to end.
	lingerQuiet = 500 * time.Millisecond

	// answerWait is how long the FIN waits for the answer to a farewell that the peer has.
	answerWait = time.Second

	// The kernel raises no event for an acknowledgement, so a connection has to ask. While open, it
	// asks up to four times in each idle timeout or heartbeat. While closing, it asks at intervals
	// that grow between these two values for as long as it finds no progress.
	firstCloseCheck   = lingerQuiet / 4
	slowestCloseCheck = 2 * time.Second
)

func (c *Conn) phase() phase {
	switch {
	case c.stage < established && c.cfg.openTimeout > 0:
		return phaseOpening
	case c.closeBegun() || c.stage == broken:
		return phaseClosing
	case c.stage >= established && (c.cfg.idleTimeout > 0 || c.cfg.readTimeout > 0 || c.cfg.heartbeat > 0):
		return phaseServing
	}
	return phaseUntimed
}

func (c *Conn) timeoutsNeedVisit() bool {
	if w := c.watchdog; w != nil {
		return w.firedAt != 0 || w.phase != c.phase()
	}
	return c.phase() != phaseUntimed
}

// checkTimeouts starts the timeouts afresh if the connection has changed phase, and enforces them
// if the timer has run.
func (c *Conn) checkTimeouts() {
	if !c.timeoutsNeedVisit() || c.finished() {
		return
	}
	w := c.watchdog
	if w == nil || w.phase != c.phase() {
		c.restartWatchdog()
		return
	}
	now := w.firedAt // Input that had come by then has been read in this visit.
	w.firedAt = 0
	switch w.phase {
	case phaseOpening:
		if now >= deadline(w.began, c.cfg.openTimeout) {
			c.abortWith(ErrOpenTimeout)
		}
	case phaseServing:
		c.checkServing(now)
	case phaseClosing:
		c.checkClosing(now)
	}
	c.setWatchdogTimer(now)
}

func (c *Conn) restartWatchdog() {
	c.stopWatchdog()
	if c.phase() == phaseUntimed {
		return
	}
	now := c.clock()
	c.watchdog = &watchdog{
		timer: c.ch.loop.plainTimers.idle(c.watchdogFired), phase: c.phase(),
		began: now, silenceAt: now, lastMoved: now, lastSent: now, answerBy: after(now, c.withinCloseTimeout(answerWait)),
	}
	c.timeSinksWereFull(now)
	if c.loss == lostUnseen {
		c.checkClosing(now) // The reset may be due already.
	}
	c.setWatchdogTimer(now)
}

func (c *Conn) stopWatchdog() {
	if w := c.watchdog; w != nil && w.phase != phaseUntimed {
		w.timer.Stop()
	}
	c.watchdog = nil
}

// watchdogFired is the timer's function. It takes mu.
func (c *Conn) watchdogFired() {
	c.mu.Lock()
	defer c.unlock()
	if w := c.watchdog; w != nil {
		w.firedAt = c.clock()
		// A loop that is behind may not have seen the peer's input yet, so read before judging.
		if w.firedAt >= c.earliestTimeout(w.firedAt) || c.parting() {
			c.pending |= pendingRead
		}
	}
}

// deadline returns when a timeout ends. A timeout of zero never ends.
func deadline(since int64, timeout time.Duration) int64 {
	if timeout == 0 {
		return never
	}
	return after(since, timeout)
}

// earliestTimeout returns when the watchdog must next judge the connection.
func (c *Conn) earliestTimeout(now int64) int64 {
	switch w := c.watchdog; {
	case w.phase == phaseOpening:
		return deadline(w.began, c.cfg.openTimeout)
	case w.phase == phaseServing:
		read := deadline(w.silenceAt-w.silence, c.cfg.readTimeout)
		if c.pauses != 0 || c.input != inputOpen || c.sinkIsFull() { // The read clock stands still, perhaps just short of the timeout.
			read = max(read, deadline(now, c.cfg.readTimeout/4))
		}
		return min(deadline(w.lastMoved, c.cfg.idleTimeout), read, c.nextBeat())
	case c.output == outputLingering && c.stage != broken && !w.waiting && !w.quiet:
		return min(deadline(w.began, c.cfg.closeTimeout), c.quietAt())
	default:
		return deadline(w.began, c.cfg.closeTimeout)
	}
}

// setWatchdogTimer sets the timer for the earliest timeout, or for the next time to ask the
// kernel if that comes first.
func (c *Conn) setWatchdogTimer(now int64) {
	w, next := c.watchdog, c.earliestTimeout(now)
	switch w.phase {
	case phaseServing:
		if w.probe != nil {
			next = min(next, after(now, c.cfg.heartbeat/4))
		}
		next = min(next, deadline(now, c.cfg.idleTimeout/4))
	case phaseClosing:
		next = min(next, after(now, min(max(3*time.Duration(now-w.began), firstCloseCheck), slowestCloseCheck)))
		if c.awaitsAnswer() && c.stage == established {
			next = min(next, w.answerBy, after(now, answerWait/4))
		} else if c.output == outputParted && c.quietAt() > now {
			next = min(next, c.quietAt())
		}
	}
	w.timer.Reset(time.Duration(next - c.clock()))
}

// checkServing enforces the read and idle timeouts, and runs the heartbeat.
func (c *Conn) checkServing(now int64) {
	w := c.watchdog
	c.advanceReadClockTo(now)
	c.noteWaitingInput()
	if w.acked != c.out.sent && (w.probe != nil || now >= min(deadline(w.lastMoved, c.cfg.idleTimeout/4), c.nextBeat())) {
		c.noteAcknowledged(now)
	}
	if limit := c.cfg.readTimeout; limit > 0 && w.silence >= int64(limit) {
		c.abortWith(ErrReadTimeout)
	} else if now >= deadline(w.lastMoved, c.cfg.idleTimeout) {
		c.abortWith(ErrIdleTimeout)
	} else if c.cfg.heartbeat > 0 {
		c.beat(now)
	}
}

// nextBeat returns when a keep-alive is due or, after one, when the peer's time is up. Silence
// in either direction counts, because proxies time each direction by itself.
func (c *Conn) nextBeat() int64 {
	w := c.watchdog
	if w.probe != nil {
		return deadline(w.began, c.cfg.heartbeat)
	}
	return deadline(min(w.began, w.lastSent), c.cfg.heartbeat)
}

// beat sends the protocol's keep-alive when that is due, and drops a peer that ignores it.
func (c *Conn) beat(now int64) {
	w := c.watchdog
	if p := w.probe; p != nil {
		unheard := c.pauses != 0 && c.in.roomToSkim() == 0 // An answer would wait unread.
		throttled := unheard && c.pauses == pausedForSink && c.Congested()
		if c.out.allSent() { // AddLatest may have withdrawn some of what was ahead of it.
			p.sentAt = min(p.sentAt, c.out.sent-1)
		}
		switch {
		case w.acked > p.sentAt && !p.answered:
			w.probe = nil
		case w.acked > p.taken && (p.taken < p.sentAt && !p.arrived || throttled):
			w.began = now // The peer is reading, and has not reached the keep-alive or cannot be heard.
		case unheard && !throttled && now >= c.nextBeat():
			w.probe = nil // That is no fault of the peer, which gets another keep-alive.
		}
		p.taken, p.arrived = w.acked, p.arrived || w.acked > p.sentAt
	}
	switch {
	case now < c.nextBeat():
	case w.probe != nil:
		c.abortWith(ErrHeartbeat)
	default:
		output, answered := c.protocol.keepAlive()
		ahead := c.out.writeControl(output)
		w.began, w.lastSent, w.probe = now, now, &probe{sentAt: c.out.sent + ahead, taken: w.acked, answered: answered}
	}
}

// checkClosing enforces the close timeout, and finds out when the peer has all the output.
func (c *Conn) checkClosing(now int64) {
	w := c.watchdog
	c.noteWaitingInput()
	progressed, known := c.askKernel()
	if progressed {
		w.began, w.lastMoved = now, now
	} else if c.stage == broken { // Its last input is bounded, so reading that counts as progress.
		w.began = max(w.began, w.lastMoved)
	}
	quiet := now >= c.quietAt()
	if !known && c.output == outputLingering {
		c.transport.control(c.sock(), func(s socket) { w.waiting = !s.finIsAcknowledged() })
	}
	delivered := !w.waiting && c.out.flushed()
	// While the peer's messages wait for work, its answer may wait behind them. It may also have
	// closed its socket, and would answer a close_notify with a reset that destroys those messages.
	if !delivered || c.parting() && c.pauses&passingPauses != 0 {
		w.answerBy = after(now, c.withinCloseTimeout(answerWait))
	}
	switch {
	case delivered && c.loss == lostUnseen && (known || quiet):
		c.abortWith(nil) // The peer has all the earlier output, so a reset loses none of it.
	case c.awaitsAnswer() && now >= w.answerBy:
		w.overdue, w.began, w.lastMoved = true, now, now
	case delivered && quiet && c.output == outputParted && c.pauses == pausedByUser && c.has(pendingOffer):
		c.close(errLeftPaused)
		w.quiet = true
	case delivered && quiet && c.output == outputParted && !c.has(pendingOffer) && c.pauses&^pausedByUser == 0 &&
		!c.protocol.midMessage(c.in.buf):
		c.close(c.in.giveUp())
		w.quiet = true
	case delivered && quiet && c.output == outputLingering && !w.quiet:
		w.quiet = true
	case now >= deadline(w.began, c.cfg.closeTimeout):
		c.abortWith(ErrCloseTimeout)
	}
}

// quietAt returns when a closing connection's peer will count as silent, if nothing moves until then.
func (c *Conn) quietAt() int64 { return after(c.watchdog.lastMoved, c.withinCloseTimeout(lingerQuiet)) }

// withinCloseTimeout shortens a wait that would otherwise fail a close that went well.
func (c *Conn) withinCloseTimeout(wait time.Duration) time.Duration {
	return min(wait, cmp.Or(c.cfg.closeTimeout, wait))
}

// foundQuiet reports whether a lingering connection may close without its peer's FIN.
func (w *watchdog) foundQuiet() bool { return w != nil && w.quiet }

// foundOverdue reports whether the FIN may go without the answer to a farewell.
func (w *watchdog) foundOverdue() bool { return w != nil && w.overdue }

// noteHeard records that input has come. Once TLS has failed, input no longer prolongs the
// close.
func (c *Conn) noteHeard() {
	if w := c.watchdog; w != nil && c.stage != failing {
		w.lastMoved = c.clock()
		c.advanceReadClockTo(w.lastMoved)
		w.silence = 0
		if w.phase == phaseServing {
			w.began, w.probe = w.lastMoved, nil
		}
	}
}

// noteWaitingInput keeps a peer from counting as silent while the loop is behind on its input.
func (c *Conn) noteWaitingInput() {
	if c.delivering() && c.in.isReady() {
		c.noteHeard()
	}
}

// noteDelivery counts the delivery of a protocol's last messages as progress of the close, once the
// peer can send no more of them.
func (c *Conn) noteDelivery() {
	if w := c.watchdog; w != nil && c.takesLastMessages() && (c.stage == broken || c.traits&peerClosed != 0 || c.input != inputOpen) {
		w.began = c.clock()
	}
}

// noteSent records that the kernel has taken output.
func (c *Conn) noteSent() {
	if w := c.watchdog; w != nil {
		w.lastSent = c.clock()
		// A Unix socket counts the memory that unread output takes, not its bytes, so
		// more output would hide the progress that a reader has made.
		if c.cfg.unix && w.waiting && w.phase == phaseServing {
			c.noteAcknowledged(w.lastSent)
		}
	}
}

// advanceReadClock must be called before a pause begins or ends, and before the sinks change.
func (c *Conn) advanceReadClock() {
	if c.watchdog != nil {
		c.advanceReadClockTo(c.clock())
	}
}

// advanceReadClockTo adds the time since its last call to the peer's silence, unless reading is
// paused. It subtracts the time for which a sink was full, because a connection with no input
// does not join the sink's queue, and so is never paused.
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

// noteAcknowledged updates lastMoved if the peer is acknowledging our output. A slow reader can
// take a long time to read what the kernel already holds.
func (c *Conn) noteAcknowledged(now int64) {
	w := c.watchdog
	wasWaiting := w.waiting
	switch progressed, _ := c.askKernel(); {
	case progressed && (wasWaiting || w.waiting):
		w.lastMoved = now
	case !wasWaiting: // The output was acknowledged at once, or has only just been sent.
		w.lastMoved = max(w.lastMoved, w.lastSent)
	}
}

// askKernel reports whether the peer has acknowledged output since the last call.
// Where the kernel does not say, all that it has taken counts as acknowledged.
func (c *Conn) askKernel() (progressed, known bool) {
	w, unacked := c.watchdog, 0
	if c.stage != connecting {
		c.transport.control(c.sock(), func(s socket) { unacked, known = s.unacked() })
	}
	acked := c.out.sent - int64(unacked)
	progressed = acked > w.acked
	w.acked, w.waiting = acked, unacked > 0
	return progressed, known
}

// watchIfStuck gives a connection with no timeouts a record of its progress, for as long as it
// holds output that is stuck. The memory limit needs that.
func (c *Conn) watchIfStuck() {
	switch w := c.watchdog; {
	case w == nil && c.keptAlive() > 0 && c.out.isStuck():
		c.watchdog = &watchdog{lastSent: c.clock()}
	case w != nil && w.phase == phaseUntimed && c.out.allSent():
		c.watchdog = nil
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
	if c.watchIfStuck(); !holdsInput {
		if !c.out.isStuck() {
			return now
		}
		when = c.watchdog.lastSent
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
