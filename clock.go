package reactor

import (
	"syscall"
	"time"
)

// A timeSource is the time that a loop keeps. Every deadline, and every time that is
// compared with one, comes from the clock of the loop that it belongs to.
type timeSource struct{ epoch time.Time }

var (
	// realTime is also for the kernel's timers, and for measuring how long a computation takes.
	realTime = timeSource{time.Now()}

	// Every bubble of testing/synctest starts at midnight on 1 January 2000. An epoch that
	// is a whole day earlier keeps the clock above 0, and the ticks of timers on round times.
	bubbleTime = timeSource{time.Date(1999, time.December, 31, 0, 0, 0, 0, time.UTC)}
)

// clock returns monotonic nanoseconds since the epoch.
func (s *timeSource) clock() int64 { return s.nanoseconds(time.Since(s.epoch)) }

// clockAt is clock for a caller that has just called time.Now.
func (s *timeSource) clockAt(now time.Time) int64 { return s.nanoseconds(now.Sub(s.epoch)) }

func (s *timeSource) nanoseconds(sinceEpoch time.Duration) int64 {
	if sinceEpoch >= 0 {
		return int64(sinceEpoch)
	}
	// The caller is in a bubble, where package time gives a fake time, but wants the real one.
	var now syscall.Timeval
	syscall.Gettimeofday(&now)
	return now.Nano() - s.epoch.UnixNano()
}

// inBubble reports whether the caller is in a bubble of testing/synctest, which is the
// only place where time.Now has no monotonic reading for Round to strip.
func inBubble() bool {
	now := time.Now()
	return now == now.Round(0)
}

// after returns now+d, or never if that overflows.
func after(now int64, d time.Duration) int64 {
	return now + min(max(int64(d), 0), never-now)
}

// timeUntil returns a positive wait, in real time, that every kernel interface can hold.
func timeUntil(deadline int64) time.Duration {
	return min(max(time.Duration(deadline-realTime.clock()), 1), 20*24*time.Hour)
}
