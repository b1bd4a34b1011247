package reactor

import (
	"syscall"
	"time"
)

// A Timer calls a function on a loop, once or repeatedly. It is never early, and on an idle loop it
// is late by at most a tick; see [WithTimerTick]. Timers that are due in the same tick run in no
// particular order. Starting, stopping and resetting take constant time. Starting with a nil
// function panics.
type Timer struct {
	entry timerEntry // guarded by the loop's mu
}

type timerEntry = wheelEntry[timerJob]

// A timerJob never changes. It is kept small, because a loop may hold millions of timers.
type timerJob struct {
	f func()
	*timerTraits
}

// timerTraits are the settings of a timer. A timer that repeats or has a group has its own
// timerTraits, and all the other timers of a loop share one.
type timerTraits struct {
	// Fixed.
	loop  *Loop
	group *timerGroup // or nil
	every bool

	// Guarded by loop.mu.
	period time.Duration
	index  int // in group.pending
}

// A timerGroup is a connection's timers, which end together. It is guarded by the loop's mu.
type timerGroup struct {
	pending []*timerEntry
	stopped bool
}

// AfterFunc calls f on the loop once d has passed, counted from this call. If d is not
// positive, f runs in the next turn. After Quit the Timer never runs.
func (l *Loop) AfterFunc(d time.Duration, f func()) *Timer { return l.plainTimers.start(d, f) }

// Every calls f on the loop each time another d has passed. It does not drift, and it skips the
// calls that a busy loop has missed. A d shorter than the tick means every tick.
func (l *Loop) Every(d time.Duration, f func()) *Timer {
	return (&timerTraits{loop: l, every: true}).start(d, f)
}

func (traits *timerTraits) start(d time.Duration, f func()) *Timer {
	if f == nil {
		panic(errNoFunc) // here, rather than later on the loop
	}
	t := new(traits.idle(f))
	t.Reset(d)
	return t
}

// idle returns a timer that Reset can start.
func (traits *timerTraits) idle(f func()) Timer { return Timer{timerEntry{job: timerJob{f, traits}}} }

// Reset starts the timer again, to run after d, and reports whether it was pending. For a timer
// from Every, d is the new period. It allocates nothing. It has no effect once the timer's loop has
// quit or its connection has closed.
func (t *Timer) Reset(d time.Duration) bool {
	e := &t.entry
	l, g, now := e.job.loop, e.job.group, e.job.loop.clock()
	l.mu.Lock()
	pending := e.slot != nil
	if l.state == loopLive && (g == nil || !g.stopped) {
		if !pending {
			g.track(e)
		}
		if e.job.every {
			e.job.period = d
		}
		l.wheel.set(e, after(now, d), now)
		if l.wheel.next() < l.wakeBy {
			l.wake()
		}
	}
	l.mu.Unlock()
	return pending
}

// Stop cancels the timer. True means that it was pending and will not run again. Stop does not wait
// for a call that has begun. It is harmless on a nil Timer.
func (t *Timer) Stop() bool {
	if t == nil {
		return false
	}
	e, l := &t.entry, t.entry.job.loop
	l.mu.Lock()
	pending := l.wheel.remove(e)
	if pending {
		e.job.group.untrack(e)
	}
	l.mu.Unlock()
	return pending
}

// Active reports whether the timer is pending. A nil Timer is not.
func (t *Timer) Active() bool {
	if t == nil {
		return false
	}
	l := t.entry.job.loop
	l.mu.Lock()
	defer l.mu.Unlock()
	return t.entry.slot != nil
}

func (l *Loop) runTimers() {
	now := l.now
	l.mu.Lock()
	l.wheel.advance(now)
	for range turnBudget {
		e := l.wheel.popDue(now)
		if e == nil {
			break
		}
		if e.job.every {
			l.wheel.repeat(e, int64(max(e.job.period, 1)), l.clock())
		} else {
			e.job.group.untrack(e)
		}
		l.mu.Unlock()
		l.callback(nil, e.job.f)
		l.pace()
		l.mu.Lock()
	}
	l.mu.Unlock()
}

func (g *timerGroup) track(e *timerEntry) {
	if g != nil {
		e.job.index = len(g.pending)
		g.pending = append(g.pending, e)
	}
}

func (g *timerGroup) untrack(e *timerEntry) {
	if g != nil {
		last := len(g.pending) - 1
		moved := g.pending[last]
		g.pending[e.job.index], moved.job.index = moved, e.job.index
		g.pending[last], g.pending = nil, g.pending[:last]
	}
}

// stop ends the group's timers for good.
func (g *timerGroup) stop(l *Loop) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, e := range g.pending {
		l.wheel.remove(e)
	}
	g.pending, g.stopped = nil, true
}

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
