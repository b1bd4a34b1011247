package reactor

import "time"

// A yielder decides when a loop that always has something to do should let other
// goroutines run. Its system calls are raw, so the scheduler would otherwise
// leave it running for a whole time slice.
type yielder struct {
	rested   bool  // the loop slept or yielded before the current turn
	yielded  bool  // of the two
	turnEnd  int64 // of the last turn
	runSince int64
	away     int64 // how long the last yield took
}

const (
	shortestRun = int64(500 * time.Microsecond)
	longestRun  = int64(10 * time.Millisecond) // the scheduler's slice
)

// due lets the loop run for half as long as others last kept it waiting. Any
// less, and goroutines that use their whole slices would starve it; any more,
// and two loops on one P would keep each other's runs long for ever.
func (y *yielder) due() bool {
	y.yielded = y.turnEnd-y.runSince >= min(max(y.away/2, shortestRun), longestRun)
	y.rested = y.yielded
	return y.yielded
}

// observe learns from a turn that ran from start to end.
func (y *yielder) observe(start, end int64) {
	if y.yielded {
		y.away = start - y.turnEnd
	}
	if y.rested {
		y.runSince = start
	}
	y.turnEnd = end
}

// A spinner decides when a loop with nothing to do should poll instead of sleep.
//
// Sleeping and waking take longer than a quick peer does to answer. Polling
// through that gap pays if the peer is waiting on us alone. With many peers it
// would only burn the time in which their messages could gather into a batch.
type spinner struct {
	window int64 // how long to poll; 0: never

	last      token // the channel last served
	lastEnd   int64
	pollUntil int64 // 0 unless polling
	streak    int   // quick answers from last, in a row
	doubt     int   // the streak needed before polling; failures raise it
}

const (
	// What a sleep may add to the time that an answer seems to take.
	wakeLatency = int64(100 * time.Microsecond)

	maxDoubt = 1024
)

func (s *spinner) polling() bool { return s.pollUntil != 0 }

// observe learns from a turn that ran from start to end.
func (s *spinner) observe(events []event, start, end int64) {
	if len(events) == 0 {
		if s.polling() && end > s.pollUntil {
			s.pollUntil, s.streak, s.doubt = 0, 0, min(2*s.doubt+2, maxDoubt)
		}
		return
	}
	if len(events) > 1 || events[0].token != s.last || start-s.lastEnd > s.window+wakeLatency {
		s.streak = 0
	} else if s.streak = min(s.streak+1, 2*maxDoubt); s.polling() {
		s.doubt = max(s.doubt-1, 0)
	}
	s.last, s.lastEnd, s.pollUntil = events[len(events)-1].token, end, 0
	if s.window > 0 && s.streak > s.doubt+1 {
		s.pollUntil = end + s.window
	}
}
