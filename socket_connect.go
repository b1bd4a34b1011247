//go:build unix && !aix && !solaris

package reactor

import (
	"cmp"
	"errors"
	"net"
	"net/netip"
	"os"

	"golang.org/x/sys/unix"
)

// startConnecting returns a TCP socket that has begun to connect, with its options
// set by prepare.
func startConnecting(to netip.AddrPort, prepare func(socket) error) (socket, error) {
	family, sa := unix.AF_INET6, unix.Sockaddr(nil)
	if ip := to.Addr(); ip.Is4() {
		family, sa = unix.AF_INET, &unix.SockaddrInet4{Addr: ip.As4(), Port: int(to.Port())}
	} else {
		sa = &unix.SockaddrInet6{Addr: ip.As16(), Port: int(to.Port())}
	}
	fd, err := sys("socket", func() (int, error) { return newStreamSocket(family) })
	if err != nil {
		return noSocket, err
	}
	if err = prepare(socket(fd)); err == nil {
		err = sysDo("connect", func() error {
			if err := unix.Connect(fd, sa); err != unix.EINPROGRESS && err != unix.EALREADY {
				return err
			}
			return nil
		})
	}
	if err != nil {
		closeFD(fd)
		return noSocket, err
	}
	return socket(fd), nil
}

// connected returns the addresses of a socket that has connected, and errWouldBlock
// while it is trying. Being writable, with no error, would not prove that it has.
// If it has been reset since, there is a local address beside the error.
func (s socket) connected() (local, remote net.Addr, failure error) {
	if peer, err := unix.Getpeername(int(s)); err == nil {
		remote = streamAddr(peer)
	} else {
		failure = cmp.Or(s.errorOf("connect"), errWouldBlock)
		if !errors.Is(failure, unix.ECONNRESET) && !errors.Is(failure, unix.EPIPE) {
			return nil, nil, failure
		}
	}
	own, err := unix.Getsockname(int(s))
	if err != nil {
		return nil, nil, cmp.Or(failure, os.NewSyscallError("getsockname", err))
	}
	return streamAddr(own), remote, failure
}
