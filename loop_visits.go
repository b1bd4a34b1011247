package reactor

import "time"

// workBudget is how long a loop stays with one job, when more of it waits,
// before it looks at its other jobs.
const workBudget = int64(2 * time.Millisecond)

// dispatch looks each event up as its time comes, since an earlier callback may
// have closed its channel or changed the interest.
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

// schedule has the loop visit the owner soon, though no event has come. Its
// caller may hold any lock but the loop's.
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
