//go:build unix

// Package clients runs real Redis clients, with their default settings, against the
// kv example. It is a module of its own so that reactor does not depend on them.
//
//	npm ci && go test -count=1 ./...
//
// Without -count=1, go test may repeat an old result: it cannot see that kv changed.
package clients

import (
	"bufio"
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"
)

const patience = time.Minute // Only a test that fails waits this long.

var binary string // TestMain builds kv here.

func TestMain(m *testing.M) {
	dir, err := os.MkdirTemp("", "kv")
	if err != nil {
		panic(err)
	}
	defer os.RemoveAll(dir)
	binary = filepath.Join(dir, "kv")
	if out, err := exec.Command("go", "build", "-C", "..", "-buildvcs=false", "-o", binary).CombinedOutput(); err != nil {
		panic(fmt.Sprintf("go build: %v\n%s", err, out))
	}
	m.Run()
}

// command prepares a program that is killed when the test ends or has taken too long.
func command(t *testing.T, name string, args ...string) *exec.Cmd {
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	t.Cleanup(cancel)
	return exec.CommandContext(ctx, name, args...)
}

// start runs kv on a free port, and returns its address.
func start(t *testing.T) string {
	t.Helper()
	cmd := command(t, binary, "-addr", "127.0.0.1:0")
	var complaints strings.Builder
	cmd.Stderr = &complaints
	pipe, err := cmd.StdoutPipe()
	if err != nil {
		t.Fatal(err)
	}
	if err := cmd.Start(); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		cmd.Wait()
		if complaints.Len() > 0 {
			t.Errorf("kv logged %q, want nothing", &complaints)
		}
	})
	line, err := bufio.NewReader(pipe).ReadString('\n')
	addr, ok := strings.CutPrefix(strings.TrimSpace(line), "kv: listening on ")
	if !ok {
		t.Fatalf("kv printed %q, %v; want its address", line, err)
	}
	return addr
}
