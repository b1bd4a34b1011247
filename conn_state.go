package reactor

import (
	"errors"
	"fmt"
	"slices"
)

// This file says what can happen next to a connection: its states, the causes that it
// collects for OnClose, and the invariants that hold between them.

// A connection is in three states at once: a stage, an input state and an output state. The
// table transitions lists every change that is allowed.
type state uint8

// The stage is how far the socket has come. The order matters.
const (
	connecting     state = iota // It is being dialled.
	awaitingHeader              // A trusted proxy has yet to send its PROXY header.
	handshaking                 // The transport is opening, which for a plain one takes no time.
	established
	failing // TLS has failed or was given up. Its last bytes, an alert say, are being sent.
	broken  // The socket has failed. What the peer sent first is still being read.
	aborted // The next visit resets the socket.
	closed
)

// The input state is what has become of the receiving direction.
const (
	inputOpen      state = closed + 1 + iota // The handler gets input, unless there is a pause.
	inputSkimmed                             // We have closed, and the protocol looks for the answer to its farewell.
	inputDiscarded                           // We have closed, and read only to find the peer's FIN.
	inputEnded                               // The peer has ended its TLS stream or its protocol, but we have not read its FIN.
	inputFinished                            // We have read the FIN.
)

// The output state is what has become of the sending direction. The order matters.
const (
	outputOpen      state = inputFinished + 1 + iota
	outputEnding          // After CloseWrite: the queue is being sent, and a FIN follows.
	outputEnded           // That FIN has been sent, and reading goes on.
	outputParting         // After a farewell that lets the peer's messages in: a FIN follows the peer's answer.
	outputParted          // That answer is overdue, so the FIN has been sent. Reading goes on.
	outputDetaching       // After Detach: the queue is being sent, and the socket is then handed over.
	outputClosing         // After Close: the queue is being sent, and a FIN follows.
	outputLingering       // That FIN has been sent. We wait for the peer's, or for silence.
)

// A change is something that happens to a connection.
type change uint8

const (
	socketConnected change = iota
	proxyConnected
	headerRead
	transportOpened
	tlsStarted
	tlsGivenUp
	socketFailed
	abortCalled
	socketClosed

	closeWriteCalled
	detachCalled
	closeCalled
	answerAwaited
	partingBegun
	finSent
	peerEnded
	finReceived
)

// A change moves each of the three states for which it has a row here, and leaves the others as
// they are.
var transitions = [...]struct {
	on   change
	from []state
	to   state
}{
	{socketConnected, []state{connecting}, handshaking},
	{proxyConnected, []state{connecting}, awaitingHeader},
	{headerRead, []state{awaitingHeader}, handshaking},
	{transportOpened, []state{handshaking}, established},
	{tlsStarted, []state{established}, handshaking},
	{tlsGivenUp, []state{handshaking, established}, failing},
	{socketFailed, []state{established}, broken},
	{abortCalled, []state{connecting, awaitingHeader, handshaking, established, failing, broken}, aborted},
	{socketClosed, []state{established, failing, aborted}, closed},

	{closeCalled, []state{inputOpen, inputSkimmed}, inputDiscarded},
	{answerAwaited, []state{inputOpen}, inputSkimmed},
	{peerEnded, []state{inputOpen, inputSkimmed}, inputEnded},
	{finReceived, []state{inputOpen, inputSkimmed, inputDiscarded, inputEnded}, inputFinished},

	{closeWriteCalled, []state{outputOpen}, outputEnding},
	{detachCalled, []state{outputOpen}, outputDetaching},
	{closeCalled, []state{outputOpen, outputEnding, outputParting, outputDetaching}, outputClosing},
	{closeCalled, []state{outputEnded, outputParted}, outputLingering},
	{answerAwaited, []state{outputOpen, outputParting}, outputClosing},
	{partingBegun, []state{outputOpen}, outputParting},
	{finSent, []state{outputParting}, outputParted},
	{finSent, []state{outputEnding}, outputEnded},
	{finSent, []state{outputClosing}, outputLingering},
}

// apply makes the transitions that the table has for a change, and reports whether any state
// changed.
func (s *connState) apply(what change) (moved bool) {
	for i := range transitions {
		if row := &transitions[i]; row.on == what {
			for _, present := range [...]*state{&s.stage, &s.input, &s.output} {
				if slices.Contains(row.from, *present) {
					*present, moved = row.to, true
				}
			}
		}
	}
	return moved
}

// A pause is a set of reasons to keep input from the handler, which setPause changes. All eight
// bits are taken, and a wider type would take a Conn past 256 bytes.
type pause uint8

const (
	pausedByUser      pause = 1 << iota // PauseRead was called.
	pausedForWork                       // As many calls of Go are unfinished as are allowed.
	pausedForAwait                      // The then callback of an Await has yet to return.
	pausedForServe                      // The serve function of Blocking has input, and has not asked for more.
	pausedForProtocol                   // The protocol holds a message that it cannot deliver yet.
	pausedForPace                       // The function of PaceReads has asked for a pause, whose timer has yet to run.
	pausedForGroup                      // A callback has published too much.
	pausedForSink                       // Input is waiting in the queue of a congested connection.
)

// The passingPauses end by themselves, so they are worth waiting for even after a reset. The
// pausesWithInput also hold input of their own, outside the connection's Buffer.
const (
	pausesWithInput = pausedForServe | pausedForProtocol
	passingPauses   = pausesWithInput | pausedForWork | pausedForAwait | pausedForPace | pausedForGroup
)

// A pending is a set of steps that are due. Each waits for a visit in which it is possible.
type pending uint8

const (
	pendingSetup    pending = 1 << iota
	pendingHandler          // SetHandler has been called, so the result of setup is not wanted.
	pendingOpen             // OnOpen is to be called.
	pendingOffer            // OnData is to get the input that it left, though no more has come.
	pendingRead             // The socket may have input, or have connected. It is not watched for input until it has been read.
	pendingEOF              // OnEOF is to be called.
	pendingShutdown         // OnShutdown is to be called.
	pendingFarewell         // The protocol is to look through the waiting input for the peer's farewell.
)

// A loss says whether output was dropped, and whether the peer can tell. The order matters.
type loss uint8

const (
	lostNothing loss = iota
	lostOpenly       // The peer gets an alert or can tell that replies are missing, so a FIN may follow.
	lostUnseen       // The peer would mistake a FIN for the true end, so it must get a reset.
)

// A connState is all that decides what a connection does next. Its invariants are in brokenInvariant.
type connState struct {
	stage, input, output state

	pauses   pause
	pending  pending
	loss     loss
	blocked  bool // The socket is full, and is watched for Writable.
	stopping bool // Shutdown or Drain has asked it to finish, which each handler is told once.

	// These are about the loop.
	interest  Events // what the poller has been told to watch for
	hungUp    bool   // The socket has hung up or failed, which the poller would report in every turn.
	scheduled bool   // A visit is coming or under way.
}

// take clears a pending step, and reports whether that step was pending.
func (s *connState) take(p pending) bool {
	was := s.has(p)
	s.pending &^= p
	return was
}

// The remaining methods of connState are questions, which change nothing.

func (s *connState) has(p pending) bool { return s.pending&p != 0 }

// writable reports whether the user may add to the output.
func (s *connState) writable() bool { return s.output == outputOpen && s.stage <= established }

// closing reports whether the connection has been closed, detached or aborted. Of the
// handler's callbacks, only OnClose can then follow.
func (s *connState) closing() bool { return s.output >= outputDetaching || s.stage >= aborted }

// parting reports whether the connection has been closed, but still delivers what the peer sent
// before it knew.
func (s *connState) parting() bool { return s.output == outputParting || s.output == outputParted }

// closeBegun reports whether the connection is closing or parting.
func (s *connState) closeBegun() bool { return s.closing() || s.parting() }

// open reports whether the connection has been established and is not closing.
func (s *connState) open() bool { return (s.stage == established || s.stage == broken) && !s.closing() }

// owesOpen reports whether OnOpen is the next callback.
func (s *connState) owesOpen() bool { return s.open() && s.has(pendingOpen) }

// takesInput reports whether the handler has yet to hear of the input's end.
func (s *connState) takesInput() bool { return s.input == inputOpen || s.has(pendingEOF) }

// delivering reports whether the handler can be given input now.
func (s *connState) delivering() bool {
	return s.open() && !s.has(pendingOpen|pendingFarewell) && s.pauses == 0
}

// discarding reports whether input is read only to be thrown away.
func (s *connState) discarding() bool {
	return s.output >= outputClosing && s.input != inputFinished && s.stage >= established && s.stage <= broken
}

// outwaitsPause reports whether a broken connection is in a pause after which input can be delivered.
func (s *connState) outwaitsPause() bool {
	return s.stage == broken && !s.closing() && s.pauses != 0 && s.pauses&^passingPauses == 0
}

// bothEnded reports whether CloseWrite and OnEOF have both come, after which a
// connection closes itself.
func (s *connState) bothEnded() bool {
	return (s.output == outputEnding || s.output == outputEnded) && !s.takesInput()
}

// canSend reports whether the kernel may be offered output now.
func (s *connState) canSend() bool {
	return !s.blocked && s.stage >= handshaking && s.stage <= failing
}

// A causeList is why a connection ended, joined into the one error that OnClose gets.
type causeList struct {
	err   error
	count int // how many errors err joins
}

// maxCauses bounds the size of a causeList, however many calls of Go fail.
const maxCauses = 4

// cause returns the error that OnClose would get now.
func (c *Conn) cause() error {
	if c.extras == nil {
		return nil
	}
	return c.extras.causes.err
}

// causeBeforeLast is cause without the error that was added last.
func (c *Conn) causeBeforeLast() error {
	if both, joined := c.cause().(*laterCause); joined {
		return both.first
	}
	return nil
}

// addCause notes a reason to close, unless the list is full. The first panic always counts.
func (c *Conn) addCause(err error) {
	if c.extras == nil || c.extras.causes.count < maxCauses || isPanic(err) && !isPanic(c.cause()) {
		c.joinCause(err)
	}
}

// joinCause puts err behind the earlier causes, even if the list is full.
func (c *Conn) joinCause(err error) {
	first := c.cause()
	if err == nil || errors.Is(first, err) {
		return
	}
	if first != nil {
		err = &laterCause{first, err}
	}
	list := &c.ensureExtras().causes
	list.err = err
	list.count++
	c.traits &^= saidAll
}

// A laterCause is two errors. Unlike fmt.Errorf, making one does not call their Error
// methods, which are a user's code and may want the lock.
type laterCause struct{ first, then error }

func (e *laterCause) Error() string   { return fmt.Sprintf("%v; then %v", e.first, e.then) }
func (e *laterCause) Unwrap() []error { return []error{e.first, e.then} }

// checked says whether a connection's invariants are checked, each time that unlock runs. That is
// so in builds with -race or the tag reactor_faults.
const checked = raceEnabled || faultsEnabled

// brokenInvariant returns the first of a connection's invariants that does not hold, or "". They
// hold whenever unlock releases mu, but not always during a callback.
func (c *Conn) brokenInvariant() string {
	ended, atRest := c.stage >= broken, !c.scheduled && c.stage < broken
	weight := c.out.weight()
	_, bridged := c.transport.(*bridge)
	polled := atRest && !bridged
	switch {
	case c.sock() == noSocket && !bridged && c.stage > connecting && c.stage < aborted:
		return "there is a socket or a bridge from the handshake until the end"
	case ended && c.stage != closed && (c.loss != lostUnseen || c.cause() == nil):
		return "a broken or aborted connection has a cause, and ends in a reset"
	case ended && weight > 0:
		return "a broken or aborted connection holds no output"
	case c.out.box != nil && c.out.box.unpinned != nil:
		return "all shared output is counted"
	case c.stage >= aborted && c.inputCharged != 0:
		return "an aborted connection counts for no memory"
	case c.loss != lostNothing && (c.cause() == nil || c.writable()):
		return "after a loss there is a cause, and no more is written"
	case c.stage == failing && (c.output < outputClosing || !c.out.box.empty()):
		return "after TLS has failed, only the transport's own bytes are sent"
	case (c.output == outputEnded || c.output == outputParted || c.output == outputLingering) && !c.out.box.empty():
		return "a FIN comes after all the output"
	case c.protocol == nil && (c.parting() || c.input == inputSkimmed):
		return "only a protocol waits for an answer to its farewell"
	case (c.input == inputDiscarded || c.input == inputSkimmed) && c.output < outputClosing, c.input == inputOpen && c.output >= outputClosing:
		return "input is discarded exactly from Close on"
	case c.has(pendingEOF) && c.input == inputOpen:
		return "OnEOF comes only after the peer has ended"
	case c.stage != closed && (c.pauses&pausedForWork != 0) != (c.inFlight() >= c.cfg.maxInFlight):
		return "input is paused for work exactly while the limit is reached"
	case c.thensToCome() > 0 && !c.awaiting():
		return "input is paused while the then callback of an Await is to come"
	case (c.pauses&pausedForServe != 0) != (c.in.serving() && !c.in.serveJob().isWaiting()):
		return "input is paused for serve exactly while that is not waiting for more"
	case c.pauses&pausedForPace != 0 && c.in.readPace() == nil:
		return "only a paced connection is paused for its pace"
	case (c.pauses&pausedForSink != 0) != c.waitsForSink():
		return "input is paused for a sink exactly while it stands in that sink's queue"
	case c.Congested() && weight <= int64(c.cfg.lowMark), !c.Congested() && weight > int64(c.cfg.highMark):
		return "congestion follows the watermarks"
	case polled && c.blocked && c.interest&Writable == 0:
		return "a full socket is watched for room"
	case polled && c.stage == established && c.delivering() && c.input == inputOpen && c.interest&Readable == 0:
		return "a connection that wants input is watched for it"
	case atRest && c.closeBegun() && c.stage >= established && (c.watchdog == nil || c.watchdog.phase != phaseClosing):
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
