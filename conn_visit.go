package reactor

import "runtime"

// This file is the visit, in which the loop attends to one connection. A method of Conn runs on
// its caller's goroutine. It changes the state, may send, and calls unlock, which schedules a
// visit if the new state needs one. Reading, callbacks and closing the socket are left to the
// loop, so no callback runs inside a user's call.

// handle is the loop's entry point: it makes one visit, and finishes the connection if that
// was the last. It takes mu.
func (c *Conn) handle(ready Events) {
	c.mu.Lock()
	if c.stage == closed {
		c.mu.Unlock()
		return
	}
	l := c.ch.loop
	c.scheduled = true
	refill := ready == Writable && c.blocked || ready == 0 && c.Congested() && c.out.isReady() && !l.sending.Load()
	if refill && (l.now > l.sliceEnds || l.hasSends()) {
		// Refilling a socket takes long, so it shares the budget of the sends (benchmark: ws-publishers).
		c.blocked = false
		c.updateInterest()
		l.refills.push(c)
		c.mu.Unlock()
		return
	}
	l.visiting = c
	c.visit(ready)
	l.visiting = nil
	if c.finished() {
		c.finish()
		return
	}
	c.scheduled = false
	if checked {
		c.checkProgress()
	}
	c.unlock()
}

// visit does one round of all that the state calls for: it receives, delivers and
// sends. Each step checks whether it is due, since any callback may change anything.
func (c *Conn) visit(ready Events) {
	c.notice(ready)
	if c.stage == broken {
		c.out.account() // Its own congestion has ended, and must not cost it its last input.
	}
	if c.stage < established || c.has(pendingSetup|pendingOpen) {
		c.advanceOpening()
	}
	if c.has(pendingFarewell) {
		c.in.seekFarewell()
	}
	var turn *sinkQueue
	if c.extras != nil {
		c.announceThen()
		c.announceDrain()
		turn = c.takeInputTurn()
	}

	if c.has(pendingOffer) {
		c.in.offerLeftover()
	}
	c.in.receive()
	if turn != nil {
		turn.wakeNext()
	}
	if c.has(pendingShutdown) {
		c.announceShutdown()
	}

	c.out.batcher.noteVisit()
	c.out.send()
	if c.output != outputOpen {
		c.advanceClosing()
	}

	c.checkTimeouts()
	c.updateInterest()
	c.in.charge()
}

// needsVisit reports whether a visit would do something without a new event. Each step of visit
// that this connection's own state makes due has its line here. OnDrain and a turn at a sink have
// none: a sinkQueue schedules those visits itself.
func (c *Conn) needsVisit() bool {
	if c.stage >= broken {
		return c.stage != closed && (!c.in.keepsLast() || c.has(pendingFarewell) && !c.in.awaitsLast() ||
			c.delivering() && c.in.isReady() || c.owesThen() || c.owesShutdown() || c.timeoutsNeedVisit())
	}
	return c.canAdvanceOpening() ||
		c.has(pendingFarewell) ||
		c.owesThen() ||
		c.delivering() && c.in.isReady() ||
		c.protocol != nil && c.in.canSkim() ||
		c.discarding() && c.has(pendingRead) ||
		c.owesShutdown() ||
		c.out.isReady() ||
		c.canAdvanceClosing() || c.finished() ||
		c.timeoutsNeedVisit() ||
		c.interest != c.wantedInterest()
}

// unlock releases mu after anything that may have changed the state.
func (c *Conn) unlock() {
	c.settleAndUnlock()
	c.ch.loop.account.budget.enforce()
}

// settleAndUnlock is unlock for a caller that enforces the memory limit itself.
func (c *Conn) settleAndUnlock() {
	if c.in.reader != nil {
		c.in.settleReader()
	}
	c.out.account()
	if w := c.work(); w != nil {
		c.settleContext(w)
	}
	if !c.scheduled && c.needsVisit() {
		c.scheduled = true
		c.ch.schedule()
	}
	if c.pipe() != nil {
		c.pipe().used()
	}
	if checked {
		c.checkInvariants()
	}
	c.mu.Unlock()
}

// notice records the poller's events in the connection's state.
func (c *Conn) notice(ready Events) {
	if ready&^Writable != 0 || ready != 0 && c.stage == connecting {
		c.pending |= pendingRead
	}
	if ready&^Readable != 0 && c.blocked {
		c.blocked = false
	}
	// On TCP, Failed may mean only that the socket's error queue holds notices, such as
	// timestamps.
	failed := ready&Failed != 0 && (c.cfg.unix || !c.sock().discardNotices())
	c.hungUp = c.hungUp || failed || ready&Hangup != 0
	// FreeBSD's poll reports a reset only as a hang-up.
	failed = failed || runtime.GOOS != "linux" && ready&Hangup != 0
	// A handshake finds a failure by reading, after the alert that explains it.
	if failed && c.stage >= established {
		if err := c.sock().failure(); err != nil {
			c.failSocket(err)
		}
	}
}

// wantedInterest returns the events to watch for. It keeps Readable during a pause until input
// actually arrives, because most pauses end before that, and each change of interest is a
// system call (benchmark: go).
func (c *Conn) wantedInterest() (interest Events) {
	switch {
	case c.sock() == noSocket || c.stage >= broken:
		return 0
	case c.stage == connecting:
		return Writable
	}
	if c.input != inputFinished && !c.has(pendingRead) {
		interest |= Readable
	}
	if c.blocked {
		interest |= Writable
	}
	if interest == 0 && !c.hungUp {
		return Failed // Even a paused connection hears of a reset.
	}
	return interest
}

func (c *Conn) updateInterest() {
	if wanted := c.wantedInterest(); wanted != c.interest && !c.finished() {
		c.interest = wanted
		if err := c.ch.SetInterest(wanted); err != nil {
			c.abortWith(err)
		}
	}
}

// call runs one of the connection's callbacks, with mu released.
func (c *Conn) call(f func() error) {
	l := c.ch.loop
	var err error
	l.enterCallback(c.remote)
	c.mu.Unlock()
	panicked := l.log.contain(c.peer, func() { err = vetted(f()) })
	c.mu.Lock()
	l.leaveCallback()
	switch {
	case panicked != nil:
		c.abortWith(panicked)
	case err == nil:
	case c.overlooks(err):
	case cameTooLate(err) && (c.closing() || c.stage == broken):
		c.close(nil) // Once a connection is ending, this error is an effect, not a cause.
	default:
		c.close(err)
	}
}

// notify calls f, unless f is nil or the connection is closing.
func (c *Conn) notify(f func(*Conn) error) {
	if f != nil && !c.closeBegun() {
		c.call(func() error { return f(c) })
	}
}
