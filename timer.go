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

type timerJob struct {
	group  *timerGroup // fixed
	f      func()      // fixed
	period time.Duration
	index  int32 // in group.pending
	every  bool
}

// A timerGroup is timers that end together: a loop's, or a connection's.
type timerGroup struct {
	loop *Loop

	// Guarded by loop.mu. The loop's own group needs neither; it has the wheel.
	pending []*timerEntry
	stopped bool
}

// AfterFunc calls f on the loop once d has passed, counted from this call. If d
// is not positive, that is in the next turn. After Quit the Timer never runs.
func (l *Loop) AfterFunc(d time.Duration, f func()) *Timer { return l.timers.start(d, false, f) }

// Every calls f on the loop each time another d has passed. It does not drift,
// and it skips beats that a busy loop has missed. A d shorter than the tick
// means every tick.
func (l *Loop) Every(d time.Duration, f func()) *Timer { return l.timers.start(d, true, f) }

func (g *timerGroup) start(d time.Duration, every bool, f func()) *Timer {
	if f == nil {
		panic(errNoFunc) // here, rather than later on the loop
	}
	t := &Timer{timerEntry{job: timerJob{group: g, f: f, every: every}}}
	t.Reset(d)
	return t
}

// Reset starts the timer again, to run after d, and reports whether it was
// pending. For a timer from Every, d is the new period. It allocates nothing.
// It has no effect once the timer's loop has quit or its connection has closed.
func (t *Timer) Reset(d time.Duration) bool {
	e, g := &t.entry, t.entry.job.group
	l, now := g.loop, clock()
	l.mu.Lock()
	pending := e.slot != nil
	if l.state == loopLive && !g.stopped {
		if !pending {
			g.track(e)
		}
		e.job.period = d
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
	g := t.entry.job.group
	g.loop.mu.Lock()
	pending := g.loop.wheel.remove(&t.entry)
	if pending {
		g.untrack(&t.entry)
	}
	g.loop.mu.Unlock()
	return pending
}

// Active reports whether the timer is pending. A nil Timer is not.
func (t *Timer) Active() bool {
	if t == nil {
		return false
	}
	l := t.entry.job.group.loop
	l.mu.Lock()
	defer l.mu.Unlock()
	return t.entry.slot != nil
}

func (l *Loop) runTimers() (n int) {
	l.mu.Lock()
	l.wheel.advance(l.now)
	for ; n < turnBudget; n++ {
		e := l.wheel.popDue(l.now)
		if e == nil {
			break
		}
		if e.job.every {
			l.wheel.repeat(e, int64(max(e.job.period, 1)), clock())
		} else {
			e.job.group.untrack(e)
		}
		l.mu.Unlock()
		l.callback(e.job.f)
		l.mu.Lock()
	}
	l.mu.Unlock()
	return n
}

func (g *timerGroup) track(e *timerEntry) {
	if g != &g.loop.timers {
		e.job.index = int32(len(g.pending))
		g.pending = append(g.pending, e)
	}
}

func (g *timerGroup) untrack(e *timerEntry) {
	if last := len(g.pending) - 1; last >= 0 {
		moved := g.pending[last]
		g.pending[e.job.index], moved.job.index = moved, e.job.index
		g.pending[last], g.pending = nil, g.pending[:last]
	}
}

// stop ends the group's timers for good.
func (g *timerGroup) stop() {
	g.loop.mu.Lock()
	defer g.loop.mu.Unlock()
	for _, e := range g.pending {
		g.loop.wheel.remove(e)
	}
	g.pending, g.stopped = nil, true
}
