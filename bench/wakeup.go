package main

import (
	"cmp"
	"encoding/json"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/reactor/reactor/bench/internal/load"
	"github.com/reactor/reactor/bench/internal/raw"
	"github.com/reactor/reactor/bench/internal/serve"
)

// wakeup measures what loops that never rest do to the rest of their process.
// A round has too few wake-ups for a p99, so the rounds are pooled.
func (s scenario) wakeup(b *bench, t *table) error {
	return s.contest(b, t, func(all []contestant) error {
		sleeps, pipes := map[string][]time.Duration{}, map[string][]time.Duration{}
		err := inTurn(b.rounds, all, func(c contestant) error {
			var r load.Result
			var d serve.Delays
			used, err := c.cpuDuring(func() error { return probeUnderLoad(c, &r, &d) })
			sleeps[c.name] = append(sleeps[c.name], d.Sleep...)
			pipes[c.name] = append(pipes[c.name], d.Pipe...)
			c.add(gcTime, micros(d.GC))
			c.add(rate, float64(r.Messages)/r.Elapsed.Seconds())
			c.add(busy, 100*used.Seconds()/r.Elapsed.Seconds())
			return err
		})
		for _, c := range all {
			if err == nil && min(len(sleeps[c.name]), len(pipes[c.name])) == 0 {
				err = fmt.Errorf("%s: the bystander never ran", c.name)
			}
			c.add(sleepP50, micros(quantile(sleeps[c.name], 0.5)))
			c.add(sleepP99, micros(quantile(sleeps[c.name], 0.99)))
			c.add(pipeP50, micros(quantile(pipes[c.name], 0.5)))
			c.add(pipeP99, micros(quantile(pipes[c.name], 0.99)))
		}
		return err
	})
}

// probeUnderLoad keeps up the load until the probe is over, or for a bystander that starves, 2 s.
func probeUnderLoad(c contestant, r *load.Result, d *serve.Delays) error {
	var (
		wg       sync.WaitGroup
		done     atomic.Bool
		probeErr error
	)
	wg.Go(func() {
		probeErr = probe(c.process, d)
		done.Store(true)
	})
	err := c.load.Run(r, func(elapsed time.Duration) bool { return !done.Load() && elapsed < 2*time.Second })
	wg.Wait()
	return cmp.Or(err, probeErr)
}

func probe(p *process, d *serve.Delays) error {
	time.Sleep(10 * time.Millisecond) // for the load to build up
	fmt.Fprintln(p.in, "watch")
	for start := time.Now(); time.Since(start) < 200*time.Millisecond; {
		time.Sleep(2 * time.Millisecond)
		fmt.Fprintln(p.in, "stamp", int64(raw.Monotonic()))
	}
	answer, err := p.ask("report")
	if err != nil {
		return err
	}
	return json.Unmarshal([]byte(answer), d)
}
