package reactor

// A loop has a queue of its own for connections that only have a broadcast to
// send, so that other visits need not wait behind thousands of them.

// A sender is such a connection.
type sender interface {
	sendBroadcast() // takes its lock
}

// queueSend does not wake the loop. If it returns true, the caller must.
func (l *Loop) queueSend(s sender) (asleep bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.sends.push(s)
	return l.wakeBy != 0
}

// largeAudience is the fewest members for which it pays to ask who is publishing.
const largeAudience = 64

// wakeForSends wakes loops for a message to that many members. If the publisher
// is a loop, more may follow from the same callback, and loops that began now
// would send twice to each member. So they are woken when the callback returns.
func wakeForSends(loops []*Loop, members int) {
	if len(loops) > 0 && members >= largeAudience && anyLoopInCallback() {
		if publisher := loopOf(goroutineID()); publisher != nil && publisher.inCallback.Load() {
			publisher.toWake = append(publisher.toWake, loops...)
			return
		}
	}
	for _, l := range loops {
		l.mu.Lock()
		l.wake()
		l.mu.Unlock()
	}
}

func (l *Loop) runSends(deadline int64) {
	l.mu.Lock()
	for l.sends.len() > 0 && l.now < deadline {
		s := l.sends.pop()
		l.mu.Unlock()
		s.sendBroadcast()
		l.pace()
		l.mu.Lock()
	}
	l.mu.Unlock()
}
