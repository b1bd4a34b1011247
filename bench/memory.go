package main

import (
	"cmp"
	"fmt"
	"time"

	"github.com/reactor/reactor/bench/internal/load"
)

// memory measures how much a server grows for each idle connection. One server
// runs at a time, to stay within the limit on descriptors, and anew each round.
func (s scenario) memory(b *bench, t *table) error {
	entrants, err := b.entrants(s)
	if err != nil {
		return err
	}
	for range min(b.rounds, 3) {
		for _, srv := range entrants {
			p, err := b.launch(t, srv, s, "GODEBUG=disablethp=1") // huge pages would round to 2 MiB
			if err != nil {
				return err
			}
			if err := s.grow(p, t.row(srv.name, srv.role)); err != nil {
				return fmt.Errorf("%s: %w", srv.name, err)
			}
		}
	}
	return nil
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
	before, err := collected()
	if err := cmp.Or(err, open(s.Conns)); err != nil {
		return err
	}
	asIs, err1 := p.resident()
	after, err2 := collected()
	r.add(uncollected, (asIs-before)/float64(s.Conns))
	r.add(resident, (after-before)/float64(s.Conns))
	return cmp.Or(err1, err2)
}
