package reactor

import "time"

// A Timer calls a function on a loop, once or repeatedly. It is never early,
// and on an idle loop it is late by at most a tick; see [WithTimerTick].
// Timers that are due in the same tick run in no particular order. Starting,
// stopping and resetting take constant time. Starting with a nil function panics.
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

// A timerGroup is a connection's timers, which end together. It is guarded by
// the loop's mu.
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

// Reset starts the timer again, to run after d, and reports whether it was
// pending. For a timer from Every, d is the new period. It allocates nothing.
// It has no effect once the timer's loop has quit or its connection has closed.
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

// Stop cancels the timer. True means that it was pending and will not run
// again. Stop does not wait for a call that has begun. It is harmless on a nil
// Timer.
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
