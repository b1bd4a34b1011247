package main

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"

	"github.com/reactor/reactor/bench/internal/serve"
)

// A role is the part that a contestant plays in the ratios.
type role int

const (
	peer      role = iota // one of those to beat
	subject               // a build of reactor
	yardstick             // compared with only by name
)

type server struct {
	name      string
	role      role
	pkg, tags string // how to build it, unless
	path      string // it is built already
}

func (s server) String() string { return s.name }

var servers = []server{
	{name: "reactor", role: subject, pkg: "./servers/reactor"},
	{name: "gnet", pkg: "./servers/gnet"},
	{name: "gnet-opt", pkg: "./servers/gnet", tags: "poll_opt,gc_opt"},
	{name: "nbio", pkg: "./servers/nbio"},
	{name: "netpoll", pkg: "./servers/netpoll"},
	{name: "net", pkg: "./servers/net"},
	{name: "floor", role: yardstick, pkg: "./servers/floor"},
}

// build compiles pkg, of the module in dir, the first time that it is asked to.
func (b *bench) build(name, dir, pkg, tags string) (string, error) {
	path := filepath.Join(b.dir, name)
	if _, err := os.Stat(path); err == nil {
		return path, nil
	}
	out, err := exec.Command("go", "build", "-C", dir, "-buildvcs=false", "-tags", tags, "-o", path, pkg).CombinedOutput()
	if err != nil {
		return "", fmt.Errorf("building %s: %w\n%s", name, err, out)
	}
	return path, nil
}

// entrants builds the chosen servers that take part in s.
func (b *bench) entrants(s scenario) (entrants []server, err error) {
	for _, srv := range b.servers {
		takesPart := srv.role == subject || slices.Contains(s.against, srv.name)
		if !takesPart {
			continue
		}
		if srv.path == "" {
			if srv.path, err = b.build(srv.name, ".", srv.pkg, srv.tags); err != nil {
				return nil, err
			}
		}
		entrants = append(entrants, srv)
	}
	if len(entrants) == 0 {
		return nil, fmt.Errorf("%w: none of the chosen servers takes part", errSkipped)
	}
	return entrants, nil
}

// launch starts srv for s, moves this process out of its way, and waits for its address.
func (b *bench) launch(t *table, srv server, s scenario, env ...string) (*process, error) {
	loops, serverCores, loadCores := 1, b.cores.server, b.cores.load
	if s.unpinned {
		loops, serverCores, loadCores = 0, b.cores.all, b.cores.all
	}
	if !s.unpinned || s.mode == serve.Busy {
		env = append(env, "GOMAXPROCS=2")
	}
	cmd := exec.Command(srv.path, "-mode", s.mode, "-loops", strconv.Itoa(loops), "-size", strconv.Itoa(s.Size*max(s.Depth, 1)))
	cmd.Env = append(os.Environ(), env...)
	cmd.Stderr = os.Stderr
	if b.profiles != "" {
		cmd.Args = append(cmd.Args, "-cpuprofile", filepath.Join(b.profiles, t.name+"-"+srv.name+".pprof"))
	}
	if err := pinSelf(loadCores); err != nil {
		return nil, err
	}
	return startServer(cmd, serverCores)
}
