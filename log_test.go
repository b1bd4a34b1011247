//go:build unix

package reactor_test

import (
	"context"
	"fmt"
	"runtime/pprof"
	"strings"
	"testing"
	"time"

	"github.com/reactor/reactor"
)

func explode() error { panic(errBoom) }

func TestAPanicArrivesWithItsValueAndStack(t *testing.T) {
	for _, onOpen := range []func(*reactor.Conn) error{
		func(*reactor.Conn) error { return explode() },
		func(c *reactor.Conn) error {
			return c.Go(nil, func(context.Context, []byte, *reactor.Buffer) error { return explode() })
		},
	} {
		s := serveOn(t, newReactor(t, new(logBuffer).option()), "unix", reactor.Handler{OnOpen: onOpen, OnEOF: keepOpen})
		dial(t, s.Addr()).closeWrite()
		err := s.closeErr().(*reactor.PanicError)
		same(t, err.Value, any(errBoom))
		contains(t, string(err.Stack), "explode")
		equal(t, err.Error(), "reactor: panic: boom")
	}
}

func blockOn(gate <-chan struct{}) { <-gate }

func TestAStalledCallbackIsLoggedOnceWhileItStalls(t *testing.T) {
	const limit = 100 * time.Millisecond
	var log logBuffer
	gate := make(chan struct{})
	s := serveOn(t, newReactor(t, log.option(), reactor.WithStallWarning(limit)), "tcp", reactor.Handler{
		OnData: reactor.Frames(reactor.Lines, func(c *reactor.Conn, line []byte) error {
			if string(line) == "stall" {
				blockOn(gate)
			}
			return echoLine(c, line)
		}),
	})
	p, _ := s.connect()
	records := func() int { return strings.Count(log.String(), "blockOn") }
	for stalls := 1; stalls <= 2; stalls++ {
		for start := time.Now(); time.Since(start) < 2*limit; {
			p.ping()
		}
		start := time.Now()
		p.send("stall\n")
		eventually(t, "the stall is logged", func() bool { return records() >= stalls })
		atLeast(t, time.Since(start), limit)
		time.Sleep(2 * limit)
		equal(t, records(), stalls)
		gate <- struct{}{}
		p.expect("stall\n")
	}
	contains(t, log.String(), "loop=0")
	contains(t, log.String(), "peer="+p.LocalAddr().String())
}

func TestLoopsAndWorkersAreLabelledForProfiles(t *testing.T) {
	s, profile := serveOn(t, newReactor(t, reactor.WithLoops(2)), "tcp", reactor.Handler{}), make(chan string, 1)
	s.connect()
	_, c := s.connect()
	c.Go(nil, func(context.Context, []byte, *reactor.Buffer) error {
		var text strings.Builder
		pprof.Lookup("goroutine").WriteTo(&text, 1)
		profile <- text.String()
		return nil
	})
	text := await(t, profile)
	for _, labels := range [][2]string{{"base", "loop"}, {"0", "loop"}, {"1", "loop"}, {"1", "worker"}} {
		contains(t, text, fmt.Sprintf(`"reactor.loop":%q, "reactor.role":%q`, labels[0], labels[1]))
	}
}
