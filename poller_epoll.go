//go:build linux && !reactor_poll

package reactor

import (
	"encoding/binary"
	"os"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// The poller never blocks in epoll_wait, where it would sit on a thread and its
// P while goroutines wait for them. It polls with no timeout and, to sleep,
// parks on the epoll descriptor in Go's own poller.
type poller struct {
	// Fixed.
	epfd, eventfd, timerfd int
	file                   *os.File // owns epfd
	parking                syscall.RawConn
	maySleep               sleepFunc
	attemptFunc            func(uintptr) bool // p.attempt, made once

	// Loop only.
	armed  int64 // when the timerfd fires
	yield  bool
	n      int
	err    error
	raw    [maxEvents]unix.EpollEvent
	events [maxEvents]event
}

// maxEvents bounds the I/O of one turn. The rest come first in the next.
const maxEvents = 128

const wakeSlot, timerSlot = -1, -2

func newPoller(maySleep sleepFunc) (*poller, error) {
	p := &poller{eventfd: -1, timerfd: -1, armed: never, maySleep: maySleep}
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
	// os.NewFile hands only a non-blocking descriptor to Go's poller, and keeps
	// quiet if that fails; setting a deadline finds out.
	unix.SetNonblock(p.epfd, true)
	p.file = os.NewFile(uintptr(p.epfd), "epoll")
	if err := p.file.SetDeadline(time.Time{}); err != nil {
		return err
	}
	if p.parking, err = p.file.SyscallConn(); err != nil {
		return err
	}
	err = p.openSignal(&p.eventfd, wakeSlot, "eventfd", func() (int, error) {
		return unix.Eventfd(0, unix.EFD_NONBLOCK|unix.EFD_CLOEXEC)
	})
	if err != nil {
		return err
	}
	return p.openSignal(&p.timerfd, timerSlot, "timerfd_create", func() (int, error) {
		return unix.TimerfdCreate(unix.CLOCK_MONOTONIC, unix.TFD_NONBLOCK|unix.TFD_CLOEXEC)
	})
}

// openSignal adds a descriptor whose only job is to end a sleep. It is
// edge-triggered, so it never has to be read.
func (p *poller) openSignal(fd *int, slot int32, call string, create func() (int, error)) error {
	created, err := sys(call, create)
	if err != nil {
		return err
	}
	*fd = created
	return p.control(unix.EPOLL_CTL_ADD, created, token{slot: slot}, unix.EPOLLIN|unix.EPOLLET)
}

func (p *poller) close() {
	for _, fd := range [...]int{p.eventfd, p.timerfd} {
		if fd >= 0 {
			closeFD(fd)
		}
	}
	p.file.Close()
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

func (p *poller) wake() {
	var one [8]byte
	binary.NativeEndian.PutUint64(one[:], 1)
	sys("wake", func() (int, error) { return rawWrite(p.eventfd, one[:]) }) // cannot fail: 2^64 wake-ups are far off
}

func (p *poller) wait(yield bool) ([]event, error) {
	p.yield = yield
	if err := p.parking.Read(p.attemptFunc); err != nil {
		return nil, err
	}
	events := p.events[:0]
	for _, ev := range p.raw[:p.n] {
		switch ev.Fd {
		case wakeSlot:
		case timerSlot:
			p.armed = never
		default:
			ready := readiness(ev.Events, unix.EPOLLIN, unix.EPOLLOUT, unix.EPOLLHUP, unix.EPOLLERR)
			events = append(events, event{token{ev.Fd, ev.Pad}, ready})
		}
	}
	return events, p.err
}

// attempt is called by Go's poller, which parks the goroutine if it returns
// false and calls it again when the epoll descriptor has a new event.
func (p *poller) attempt(uintptr) (done bool) {
	if p.yield {
		// A sleep that is over at once. runtime.Gosched would get us back before
		// the scheduler had looked for goroutines that wait on the network.
		p.yield = false
		p.wake()
		return false
	}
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
