package reactor

import (
	"sync"
	"sync/atomic"
)

const (
	RaceEnabled   = raceEnabled
	MaxHandshakes = maxHandshakes
)

// LockAllBut takes every lock of r and a that is not l's own.
func LockAllBut(l *Loop, r *Reactor, a *Acceptor) (unlock func()) {
	locks := []*sync.Mutex{&a.mu, &r.pool.mu}
	for _, other := range r.pool.all {
		if other != l {
			locks = append(locks, &other.mu)
		}
	}
	return lockAll(locks)
}

func lockAll(locks []*sync.Mutex) (unlock func()) {
	for _, mu := range locks {
		mu.Lock()
	}
	return func() {
		for _, mu := range locks {
			mu.Unlock()
		}
	}
}

// AtRest reports whether l has run out of work and been given none since, or has ended.
func AtRest(l *Loop) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.wakeBy != 0 || l.state == loopEnded
}

// Turn is the one counter that a Reactor's loops have in common.
func (r *Reactor) Turn() uint64 { return r.pool.turn.Load() }

const MaxReady = maxReady

// LockConns stops whoever touches one of conns.
func LockConns(conns ...*Conn) (unlock func()) {
	var locks []*sync.Mutex
	for _, c := range conns {
		locks = append(locks, &c.mu)
	}
	return lockAll(locks)
}

// LockBroadcastBut takes every lock of g, of r's feeds and of r's memory that is not l's own.
func LockBroadcastBut(l *Loop, r *Reactor, g *Group) (unlock func()) {
	locks := []*sync.Mutex{&g.mu, &l.account.budget.mu}
	for _, other := range r.pool.all {
		if other != l {
			locks = append(locks, &other.feeds.mu)
		}
	}
	return lockAll(locks)
}

// Backlog returns the weight of g's longest feed.
func Backlog(g *Group) (most int64) {
	g.mu.Lock()
	defer g.mu.Unlock()
	for _, f := range g.feeds {
		most = max(most, f.backlog.Load())
	}
	return most
}

// HasServed reports whether anyone has chosen a member of g's first feed to serve.
func HasServed(g *Group) bool {
	f := g.feeds[0]
	f.loop.feeds.mu.Lock()
	defer f.loop.feeds.mu.Unlock()
	return f.cursor > 0
}

// EvictAsRanked does to c what the memory limit does to a suspect of that weight.
func EvictAsRanked(c *Conn, weighed int64) { evict(c, weighed, func() bool { return true }) }

// Evictions counts how often l's memory limit is found passed. It must come before any connection.
func Evictions(l *Loop) *atomic.Int64 {
	count, evict := new(atomic.Int64), l.account.budget.evict
	l.account.budget.evict = func() { count.Add(1); evict() }
	return count
}

func MemoryLimit(l *Loop) int64 { return l.account.budget.limit }

// HoldInflating keeps the messages that l passes to a worker from being inflated until release is called.
func HoldInflating(l *Loop) (release func()) {
	released := make(waitingJob)
	l.inflating.start(released, &l.workers)
	return sync.OnceFunc(func() { close(released) })
}

type waitingJob chan struct{}

func (j waitingJob) run(*worker) { <-j }
