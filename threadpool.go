package reactor

import (
	"cmp"
	"context"
	"net"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"time"
)

// A pool is a base loop and the loops that serve, each on its own goroutine. They end together.
type pool struct {
	// Fixed.
	all     []*Loop // the base loop first
	serving []*Loop
	done    chan struct{}

	turn    atomic.Uint64
	emptied atomic.Bool // every socket finished before the loops were stopped

	mu      sync.Mutex // guards running and err
	running int
	err     error
}

func startPool(cfg *loopConfig) (*pool, error) {
	p := &pool{done: make(chan struct{})}
	memory := newMemoryGuard(cfg.memoryLimit)
	for len(p.all) <= cfg.loops {
		name := "base"
		if len(p.all) > 0 {
			name = strconv.Itoa(len(p.all) - 1)
		}
		l, err := newLoop(cfg, name, memory)
		if err != nil {
			for _, l := range p.all {
				l.closePoller()
			}
			return nil, err
		}
		p.all = append(p.all, l)
	}
	p.serving, p.running = p.all[min(1, cfg.loops):], len(p.all)
	for _, l := range p.all {
		go p.run(l)
	}
	return p, nil
}

func (p *pool) run(l *Loop) {
	err := l.run()
	p.stop()
	p.mu.Lock()
	defer p.mu.Unlock()
	p.err = cmp.Or(p.err, err)
	p.running--
	if p.running == 0 {
		close(p.done)
	}
}

func (p *pool) live() bool {
	return !slices.ContainsFunc(p.all, func(l *Loop) bool { return !l.live() })
}

func (p *pool) stop() {
	for _, l := range p.all {
		l.Quit()
	}
}

// shutDown asks every socket to finish, and stops the loops when all have. Till
// then even an empty loop runs on, since others may send it tasks.
func (p *pool) shutDown() {
	var left atomic.Int64
	left.Store(int64(len(p.all)))
	for _, l := range p.all {
		l.shutDown(func() {
			if left.Add(-1) == 0 {
				p.emptied.Store(true)
				p.stop()
			}
		})
	}
}

// drainInbound returns when no loop has an inbound connection, or ctx ends.
func (p *pool) drainInbound(ctx context.Context) error {
	for _, l := range p.all {
		l.drainInbound()
	}
	// After this task, no connection is between accept and its loop.
	dealt := make(chan struct{})
	if p.all[0].QueueInLoop(func() { close(dealt) }) != nil {
		close(dealt)
	}
	for awaited := (<-chan struct{})(dealt); awaited != nil; {
		select {
		case <-awaited:
		case <-ctx.Done():
			return ctx.Err()
		}
		awaited = nil
		for _, l := range p.all { // A loop that was empty may have adopted one since.
			awaited = cmp.Or(awaited, l.whenInboundAreGone())
		}
	}
	return nil
}

// mayWait returns an error if the caller is a loop, or the work of one of the pool's open
// connections. Waiting for the connections to close could then deadlock.
func (p *pool) mayWait() error {
	if currentLoop() != nil {
		return errOnLoop
	}
	if c := workingFor(); c != nil && slices.Contains(p.all, c.Loop()) && c.ch.Active() {
		return errInWork
	}
	return nil
}

// awaitHelpers waits for the goroutines of closed connections to exit. It polls because it must
// be able to give up: a user's function may never return.
func (p *pool) awaitHelpers(limit time.Duration) {
	giveUp := after(p.all[0].clock(), limit)
	for _, l := range p.all {
		for l.helpers.Load() > 0 && l.clock() < giveUp {
			time.Sleep(time.Millisecond)
		}
	}
}

func (p *pool) failure() error {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.err
}

func (p *pool) next() *Loop { return p.serving[(p.turn.Add(1)-1)%uint64(len(p.serving))] }

// FewestConns, given to [WithLoopPicker], picks the loop that has the fewest
// connections.
func FewestConns(loops []*Loop, _ net.Addr) *Loop {
	return slices.MinFunc(loops, func(a, b *Loop) int {
		return cmp.Compare(a.counters.conns.Load(), b.counters.conns.Load())
	})
}
