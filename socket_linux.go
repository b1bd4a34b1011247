//go:build !reactor_poll

package reactor

import (
	"encoding/binary"
	"errors"
	"math/bits"
	"net"
	"net/netip"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

const (
	// Accepted sockets inherit TCP_NODELAY and keep-alive from their listener.
	optionsAreInherited = true

	errNoNetwork = unix.ENONET

	// A raw call must not block, even if another holder of the socket clears
	// O_NONBLOCK.
	recvFlags = unix.MSG_DONTWAIT
	sendFlags = unix.MSG_DONTWAIT | unix.MSG_NOSIGNAL
)

// recvfrom and sendto are cheaper than read and write: they skip the file layer.

func (s socket) recvOnce(p []byte) (int, error) { return rawRecv(int(s), p, recvFlags) }
func (s socket) sendOnce(p []byte) (int, error) { return rawSend(int(s), p, sendFlags) }

// sendVector is send for up to maxVector slices.
func (s socket) sendVector(vec [][]byte) (int, error) {
	var iov [maxVector]unix.Iovec
	n := 0
	for room := injectedLength("send", maxIO); n < len(vec) && room > 0; n++ {
		size := min(len(vec[n]), room)
		iov[n].Base = &vec[n][0]
		iov[n].SetLen(size)
		room -= size
	}
	msg := unix.Msghdr{Iov: &iov[0]}
	msg.SetIovlen(n)
	raceRelease()
	return sys("send", func() (int, error) { return rawSendmsg(int(s), &msg, sendFlags) })
}

// sendFile is send for n bytes of a file; it returns 0 at the file's end. It may wait for the disk,
// so it is not a raw call.
func (s socket) sendFile(fd int, offset int64, n int) (int, error) {
	raceRelease()
	n, err := sys("sendfile", func() (int, error) { return unix.Sendfile(int(s), fd, &offset, injectedLength("sendfile", n)) })
	if errors.Is(err, unix.EINVAL) { // That is how it refuses a file.
		return 0, errors.ErrUnsupported
	}
	return n, err
}

func newStreamSocket(family int) (int, error) {
	return unix.Socket(family, unix.SOCK_STREAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
}

// closeQuickly is close for a socket that is known not to linger.
func (s socket) closeQuickly() { rawClose(int(s)) }

func (s socket) acceptOnce(shared bool) (fd int, _ net.Addr, err error) {
	const flags = unix.SOCK_NONBLOCK | unix.SOCK_CLOEXEC
	var sa unix.RawSockaddrAny
	size := uint32(unix.SizeofSockaddrAny)
	if shared {
		fd, err = accept4(int(s), &sa, &size, flags)
	} else {
		fd, err = rawAccept4(int(s), &sa, &size, flags)
	}
	if err != nil {
		return 0, nil, err
	}
	if sa.Addr.Family == unix.AF_UNIX {
		peer, err := unix.Getpeername(fd) // unlike TCP's, it works after the peer has gone
		if err != nil {
			peer = &unix.SockaddrUnix{}
		}
		return fd, streamAddr(peer), nil
	}
	return fd, net.TCPAddrFromAddrPort((*rawAddr)(unsafe.Pointer(&sa)).decode()), nil
}

// setKeepAlive turns probes off if period is 0.
func (s socket) setKeepAlive(period time.Duration) error {
	if period == 0 {
		return s.setOption(unix.SOL_SOCKET, unix.SO_KEEPALIVE, 0)
	}
	seconds := int((period + time.Second - 1) / time.Second)
	return errors.Join(
		s.setOption(unix.IPPROTO_TCP, unix.TCP_KEEPIDLE, seconds),
		s.setOption(unix.IPPROTO_TCP, unix.TCP_KEEPINTVL, seconds),
		s.setOption(unix.SOL_SOCKET, unix.SO_KEEPALIVE, 1))
}

// askDestinations has the kernel say which address each datagram came to. Only the
// IPv4 option tells a dual-stack socket where to answer a broadcast from.
func (s socket) askDestinations(ipv6 bool) error {
	err := s.setOption(unix.IPPROTO_IP, unix.IP_PKTINFO, 1)
	if ipv6 {
		err = errors.Join(err, s.setOption(unix.IPPROTO_IPV6, unix.IPV6_RECVPKTINFO, 1))
		// Without this, a reply cannot leave from an address that is local only by a route.
		s.setOption(unix.IPPROTO_IPV6, unix.IPV6_FREEBIND, 1) // Linux before 4.15 and gVisor lack it.
	}
	return err
}

// A batchSpace is what the kernel needs, beside the data, to receive a batch.
type batchSpace struct {
	msgs  [maxBatch]mmsghdr
	iov   [maxBatch]unix.Iovec
	addrs [maxBatch]rawAddr

	// There is room for what else a socket's owner may have asked for, timestamps say.
	controls [maxBatch][256 / 8]uint64
}

// recvBatch fills the first n of up to maxBatch datagrams.
func (s socket) recvBatch(batch []datagram, space *batchSpace) (n int, err error) {
	for i := range batch {
		iov, msg := &space.iov[i], &space.msgs[i].Msghdr
		iov.Base = unsafe.SliceData(batch[i].data)
		iov.SetLen(cap(batch[i].data))
		msg.Name, msg.Namelen = (*byte)(unsafe.Pointer(&space.addrs[i])), unix.SizeofSockaddrInet6
		msg.Iov, msg.Iovlen, msg.Control = iov, 1, (*byte)(unsafe.Pointer(&space.controls[i]))
		msg.SetControllen(int(unsafe.Sizeof(space.controls[i])))
	}
	n, err = sys("recvmmsg", func() (int, error) { return rawRecvmmsg(int(s), space.msgs[:len(batch)], recvFlags) })
	raceAcquire()
	for i := range n {
		msg := &space.msgs[i]
		batch[i] = datagram{data: batch[i].data[:msg.n], peer: space.addrs[i].decode()}
		batch[i].readControls(unsafe.Slice(msg.Control, msg.Controllen))
	}
	return n, err
}

func (d *datagram) readControls(controls []byte) {
	for len(controls) >= unix.SizeofCmsghdr {
		header, data, rest, err := unix.ParseOneSocketControlMessage(controls)
		controls = rest
		switch {
		case err != nil:
			return
		case header.Level == unix.IPPROTO_IP && header.Type == unix.IP_PKTINFO && len(data) >= unix.SizeofInet4Pktinfo:
			info := (*unix.Inet4Pktinfo)(unsafe.Pointer(&data[0]))
			d.to, d.from = netip.AddrFrom4(info.Addr), netip.AddrFrom4(info.Spec_dst)
			if d.from.IsUnspecified() {
				d.from = d.to // It came before the kernel was asked.
			}
			return
		case header.Level == unix.IPPROTO_IPV6 && header.Type == unix.IPV6_PKTINFO && len(data) >= unix.SizeofInet6Pktinfo:
			info := (*unix.Inet6Pktinfo)(unsafe.Pointer(&data[0]))
			d.to = addr6(info.Addr, 0)
			if d.to.Is6() && (d.to.IsLinkLocalUnicast() || d.to.IsLinkLocalMulticast()) {
				d.to = addr6(info.Addr, info.Ifindex)
			}
			d.from = d.to
		}
	}
}

// A sourceControl is a control message that sets the source of a datagram.
type sourceControl struct {
	header unix.Cmsghdr
	info   unix.Inet6Pktinfo // or, overlaid on it, an Inet4Pktinfo
}

func (c *sourceControl) encode(from netip.Addr) (size int) {
	size = unix.CmsgLen(unix.SizeofInet6Pktinfo)
	if from.Is4() {
		c.header.Level, c.header.Type, size = unix.IPPROTO_IP, unix.IP_PKTINFO, unix.CmsgLen(unix.SizeofInet4Pktinfo)
		(*unix.Inet4Pktinfo)(unsafe.Pointer(&c.info)).Spec_dst = from.As4()
	} else {
		c.header.Level, c.header.Type = unix.IPPROTO_IPV6, unix.IPV6_PKTINFO
		c.info = unix.Inet6Pktinfo{Addr: from.As16(), Ifindex: zoneIndex(from.Zone())}
	}
	c.header.SetLen(size)
	return size
}

// sendBatch sends the first n of up to maxBatch datagrams. An error is about the first.
func (s socket) sendBatch(batch []datagram, ipv6 bool) (n int, err error) {
	var (
		msgs     [maxBatch]mmsghdr
		iov      [maxBatch]unix.Iovec
		addrs    [maxBatch]rawAddr
		controls [maxBatch]sourceControl
	)
	for i := range batch {
		d, msg := &batch[i], &msgs[i].Msghdr
		iov[i].Base = unsafe.SliceData(d.data)
		iov[i].SetLen(len(d.data))
		msgs[i].Iov, msgs[i].Iovlen = &iov[i], 1
		if d.peer.IsValid() {
			msgs[i].Name, msg.Namelen = (*byte)(unsafe.Pointer(&addrs[i])), addrs[i].encode(d.peer, ipv6)
		}
		if d.from.IsValid() {
			msgs[i].Control = (*byte)(unsafe.Pointer(&controls[i]))
			msg.SetControllen(controls[i].encode(d.from))
		}
	}
	raceRelease()
	return sys("sendmmsg", func() (int, error) {
		return rawSendmmsg(int(s), msgs[:injectedLength("sendmmsg", len(batch))], sendFlags)
	})
}

// A rawAddr is a sockaddr_in6 or, overlaid on it, a sockaddr_in.
type rawAddr unix.RawSockaddrInet6

func (a *rawAddr) port() []byte { return (*[2]byte)(unsafe.Pointer(&a.Port))[:] }
func (a *rawAddr) ip4() *[4]byte {
	return &(*unix.RawSockaddrInet4)(unsafe.Pointer(a)).Addr
}

func (a *rawAddr) decode() netip.AddrPort {
	port := binary.BigEndian.Uint16(a.port())
	if a.Family == unix.AF_INET {
		return netip.AddrPortFrom(netip.AddrFrom4(*a.ip4()), port)
	}
	return netip.AddrPortFrom(addr6(a.Addr, a.Scope_id), port)
}

func (a *rawAddr) encode(to netip.AddrPort, ipv6 bool) (size uint32) {
	binary.BigEndian.PutUint16(a.port(), to.Port())
	if !ipv6 {
		a.Family, *a.ip4() = unix.AF_INET, to.Addr().As4()
		return unix.SizeofSockaddrInet4
	}
	a.Family, a.Addr, a.Scope_id = unix.AF_INET6, to.Addr().As16(), zoneIndex(to.Addr().Zone())
	return unix.SizeofSockaddrInet6
}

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

// The calls made for every message or connection. None can block, so they skip the scheduler's
// bookkeeping, which would also wake its monitor thread. Every Linux port has these calls,
// which is not true of epoll_wait, for example.

//sysnb rawRecv(fd int, p []byte, flags int) = SYS_RECVFROM
//sysnb rawSend(fd int, p []byte, flags int) = SYS_SENDTO
//sysnb rawSendmsg(fd int, msg *unix.Msghdr, flags int) = SYS_SENDMSG
//sysnb rawRecvmmsg(fd int, msgs []mmsghdr, flags int) = SYS_RECVMMSG
//sysnb rawSendmmsg(fd int, msgs []mmsghdr, flags int) = SYS_SENDMMSG
//sysnb rawEpollCtl(epfd int, op int, fd int, event *unix.EpollEvent) = SYS_EPOLL_CTL
//sysnb rawEpollPoll(epfd int, events []unix.EpollEvent) = SYS_EPOLL_PWAIT
//sysnb rawTimerfdSettime(fd int, flags int, value *unix.ItimerSpec) = SYS_TIMERFD_SETTIME
//sysnb rawWrite(fd int, p []byte) = SYS_WRITE

// These can block if someone else has had the socket: accept4 and splice if
// O_NONBLOCK was cleared, close if SO_LINGER was set. In a raw call that would stop the
// collector, and with it the whole process. Other sockets get the raw calls, which save 6%
// (benchmark: churn).

//sys accept4(fd int, addr *unix.RawSockaddrAny, size *uint32, flags int) = SYS_ACCEPT4
//sysnb rawAccept4(fd int, addr *unix.RawSockaddrAny, size *uint32, flags int) = SYS_ACCEPT4
//sys splice(from int, fromOffset *int64, to int, toOffset *int64, n int, flags int) = SYS_SPLICE
//sysnb rawSplice(from int, fromOffset *int64, to int, toOffset *int64, n int, flags int) = SYS_SPLICE
//sysnb rawClose(fd int) = SYS_CLOSE

type mmsghdr struct {
	unix.Msghdr
	n uint32
}
