package main

import (
	"fmt"
	"log"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"

	"github.com/reactor/reactor/bench/internal/load"
	"github.com/reactor/reactor/bench/internal/serve"
)

// A role is the part that a contestant plays in the ratios.
type role int

const (
	peer      role = iota // one of those to beat
	subject               // today's reactor
	yardstick             // compared with only by name
	earlier               // reactor at one of -commits
)

type server struct {
	name      string
	role      role
	pkg, tags string   // how to build it, unless
	path      string   // it is built already
	args      []string // beyond the usual ones, which they override
	env       []string
	conns     int  // if not 0, in place of the scenario's
	foreign   bool // It takes only its own args, and must be killed.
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

// variant returns reactor's server with other arguments.
func variant(name string, role role, args ...string) server {
	return server{name: name, role: role, pkg: "./servers/reactor", args: args}
}

// hubs are the WebSocket servers. Reactor's is the example itself.
var hubs = []server{
	{name: "reactor", role: subject, pkg: pushExample, foreign: true, args: []string{"-addr", serve.Addr, "-loops", "0"}},
	{name: "gorilla", pkg: "./servers/gorilla"},
	{name: "gws", pkg: "./servers/gws"},
	{name: "gws-1P", pkg: "./servers/gws", env: onOneP},
	{name: "nbio", pkg: "./servers/nbiows"},
	{name: "bun", role: yardstick, path: "bun", foreign: true, args: []string{"run", "servers/bun/hub.js"}},
}

// onOneP suits a peer that hands work between goroutines, since it has only one core.
var onOneP = []string{"GOMAXPROCS=1"}

const pushExample = "../examples/push"

// build compiles pkg, of the module in dir, the first time that it is asked to.
func (b *bench) build(name, dir, pkg, tags string, flags ...string) (string, error) {
	if path, ok := b.built[name]; ok {
		return path, nil
	}
	path := filepath.Join(b.dir, name)
	args := slices.Concat([]string{"build", "-C", dir, "-buildvcs=false", "-tags", tags, "-o", path}, flags, []string{pkg})
	if out, err := exec.Command("go", args...).CombinedOutput(); err != nil {
		return "", fmt.Errorf("building %s: %w\n%s", name, err, out)
	}
	b.built[name] = path
	return path, nil
}

// entrants returns the servers that take part in s. It builds them at the first start.
func (b *bench) entrants(t *table, s scenario) ([]server, error) {
	if t.start > 0 {
		return t.entrants, nil
	}
	all := slices.DeleteFunc(slices.Clone(servers), func(srv server) bool {
		return srv.role != subject && !slices.Contains(s.against, srv.name)
	})
	if slices.Contains(names(s.also), "reactor") { // The scenario brings its own.
		all = nil
	}
	for _, srv := range append(all, s.also...) {
		if srv.name == "reactor" {
			t.entrants = append(t.entrants, b.earlierServers(srv, s)...)
		}
		if !b.chosen(srv.name) {
			continue
		}
		var err error
		if srv.path == "" {
			if srv.path, err = b.build(filepath.Base(srv.pkg)+srv.tags, srv.pkg, ".", srv.tags); err != nil {
				return nil, err
			}
		} else if _, err := exec.LookPath(srv.path); err != nil {
			log.Printf("%s is not installed, and is left out", srv.name)
			continue
		}
		t.entrants = append(t.entrants, srv)
	}
	return t.entrants, b.ready(t)
}

// ready returns an error if there is nothing to measure once the entrants are built.
func (b *bench) ready(t *table) error {
	switch {
	case len(t.entrants) == 0:
		return fmt.Errorf("%w: none of the chosen servers takes part", errSkipped)
	case b.starts == 0:
		return errOnlyBuilt
	}
	return nil
}

// launch starts srv for s, moves this process out of its way, and waits for its address.
func (b *bench) launch(t *table, srv server, s scenario, env ...string) (*process, error) {
	loops, serverCores, loadCores := max(s.loops, 1), b.cores.server, b.cores.load
	if s.unpinned {
		loops, serverCores, loadCores = s.loops, b.cores.all, b.cores.all
	}
	if !s.unpinned || s.mode == serve.Busy {
		env = append(env, "GOMAXPROCS=2")
	}
	if err := pinSelf(loadCores); err != nil {
		return nil, err
	}
	cmd := exec.Command(srv.path)
	if !srv.foreign {
		cmd.Args = append(cmd.Args, "-mode", s.mode, "-loops", strconv.Itoa(loops), "-size", strconv.Itoa(s.messageSize()))
		if b.profiles != "" {
			cmd.Args = append(cmd.Args, "-cpuprofile", filepath.Join(b.profiles, t.name+"-"+srv.name+".pprof"))
		}
	}
	cmd.Args, cmd.Env, cmd.Stderr = append(cmd.Args, srv.args...), slices.Concat(os.Environ(), env, srv.env), os.Stderr
	if s.Secure {
		cert, key := filepath.Join(b.dir, "cert.pem"), filepath.Join(b.dir, "key.pem")
		if err := serve.WriteCertificate(cert, key); err != nil {
			return nil, err
		}
		cmd.Args = append(cmd.Args, "-cert", cert, "-key", key)
	}
	var backend *process
	if s.mode == serve.Relay {
		var err error
		if backend, err = b.startBackend(s.Config); err != nil {
			return nil, err
		}
		cmd.Args = append(cmd.Args, "-backend", backend.addr.String())
	}
	p, err := startServer(cmd, serverCores)
	if err == nil {
		p.backend, p.foreign = backend, srv.foreign
	}
	return p, err
}

// startBackend starts a server that answers cfg's messages, on the load's core.
func (b *bench) startBackend(cfg load.Config) (*process, error) {
	path, err := b.build("net", "./servers/net", ".", "")
	if err != nil {
		return nil, err
	}
	mode := serve.Echo
	if cfg.Summed {
		mode = serve.Sum
	}
	return startServer(exec.Command(path, "-mode", mode, "-size", strconv.Itoa(cfg.Size)), b.cores.load)
}
