//go:build linux

package soak

import (
	"bufio"
	"context"
	"crypto/tls"
	"crypto/x509"
	"flag"
	"io"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	gorilla "github.com/gorilla/websocket"
)

var (
	length = flag.Duration("soak", 12*time.Second, "how long clients misbehave")
	seed   = flag.Uint64("seed", 1, "the seed of the mixes of clients, and of what each one sends")
)

const (
	KiB, MiB = 1 << 10, 1 << 20

	talkers      = 8
	mostResident = 768 * MiB
	patience     = time.Minute // reached only by a test that fails
)

func TestTheReadmesRoomSurvivesItsWorstClients(t *testing.T) {
	r := startRoom(t)
	ctx, fail := context.WithCancelCause(t.Context())
	defer fail(nil)
	talk := startTalk(t, r, fail)
	random := rand.New(rand.NewPCG(*seed, 0))
	for _, s := range scenes(random) {
		t.Log(s.play(ctx, r, random, fail))
		t.Log("the slowest message of a talker took", talk.takeSlowest().Round(time.Millisecond))
		if r.checkMemory(t); ctx.Err() != nil {
			t.Fatal(context.Cause(ctx))
		}
	}
	said, err := talk.finish(ctx)
	if err != nil {
		t.Fatal(err)
	}
	r.checkMemory(t)
	noise := talk.noise.Load() / talkers / MiB
	t.Logf("each of %d talkers got all their %d messages in order, among %d MiB from other clients", talkers, said, noise)
	if noise == 0 {
		t.Error("no flood reached the talkers, so the soak has shown nothing")
	}
}

// A room is the README's first program, running.
type room struct {
	pid int
	url string
	tls *tls.Config
}

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func startRoom(t *testing.T) *room {
	const printed = "127.0.0.1:7443"
	listing := regexp.MustCompile("(?s)```go\n(.*?)```").FindStringSubmatch(string(must(os.ReadFile("../../README.md"))))[1]
	if !strings.Contains(listing, printed) {
		t.Fatalf("the README's first listing does not listen on %s:\n%s", printed, listing)
	}
	dir := t.TempDir()
	source := filepath.Join(dir, "main.go")
	if err := os.WriteFile(source, []byte(strings.Replace(listing, printed, "127.0.0.1:0", 1)), 0o600); err != nil {
		t.Fatal(err)
	}
	server := exec.Command(filepath.Join(dir, "chat"))
	runGo(t, "../..", "build", "-o", server.Path, source)
	runGo(t, dir, "run", filepath.Join(runGo(t, ".", "env", "GOROOT"), "src/crypto/tls/generate_cert.go"), "-host", "127.0.0.1")

	server.Dir, server.Env = dir, append(os.Environ(), "GOMEMLIMIT=512MiB")
	server.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL} // A test that times out runs no cleanup.
	log := bufio.NewReader(must(server.StderrPipe()))
	if err := server.Start(); err != nil {
		t.Fatal(err)
	}
	var logging sync.WaitGroup
	t.Cleanup(func() { server.Process.Kill(); logging.Wait(); server.Wait() })
	line, _ := log.ReadString('\n')
	_, addr, found := strings.Cut(strings.TrimSpace(line), "listening on ")
	if !found {
		t.Fatalf("the room's first line is %q, want its address", line)
	}
	logging.Go(func() { io.Copy(t.Output(), log) })
	r := &room{pid: server.Process.Pid, url: "wss://" + addr + "/chat", tls: &tls.Config{RootCAs: x509.NewCertPool()}}
	r.tls.RootCAs.AppendCertsFromPEM(must(os.ReadFile(filepath.Join(dir, "cert.pem"))))
	return r
}

func runGo(t *testing.T, dir string, args ...string) string {
	t.Helper()
	out, err := exec.Command("go", append([]string{"-C", dir}, args...)...).CombinedOutput()
	if err != nil {
		t.Fatalf("go %v: %v: %s", args, err, out)
	}
	return strings.TrimSpace(string(out))
}

func (r *room) join(compress bool) (*gorilla.Conn, error) {
	dialer := gorilla.Dialer{TLSClientConfig: r.tls, EnableCompression: compress, HandshakeTimeout: patience}
	c, _, err := dialer.Dial(r.url, nil)
	return c, err
}

// checkMemory looks at the most memory that the process has had at once.
func (r *room) checkMemory(t *testing.T) {
	t.Helper()
	status := must(os.ReadFile("/proc/" + strconv.Itoa(r.pid) + "/status"))
	line := regexp.MustCompile(`VmHWM:\s*(\d+) kB`).FindSubmatch(status)
	if line == nil {
		t.Fatal("the room has exited")
	}
	peak := must(strconv.Atoi(string(line[1]))) * KiB
	if peak >= mostResident {
		t.Fatalf("the room's peak resident memory is %d MiB, want less than %d", peak/MiB, mostResident/MiB)
	}
	t.Logf("the room's peak resident memory is %d MiB", peak/MiB)
}
