package reactor

import "sync/atomic"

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
			delete(b.lent, s.key)
			if len(b.lent) == 0 {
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
	buf     []byte
	skipped bool           // Its group leaves members out, who should not keep a pack alive for one message.
	blocks  []*sharedBlock // one for each budget that has members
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
