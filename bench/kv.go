package main

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"time"
)

// kv compares examples/kv with redis-server under redis-benchmark, which
// sends that many requests a visit, depth at a time on each connection.
type kv struct{ requests, depth int }

func (k kv) run(b *bench, t *table) error {
	_, err1 := exec.LookPath("redis-server")
	_, err2 := exec.LookPath("redis-benchmark")
	_, err3 := os.Stat("../examples/kv")
	if err := cmp.Or(err1, err2, err3); err != nil {
		return fmt.Errorf("%w: %v", errSkipped, err)
	}
	ours, err := b.startKV()
	if err != nil {
		return err
	}
	ours.foreign = true
	defer ours.stop()
	if b.starts == 0 {
		return errOnlyBuilt
	}
	theirs, err := b.startRedis()
	if err != nil {
		return err
	}
	defer theirs.stop()
	if err := pinSelf(b.cores.load); err != nil {
		return err
	}

	all := []contestant{{process: ours, row: t.row("reactor", subject)}, {process: theirs, row: t.row("redis", peer)}}
	for _, c := range all {
		go io.Copy(io.Discard, c.out)
	}
	return inTurn(b.rounds, all, func(c contestant) error {
		return cmp.Or(k.visit(c, "SET"), k.visit(c, "GET"))
	})
}

func (k kv) visit(c contestant, command string) error {
	ctx, cancel := context.WithTimeout(context.Background(), 30*time.Second)
	defer cancel()
	var out []byte
	used, err := c.cpuDuring(func() (err error) {
		out, err = exec.CommandContext(ctx, "redis-benchmark", "--csv", "-t", command, "-r", "10000",
			"-h", c.addr.Addr().String(), "-p", fmt.Sprint(c.addr.Port()),
			"-n", strconv.Itoa(k.requests), "-P", strconv.Itoa(k.depth)).Output()
		return err
	})
	if err != nil {
		return fmt.Errorf("redis-benchmark: %w", err)
	}
	// The columns are the rate, then latencies in ms: mean, least, p50, p95, p99.
	var perSecond, tail, skip float64
	_, line, _ := strings.Cut(strings.NewReplacer(`"`, " ", ",", " ").Replace(string(out)), command)
	if _, err := fmt.Sscan(line, &perSecond, &skip, &skip, &skip, &skip, &tail); err != nil {
		return fmt.Errorf("redis-benchmark printed %q: %w", out, err)
	}
	c.add(rate.of(command), perSecond)
	c.add(cpu.of(command), micros(used)/float64(k.requests))
	c.add(p99.of(command), 1000*tail)
	return nil
}

func (b *bench) startKV() (*process, error) {
	path, err := b.build("kv", "..", "./examples/kv", "")
	if err != nil {
		return nil, err
	}
	cmd := exec.Command(path, "-addr", "127.0.0.1:0")
	cmd.Env = append(os.Environ(), "GOMAXPROCS=1") // the example runs a loop for each P
	return startServer(cmd, b.cores.server)
}

func (b *bench) startRedis() (*process, error) {
	ln, err := net.Listen("tcp", "127.0.0.1:0") // Redis cannot choose a port for itself
	if err != nil {
		return nil, err
	}
	addr := ln.Addr().(*net.TCPAddr).AddrPort()
	ln.Close()
	p, err := start(exec.Command("redis-server", "--bind", "127.0.0.1", "--port", fmt.Sprint(addr.Port()),
		"--dir", b.dir, "--save", "", "--appendonly", "no"), b.cores.server)
	if err != nil {
		return nil, err
	}
	p.foreign = true
	if _, err := p.await("Ready to accept"); err != nil {
		p.stop()
		return nil, err
	}
	p.addr = addr
	return p, nil
}
