//go:build unix

package reactor_test

import (
	"context"
	"fmt"
	"net"
	"os"
	"runtime"
	"testing"
	"testing/synctest"
	"time"

	"github.com/reactor/reactor"
	"golang.org/x/sys/unix"
)

type work = func(context.Context, []byte, *reactor.Buffer) error

func echoWork(_ context.Context, request []byte, reply *reactor.Buffer) error {
	return errOf(reply.Write(request))
}

func reply(s string) work {
	return func(_ context.Context, _ []byte, reply *reactor.Buffer) error { return errOf(reply.WriteString(s)) }
}

func gated(gate <-chan struct{}, then work) work {
	return func(ctx context.Context, request []byte, reply *reactor.Buffer) error {
		select {
		case <-gate:
			return then(ctx, request, reply)
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

func TestGoRepliesLeaveInRequestOrder(t *testing.T) {
	eachTransport(t, func(t *testing.T, connect connectFunc) {
		gate, request := make(chan struct{}), []byte("1")
		s, p, c := connect(reactor.Handler{})
		c.WriteString("0")
		c.Go(request, gated(gate, echoWork))
		request[0] = 'x' // the work has its own copy
		c.WriteString("2")
		c.Go(nil, reply(""))
		c.Go(nil, func(ctx context.Context, _ []byte, out *reactor.Buffer) error {
			defer close(gate)
			return reply("3")(ctx, nil, out)
		})
		c.Close()
		p.expectRest([]byte("0123"))
		p.Close()
		ok(t, s.closeErr())
	})
}

func TestReadingPausesAtTheInFlightLimit(t *testing.T) {
	for _, limit := range []int{1, 3} {
		gate, started := make(chan struct{}), make(chan bool, 8)
		s := serve(t, reactor.Handler{OnData: reactor.Frames(reactor.Lines, func(c *reactor.Conn, line []byte) error {
			started <- true
			return c.Go(line, gated(gate, echoWork))
		})}, reactor.WithMaxInFlight(limit))
		p, c := s.connect()
		p.sendAll([]byte("a\nb\nc\nd\ne\n")) // the FIN must not cancel the work
		for range limit {
			await(t, started)
		}
		fallsAsleep(t, c.Loop())
		equal(t, len(started), 0)
		close(gate)
		p.expectRest([]byte("abcde"))
		ok(t, s.closeErr())
	}
}

func TestGoContextEndsWithTheConnection(t *testing.T) {
	short := 20 * time.Millisecond
	for name, tc := range map[string]struct {
		end  func(peer, *reactor.Conn)
		opt  reactor.SocketOption
		want error
	}{
		"reset while paused": {func(p peer, _ *reactor.Conn) { p.reset() }, reactor.WithMaxInFlight(1), unix.ECONNRESET},
		"abort":              {func(_ peer, c *reactor.Conn) { c.Abort(errBoom) }, reactor.WithMaxInFlight(1), errBoom},
		"idle timeout":       {func(peer, *reactor.Conn) {}, reactor.WithIdleTimeout(short), os.ErrDeadlineExceeded},
		"close timeout":      {func(_ peer, c *reactor.Conn) { c.Close() }, reactor.WithCloseTimeout(short), os.ErrDeadlineExceeded},
	} {
		t.Run(name, func(t *testing.T) {
			ended := make(chan struct{})
			s := serve(t, reactor.Handler{OnOpen: func(c *reactor.Conn) error {
				return c.Go(nil, func(ctx context.Context, _ []byte, _ *reactor.Buffer) error {
					<-ctx.Done()
					close(ended)
					return ctx.Err()
				})
			}}, tc.opt)
			tc.end(s.connect())
			await(t, ended)
			wantErr(t, s.closeErr(), tc.want)
		})
	}
}

func TestFailedWorkDeliversTheRepliesBeforeIt(t *testing.T) {
	for name, failure := range map[string]work{
		"boom":   func(_ context.Context, _ []byte, out *reactor.Buffer) error { out.WriteString("half"); return errBoom },
		"Goexit": func(context.Context, []byte, *reactor.Buffer) error { runtime.Goexit(); return nil },
	} {
		for _, writeLost := range []bool{false, true} {
			t.Run(fmt.Sprint(name, "/writeLost=", writeLost), func(t *testing.T) {
				s, gate := serve(t, reactor.Handler{}), make(chan struct{})
				p, c := s.connect()
				c.Go(noise(8*MiB), gated(gate, echoWork))
				c.Go(nil, gated(gate, failure))
				c.Go(nil, reply("later"))
				if writeLost {
					c.WriteString("accepted, and so must not end in a clean EOF")
				}
				close(gate)
				if writeLost {
					sameBytes(t, p.read(8*MiB), noise(8*MiB))
					wantErr(t, errOf(p.Read(make([]byte, 1))), unix.ECONNRESET)
				} else {
					p.expectRest(noise(8 * MiB))
				}
				p.Close()
				wantErrText(t, s.closeErr(), name)
				wantErrText(t, c.WaitSent(t.Context()), name)
			})
		}
	}
}

func TestShutdownWaitsForGoWork(t *testing.T) {
	gate := make(chan struct{})
	s := serve(t, reactor.Handler{OnShutdown: func(c *reactor.Conn) error { defer close(gate); return c.Close() }})
	p, c := s.connect()
	c.Go(nil, gated(gate, reply("done")))
	done := async(func() error { return shutdown(s.r) })
	p.expectRest([]byte("done"))
	p.Close()
	ok(t, await(t, done))
}

func TestShutdownDoesNotHangOnWorkThatIgnoresItsContext(t *testing.T) {
	s := serve(t, reactor.Handler{})
	_, c := s.connect()
	c.Go(nil, func(context.Context, []byte, *reactor.Buffer) error { <-t.Context().Done(); return nil })
	c.Abort(nil)
	ok(t, shutdown(s.r))
}

func TestShutdownInGoWorkIsAnError(t *testing.T) {
	s := serve(t, echoHandler)
	_, c := s.connect()
	ok(t, c.Go(nil, func(context.Context, []byte, *reactor.Buffer) error { return shutdown(s.r) }))
	wantErrText(t, s.closeErr(), "Go work cannot wait")
}

func TestWorkThatFailsDuringDetachClosesInstead(t *testing.T) {
	s, gate := serve(t, reactor.Handler{}), make(chan struct{})
	p, c := s.connect()
	c.Write(noise(MiB))
	c.Go(nil, gated(gate, func(context.Context, []byte, *reactor.Buffer) error { return errBoom }))
	ok(t, c.Detach(func(net.Conn, []byte) { t.Error("detached") }))
	close(gate)
	fallsAsleep(t, c.Loop())
	p.expectRest(noise(MiB))
	p.Close()
	wantErr(t, s.closeErr(), errBoom)
}

func TestManyFailuresOfGoMakeOneSmallError(t *testing.T) {
	const calls = 4000
	s := serve(t, reactor.Handler{})
	p, c := s.connect()
	turns := make([]chan struct{}, calls+1)
	for i := range turns {
		turns[i] = make(chan struct{})
	}
	for i := range calls {
		ok(t, c.Go(nil, func(context.Context, []byte, *reactor.Buffer) error {
			<-turns[i+1]
			for i == calls-2 && errOf(c.Write(nil)) == nil { // until the first failure has counted
				runtime.Gosched()
			}
			close(turns[i])
			return fmt.Errorf("call %d", i)
		}))
	}
	close(turns[calls])
	p.expectRest(nil)
	p.Close()
	text := s.closeErr().Error()
	atMost(t, len(text), 200)
	equal(t, text[:len("call 3999")], "call 3999")
}

func until(gate <-chan struct{}) func(context.Context) error {
	return func(ctx context.Context) error {
		select {
		case <-gate:
			return nil
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

func TestTheNextFrameSeesTheEffectsOfThen(t *testing.T) {
	eachTransport(t, func(t *testing.T, connect connectFunc) {
		user := "nobody"
		s, p, _ := connect(reactor.Handler{OnData: reactor.Frames(reactor.Lines, func(c *reactor.Conn, line []byte) error {
			name := string(line)
			fmt.Fprintln(c, user)
			return c.Await(func(context.Context) error { return errBoom }, func(err error) error {
				user = fmt.Sprint(name, " ", err, " ", c.Loop().InLoop())
				return nil
			})
		})}, reactor.WithMaxInFlight(8))
		p.sendAll([]byte("a\nb\nc\n"))
		p.expectRest([]byte("nobody\na boom true\nb boom true\n"))
		p.Close()
		ok(t, s.closeErr())
	})
}

func TestThensRunInTheOrderOfTheirCallsAndAnErrorCloses(t *testing.T) {
	s, gate := serve(t, reactor.Handler{}), make(chan struct{})
	p, c := s.connect()
	ok(t, c.Await(until(gate), func(error) error { return errOf(c.WriteString("1")) }))
	ok(t, c.Await(func(context.Context) error { close(gate); return nil }, func(error) error { c.WriteString("2"); return errBoom }))
	p.expectRest([]byte("12"))
	wantErr(t, c.Await(until(gate), func(error) error { return nil }), net.ErrClosed)
	wantErrText(t, c.Await(until(gate), nil), "nil")
	p.Close()
	wantErr(t, s.closeErr(), errBoom)
}

func TestInputWaitsForTheLastOfSeveralAwaits(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p, c := servePipes(t, echoHandler).connect()
		for _, d := range []time.Duration{time.Second, 2 * time.Second} {
			ok(t, c.Await(func(context.Context) error { time.Sleep(d); return nil }, func(error) error { return errOf(fmt.Fprint(c, d, " ")) }))
		}
		p.send("input")
		p.expect("1s 2s input")
	})
}

func TestANewHandlersOnOpenComesBeforeThen(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p, c := servePipes(t, echoHandler).connect()
		release := hold(t, c.Loop())
		ok(t, c.Await(func(context.Context) error { return nil }, func(error) error { return errOf(c.WriteString("then")) }))
		c.SetHandler(reactor.Handler{OnOpen: func(c *reactor.Conn) error {
			c.SetHandler(reactor.Handler{OnOpen: func(c *reactor.Conn) error { return errOf(c.WriteString("open ")) }})
			return nil
		}})
		synctest.Wait()
		release()
		p.expect("open then")
	})
}

func TestThenDoesNotRunOnceTheConnectionIsEnding(t *testing.T) {
	for want, work := range map[string]func(context.Context, peer, *reactor.Conn){
		"panic: boom":           func(context.Context, peer, *reactor.Conn) { panic("boom") },
		"Goexit":                func(context.Context, peer, *reactor.Conn) { runtime.Goexit() },
		"boom":                  func(_ context.Context, _ peer, c *reactor.Conn) { c.CloseWithError(errBoom) },
		unix.ECONNRESET.Error(): func(ctx context.Context, p peer, c *reactor.Conn) { p.reset(); <-ctx.Done(); c.Abort(nil) },
	} {
		s := serveOn(t, newReactor(t, new(logBuffer).option()), "tcp", reactor.Handler{})
		p, c := s.connect()
		ok(t, c.Await(func(ctx context.Context) error {
			defer p.closeWrite()
			work(ctx, p, c)
			return nil
		}, func(error) error { t.Error("then ran after", want); return nil }))
		wantErrText(t, s.closeErr(), want)
	}
}

func TestTheCloseOfANilOnShutdownWaitsForThen(t *testing.T) {
	for _, stop := range []func(*reactor.Reactor, context.Context) error{(*reactor.Reactor).Drain, (*reactor.Reactor).Shutdown} {
		gate, started := make(chan struct{}), make(chan error, 2)
		var s *server
		s = serve(t, reactor.Handler{OnData: reactor.Frames(reactor.Lines, func(c *reactor.Conn, _ []byte) error {
			return c.Await(func(ctx context.Context) error { started <- stop(s.r, ctx); return until(gate)(ctx) },
				func(error) error { return errOf(c.WriteString("answered")) })
		})})
		p, c := s.connect()
		p.send("first\nsecond\n")
		wantErrText(t, await(t, started), "cannot wait")
		done := async(func() error { return stop(s.r, t.Context()) })
		awaitRefusal(t, s.Addr())
		fallsAsleep(t, c.Loop())
		close(gate)
		p.expectRest([]byte("answered"))
		p.Close()
		ok(t, await(t, done))
	}
}

func TestWorkersAreReusedSurviveFailuresAndEndWhenIdle(t *testing.T) {
	s := serveOn(t, newReactor(t, new(logBuffer).option()), "tcp", reactor.Handler{})
	before, stack := runtime.NumGoroutine(), make([]byte, 20)
	for _, fail := range []func(){runtime.Goexit, func() { panic("boom") }} {
		p, c := s.connect()
		c.Go(nil, func(_ context.Context, _ []byte, out *reactor.Buffer) error {
			out.WriteString("stale")
			fail()
			return nil
		})
		p.expectRest(nil)
	}
	p, c := s.connect()
	goroutines := make(map[string]bool)
	for range 100 {
		c.Go([]byte("x"), func(ctx context.Context, request []byte, out *reactor.Buffer) error {
			goroutines[string(stack[:runtime.Stack(stack, false)])] = true
			return echoWork(ctx, request, out)
		})
		p.expect("x")
	}
	atMost(t, len(goroutines), 50)
	eventually(t, "the workers end", func() bool { return runtime.NumGoroutine() <= before })
}
