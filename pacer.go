package reactor

import "time"

// A pacer decides when a loop with nothing to do should poll instead of sleep,
// and when a loop that always has something to do should let others run.
//
// Sleeping and waking take longer than a quick peer does to answer. Polling
// through that gap pays if the peer is waiting on us alone. With many peers it
// would only burn the time in which their messages could gather into a batch.
type pacer struct {
	window int64 // how long to poll; 0: never

	slept     bool  // before the current turn
	turnEnd   int64 // of the last turn
	busySince int64

	last      token // the channel last served
	lastEnd   int64
	pollUntil int64 // 0 unless polling
	streak    int   // quick answers from last, in a row
	doubt     int   // the streak needed before polling; failures raise it
}

const (
	// The loop's system calls are raw, so the scheduler would otherwise leave it
	// running for 10ms at a time.
	yieldAfter = int64(500 * time.Microsecond)

	// What a sleep may add to the time that an answer seems to take.
	wakeLatency = int64(100 * time.Microsecond)

	maxDoubt = 1024
)

func (p *pacer) polling() bool { return p.pollUntil != 0 }

func (p *pacer) shouldYield() bool {
	if p.turnEnd-p.busySince < yieldAfter {
		return false
	}
	p.slept = true
	return true
}

// observe learns from a turn that ran from start to end.
func (p *pacer) observe(events []event, start, end int64) {
	p.turnEnd = end
	if p.slept {
		p.slept, p.busySince = false, start
	}
	if len(events) == 0 {
		if p.polling() && end > p.pollUntil {
			p.pollUntil, p.streak, p.doubt = 0, 0, min(2*p.doubt+2, maxDoubt)
		}
		return
	}
	if len(events) > 1 || events[0].token != p.last || start-p.lastEnd > p.window+wakeLatency {
		p.streak = 0
	} else if p.streak = min(p.streak+1, 2*maxDoubt); p.polling() {
		p.doubt = max(p.doubt-1, 0)
	}
	p.last, p.lastEnd, p.pollUntil = events[len(events)-1].token, end, 0
	if p.window > 0 && p.streak > p.doubt+1 {
		p.pollUntil = end + p.window
	}
}
