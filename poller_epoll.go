//go:build linux && !reactor_poll

package reactor

import (
	"encoding/binary"
	"os"
	"runtime"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// The poller never blocks in epoll_wait, where it would occupy a thread and its P that other
// goroutines may need. It polls with no timeout and, to sleep, parks on the epoll descriptor in
// Go's own poller.
type poller struct {
	// Fixed.
	epfd, timerfd int
	file          *os.File // owns epfd
	parking       syscall.RawConn
	maySleep      sleepFunc
	attemptFunc   func(uintptr) bool // p.attempt, made once
	ownThread     bool               // The loop is locked to its thread.
	bell          bell

	// Loop only.
	armed  int64 // when the timerfd fires
	n      int
	err    error
	raw    [maxEvents]unix.EpollEvent
	events [maxEvents]event
}

// maxEvents bounds the I/O of one turn. Any further events come first in the next turn.
const maxEvents = 128

// timerSlot stands for the timerfd in an event.
const timerSlot = -1

func newPoller(maySleep sleepFunc, ownThread bool) (*poller, error) {
	p := &poller{timerfd: -1, armed: never, maySleep: maySleep, ownThread: ownThread}
	p.attemptFunc = p.attempt
	if err := p.open(); err != nil {
		p.close()
		return nil, err
	}
	return p, nil
}

func (p *poller) open() (err error) {
	p.epfd, err = sys("epoll_create1", func() (int, error) { return unix.EpollCreate1(unix.EPOLL_CLOEXEC) })
	if err != nil {
		return err
	}
	p.file, p.parking, err = handToGo(p.epfd)
	if err != nil {
		return err
	}
	if err := p.bell.open(); err != nil {
		return err
	}
	timerfd, err := sys("timerfd_create", func() (int, error) {
		return unix.TimerfdCreate(unix.CLOCK_MONOTONIC, unix.TFD_NONBLOCK|unix.TFD_CLOEXEC)
	})
	if err != nil {
		return err
	}
	p.timerfd = timerfd // It is edge-triggered, so it never has to be read.
	return p.control(unix.EPOLL_CTL_ADD, timerfd, token{slot: timerSlot}, unix.EPOLLIN|unix.EPOLLET)
}

// handToGo puts fd in Go's poller. The file owns fd, even after an error.
func handToGo(fd int) (*os.File, syscall.RawConn, error) {
	// os.NewFile hands over only a non-blocking descriptor, and keeps quiet if that fails. Setting
	// a deadline finds out.
	unix.SetNonblock(fd, true)
	file := os.NewFile(uintptr(fd), "poller")
	if err := file.SetDeadline(time.Time{}); err != nil {
		return file, nil, err
	}
	parking, err := file.SyscallConn()
	return file, parking, err
}

func (p *poller) close() {
	if p.timerfd >= 0 {
		closeFD(p.timerfd)
	}
	p.file.Close()
	p.bell.file.Close()
}

func (p *poller) update(fd int, t token, from, to Events) error {
	op := unix.EPOLL_CTL_MOD
	switch {
	case from == 0:
		op = unix.EPOLL_CTL_ADD
	case to == 0:
		op = unix.EPOLL_CTL_DEL
	}
	var mask uint32
	if to&Readable != 0 {
		mask |= unix.EPOLLIN
	}
	if to&Writable != 0 {
		mask |= unix.EPOLLOUT
	}
	return p.control(op, fd, t, mask)
}

func (p *poller) control(op, fd int, t token, mask uint32) error {
	ev := unix.EpollEvent{Events: mask, Fd: t.slot, Pad: t.generation}
	_, err := sys("epoll_ctl", func() (int, error) { return rawEpollCtl(p.epfd, op, fd, &ev) })
	return err
}

// wake sets a read deadline that has passed, which makes the parked loop runnable with no
// system call. Writing to an eventfd takes 1.6 times as long (benchmark: task).
func (p *poller) wake() {
	sysDo("wake", func() error { return p.file.SetReadDeadline(time.Unix(1, 0)) })
}

func (p *poller) wait() ([]event, error) {
	switch err := p.parking.Read(p.attemptFunc); err {
	case nil:
	case os.ErrDeadlineExceeded:
		// The scheduler runs a woken goroutine ahead of all others. The loop goes to the back
		// of the queue, so that other goroutines can add to its work first (benchmark:
		// writers). A loop that is locked to its thread wakes slowly enough without this.
		if !p.ownThread {
			runtime.Gosched()
		}
		return nil, p.file.SetReadDeadline(time.Time{})
	default:
		return nil, err
	}
	events := p.events[:0]
	for _, ev := range p.raw[:p.n] {
		if ev.Fd == timerSlot {
			p.armed = never
		} else {
			ready := readiness(ev.Events, unix.EPOLLIN, unix.EPOLLOUT, unix.EPOLLHUP, unix.EPOLLERR)
			events = append(events, event{token{ev.Fd, ev.Pad}, ready})
		}
	}
	return events, p.err
}

// attempt is called by Go's poller, which parks the goroutine if it returns false and calls it
// again when the epoll descriptor has a new event.
func (p *poller) attempt(uintptr) (done bool) {
	p.n, p.err = sys("epoll_pwait", func() (int, error) { return rawEpollPoll(p.epfd, p.raw[:]) })
	if p.n > 0 || p.err != nil {
		return true
	}
	until, ok := p.maySleep()
	if ok && until < p.armed { // a timerfd set too early costs only an empty turn
		value := unix.ItimerSpec{Value: unix.NsecToTimespec(int64(timeUntil(until)))}
		_, p.err = sys("timerfd_settime", func() (int, error) { return rawTimerfdSettime(p.timerfd, 0, &value) })
		p.armed = until
	}
	return !ok || p.err != nil
}

// yield parks the loop and wakes it at once, so that goroutines waiting on the network can run.
// runtime.Gosched is not enough: the scheduler polls the network only when it has nothing to
// run, and after Gosched it still has the loop.
func (p *poller) yield() { p.bell.parking.Read(p.bell.ring) }

// A bell is an eventfd that the loop signals and then waits for. It is separate from the epoll
// descriptor because, under gVisor, a busy epoll descriptor raises no new edge-triggered event.
type bell struct {
	file    *os.File
	parking syscall.RawConn
	ring    func(fd uintptr) (heard bool)
}

func (b *bell) open() error {
	fd, err := sys("eventfd", func() (int, error) { return unix.Eventfd(0, unix.EFD_NONBLOCK|unix.EFD_CLOEXEC) })
	if err != nil {
		return err
	}
	rung := false
	b.ring = func(uintptr) bool {
		rung = !rung
		if rung {
			var one [8]byte
			binary.NativeEndian.PutUint64(one[:], 1)
			sys("wake", func() (int, error) { return rawWrite(fd, one[:]) }) // An eventfd holds 2^64 signals.
		}
		return !rung
	}
	b.file, b.parking, err = handToGo(fd)
	return err
}
