package main

import (
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"slices"

	"github.com/reactor/reactor/bench/internal/load"

	"github.com/reactor/reactor/bench/internal/micro"
)

// microAgainst runs the program in micro/ that has the workload's name, for
// reactor and for rival in turn. It gets one P, so that its times include the
// collector's work and whatever the runtime's timers put off.
func microAgainst(rival string, env ...string) func(*bench, *table) error {
	return func(b *bench, t *table) error {
		path, err := b.build(t.name, ".", "./micro/"+t.name, "")
		if err != nil {
			return err
		}
		sides := []contestant{{row: t.row("reactor", subject)}, {row: t.row(rival, peer)}}
		return inTurn(b.rounds, sides, func(c contestant) error {
			cmd := exec.Command(path, c.name)
			cmd.Env = slices.Concat(os.Environ(), []string{"GOMAXPROCS=1"}, env)
			cmd.Stderr = os.Stderr
			p, err := start(cmd, b.cores.server)
			if err != nil {
				return err
			}
			defer p.stop()
			line, err := p.await(`.+`)
			if err != nil {
				return err
			}
			var v micro.Values
			err = json.Unmarshal([]byte(line), &v)
			for _, m := range t.metrics {
				figure, ok := v[m.name]
				if !ok {
					return fmt.Errorf("no %q in %s: %v", m.name, line, err)
				}
				c.add(m, figure)
			}
			return err
		})
	}
}

// microWithBackend is microAgainst for a client, which finds an echo server on the
// load's core at $BACKEND, and has two Ps as the servers do.
func microWithBackend(rival string) func(*bench, *table) error {
	return func(b *bench, t *table) error {
		backend, err := b.startBackend(load.Config{Size: 64 << 10})
		if err != nil {
			return err
		}
		defer backend.stop()
		return microAgainst(rival, "GOMAXPROCS=2", "BACKEND="+backend.addr.String())(b, t)
	}
}
