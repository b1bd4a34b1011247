package reactor

import (
	"net"
	"runtime/pprof"
	"time"
)

// This file is the work that a loop is handed between polls: tasks and scheduled visits,
// and how it runs a user's callback.

// RunInLoop calls f at once if the caller is the loop, and otherwise acts like QueueInLoop.
// After Quit it refuses f in both cases.
func (l *Loop) RunInLoop(f func()) error {
	if f == nil || !l.InLoop() || !l.live() {
		return l.QueueInLoop(f)
	}
	f()
	return nil
}

// QueueInLoop makes the loop call f, after the tasks that were queued before it. If QueueInLoop
// returns nil, f runs exactly once. After Quit it returns net.ErrClosed, and f does not run.
// The queue has no bound. The loop serves its sockets after at most 1,024 tasks.
func (l *Loop) QueueInLoop(f func()) error {
	if f == nil {
		return errNoFunc
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.queue(f)
}

func (l *Loop) queue(f func()) error {
	if l.state != loopLive {
		return net.ErrClosed
	}
	l.tasks.push(f)
	l.wake()
	return nil
}

// runTasks runs the tasks that were queued before it began, and returns how many.
func (l *Loop) runTasks() int {
	l.mu.Lock()
	total := min(l.tasks.len(), turnBudget)
	for range total {
		task := l.tasks.pop()
		l.mu.Unlock()
		l.callback(nil, task)
		l.pace()
		l.mu.Lock()
	}
	l.mu.Unlock()
	return total
}

// workBudget is how long a loop stays with one job, when more of it waits,
// before it looks at its other jobs.
const workBudget = int64(2 * time.Millisecond)

// shortestVisit is how long a connection may work when the others have used up the turn's budget.
const shortestVisit = int64(200 * time.Microsecond)

// visitIsOver reports whether the connection that is being visited should let the others in.
func (l *Loop) visitIsOver() bool { return l.clock() > max(l.sliceEnds, l.now+shortestVisit) }

// dispatch passes each event to its channel's owner. It looks up the channel just before that,
// since an earlier callback may have closed its channel or changed the interest.
func (l *Loop) dispatch(events []event) {
	for _, ev := range events {
		var ready Events
		l.mu.Lock()
		ch := l.channels.lookup(ev.token)
		if ch != nil && ch.interest != 0 {
			ready = ev.ready & (ch.interest | Hangup | Failed)
		}
		l.mu.Unlock()
		if ready != 0 {
			ch.owner.handle(ready)
			l.pace()
		}
	}
}

// schedule makes the loop visit the channel's owner soon, even without an event. Its caller may
// hold any lock but the loop's.
func (ch *Channel) schedule() {
	l := ch.loop
	l.mu.Lock()
	defer l.mu.Unlock()
	if ch.attached && !ch.scheduled {
		ch.scheduled = true
		l.visits.push(ch)
		l.wake()
	}
}

// runVisits makes the visits that were scheduled before it began, and reports
// whether there were any.
func (l *Loop) runVisits(deadline int64) (visited bool) {
	l.mu.Lock()
	for n := l.visits.len(); n > 0 && l.now < deadline; n-- {
		ch := l.visits.pop()
		ch.scheduled, visited = false, true
		l.mu.Unlock()
		ch.owner.handle(0)
		l.pace()
		l.mu.Lock()
	}
	l.mu.Unlock()
	return visited
}

// callback runs a user's function outside any visit. peer may be nil.
func (l *Loop) callback(peer net.Addr, f func()) {
	l.enterCallback(peer)
	f()
	l.leaveCallback()
}

func (l *Loop) enterCallback(peer net.Addr) {
	l.callbacks++
	l.inCallback.Store(true)
	if l.stalls != nil {
		l.stalls.enter(peer)
	}
}

func (l *Loop) leaveCallback() {
	l.inCallback.Store(false)
	if l.stalls != nil {
		l.stalls.leave()
	}
}

// spawn starts a goroutine that Shutdown waits for.
func (l *Loop) spawn(f func()) {
	l.helpers.Add(1)
	go func() {
		defer l.helpers.Add(-1)
		pprof.SetGoroutineLabels(l.workerLabels)
		f()
	}()
}
