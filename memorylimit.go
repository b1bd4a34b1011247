package reactor

import (
	"cmp"
	"slices"
	"sync"
	"time"
)

// A memoryGuard enforces WithMemoryLimit for all the loops of a Reactor. The goroutine that
// finds the limit exceeded evicts connections, before its own call returns.
type memoryGuard struct {
	budget
	loops []*Loop // fixed before any of them runs

	// mu guards the ranking. Its holder takes no other lock, and makes no system call.
	mu          sync.Mutex
	ranking     []suspect // the next to be evicted is last
	rankedUntil int64
}

// A suspect is a candidate for eviction. It has a token rather than a pointer, so that the
// ranking keeps no connection alive.
type suspect struct {
	loop  *Loop
	token token
	kept  int64 // all the memory that it keeps alive
	share int64 // the same, with shared memory divided among those who keep it
	since int64 // when it last made progress, by its loop's clock
}

func newMemoryGuard(limit int64) *memoryGuard {
	g := new(memoryGuard)
	g.limit, g.evict = limit, g.freeMemory
	return g
}

func (g *memoryGuard) watch(l *Loop) {
	g.open(&l.account)
	g.loops = append(g.loops, l)
}

// holdersHaveTooMuch reports whether eviction should continue. Eviction goes down to seven
// eighths of the limit, so that a server near the limit does not pass it with every reply. The
// logs of groups are not counted: aborting a connection does not free them, and their
// publishers empty them when necessary.
func (g *memoryGuard) holdersHaveTooMuch() bool {
	all, inLogs := g.held()
	return all-inLogs > g.limit-g.limit/8
}

// mostRankings bounds an eviction once memory is back under the limit. Otherwise it could go on
// for ever, with connections that are spared and then fill up again.
const mostRankings = 16

// freeMemory evicts holders, and may run on several goroutines at once. A suspect stays in the
// ranking until it has been dealt with. Otherwise another goroutine would go on to the next
// suspect, and might evict more than necessary.
func (g *memoryGuard) freeMemory() {
	for rankings := 0; g.holdersHaveTooMuch(); {
		next, ok := g.nextSuspect()
		if !ok {
			if rankings++; rankings > mostRankings && !g.exceeded() {
				return
			}
			if next, ok = g.rank(); !ok {
				return
			}
		}
		c := next.conn()
		aborted := c != nil && evict(c, next.kept, g.holdersHaveTooMuch)
		if g.dismiss(next); aborted {
			next.loop.log.once("reactor: aborting connections to stay within WithMemoryLimit", "limit", g.limit)
		}
	}
}

func (g *memoryGuard) nextSuspect() (_ suspect, ok bool) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if len(g.ranking) == 0 || realTime.clock() > g.rankedUntil {
		return suspect{}, false
	}
	return g.ranking[len(g.ranking)-1], true
}

func (g *memoryGuard) dismiss(s suspect) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if last := len(g.ranking) - 1; last >= 0 && g.ranking[last] == s {
		g.ranking = g.ranking[:last]
	}
}

// rank makes a new ranking, and returns its first suspect. Looking at every connection is slow,
// and peers decide how often the limit is passed, so a ranking is reused for twenty times as
// long as it took to make.
func (g *memoryGuard) rank() (first suspect, ok bool) {
	began := realTime.clock()
	var holders []suspect
	for _, l := range g.loops {
		for _, t := range l.tokens() {
			s := suspect{loop: l, token: t}
			if s.weigh(); s.kept > 0 {
				holders = append(holders, s)
			}
		}
	}
	if len(holders) == 0 {
		return suspect{}, false
	}
	ranking := largest(g.stalled(holders))
	g.mu.Lock()
	defer g.mu.Unlock()
	g.ranking, g.rankedUntil = ranking, began+20*(realTime.clock()-began)
	return ranking[len(ranking)-1], true
}

// longStall is the time without progress after which a holder always counts as stalled.
const longStall = time.Second

// stalled returns the holders to evict first. It takes those that have gone longest without
// progress, until they account for half of the memory. It also takes every holder that has made
// no progress for longStall, or that alone has a quarter of the limit.
func (g *memoryGuard) stalled(holders []suspect) []suspect {
	slices.SortFunc(holders, func(a, b suspect) int { return cmp.Compare(a.since, b.since) })
	var total, older int64
	for _, s := range holders {
		total += s.share
	}
	threshold := g.loops[0].clock() - int64(longStall)
	for _, s := range holders {
		if older += s.share; 2*older >= total {
			threshold = max(threshold, s.since)
			break
		}
	}
	return slices.DeleteFunc(holders, func(s suspect) bool { return s.since > threshold && s.share <= g.limit/4 })
}

// largest returns the holders that keep at least half as much alive as the largest does, sorted
// with the largest last.
func largest(holders []suspect) []suspect {
	slices.SortFunc(holders, func(a, b suspect) int {
		return cmp.Or(cmp.Compare(a.kept, b.kept), cmp.Compare(b.since, a.since))
	})
	most := holders[len(holders)-1].kept
	return slices.Clone(holders[slices.IndexFunc(holders, func(s suspect) bool { return 2*s.kept >= most }):])
}

// conn returns nil if the suspect has gone, or is no connection.
func (s *suspect) conn() (c *Conn) {
	s.loop.mu.Lock()
	defer s.loop.mu.Unlock()
	if ch := s.loop.channels.lookup(s.token); ch != nil {
		c, _ = ch.owner.(*Conn)
	}
	return c
}

func (l *Loop) tokens() (all []token) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for slot := range l.channels.slots {
		all = append(all, l.channels.token(int32(slot)))
	}
	return all
}
