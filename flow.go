package reactor

import (
	"slices"
	"sync"
	"sync/atomic"
)

// This file is back-pressure. A connection whose queued output passes the high watermark is
// congested, and the connections that it throttles are not read until it has drained. It is
// called their sink, and they wait for their turn in its sinkQueue.

// A flowControl belongs to a connection that has been congested, or has been named in a call of
// ThrottleBy.
type flowControl struct {
	queue        *sinkQueue // where others wait for this connection; nil until it is needed
	sinks        []sink     // the connections that throttle this one
	input, drain waiter     // the places where its input and its OnDrain wait in a queue
	greedy       bool       // The last read was a large one.
}

// A sink is one connection's view of another that throttles it.
type sink struct {
	*sinkQueue
	wasFull int64 // the sink's timeFull, when the read clock was last updated
}

// flow returns the connection's flowControl, or nil.
func (c *Conn) flow() *flowControl {
	if c.extras == nil {
		return nil
	}
	return c.extras.flow
}

func (c *Conn) ensureFlow() *flowControl {
	if x := c.ensureExtras(); x.flow == nil {
		x.flow = &flowControl{input: waiter{ch: &c.ch}, drain: waiter{ch: &c.ch}}
		if c.traits&unthrottled == 0 {
			x.flow.sinks = []sink{{sinkQueue: c.ownQueue()}}
		}
	}
	return c.extras.flow
}

// ownQueue returns the queue in which others wait for c.
func (c *Conn) ownQueue() *sinkQueue {
	f := c.ensureFlow()
	if f.queue == nil {
		f.queue = new(sinkQueue)
	}
	return f.queue
}

func (c *Conn) sinks() []sink {
	if f := c.flow(); f != nil {
		return f.sinks
	}
	return nil
}

// Congested reports whether queued output has passed the high watermark and not yet fallen to
// the low one. If it returns true, OnDrain or OnClose will be called. So a producer on the loop
// can write until Congested is true, and continue in OnDrain.
func (c *Conn) Congested() bool { return c.out.congested.Load() }

// ThrottleBy pauses reading from c while any of sinks is congested. It replaces c's previous
// sinks. A proxy calls a.ThrottleBy(b) and b.ThrottleBy(a). The sinks may be on any loop, and a
// sink that closes stops throttling c. When a sink drains, the connections that wait for it and
// its own OnDrain take turns.
//
// By default a connection is its own sink, so it stops reading from a peer that does not read its
// replies. A backlog of its groups' messages does not count for that. A dialled connection starts
// with no sink: if both ends stopped reading because of their own output, they could deadlock.
//
// With no sinks, c is read however much output it has, and only [WithOutputLimit] bounds that.
func (c *Conn) ThrottleBy(sinks ...*Conn) {
	var queues []sink
	for _, other := range sinks {
		if other != nil {
			other.mu.Lock()
			queues = append(queues, sink{sinkQueue: other.ownQueue()})
			other.mu.Unlock()
		}
	}
	c.mu.Lock()
	defer c.unlock()
	if c.stage == closed {
		return
	}
	if len(queues) == 0 && c.flow() == nil { // This costs no memory.
		c.traits |= unthrottled
		return
	}
	if c.sinkIsFull() {
		c.in.offerAgain()
	}
	f := c.ensureFlow()
	if !slices.ContainsFunc(queues, func(s sink) bool { return s.sinkQueue == f.input.queue }) {
		c.stopWaitingForSink()
	}
	c.advanceReadClock()
	f.sinks = queues
	c.timeSinksWereFull(c.clock())
}

// announceDrain calls OnDrain if its turn in the connection's own queue has come.
func (c *Conn) announceDrain() {
	if f := c.flow(); f != nil && (!c.has(pendingOpen) || c.closing()) {
		if turn := f.drain.takeTurn(); turn != nil {
			c.notify(c.handler.OnDrain)
			turn.wakeNext()
		}
	}
}

// takeInputTurn ends the pause for a sink if this connection's turn has come. The caller must
// later call wakeNext on the result, unless that is nil.
func (c *Conn) takeInputTurn() (turn *sinkQueue) {
	if c.pauses&pausedForSink == 0 {
		return nil
	}
	f := c.flow()
	turn = f.input.takeTurn()
	if turn != nil {
		f.greedy = false
		c.setPause(pausedForSink, false)
	}
	return turn
}

// admitInput reports whether the handler is to get input now. If there is input and a sink is
// congested, the connection joins that sink's queue. So only a connection with something to do
// ever waits.
func (c *Conn) admitInput() bool {
	if !c.delivering() || !c.in.isReady() {
		return false
	}
	for _, s := range c.sinks() {
		if f := c.flow(); !c.ignores(s.sinkQueue) && s.join(&f.input, f.greedy && c.stage != broken) {
			c.setPause(pausedForSink, true)
			return false
		}
	}
	return true
}

// greedyRead is the smallest read that marks a source as one that sends in bulk.
const greedyRead = 16 << 10

// noteReadSize remembers whether the source sends in bulk, and so must wait behind others.
func (c *Conn) noteReadSize(n int) {
	if f := c.flow(); f != nil {
		f.greedy = n >= greedyRead
	}
}

func (c *Conn) stopWaitingForSink() {
	c.flow().input.leave()
	c.setPause(pausedForSink, false)
}

// leaveFlowControl takes a closed connection out of every queue.
func (c *Conn) leaveFlowControl() {
	if f := c.flow(); f != nil {
		c.stopWaitingForSink()
		f.drain.leave()
		f.sinks = nil
	}
}

func (c *Conn) waitsForSink() bool { return c.flow() != nil && c.flow().input.queue != nil }

func (c *Conn) sinkIsFull() bool {
	return slices.ContainsFunc(c.sinks(), func(s sink) bool { return s.full() && !c.ignores(s.sinkQueue) })
}

// ignores reports whether q is c's own queue, and full only because c is behind on its groups.
// Its input does not cause that output, so a pause would save nothing.
func (c *Conn) ignores(q *sinkQueue) bool {
	box := c.out.box // It may be nil although c is behind, since TLS holds some output itself.
	return q == c.flow().queue && q.full() && (c.out.member != nil || box.ownWeight() < box.weight()) && box.ownWeight() <= int64(c.cfg.lowMark)
}

// sinkChanges returns a number that differs after any sink has filled or recovered.
func (c *Conn) sinkChanges() (sum uint64) {
	for _, s := range c.sinks() {
		sum += s.changes.Load()
	}
	return sum
}

// timeSinksWereFull returns the longest time for which any one sink has been full since the
// last call.
func (c *Conn) timeSinksWereFull(now int64) (most int64) {
	for i := range c.sinks() {
		s := &c.sinks()[i]
		total := s.timeFull(now)
		if !c.ignores(s.sinkQueue) {
			most = max(most, total-s.wasFull)
		}
		s.wasFull = total
	}
	return most
}

// A sinkQueue is where producers wait for a congested connection, which is called their sink.
// The producers are the connections that the sink throttles, the sink's own input, and its
// OnDrain. When the sink has room again, only the first waiter is woken. Each waiter wakes the
// next after its turn, so a drain costs the same however many are waiting.
//
// The queue does not refer to any Conn, and its lock may be taken while any Conn's lock is
// held.
type sinkQueue struct {
	// changes counts the times that the sink filled or recovered, so it is odd while
	// the sink is full. It is written under mu.
	changes atomic.Uint64

	mu          sync.Mutex
	first, last *waiter
	fullSince   int64
	fullBefore  int64 // the total time for which the sink was full before fullSince
}

// A waiter is a place in a sinkQueue.
type waiter struct {
	ch         *Channel   // to schedule when its turn comes
	queue      *sinkQueue // or nil; guarded by the lock of the waiter's own Conn
	prev, next *waiter    // guarded by queue.mu
}

func (q *sinkQueue) full() bool { return q.changes.Load()%2 == 1 }

// toggle records that the sink has filled, or recovered.
func (q *sinkQueue) toggle(now int64) {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.changes.Add(1)
	if q.full() {
		q.fullSince = now
	} else {
		q.fullBefore += now - q.fullSince
		q.wakeFirst()
	}
}

// timeFull returns how long the sink has been full, in all.
func (q *sinkQueue) timeFull(now int64) int64 {
	if q.changes.Load() == 0 {
		return 0
	}
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.full() {
		return q.fullBefore + max(now-q.fullSince, 0)
	}
	return q.fullBefore
}

// join adds w to the end of the queue if it must wait, and reports whether it did. Every
// producer waits while the sink is full. A greedy producer, which sends in bulk, also waits
// while others are queued. Other producers may overtake the queue, because otherwise a queue
// that had once formed would delay every small message for ever.
func (q *sinkQueue) join(w *waiter, greedy bool) bool {
	if !q.full() && !greedy {
		return false
	}
	q.mu.Lock()
	defer q.mu.Unlock()
	if !q.full() && q.first == nil {
		return false
	}
	w.queue, w.prev = q, q.last
	if q.last == nil {
		q.first = w
	} else {
		q.last.next = w
	}
	q.last = w
	return true
}

// takeTurn takes w out of its queue if it is first and the sink has room. In that case it
// returns the queue, and the caller must call wakeNext after its turn. Otherwise it returns
// nil.
func (w *waiter) takeTurn() *sinkQueue {
	q := w.queue
	if q == nil || q.full() {
		return nil
	}
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.first != w {
		return nil
	}
	q.unlink(w)
	return q
}

// leave takes w out of its queue, if it is in one.
func (w *waiter) leave() {
	if q := w.queue; q != nil {
		q.mu.Lock()
		defer q.mu.Unlock()
		q.unlink(w)
		q.wakeFirst()
	}
}

// wakeNext ends a waiter's turn, and wakes the next waiter if the sink still has room.
func (q *sinkQueue) wakeNext() {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.wakeFirst()
}

func (q *sinkQueue) wakeFirst() {
	if q.first != nil && !q.full() {
		q.first.ch.schedule()
	}
}

func (q *sinkQueue) unlink(w *waiter) {
	if w.prev == nil {
		q.first = w.next
	} else {
		w.prev.next = w.next
	}
	if w.next == nil {
		q.last = w.prev
	} else {
		w.next.prev = w.prev
	}
	w.queue, w.prev, w.next = nil, nil, nil
}
