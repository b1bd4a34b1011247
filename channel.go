package reactor

import "net"

// A Channel registers a descriptor with a loop. It holds the events of interest, and the
// callback for them. It never owns the descriptor.
type Channel struct {
	// Fixed once attached; a connection sets fd, under its own lock, before any interest.
	loop  *Loop
	owner owner
	fd    int32
	slot  int32
	role  role

	// Guarded by loop.mu.
	interest  Events
	attached  bool
	scheduled bool // It is in loop.visits.
}

// An owner is what stands behind a Channel: a connection, an acceptor, a packet
// socket or a user's Watch. The loop calls it with no lock held.
type owner interface {
	handle(ready Events) // ready is 0 for a visit that schedule asked for
	shutdown()           // finish gracefully, then close the Channel
	abort(cause error)   // close the Channel, now or on the next visit
}

// Watch makes the loop call f while fd is ready for any of the events in interest. Watching is
// level-triggered: f is called in every turn until it reads, writes or changes the interest.
// While the interest is empty, no event is delivered. Otherwise Hangup and Failed are delivered
// even if the interest lacks them. Reading does not clear Hangup, so close the Channel when
// Hangup comes. f may run before Watch returns.
//
// fd should be a non-blocking socket, pipe or device. The caller still owns fd, and must keep
// its os.File from being garbage collected. Close the Channel first and then the descriptor,
// both on the loop. Otherwise f may still be called after the descriptor's number has been
// reused.
func (l *Loop) Watch(fd int, interest Events, f func(ready Events)) (*Channel, error) {
	if f == nil {
		return nil, errNoFunc
	}
	if fd < 0 || fd != int(int32(fd)) {
		return nil, opError("Watch", errBadDescriptor)
	}
	w := &watch{f: f}
	if err := l.attach(&w.ch, w, roleWatch, fd, interest); err != nil {
		return nil, opError("Watch", err)
	}
	return &w.ch, nil
}

type watch struct {
	ch Channel
	f  func(Events)
}

func (w *watch) handle(ready Events) { w.ch.loop.callback(nil, func() { w.f(ready) }) }
func (w *watch) shutdown()           {}
func (w *watch) abort(error)         { w.ch.Close() }

func (l *Loop) attach(ch *Channel, o owner, r role, fd int, interest Events) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.refuses(r) {
		return net.ErrClosed
	}
	if l.alarm != nil && fd != int(noSocket) { // A connection gets its socket later.
		return errOnlyPipes
	}
	*ch = Channel{loop: l, owner: o, role: r, fd: int32(fd)}
	ch.slot = l.channels.add(ch)
	if err := ch.update(interest); err != nil {
		l.channels.remove(ch.slot)
		return err
	}
	ch.attached = true
	l.count(r, +1)
	return nil
}

// SetInterest replaces the events of interest. After Close, or the loop's end,
// it returns net.ErrClosed.
func (ch *Channel) SetInterest(e Events) error {
	l := ch.loop
	l.mu.Lock()
	defer l.mu.Unlock()
	if !ch.attached || l.state == loopEnded {
		return net.ErrClosed
	}
	return ch.update(e)
}

func (ch *Channel) update(e Events) error {
	if e > Readable|Writable|Hangup|Failed {
		return errBadEvents
	}
	if e == ch.interest {
		return nil
	}
	err := ch.loop.poller.update(int(ch.fd), ch.loop.channels.token(ch.slot), ch.interest, e)
	if err == nil || e == 0 { // removal fails only if the descriptor is gone already
		ch.interest = e
	}
	return err
}

// Active reports whether the Channel is open and its loop has not ended.
func (ch *Channel) Active() bool {
	ch.loop.mu.Lock()
	defer ch.loop.mu.Unlock()
	return ch.attached && ch.loop.state != loopEnded
}

// Close stops watching; the descriptor stays open. When called on the loop, Close also drops
// the events that were polled but not yet delivered. When called from another goroutine, it
// does not wait for a callback that is under way. A second Close returns net.ErrClosed.
func (ch *Channel) Close() (err error) {
	l := ch.loop
	l.mu.Lock()
	defer l.mu.Unlock()
	if !ch.attached {
		return net.ErrClosed
	}
	if l.state != loopEnded {
		err = ch.update(0)
	}
	ch.attached = false
	l.channels.remove(ch.slot)
	l.count(ch.role, -1)
	return err
}
