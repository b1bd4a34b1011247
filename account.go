package reactor

import (
	"sync"
	"sync/atomic"
)

// An account is what the connections of one loop hold.
type account struct {
	budget  *budget // fixed
	queued  atomic.Int64
	memory  atomic.Int64
	claimed atomic.Int64 // from the budget; a little more than memory
}

// A budget is the memory of all the loops of a Reactor. Each claims it in steps,
// so that they do not contend for one counter with every message.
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

// enforce follows anything that may have added memory. The caller must hold no
// Conn's lock.
func (b *budget) enforce() {
	if b.exceeded() {
		b.evict()
	}
}

// exceeded looks at the accounts only when their claims are over the limit.
func (b *budget) exceeded() bool {
	if b.claimed.Load() <= b.limit {
		return false
	}
	var held int64
	for _, a := range b.accounts {
		held += a.memory.Load()
	}
	return held > b.limit
}
