package main

import (
	"cmp"
	"fmt"
	"time"

	"github.com/reactor/reactor/bench/internal/load"
	"github.com/reactor/reactor/bench/internal/serve"
	"golang.org/x/sys/unix"
)

// alone runs one server at a time, to stay within the limit on descriptors. f must stop it.
func (s scenario) alone(b *bench, t *table, f func(*process, *row) error) error {
	entrants, err := b.entrants(t, s)
	if err != nil {
		return err
	}
	for _, srv := range entrants {
		p, err := b.launch(t, srv, s, "GODEBUG=disablethp=1") // Huge pages would round to 2 MiB.
		if err != nil {
			return err
		}
		if err := f(p, t.row(srv.name, srv.role)); err != nil {
			return fmt.Errorf("%s: %w", srv.name, err)
		}
	}
	return nil
}

// memory measures how much a server grows for each idle connection.
func (s scenario) memory(b *bench, t *table) error { return s.alone(b, t, s.grow) }

// subscribers measures how much a hub grows for each, and then that all are served.
func (s scenario) subscribers(b *bench, t *table) error {
	return s.joiners(b, t, 50, func(p *process, first load.Config) (joinable, error) {
		l, err := scenario{Config: first, mode: s.mode}.dial(p)
		if err != nil {
			return nil, err
		}
		return l.(joinable), nil
	})
}

// A joinable is a load that can take more clients.
type joinable interface {
	load.Load
	Join(n int) error
}

// joiners is subscribers for any such load. The clients that it opens with pay the costs that
// come once.
func (s scenario) joiners(b *bench, t *table, opening int, open func(*process, load.Config) (joinable, error)) error {
	return s.alone(b, t, func(p *process, r *row) error {
		defer p.stop()
		first := s.Config
		first.Conns = opening
		all, err := open(p, first)
		if err != nil {
			return err
		}
		defer all.Close()
		before, err1 := p.resident()
		err2 := all.Join(s.Conns)
		after, err3 := p.resident()
		r.add(resident, (after-before)/float64(s.Conns))
		if err := cmp.Or(err1, err2, err3); err != nil {
			return err
		}
		return all.Run(new(load.Result), func(time.Duration) bool { return false })
	})
}

// stalled measures how much a server grows for members that read nothing.
func (s scenario) stalled(b *bench, t *table) error {
	return s.alone(b, t, func(p *process, r *row) error {
		defer p.stop()
		before, err1 := p.resident()
		members, err := load.Fanout(p.addr, s.mode, s.Config)
		if err != nil {
			return err
		}
		defer members.Close()
		var after float64
		err2 := members.Stall(func() (err error) {
			for used := time.Second; used > 5*time.Millisecond && err == nil; { // until it has done all that it can
				used, err = p.cpuDuring(func() error { time.Sleep(100 * time.Millisecond); return nil })
			}
			after, err = p.resident()
			return err
		})
		r.add(grown, (after-before)/(1<<20))
		return cmp.Or(err1, err2)
	})
}

// flood measures how long a stranger waits while a publisher never rests.
func (s scenario) flood(b *bench, t *table) error {
	return s.alone(b, t, func(p *process, r *row) error {
		defer p.stop()
		members, err := load.Fanout(p.addr, s.mode, s.Config)
		if err != nil {
			return err
		}
		defer members.Close()
		var result load.Result
		used, err := p.cpuDuring(func() error { return members.Flood(&result, 3*time.Second) })
		r.add(strangerP99, micros(quantile(result.Latencies, 0.99)))
		r.add(answers, float64(len(result.Latencies)))
		r.add(busy, 100*used.Seconds()/result.Elapsed.Seconds())
		return err
	})
}

// grow opens the connections in small groups, so that no server is charged for
// a stampede, and stops p. The first group only pays the costs that come once.
func (s scenario) grow(p *process, r *row) error {
	var loads []load.Load
	defer func() {
		p.stop()
		for _, l := range loads {
			l.Close()
		}
	}()
	if s.mode == serve.Relay && r.name == "net" { // Its pipes make six descriptors for each.
		var limit unix.Rlimit
		unix.Getrlimit(unix.RLIMIT_NOFILE, &limit)
		s.Conns = min(s.Conns, int(limit.Max-500)/6/50*50)
	}
	group := s
	group.Conns = 50
	open := func(conns int) error {
		for range conns / group.Conns {
			l, err := group.dial(p)
			if err != nil {
				return err
			}
			loads = append(loads, l)
			if err := l.Run(new(load.Result), func(time.Duration) bool { return false }); err != nil {
				return err
			}
		}
		return nil
	}
	collected := func() (float64, error) {
		_, err1 := p.ask("collect")
		n, err2 := p.resident()
		return n, cmp.Or(err1, err2)
	}

	if err := open(group.Conns); err != nil {
		return err
	}
	before, err1 := collected()
	few, err2 := p.descriptors()
	if err := cmp.Or(err1, err2, open(s.Conns)); err != nil {
		return err
	}
	asIs, err1 := p.resident()
	after, err2 := collected()
	many, err3 := p.descriptors()
	r.add(uncollected, (asIs-before)/float64(s.Conns))
	r.add(resident, (after-before)/float64(s.Conns))
	r.add(descriptors, (many-few)/float64(s.Conns))
	r.add(opened, float64(s.Conns))
	return cmp.Or(err1, err2, err3)
}
