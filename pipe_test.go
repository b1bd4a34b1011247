//go:build unix

package reactor_test

import (
	"bytes"
	"context"
	"crypto/tls"
	"io"
	"net"
	"os"
	"runtime"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/reactor/reactor"
)

func TestAnOrdinaryLoopServesAPipe(t *testing.T) {
	s := serveOn(t, newReactor(t), "pipe", echoHandler, reactor.WithKeepAlive(time.Minute), reactor.WithNagle())
	p, c := s.connect()
	equal(t, c.RemoteAddr().String(), "pipe")
	sent := p.sendAll(noise(4 * MiB))
	p.expectRest(noise(4 * MiB))
	ok(t, await(t, sent))
	ok(t, s.closeErr())
}

func TestAPipeHasBuffersAndHalfClose(t *testing.T) {
	a, end := pipeEnds(t)
	b := newPeer(t, end)
	a.send("request")
	ok(t, a.closeWrite())
	b.expectRest([]byte("request"))
	b.send("reply")
	ok(t, b.Close())
	a.expectRest([]byte("reply"))
	wantErr(t, errOf(b.Read(make([]byte, 1))), net.ErrClosed)
}

func TestAPipesDeadlinesKeepTheBubblesTime(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p, _ := pipeEnds(t)
		start := time.Now()
		p.SetReadDeadline(start.Add(time.Hour))
		p.SetWriteDeadline(start.Add(2 * time.Hour))
		wantErr(t, errOf(p.Read(make([]byte, 1))), os.ErrDeadlineExceeded)
		equal(t, time.Since(start), time.Hour)
		n, err := p.Write(noise(16 * MiB))
		wantErr(t, err, os.ErrDeadlineExceeded)
		atLeast(t, n, 1)
		equal(t, time.Since(start), 2*time.Hour)
	})
}

func TestAnAdoptedEndIsClosedButItsPipeIsNot(t *testing.T) {
	p, end := pipeEnds(t)
	l := newLoop(t)
	c := must(l.Adopt(end, use(echoHandler)))
	wantErr(t, end.Close(), net.ErrClosed)
	wantErr(t, errOf(l.Adopt(end, use(echoHandler))), net.ErrClosed)
	p.ping()
	c.Abort(nil)
	wantErr(t, errOf(p.Read(make([]byte, 1))), io.EOF)
}

// runInBubble is t.Run in a bubble of testing/synctest.
func runInBubble(t *testing.T, name string, f func(*testing.T)) {
	t.Run(name, func(t *testing.T) { synctest.Test(t, f) })
}

// pass lets d go by, and waits for the loops to do all that was due by then.
func pass(d time.Duration) {
	time.Sleep(d)
	synctest.Wait()
}

// closesAfter checks that the next connection closes with want, exactly d from now.
func (s *spy) closesAfter(d time.Duration, want error) {
	s.t.Helper()
	pass(d - time.Millisecond)
	if len(s.closed) > 0 {
		s.t.Fatalf("closed before %v, with %v", d, <-s.closed)
	}
	pass(time.Millisecond)
	if len(s.closed) == 0 {
		s.t.Fatalf("still open after %v", d)
	}
	wantErr(s.t, <-s.closed, want)
}

func TestAnHourOfHeartbeatsPassesInABubble(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const beat = 20 * time.Second
		s := servePipes(t, reactor.Handler{OnOpen: func(c *reactor.Conn) error {
			c.Every(beat, func() { c.WriteString("ping") })
			return nil
		}}, reactor.WithReadTimeout(2*beat))
		start := time.Now()
		p, c := s.connect()
		p.SetDeadline(time.Time{})
		for n := range time.Hour / beat {
			p.expect("ping")
			equal(t, time.Since(start), (n+1)*beat)
			p.send("pong")
		}
		s.closesAfter(2*beat, reactor.ErrReadTimeout)
		equal(t, c.Stats().Created, start)
	})
}

func TestALoopsTimersKeepTheBubblesTime(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l, start := newLoop(t, reactor.WithSynctest()), time.Now()
		fired := make(chan time.Duration)
		timer := l.AfterFunc(never, func() { fired <- time.Since(start) })
		for _, d := range []time.Duration{0, time.Millisecond, time.Minute, 400 * 24 * time.Hour} {
			synctest.Wait()
			start = time.Now()
			timer.Reset(d)
			equal(t, <-fired, d)
			equal(t, l.PollTime(), time.Now())
		}
	})
}

const never = time.Duration(1<<63 - 1)

func TestEveryTimeoutComesOnTimeInABubble(t *testing.T) {
	runInBubble(t, "idle", func(t *testing.T) {
		s := servePipes(t, echoHandler, reactor.WithIdleTimeout(time.Hour))
		p, _ := s.connect()
		pass(time.Second)
		p.ping()
		s.closesAfter(time.Hour, reactor.ErrIdleTimeout)
	})
	runInBubble(t, "read", func(t *testing.T) {
		s := servePipes(t, echoHandler, reactor.WithReadTimeout(time.Hour))
		s.connect()
		s.closesAfter(time.Hour, reactor.ErrReadTimeout)
	})
	runInBubble(t, "open", func(t *testing.T) {
		s := servePipes(t, echoHandler, reactor.WithTLS(serverTLS()))
		s.dial()
		s.closesAfter(10*time.Second, reactor.ErrOpenTimeout)
	})
	runInBubble(t, "close", func(t *testing.T) {
		s := servePipes(t, echoHandler)
		_, c := s.connect()
		c.Go(nil, func(ctx context.Context, _ []byte, _ *reactor.Buffer) error { <-ctx.Done(); return nil })
		c.Close()
		s.closesAfter(30*time.Second, reactor.ErrCloseTimeout)
	})
}

func TestGoAndAwaitWorkInABubble(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p, c := servePipes(t, echoHandler, reactor.WithMaxInFlight(2)).connect()
		start := time.Now()
		for _, d := range []time.Duration{20 * time.Second, 10 * time.Second} {
			c.Go(nil, func(_ context.Context, _ []byte, reply *reactor.Buffer) error {
				time.Sleep(d)
				return errOf(reply.WriteString(d.String()))
			})
		}
		c.Await(func(context.Context) error { time.Sleep(30 * time.Second); return nil },
			func(error) error { return errOf(c.WriteString("then")) })
		p.send("input")
		p.expect("20s10s")
		equal(t, time.Since(start), 20*time.Second)
		p.expect("theninput")
		equal(t, time.Since(start), 30*time.Second)
	})
}

func TestAGroupReachesEveryLoopInABubble(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var g reactor.Group
		s := serveOn(t, newReactor(t, reactor.WithSynctest(), reactor.WithLoops(3)), "pipe", reactor.Handler{
			OnOpen: func(c *reactor.Conn) error { g.Add(c); return nil },
			OnData: func(_ *reactor.Conn, in *reactor.Buffer) error { return errOf(in.WriteTo(&g)) },
		})
		peers := make([]peer, 70)
		for i := range peers {
			peers[i], _ = s.connect()
		}
		peers[0].send("from a loop")
		synctest.Wait()
		g.Write(noise(300 * KiB))
		for _, p := range peers {
			p.expect("from a loop")
			sameBytes(t, p.read(300*KiB), noise(300*KiB))
		}
	})
}

func TestPublishersThatOutrunALoopFinishInABubble(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var g reactor.Group
		var wg sync.WaitGroup
		peers, _ := servePipes(t, reactor.Handler{}).fill(&g, 20)
		for _, p := range peers {
			wg.Go(func() { sameBytes(t, p.read(4*MiB), bytes.Repeat(noise(8*KiB), 512)) })
		}
		for range 4 {
			wg.Go(func() {
				for range 128 {
					g.Write(noise(8 * KiB))
					runtime.Gosched() // The loop gets to begin its sending.
				}
			})
		}
		wg.Wait()
	})
}

func TestFlowControlAndHalfCloseWorkInABubble(t *testing.T) {
	check := func(t *testing.T, s *server, p peer) {
		c := s.conn()
		sent := p.sendAll(noise(4 * MiB))
		synctest.Wait()
		equal(t, c.Congested(), true)
		p.expectRest(noise(4 * MiB))
		ok(t, await(t, sent))
		ok(t, s.closeErr())
	}
	runInBubble(t, "plain", func(t *testing.T) {
		s := servePipes(t, echoHandler)
		check(t, s, s.dial())
	})
	runInBubble(t, "TLS", func(t *testing.T) {
		s := servePipes(t, echoHandler, reactor.WithTLS(serverTLS()))
		check(t, s, s.dial().secure(clientTLS()))
	})
	runInBubble(t, "adopted TLS", func(t *testing.T) {
		s := servePipes(t, echoHandler)
		p, end := pipeEnds(t)
		session := tls.Server(end, serverTLS())
		shaken := async(session.Handshake)
		p = p.secure(clientTLS())
		ok(t, await(t, shaken))
		must(s.r.NextLoop().Adopt(session, s.setup))
		check(t, s, p)
	})
}

func TestARelayBetweenPipesWorksInABubble(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := serveOn(t, newReactor(t, reactor.WithSynctest(), reactor.WithLoops(2)), "pipe", reactor.Handler{})
		from, src := s.connect()
		to, dst := s.connect()
		src.SetHandler(reactor.Relay(src, dst))
		dst.SetHandler(reactor.Relay(dst, src))
		sent := from.sendAll(noise(4 * MiB))
		to.expectRest(noise(4 * MiB))
		ok(t, await(t, sent))
	})
}

func TestBothEndsOfAPipeCanBeOnLoopsInABubble(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := servePipes(t, echoHandler)
		var got strings.Builder
		client := newSpy(t, reactor.Handler{OnData: collect(&got)})
		c := must(newLoop(t, reactor.WithSynctest()).Adopt(s.dial().Conn, client.setup))
		c.ThrottleBy()
		c.Write(noise(2 * MiB))
		c.CloseWrite()
		ok(t, client.closeErr())
		sameBytes(t, []byte(got.String()), noise(2*MiB))
	})
}

func TestDetachWorksInABubble(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := servePipes(t, echoHandler)
		p, c := s.connect()
		detached := make(chan net.Conn)
		c.Detach(func(nc net.Conn, _ []byte) { detached <- nc })
		nc := await(t, detached)
		time.AfterFunc(time.Second, func() { io.WriteString(p, "later") })
		peer{t, nc}.expect("later")
		must(c.Loop().Adopt(nc, s.setup))
		p.ping()
	})
}

func TestDrainAndShutdownWorkInABubble(t *testing.T) {
	leaveLater := reactor.Handler{OnShutdown: func(c *reactor.Conn) error {
		c.AfterFunc(20*time.Second, func() { c.WriteString("bye"); c.Close() })
		return nil
	}}
	for name, stop := range map[string]func(*reactor.Reactor, context.Context) error{
		"Drain": (*reactor.Reactor).Drain, "Shutdown": (*reactor.Reactor).Shutdown,
	} {
		runInBubble(t, name, func(t *testing.T) {
			s, start := servePipes(t, leaveLater), time.Now()
			p, _ := s.connect()
			stopped := async(func() error { return stop(s.r, t.Context()) })
			p.expectRest([]byte("bye"))
			p.Close()
			ok(t, await(t, stopped))
			equal(t, time.Since(start), 20*time.Second)
		})
		runInBubble(t, name+" cut short", func(t *testing.T) {
			s, start := servePipes(t, leaveLater), time.Now()
			s.connect()
			ctx, cancel := context.WithTimeout(t.Context(), 5*time.Second)
			defer cancel()
			wantErr(t, stop(s.r, ctx), context.DeadlineExceeded)
			equal(t, time.Since(start), 5*time.Second)
		})
	}
}

func TestAWebSocketIsUpgradedOverPipesInABubble(t *testing.T) {
	eachScheme(t, func(t *testing.T, secure bool) {
		synctest.Test(t, func(t *testing.T) {
			s := serveWSInBubble(t, wsEcho)
			if secure {
				ln := make(pipeListener)
				s.serve(tls.NewListener(ln, serverTLS())).connect = func() peer {
					p, end := pipeEnds(t)
					ln <- end
					return p.secure(clientTLS())
				}
			}
			c, _ := s.open()
			c.SetDeadline(time.Time{})
			c.echoes()
			for range time.Hour / wsBeat {
				c.pingedAfter(wsBeat)
				c.pong()
			}
			stopped := async(func() error { return shutdown(s.r) })
			c.expectClose(1001)
			ok(t, await(t, stopped))
		})
	})
}

func TestALoopInABubbleServesOnlyThePipesOfABubble(t *testing.T) {
	wantErrText(t, errOf(reactor.New(reactor.WithSynctest())), "WithSynctest: not in a bubble")
	ln, realLoop := listen(t, "tcp"), newLoop(t)
	socket := dial(t, ln.Addr())
	_, realPipe := pipeEnds(t)
	synctest.Test(t, func(t *testing.T) {
		r, setup := newReactor(t, reactor.WithSynctest()), use(echoHandler)
		l := r.NextLoop()
		for _, err := range []error{
			errOf(r.Listen("tcp", loopback, setup)),
			errOf(r.Serve(ln, setup)),
			errOf(r.Listener(ln)),
			errOf(r.ListenPacket("udp", loopback, func(*reactor.PacketConn, reactor.Packet) {})),
			errOf(l.Dial("tcp", ln.Addr().String(), setup)),
			errOf(l.Connect("tcp", ln.Addr().String(), setup)),
			errOf(l.Watch(0, 0, func(reactor.Events) {})),
			errOf(l.Adopt(socket.Conn, setup)),
			errOf(l.Adopt(realPipe, setup)),
		} {
			wantErrText(t, err, "serves only the ends of a Pipe")
		}
		_, end := pipeEnds(t)
		wantErrText(t, errOf(realLoop.Adopt(end, setup)), "needs a loop with WithSynctest")
	})
}
