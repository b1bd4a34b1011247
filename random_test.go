//go:build unix

package reactor_test

import (
	"bytes"
	"context"
	"crypto/tls"
	"errors"
	"flag"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/reactor/reactor"
	"golang.org/x/sys/unix"
)

var (
	firstSeed = flag.Uint64("seed", 1, "the first seed of the randomised test")
	randomFor = flag.Duration("random", 0, "run the randomised test for this long, instead of for 300 seeds")
)

// TestRandomOperations mixes everything that a connection can be asked to do,
// from its loop and from goroutines, with a peer that reads, stalls, half-closes
// and resets. A seed fixes the choices; the scheduler adds its own.
func TestRandomOperations(t *testing.T) { runScenarios(t) }

func runScenarios(t *testing.T) {
	const batch = 50
	file, start, seed := noiseFile(t, maxStream), time.Now(), *firstSeed
	for more := true; more && !t.Failed(); more = seed < *firstSeed+300 || time.Since(start) < *randomFor {
		before := countResources()
		var wg sync.WaitGroup
		for range batch {
			s := &scenario{file: file, seed: seed, rng: rand.New(rand.NewPCG(seed, 0))}
			wg.Go(func() {
				if err := s.run(); err != nil {
					t.Errorf("-seed %d (%s): %v\n%q", s.seed, s.kind, err, s.trace)
				}
			})
			seed++
		}
		wg.Wait()
		eventually(t, fmt.Sprintf("the batch from -seed %d has freed everything", seed-batch), before.cover)
	}
	t.Logf("%d scenarios", seed-*firstSeed)
}

const maxStream = 4 * MiB

// A scenario is one connection. Each direction carries the start of noise.
type scenario struct {
	file *os.File
	seed uint64
	kind string
	r    *reactor.Reactor
	c    *reactor.Conn

	// mu makes the order of operations the order in which they are accounted.
	mu        sync.Mutex
	rng       *rand.Rand
	trace     []string
	budget    int // operations left
	accepted  int // bytes of output
	ended     bool
	cut       bool // something happened that may lose bytes, in either direction
	closed    bool // we closed, and so may ignore input
	workFails bool
	problems  []error

	// Loop only, until done is closed.
	received, opens, eofs int
	closeErr              error
	done                  chan struct{}

	background sync.WaitGroup
}

func (s *scenario) check(holds bool, format string, args ...any) {
	if !holds {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.problems = append(s.problems, fmt.Errorf(format, args...))
	}
}

func (s *scenario) roll(n int) int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.rng.IntN(n)
}

// operate does one random thing to the connection, from whichever goroutine.
func (s *scenario) operate() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.budget--; s.budget < 0 {
		return
	}
	c, op := s.c, s.rng.IntN(100)
	p := noise(maxStream)[s.accepted:]
	p = p[:min(len(p), s.rng.IntN(2<<s.rng.IntN(20)))]
	output := func(name string, err error) {
		s.trace = append(s.trace, fmt.Sprint(name, " ", len(p), ": ", err))
		if err == nil && s.ended {
			s.problems = append(s.problems, fmt.Errorf("%s was accepted after the end", name))
		} else if err == nil {
			s.accepted += len(p)
		}
	}
	do := func(name string, f func()) { s.trace = append(s.trace, name); f() }
	switch {
	case op < 40:
		output("Write", errOf(c.Write(p)))
	case op < 48:
		output("SendFile", c.SendFile(s.file, int64(s.accepted), int64(len(p))))
	case op < 60:
		delay, fails := time.Duration(s.rng.IntN(2))*time.Millisecond, s.rng.IntN(25) == 0
		s.cut, s.workFails = s.cut || fails, s.workFails || fails
		output(fmt.Sprint("Go, failing ", fails), c.Go(p, func(_ context.Context, request []byte, reply *reactor.Buffer) error {
			if time.Sleep(delay); fails {
				return errBoom
			}
			return errOf(reply.Write(request))
		}))
	case op < 70:
		do("PauseRead", c.PauseRead)
	case op < 82:
		do("ResumeRead", c.ResumeRead)
	case op < 86:
		do("AfterFunc", func() { c.AfterFunc(time.Duration(s.rng.IntN(2000))*time.Microsecond, func() { s.callback() }) })
	case op < 90:
		do("WaitSent", func() { s.background.Go(func() { c.WaitSent(context.Background()) }) })
	case op < 92:
		do("ThrottleBy", func() { c.ThrottleBy([]*reactor.Conn{c}[:s.rng.IntN(2)]...) })
	case op < 95:
		do("CloseWrite", func() { c.CloseWrite(); s.ended = true })
	case op < 97:
		do("Close", func() { c.Close(); s.ended, s.closed = true, true })
	case op < 98:
		do("Abort", func() { c.Abort(errBoom); s.ended, s.cut = true, true })
	default:
		do("Shutdown", func() { s.closed = true; s.background.Go(s.shutdown) })
	}
}

func (s *scenario) shutdown() {
	err := shutdown(s.r)
	s.check(err == nil && s.over(), "Shutdown returned %v; after OnClose: %v", err, s.over())
}

func (s *scenario) over() bool {
	select {
	case <-s.done:
		return true
	default:
		return false
	}
}

func (s *scenario) callback() error {
	s.check(!s.over(), "a callback after OnClose")
	for s.roll(3) == 0 {
		s.operate()
	}
	return nil
}

// consume checks the input, and leaves some of it for next time.
func (s *scenario) consume(in *reactor.Buffer, leave int) {
	s.check(s.opens == 1 && s.eofs == 0, "input after %d OnOpen and %d OnEOF", s.opens, s.eofs)
	s.check(bytes.HasPrefix(noise(maxStream)[s.received:], in.Bytes()), "wrong input at %d", s.received)
	s.received += in.Discard(in.Len() - leave)
}

func (s *scenario) handler() reactor.Handler {
	h := reactor.Handler{
		OnOpen:  func(*reactor.Conn) error { s.opens++; return s.callback() },
		OnDrain: func(*reactor.Conn) error { return s.callback() },
		OnData: func(_ *reactor.Conn, in *reactor.Buffer) error {
			s.consume(in, s.roll(1<<s.roll(18)))
			return s.callback()
		},
		OnEOF: func(_ *reactor.Conn, in *reactor.Buffer) error {
			s.consume(in, 0)
			s.eofs++
			return s.callback()
		},
		OnClose: func(_ *reactor.Conn, err error) {
			s.check(!s.over(), "a second OnClose")
			s.closeErr = err
			close(s.done)
		},
	}
	if s.roll(2) == 0 {
		h.OnShutdown = func(*reactor.Conn) error { return s.callback() }
	}
	return h
}

// open makes the connection, and returns the peer's end.
func (s *scenario) open() (raw net.Conn, wrapped net.Conn, err error) {
	network, address := "tcp", loopback
	if s.roll(4) == 0 {
		dir := must(os.MkdirTemp("", "reactor"))
		defer os.RemoveAll(dir)
		network, address = "unix", dir+"/s"
	}
	dialled, secure, high := s.roll(3) == 0, s.roll(3) == 0, 1<<s.roll(19)
	s.kind = fmt.Sprintf("%s, dialled %v, TLS %v, high mark %d", network, dialled, secure, high)
	opts := []reactor.SocketOption{
		reactor.WithWatermarks(s.roll(high+1), high), reactor.WithMaxInFlight(1 + s.roll(3)),
		reactor.WithOpenTimeout(patience), reactor.WithCloseTimeout(patience),
	}
	if secure && dialled {
		opts = append(opts, reactor.WithTLS(clientTLS()))
	} else if secure {
		opts = append(opts, reactor.WithTLS(serverTLS()))
	}
	ready, connected := make(chan struct{}), make(chan struct{})
	setup := func(c *reactor.Conn) reactor.Handler {
		s.c = c
		close(ready)
		if !dialled {
			<-connected // or a reset could overtake the peer's Dial
		}
		s.callback()
		return s.handler()
	}
	if dialled {
		ln := must(net.Listen(network, address))
		defer ln.Close()
		s.background.Go(func() { <-s.done; ln.Close() })
		must(s.r.NextLoop().Dial(network, ln.Addr().String(), setup, opts...))
		raw, err = ln.Accept()
	} else {
		a := must(s.r.Listen(network, address, setup, opts...))
		defer a.Close()
		raw, err = net.Dial(network, a.Addr().String())
		close(connected)
	}
	if err != nil {
		return nil, nil, err
	}
	<-ready
	if size := 32 * KiB << s.roll(4); s.roll(2) == 0 { // so that little output is enough to fill the socket
		s.c.Control(func(fd uintptr) { unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_SNDBUF, size) })
	}
	raw.SetDeadline(time.Now().Add(patience))
	if secure && dialled {
		return raw, tls.Server(raw, serverTLS()), nil
	} else if secure {
		cfg := clientTLS()
		cfg.MaxVersion = tls.VersionTLS12 + uint16(s.roll(2))
		return raw, tls.Client(raw, cfg), nil
	}
	return raw, raw, nil
}

func (s *scenario) run() error {
	s.r = must(reactor.New(reactor.WithLoops(s.roll(2))))
	defer s.r.Close()
	s.done, s.budget = make(chan struct{}), s.roll(60)
	raw, nc, err := s.open()
	if errors.Is(err, net.ErrClosed) && s.closeErr != nil && (s.cut || s.closed) {
		return nil // setup cancelled the dial
	} else if err != nil {
		return err
	}
	defer raw.Close()
	p := s.startPeer(raw, nc)

	var users sync.WaitGroup
	for range 2 {
		users.Go(func() {
			for range 15 {
				switch s.roll(8) {
				case 0:
					time.Sleep(time.Duration(s.roll(2000)) * time.Microsecond)
				case 1:
					runtime.Gosched()
				case 2, 3:
					s.c.Loop().QueueInLoop(s.operate)
				default:
					s.operate()
				}
			}
		})
	}
	users.Wait()
	s.mu.Lock()
	s.budget = 0
	s.c.ResumeRead()
	s.c.CloseWrite()
	s.mu.Unlock()

	select {
	case <-s.done:
	case <-time.After(patience):
		return errors.New("no OnClose")
	}
	p.finished.Wait()
	s.shutdown()
	s.background.Wait()
	s.judge(p)
	return errors.Join(s.problems...)
}

type randomPeer struct {
	finished          sync.WaitGroup
	toSend, received  int
	readErr, writeErr error
	reset             atomic.Bool
}

func (s *scenario) startPeer(raw, nc net.Conn) *randomPeer {
	p := &randomPeer{toSend: s.roll(2 << s.roll(21))}
	stall := func(often int) {
		if s.roll(often) == 0 {
			time.Sleep(time.Duration(s.roll(10)) * time.Millisecond)
		}
	}
	if s.roll(8) == 0 {
		p.finished.Go(func() {
			stall(1)
			p.reset.Store(true)
			if tcp, ok := raw.(*net.TCPConn); ok {
				tcp.SetLinger(0)
			}
			raw.Close()
		})
	}
	p.finished.Go(func() {
		stall(2)
		for buf := make([]byte, 64*KiB); p.readErr == nil; stall(20) {
			var n int
			n, p.readErr = nc.Read(buf)
			s.check(bytes.HasPrefix(noise(maxStream)[p.received:], buf[:n]), "wrong output at %d", p.received)
			p.received += n
		}
	})
	p.finished.Go(func() {
		_, p.writeErr = nc.Write(nil) // completes a TLS handshake
		for piece := range slices.Chunk(noise(p.toSend), 1+p.toSend/(1+s.roll(20))) {
			if stall(10); p.writeErr == nil {
				_, p.writeErr = nc.Write(piece)
			}
		}
		if stall(2); p.writeErr == nil {
			p.writeErr = peer{Conn: nc}.closeWrite()
		}
		if s.roll(100) > 0 { // after close_notify alone, a Close has to linger
			peer{Conn: raw}.closeWrite()
		}
	})
	return p
}

func (s *scenario) judge(p *randomPeer) {
	whole, cut := p.received == s.accepted, s.cut || p.reset.Load()
	outcome := fmt.Sprintf("OnClose got %v; the peer read %d of %d, then %v; we read %d of %d, write error %v",
		s.closeErr, p.received, s.accepted, p.readErr, s.received, p.toSend, p.writeErr)
	cancelled := s.closed && s.opens == 0 && s.accepted == 0

	s.check(p.received <= s.accepted, "more arrived than was accepted: %s", outcome)
	s.check(s.closeErr != nil || p.reset.Load() || whole, "output was lost in silence: %s", outcome)
	s.check(s.closeErr == nil || cut || cancelled, "a failure without a cause: %s", outcome)
	s.check(s.eofs == 0 || p.reset.Load() || s.received == p.toSend, "OnEOF came early: %s", outcome)
	s.check(s.eofs == 1 || cut || s.closed, "no OnEOF: %s", outcome)
	s.check(!errors.Is(p.readErr, os.ErrDeadlineExceeded) && !errors.Is(p.writeErr, os.ErrDeadlineExceeded), "the peer hung: %s", outcome)

	// The kernel tells of a reset only once, and may have told the writer. Failed
	// work cuts the stream at its place by design.
	_, isTCP := s.c.LocalAddr().(*net.TCPAddr)
	s.check(whole || p.readErr != io.EOF || !isTCP || p.writeErr != nil || s.workFails, "a clean EOF hid a loss: %s", outcome)

	stats := s.r.Stats()
	s.check(stats.Conns == 0 && stats.Queued == 0 && stats.Timers == 0, "left over: %+v", stats)
}
