package reactor

import "fmt"

// checked says whether a connection's invariants are checked, after each visit
// and each call. That is so in builds with -race or the tag reactor_faults.
const checked = raceEnabled || faultsEnabled

// brokenInvariant returns the first of a connection's invariants that does not
// hold, or "". They hold whenever mu is free.
func (c *Conn) brokenInvariant() string {
	ended, atRest := c.stage >= broken, !c.scheduled && c.stage < broken
	weight := c.out.weight() + c.transport.wire().weight()
	switch {
	case c.sock() == noSocket && c.stage > connecting && c.stage < aborted:
		return "there is a socket from the handshake until the end"
	case ended && c.stage != closed && (c.loss != lostUnseen || c.cause() == nil):
		return "a broken or aborted connection has a cause, and ends in a reset"
	case ended && weight > 0:
		return "a broken or aborted connection holds no output"
	case c.stage >= aborted && c.inputCharged != 0:
		return "an aborted connection counts for no memory"
	case c.loss != lostNothing && (c.cause() == nil || c.writable()):
		return "after a loss there is a cause, and no more is written"
	case c.stage == failing && (c.output < outputClosing || !c.out.empty()):
		return "after TLS has failed, only the transport's own bytes are sent"
	case (c.output == outputEnded || c.output == outputLingering) && !c.out.empty():
		return "a FIN comes after all the output"
	case c.input == inputDiscarded && c.output < outputClosing, c.input == inputOpen && c.output >= outputClosing:
		return "input is discarded exactly from Close on"
	case c.has(pendingEOF) && c.input == inputOpen:
		return "OnEOF comes only after the peer has ended"
	case c.stage != closed && (c.pauses&pausedForWork != 0) != (c.inFlight() >= c.cfg.maxInFlight):
		return "input is paused for work exactly while the limit is reached"
	case c.work() != nil && c.work().awaited.len() > 0 && !c.awaiting():
		return "input is paused while a then is to come"
	case (c.pauses&pausedForSink != 0) != c.waitsForSink():
		return "input is paused for a sink exactly while it stands in that sink's queue"
	case c.Congested() && weight <= int64(c.cfg.lowMark), !c.Congested() && weight > int64(c.cfg.highMark):
		return "congestion follows the watermarks"
	case atRest && c.blocked && c.interest&Writable == 0:
		return "a full socket is watched for room"
	case atRest && c.stage == established && c.delivering() && c.input == inputOpen && c.interest&Readable == 0:
		return "a connection that wants input is watched for it"
	case atRest && c.closing() && c.stage >= established && c.watchdog == nil:
		return "a closing connection has a watchdog"
	}
	return ""
}

func (c *Conn) checkInvariants() {
	if rule := c.brokenInvariant(); rule != "" {
		c.failCheck(rule)
	}
}

// checkProgress finds a connection that keeps asking for visits in which nothing
// happens, which means that needsVisit and visit disagree.
func (c *Conn) checkProgress() {
	l := c.ch.loop
	if work := l.callbacks + l.counters.bytesIn.Load() + l.counters.bytesOut.Load(); work != l.checkedWork || !c.needsVisit() {
		l.checkedWork, l.emptyVisits = work, 0
		return
	}
	l.emptyVisits++
	if l.emptyVisits > 100_000 {
		c.failCheck("a visit that was asked for does something")
	}
}

func (c *Conn) failCheck(rule string) {
	defer c.mu.Unlock()
	panic(fmt.Sprintf("reactor: a bug has broken the rule that %s: %+v", rule, c.connState))
}
