package reactor

import "net"

// RunInLoop calls f now if the caller is the loop, and is QueueInLoop otherwise.
// After Quit it refuses f either way.
func (l *Loop) RunInLoop(f func()) error {
	if f == nil || !l.InLoop() || !l.live() {
		return l.QueueInLoop(f)
	}
	f()
	return nil
}

// QueueInLoop has the loop call f, after the tasks queued before it. Either f
// runs exactly once or, after Quit, the result is net.ErrClosed. The queue has
// no bound. The loop serves its sockets at least once in 1,024 tasks.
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
	l.counters.tasks.Add(1)
	l.wake()
	return nil
}

// Taking several tasks at once leaves the lock to those who queue them.
const tasksAtOnce = 64

// runTasks runs the tasks that were queued before it began, and returns how many.
func (l *Loop) runTasks() int {
	l.mu.Lock()
	total := min(l.tasks.len(), turnBudget)
	for left := total; left > 0; left -= tasksAtOnce {
		tasks := make([]func(), min(left, tasksAtOnce), tasksAtOnce)
		for i := range tasks {
			tasks[i] = l.tasks.pop()
		}
		l.mu.Unlock()
		for _, task := range tasks {
			l.counters.tasks.Add(-1)
			l.callback(nil, task)
			l.pace()
		}
		l.mu.Lock()
	}
	l.mu.Unlock()
	return total
}
