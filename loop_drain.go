package reactor

// This file is a loop's part in Drain and Shutdown.

// A role says how Drain and Shutdown treat a Channel.
type role uint8

const (
	roleWatch    role = iota // Neither Drain nor Shutdown waits for it.
	roleListener             // Drain closes it.
	roleInbound              // It is an accepted or adopted connection, for which Drain waits.
	roleOther                // It is a dialled connection or a packet socket, which go on until Shutdown.
)

// refuses reports whether the loop rejects new channels of a role. It needs l.mu.
func (l *Loop) refuses(r role) bool {
	return l.state != loopLive || l.whenEmpty != nil && r != roleWatch || l.draining && r == roleListener
}

// count adds delta to the number of channels of a role, and notifies Drain or Shutdown when the
// last has gone. It needs l.mu.
func (l *Loop) count(r role, delta int) {
	if r == roleInbound {
		l.inbound += delta
		if l.inbound == 0 && l.inboundGone != nil {
			close(l.inboundGone)
			l.inboundGone = nil
		}
	}
	if r != roleWatch {
		l.sockets += delta
		if l.sockets == 0 && l.whenEmpty != nil {
			l.queue(l.whenEmpty)
		}
	}
}

// drainInbound closes the listeners, and asks inbound connections to finish.
func (l *Loop) drainInbound() {
	l.mu.Lock()
	l.draining = true
	l.mu.Unlock()
	for _, ch := range l.attached() {
		if ch.role == roleListener || ch.role == roleInbound {
			ch.owner.shutdown()
		}
	}
}

func (l *Loop) isDraining() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.draining
}

// whenInboundAreGone returns a channel that is closed when the loop has no inbound connections,
// or nil if it has none now.
func (l *Loop) whenInboundAreGone() <-chan struct{} {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.inbound > 0 && l.inboundGone == nil {
		l.inboundGone = make(chan struct{})
	}
	return l.inboundGone
}

// shutDown refuses new sockets, asks the present ones to finish, and has the loop
// call whenEmpty when they have. Only its first call counts.
func (l *Loop) shutDown(whenEmpty func()) {
	l.mu.Lock()
	if l.whenEmpty != nil {
		l.mu.Unlock()
		return
	}
	l.whenEmpty = whenEmpty
	l.count(roleOther, 0)
	l.mu.Unlock()
	l.refuseDials()
	for _, ch := range l.attached() {
		ch.owner.shutdown()
	}
}

func (l *Loop) attached() (all []*Channel) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, s := range l.channels.slots {
		if s.value != nil {
			all = append(all, s.value)
		}
	}
	return all
}
