//go:build unix && !aix && !solaris && (!linux || reactor_poll)

package reactor

import (
	"errors"
	"fmt"
	"net"
	"os"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// The portable poller: poll(2), a pipe for wake-ups and the poll timeout for
// timers. A turn costs time in proportion to the descriptors watched.
type poller struct {
	// Fixed.
	pipe     [2]int
	maySleep sleepFunc

	// inKernel is held during poll(2), which keeps its descriptors open.
	inKernel sync.Mutex

	mu      sync.Mutex // guards watched
	watched map[int]event

	// Loop only.
	fds    []unix.PollFd
	tokens []token
	events []event
}

func newPoller(maySleep sleepFunc, _ bool) (*poller, error) {
	p := &poller{maySleep: maySleep, watched: make(map[int]event)}
	err := sysDo("pipe", func() error {
		return newFDs(p.pipe[:], func() error { return unix.Pipe(p.pipe[:]) })
	})
	if err != nil {
		return nil, err
	}
	return p, nil
}

func (p *poller) close() {
	closeFD(p.pipe[0])
	closeFD(p.pipe[1])
}

func (p *poller) update(fd int, t token, from, to Events) error {
	if err := p.record(fd, t, from, to); err != nil {
		return err
	}
	// A poll under way has the old set. End it, and wait for that, so that the
	// caller's close of fd takes effect at once.
	if !p.inKernel.TryLock() {
		p.wake()
		p.inKernel.Lock()
	}
	p.inKernel.Unlock()
	return nil
}

func (p *poller) record(fd int, t token, from, to Events) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	if from == 0 {
		if _, ok := p.watched[fd]; ok {
			return os.NewSyscallError("poll", unix.EEXIST)
		}
		if _, err := sys("fcntl", func() (int, error) { return unix.FcntlInt(uintptr(fd), unix.F_GETFD, 0) }); err != nil {
			return err
		}
	}
	if to == 0 {
		delete(p.watched, fd)
	} else {
		p.watched[fd] = event{t, to}
	}
	return nil
}

func (p *poller) wake() {
	sys("wake", func() (int, error) { return unix.Write(p.pipe[1], []byte{0}) }) // a full pipe wakes just as well
}

// yield has nothing to add to runtime.Gosched: poll(2) is an ordinary system call, during which the
// scheduler can run others.
func (p *poller) yield() {}

func (p *poller) wait() ([]event, error) {
	p.events = p.events[:0]
	n, err := p.poll(0)
	if n == 0 && err == nil {
		if until, ok := p.maySleep(); ok {
			_, err = p.poll(until)
		}
	}
	return p.events, err
}

func (p *poller) poll(until int64) (int, error) {
	p.inKernel.Lock()
	defer p.inKernel.Unlock()
	p.collect()
	n, err := sys("poll", func() (int, error) {
		timeout := -1
		if until != never {
			timeout = int((timeUntil(until) + time.Millisecond - 2) / time.Millisecond) // rounded up; 0 if past
		}
		return unix.Poll(p.fds, timeout)
	})
	if n == 0 {
		return 0, err
	}
	for i, t := range p.tokens {
		if mask := uint32(p.fds[i].Revents); mask != 0 {
			ready := readiness(mask, unix.POLLIN, unix.POLLOUT, unix.POLLHUP, unix.POLLERR|unix.POLLNVAL)
			p.events = append(p.events, event{t, ready})
		}
	}
	if p.fds[len(p.tokens)].Revents != 0 {
		var wakeUps [64]byte
		unix.Read(p.pipe[0], wakeUps[:])
	}
	return n, nil
}

// collect lists the watched descriptors and, last, the pipe.
func (p *poller) collect() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.fds, p.tokens = p.fds[:0], p.tokens[:0]
	for fd, w := range p.watched {
		entry := unix.PollFd{Fd: int32(fd)}
		if w.ready&Readable != 0 {
			entry.Events |= unix.POLLIN
		}
		if w.ready&Writable != 0 {
			entry.Events |= unix.POLLOUT
		}
		p.fds, p.tokens = append(p.fds, entry), append(p.tokens, w.token)
	}
	p.fds = append(p.fds, unix.PollFd{Fd: int32(p.pipe[0]), Events: unix.POLLIN})
}

// The socket calls that go with the poll(2) poller: only what every Unix has. A write to a closed
// peer raises SIGPIPE, which the Go runtime ignores.

const (
	optionsAreInherited = false

	errNoNetwork = unix.ENOTCONN // stands in for Linux's ENONET
)

func (s socket) recvOnce(p []byte) (int, error) { return unix.Read(int(s), p) }
func (s socket) sendOnce(p []byte) (int, error) { return unix.Write(int(s), p) }

func (s socket) sendVector(vec [][]byte) (int, error) {
	if size := injectedLength("send", maxIO); size <= len(vec[0]) {
		return s.send(vec[0][:size])
	}
	raceRelease()
	return sys("send", func() (int, error) { return unix.SendmsgBuffers(int(s), vec, nil, nil, 0) })
}

func (s socket) sendFile(int, int64, int) (int, error) { return 0, errors.ErrUnsupported }

// newFDs calls create and makes the descriptors it returns non-blocking and
// close-on-exec, before a child process can inherit them.
func newFDs(fds []int, create func() error) error {
	syscall.ForkLock.RLock()
	defer syscall.ForkLock.RUnlock()
	if err := create(); err != nil {
		return err
	}
	for _, fd := range fds {
		unix.CloseOnExec(fd)
		unix.SetNonblock(fd, true) // fails only for a bad descriptor
	}
	return nil
}

func newStreamSocket(family int) (int, error) {
	var fd [1]int
	err := newFDs(fd[:], func() (err error) {
		fd[0], err = unix.Socket(family, unix.SOCK_STREAM, 0)
		return err
	})
	return fd[0], err
}

func (s socket) closeQuickly() { s.close() }

func (s socket) acceptOnce(shared bool) (int, net.Addr, error) {
	var fd [1]int
	var peer unix.Sockaddr
	err := newFDs(fd[:], func() (err error) {
		fd[0], peer, err = unix.Accept(int(s))
		return err
	})
	return fd[0], streamAddr(peer), err
}

// setKeepAlive leaves the options' names, which differ by system, to package net.
func (s socket) setKeepAlive(period time.Duration) error {
	nc, err := s.netConn()
	if err != nil {
		return err
	}
	defer nc.Close()
	return nc.(*net.TCPConn).SetKeepAliveConfig(net.KeepAliveConfig{Enable: period > 0, Idle: period, Interval: period})
}

// Each system has its own way to learn and set a datagram's local address, so here that is left to
// the socket.
func (s socket) askDestinations(bool) error { return nil }

type batchSpace struct{}

func (s socket) recvBatch(batch []datagram, _ *batchSpace) (int, error) {
	for i := range batch {
		var from unix.Sockaddr
		data := batch[i].data[:cap(batch[i].data)]
		n, err := sys("recvfrom", func() (n int, err error) {
			n, from, err = unix.Recvfrom(int(s), data, unix.MSG_DONTWAIT)
			return n, err
		})
		if err != nil {
			return i, err
		}
		raceAcquire()
		batch[i] = datagram{data: data[:n], peer: addrPort(from)}
	}
	return len(batch), nil
}

func (s socket) sendBatch(batch []datagram, ipv6 bool) (int, error) {
	ip, port := batch[0].peer.Addr(), int(batch[0].peer.Port())
	var to unix.Sockaddr
	switch {
	case batch[0].from.IsValid():
		return 0, fmt.Errorf("choosing the source address: %w", errors.ErrUnsupported)
	case !ip.IsValid():
	case ipv6:
		to = &unix.SockaddrInet6{Addr: ip.As16(), Port: port, ZoneId: zoneIndex(ip.Zone())}
	default:
		to = &unix.SockaddrInet4{Addr: ip.As4(), Port: port}
	}
	raceRelease()
	return sys("sendto", func() (int, error) { return 1, unix.Sendto(int(s), batch[0].data, unix.MSG_DONTWAIT, to) })
}

// Without splice(2) a pipe is never filled, and a relay copies.
type pipe struct{}

const pipeSize = 0

func (socket) takesSplices() bool { return false }

func (*pipe) fill(socket, int, bool) (int, error)      { return 0, nil }
func (*pipe) emptyInto(socket, int, bool) (int, error) { return 0, errors.ErrUnsupported }
func (*pipe) read([]byte) ([]byte, error)              { return nil, errors.ErrUnsupported }
func (*pipe) close()                                   {}
