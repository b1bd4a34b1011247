//go:build unix

package reactor_test

import (
	"io"
	"os"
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
