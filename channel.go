package reactor

import (
	"net"
	"strings"
)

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

// SetInterest replaces the events of interest. After Close, or the loop's end, it returns
// net.ErrClosed.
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

// Events is a set of things that can happen to a descriptor.
type Events uint8

// The events of [Loop.Watch].
const (
	Readable Events = 1 << iota // a read would not block
	Writable                    // a write would not block
	Hangup                      // both directions have ended; data may remain to be read
	Failed                      // the descriptor has an error to report
)

// String returns the names of the events, joined by "|", or "0".
func (e Events) String() string {
	var names []string
	for i, name := range [...]string{"Readable", "Writable", "Hangup", "Failed"} {
		if e&(1<<i) != 0 {
			names = append(names, name)
		}
	}
	if names == nil {
		return "0"
	}
	return strings.Join(names, "|")
}

// Each build has one kind of poller. It is level-triggered, and has these methods:
//
//	update(fd, token, from, to) changes an interest; with none, fd is not in the set
//	wait() returns what is ready, sleeping if its sleepFunc allows
//	wake() ends a sleep
//	yield() lets the goroutines that wait on the network run
//	close()
//
// Only the loop calls wait and yield.

// The poller calls its sleepFunc when nothing is ready. The result says whether the loop may
// sleep, and until when.
type sleepFunc func() (until int64, ok bool)

type event struct {
	token token
	ready Events
}

// readiness translates the kernel's mask, given its bit for each event.
func readiness(mask, readable, writable, hangup, failed uint32) (ready Events) {
	for i, bit := range [...]uint32{readable, writable, hangup, failed} {
		if mask&bit != 0 {
			ready |= 1 << i
		}
	}
	return ready
}

// A loop counts its channels by role, so that Drain and Shutdown know when those that they wait for
// have closed.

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

// A token identifies a value to the kernel, which must not hold Go pointers. The generation
// tells a slot's present value from its earlier ones.
type token struct{ slot, generation int32 }

// A slotTable finds a value by its token. A loop's channels are not indexed by descriptor,
// because every loop's table would then need a slot for every descriptor of the process.
type slotTable[T any] struct {
	slots []tableSlot[T]
	free  int32 // the first free slot, or len(slots) if there is none
}

type tableSlot[T any] struct {
	value      *T
	generation int32
	nextFree   int32
}

func (t *slotTable[T]) add(value *T) (slot int32) {
	if int(t.free) == len(t.slots) {
		t.slots = append(t.slots, tableSlot[T]{nextFree: t.free + 1})
	}
	slot = t.free
	t.slots[slot].value, t.free = value, t.slots[slot].nextFree
	return slot
}

func (t *slotTable[T]) remove(slot int32) {
	s := &t.slots[slot]
	s.generation++
	s.value, s.nextFree, t.free = nil, t.free, slot
}

func (t *slotTable[T]) token(slot int32) token { return token{slot, t.slots[slot].generation} }

// lookup returns nil for the token of a value that has been removed.
func (t *slotTable[T]) lookup(tok token) *T {
	if s := &t.slots[tok.slot]; s.generation == tok.generation {
		return s.value
	}
	return nil
}
