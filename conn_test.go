//go:build unix

package reactor_test

import (
	"io"
	"net"
	"reflect"
	"testing"
	"testing/synctest"
	"time"

	"github.com/reactor/reactor"
	"golang.org/x/sys/unix"
)

// narrator reports each callback, and answers lines.
func narrator(name string, events chan<- string, onLine func(*reactor.Conn, string) error) reactor.Handler {
	say := func(what string) error { events <- name + " " + what; return nil }
	return reactor.Handler{
		OnOpen: func(*reactor.Conn) error { return say("open") },
		OnData: reactor.Frames(reactor.Lines, func(c *reactor.Conn, line []byte) error {
			if say(string(line)); onLine != nil {
				return onLine(c, string(line))
			}
			return nil
		}),
		OnEOF:      func(_ *reactor.Conn, in *reactor.Buffer) error { return say("EOF " + in.String()) },
		OnShutdown: func(*reactor.Conn) error { return say("shutdown") },
		OnClose:    func(*reactor.Conn, error) { say("close") },
	}
}

func expectEvents(t *testing.T, events <-chan string, want ...string) {
	t.Helper()
	for _, w := range want {
		equal(t, await(t, events), w)
	}
}

func TestANewHandlerHearsWhatItMissedAndOnlyTheLastGetsOnClose(t *testing.T) {
	r, events, conns := newReactor(t), make(chan string, 32), make(chan *reactor.Conn, 1)
	a := must(r.Listen("tcp", loopback, use(narrator("first", events, func(c *reactor.Conn, _ string) error {
		c.SetHandler(narrator("second", events, nil))
		conns <- c
		return nil
	}))))
	p := dial(t, a.Addr())
	ok(t, await(t, p.sendAll([]byte("a\nb\nrest"))))
	expectEvents(t, events, "first open", "first a", "second open", "second b", "second EOF rest")
	done := async(func() error { return shutdown(r) })
	expectEvents(t, events, "second shutdown")

	c, third := await(t, conns), narrator("third", events, nil)
	third.OnData = func(_ *reactor.Conn, in *reactor.Buffer) error {
		events <- "third got " + in.String()
		in.Discard(1)
		return nil
	}
	c.SetHandler(third)
	expectEvents(t, events, "third open", "third got rest", "third EOF est", "third shutdown")
	c.Close()
	ok(t, await(t, done))
	c.SetHandler(narrator("late", events, nil))
	expectEvents(t, events, "third close")
	equal(t, len(events), 0)
}

func TestFramesStopsForANewHandlerOverAUsersOwnBufferToo(t *testing.T) {
	frames := reactor.Frames(reactor.Lines, func(c *reactor.Conn, _ []byte) error {
		c.SetHandler(reactor.Handler{})
		return nil
	})
	p, _ := serve(t, reactor.Handler{OnData: func(c *reactor.Conn, in *reactor.Buffer) error {
		var own reactor.Buffer
		in.WriteTo(&own)
		frames(c, &own)
		return echo(c, &own)
	}}).connect()
	p.send("upgrade\nnext protocol\n")
	p.expect("next protocol\n")
}

func TestSetHandlerDuringSetupWins(t *testing.T) {
	events, ln := make(chan string, 8), listen(t, "tcp")
	k := must(newLoop(t).Connect("tcp", ln.Addr().String(), func(c *reactor.Conn) reactor.Handler {
		c.SetHandler(narrator("set", events, nil))
		return narrator("returned", events, nil)
	}))
	accept(t, ln).send("a\n")
	expectEvents(t, events, "set open", "set a")
	ok(t, errOf(k.Conn().WriteString("the Connector has seen it open")))
}

func TestSetHandlerAfterStartTLSOpensWhenTheHandshakeIsDone(t *testing.T) {
	events := make(chan string, 8)
	a := must(newReactor(t).Listen("tcp", loopback, use(narrator("plain", events, func(c *reactor.Conn, _ string) error {
		c.WriteString("go ahead\n")
		c.SetHandler(narrator("secure", events, nil))
		return c.StartTLS(serverTLS(), reactor.TLSServer)
	}))))
	p := dial(t, a.Addr())
	p.send("STARTTLS\n")
	p.expect("go ahead\n")
	expectEvents(t, events, "plain open", "plain STARTTLS")
	equal(t, len(events), 0)
	p.secure(clientTLS()).send("secret\n")
	expectEvents(t, events, "secure open", "secure secret")
}

// One byte more would take 288, the allocator's next size, for every connection.
func TestAConnFitsIn256Bytes(t *testing.T) {
	atMost(t, int(reflect.TypeFor[reactor.Conn]().Size()), 256)
}

func TestSetOptionsChangesOneConnectionOrNothing(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := servePipes(t, reactor.Handler{OnData: reactor.Frames(reactor.Lines, echoLine)}, reactor.WithInputLimit(8))
		p, c := s.connect()
		other, unchanged := s.connect()
		wantErrText(t, unchanged.SetOptions(reactor.WithInputLimit(MiB), reactor.WithNagle()), "WithNagle")
		wantErrText(t, unchanged.SetOptions(reactor.WithInputLimit(MiB), reactor.WithIdleTimeout(-1)), "WithIdleTimeout")
		ok(t, c.SetOptions(reactor.WithInputLimit(MiB)))
		p.send("a long half of a line")
		other.send("a long half of a line")
		wantErr(t, s.closeErr(), reactor.ErrInputLimit)
		p.send("\n")
		p.expect("a long half of a line\n")

		time.Sleep(timeout / 2)
		ok(t, c.SetOptions(reactor.WithReadTimeout(timeout)))
		s.closesAfter(timeout, reactor.ErrReadTimeout)
		wantErr(t, c.SetOptions(), net.ErrClosed)
	})
}

func TestSetOptionsTakesEffectOnPausesAndTimeoutsAtOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		drained := make(chan bool, 1)
		s := servePipes(t, reactor.Handler{OnData: echo, OnDrain: func(*reactor.Conn) error { drained <- true; return nil }}, reactor.WithIdleTimeout(timeout))
		p, c := s.connect()
		ok(t, c.SetOptions(reactor.WithIdleTimeout(0)))
		gate := make(chan struct{})
		c.Go(nil, gated(gate, reply("")))
		c.Write(noise(MiB))
		p.send("ping")
		time.Sleep(2 * timeout)
		equal(t, c.Buffered(), MiB)

		ok(t, c.SetOptions(reactor.WithWatermarks(2*MiB, 2*MiB), reactor.WithMaxInFlight(2)))
		await(t, drained)
		eventually(t, "the input is read", func() bool { return c.Buffered() == MiB+len("ping") })
		close(gate)
		ok(t, errOf(io.CopyN(io.Discard, p, MiB)))
		p.expect("ping")
	})
}

func TestControlKeepsTheDescriptorOpen(t *testing.T) {
	s := serve(t, echoHandler)
	p, c := s.connect()
	ok(t, c.Control(func(fd uintptr) {
		c.Abort(nil)
		s.closeErr()
		ok(t, errOf(unix.Getpeername(int(fd))))
	}))
	p.expectReset()
}
