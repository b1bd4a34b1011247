//go:build unix

package main

import (
	"bufio"
	"context"
	"io"
	"net"
	"strings"
	"sync"
	"testing"
	"time"
)

const patience = time.Minute // reached only by a test that fails

// start runs the program on a free port. stop acts as a signal, and returns what
// run did.
func start(t *testing.T, args ...string) (addr string, stop func() error) {
	t.Helper()
	ctx, cancel := context.WithCancel(context.Background())
	r, w := io.Pipe()
	done := make(chan error, 1)
	go func() {
		done <- run(ctx, append([]string{"-addr", "127.0.0.1:0"}, args...), w)
		w.Close()
	}()
	stop = sync.OnceValue(func() error { cancel(); return <-done })
	t.Cleanup(func() { stop() })
	out := bufio.NewReader(r)
	line, err := out.ReadString('\n')
	if err != nil {
		t.Fatalf("run: %v", stop())
	}
	go io.Copy(io.Discard, out)
	return listenAddr(t, line), stop
}

func listenAddr(t *testing.T, line string) string {
	t.Helper()
	_, addr, ok := strings.Cut(strings.TrimSuffix(line, "\n"), "listening on ")
	if !ok {
		t.Fatalf("first line = %q", line)
	}
	return addr
}

func dial(t *testing.T, addr string) *net.TCPConn {
	t.Helper()
	c, err := net.Dial("tcp", addr)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { c.Close() })
	c.SetDeadline(time.Now().Add(patience))
	return c.(*net.TCPConn)
}

func TestHelp(t *testing.T) {
	var out strings.Builder
	if err := run(t.Context(), []string{"-h"}, &out); err != nil {
		t.Fatal(err)
	}
	if got := out.String(); !strings.HasPrefix(got, "Usage: proxy") || !strings.Contains(got, "127.0.0.1:7002") {
		t.Errorf("help = %q", got)
	}
}

func TestBadCommandLine(t *testing.T) {
	taken, _ := start(t, "-to", listen(t).Addr().String())
	ctx, cancel := context.WithCancel(t.Context())
	cancel() // so that run returns even if it sees nothing wrong
	for _, tt := range []struct{ args, want string }{
		{"-nope", "-nope"},
		{"stray", `"stray"`},
		{"-to " + taken + " -addr 127.0.0.1", "missing port"},
		{"-to " + taken + " -addr " + taken, "in use"},
		{"-to " + taken + " -rate -1", "-rate must not be negative"},
		{"-to " + taken + " -rate 1M", "-rate"},
		{"", "-to is required"},
		{"-to 127.0.0.1", "not HOST:PORT"},
		{"-to 127.0.0.1:0", "not HOST:PORT"},
		{"-to 127.0.0.1:70000", "not HOST:PORT"},
	} {
		var out strings.Builder
		err := run(ctx, strings.Fields("-addr 127.0.0.1:0 "+tt.args), &out)
		if err == nil || !strings.Contains(err.Error(), tt.want) || out.Len() > 0 {
			t.Errorf("%s: error %v, output %q; want only an error with %q", tt.args, err, &out, tt.want)
		}
	}
}
