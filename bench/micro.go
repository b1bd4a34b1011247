package main

import (
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"slices"

	"github.com/reactor/reactor/bench/internal/load"
	"golang.org/x/sys/unix"
)

// A program is a workload that runs the command micro once for each side and each start.
type program struct {
	rivals   []string // the sides beside reactor
	env      []string
	unpinned bool
	newOnly  bool // Earlier commits would take too long.
}

// microAgainst gives the program one P, so that its times include the
// collector's work and whatever the runtime's timers put off.
func microAgainst(rival string, env ...string) func(*bench, *table) error {
	return program{rivals: []string{rival}, env: append([]string{"GOMAXPROCS=1"}, env...)}.run
}

func (m program) run(b *bench, t *table) error {
	if t.start == 0 {
		if err := m.build(b, t); err != nil {
			return err
		}
	}
	set := b.cores.server
	if m.unpinned {
		set = b.cores.all
	}
	for _, side := range rotated(t.entrants, t.start) {
		cmd := exec.Command(side.path, side.args...)
		cmd.Env, cmd.Stderr = slices.Concat(os.Environ(), m.env, []string{"WORKLOAD=" + t.name}), os.Stderr
		if err := sample(cmd, set, t.metrics, t.row(side.name, side.role)); err != nil {
			return fmt.Errorf("%s: %w", side.name, err)
		}
	}
	return nil
}

func (m program) build(b *bench, t *table) (err error) {
	side := server{name: "reactor", role: subject, pkg: "./micro", args: []string{"reactor"}}
	if !m.newOnly {
		t.entrants = b.earlierBuilds(side, "micro/"+t.name+".go", "micro/"+t.name+"/main.go")
	}
	if side.path, err = b.build("micro", ".", side.pkg, ""); err != nil {
		return err
	}
	for _, name := range append([]string{"reactor"}, m.rivals...) {
		if b.chosen(name) {
			side.name, side.args = name, []string{name}
			t.entrants = append(t.entrants, side)
		}
		side.role = peer
	}
	return b.ready(t)
}

// sample runs cmd, and adds the values that it prints to r.
func sample(cmd *exec.Cmd, set unix.CPUSet, metrics []metric, r *row) error {
	p, err := start(cmd, set)
	if err != nil {
		return err
	}
	defer p.stop()
	line, err := p.await(`^\{.*`) // gnet logs to the same stream.
	if err != nil {
		return err
	}
	var v map[string]float64
	if err := json.Unmarshal([]byte(line), &v); err != nil {
		return fmt.Errorf("%q: %w", line, err)
	}
	for _, m := range metrics {
		figure, ok := v[m.name]
		if !ok {
			return fmt.Errorf("no %q in %s", m.name, line)
		}
		r.add(m, figure)
	}
	return nil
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
