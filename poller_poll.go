//go:build unix && !aix && !solaris && (!linux || reactor_poll)

package reactor

import (
	"os"
	"sync"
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

// yield has nothing to add to runtime.Gosched: poll(2) is an ordinary system
// call, during which the scheduler can run others.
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
