package reactor

import (
	"cmp"
	"slices"
	"sync"
)

// A memoryGuard enforces WithMemoryLimit for all the loops of a Reactor.
type memoryGuard struct {
	budget
	loops []*Loop // fixed before any of them runs

	// mu is held while connections are chosen and aborted, so whoever else passes the
	// limit meanwhile waits. Its holder may take a Conn's lock.
	mu          sync.Mutex
	ranking     []suspect // the largest last
	rankedUntil int64
}

// A holder is an owner that keeps memory alive. Its methods take its lock.
type holder interface {
	held() int64
	evict()
}

// A suspect has a token rather than a pointer, so as to keep nothing alive.
type suspect struct {
	loop  *Loop
	token token
	held  int64
}

func newMemoryGuard(limit int64) *memoryGuard {
	g := new(memoryGuard)
	g.limit, g.evict = limit, g.evictLargest
	return g
}

func (g *memoryGuard) watch(l *Loop) {
	g.open(&l.account)
	g.loops = append(g.loops, l)
}

func (g *memoryGuard) evictLargest() {
	g.mu.Lock()
	defer g.mu.Unlock()
	for g.exceeded() {
		if len(g.ranking) == 0 || realTime.clock() > g.rankedUntil {
			g.rank()
			if len(g.ranking) == 0 {
				return
			}
		}
		next := g.ranking[len(g.ranking)-1]
		g.ranking = g.ranking[:len(g.ranking)-1]
		if h := next.holder(); h != nil && h.held() > next.held/2 {
			h.evict()
		}
	}
}

// rank lists the largest holder, and those that have at least half as much.
// Looking at every connection is slow, and peers decide how often the limit is
// passed, so a ranking serves for twenty times as long as it took.
func (g *memoryGuard) rank() {
	began, largest := realTime.clock(), int64(1)
	g.ranking = nil
	for _, l := range g.loops {
		for _, t := range l.tokens() {
			s := suspect{loop: l, token: t}
			if h := s.holder(); h != nil {
				s.held = h.held()
			}
			largest = max(largest, s.held)
			if 2*s.held >= largest {
				g.ranking = append(g.ranking, s)
			}
		}
	}
	g.ranking = slices.DeleteFunc(g.ranking, func(s suspect) bool { return 2*s.held < largest })
	slices.SortFunc(g.ranking, func(a, b suspect) int { return cmp.Compare(a.held, b.held) })
	g.rankedUntil = began + 20*(realTime.clock()-began)
}

// holder returns nil if the suspect has gone, or cannot hold memory.
func (s suspect) holder() (h holder) {
	s.loop.mu.Lock()
	defer s.loop.mu.Unlock()
	if ch := s.loop.channels.lookup(s.token); ch != nil {
		h, _ = ch.owner.(holder)
	}
	return h
}

func (l *Loop) tokens() (all []token) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for slot := range l.channels.slots {
		all = append(all, l.channels.token(int32(slot)))
	}
	return all
}
