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

// A sharedBlock stands for bytes that several outboxes refer to. One account pays
// for them, for as long as any does. Freeing them is left to the collector.
type sharedBlock struct {
	size  int64
	payer *account
	refs  atomic.Int64
	key   blockKey // set if the bytes are a user's
	pack  *pack    // set if they are a Group's, which finds it only while it is in use
}

// A blockKey tells one slice of a user's from another.
type blockKey struct {
	start *byte
	size  int
}

func (s *sharedBlock) retain() {
	if s.refs.Add(1) == 1 {
		s.payer.charge(s.size)
	}
}

func (s *sharedBlock) release() {
	if s.refs.Add(-1) > 0 {
		return
	}
	s.payer.charge(-s.size)
	if b := s.payer.budget; s.key.start != nil {
		b.mu.Lock()
		defer b.mu.Unlock()
		if s.refs.Load() == 0 && b.lent[s.key] == s {
			if delete(b.lent, s.key); len(b.lent) == 0 {
				b.lent = nil // A map never shrinks.
			}
		}
	}
}

// borrow returns the block for a user's slice, which the caller must release.
func (a *account) borrow(p []byte) *sharedBlock {
	b, key := a.budget, blockKey{&p[0], len(p)}
	b.mu.Lock()
	defer b.mu.Unlock()
	s := b.lent[key]
	if s == nil {
		if b.lent == nil {
			b.lent = make(map[blockKey]*sharedBlock)
		}
		s = &sharedBlock{size: int64(len(p)), payer: a, key: key}
		b.lent[key] = s
	}
	s.retain()
	return s
}

// A pack holds a Group's messages end to end, so that one segment of an outbox
// can refer to a whole burst.
type pack struct {
	buf    []byte
	blocks []*sharedBlock // one for each budget that has members
}

func (p *pack) blockFor(a *account) *sharedBlock {
	for _, s := range p.blocks {
		if s.payer.budget == a.budget {
			return s
		}
	}
	s := &sharedBlock{size: int64(cap(p.buf)), payer: a, pack: p}
	p.blocks = append(p.blocks, s)
	return s
}
