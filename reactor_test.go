//go:build unix

package reactor_test

import (
	"context"
	"crypto/tls"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"runtime"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/reactor/reactor"
	"golang.org/x/sys/unix"
)

func TestEchoOnEveryNetwork(t *testing.T) {
	for _, network := range []string{"tcp", "tcp4", "tcp6", "unix"} {
		for _, loops := range []int{0, 2} {
			t.Run(fmt.Sprint(network, "/loops=", loops), func(t *testing.T) {
				s := serveOn(t, newReactor(t, reactor.WithLoops(loops)), network, echoHandler)
				p, c := s.connect()
				equal(t, c.LocalAddr().String(), p.RemoteAddr().String())
				sent := p.sendAll(noise(MiB))
				p.expectRest(noise(MiB))
				ok(t, await(t, sent))
				ok(t, s.closeErr())
				if network != "unix" {
					equal(t, c.RemoteAddr().String(), p.LocalAddr().String())
				}
			})
		}
	}
}

func TestListenResolvesAHostName(t *testing.T) {
	a := must(newReactor(t).Listen("tcp", "localhost:0", use(echoHandler)))
	dial(t, a.Addr()).ping()
}

func TestEchoAllocatesNothing(t *testing.T) {
	if reactor.RaceEnabled || !epoll {
		t.Skip("only the tuned path, and sync.Pool drops items under the race detector")
	}
	for name, opts := range map[string][]reactor.SocketOption{
		"plain":    nil,
		"timeouts": {reactor.WithIdleTimeout(time.Hour), reactor.WithReadTimeout(time.Hour)},
	} {
		t.Run(name, func(t *testing.T) {
			p, _ := serve(t, echoHandler, opts...).connect()
			message, reply := noise(512), make([]byte, 512)
			allocs := testing.AllocsPerRun(5, func() {
				for range 200 {
					p.Write(message)
					io.ReadFull(p.Conn, reply)
				}
			})
			sameBytes(t, reply, message)
			if allocs > 2 { // the runtime may start a thread
				t.Errorf("%v allocations in 200 messages", allocs)
			}
		})
	}
}

func TestConnectionsAreDealtRoundRobin(t *testing.T) {
	r := newReactor(t, reactor.WithLoops(3))
	s := serveOn(t, r, "tcp", echoHandler)
	var got []int
	for range 6 {
		_, c := s.connect()
		got = append(got, slices.Index(r.Loops(), c.Loop()))
	}
	equal(t, got, []int{0, 1, 2, 0, 1, 2})
	equal(t, slices.Index(r.Loops(), r.BaseLoop()), -1)
}

func TestLoopCounts(t *testing.T) {
	r := newReactor(t, reactor.WithLoops(0))
	equal(t, len(r.Loops()), 1)
	same(t, r.Loops()[0], r.BaseLoop())
	same(t, r.NextLoop(), r.BaseLoop())
	r = must(reactor.New())
	equal(t, len(r.Loops()), runtime.GOMAXPROCS(0))
	ok(t, shutdown(r))
}

func TestBadOptionIsAnErrorThatNamesIt(t *testing.T) {
	r := newReactor(t)
	for name, opt := range map[string]reactor.Option{
		"WithLoops":            reactor.WithLoops(-1),
		"WithTimerCapacity: 1": reactor.WithTimerCapacity(1),
		"WithTimerCapacity: 6": reactor.WithTimerCapacity(65537),
		"WithTimerTick":        reactor.WithTimerTick(0),
		"WithBusyPoll":         reactor.WithBusyPoll(time.Second),
		"WithMemoryLimit":      reactor.WithMemoryLimit(-1),
		"WithStallWarning":     reactor.WithStallWarning(-1),
		"WithLogger":           reactor.WithLogger(nil),
		"zero Option":          {},
	} {
		wantErrText(t, errOf(reactor.New(opt)), name)
	}
	wantErrText(t, errOf(reactor.NewLoop(reactor.WithLoops(1))), "WithLoops")

	setup := use(echoHandler)
	for name, opt := range map[string]reactor.SocketOption{
		"WithIdleTimeout":            reactor.WithIdleTimeout(-1),
		"WithReadTimeout":            reactor.WithReadTimeout(-1),
		"WithOpenTimeout":            reactor.WithOpenTimeout(-1),
		"WithCloseTimeout":           reactor.WithCloseTimeout(-1),
		"WithWatermarks: 1":          reactor.WithWatermarks(2, 1),
		"WithWatermarks: -1":         reactor.WithWatermarks(-1, 1),
		"WithInputLimit":             reactor.WithInputLimit(0),
		"WithOutputLimit":            reactor.WithOutputLimit(0),
		"WithMaxInFlight":            reactor.WithMaxInFlight(0),
		"WithMaxConns":               reactor.WithMaxConns(0),
		"WithBacklog":                reactor.WithBacklog(0),
		"WithKeepAlive":              reactor.WithKeepAlive(-1),
		"WithLoopPicker":             reactor.WithLoopPicker(nil),
		"WithTLS: nil":               reactor.WithTLS(nil),
		"WithTLS: a server":          reactor.WithTLS(new(tls.Config)),
		"WithDialer":                 reactor.WithDialer(new(net.Dialer)),
		"WithReconnectDelay":         reactor.WithReconnectDelay(1, 2),
		"WithProxyProtocol: no":      reactor.WithProxyProtocol(),
		"WithProxyProtocol: invalid": reactor.WithProxyProtocol(netip.Prefix{}),
		"WithInput":                  reactor.WithInput(nil),
		"zero SocketOption":          {},
	} {
		wantErrText(t, errOf(r.Listen("tcp", loopback, setup, opt)), name)
	}
	l := r.NextLoop()
	wantErrText(t, errOf(r.Listen("unix", freeAddress(t, "unix"), setup, reactor.WithNagle())), "WithNagle")
	wantErrText(t, errOf(r.Serve(listen(t, "tcp"), setup, reactor.WithReusePort())), "WithReusePort")
	wantErrText(t, errOf(l.Dial("tcp", loopback, setup, reactor.WithMaxConns(1))), "WithMaxConns")
	wantErrText(t, errOf(l.Connect("tcp", loopback, setup, reactor.WithReconnectDelay(2, 1))), "WithReconnectDelay")
	wantErrText(t, errOf(r.ListenPacket("udp", loopback, echoPacket, reactor.WithIdleTimeout(1))), "WithIdleTimeout")
}

func TestBadAddressIsAnErrorThatNamesTheCause(t *testing.T) {
	r, setup := newReactor(t), use(echoHandler)
	wantErrText(t, errOf(r.Listen("tcp", "127.0.0.1", setup)), "missing port")
	wantErrText(t, errOf(r.Listen("tcp", "127.0.0.1:99999", setup)), "invalid port")
	wantErrText(t, errOf(r.Listen("udp", loopback, setup)), "unknown network")
	wantErrText(t, errOf(r.Listen("tcp", loopback, nil)), "nil setup")
	wantErrText(t, errOf(r.ListenPacket("tcp", loopback, echoPacket)), "unknown network")
	wantErrText(t, errOf(r.NextLoop().Dial("tcp", "127.0.0.1", setup)), "missing port")
}

func TestStats(t *testing.T) {
	var log logBuffer
	r := newReactor(t, reactor.WithLoops(2), log.option())
	s := serveOn(t, r, "tcp", reactor.Handler{OnData: reactor.Frames(reactor.Lines, func(c *reactor.Conn, line []byte) error {
		switch string(line) {
		case "panic":
			panic("asked to")
		case "fail":
			return errBoom
		case "late":
			return os.ErrDeadlineExceeded
		}
		return errOf(c.WriteString("ping\n"))
	})}, reactor.WithInputLimit(8))
	for _, text := range []string{"ping\n", "panic\n", "fail\n", "late\n", "far too long"} {
		p, _ := s.connect()
		p.send(text)
		p.closeWrite()
		s.closeErr()
	}
	p, _ := s.connect()
	p.reset()
	s.closeErr()

	got := r.Stats()
	atLeast(t, got.Busy, 1)
	got.Busy = 0
	equal(t, got, reactor.Stats{Accepted: 6, BytesIn: 33, BytesOut: 5,
		ClosedClean: 1, ClosedNetwork: 1, ClosedTimeout: 1, ClosedLimit: 1, ClosedPanic: 1, ClosedOther: 1})

	_, c := s.connect()
	l := c.Loop()
	c.Write(noise(32 * MiB))
	l.AfterFunc(time.Hour, func() {})
	fallsAsleep(t, l)
	release := hold(t, l)
	l.QueueInLoop(func() {})
	got = l.Stats()
	equal(t, []int64{got.Conns, got.Accepted, got.Queued, got.Tasks, got.Timers}, []int64{1, 4, int64(c.Buffered()), 1, 1})
	equal(t, got.Queued+got.BytesOut, 32*MiB+5)
	release()
	c.Abort(nil)
	s.closeErr()
	equal(t, r.Stats().Queued, 0)
}

func TestShutdownDeliversQueuedOutput(t *testing.T) {
	s := serve(t, reactor.Handler{})
	p, c := s.connect()
	c.Write(noise(16 * MiB))
	done := async(func() error { return shutdown(s.r) })
	p.expectRestSlowly(noise(16 * MiB))
	p.Close()
	ok(t, await(t, done))
	equal(t, len(s.closed), 1)
	ok(t, s.closeErr())
	ok(t, s.r.Err())
}

func TestShutdownEndsIdleClients(t *testing.T) {
	s := serve(t, echoHandler)
	p, _ := s.connect()
	ok(t, shutdown(s.r))
	ok(t, s.closeErr())
	p.expectRest(nil)
	ok(t, shutdown(s.r))
	ok(t, s.r.Close())
	wantErr(t, s.Close(), net.ErrClosed)
	wantErr(t, errOf(s.r.Listen("tcp", loopback, s.setup)), net.ErrClosed)
}

func TestShutdownStraightAfterNew(t *testing.T) {
	guard(t)
	before := countResources().descriptors
	for range 1000 {
		ok(t, shutdown(must(reactor.New(reactor.WithLoops(2)))))
	}
	equal(t, countResources().descriptors, before)
}

func TestOnShutdownLetsAConnectionFinish(t *testing.T) {
	s := serveOn(t, newReactor(t, reactor.WithLoops(2)), "tcp", reactor.Handler{
		OnData:     echo,
		OnShutdown: func(c *reactor.Conn) error { return errOf(c.WriteString("soon\n")) },
	})
	p, c := s.connect()
	done := async(func() error { return shutdown(s.r) })
	p.expect("soon\n")
	p.ping()
	wantErr(t, errOf(net.Dial("tcp", s.Addr().String())), unix.ECONNREFUSED)
	wantErr(t, errOf(c.Loop().Dial("tcp", s.Addr().String(), s.setup)), net.ErrClosed)
	onLoop(t, s.r.Loops()[1], func() {}) // a loop with no connections is still there
	p.Close()
	ok(t, await(t, done))
	ok(t, s.closeErr())
}

func TestShutdownAbortsTheRestWhenItsContextEnds(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	s := serve(t, reactor.Handler{OnShutdown: func(*reactor.Conn) error { cancel(); return nil }})
	p, c := s.connect()
	c.Write(noise(16 * MiB))
	same(t, s.r.Shutdown(ctx), context.Canceled)
	equal(t, len(s.closed), 1)
	wantErr(t, s.closeErr(), net.ErrClosed)
	p.expectReset()
}

func TestShutdownRacingDialWriteAndAccept(t *testing.T) {
	guard(t)
	for round := range 30 {
		r := must(reactor.New(reactor.WithLoops(round % 3)))
		var setups, closes atomic.Int64
		underWay := make(chan struct{}, 1000)
		setup := func(*reactor.Conn) reactor.Handler {
			setups.Add(1)
			underWay <- struct{}{}
			return reactor.Handler{OnClose: func(*reactor.Conn, error) { closes.Add(1) }}
		}
		a := must(r.Listen("unix", freeAddress(t, "unix"), setup))
		var dialers sync.WaitGroup
		for range 3 {
			dialers.Go(func() {
				for range 50 {
					c, err := r.NextLoop().Dial("unix", a.Addr().String(), setup)
					if err != nil {
						return
					}
					c.WriteString("hello")
					runtime.Gosched()
				}
			})
		}
		for range round {
			await(t, underWay)
		}
		ok(t, shutdown(r))
		equal(t, closes.Load(), setups.Load())
		dialers.Wait()
		equal(t, r.Stats().Conns, 0)
	}
}

func TestCloseAndQuitAbortEverything(t *testing.T) {
	for name, stop := range map[string]func(*reactor.Reactor){
		"Close": func(r *reactor.Reactor) { r.Close() },
		"Quit":  func(r *reactor.Reactor) { r.BaseLoop().Quit() },
	} {
		t.Run(name, func(t *testing.T) {
			s := serve(t, echoHandler)
			p, _ := s.connect()
			stop(s.r)
			await(t, s.r.Done())
			wantErr(t, s.closeErr(), net.ErrClosed)
			p.expectReset()
			ok(t, s.r.Err())
		})
	}
}

func TestWaitingOnAnyLoopIsAnError(t *testing.T) {
	s := serve(t, echoHandler)
	p, c := s.connect()
	for _, l := range []*reactor.Loop{c.Loop(), s.r.BaseLoop(), newLoop(t)} {
		var errs []error
		onLoop(t, l, func() {
			errs = append(errs, s.r.Shutdown(t.Context()), c.WaitSent(t.Context()),
				errOf(c.BlockingWriter(t.Context()).Write([]byte("x"))))
		})
		for _, err := range errs {
			wantErrText(t, err, "on a loop")
		}
	}
	p.ping()
}

func TestShutdownThatIsCutShortSaysSo(t *testing.T) {
	began := make(chan struct{})
	s := serve(t, reactor.Handler{OnShutdown: func(*reactor.Conn) error { close(began); return nil }})
	s.connect()
	done := async(func() error { return shutdown(s.r) })
	await(t, began)
	s.r.Close()
	wantErr(t, await(t, done), net.ErrClosed)
	ok(t, shutdown(s.r))
}

func TestLoopsShareNoLockOrCounterOnTheMessagePath(t *testing.T) {
	s := serveOn(t, newReactor(t, reactor.WithLoops(2)), "tcp", reactor.Handler{
		OnData: reactor.Frames(reactor.Lines, func(c *reactor.Conn, line []byte) error {
			c.AfterFunc(0, func() { c.Go(nil, reply("ng\n")) })
			return errOf(c.Write(line[:2]))
		}),
	}, reactor.WithIdleTimeout(patience))
	p, c := s.connect()
	common := func() []any {
		fallsAsleep(t, s.r.BaseLoop())
		return []any{s.r.BaseLoop().Stats(), s.r.Loops()[1].Stats(), s.r.Turn()}
	}
	before := common()
	func() {
		defer reactor.LockAllBut(c.Loop(), s.r, s.Acceptor)()
		for range 100 {
			p.ping()
		}
	}()
	equal(t, common(), before)
}

func TestUDPEchoAllocatesNothing(t *testing.T) {
	if reactor.RaceEnabled || !epoll {
		t.Skip("only the tuned path, and sync.Pool drops items under the race detector")
	}
	p := dial(t, must(newReactor(t).ListenPacket("udp", loopback, echoPacket)).LocalAddr())
	message, reply := noise(64), make([]byte, 64)
	atMost(t, int(testing.AllocsPerRun(5, func() {
		for range 200 {
			p.Write(message)
			p.Read(reply)
		}
	})), 2) // The runtime may start a thread.
	sameBytes(t, reply, message)
}

func TestConnsListsEveryConnectionAndItsBodyMayDoAnything(t *testing.T) {
	start := time.Now()
	s := serveOn(t, newReactor(t, reactor.WithLoops(2)), "tcp", echoHandler)
	var want, got []string
	for i := range 5 {
		p, _ := s.connect()
		p.send(strings.Repeat("x", i))
		p.read(i)
		want = append(want, fmt.Sprint(p.LocalAddr(), i, i))
	}
	must(s.r.ListenPacket("udp", loopback, echoPacket))
	for range s.r.Conns() {
		break
	}
	for c := range s.r.Conns() {
		c.Abort(errBoom)
		wantErr(t, s.closeErr(), errBoom)
		stats := c.Stats()
		got = append(got, fmt.Sprint(c.RemoteAddr(), stats.BytesIn, stats.BytesOut))
		atLeast(t, stats.Created.Sub(start), 0)
		atLeast(t, time.Since(stats.Created), 0)
	}
	equal(t, slices.Sorted(slices.Values(got)), slices.Sorted(slices.Values(want)))
	equal(t, len(slices.Collect(s.r.Conns())), 0)
}
