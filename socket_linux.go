//go:build !reactor_poll

package reactor

import (
	"errors"
	"net"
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
