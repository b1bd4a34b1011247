package main

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"github.com/reactor/reactor/bench/internal/load"
	"github.com/reactor/reactor/bench/internal/serve"
)

// slice is the length of a visit to a server. The shorter it is, the less the machine
// drifts between one server's visit and the next's.
var slice = 40 * time.Millisecond

// A scenario is what servers are told to do, and the load that they get.
type scenario struct {
	load.Config
	mode     string
	against  []string // who takes part beside reactor
	also     []server // and those that only this scenario has; one named reactor replaces all the usual ones
	loops    int      // if not 0, in place of one, or of the library's own number when unpinned
	unpinned bool     // every core for everyone, and each library's own number of loops
}

// messageSize is what a server is told of the load.
func (s scenario) messageSize() int {
	if s.mode == serve.Broadcast || s.mode == serve.Stalled {
		return s.Size
	}
	return s.Size * max(s.Depth, 1)
}

func (s scenario) dial(p *process) (load.Load, error) {
	switch s.mode {
	case serve.TLS:
		return load.TLS(p.addr, s.Config)
	case serve.Broadcast, serve.Stalled, serve.Push:
		return load.Fanout(p.addr, s.mode, s.Config)
	case centrifugeMode:
		return load.Centrifuge(p.addr, s.Config)
	case serve.WebSocketEcho, serve.WebSocketText:
		return load.WebSockets(p.addr, s.mode, s.Config)
	case serve.Events:
		return load.EventStreams(p.addr, s.Config)
	case serve.Client:
		return load.Feed(p.addr, s.Config)
	case serve.UDP:
		return load.UDP(p.addr, s.Config)
	}
	return load.TCP(p.addr, s.Config)
}

// A contestant is a running server and the connections to it.
type contestant struct {
	*process
	*row
	load load.Load
}

// contest starts and connects to every server of s, warms them up, and calls f.
func (s scenario) contest(b *bench, t *table, f func([]contestant) error) error {
	entrants, err := b.entrants(t, s)
	if err != nil {
		return err
	}
	var all []contestant
	for _, srv := range rotated(entrants, t.start) {
		p, err := b.launch(t, srv, s)
		if err != nil {
			return err
		}
		own := s
		own.Conns = cmp.Or(srv.conns, s.Conns)
		l, err := own.dial(p)
		if err == nil {
			defer l.Close()
			err = l.Run(new(load.Result), forSlice)
		}
		defer p.stop() // before the load closes, so that TIME_WAIT holds one port and not thousands
		if err != nil {
			return fmt.Errorf("%s: %w", srv.name, err)
		}
		all = append(all, contestant{p, t.row(srv.name, srv.role), l})
	}
	return f(all)
}

func forSlice(elapsed time.Duration) bool { return elapsed < slice }

// rotated returns all, beginning with its nth, so that nobody is always first.
func rotated[T any](all []T, n int) []T {
	n %= len(all)
	return slices.Concat(all[n:], all[:n])
}

// inTurn visits everyone once a round, starting each round one further on.
func inTurn(rounds int, all []contestant, visit func(contestant) error) error {
	for round := range rounds {
		for _, c := range rotated(all, round) {
			if err := visit(c); err != nil {
				return fmt.Errorf("%s: %w", c.name, err)
			}
		}
	}
	return nil
}

// traffic measures rate, CPU per message and latency.
func (s scenario) traffic(b *bench, t *table) error {
	return s.contest(b, t, func(all []contestant) error { return measureTraffic(b.rounds, all) })
}

func measureTraffic(rounds int, all []contestant) error {
	r := &load.Result{Latencies: make([]time.Duration, 0, 1<<17)}
	return inTurn(rounds, all, func(c contestant) error {
		switched := c.switches()
		used, err := c.cpuDuring(func() error { return c.load.Run(r, forSlice) })
		if err != nil {
			return err
		}
		if r.Messages == 0 {
			return fmt.Errorf("no reply in %v", slice)
		}
		c.add(rate, float64(r.Messages)/r.Elapsed.Seconds())
		c.add(cpu, micros(used)/float64(r.Messages))
		c.add(p99, micros(quantile(r.Latencies, 0.99)))
		c.add(busy, 100*used.Seconds()/r.Elapsed.Seconds())
		c.add(switches, (c.switches()-switched)/r.Elapsed.Seconds())
		c.add(lost, 100*float64(r.Lost)/float64(r.Lost+r.Messages))
		return nil
	})
}

// light is traffic, and then the CPU that the servers use with none.
func (s scenario) light(b *bench, t *table) error {
	return s.contest(b, t, func(all []contestant) error {
		if err := measureTraffic(b.rounds, all); err != nil || t.start > 0 {
			return err
		}
		time.Sleep(time.Second)
		const window = 200 * time.Millisecond
		return inTurn(1, all, func(c contestant) error {
			used, err := c.cpuDuring(func() error { time.Sleep(window); return nil })
			c.add(idleCPU, micros(used)/window.Seconds())
			return err
		})
	})
}

func micros(d time.Duration) float64 { return float64(d) / float64(time.Microsecond) }
