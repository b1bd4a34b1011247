package reactor

import (
	"sync"
	"sync/atomic"
)

// An account counts the memory that the connections of one loop hold.
type account struct {
	budget  *budget // fixed
	queued  atomic.Int64
	memory  atomic.Int64
	inLogs  atomic.Int64 // the part of memory that the feeds of groups keep alive
	claimed atomic.Int64 // reserved from the budget; a little more than memory
}

// A budget is the memory limit that all the loops of a Reactor share. Each loop reserves its
// part in steps, so that the loops do not contend for one counter with every message.
type budget struct {
	// Fixed before any loop runs.
	limit, step int64 // 0 if there is no limit
	accounts    []*account
	evict       func() // aborts connections until the limit is met

	claimed atomic.Int64

	mu   sync.Mutex // guards lent
	lent map[blockKey]*sharedBlock
}

func (b *budget) open(a *account) {
	a.budget, b.accounts = b, append(b.accounts, a)
	b.step = b.limit / int64(32*len(b.accounts))
}

// charge adds n, which may be negative, to the memory held.
func (a *account) charge(n int64) {
	a.memory.Add(n)
	for b := a.budget; b.limit > 0; {
		claimed, held := a.claimed.Load(), a.memory.Load()
		if held <= claimed && claimed <= held+2*b.step {
			return
		}
		if a.claimed.CompareAndSwap(claimed, held+b.step) {
			b.claimed.Add(held + b.step - claimed)
		}
	}
}

// chargeLog is charge for memory that belongs to a feed.
func (a *account) chargeLog(n int64) {
	a.inLogs.Add(n)
	a.charge(n)
}

// enforce aborts connections if the limit is exceeded. Call it after anything that may have
// added memory. The caller must hold no Conn's lock.
func (b *budget) enforce() {
	if b.exceeded() {
		b.evict()
	}
}

// exceeded reports whether the limit is exceeded. It adds up the accounts only when their
// reservations are over the limit.
func (b *budget) exceeded() bool {
	if b.claimed.Load() <= b.limit {
		return false
	}
	all, _ := b.held()
	return all > b.limit
}

// logsAreLarge reports whether feeds take so much memory that publishers should wait. It
// becomes true before logsAreTooLarge does.
func (b *budget) logsAreLarge() bool {
	if b.claimed.Load() <= b.limit/8 {
		return false
	}
	_, inLogs := b.held()
	return inLogs > b.limit/8
}

// logsAreTooLarge reports whether publishers must empty their feeds. Call it after enforce,
// which aborts connections but does not empty feeds.
func (b *budget) logsAreTooLarge() bool {
	if b.claimed.Load() <= b.limit/4 {
		return false
	}
	all, inLogs := b.held()
	return all > b.limit && inLogs > b.limit/8 || inLogs > b.limit/4
}

func (b *budget) held() (all, inLogs int64) {
	for _, a := range b.accounts {
		all, inLogs = all+a.memory.Load(), inLogs+a.inLogs.Load()
	}
	return all, inLogs
}
