package reactor

// A loop has a queue of its own for connections that only have a broadcast to
// send, so that other visits need not wait behind thousands of them.

// A sender is such a connection. Its methods take its lock.
type sender interface {
	// sendBroadcast copies the output to space, if it fits, for the loop to send. If it
	// does not, the sender sends for itself and returns no data.
	sendBroadcast(space []byte) (socket, []byte)

	// finishBroadcast follows the send of that data.
	finishBroadcast(batchedSend)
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
		if publisher := loopOf(goroutineID()); publisher != nil {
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
	for l.now < deadline {
		batch := make([]sender, 0, sendsAtOnce)
		l.mu.Lock()
		for l.sends.len() > 0 && len(batch) < sendsAtOnce {
			batch = append(batch, l.sends.pop())
		}
		l.mu.Unlock()
		if len(batch) == 0 {
			return
		}
		if l.ring != nil && len(batch) >= smallestBatch {
			l.sendTogether(batch)
		} else {
			for _, s := range batch {
				s.sendBroadcast(nil)
			}
		}
		l.pace()
	}
}

// smallestBatch is the fewest sends for which the ring is used.
const smallestBatch = 4

// sendTogether sends copies, since a connection that is aborted meanwhile frees its
// own output, and the loop may not hold the locks of all.
func (l *Loop) sendTogether(senders []sender) {
	sends, space, n := make([]batchedSend, 0, sendsAtOnce), l.area.batchSpace(), 0
	for _, s := range senders {
		if sock, data := s.sendBroadcast(space[:0:min(len(space), largeWrite)]); len(data) > 0 {
			sends, space = append(sends, batchedSend{sock: sock, data: data}), space[len(data):]
			senders[n], n = s, n+1
		}
	}
	if n == 0 {
		return
	}
	done, err := l.ring.send(sends)
	for i, s := range sends {
		if i >= done {
			s.sent, s.err = s.sock.send(s.data)
		}
		senders[i].finishBroadcast(s)
	}
	if err != nil {
		l.closeRing()
		l.cfg.logNoRing(err)
	}
}

func (l *Loop) openRing() {
	var err error
	if l.ring, err = newRing(); err != nil {
		l.cfg.logNoRing(err)
	}
}

func (l *Loop) closeRing() {
	if l.ring != nil {
		l.ring.close()
		l.ring = nil
	}
}
