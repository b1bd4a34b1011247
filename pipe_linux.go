//go:build !reactor_poll

package reactor

import (
	"errors"
	"math/bits"

	"golang.org/x/sys/unix"
)

// A pipe is what splice(2) needs between two sockets. It is made on first use, and
// is empty between uses. The zero value is ready.
type pipe struct {
	fds         [2]int
	size        int // the most that has been asked of the kernel
	open        bool
	unsupported bool // The kernel or a sandbox refuses splice.
}

// pipeSize is the most that Linux lets anyone ask for, by default.
const pipeSize = 1 << 20

// takesSplices reports whether a pipe may be emptied into s. gVisor's TCP sends wrong bytes
// after the first 64 KiB of a splice. It is recognised by its failure to report unacknowledged
// output.
func (s socket) takesSplices() bool {
	_, known := s.unacked()
	return known
}

// fill moves up to n bytes from s. It returns 0 and nil if s has nothing to splice, or if no
// pipe can be made.
func (p *pipe) fill(s socket, n int, exposed bool) (int, error) {
	if !p.open && !p.unsupported {
		p.open = sysDo("pipe", func() error { return unix.Pipe2(p.fds[:], unix.O_NONBLOCK|unix.O_CLOEXEC) }) == nil
		p.size = 0
	}
	if !p.open || p.unsupported {
		return 0, nil
	}
	p.grow(n)
	n, err := p.splice(int(s), p.fds[1], n, exposed)
	raceAcquire()
	if err == errWouldBlock {
		return 0, nil
	}
	return n, err
}

// grow makes the pipe as large as it can be without passing n bytes. A pipe's capacity counts
// against a quota that all of the user's processes share, even while it is empty: see pipe(7).
func (p *pipe) grow(n int) {
	size := 1 << (bits.Len(uint(max(n, readSize))) - 1) // The kernel would round up to a power of two.
	if size > p.size {
		p.size = size
		unix.FcntlInt(uintptr(p.fds[0]), unix.F_SETPIPE_SZ, size) // If this is refused, a smaller pipe works too.
	}
}

// emptyInto is send for the n bytes in the pipe.
func (p *pipe) emptyInto(s socket, n int, exposed bool) (int, error) {
	raceRelease()
	return p.splice(p.fds[0], int(s), n, exposed)
}

// splice has no flag that keeps a socket from blocking. So it is a raw call only if
// no other code has had the socket, and could have cleared O_NONBLOCK.
func (p *pipe) splice(from, to, n int, exposed bool) (int, error) {
	call := rawSplice
	if exposed {
		call = splice
	}
	n, err := sys("splice", func() (int, error) {
		return call(from, nil, to, nil, injectedLength("splice", n), unix.SPLICE_F_NONBLOCK)
	})
	if err != nil && (errors.Is(err, errors.ErrUnsupported) || errors.Is(err, unix.EINVAL) || errors.Is(err, unix.EPERM)) {
		p.unsupported = true
		return 0, nil
	}
	return n, err
}

// read returns the part of space that it filled. The pipe must not be empty.
func (p *pipe) read(space []byte) ([]byte, error) {
	n, err := sys("read", func() (int, error) { return unix.Read(p.fds[0], space) })
	return space[:n], err
}

// close drops what the pipe holds. The next use makes another.
func (p *pipe) close() {
	if p.open {
		closeFD(p.fds[0])
		closeFD(p.fds[1])
		p.open = false
	}
}
