//go:build unix

package reactor_test

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"slices"
	"testing"
	"time"

	"github.com/reactor/reactor"
	"golang.org/x/sys/unix"
)

func TestHalfCloseGetsTheWholeEcho(t *testing.T) {
	eachNetwork(t, func(t *testing.T, network string) {
		s := serveOn(t, newReactor(t), network, echoHandler)
		p, _ := s.connect()
		sent := p.sendAll(noise(32 * MiB))
		p.expectRestSlowly(noise(32 * MiB))
		ok(t, await(t, sent))
		ok(t, s.closeErr())
	})
}

func TestCloseDeliversEverythingWritten(t *testing.T) {
	want := noise(16 * MiB)
	for name, client := range map[string]func(peer, *reactor.Conn){
		"slow client":  func(peer, *reactor.Conn) {},
		"unread input": func(p peer, _ *reactor.Conn) { p.send("unread") },
		"writes first": func(p peer, _ *reactor.Conn) { ok(p.t, errOf(p.Write(want))) },
	} {
		t.Run(name, func(t *testing.T) {
			eachNetwork(t, func(t *testing.T, network string) {
				s := serveOn(t, newReactor(t), network, reactor.Handler{OnOpen: func(c *reactor.Conn) error {
					c.PauseRead()
					c.Write(want)
					return c.Close()
				}})
				p, c := s.connect()
				client(p, c)
				p.expectRestSlowly(want)
				p.Close()
				ok(t, s.closeErr())
			})
		})
	}
}

// The kernel has all the output, and the peer has not. A socket closed now would
// answer the late input with a reset and drop the rest.
func TestCloseLingersForLateInput(t *testing.T) {
	s := serve(t, echoHandler)
	p, c := s.connect()
	want := noise(16 * MiB)
	c.Write(want)
	ok(t, c.Close())
	for c.Buffered() > 0 {
		sameBytes(t, p.read(16*KiB), want[:16*KiB])
		want = want[16*KiB:]
	}
	onLoop(t, c.Loop(), func() {})
	p.send("late")
	p.expectRest(want)
	p.Close()
	ok(t, s.closeErr())
}

func TestCloseEndsWhenASilentPeerHasEverything(t *testing.T) {
	s := serve(t, echoHandler)
	p, c := s.connect()
	c.WriteString("bye")
	start := time.Now()
	c.Close()
	ok(t, s.closeErr())
	atLeast(t, time.Since(start), 500*time.Millisecond)
	p.expectRest([]byte("bye"))
}

func TestCloseTimeoutResetsAPeerThatMakesNoProgress(t *testing.T) {
	s := serve(t, echoHandler, reactor.WithCloseTimeout(30*time.Millisecond))
	p, c := s.connect()
	c.Write(noise(16 * MiB))
	c.CloseWithError(errBoom)
	err := s.closeErr()
	wantErr(t, err, os.ErrDeadlineExceeded)
	wantErr(t, err, errBoom)
	p.expectReset()
}

func TestCloseTimeoutSparesASlowReader(t *testing.T) {
	const timeout = 400 * time.Millisecond
	s := serve(t, echoHandler, reactor.WithCloseTimeout(timeout))
	p, c := s.connect()
	c.Write(noise(32 * MiB))
	c.Close()
	for piece := range slices.Chunk(noise(32*MiB), MiB) {
		time.Sleep(timeout / 20)
		sameBytes(t, p.read(MiB), piece)
	}
	p.Close()
	ok(t, s.closeErr())
}

func TestAConnectionLeftAloneUsesNoCPU(t *testing.T) {
	for name, tc := range map[string]struct {
		network string
		act     func(peer, *reactor.Conn)
		reset   bool
	}{
		"half-closed":               {"tcp", func(p peer, _ *reactor.Conn) { p.closeWrite() }, false},
		"Unix peer gone":            {"unix", func(p peer, _ *reactor.Conn) { p.Close() }, false},
		"paused with input":         {"tcp", func(p peer, c *reactor.Conn) { c.PauseRead(); p.send("x"); p.closeWrite() }, false},
		"paused and both FINs sent": {"tcp", func(p peer, c *reactor.Conn) { c.PauseRead(); c.CloseWrite(); p.Close() }, false},
		"paused and Unix peer gone": {"unix", func(p peer, c *reactor.Conn) { c.PauseRead(); p.send("x"); p.Close() }, false},
		"paused and reset":          {"tcp", func(p peer, c *reactor.Conn) { c.PauseRead(); p.send("x"); p.reset() }, true},
	} {
		t.Run(name, func(t *testing.T) {
			eofs := make(chan bool, 8)
			s := serveOn(t, newReactor(t), tc.network, reactor.Handler{
				OnEOF: func(*reactor.Conn, *reactor.Buffer) error { eofs <- true; return nil },
			})
			p, c := s.connect()
			tc.act(p, c)
			fallsAsleep(t, c.Loop())
			if tc.reset {
				wantErr(t, s.closeErr(), unix.ECONNRESET)
			} else {
				c.ResumeRead()
				await(t, eofs)
				fallsAsleep(t, c.Loop())
				c.Close()
				ok(t, s.closeErr())
			}
			equal(t, len(eofs), 0)
		})
	}
}

func TestWritingStaysOpenAfterEOF(t *testing.T) {
	left := make(chan string, 1)
	s := serve(t, reactor.Handler{
		OnData: keepOpen,
		OnEOF:  func(_ *reactor.Conn, in *reactor.Buffer) error { left <- in.String(); return nil },
	})
	p, c := s.connect()
	ok(t, await(t, p.sendAll([]byte("request"))))
	equal(t, await(t, left), "request")
	c.WriteString("reply")
	ok(t, c.CloseWrite())
	p.expectRest([]byte("reply"))
	ok(t, s.closeErr())
}

func TestReadingGoesOnAfterCloseWrite(t *testing.T) {
	var got string
	s := serve(t, reactor.Handler{
		OnData: keepOpen,
		OnEOF:  func(c *reactor.Conn, in *reactor.Buffer) error { got = in.String(); return c.Close() },
	})
	p, c := s.connect()
	c.Write(noise(8 * MiB))
	ok(t, c.CloseWrite())
	wantErr(t, c.CloseWrite(), net.ErrClosed)
	wantErr(t, errOf(c.WriteString("more")), net.ErrClosed)
	p.expectRest(noise(8 * MiB))
	p.send("afterwards")
	p.Close()
	ok(t, s.closeErr())
	equal(t, got, "afterwards")
}

func echoLine(c *reactor.Conn, line []byte) error { return errOf(fmt.Fprintf(c, "%s\n", line)) }

func TestHalfAFrameIsNeverAFrame(t *testing.T) {
	s := serve(t, reactor.Handler{OnData: reactor.Frames(reactor.Lines, echoLine)})
	p, _ := s.connect()
	p.sendAll([]byte("whole\nhal"))
	p.expectRest([]byte("whole\n"))
	wantErr(t, s.closeErr(), io.ErrUnexpectedEOF)
}

func TestCallbackErrorClosesAfterDelivering(t *testing.T) {
	s := serve(t, reactor.Handler{OnData: reactor.Frames(reactor.Lines, func(c *reactor.Conn, line []byte) error {
		if echoLine(c, line); string(line) == "close" {
			c.Close()
			return nil
		}
		return errBoom
	})})
	for line, want := range map[string]error{"fail\n": errBoom, "close\n": nil} {
		p, c := s.connect()
		p.send(line + "never seen\n")
		p.expectRest([]byte(line))
		wantErr(t, c.Close(), net.ErrClosed)
		p.Close()
		same(t, s.closeErr(), want)
	}
}

func TestAbortResets(t *testing.T) {
	s := serve(t, echoHandler)
	for cause, want := range map[error]error{errBoom: errBoom, nil: net.ErrClosed} {
		p, c := s.connect()
		c.Write(noise(16 * MiB))
		c.Close()
		c.Abort(cause)
		same(t, s.closeErr(), want)
		p.expectReset()
	}
}

func TestOutputLostToAResetIsAnError(t *testing.T) {
	s := serve(t, echoHandler)
	p, c := s.connect()
	c.Write(noise(16 * MiB))
	c.Close()
	p.reset()
	wantErr(t, s.closeErr(), unix.ECONNRESET)
}

func TestAClosedConnCannotTouchItsDescriptorsNextUser(t *testing.T) {
	s, f := serve(t, echoHandler), noiseFile(t, 8)
	_, a := s.connect()
	fd := descriptor(t, a)
	// The second client's socket is made first, so that accept gets a's number.
	release := hold(t, s.r.BaseLoop())
	p := dial(t, s.Addr())
	a.Abort(nil)
	s.closeErr()
	release()
	equal(t, descriptor(t, s.conn()), fd)

	for _, err := range []error{
		errOf(a.WriteString("stale")), a.SendFile(f, 0, 8), a.Go(nil, reply("stale")), a.WaitSent(t.Context()),
		errOf(a.BlockingWriter(t.Context()).Write([]byte("stale"))), a.Control(func(uintptr) { t.Error("Control ran") }),
		a.StartTLS(clientTLS(), reactor.TLSClient), a.Detach(func(net.Conn, []byte) { t.Error("detached") }),
		a.CloseWrite(), a.Close(), a.CloseWithError(errBoom),
	} {
		wantErr(t, err, net.ErrClosed)
	}
	a.PauseRead()
	a.ResumeRead()
	a.ThrottleBy(a)
	a.Abort(errBoom)
	p.ping()
	equal(t, len(s.closed), 0)
}

func TestDetachHandsOverUnreadInputAfterQueuedOutput(t *testing.T) {
	eachNetwork(t, func(t *testing.T, network string) {
		s := serveOn(t, newReactor(t), network, reactor.Handler{OnData: reactor.Frames(reactor.Lines, func(c *reactor.Conn, _ []byte) error {
			c.Write(noise(8 * MiB))
			return c.Detach(func(nc net.Conn, unread []byte) {
				defer nc.Close()
				nc.Write(unread)
				io.Copy(struct{ io.Writer }{nc}, struct{ io.Reader }{nc}) // not by splice, whose pooled pipes would look like a leak
			})
		})})
		p, c := s.connect()
		p.send("detach\nunread\n")
		sameBytes(t, p.read(8*MiB), noise(8*MiB))
		p.expect("unread\n")
		ok(t, s.closeErr())
		wantErr(t, errOf(c.WriteString("x")), net.ErrClosed)
		ok(t, shutdown(s.r))
		p.ping()
	})
}

func TestDetachThatFailsReportsAtOnClose(t *testing.T) {
	s := serve(t, echoHandler)
	p, c := s.connect()
	c.Write(noise(16 * MiB))
	ok(t, c.Detach(func(net.Conn, []byte) { t.Error("detached") }))
	p.reset()
	wantErr(t, s.closeErr(), unix.ECONNRESET)
}

func TestSOLingerNeitherBlocksTheLoopNorDropsOutput(t *testing.T) {
	for _, seconds := range []int32{0, 3600} {
		s := serve(t, reactor.Handler{})
		p, c := s.connect()
		ok(t, c.Control(func(fd uintptr) {
			unix.SetsockoptLinger(int(fd), unix.SOL_SOCKET, unix.SO_LINGER, &unix.Linger{Onoff: 1, Linger: seconds})
		}))
		c.Write(noise(256 * KiB)) // more than the peer's kernel takes, and less than ours does
		ok(t, p.closeWrite())
		ok(t, s.closeErr())
		p.expectRest(noise(256 * KiB))
	}
}

// The peer reads nothing for longer than a closing connection lingers, and then speaks.
func checkCloseWaitsForALateReader(t *testing.T) {
	s := serve(t, echoHandler)
	p, c := s.connect()
	want := noise(2 * MiB) // more than the peer's kernel takes, and less than both do
	c.Write(want)
	c.Close()
	time.Sleep(time.Second)
	p.send("late")
	p.expectRest(want)
	p.Close()
	ok(t, s.closeErr())
}

func TestCloseWaitsForALateReader(t *testing.T) { checkCloseWaitsForALateReader(t) }

func TestAUnixPeerThatLeavesOutputUnreadIsAReset(t *testing.T) {
	for _, prepare := range []func(*reactor.Conn){(*reactor.Conn).ResumeRead, (*reactor.Conn).PauseRead} {
		s := serveOn(t, newReactor(t), "unix", reactor.Handler{})
		p, c := s.connect()
		prepare(c)
		c.WriteString("never read")
		fallsAsleep(t, c.Loop())
		p.Close()
		wantErr(t, s.closeErr(), unix.ECONNRESET)
	}
}

type errorAbout struct{ c *reactor.Conn }

func (e errorAbout) Error() string { return "bad request from " + e.c.RemoteAddr().String() }

func TestAnErrorsTextMayUseItsConnection(t *testing.T) {
	s := serve(t, reactor.Handler{})
	_, c := s.connect()
	onLoop(t, c.Loop(), func() {
		c.CloseWithError(errorAbout{c})
		c.Abort(errBoom)
	})
	wantErrText(t, s.closeErr(), fmt.Sprint("bad request from ", c.RemoteAddr(), "; then ", errBoom))
}

func TestTheTextOfAHandshakesErrorMayUseItsConnection(t *testing.T) {
	s := serve(t, reactor.Handler{})
	p, c := s.connect()
	refuse := func(*tls.ClientHelloInfo) (*tls.Config, error) { return nil, errorAbout{c} }
	ok(t, c.StartTLS(&tls.Config{GetConfigForClient: refuse}, reactor.TLSServer))
	tls.Client(p.Conn, clientTLS()).Handshake()
	p.Close()
	wantErrText(t, s.closeErr(), fmt.Sprint("bad request from ", c.RemoteAddr()))
}

func TestANilPointerForAnErrorIsAPanicOfThatConnectionAlone(t *testing.T) {
	var bad *net.OpError
	for name, onData := range map[string]func(*reactor.Conn, *reactor.Buffer) error{
		"returned":       func(*reactor.Conn, *reactor.Buffer) error { return bad },
		"Abort":          func(c *reactor.Conn, _ *reactor.Buffer) error { c.Abort(bad); return nil },
		"CloseWithError": func(c *reactor.Conn, _ *reactor.Buffer) error { return c.CloseWithError(bad) },
		"Go": func(c *reactor.Conn, _ *reactor.Buffer) error {
			return c.Go(nil, func(context.Context, []byte, *reactor.Buffer) error { return bad })
		},
	} {
		t.Run(name, func(t *testing.T) {
			s := serveOn(t, newReactor(t, onLog(func() {})), "tcp", reactor.Handler{OnData: onData})
			p, _ := s.connect()
			p.send("x")
			p.closeWrite()
			err := s.closeErr()
			if _, panicked := errors.AsType[*reactor.PanicError](err); !panicked {
				t.Errorf("OnClose got %v, want a panic", err)
			}
		})
	}
}
