package reactor

import (
	"sync"
	"sync/atomic"
)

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
