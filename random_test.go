//go:build unix

package reactor_test

import (
	"bufio"
	"bytes"
	"context"
	"crypto/tls"
	"errors"
	"flag"
	"fmt"
	"io"
	"maps"
	"math/rand/v2"
	"net"
	"os"
	"reflect"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/reactor/reactor"
	"golang.org/x/sys/unix"
)

var (
	firstSeed = flag.Uint64("seed", 1, "the first seed of the randomised tests")
	randomFor = flag.Duration("random", 0, "run each randomised test for this long, instead of for 300 seeds")
)

// TestRandomOperations mixes everything that a connection can be asked to do,
// from its loop and from goroutines, with a peer that reads, stalls, half-closes
// and resets, and a neighbour that throttles it and is throttled by it. A seed fixes the choices; the scheduler adds its own.
func TestRandomOperations(t *testing.T) { runScenarios(t) }

func TestRandomOperationsInABubble(t *testing.T) {
	runBatches(t, func(batch func(*testing.T, bool)) {
		synctest.Test(t, func(t *testing.T) { batch(t, true) })
	})
}

func runScenarios(t *testing.T) {
	runBatches(t, func(batch func(*testing.T, bool)) { batch(t, false) })
}

// eachSeed runs f for one seed after another, until it fails.
func eachSeed(t *testing.T, f func(*testing.T, *rand.Rand)) {
	for start, seed := time.Now(), *firstSeed; !t.Failed() && (seed < *firstSeed+300 || time.Since(start) < *randomFor); seed++ {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) { f(t, rand.New(rand.NewPCG(seed, 0))) })
	}
}

// runBatches has run call each batch of scenarios.
func runBatches(t *testing.T, run func(batch func(t *testing.T, bubbled bool))) {
	const batch = 50
	file, start, seed := noiseFile(t, maxStream), time.Now(), *firstSeed
	for more := true; more && !t.Failed(); more = seed < *firstSeed+300 || time.Since(start) < *randomFor {
		before := countResources()
		run(func(t *testing.T, bubbled bool) {
			var wg sync.WaitGroup
			for range batch {
				s := &scenario{file: file, seed: seed, bubbled: bubbled, rng: rand.New(rand.NewPCG(seed, 0))}
				wg.Go(func() {
					if err := s.run(); err != nil {
						t.Errorf("-seed %d (%s): %v\n%q", s.seed, s.kind, err, s.trace)
					}
				})
				seed++
			}
			wg.Wait()
		})
		eventually(t, fmt.Sprintf("the batch from -seed %d has freed everything", seed-batch), before.cover)
	}
	t.Logf("%d scenarios", seed-*firstSeed)
}

const maxStream = 4 * MiB

// A scenario is one connection. Each direction carries the start of noise.
type scenario struct {
	file        *os.File
	seed        uint64
	kind        string
	r           *reactor.Reactor
	c           *reactor.Conn
	relays      *reactor.Reactor // of the relay, if any, that stands before the peer
	neighbour   *reactor.Conn
	memoryLimit int64
	dialled     bool
	bubbled     bool // It runs in a bubble of testing/synctest, on pipes.
	hasty       bool // The timeouts are so short that they may pass.
	relayed     bool
	startTLSAt  int // the input before StartTLS, or 0 if there is none
	role        reactor.TLSRole
	tlsStarted  chan struct{}

	// mu makes the order of operations the order in which they are accounted.
	mu        sync.Mutex
	rng       *rand.Rand
	trace     []string
	budget    int // operations left
	accepted  int // bytes of output
	unsure    int // more bytes, some of which it may have taken just before it ended
	groups    [2]reactor.Group
	handlers  int // the number of the latest
	ended     bool
	cut       bool // something happened that may lose bytes, in either direction
	closed    bool // we closed, and so may ignore input
	workFails bool
	detached  bool
	clear     int // the output before StartTLS; -1 until that is known
	problems  []error

	// Loop only, until done is closed, but for the serve function of Blocking, which holds serving.
	serving               sync.Mutex
	received, opens, eofs int
	listening             int // the handler that last had OnOpen
	handedOver            bool
	closeErr              error
	done, carriedOn       chan struct{}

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
	c := s.c
	p := noise(maxStream)[s.accepted:]
	p = p[:min(len(p), s.rng.IntN(2<<s.rng.IntN(20)))]
	output := func(err error) {
		s.trace = append(s.trace, fmt.Sprint(len(p), ": ", err))
		if err == nil && s.ended {
			s.problems = append(s.problems, errors.New("output was accepted after the end"))
		} else if err == nil {
			s.accepted += len(p)
		}
	}
	op := operations[s.rng.IntN(len(operations))]
	if s.clear < 0 && (op == "Go" || op == "CloseWrite" || op == "Detach") {
		op = "Write" // They would make StartTLS fail.
	}
	s.trace = append(s.trace, op)
	switch op {
	case "Write":
		output(errOf(c.Write(p)))
	case "Writev":
		output(errOf(c.Writev(p[:len(p)/3], nil, p[len(p)/3:])))
	case "WriteShared":
		output(errOf(c.WriteShared(p[:len(p)/3], nil, p[len(p)/3:])))
	case "broadcast":
		g := &s.groups[s.rng.IntN(2)]
		g.Add(c)
		for piece := range slices.Chunk(p, 1+len(p)/(1+s.rng.IntN(8))) {
			if s.rng.IntN(2) == 0 {
				g.Write(piece)
			} else {
				g.WriteIf(piece, func(*reactor.Conn) bool { return true })
			}
			g.WriteIf(piece[:1], func(member *reactor.Conn) bool { return member != c })
		}
		// A group does not say who took the message, but an empty Write does.
		if err := errOf(c.Write(nil)); err == nil {
			output(nil)
		} else if !s.ended {
			s.unsure += len(p)
		}
	case "join or leave":
		[]func(*reactor.Conn){s.groups[0].Add, s.groups[0].Remove}[s.rng.IntN(2)]([]*reactor.Conn{c, s.neighbour}[s.rng.IntN(2)])
	case "SendFile":
		output(c.SendFile(s.file, int64(s.accepted), int64(len(p))))
	case "Go":
		delay, fails := time.Duration(s.rng.IntN(2))*time.Millisecond, s.rng.IntN(25) == 0
		s.cut, s.workFails = s.cut || fails, s.workFails || fails
		output(c.Go(p, func(_ context.Context, request []byte, reply *reactor.Buffer) error {
			if time.Sleep(delay); fails {
				return errBoom
			}
			return errOf(reply.Write(request))
		}))
	case "PauseRead":
		c.PauseRead()
	case "ResumeRead":
		c.ResumeRead()
	case "PaceReads":
		pause := time.Duration(s.rng.IntN(3)) * time.Millisecond
		c.PaceReads(func(n int) time.Duration {
			s.check(n > 0 && n <= 64*KiB, "pace heard of %d bytes", n)
			s.callback()
			return pause
		})
	case "stop pacing":
		c.PaceReads(nil)
	case "AfterFunc":
		c.AfterFunc(time.Duration(s.rng.IntN(2000))*time.Microsecond, func() { s.callback() })
	case "WaitSent":
		s.background.Go(func() { c.WaitSent(context.Background()) })
	case "ThrottleBy":
		sinks := []*reactor.Conn{c, s.neighbour}
		s.rng.Shuffle(2, reflect.Swapper(sinks))
		sinks[0].ThrottleBy([]*reactor.Conn{c, s.neighbour, c}[s.rng.IntN(2):][:s.rng.IntN(3)]...)
	case "congest the neighbour":
		s.neighbour.Write(noise(512 * KiB))
	case "abort the neighbour":
		s.neighbour.Abort(errBoom)
	case "CloseWrite":
		c.CloseWrite()
		s.ended = true
	case "Close":
		c.Close()
		s.ended, s.closed = true, true
	case "Abort":
		c.Abort(errBoom)
		s.ended, s.cut = true, true
	case "Detach":
		if c.Detach(s.carryOn) == nil {
			s.ended, s.detached = true, true
		}
	case "SetHandler":
		s.handlers++
		c.SetHandler(s.handler(s.handlers, s.rng.IntN(2) == 0))
	case "Await":
		delay := time.Duration(s.rng.IntN(2)) * time.Millisecond
		c.Await(func(context.Context) error { time.Sleep(delay); return errBoom }, func(err error) error {
			s.check(err == errBoom, "then got %v", err)
			return s.callback()
		})
	case "Drain":
		s.closed = true
		s.background.Go(func() {
			err := s.r.Drain(context.Background())
			s.check(err == nil && (s.over() || s.dialled), "Drain returned %v; after OnClose: %v", err, s.over())
		})
	case "SetOptions":
		high := 1 << s.rng.IntN(19)
		c.SetOptions(reactor.WithWatermarks(s.rng.IntN(high+1), high), reactor.WithMaxInFlight(1+s.rng.IntN(3)))
	case "Shutdown":
		s.closed = true
		s.background.Go(s.shutdown)
	default:
		panic(op)
	}
}

// operations names each one as many times as it is likely.
var operations = func() (all []string) {
	weights := map[string]int{
		"Write": 25, "Writev": 5, "WriteShared": 5, "broadcast": 10, "join or leave": 4,
		"SendFile": 8, "Go": 12, "PauseRead": 10, "ResumeRead": 12, "AfterFunc": 4, "WaitSent": 4,
		"PaceReads": 4, "stop pacing": 2, "ThrottleBy": 8, "congest the neighbour": 6, "abort the neighbour": 1,
		"CloseWrite": 3, "Close": 2, "Abort": 1, "Detach": 2, "SetHandler": 5, "SetOptions": 3, "Shutdown": 2, "Await": 5, "Drain": 1,
	}
	for _, op := range slices.Sorted(maps.Keys(weights)) {
		all = append(all, slices.Repeat([]string{op}, weights[op])...)
	}
	return all
}()

// carryOn reads the rest of the input from a connection that was detached.
func (s *scenario) carryOn(nc net.Conn, unread []byte) {
	s.check(s.over() && s.closeErr == nil, "detached after OnClose: %v, which got %v", s.over(), s.closeErr)
	if s.roll(2) == 0 && s.adoptAgain(nc, unread) == nil {
		return
	}
	defer close(s.carriedOn)
	defer nc.Close()
	nc.SetDeadline(time.Now().Add(patience))
	peer{Conn: nc}.closeWrite()
	rest, err := io.ReadAll(io.MultiReader(bytes.NewReader(unread), nc))
	s.check(bytes.HasPrefix(noise(maxStream)[s.received:], rest), "wrong input at %d, after Detach", s.received)
	if s.received += len(rest); err == nil {
		s.eofs = 1
	}
}

func (s *scenario) adoptAgain(nc net.Conn, unread []byte) error {
	return errOf(s.r.NextLoop().Adopt(nc, use(reactor.Handler{
		OnOpen:     (*reactor.Conn).CloseWrite,
		OnData:     func(_ *reactor.Conn, in *reactor.Buffer) error { s.consume(in, 0); return nil },
		OnEOF:      func(*reactor.Conn, *reactor.Buffer) error { s.eofs = 1; return nil },
		OnShutdown: func(*reactor.Conn) error { return nil },
		OnClose:    func(_ *reactor.Conn, err error) { s.closeErr = err; close(s.carriedOn) },
	}), reactor.WithInput(unread)))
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
	s.check(bytes.HasPrefix(noise(maxStream)[s.received:], in.Bytes()), "wrong input at %d", s.received)
	s.received += in.Discard(in.Len() - leave)
}

// startTLS consumes the last of the plain input, behind which a hello may have come.
func (s *scenario) startTLS(in *reactor.Buffer) {
	plain, _ := in.Next(s.startTLSAt - s.received)
	s.check(bytes.HasPrefix(noise(maxStream)[s.received:], plain), "wrong input at %d", s.received)
	s.received = s.startTLSAt
	s.switchToTLS()
}

func (s *scenario) switchToTLS() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.clear = s.accepted
	err := s.c.StartTLS(configFor(s.role), s.role)
	if s.trace = append(s.trace, fmt.Sprint("StartTLS: ", err)); err != nil {
		s.c.Close() // It has ended already, and what follows is no plain text.
	}
	close(s.tlsStarted)
}

// handler checks the order of its own callbacks, and that no earlier handler gets one after it.
func (s *scenario) handler(number int, hearsShutdown bool) reactor.Handler {
	opens, eofs, shutdowns := 0, 0, 0
	input := func() {
		s.check(opens == 1 && eofs == 0 && s.listening == number, "input for handler %d after %d OnOpen and %d OnEOF", number, opens, eofs)
	}
	h := reactor.Handler{
		OnOpen: func(*reactor.Conn) error {
			s.check(opens == 0 && number >= s.listening, "OnOpen of handler %d, after one of %d", number, s.listening)
			opens, s.opens, s.listening = opens+1, s.opens+1, number
			return s.callback()
		},
		OnDrain: func(*reactor.Conn) error { return s.callback() },
		OnData: func(_ *reactor.Conn, in *reactor.Buffer) error {
			if input(); s.received < s.startTLSAt && s.received+in.Len() >= s.startTLSAt {
				s.startTLS(in)
			} else {
				s.consume(in, s.roll(1<<s.roll(18)))
			}
			return s.callback()
		},
		OnEOF: func(_ *reactor.Conn, in *reactor.Buffer) error {
			input()
			s.consume(in, 0)
			if s.received < s.startTLSAt && s.eofs == 0 {
				close(s.tlsStarted) // A Unix peer's reset looks like an EOF, and TLS will now never start.
			}
			eofs, s.eofs = 1, 1
			return s.callback()
		},
		OnClose: func(_ *reactor.Conn, err error) {
			s.check(!s.over(), "a second OnClose")
			s.closeErr, s.handedOver = err, err == nil
			close(s.done)
		},
	}
	if (s.seed+uint64(number))%3 == 0 {
		h.OnData = reactor.Blocking(func(_ context.Context, _ *reactor.Conn, r *bufio.Reader) error {
			s.serving.Lock()
			defer s.serving.Unlock()
			input()
			s.readMessage(r)
			return nil
		})
	}
	if hearsShutdown {
		h.OnShutdown = func(*reactor.Conn) error {
			s.check(shutdowns == 0, "a second OnShutdown for handler %d", number)
			shutdowns++
			return s.callback()
		}
	}
	return h
}

func (s *scenario) run() error {
	if s.roll(8) == 0 {
		s.memoryLimit = 16 * KiB << s.roll(8)
	}
	s.r = s.newReactor(reactor.WithMemoryLimit(s.memoryLimit))
	defer s.r.Close()
	s.done, s.carriedOn, s.tlsStarted, s.budget = make(chan struct{}), make(chan struct{}), make(chan struct{}), s.roll(60)
	neighbourDone := s.startNeighbour()
	raw, err := s.open()
	defer s.relays.Close()
	if errors.Is(err, net.ErrClosed) && s.closeErr != nil && (s.cut || s.closed || s.timedOut() || s.evicted(s.closeErr)) {
		return nil // The dial was cancelled.
	} else if err != nil {
		return err
	}
	defer raw.Close()
	p := s.startPeer(raw)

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
	s.mu.Unlock()
	for _, awaited := range []chan struct{}{s.tlsStarted, s.done} {
		select {
		case <-awaited:
			s.c.CloseWrite()
		case <-s.done:
		case <-time.After(patience):
			return fmt.Errorf("no OnClose; the peer has reset: %v; %+v", p.reset.Load(), s.c.Stats())
		}
	}
	if s.detached && s.handedOver {
		<-s.carriedOn
	}
	p.finished.Wait()
	s.neighbour.CloseWrite()
	err = <-neighbourDone
	s.check(err == nil, "the neighbour: %v", err)
	s.shutdown()
	s.background.Wait()
	s.serving.Lock()
	defer s.serving.Unlock()
	s.judge(p)
	return errors.Join(s.problems...)
}

func (s *scenario) timedOut() bool { return s.hasty && errors.Is(s.closeErr, os.ErrDeadlineExceeded) }

func (s *scenario) evicted(err error) bool {
	return s.memoryLimit > 0 && errors.Is(err, reactor.ErrMemoryLimit)
}

func (s *scenario) judge(p *randomPeer) {
	whole, cut := p.received >= s.accepted, s.cut || p.reset.Load() || s.timedOut() || s.evicted(s.closeErr)
	outcome := fmt.Sprintf("OnClose got %v; the peer read %d of %d, then %v; we read %d of %d, write error %v",
		s.closeErr, p.received, s.accepted, p.readErr, s.received, p.toSend, p.writeErr)
	// A cancelled handshake ends in a reset, after which a relay has only half a second to deliver.
	cancelled := s.closed && (s.opens == 0 && s.accepted == 0 || s.startTLSAt > 0 && s.accepted == s.clear && (whole || s.relayed))

	s.check(p.received <= s.accepted+s.unsure, "more arrived than was accepted: %s", outcome)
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
	s.check(stats.Conns == 0 && stats.Queued == 0 && stats.Timers == 0 && stats.Memory == 0, "left over: %+v", stats)
	s.check(s.groups[0].Len()+s.groups[1].Len() == 0, "%d and %d members are left", s.groups[0].Len(), s.groups[1].Len())
}

// The next part makes the connections and peers of TestRandomOperations.

func configFor(role reactor.TLSRole) *tls.Config {
	if role == reactor.TLSClient {
		return clientTLS()
	}
	return serverTLS()
}

// options also decides whether the connection is under TLS, and from when.
func (s *scenario) options(dialled bool) []reactor.SocketOption {
	high := 1 << s.roll(19)
	opts := []reactor.SocketOption{reactor.WithWatermarks(s.roll(high+1), high), reactor.WithMaxInFlight(1 + s.roll(3))}
	s.hasty = s.roll(8) == 0
	for i, with := range []func(time.Duration) reactor.SocketOption{
		reactor.WithOpenTimeout, reactor.WithCloseTimeout, reactor.WithIdleTimeout, reactor.WithReadTimeout,
	} {
		if s.hasty && s.roll(2) == 0 {
			opts = append(opts, with(time.Duration(1+s.roll(50))*time.Millisecond))
		} else if i < 2 || s.roll(3) == 0 {
			opts = append(opts, with(patience))
		}
	}
	switch s.roll(6) {
	case 0:
		s.startTLSAt, s.clear, s.role = 1+s.roll(1<<s.roll(18)), -1, reactor.TLSServer+reactor.TLSRole(s.roll(2))
	case 1, 2:
		if s.role = reactor.TLSServer; dialled {
			s.role = reactor.TLSClient
		}
		opts = append(opts, reactor.WithTLS(configFor(s.role)))
	}
	if s.startTLSAt == 0 {
		close(s.tlsStarted)
	}
	s.kind = fmt.Sprintf("dialled %v, TLS role %d from %d, high mark %d, hasty %v", dialled, s.role, s.startTLSAt, high, s.hasty)
	return opts
}

func (s *scenario) newReactor(opts ...reactor.Option) *reactor.Reactor {
	if s.bubbled {
		opts = append(opts, reactor.WithSynctest())
	}
	return must(reactor.New(append(opts, reactor.WithLoops(s.roll(3)))...))
}

// pair returns the ends of a Pipe or, outside a bubble, perhaps of a plain Unix socket.
func (s *scenario) pair() (a, b net.Conn) {
	if !s.bubbled && (s.roll(2) == 0 || falseRefusals.Load()) {
		return socketPair()
	}
	a, b, err := reactor.Pipe()
	return must(a, err), b
}

// readMessage is the work of a serve function. It checks a random amount of input.
func (s *scenario) readMessage(r *bufio.Reader) {
	message, clearLeft := make([]byte, 1+s.roll(1<<s.roll(19))), s.startTLSAt-s.received
	if clearLeft > 0 {
		message = message[:min(len(message), clearLeft)]
	}
	n, _ := io.ReadFull(r, message) // OnEOF or OnClose hears why it fell short.
	s.check(bytes.HasPrefix(noise(maxStream)[s.received:], message[:n]), "serve got wrong input at %d", s.received)
	if s.received += n; n == clearLeft && n > 0 {
		s.switchToTLS()
	}
	for s.roll(3) == 0 {
		s.operate()
	}
}

// startNeighbour adopts a second connection, whose peer reads slowly and sends
// some noise. The result says whether that all arrived.
func (s *scenario) startNeighbour() <-chan error {
	ours, theirs := s.pair()
	size, received, done := s.roll(MiB), 0, make(chan error, 1)
	s.neighbour = must(s.r.NextLoop().Adopt(ours, use(reactor.Handler{
		OnData: func(_ *reactor.Conn, in *reactor.Buffer) error {
			s.check(bytes.HasPrefix(noise(size)[received:], in.Bytes()), "the neighbour got wrong input at %d", received)
			received += in.Discard(in.Len())
			return nil
		},
		OnEOF:      keepOpen,
		OnShutdown: func(c *reactor.Conn) error { c.CloseWrite(); return nil },
		OnClose: func(_ *reactor.Conn, err error) {
			if err == nil && received != size {
				err = fmt.Errorf("it got %d of %d bytes", received, size)
			} else if errors.Is(err, errBoom) || s.evicted(err) {
				err = nil
			}
			done <- err
		},
	})))
	s.background.Go(func() {
		defer theirs.Close()
		sent := peer{Conn: theirs}.sendAll(noise(size))
		peer{Conn: theirs}.sip()
		<-sent
	})
	return done
}

// falseRefusals is set while system calls may give EAGAIN for no reason. The end of a Pipe
// would then wait for ever, since only its peer can wake it.
var falseRefusals atomic.Bool

// open makes the connection, and returns the peer's end.
func (s *scenario) open() (raw net.Conn, err error) {
	network, address := "tcp", loopback
	if s.bubbled || s.roll(8) == 0 && !falseRefusals.Load() {
		network = "pipe"
	} else if s.roll(4) == 0 {
		dir := must(os.MkdirTemp("", "reactor"))
		defer os.RemoveAll(dir)
		network, address = "unix", dir+"/s"
	}
	dialled := s.roll(3) == 0 && network != "pipe"
	s.dialled, s.relays = dialled, s.newReactor()
	opts := s.options(dialled)
	s.kind += ", " + network
	ready, connected := make(chan struct{}), make(chan struct{})
	setup := func(c *reactor.Conn) reactor.Handler {
		s.c = c
		close(ready)
		if !dialled {
			<-connected // or a reset could overtake the peer's Dial
		}
		s.callback()
		return s.handler(0, s.roll(2) == 0)
	}
	if dialled {
		ln := must(net.Listen(network, address))
		defer ln.Close()
		s.background.Go(func() { <-s.done; ln.Close() })
		must(s.r.NextLoop().Dial(network, ln.Addr().String(), setup, opts...))
		raw, err = ln.Accept()
	} else if network == "pipe" {
		var ours net.Conn
		ours, raw = s.pair()
		close(connected)
		must(s.r.NextLoop().Adopt(ours, setup, opts...))
	} else {
		a := must(s.r.Listen(network, address, setup, opts...))
		defer a.Close()
		raw, err = net.Dial(network, a.Addr().String())
		close(connected)
	}
	if err != nil {
		return nil, err
	}
	<-ready
	if size := 32 * KiB << s.roll(4); s.roll(2) == 0 { // so that little output is enough to fill the socket
		s.c.Control(func(fd uintptr) { unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_SNDBUF, size) })
	}
	if s.roll(4) == 0 {
		raw, s.kind, s.relayed = s.throughRelay(raw), s.kind+", relayed", true
	}
	raw.SetDeadline(time.Now().Add(patience))
	return raw, nil
}

// throughRelay puts a relay before the peer, which must be unable to tell.
func (s *scenario) throughRelay(near net.Conn) (raw net.Conn) {
	var far net.Conn
	if s.bubbled {
		raw, far = s.pair()
	} else {
		ln := must(net.Listen("tcp", loopback))
		defer ln.Close()
		raw = must(net.Dial("tcp", ln.Addr().String()))
		far = must(ln.Accept())
	}
	var ends [2]*reactor.Conn
	known := make(chan struct{})
	for i, nc := range []net.Conn{near, far} {
		high := 1 << s.roll(20)
		ends[i] = must(s.relays.NextLoop().Adopt(nc, func(c *reactor.Conn) reactor.Handler {
			<-known
			return reactor.Relay(c, ends[1-i])
		}, reactor.WithWatermarks(s.roll(high+1), high)))
		if pause := time.Duration(s.roll(2)) * time.Millisecond; s.roll(3) == 0 {
			ends[i].PaceReads(func(int) time.Duration { return pause })
		}
	}
	close(known)
	return raw
}

type randomPeer struct {
	finished          sync.WaitGroup
	toSend, received  int
	readErr, writeErr error
	reset             atomic.Bool
}

// take checks output that the peer has read.
func (p *randomPeer) take(s *scenario, data []byte) {
	s.check(bytes.HasPrefix(noise(maxStream)[p.received:], data), "wrong output at %d", p.received)
	p.received += len(data)
}

// A splitConn reads from somewhere other than it writes to.
type splitConn struct {
	net.Conn
	r io.Reader
}

func (c splitConn) Read(p []byte) (int, error) { return c.r.Read(p) }

// skipClear takes the output that comes before StartTLS, and returns the rest.
func (p *randomPeer) skipClear(s *scenario, raw net.Conn) *io.PipeReader {
	r, w := io.Pipe()
	p.finished.Go(func() {
		var err error
		for buf, total := make([]byte, 64*KiB), 0; err == nil; {
			var n int
			n, err = raw.Read(buf)
			s.mu.Lock()
			clear := n
			if s.clear >= 0 {
				clear = min(n, max(0, s.clear-total))
			}
			s.mu.Unlock()
			if total += n; clear > 0 {
				p.take(s, buf[:clear])
			}
			if clear < n {
				w.Write(buf[clear:n])
			}
		}
		w.CloseWithError(err)
	})
	return r
}

func (s *scenario) startPeer(raw net.Conn) *randomPeer {
	p, nc, mayRead := &randomPeer{toSend: s.startTLSAt + s.roll(2<<s.roll(21))}, raw, make(chan struct{})
	afterReading := func() error { return nil }
	if s.startTLSAt > 0 {
		rest := p.skipClear(s, raw)
		nc, afterReading = splitConn{raw, rest}, rest.Close
	}
	if s.role == reactor.TLSClient {
		nc = tls.Server(nc, serverTLS())
	} else if s.role == reactor.TLSServer {
		cfg := clientTLS()
		cfg.MaxVersion = tls.VersionTLS12 + uint16(s.roll(2))
		nc = tls.Client(nc, cfg)
	}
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
		defer afterReading()
		<-mayRead
		stall(2)
		for buf := make([]byte, 64*KiB); p.readErr == nil; stall(20) {
			var n int
			if n, p.readErr = nc.Read(buf); n > 0 {
				p.take(s, buf[:n])
			}
		}
	})
	p.finished.Go(func() {
		if s.startTLSAt > 0 {
			raw.Write(noise(s.startTLSAt)) // If this fails, so does the handshake.
		}
		letRead := sync.OnceFunc(func() { close(mayRead) })
		if !s.bubbled { // A reader that waited for the handshake's mutex would stop the bubble's clock.
			letRead()
		}
		_, p.writeErr = nc.Write(nil) // This completes a TLS handshake.
		letRead()
		for piece := range slices.Chunk(noise(p.toSend)[s.startTLSAt:], 1+p.toSend/(1+s.roll(20))) {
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
