//go:build unix

package reactor_test

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/reactor/reactor"
)

const timeout = 300 * time.Millisecond

// keepDoing repeats f for longer than timeout.
func keepDoing(f func()) {
	for start := time.Now(); time.Since(start) < timeout*3/2; time.Sleep(timeout / 30) {
		f()
	}
}

func TestIdleTimeoutCountsFromTheLastByteEitherWay(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := servePipes(t, reactor.Handler{}, reactor.WithIdleTimeout(timeout))
		sender, _ := s.connect()
		receiver, c := s.connect()
		var last time.Time
		keepDoing(func() {
			last = time.Now()
			sender.send("x")
			c.WriteString("x")
			receiver.expect("x")
		})
		equal(t, len(s.closed), 0)
		wantErr(t, s.closeErr(), os.ErrDeadlineExceeded)
		equal(t, time.Since(last), timeout)
		wantErr(t, s.closeErr(), os.ErrDeadlineExceeded)
	})
}

func TestReadTimeoutIgnoresWritesAndPauses(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := servePipes(t, reactor.Handler{}, reactor.WithReadTimeout(timeout))
		_, paused := s.connect()
		paused.PauseRead()
		_, talker := s.connect()
		keepDoing(func() { talker.WriteString("x") })
		wantErr(t, s.closeErr(), os.ErrDeadlineExceeded)
		ok(t, errOf(paused.WriteString("still open")))

		paused.ResumeRead()
		s.closesAfter(timeout, reactor.ErrReadTimeout)
	})
}

func TestReadTimeoutSparesInputThatWaitedForAStalledLoop(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := servePipes(t, echoHandler, reactor.WithReadTimeout(timeout))
		p, c := s.connect()
		release := hold(t, c.Loop())
		keepDoing(func() { p.send("x") })
		release()
		p.expect("x")
		synctest.Wait()
		equal(t, len(s.closed), 0)
	})
}

func TestIdleTimeoutEndsAStalledReader(t *testing.T) {
	s := serve(t, reactor.Handler{OnOpen: func(c *reactor.Conn) error { return errOf(c.Write(noise(16 * MiB))) }},
		reactor.WithIdleTimeout(20*time.Millisecond))
	p, _ := s.connect()
	wantErr(t, s.closeErr(), os.ErrDeadlineExceeded)
	p.expectReset()
}

func TestReadTimeoutRunsWhileADialledConnectionUploads(t *testing.T) {
	l, ln := newLoop(t), listen(t, "tcp")
	s := newSpy(t, reactor.Handler{OnOpen: produce, OnDrain: produce})
	must(l.Dial("tcp", ln.Addr().String(), s.setup, reactor.WithReadTimeout(100*time.Millisecond)))
	go accept(t, ln).sip()
	wantErr(t, s.closeErr(), os.ErrDeadlineExceeded)
}

func TestTimeoutsSpareMoreWaitingConnectionsThanOnePollReports(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const timeout = 500 * time.Millisecond
		s := servePipes(t, reactor.Handler{OnData: func(c *reactor.Conn, _ *reactor.Buffer) error { return c.Close() }},
			reactor.WithReadTimeout(timeout), reactor.WithIdleTimeout(timeout))
		loop, peers := s.r.Loops()[0], make([]peer, 200)
		release := hold(t, loop)
		for i := range peers {
			peers[i] = s.dial()
		}
		release()
		s.conn() // they all open in this turn, before the next task
		release = hold(t, loop)
		for _, p := range peers {
			ok(t, await(t, p.sendAll([]byte("in time"))))
		}
		time.Sleep(timeout)
		release()
		for range peers {
			ok(t, s.closeErr())
		}
	})
}

func TestIdleTimeoutCountsFromWhenTheKernelsOutputLeft(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const timeout = time.Second
		s := servePipes(t, echoHandler, reactor.WithIdleTimeout(timeout))
		p, c := s.connect()
		c.Write(noise(64 * KiB))
		time.Sleep(timeout * 3 / 4)
		start := time.Now()
		sameBytes(t, p.read(64*KiB), noise(64*KiB))
		wantErr(t, s.closeErr(), os.ErrDeadlineExceeded)
		atLeast(t, time.Since(start), timeout)
	})
}

func TestAPauseStopsTheReadClockWhichThenRunsOn(t *testing.T) {
	for name, pause := range map[string]func(peer, *reactor.Conn){
		"Go":        func(_ peer, c *reactor.Conn) { c.Go(nil, reply("")) },
		"PauseRead": func(_ peer, c *reactor.Conn) { c.PauseRead(); c.ResumeRead() },
		"congestion": func(p peer, c *reactor.Conn) {
			c.Write(noise(MiB))
			io.CopyN(io.Discard, p, MiB)
		},
	} {
		runInBubble(t, name, func(t *testing.T) {
			s := servePipes(t, reactor.Handler{}, reactor.WithReadTimeout(timeout), reactor.WithWatermarks(0, 1))
			p, c := s.connect()
			for pauses := 0; len(s.closed) == 0; pauses++ {
				atMost(t, pauses, 50)
				pause(p, c)
				time.Sleep(timeout / 5)
			}
			wantErr(t, s.closeErr(), reactor.ErrReadTimeout)
		})
	}
}

func TestTheReadClockStandsStillWhileASinkIsCongested(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newReactor(t, reactor.WithSynctest(), reactor.WithLoops(2))
		to, sink := serveOn(t, r, "pipe", reactor.Handler{}).connect()
		sink.Write(noise(16 * MiB))
		s := serveOn(t, r, "pipe", reactor.Handler{OnOpen: func(c *reactor.Conn) error { c.ThrottleBy(sink); return nil }},
			reactor.WithReadTimeout(timeout))
		s.connect()
		time.Sleep(2 * timeout)
		equal(t, len(s.closed), 0)
		to.read(16 * MiB)
		s.closesAfter(timeout, reactor.ErrReadTimeout)
	})
}

// keepWriting writes a little at a time until the connection closes.
func keepWriting(t *testing.T, c *reactor.Conn) {
	t.Helper()
	for writes := 0; errOf(c.WriteString("beat")) == nil; writes++ {
		atMost(t, writes, 50)
		time.Sleep(timeout / 5)
	}
}

func TestIdleTimeoutEndsAUnixPeerThatLeavesOutputUnread(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := servePipes(t, reactor.Handler{}, reactor.WithIdleTimeout(timeout))
		_, c := s.connect()
		keepWriting(t, c)
		wantErr(t, s.closeErr(), reactor.ErrIdleTimeout)
	})
}

func TestIdleTimeoutSparesAUnixPeerThatReadsMoreSlowlyThanWeWrite(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := servePipes(t, reactor.Handler{}, reactor.WithIdleTimeout(timeout))
		p, c := s.connect()
		for range 2 {
			keepDoing(func() {
				c.WriteString("a")
				c.WriteString("a")
				p.expect("a")
			})
		}
		equal(t, len(s.closed), 0)
	})
}

func TestTimeInWhichSeveralSinksAreFullIsTakenOffOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newReactor(t, reactor.WithSynctest())
		sinks := serveOn(t, r, "pipe", reactor.Handler{})
		p1, c1 := sinks.connect()
		p2, c2 := sinks.connect()
		s := serveOn(t, r, "pipe", reactor.Handler{}, reactor.WithReadTimeout(timeout))
		_, c := s.connect()
		c.ThrottleBy(c1, c2)
		for rounds := 0; len(s.closed) == 0; rounds++ {
			atMost(t, rounds, 15)
			c1.Write(noise(2 * MiB))
			c2.Write(noise(2 * MiB))
			time.Sleep(timeout / 2)
			p1.read(2 * MiB)
			p2.read(2 * MiB)
			time.Sleep(timeout / 4)
		}
		wantErr(t, s.closeErr(), reactor.ErrReadTimeout)
	})
}

const wsBeat = 20 * time.Second // the default

// A pipeListener gives an http.Server the ends of pipes.
type pipeListener chan net.Conn

func (ln pipeListener) Addr() net.Addr { return &net.UnixAddr{Name: "pipe", Net: "unix"} }
func (ln pipeListener) Close() error   { close(ln); return nil }

func (ln pipeListener) Accept() (net.Conn, error) {
	if nc, open := <-ln; open {
		return nc, nil
	}
	return nil, http.ErrServerClosed
}

// serveWSInBubble serves through pipes, on the time of the caller's bubble.
func serveWSInBubble(t *testing.T, h reactor.WebSocketHandler, opts ...reactor.SocketOption) *wsServer {
	return serveSchemeInBubble(t, false, h, opts...)
}

func serveSchemeInBubble(t *testing.T, secure bool, h reactor.WebSocketHandler, opts ...reactor.SocketOption) *wsServer {
	ln := make(pipeListener)
	s := newWSServer(t, newReactor(t, reactor.WithSynctest()), h, nil)
	s.opts = opts // The heartbeat has its default.
	return s.serveScheme(ln, func() peer {
		p, nc := pipeEnds(t)
		p.SetDeadline(time.Now().Add(24 * time.Hour))
		ln <- nc
		return p
	}, secure)
}

func (s *wsServer) dropsAfter(d time.Duration) {
	s.t.Helper()
	(&spy{t: s.t, closed: s.closed}).closesAfter(d, reactor.ErrHeartbeat)
}

// pingedAfter checks that the next frame is a ping, exactly d from now.
func (c *wsClient) pingedAfter(d time.Duration) {
	c.t.Helper()
	start := time.Now()
	c.expectFrame(wsPing, "")
	equal(c.t, time.Since(start), d)
}

func (c *wsClient) pong() { c.t.Helper(); c.send(masked(wsFin|wsPong, "")) }

func TestOnlyASilentClientIsPingedAndOnlyOneThatDoesNotAnswerIsDropped(t *testing.T) {
	wantErr(t, reactor.ErrHeartbeat, os.ErrDeadlineExceeded)
	synctest.Test(t, func(t *testing.T) {
		s := serveWSInBubble(t, wsEcho)
		c, _ := s.open()
		for range 10 {
			pass(wsBeat - time.Second)
			c.echoes()
		}
		c.pingedAfter(wsBeat)
		for late := time.Duration(0); late < wsBeat; late += time.Second {
			pass(late)
			c.pong()
			c.pingedAfter(wsBeat - late) // The server has sent nothing since its last ping.
		}
		s.dropsAfter(wsBeat)
	})
}

func TestEachClientIsPingedOnItsOwnBeat(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := serveWSInBubble(t, wsEcho, reactor.WithHeartbeat(time.Minute))
		first, _ := s.open()
		pass(7 * time.Second)
		second, _ := s.open()
		first.pingedAfter(53 * time.Second)
		second.pingedAfter(7 * time.Second)
	})
}

func TestAHeartbeatOfZeroIsOff(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c, _ := serveWSInBubble(t, wsEcho, reactor.WithHeartbeat(0)).open()
		pass(time.Hour)
		c.echoes()
	})
}

func TestAClientThatReadsEverythingButNeverAnswersIsDropped(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := serveWSInBubble(t, wsEcho)
		c, ws := s.open()
		go io.Copy(io.Discard, c)
		ws.Conn().Every(700*time.Millisecond, func() { ws.Write(textMessage("news")) })
		s.dropsAfter(2 * wsBeat)
	})
}

func TestAClientThatStopsReadingIsDroppedEvenIfItsInputWaits(t *testing.T) {
	for name, input := range map[string]string{"silent": "", "unread input": masked(wsFin|wsText, "hello")} {
		runInBubble(t, name, func(t *testing.T) {
			s := serveWSInBubble(t, wsEcho)
			c, ws := s.open()
			ok(t, ws.Write(reactor.Message{Data: noise(5 * MiB)}))
			synctest.Wait()
			c.send(input)
			s.dropsAfter(2 * wsBeat)
		})
	}
}

// A slowReader takes size bytes in each period.
type slowReader struct {
	io.Reader
	size, left int
	period     time.Duration
}

func (r *slowReader) Read(p []byte) (int, error) {
	if r.left == 0 {
		time.Sleep(r.period)
		r.left = r.size
	}
	n, err := r.Reader.Read(p[:min(len(p), r.left)])
	r.left -= n
	return n, err
}

// readsSlowly has the client work through count messages of 100 kB, one in each period, and
// answer the pings that it reaches. The server writes ahead of it by backlog messages.
func (c *wsClient) readsSlowly(ws *reactor.WebSocket, backlog, count int, period time.Duration) {
	c.t.Helper()
	m := reactor.Message{Data: noise(100_000)}
	for range backlog {
		ok(c.t, ws.Write(m))
	}
	c.in.Reset(&slowReader{Reader: c.peer, size: len(m.Data), period: period})
	for read := 0; read < count; {
		if f := c.frame(); f.Op == wsPing {
			c.pong()
		} else if read++; read+backlog <= count {
			ok(c.t, ws.Write(m))
		}
	}
}

func TestASlowReaderOutlivesTheHeartbeat(t *testing.T) {
	for _, name := range []string{"throttled", "unthrottled"} {
		runInBubble(t, name, func(t *testing.T) {
			s := serveWSInBubble(t, wsEcho)
			c, ws := s.open()
			if name == "unthrottled" {
				ws.Conn().ThrottleBy()
			}
			c.readsSlowly(ws, 50, 300, time.Second) // It stays 5 MB behind at 100 kB/s.
			equal(t, len(s.closed), 0)
		})
	}
}

// This is the same with TCP's acknowledgements, and TLS's extra bytes.
func TestASlowReaderOutlivesTheHeartbeatOverTCP(t *testing.T) {
	eachScheme(t, func(t *testing.T, secure bool) {
		s := newWSServer(t, newReactor(t), wsEcho, []reactor.SocketOption{reactor.WithHeartbeat(600 * time.Millisecond)}).listen(secure)
		c, ws := s.open()
		c.readsSlowly(ws, 150, 150, 12*time.Millisecond)
		equal(t, len(s.closed), 0)
	})
}

func TestAPausedWebSocketOutlivesTheHeartbeat(t *testing.T) {
	for name, pause := range map[string]func(*wsServer, *reactor.Conn) (resume func()){
		"PauseRead": func(_ *wsServer, c *reactor.Conn) func() { c.PauseRead(); return c.ResumeRead },
		"Await": func(_ *wsServer, c *reactor.Conn) func() {
			done := make(chan error)
			c.Await(func(context.Context) error { return <-done }, func(error) error { return nil })
			return func() { close(done) }
		},
		"another's congestion": func(s *wsServer, c *reactor.Conn) func() {
			_, sink := serveOn(s.t, s.r, "pipe", echoHandler).connect()
			sink.Write(noise(5 * MiB))
			c.ThrottleBy(sink)
			return func() { c.ThrottleBy() }
		},
	} {
		runInBubble(t, name, func(t *testing.T) {
			s := serveWSInBubble(t, wsEcho)
			c, ws := s.open()
			resume := pause(s, ws.Conn())
			for range 10 {
				c.pingedAfter(wsBeat)
				c.pong()
			}
			resume()
			c.echoes()
			s.dropsAfter(2 * wsBeat)
		})
	}
}

func TestAClosingWebSocketIsLeftToTheCloseTimeout(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := serveWSInBubble(t, wsEcho, reactor.WithCloseTimeout(time.Hour))
		_, ws := s.open()
		ok(t, ws.Write(reactor.Message{Data: noise(5 * MiB)}))
		pass(wsBeat + time.Second)
		ok(t, ws.Close(1000, ""))
		pass(2 * time.Hour)
		wantErr(t, s.closeErr(), reactor.ErrCloseTimeout)
	})
}

// More answers arrive during a stall than one poll reports, and every timer is due after it.
func TestALoopThatFallsBehindDropsNoClientThatAnswered(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := serveWSInBubble(t, wsEcho)
		clients := make([]*wsClient, 200)
		for i := range clients {
			clients[i], _ = s.open()
		}
		pass(wsBeat)
		release := hold(t, s.r.Loops()[0])
		for _, c := range clients {
			c.expectFrame(wsPing, "")
			c.pong()
		}
		time.Sleep(2 * wsBeat)
		release()
		synctest.Wait()
		equal(t, len(s.closed), 0)
	})
}

func TestPingsGoOutAheadOfTheReplyOfGo(t *testing.T) {
	for _, inFlight := range []int{1, 8} {
		runInBubble(t, fmt.Sprint(inFlight), func(t *testing.T) {
			slow := func(_ context.Context, _ []byte, reply *reactor.Buffer) error {
				time.Sleep(5*wsBeat + time.Second)
				return errOf(reply.Write(textMessage("done").AppendFrame(nil)))
			}
			s := serveWSInBubble(t, reactor.WebSocketHandler{OnMessage: func(ws *reactor.WebSocket, _ reactor.Message) error {
				return cmp.Or(ws.Write(textMessage("before")), ws.Conn().Go(nil, slow), ws.Write(textMessage("after")))
			}}, reactor.WithMaxInFlight(inFlight))
			c, _ := s.open()
			c.sendText("work")
			c.expectFrame(wsText, "before")
			for range 5 {
				c.pingedAfter(wsBeat)
				c.pong()
			}
			c.expectFrame(wsText, "done")
			c.expectFrame(wsText, "after")
		})
	}
}

func TestAClientThatOnlyUploadsIsPinged(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c, _ := serveWSInBubble(t, reactor.WebSocketHandler{}).open()
		uploaded := async(func() error {
			for range 4 * wsBeat / time.Second {
				time.Sleep(time.Second)
				c.sendText("more")
			}
			return nil
		})
		for range 3 {
			c.pingedAfter(wsBeat)
		}
		ok(t, <-uploaded)
	})
}

func TestAPauseSparesOnlyAClientWhoseAnswerCannotBeRead(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := serveWSInBubble(t, wsEcho)
		full, ws := s.open()
		ws.Conn().PauseRead()
		full.send(strings.Repeat(masked(wsFin|wsText, prose(KiB)), 80))
		for range 5 {
			full.pingedAfter(wsBeat)
		}
		_, ws = s.open()
		ws.Conn().PauseRead()
		s.dropsAfter(2 * wsBeat)
	})
}

func TestEachTimeoutHasItsOwnErrorWithTheSameText(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const short = 20 * time.Millisecond
		all := []error{reactor.ErrOpenTimeout, reactor.ErrIdleTimeout, reactor.ErrReadTimeout, reactor.ErrCloseTimeout}
		for i, opts := range [][]reactor.SocketOption{
			{reactor.WithOpenTimeout(short), reactor.WithTLS(serverTLS())}, {reactor.WithIdleTimeout(short)},
			{reactor.WithReadTimeout(short)}, {reactor.WithCloseTimeout(short)},
		} {
			s := servePipes(t, reactor.Handler{}, opts...)
			if s.dial(); all[i] == reactor.ErrCloseTimeout {
				c := s.conn()
				c.Write(noise(16 * MiB))
				c.Close()
			}
			err := s.closeErr()
			equal(t, slices.IndexFunc(all, func(e error) bool { return errors.Is(err, e) }), i)
			wantErr(t, err, os.ErrDeadlineExceeded)
			equal(t, err.Error(), "reactor: "+[]string{"open", "idle", "read", "close"}[i]+" timeout: i/o timeout")
		}
	})
}
