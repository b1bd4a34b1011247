package reactor

import (
	"cmp"
	"slices"
	"sync"
	"time"
)

// A memoryGuard enforces WithMemoryLimit for all the loops of a Reactor. Whoever finds the
// limit passed evicts connections, before its own call returns.
type memoryGuard struct {
	budget
	loops []*Loop // fixed before any of them runs

	// mu guards the ranking. Its holder takes no other lock, and makes no system call.
	mu          sync.Mutex
	ranking     []suspect // the next to go is last
	rankedUntil int64
}

// A holder is an owner that keeps memory alive. Its methods take its lock.
type holder interface {
	weigh() holding

	// evict ends the holder, unless it now keeps alive at most half of weighed, or can get
	// there by sending, or needed returns false.
	evict(weighed int64, needed func() bool)
}

// A holding is the result of weighing a holder.
type holding struct {
	kept  int64 // all the memory that it keeps alive
	share int64 // the same, with shared memory divided among those who keep it
	since int64 // when it last made progress, by its loop's clock
}

// A suspect has a token rather than a pointer, so as to keep nothing alive.
type suspect struct {
	loop  *Loop
	token token
	holding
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

// holdersHaveTooMuch is true down to seven eighths of the limit, so that a server which rests
// near the limit does not pass it with every reply. It leaves out the logs of groups: no
// connection is to blame for them, and their publishers empty them if need be.
func (g *memoryGuard) holdersHaveTooMuch() bool {
	all, inLogs := g.held()
	return all-inLogs > g.limit-g.limit/8
}

// mostRankings ends an eviction that is under the limit, but in which connections that
// keep being spared keep filling up again.
const mostRankings = 16

// freeMemory may run on several goroutines at once. A suspect stays in the ranking until it
// has been dealt with, so that they do not go on to others who need not have been evicted.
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
		if h := next.holder(); h != nil {
			h.evict(next.kept, g.holdersHaveTooMuch)
		}
		g.dismiss(next)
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

// rank makes a new ranking, and returns its first suspect. Looking at every connection is
// slow, and peers decide how often the limit is passed, so a ranking serves for twenty
// times as long as it took.
func (g *memoryGuard) rank() (first suspect, ok bool) {
	began := realTime.clock()
	var holders []suspect
	for _, l := range g.loops {
		for _, t := range l.tokens() {
			s := suspect{loop: l, token: t}
			if h := s.holder(); h != nil {
				s.holding = h.weigh()
			}
			if s.kept > 0 {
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

// longStall is how long a holder can make no progress, and still count as reading.
const longStall = time.Second

// stalled returns the holders that should go before the rest. Those are the ones that have made
// no progress for longest, up to half of the memory, and any that has made none for
// longStall. One that alone has a quarter of the limit is never passed over.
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

// largest returns the holder that keeps the most alive, after those that keep at least half as much.
func largest(holders []suspect) []suspect {
	slices.SortFunc(holders, func(a, b suspect) int {
		return cmp.Or(cmp.Compare(a.kept, b.kept), cmp.Compare(b.since, a.since))
	})
	most := holders[len(holders)-1].kept
	return slices.Clone(holders[slices.IndexFunc(holders, func(s suspect) bool { return 2*s.kept >= most }):])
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
