//go:build unix

package reactor_test

import (
	"bytes"
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"log/slog"
	"math/rand/v2"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"reflect"
	"runtime"
	"runtime/pprof"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/reactor/reactor"
	"golang.org/x/sys/unix"
)

const (
	KiB = 1 << 10
	MiB = 1 << 20

	loopback = "127.0.0.1:0"
)

var patience = 60 * time.Second // for what should happen at once; only a failing test waits it out

var large = flag.Bool("large", false, "give the tests of overload thousands of clients, and gigabytes")

// sized returns usual, or larger under -large.
func sized(usual, larger int) int {
	if *large {
		return larger
	}
	return usual
}

// crowd is sized for a number of connections, which is cut to fit the limit on descriptors.
func crowd(usual, larger int) int {
	var files unix.Rlimit
	unix.Getrlimit(unix.RLIMIT_NOFILE, &files)
	return sized(usual, min(larger, int(min(files.Cur, MiB))*45/100))
}

var errBoom = errors.New("boom")

func TestMain(m *testing.M) {
	if role := os.Getenv(childRole); role != "" {
		children[role]()
		os.Exit(0)
	}
	flag.Parse()
	patience *= time.Duration(sized(1, 10))
	must(net.Listen("tcp", loopback)).Close() // Go's poller opens its descriptors for good
	before := countResources()
	code := m.Run()
	if code == 0 && !fuzzing() && !settles(before.cover) {
		fmt.Printf("FAIL: %+v before the tests, %+v after\n", before, countResources())
		for _, name := range must(filepath.Glob("/dev/fd/*")) {
			target, _ := os.Readlink(name)
			fmt.Println(name, target)
		}
		code = 1
	}
	os.Exit(code)
}

// fuzzing reports whether package testing has goroutines and pipes of its own.
func fuzzing() bool { return strings.Contains(strings.Join(os.Args, " "), "-test.fuzz") }

type resources struct{ descriptors, goroutines int }

func countResources() resources {
	return resources{len(must(os.ReadDir("/dev/fd"))), runtime.NumGoroutine()}
}

func (before resources) cover() bool {
	now := countResources()
	return now.descriptors <= before.descriptors && now.goroutines <= before.goroutines
}

var guarded sync.Map

// guard fails the test if it leaves a descriptor or a goroutine behind. Every
// helper that opens something calls it, and TestMain catches the rest.
func guard(t *testing.T) {
	if _, already := guarded.LoadOrStore(t, true); already {
		return
	}
	before := countResources()
	t.Cleanup(func() {
		guarded.Delete(t)
		if !t.Failed() && !settles(before.cover) {
			t.Errorf("leak: %+v before, %+v after", before, countResources())
			pprof.Lookup("goroutine").WriteTo(t.Output(), 1)
		}
	})
}

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func ok(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func errOf[T any](_ T, err error) error { return err }

func wantErr(t *testing.T, got, want error) {
	t.Helper()
	if !errors.Is(got, want) {
		t.Fatalf("error is %v, want %v", got, want)
	}
}

func wantErrText(t *testing.T, got error, text string) {
	t.Helper()
	if got == nil || !strings.Contains(got.Error(), text) {
		t.Fatalf("error is %v, want one that says %q", got, text)
	}
}

func equal[T any](t *testing.T, got, want T) {
	t.Helper()
	if diff := cmp.Diff(want, got); diff != "" {
		t.Fatalf("(-want +got)\n%s", diff)
	}
}

// same is equal for pointers and errors, whose identity matters.
func same[T comparable](t *testing.T, got, want T) {
	t.Helper()
	if got != want {
		t.Fatalf("got %v, want that very %v", got, want)
	}
}

type number interface{ ~int | ~int64 | ~uint64 }

func atMost[T number](t *testing.T, got, limit T) {
	t.Helper()
	if got > limit {
		t.Fatalf("got %v, want at most %v", got, limit)
	}
}

func atLeast[T number](t *testing.T, got, least T) {
	t.Helper()
	if got < least {
		t.Fatalf("got %v, want at least %v", got, least)
	}
}

func contains(t *testing.T, got, text string) {
	t.Helper()
	if !strings.Contains(got, text) {
		t.Fatalf("got %q, want %q in it", got, text)
	}
}

func wantErrType[E error](t *testing.T, got error) E {
	t.Helper()
	found, is := errors.AsType[E](got)
	if !is {
		t.Fatalf("error is %T (%v), want a %T", got, got, found)
	}
	return found
}

func sameBytes(t *testing.T, got, want []byte) {
	t.Helper()
	if !bytes.Equal(got, want) {
		t.Fatalf("got %d bytes, want %d; a prefix: %v", len(got), len(want), bytes.HasPrefix(want, got))
	}
}

func await[T any](t *testing.T, ch <-chan T) T {
	t.Helper()
	select {
	case v := <-ch:
		return v
	case <-time.After(patience):
		pprof.Lookup("goroutine").WriteTo(t.Output(), 1)
		t.Fatal("timed out")
		panic("unreachable")
	}
}

// settles polls for a state that has no event.
func settles(cond func() bool) bool {
	for start := time.Now(); !cond(); time.Sleep(time.Millisecond) {
		if time.Since(start) > patience {
			return false
		}
	}
	return true
}

func eventually(t *testing.T, what string, cond func() bool) {
	t.Helper()
	if !settles(cond) {
		t.Fatalf("timed out until %s", what)
	}
}

// fallsAsleep waits until l stops turning, which a spinning loop never does. A loop that has lost its
// core does not turn either, so l must also have run out of work.
func fallsAsleep(t *testing.T, l *reactor.Loop) {
	t.Helper()
	eventually(t, "the loop sleeps", func() bool {
		last := l.PollTime()
		time.Sleep(30 * time.Millisecond)
		return reactor.AtRest(l) && l.PollTime().Equal(last)
	})
}

func async(f func() error) <-chan error {
	done := make(chan error, 1)
	go func() { done <- f() }()
	return done
}

var allNoise = sync.OnceValue(func() []byte {
	p := make([]byte, 64*MiB)
	rand.NewChaCha8([32]byte{1}).Read(p)
	return p
})

// noise returns the first n bytes of one fixed random stream.
func noise(n int) []byte { return allNoise()[:n:n] }

func heapInUse() int {
	allNoise()
	runtime.GC()
	runtime.GC() // the second empties every sync.Pool
	var m runtime.MemStats
	runtime.ReadMemStats(&m)
	return int(m.HeapAlloc)
}

type logBuffer struct {
	mu  sync.Mutex
	buf bytes.Buffer
}

func (b *logBuffer) Write(p []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.buf.Write(p)
}

func (b *logBuffer) String() string {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.buf.String()
}

func (b *logBuffer) option() reactor.Option {
	return reactor.WithLogger(slog.New(slog.NewTextHandler(b, nil)))
}

// onLog has f called for each line that is logged.
func onLog(f func()) reactor.Option {
	return reactor.WithLogger(slog.New(slog.NewTextHandler(callOnWrite(f), nil)))
}

type callOnWrite func()

func (f callOnWrite) Write(p []byte) (int, error) { f(); return len(p), nil }

func newReactor(t *testing.T, opts ...reactor.Option) *reactor.Reactor {
	t.Helper()
	guard(t)
	r, err := reactor.New(append([]reactor.Option{reactor.WithLoops(1), reactor.WithLogger(slog.New(slog.NewTextHandler(t.Output(), nil)))}, opts...)...)
	ok(t, err)
	t.Cleanup(func() {
		r.Close()
		await(t, r.Done())
	})
	return r
}

func newLoop(t *testing.T, opts ...reactor.Option) *reactor.Loop {
	t.Helper()
	guard(t)
	l, err := reactor.NewLoop(opts...)
	ok(t, err)
	done := async(l.Run)
	t.Cleanup(func() {
		l.Quit()
		ok(t, await(t, done))
	})
	return l
}

// onLoop runs f on l and waits for it.
func onLoop(t *testing.T, l *reactor.Loop, f func()) {
	t.Helper()
	done := make(chan struct{})
	ok(t, l.QueueInLoop(func() { f(); close(done) }))
	await(t, done)
}

// hold keeps l inside a task until release is called.
func hold(t *testing.T, l *reactor.Loop) (release func()) {
	t.Helper()
	held, released := make(chan struct{}), make(chan struct{})
	ok(t, l.QueueInLoop(func() { close(held); <-released }))
	await(t, held)
	release = sync.OnceFunc(func() { close(released) })
	t.Cleanup(release)
	return release
}

func echo(c *reactor.Conn, in *reactor.Buffer) error { return errOf(in.WriteTo(c)) }

var echoHandler = reactor.Handler{OnData: echo}

func keepOpen(*reactor.Conn, *reactor.Buffer) error { return nil }

func use(h reactor.Handler) func(*reactor.Conn) reactor.Handler {
	return func(*reactor.Conn) reactor.Handler { return h }
}

// A spy reports the connections that use its setup, and how they end.
type spy struct {
	t      *testing.T
	h      reactor.Handler
	opened chan *reactor.Conn
	closed chan error
}

func newSpy(t *testing.T, h reactor.Handler) *spy {
	return &spy{t, h, make(chan *reactor.Conn, 16*KiB), make(chan error, 16*KiB)}
}

func (s *spy) setup(*reactor.Conn) reactor.Handler {
	h, closes := s.h, 0
	h.OnOpen = func(c *reactor.Conn) error {
		defer func() { s.opened <- c }()
		if s.h.OnOpen == nil {
			return nil
		}
		return s.h.OnOpen(c)
	}
	h.OnClose = func(c *reactor.Conn, err error) {
		defer func() { s.closed <- err }()
		if closes++; closes > 1 {
			s.t.Error("a second OnClose")
		}
		if s.h.OnClose != nil {
			s.h.OnClose(c, err)
		}
	}
	return h
}

func (s *spy) conn() *reactor.Conn { s.t.Helper(); return await(s.t, s.opened) }
func (s *spy) closeErr() error     { s.t.Helper(); return await(s.t, s.closed) }

type server struct {
	*spy
	r                 *reactor.Reactor
	*reactor.Acceptor // nil for pipes
	opts              []reactor.SocketOption
}

func serve(t *testing.T, h reactor.Handler, opts ...reactor.SocketOption) *server {
	t.Helper()
	return serveOn(t, newReactor(t), "tcp", h, opts...)
}

func serveOn(t *testing.T, r *reactor.Reactor, network string, h reactor.Handler, opts ...reactor.SocketOption) *server {
	t.Helper()
	s := newSpy(t, h)
	if network == "pipe" {
		return &server{s, r, nil, opts}
	}
	a, err := r.Listen(network, freeAddress(t, network), s.setup, opts...)
	ok(t, err)
	return &server{s, r, a, opts}
}

// servePipes is serve for a test in a bubble of testing/synctest.
func servePipes(t *testing.T, h reactor.Handler, opts ...reactor.SocketOption) *server {
	t.Helper()
	return serveOn(t, newReactor(t, reactor.WithSynctest()), "pipe", h, opts...)
}

func freeAddress(t *testing.T, network string) string {
	switch network {
	case "unix":
		dir := must(os.MkdirTemp("", "reactor")) // t.TempDir can be too long for a socket
		t.Cleanup(func() { os.RemoveAll(dir) })
		return filepath.Join(dir, "s")
	case "tcp6", "udp6":
		ln, err := net.Listen("tcp6", "[::1]:0")
		if err != nil {
			t.Skip("no IPv6 loopback:", err)
		}
		ln.Close()
		return "[::1]:0"
	}
	return loopback
}

func eachNetwork(t *testing.T, f func(t *testing.T, network string)) {
	for _, network := range []string{"tcp", "unix"} {
		t.Run(network, func(t *testing.T) { f(t, network) })
	}
}

// A peer is the other end, on package net.
type peer struct {
	t *testing.T
	net.Conn
}

func newPeer(t *testing.T, nc net.Conn) peer {
	t.Cleanup(func() { nc.Close() })
	nc.SetDeadline(time.Now().Add(patience))
	return peer{t, nc}
}

func dial(t *testing.T, addr net.Addr) peer {
	t.Helper()
	guard(t)
	nc, err := net.Dial(addr.Network(), addr.String())
	ok(t, err)
	return newPeer(t, nc)
}

// connect returns both ends of a new connection.
func (s *server) connect() (peer, *reactor.Conn) {
	s.t.Helper()
	return s.dial(), s.conn()
}

// dial returns the peer's end of a new connection, which may not have opened yet.
func (s *server) dial() peer {
	s.t.Helper()
	if s.Acceptor != nil {
		return dial(s.t, s.Addr())
	}
	p, end := pipeEnds(s.t)
	ok(s.t, errOf(s.r.NextLoop().Adopt(end, s.setup, s.opts...)))
	return p
}

func pipeEnds(t *testing.T) (peer, net.Conn) {
	t.Helper()
	guard(t)
	a, b, err := reactor.Pipe()
	ok(t, err)
	t.Cleanup(func() { b.Close() })
	return newPeer(t, a), b
}

func listen(t *testing.T, network string) net.Listener {
	guard(t)
	ln := must(net.Listen(network, freeAddress(t, network)))
	t.Cleanup(func() { ln.Close() })
	return ln
}

func accept(t *testing.T, ln net.Listener) peer { return newPeer(t, must(ln.Accept())) }

func (p peer) send(s string) {
	p.t.Helper()
	ok(p.t, errOf(io.WriteString(p.Conn, s)))
}

// sendAll writes data from a goroutine and then half-closes.
func (p peer) sendAll(data []byte) <-chan error {
	return async(func() error {
		if _, err := p.Write(data); err != nil {
			return err
		}
		return p.closeWrite()
	})
}

func (p peer) closeWrite() error { return p.Conn.(interface{ CloseWrite() error }).CloseWrite() }

func (p peer) read(n int) []byte {
	p.t.Helper()
	got := make([]byte, n)
	ok(p.t, errOf(io.ReadFull(p, got)))
	return got
}

func (p peer) expect(s string) {
	p.t.Helper()
	equal(p.t, string(p.read(len(s))), s)
}

func (p peer) ping() {
	p.t.Helper()
	p.send("ping\n")
	p.expect("ping\n")
}

// expectRest reads want and then a clean EOF.
func (p peer) expectRest(want []byte) {
	p.t.Helper()
	sameBytes(p.t, p.read(len(want)), want)
	wantErr(p.t, errOf(p.Read(make([]byte, 1))), io.EOF)
}

// expectRestSlowly is expectRest for a reader that keeps the sender waiting.
func (p peer) expectRestSlowly(want []byte) {
	p.t.Helper()
	for ; len(want) > 0; want = want[min(len(want), 512*KiB):] {
		time.Sleep(time.Millisecond)
		piece := want[:min(len(want), 512*KiB)]
		sameBytes(p.t, p.read(len(piece)), piece)
	}
	p.expectRest(nil)
}

func (p peer) expectReset() {
	p.t.Helper()
	wantErr(p.t, errOf(io.Copy(io.Discard, p)), unix.ECONNRESET)
}

func (p peer) reset() {
	p.Conn.(*net.TCPConn).SetLinger(0)
	p.Close()
}

func descriptor(t *testing.T, c *reactor.Conn) (fd int) {
	t.Helper()
	ok(t, c.Control(func(raw uintptr) { fd = int(raw) }))
	return fd
}

func shutdown(r *reactor.Reactor) error {
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	return r.Shutdown(ctx)
}

// noiseFile holds noise(n).
func noiseFile(t *testing.T, n int) *os.File {
	guard(t)
	name := filepath.Join(t.TempDir(), "noise")
	ok(t, os.WriteFile(name, noise(n), 0o600))
	f := must(os.Open(name))
	t.Cleanup(func() { f.Close() })
	return f
}

// compute keeps its goroutine busy.
func compute(d time.Duration) {
	for start := time.Now(); time.Since(start) < d; {
	}
}

func setOption(t *testing.T, c interface{ Control(func(uintptr)) error }, level, name, value int) {
	t.Helper()
	ok(t, c.Control(func(fd uintptr) { ok(t, unix.SetsockoptInt(int(fd), level, name, value)) }))
}

func option(t *testing.T, c interface{ Control(func(uintptr)) error }, level, name int) (value int) {
	t.Helper()
	ok(t, c.Control(func(fd uintptr) { value = must(unix.GetsockoptInt(int(fd), level, name)) }))
	return value
}

func rawConn(nc net.Conn) syscall.RawConn { return must(nc.(syscall.Conn).SyscallConn()) }

// allocated returns how many bytes the process allocates during f.
func allocated(f func()) int {
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	f()
	runtime.ReadMemStats(&after)
	return int(after.TotalAlloc - before.TotalAlloc)
}

func discard(_ *reactor.Conn, in *reactor.Buffer) error { in.Reset(); return nil }

// socketPair returns the two ends of a Unix stream.
func socketPair() (a, b net.Conn) {
	syscall.ForkLock.RLock() // A child must not inherit them.
	defer syscall.ForkLock.RUnlock()
	wrap := func(fd int) net.Conn {
		f := os.NewFile(uintptr(fd), "socket")
		defer f.Close()
		return must(net.FileConn(f))
	}
	fds := must(unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM, 0))
	return wrap(fds[0]), wrap(fds[1])
}

// program returns the path of another project's program, which may be missing except in CI.
func program(t *testing.T, name string) string {
	t.Helper()
	path, err := exec.LookPath(name)
	if err != nil && os.Getenv("CI") == "true" {
		t.Fatalf("CI needs %s: %v", name, err)
	} else if err != nil {
		t.Skipf("%s is not installed", name)
	}
	return path
}

func collect(got *strings.Builder) func(*reactor.Conn, *reactor.Buffer) error {
	return func(_ *reactor.Conn, in *reactor.Buffer) error { return errOf(in.WriteTo(got)) }
}

// runAll runs other tests as subtests.
func runAll(t *testing.T, tests ...func(*testing.T)) {
	for _, test := range tests {
		name := runtime.FuncForPC(reflect.ValueOf(test).Pointer()).Name()
		t.Run(name[strings.LastIndex(name, ".")+1:], test)
	}
}
