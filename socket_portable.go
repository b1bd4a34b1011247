//go:build unix && !aix && !solaris && (!linux || reactor_poll)

package reactor

import (
	"errors"
	"fmt"
	"net"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// The socket calls that go with the poll(2) poller: only what every Unix has.
// A write to a closed peer raises SIGPIPE, which the Go runtime ignores.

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

// Each system has its own way to learn and set a datagram's local address, so
// here that is left to the socket.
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
