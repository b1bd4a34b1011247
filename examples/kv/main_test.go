//go:build unix

package main

import (
	"bufio"
	"context"
	"io"
	"net"
	"os"
	"os/exec"
	"path/filepath"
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
	if got := out.String(); !strings.HasPrefix(got, "Usage: kv") || !strings.Contains(got, "127.0.0.1:7003") {
		t.Errorf("help = %q", got)
	}
}

func TestBadCommandLine(t *testing.T) {
	taken, _ := start(t)
	ctx, cancel := context.WithCancel(t.Context())
	cancel() // so that run returns even if it sees nothing wrong
	for _, tt := range []struct{ args, want string }{
		{"-nope", "-nope"},
		{"stray", `"stray"`},
		{"-addr 127.0.0.1", "missing port"},
		{"-addr " + taken, "in use"},
	} {
		var out strings.Builder
		err := run(ctx, strings.Fields("-addr 127.0.0.1:0 "+tt.args), &out)
		if err == nil || !strings.Contains(err.Error(), tt.want) || out.Len() > 0 {
			t.Errorf("%s: error %v, output %q; want only an error with %q", tt.args, err, &out, tt.want)
		}
	}
}

// command prepares another project's program, which may be missing except in CI.
func command(t *testing.T, name string, args ...string) *exec.Cmd {
	t.Helper()
	if _, err := exec.LookPath(name); err != nil {
		if os.Getenv("CI") == "true" {
			t.Fatalf("CI needs %s: %v", name, err)
		}
		t.Skipf("%s is not installed", name)
	}
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	t.Cleanup(cancel)
	return exec.CommandContext(ctx, name, args...)
}

// spawn builds the example in dir and runs it on a free port. It builds for the
// host, since the test itself may be running under an emulator.
func spawn(t *testing.T, dir string, args ...string) (cmd *exec.Cmd, addr string) {
	t.Helper()
	arch, err := exec.Command("go", "env", "GOHOSTARCH").Output()
	if err != nil {
		t.Fatalf("go env: %v", err)
	}
	bin := filepath.Join(t.TempDir(), "example")
	build := exec.Command("go", "build", "-buildvcs=false", "-ldflags=-s", "-o", bin, dir)
	build.Env = append(os.Environ(), "GOARCH="+strings.TrimSpace(string(arch)), "CGO_ENABLED=0")
	if out, err := build.CombinedOutput(); err != nil {
		t.Fatalf("go build: %v\n%s", err, out)
	}
	cmd = command(t, bin, append([]string{"-addr", "127.0.0.1:0"}, args...)...)
	pipe, err := cmd.StdoutPipe()
	if err != nil {
		t.Fatal(err)
	}
	if err := cmd.Start(); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { cmd.Wait() }) // the end of the test's context has killed it
	line, _ := bufio.NewReader(pipe).ReadString('\n')
	return cmd, listenAddr(t, line)
}
