//go:build unix

package reactor_test

import (
	"context"
	"fmt"
	"io"
	"net"
	"runtime"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/reactor/reactor"
	"golang.org/x/sys/unix"
)

func TestTasksRunInOrderOnTheLoop(t *testing.T) {
	for name, opts := range map[string][]reactor.Option{"plain": nil, "locked": {reactor.WithLockOSThread()}} {
		t.Run(name, func(t *testing.T) {
			l, other := newLoop(t, opts...), newLoop(t, opts...)
			var got []string
			note := func(s string) func() { return func() { got = append(got, fmt.Sprint(s, " ", l.InLoop())) } }
			onLoop(t, l, func() {
				l.QueueInLoop(note("queued"))
				l.RunInLoop(note("now"))
				<-async(func() error { note("child goroutine")(); return nil })
				<-async(func() error { onLoop(t, other, note("other loop")); return nil })
			})
			ok(t, l.RunInLoop(note("from outside")))
			onLoop(t, l, func() {})
			note("test")()
			equal(t, got, []string{"now true", "child goroutine false", "other loop false", "queued true", "from outside true", "test false"})
		})
	}
}

func TestALoopRunsOnce(t *testing.T) {
	l := newLoop(t)
	onLoop(t, l, func() {})
	wantErrText(t, l.Run(), "runs once")
	wantErrText(t, newReactor(t).BaseLoop().Run(), "runs once")
	wantErrText(t, l.QueueInLoop(nil), "nil")
}

func TestQuitBeforeRun(t *testing.T) {
	guard(t)
	must(reactor.NewLoop()).Quit() // never run, and nothing leaks

	l, s := must(reactor.NewLoop()), newSpy(t, reactor.Handler{})
	var ran []string
	l.QueueInLoop(func() { ran = append(ran, "task") })
	timer := l.AfterFunc(0, func() { ran = append(ran, "timer") })
	must(l.Dial("tcp", listen(t, "tcp").Addr().String(), s.setup))
	l.Quit()
	wantErr(t, l.QueueInLoop(func() { ran = append(ran, "late") }), net.ErrClosed)
	ok(t, l.Run())
	equal(t, ran, []string{"task"})
	equal(t, timer.Active(), false)
	wantErr(t, s.closeErr(), net.ErrClosed)
}

func TestTasksQueuedWhileTheLoopStopsRunOnceOrAreRefused(t *testing.T) {
	guard(t)
	for round := range 100 {
		l := must(reactor.NewLoop())
		done := async(l.Run)
		var accepted atomic.Int64
		var ran int64
		var producers sync.WaitGroup
		for range 3 {
			producers.Go(func() {
				for i := range 2000 {
					if l.QueueInLoop(func() { ran++ }) != nil {
						return
					}
					if accepted.Add(1); i == round*10 {
						l.Quit()
					}
				}
			})
		}
		ok(t, await(t, done))
		// These take the numbers that the loop has freed, and would catch a late wake-up.
		pipes := [...]pipe{newPipe(t), newPipe(t)}
		producers.Wait()
		l.Quit()
		l.AfterFunc(0, func() {})
		equal(t, ran, accepted.Load())
		for _, p := range pipes {
			wantErr(t, errOf(unix.Read(p.r, make([]byte, 8))), unix.EAGAIN)
			wantErr(t, errOf(unix.Read(p.w, make([]byte, 8))), unix.EAGAIN)
			p.close()
		}
	}
}

func TestPollTime(t *testing.T) {
	l := newLoop(t)
	fallsAsleep(t, l)
	before := time.Now()
	var first, second time.Time
	onLoop(t, l, func() {})
	onLoop(t, l, func() { first, second = l.PollTime(), l.PollTime() })
	same(t, second, first)
	atLeast(t, first.Sub(before), 0)
	atLeast(t, time.Since(first), 0)
}

func TestNothingStarvesOtherConnections(t *testing.T) {
	for name, flood := range map[string]func(*testing.T, *server, *reactor.Loop){
		"a task that queues itself": func(_ *testing.T, _ *server, l *reactor.Loop) {
			var again func()
			again = func() { l.QueueInLoop(again) }
			for range 5000 {
				again()
			}
		},
		"a timer that re-arms at zero": func(_ *testing.T, _ *server, l *reactor.Loop) {
			var again func()
			again = func() { l.AfterFunc(0, again) }
			again()
		},
		"a firehose": func(t *testing.T, s *server, _ *reactor.Loop) {
			p, _ := s.connect()
			go io.Copy(io.Discard, p)
			go func() {
				for errOf(p.Write(noise(MiB))) == nil { // until the test closes p
				}
			}()
		},
	} {
		t.Run(name, func(t *testing.T) {
			s := serve(t, echoHandler)
			p, c := s.connect()
			flood(t, s, c.Loop())
			for range 20 {
				p.ping()
			}
		})
	}
}

func TestAnIdleLoopStaysAsleep(t *testing.T) {
	s := serve(t, echoHandler, reactor.WithIdleTimeout(time.Hour))
	p, c := s.connect()
	for range 100 { // enough to set it polling
		p.ping()
	}
	fallsAsleep(t, c.Loop())
	fallsAsleep(t, s.r.BaseLoop())
}

func TestPanicInACallbackAbortsThatConnectionAlone(t *testing.T) {
	boom := func(*reactor.Conn) error { panic("boom") }
	boomIn := func(*reactor.Conn, *reactor.Buffer) error { panic("boom") }
	nothing := func(peer, *reactor.Conn) {}
	for name, tc := range map[string]struct {
		h       reactor.Handler
		trigger func(peer, *reactor.Conn)
	}{
		"OnOpen": {reactor.Handler{OnOpen: boom}, nothing},
		"OnData": {reactor.Handler{OnData: boomIn}, func(p peer, _ *reactor.Conn) { p.send("x") }},
		"OnEOF":  {reactor.Handler{OnEOF: boomIn}, func(p peer, _ *reactor.Conn) { p.closeWrite() }},
		"OnDrain": {reactor.Handler{OnDrain: boom}, func(p peer, c *reactor.Conn) {
			c.Write(noise(32 * MiB))
			io.Copy(io.Discard, p)
		}},
		"OnShutdown": {reactor.Handler{OnShutdown: boom}, nil},
		"timer":      {reactor.Handler{}, func(_ peer, c *reactor.Conn) { c.Every(0, func() { boom(c) }) }},
		"Go": {reactor.Handler{}, func(p peer, c *reactor.Conn) {
			c.Go(nil, func(context.Context, []byte, *reactor.Buffer) error { return boom(c) })
			p.closeWrite()
		}},
	} {
		t.Run(name, func(t *testing.T) {
			var log logBuffer
			r := newReactor(t, log.option())
			bystander, _ := serveOn(t, r, "tcp", reactor.Handler{OnData: echo, OnShutdown: func(*reactor.Conn) error { return nil }}).connect()
			s := serveOn(t, r, "unix", tc.h)
			if p, c := s.connect(); tc.trigger != nil {
				tc.trigger(p, c)
			} else {
				go shutdown(r)
			}
			wantErrText(t, s.closeErr(), "panic: boom")
			contains(t, log.String(), "loop_test.go")
			bystander.ping()
		})
	}
}

func TestPanicInSetupOnCloseOrPickerIsContained(t *testing.T) {
	var log logBuffer
	r := newReactor(t, reactor.WithLoops(0), log.option())
	for _, a := range []*reactor.Acceptor{
		must(r.Listen("unix", freeAddress(t, "unix"), func(*reactor.Conn) reactor.Handler { panic("boom") })),
		must(r.Listen("unix", freeAddress(t, "unix"), use(reactor.Handler{OnClose: func(*reactor.Conn, error) { panic("boom") }}))),
		must(r.Listen("unix", freeAddress(t, "unix"), use(echoHandler),
			reactor.WithLoopPicker(func([]*reactor.Loop, net.Addr) *reactor.Loop { panic("boom") }))),
	} {
		p := dial(t, a.Addr())
		p.closeWrite()
		io.Copy(io.Discard, p)
	}
	p, _ := serveOn(t, r, "tcp", echoHandler).connect()
	p.ping()
	equal(t, strings.Count(log.String(), "panic=boom"), 3)
}

func TestABusyLoopDoesNotHoldUpTheRuntimesTimers(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(2))
	var visits atomic.Int64
	s := serveOn(t, newReactor(t, reactor.WithLoops(0)), "tcp", reactor.Handler{OnData: func(c *reactor.Conn, in *reactor.Buffer) error {
		visits.Add(1)
		compute(100 * time.Microsecond)
		return discard(c, in)
	}})
	startChild(t, "uploader", s.Addr().String())
	defer s.r.Close()
	eventually(t, "the upload begins", func() bool { return visits.Load() > 0 })
	for range 100 {
		passed := make(chan int64, 1)
		s.r.BaseLoop().QueueInLoop(func() { // This puts the timer on the loop's own P.
			before := visits.Load()
			time.AfterFunc(10*time.Millisecond, func() { passed <- visits.Load() - before })
		})
		atMost(t, await(t, passed), 1000) // A hundred fit in that time.
	}
}

func TestMoreReadySocketsThanOnePollReportsAreAllServed(t *testing.T) {
	s := serve(t, reactor.Handler{OnData: func(c *reactor.Conn, in *reactor.Buffer) error {
		compute(50 * time.Microsecond) // so that the loop has to yield
		return echo(c, in)
	}})
	peers := make([]peer, 500)
	for i := range peers {
		peers[i], _ = s.connect()
	}
	release := hold(t, s.r.Loops()[0])
	for _, p := range peers {
		p.send("x")
	}
	release()
	for _, p := range peers {
		p.expect("x")
	}
}

func TestSlowFramesLetOtherConnectionsIn(t *testing.T) {
	const frames = 500
	done, seen := 0, make(chan int, 1)
	s := serve(t, reactor.Handler{OnData: reactor.Frames(reactor.Lines, func(c *reactor.Conn, line []byte) error {
		if done++; done == 1 {
			c.Loop().QueueInLoop(func() { seen <- done })
		}
		compute(100 * time.Microsecond)
		return errOf(c.Write(line))
	})})
	p, _ := s.connect()
	p.sendAll([]byte(strings.Repeat("x\n", frames)))
	p.expectRest([]byte(strings.Repeat("x", frames)))
	atMost(t, await(t, seen), 32)
}

func TestBusyGrowsWhileACallbackBlocks(t *testing.T) {
	l := newLoop(t)
	release := hold(t, l)
	before := l.Stats().Busy
	time.Sleep(20 * time.Millisecond)
	during := l.Stats().Busy
	atLeast(t, during-before, 20*time.Millisecond)
	release()
	fallsAsleep(t, l)
	atLeast(t, l.Stats().Busy, during)
}

func TestSlowFramesInOnEOFAreAllHandled(t *testing.T) {
	count := 0
	frames := reactor.Frames(reactor.Lines, func(*reactor.Conn, []byte) error {
		compute(100 * time.Microsecond)
		count++
		return nil
	})
	s := serve(t, reactor.Handler{OnData: keepOpen, OnEOF: func(c *reactor.Conn, in *reactor.Buffer) error {
		defer c.Close()
		return frames(c, in)
	}})
	p, _ := s.connect()
	p.send(strings.Repeat("line\n", 200))
	p.closeWrite()
	ok(t, s.closeErr())
	equal(t, count, 200)
}

func TestInLoopKnowsTheCallerAtAnyDepthWhileTheLoopIsBusy(t *testing.T) {
	var ask func(l *reactor.Loop, depth int) bool
	ask = func(l *reactor.Loop, depth int) bool {
		if depth == 0 {
			return l.InLoop()
		}
		return ask(l, depth-1)
	}
	for _, opts := range [][]reactor.Option{nil, {reactor.WithLockOSThread()}} {
		loops := newReactor(t, append(opts, reactor.WithLoops(2))...).Loops()
		busy, other := loops[0], loops[1]
		for depth := range 200 {
			answers, release := make(chan bool), make(chan struct{})
			ok(t, busy.QueueInLoop(func() {
				answers <- ask(busy, depth)
				go func() { answers <- ask(busy, depth) }()
				<-release
			}))
			own, child := await(t, answers), await(t, answers)
			ok(t, other.QueueInLoop(func() { answers <- ask(busy, depth) }))
			got := map[string]bool{"itself": own, "its child": child, "another loop": await(t, answers), "the test": ask(busy, depth)}
			close(release)
			equal(t, got, map[string]bool{"itself": true, "its child": false, "another loop": false, "the test": false})
		}
	}
}
