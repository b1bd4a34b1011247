package reactor

import "sync"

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
	for _, mu := range locks {
		mu.Lock()
	}
	return func() {
		for _, mu := range locks {
			mu.Unlock()
		}
	}
}

// Turn is the one counter that a Reactor's loops have in common.
func (r *Reactor) Turn() uint64 { return r.pool.turn.Load() }

const MaxReady = maxReady
