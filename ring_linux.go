//go:build !reactor_poll

package reactor

import (
	"cmp"
	"errors"
	"os"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"
)

// A ring is an io_uring that does one thing: many sends in one system call. Each
// has MSG_DONTWAIT, so it is complete when the call returns, and the kernel keeps
// no buffer of ours. The structures are those of <linux/io_uring.h>.
type ring struct {
	fd          int
	queues      []byte // both rings, mapped
	entries     []byte // the submissions, mapped
	params      ringParams
	submissions []submission
	completions []completion
}

type ringParams struct {
	sqEntries, cqEntries, flags uint32
	_                           [7]uint32
	sq                          struct{ head, tail, mask, entries, flags, dropped, array, _, _, _ uint32 }
	cq                          struct{ head, tail, mask, entries, overflow, cqes, flags, _, _, _ uint32 }
}

type submission struct {
	opcode, _   uint8
	_           uint16
	fd          int32
	_, address  uint64
	size, flags uint32
	index       uint64
	_           [3]uint64
}

type completion struct {
	index  uint64
	result int32
	_      uint32
}

const (
	ringSubmitAll = 1 << 7 // IORING_SETUP_SUBMIT_ALL, which Linux before 5.18 refuses
	ringGetEvents = 1      // IORING_ENTER_GETEVENTS
	ringOpSend    = 26     // IORING_OP_SEND
	ringEntriesAt = 0x10000000
)

func newRing() (_ *ring, err error) {
	r := &ring{params: ringParams{flags: ringSubmitAll}}
	p := &r.params
	if r.fd, err = sys("io_uring_setup", func() (int, error) { return ioUringSetup(sendsAtOnce, p) }); err != nil {
		return nil, err
	}
	const access, flags = unix.PROT_READ | unix.PROT_WRITE, unix.MAP_SHARED | unix.MAP_POPULATE
	size := max(p.sq.array+4*p.sqEntries, p.cq.cqes+uint32(unsafe.Sizeof(completion{}))*p.cqEntries)
	if r.queues, err = unix.Mmap(r.fd, 0, int(size), access, flags); err == nil {
		r.entries, err = unix.Mmap(r.fd, ringEntriesAt, int(unsafe.Sizeof(submission{}))*int(p.sqEntries), access, flags)
	}
	if err != nil {
		r.close()
		return nil, os.NewSyscallError("mmap", err)
	}
	r.submissions = unsafe.Slice((*submission)(unsafe.Pointer(&r.entries[0])), p.sqEntries)
	r.completions = unsafe.Slice((*completion)(unsafe.Pointer(&r.queues[p.cq.cqes])), p.cqEntries)
	for i := range p.sqEntries {
		r.word(p.sq.array + 4*i).Store(i)
	}
	return r, nil
}

func (r *ring) word(offset uint32) *atomic.Uint32 {
	return (*atomic.Uint32)(unsafe.Pointer(&r.queues[offset]))
}

func (r *ring) close() {
	unix.Munmap(r.queues)
	unix.Munmap(r.entries)
	closeFD(r.fd)
}

// send does up to sendsAtOnce sends, whose data is on the heap, and gives each its
// result. After an error only the first done were tried, and the ring must be closed.
func (r *ring) send(batch []batchedSend) (done int, err error) {
	p := &r.params
	tail := r.word(p.sq.tail).Load()
	for i, s := range batch {
		r.submissions[(tail+uint32(i))%p.sqEntries] = submission{
			opcode: ringOpSend, fd: int32(s.sock), index: uint64(i), flags: sendFlags,
			address: uint64(uintptr(unsafe.Pointer(&s.data[0]))), size: uint32(injectedLength("send", len(s.data))),
		}
	}
	r.word(p.sq.tail).Store(tail + uint32(len(batch)))
	raceRelease()
	done, err = sys("io_uring_enter", func() (int, error) { return rawIoUringEnter(r.fd, len(batch), 0, 0) })
	head := r.word(p.cq.head).Load()
	for r.word(p.cq.tail).Load()-head < uint32(done) { // No kernel is known to need this.
		ioUringEnter(r.fd, 0, done, ringGetEvents)
	}
	for i := range uint32(done) {
		c := r.completions[(head+i)%p.cqEntries]
		s := &batch[c.index]
		if s.sent, s.err = max(int(c.result), 0), nil; c.result == -int32(unix.EAGAIN) || c.result == -int32(unix.EINTR) {
			s.err = errWouldBlock
		} else if c.result < 0 {
			s.err = os.NewSyscallError("send", unix.Errno(-c.result))
		}
	}
	r.word(p.cq.head).Store(head + uint32(done))
	if done < len(batch) {
		err = cmp.Or(err, errors.New("io_uring_enter: not every send was taken"))
	}
	return done, err
}
