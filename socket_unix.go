//go:build unix && !aix && !solaris

package reactor

import (
	"cmp"
	"errors"
	"io"
	"net"
	"net/netip"
	"os"
	"strconv"
	"syscall"

	"golang.org/x/sys/unix"
)

// recv reads into p, which is not empty. The end of the stream is io.EOF.
func (s socket) recv(p []byte) (int, error) {
	n, err := sys("recv", func() (int, error) { return s.recvOnce(p[:injectedLength("recv", len(p))]) })
	if err != nil {
		return 0, err
	}
	raceAcquire()
	if n == 0 {
		return 0, io.EOF
	}
	return n, nil
}

// send writes as much of p as the kernel takes.
func (s socket) send(p []byte) (int, error) {
	raceRelease()
	return sys("send", func() (int, error) { return s.sendOnce(p[:injectedLength("send", min(len(p), maxIO))]) })
}

// sendFront offers the kernel the front of box, which is ready. If n is less than
// offered, the socket is full.
func (s socket) sendFront(box *outbox) (n, offered int, err error) {
	switch front := box.head; {
	case front.kind == segmentFile:
		return s.sendSpan(front.file)
	case front.next.holdsBytes():
		vec, offered := box.gather(make([][]byte, 0, maxVector))
		n, err = s.sendVector(vec)
		return n, offered, err
	default:
		n, err = s.send(front.bytes())
		return n, len(front.bytes()), err
	}
}

func (s socket) sendSpan(f *fileSpan) (n, offered int, err error) {
	if !f.refused {
		n, err = s.sendFile(f.fd, f.offset, int(min(f.n, maxFileIO)))
		f.refused = errors.Is(err, errors.ErrUnsupported)
		if !f.refused {
			if n == 0 {
				err = cmp.Or(err, errShortFile)
			}
			return n, n, err // A short count need not mean a full socket.
		}
	}
	chunk := newChunk(maxChunk)
	defer chunk.recycle()
	p, err := f.read(chunk.buf[:maxChunk])
	if err != nil {
		return 0, 0, err
	}
	n, err = s.send(p)
	return n, len(p), err
}

// Package syscall's Write and Read tell the race detector that a write to a socket happens
// before the matching read. This package bypasses them, so it makes an empty call of each to
// tell the detector the same.

func raceRelease() {
	if raceEnabled {
		syscall.Write(-1, nil)
	}
}

func raceAcquire() {
	if raceEnabled {
		syscall.Read(nullDevice, nil) // On macOS, even this read would take a datagram from a socket.
	}
}

var nullDevice = openForRaceDetector()

func openForRaceDetector() (fd int) {
	if raceEnabled {
		fd, _ = unix.Open(os.DevNull, unix.O_RDONLY|unix.O_CLOEXEC, 0)
	}
	return fd
}

// accept returns the next connection and its peer's address. It skips connections that failed
// while they were in the backlog. It skips only a few, because some of the same errors can mean
// that accept itself will always fail. shared says that other code may hold the listener.
func (s socket) accept(shared bool) (conn socket, peer net.Addr, err error) {
	if shared {
		unix.SetNonblock(int(s), true) // passing the File of a net.Listener to a child clears it
	}
	for range 16 {
		var fd int
		fd, err = sys("accept", func() (fd int, err error) {
			fd, peer, err = s.acceptOnce(shared)
			return fd, err
		})
		if err == nil || err == errWouldBlock || !spoilsOneConnection(err) {
			return socket(fd), peer, err
		}
	}
	return noSocket, nil, err
}

func spoilsOneConnection(err error) bool {
	switch errors.Unwrap(err) {
	case unix.ECONNABORTED, unix.EPERM, unix.ENETDOWN, unix.EPROTO, unix.ENOPROTOOPT,
		unix.EHOSTDOWN, errNoNetwork, unix.EHOSTUNREACH, unix.EOPNOTSUPP, unix.ENETUNREACH:
		return true
	}
	return false
}

func lacksDescriptors(err error) bool {
	return errors.Is(err, unix.EMFILE) || errors.Is(err, unix.ENFILE)
}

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

func (s socket) prepareStream() error {
	kind, err := s.option(unix.SOL_SOCKET, unix.SO_TYPE)
	if err != nil {
		return err
	}
	if kind != unix.SOCK_STREAM {
		return errors.New("not a stream socket")
	}
	return sysDo("fcntl", func() error { return unix.SetNonblock(int(s), true) })
}

// newSocketPair returns two connected Unix stream sockets, and the files that own them.
func newSocketPair() (files [2]*os.File, sockets [2]socket, err error) {
	syscall.ForkLock.RLock() // macOS has no SOCK_CLOEXEC.
	defer syscall.ForkLock.RUnlock()
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM, 0)
	if err != nil {
		return files, sockets, os.NewSyscallError("socketpair", err)
	}
	for i, fd := range fds {
		unix.CloseOnExec(fd)
		files[i], sockets[i] = os.NewFile(uintptr(fd), "pipe"), socket(fd)
		unix.SetNonblock(fd, true) // Doing this after NewFile keeps it out of Go's poller.
	}
	return files, sockets, nil
}

func (s socket) closeRead() error {
	return sysDo("shutdown", func() error { return unix.Shutdown(int(s), unix.SHUT_RD) })
}

func (s socket) closeWrite() error {
	raceRelease()
	err := sysDo("shutdown", func() error { return unix.Shutdown(int(s), unix.SHUT_WR) })
	if errors.Is(err, unix.ENOTCONN) { // The peer has gone, which on macOS it may have done cleanly.
		return s.failure()
	}
	return err
}

// resetOnClose sets whether close drops unsent output and sends a reset.
func (s socket) resetOnClose(on bool) {
	unix.SetsockoptLinger(int(s), unix.SOL_SOCKET, unix.SO_LINGER, &unix.Linger{Onoff: flagValue(on)})
}

func flagValue(on bool) int32 {
	if on {
		return 1
	}
	return 0
}

// failure returns the socket's error, or nil. The kernel tells only the first call that asks.
func (s socket) failure() error { return s.errorOf("socket") }

func (s socket) errorOf(call string) error {
	errno, _ := s.option(unix.SOL_SOCKET, unix.SO_ERROR)
	if errno == 0 {
		return nil
	}
	return os.NewSyscallError(call, unix.Errno(errno))
}

var errRefused = os.NewSyscallError("connect", unix.ECONNREFUSED)

// tcpOptions are the values of tcpOptionNames, with -1 for any that a socket lacks.
type tcpOptions [len(tcpOptionNames)]int

type optionName struct{ level, name int }

func (s socket) tcpOptions() (values tcpOptions) {
	for i, o := range tcpOptionNames {
		var err error
		values[i], err = s.option(o.level, o.name)
		if err != nil {
			values[i] = -1
		}
	}
	return values
}

func (s socket) setTCPOptions(values tcpOptions) {
	for i, o := range tcpOptionNames {
		if values[i] >= 0 {
			s.setOption(o.level, o.name, values[i])
		}
	}
}

func (s socket) setBacklog(n int) error {
	return sysDo("listen", func() error { return unix.Listen(int(s), n) })
}

func (s socket) setReusePort() error { return s.setOption(unix.SOL_SOCKET, unix.SO_REUSEPORT, 1) }

func (s socket) setNoDelay(on bool) error {
	return s.setOption(unix.IPPROTO_TCP, unix.TCP_NODELAY, int(flagValue(on)))
}

func (s socket) option(level, name int) (int, error) {
	return sys("getsockopt", func() (int, error) { return unix.GetsockoptInt(int(s), level, name) })
}

func (s socket) setOption(level, name, value int) error {
	return sysDo("setsockopt", func() error { return unix.SetsockoptInt(int(s), level, name, value) })
}

// localAddr returns nil if the kernel cannot say.
func (s socket) localAddr() net.Addr {
	sa, err := unix.Getsockname(int(s))
	if err != nil {
		return nil
	}
	return streamAddr(sa)
}

func streamAddr(sa unix.Sockaddr) net.Addr {
	if sa, ok := sa.(*unix.SockaddrUnix); ok {
		return &net.UnixAddr{Net: "unix", Name: sa.Name}
	}
	return net.TCPAddrFromAddrPort(addrPort(sa))
}

func addrPort(sa unix.Sockaddr) netip.AddrPort {
	switch sa := sa.(type) {
	case *unix.SockaddrInet4:
		return netip.AddrPortFrom(netip.AddrFrom4(sa.Addr), uint16(sa.Port))
	case *unix.SockaddrInet6:
		return netip.AddrPortFrom(addr6(sa.Addr, sa.ZoneId), uint16(sa.Port))
	}
	return netip.AddrPort{}
}

// addr6 gives a dual-stack socket's IPv4 peers their IPv4 form. It spells a zone as its number,
// which package net accepts and which needs no look-up.
func addr6(ip [16]byte, zone uint32) netip.Addr {
	addr := netip.AddrFrom16(ip).Unmap()
	if zone != 0 {
		addr = addr.WithZone(strconv.Itoa(int(zone)))
	}
	return addr
}

func zoneIndex(zone string) uint32 {
	if zone == "" {
		return 0
	}
	index, err := strconv.Atoi(zone)
	if err != nil {
		if ifi, err := net.InterfaceByName(zone); err == nil {
			index = ifi.Index
		}
	}
	return uint32(index)
}

// errWouldBlock says: try again when the poller says so. To crypto/tls it is a
// temporary net.Error.
var errWouldBlock error = unix.EAGAIN

// sys makes the system call f, again if a signal interrupts it, and names the call in any error but
// errWouldBlock. Tests inject faults here.
func sys(call string, f func() (int, error)) (int, error) {
	for {
		n, err := 0, injectedError(call)
		if err == nil {
			n, err = f()
		}
		switch err {
		case nil:
			return n, nil
		case unix.EINTR:
		case unix.EAGAIN:
			return 0, errWouldBlock
		default:
			return 0, os.NewSyscallError(call, err)
		}
	}
}

// sysDo is sys for a call without a result.
func sysDo(call string, f func() error) error {
	_, err := sys(call, func() (int, error) { return 0, f() })
	return err
}

func dup(fd int) (int, error) {
	return sys("dup", func() (int, error) { return unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 0) })
}

// closeFD never retries: the number is free even after EINTR.
func closeFD(fd int) { unix.Close(fd) }

func pread(fd int, p []byte, offset int64) (int, error) {
	return sys("pread", func() (int, error) { return unix.Pread(fd, p, offset) })
}
