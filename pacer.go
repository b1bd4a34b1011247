package reactor

import (
	"runtime"
	"time"
)

// A yielder decides when a loop that always has something to do should let other goroutines
// run. The loop's system calls are raw, so the scheduler would otherwise leave the loop running
// for a whole time slice.
type yielder struct {
	ranSince    int64 // when the loop last slept or yielded
	parkedSince int64 // when it last slept or yielded to the network
	away        int64 // how long the last yield took
	unclocked   int   // how many more pieces of work may pass before the clock is read
}

const (
	shortestRun = int64(800 * time.Microsecond)
	longestRun  = int64(10 * time.Millisecond) // the scheduler's slice

	// Yielding to the network costs system calls, so it is done less often.
	networkRun = int64(3 * time.Millisecond)
)

// due reports whether the loop should yield. The loop may run for half as long as its last
// yield took. With a shorter run, goroutines that use their whole time slices would starve the
// loop. With a longer run, two loops on one P would keep lengthening each other's runs.
func (y *yielder) due(now int64) bool {
	return now-y.ranSince >= min(max(y.away/2, shortestRun), longestRun)
}

func (y *yielder) noteSleep(woke int64)       { y.ranSince, y.parkedSince = woke, woke }
func (y *yielder) noteYield(left, back int64) { y.ranSince, y.away = back, back-left }

// While pieces of work are quick, the clock is read only once for several pieces. Reading it
// every time makes a stream of tasks 20% slower (benchmark: task).
const (
	piecesAtOnce = 4
	quickPieces  = int64(100 * time.Microsecond) // the time within which piecesAtOnce pieces count as quick
)

// pace is called after each piece of a loop's work. It keeps l.now nearly up to date, and
// yields when that is due.
func (l *Loop) pace() {
	if l.owed != nil {
		l.assistNow()
	}
	y := &l.yielder
	if y.unclocked > 0 {
		y.unclocked--
		return
	}
	now := l.clock()
	if now-l.now < quickPieces {
		y.unclocked = piecesAtOnce - 1
	}
	l.now = now
	if !y.due(now) {
		return
	}
	runtime.Gosched() // This is what lets the runtime's own timers run.
	if now-y.parkedSince >= networkRun {
		l.poller.yield()
		y.parkedSince = now
	}
	l.now = l.clock()
	y.noteYield(now, l.now)
}

// A spinner decides when a loop with nothing to do should poll instead of sleep.
//
// A quick peer can answer in less time than the loop needs to sleep and wake. Polling through
// that gap pays off if the loop has only that one peer to serve. With many peers, polling only
// wastes CPU, since during a sleep their messages would gather into a batch.
type spinner struct {
	window int64 // how long to poll; 0 turns polling off

	last      token // the channel last served
	lastEnd   int64
	pollUntil int64 // 0 unless polling
	streak    int   // how many quick answers in a row that channel has given
	needed    int   // the streak that starts polling; it rises whenever polling finds nothing
}

const (
	// wakeLatency is how much a sleep can add to the measured time of an answer.
	wakeLatency = int64(100 * time.Microsecond)

	maxNeeded = 1024
)

func (s *spinner) polling() bool { return s.pollUntil != 0 }

// observe decides, after a turn that ran from start to end, whether the loop should poll next.
func (s *spinner) observe(events []event, start, end int64) {
	if len(events) == 0 {
		if s.polling() && end > s.pollUntil {
			s.pollUntil, s.streak, s.needed = 0, 0, min(2*s.needed+2, maxNeeded)
		}
		return
	}
	if len(events) > 1 || events[0].token != s.last || start-s.lastEnd > s.window+wakeLatency {
		s.streak = 0
	} else {
		s.streak = min(s.streak+1, 2*maxNeeded)
		if s.polling() {
			s.needed = max(s.needed-1, 0)
		}
	}
	s.last, s.lastEnd, s.pollUntil = events[len(events)-1].token, end, 0
	if s.window > 0 && s.streak > s.needed+1 {
		s.pollUntil = end + s.window
	}
}
