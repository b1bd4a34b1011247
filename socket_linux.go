//go:build !reactor_poll

package reactor

import (
	"encoding/binary"
	"errors"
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

// sendFile is send for n bytes of a file; it returns 0 at the file's end. It
// may wait for the disk, so it is not a raw call.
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

// waiting returns how many connections a TCP listener holds. That is cheaper than
// an accept that finds none, for which the kernel first makes a socket.
func (s socket) waiting() (n int, known bool) {
	var info unix.TCPInfo
	size := uint32(unsafe.Offsetof(info.Sacked))
	_, err := rawGetsockopt(int(s), unix.IPPROTO_TCP, unix.TCP_INFO, &info, &size)
	return int(info.Unacked), err == nil && info.Unacked > 0
}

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

// recvBatch fills the first n of up to maxBatch datagrams.
func (s socket) recvBatch(batch []datagram) (n int, err error) {
	var (
		msgs  [maxBatch]mmsghdr
		iov   [maxBatch]unix.Iovec
		addrs [maxBatch]rawAddr
	)
	for i, d := range batch {
		iov[i].Base = unsafe.SliceData(d.data)
		iov[i].SetLen(cap(d.data))
		msgs[i].Msghdr = unix.Msghdr{Name: (*byte)(unsafe.Pointer(&addrs[i])), Namelen: unix.SizeofSockaddrInet6, Iov: &iov[i], Iovlen: 1}
	}
	n, err = sys("recvmmsg", func() (int, error) { return rawRecvmmsg(int(s), msgs[:len(batch)], recvFlags) })
	raceAcquire()
	for i := range n {
		batch[i] = datagram{batch[i].data[:msgs[i].n], addrs[i].decode()}
	}
	return n, err
}

// sendBatch sends the first n of up to maxBatch datagrams. An error is about
// the first.
func (s socket) sendBatch(batch []datagram, ipv6 bool) (n int, err error) {
	var (
		msgs  [maxBatch]mmsghdr
		iov   [maxBatch]unix.Iovec
		addrs [maxBatch]rawAddr
	)
	for i, d := range batch {
		iov[i].Base = unsafe.SliceData(d.data)
		iov[i].SetLen(len(d.data))
		size := addrs[i].encode(d.peer, ipv6)
		msgs[i].Msghdr = unix.Msghdr{Name: (*byte)(unsafe.Pointer(&addrs[i])), Namelen: size, Iov: &iov[i], Iovlen: 1}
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
