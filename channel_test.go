//go:build unix

package reactor_test

import (
	"fmt"
	"net"
	"sync"
	"testing"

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
