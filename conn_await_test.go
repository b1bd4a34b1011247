//go:build unix

package reactor_test

import (
	"context"
	"fmt"
	"net"
	"runtime"
	"testing"

	"github.com/reactor/reactor"
	"golang.org/x/sys/unix"
)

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
