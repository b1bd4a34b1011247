//go:build unix

package reactor_test

import (
	"context"
	"fmt"
	"net"
	"sync"
	"testing"
	"time"

	"github.com/reactor/reactor"
	"golang.org/x/sys/unix"
)

// A pipe is a socket pair, so that either end can be read.
type pipe struct {
	r, w  int
	close func()
}

func newPipe(t *testing.T) pipe {
	guard(t)
	fds := must(unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM, 0))
	for _, fd := range fds {
		unix.CloseOnExec(fd)
		ok(t, unix.SetNonblock(fd, true))
	}
	p := pipe{fds[0], fds[1], sync.OnceFunc(func() { unix.Close(fds[0]); unix.Close(fds[1]) })}
	t.Cleanup(p.close)
	return p
}

func TestWatchIsLevelTriggered(t *testing.T) {
	p, l := newPipe(t), newLoop(t)
	got := make(chan string, 8)
	ch := must(l.Watch(p.r, reactor.Readable, func(ready reactor.Events) {
		var b [1]byte
		unix.Read(p.r, b[:])
		got <- fmt.Sprint(ready, " ", string(b[:]))
	}))
	unix.Write(p.w, []byte("ab"))
	equal(t, []string{await(t, got), await(t, got)}, []string{"Readable a", "Readable b"})
	equal(t, ch.Active(), true)
	ok(t, ch.Close())
	equal(t, ch.Active(), false)
	wantErr(t, ch.Close(), net.ErrClosed)
	wantErr(t, ch.SetInterest(reactor.Readable), net.ErrClosed)
	ok(t, errOf(unix.Write(p.r, []byte("still the caller's"))))
}

func TestWatchDeliversHangupUnaskedButNothingWithoutInterest(t *testing.T) {
	p, l := newPipe(t), newLoop(t)
	got := make(chan reactor.Events, 1)
	var ch *reactor.Channel
	ch = must(l.Watch(p.r, 0, func(ready reactor.Events) {
		ch.SetInterest(0)
		got <- ready
	}))
	unix.Shutdown(p.w, unix.SHUT_RDWR)
	fallsAsleep(t, l)
	equal(t, len(got), 0)
	ok(t, ch.SetInterest(reactor.Writable))
	equal(t, await(t, got).String(), "Writable|Hangup")
	fallsAsleep(t, l)
	equal(t, len(got), 0)
}

func TestWatchRefusesBadArguments(t *testing.T) {
	p, l, f := newPipe(t), newLoop(t), func(reactor.Events) {}
	wantErrText(t, errOf(l.Watch(-1, reactor.Readable, f)), "descriptor")
	wantErr(t, errOf(l.Watch(1<<20, reactor.Readable, f)), unix.EBADF)
	wantErrText(t, errOf(l.Watch(p.r, 0x80, f)), "Events")
	wantErrText(t, errOf(l.Watch(p.r, reactor.Readable, nil)), "nil")
	ch := must(l.Watch(p.r, reactor.Readable, f))
	wantErr(t, errOf(l.Watch(p.r, reactor.Readable, f)), unix.EEXIST)
	l.Quit()
	wantErr(t, errOf(l.Watch(p.w, reactor.Readable, f)), net.ErrClosed)
	eventually(t, "the channel ends", func() bool { return !ch.Active() })
}

func TestNoStaleEventReachesAReusedDescriptor(t *testing.T) {
	pipes, silent, l := [...]pipe{newPipe(t), newPipe(t)}, newPipe(t), newLoop(t)
	var channels [2]*reactor.Channel
	calls := make(chan string, 8)
	onLoop(t, l, func() { // so that both are ready in one batch
		for i, p := range pipes {
			unix.Write(p.w, []byte("x"))
			channels[i] = must(l.Watch(p.r, reactor.Readable, func(reactor.Events) {
				channels[i].SetInterest(0)
				channels[1-i].Close()
				reused := pipes[1-i].r
				unix.Dup2(silent.r, reused)
				must(l.Watch(reused, reactor.Readable, func(reactor.Events) { calls <- "stale" }))
				calls <- "first"
			}))
		}
	})
	equal(t, await(t, calls), "first")
	onLoop(t, l, func() {})
	equal(t, len(calls), 0)
}

// awaitRefusal waits until a listener has closed, which frees its port.
func awaitRefusal(t *testing.T, addr net.Addr) {
	t.Helper()
	eventually(t, "the listener closes", func() bool {
		ln, err := net.Listen("tcp", addr.String())
		return err == nil && ln.Close() == nil
	})
}

func TestDrainFinishesInboundConnectionsAndLeavesTheRest(t *testing.T) {
	r, backend, events := newReactor(t, reactor.WithLoops(2)), listen(t, "tcp"), make(chan string, 16)
	must(r.NextLoop().Dial("tcp", backend.Addr().String(), use(narrator("dialled", events, nil))))
	expectEvents(t, events, "dialled open")
	toBackend := accept(t, backend)
	a := must(r.Listen("tcp", loopback, use(narrator("accepted", events, func(c *reactor.Conn, _ string) error { return c.Close() }))))
	client := dial(t, a.Addr())
	expectEvents(t, events, "accepted open")
	pc := must(r.ListenPacket("udp", loopback, echoPacket))

	short, cancel := context.WithTimeout(t.Context(), 20*time.Millisecond)
	defer cancel()
	same(t, r.Drain(short), context.DeadlineExceeded)
	expectEvents(t, events, "accepted shutdown")
	awaitRefusal(t, a.Addr())
	wantErr(t, errOf(r.Listen("tcp", loopback, use(echoHandler))), net.ErrClosed)
	done := async(func() error { return r.Drain(t.Context()) })

	dial(t, pc.LocalAddr()).ping()
	must(r.NextLoop().Dial("tcp", backend.Addr().String(), use(echoHandler)))
	accept(t, backend).ping()
	ours, theirs := socketPair()
	late := must(r.NextLoop().Adopt(ours, use(narrator("adopted", events, nil)), reactor.WithInput([]byte("early\n"))))
	expectEvents(t, events, "adopted open", "adopted early", "adopted shutdown")

	client.sendAll([]byte("last\n"))
	expectEvents(t, events, "accepted last", "accepted close")
	fallsAsleep(t, late.Loop())
	equal(t, len(done), 0)
	late.Close()
	theirs.Close()
	ok(t, await(t, done))
	expectEvents(t, events, "adopted close")
	ok(t, r.Drain(t.Context()))
	toBackend.send("still there\n")
	expectEvents(t, events, "dialled still there")

	go shutdown(r)
	expectEvents(t, events, "dialled shutdown")
}

func TestShutdownAfterDrainDoesNotRepeatOnShutdownAndCloseCutsDrainShort(t *testing.T) {
	began := make(chan bool, 2)
	s := serve(t, reactor.Handler{OnShutdown: func(*reactor.Conn) error { began <- true; return nil }})
	_, c := s.connect()
	onLoop(t, c.Loop(), func() { s.closed <- s.r.Drain(t.Context()) })
	wantErrText(t, s.closeErr(), "on a loop")
	done := async(func() error { return s.r.Drain(t.Context()) })
	await(t, began)
	short, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
	defer cancel()
	same(t, s.r.Shutdown(short), context.DeadlineExceeded)
	wantErr(t, await(t, done), net.ErrClosed)
	equal(t, len(began), 0)
	ok(t, s.r.Drain(t.Context()))
}

func TestDrainWaitsForAConnectionThatIsBetweenAcceptAndItsLoop(t *testing.T) {
	picking, picked := make(chan struct{}), make(chan struct{})
	s := serve(t, reactor.Handler{OnShutdown: func(c *reactor.Conn) error { c.WriteString("goodbye"); return c.Close() }},
		reactor.WithLoopPicker(func([]*reactor.Loop, net.Addr) *reactor.Loop { close(picking); <-picked; return nil }))
	p := dial(t, s.Addr())
	await(t, picking)
	short, cancel := context.WithTimeout(t.Context(), 20*time.Millisecond)
	defer cancel()
	err := s.r.Drain(short)
	close(picked)
	same(t, err, context.DeadlineExceeded)
	p.expectRest([]byte("goodbye"))
}
