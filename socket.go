package reactor

import (
	"cmp"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"syscall"
	"time"
)

// A socket is a non-blocking, close-on-exec descriptor. This package makes one itself when it
// accepts, or dials a literal address. Otherwise package net resolves, binds or connects, and this
// package duplicates the descriptor and closes the original.
type socket int32

const noSocket socket = -1

const (
	maxIO     = 4 << 20 // bytes in one call, which bounds its time
	maxFileIO = 1 << 20 // likewise from a file
	maxVector = 64      // slices in one call
	maxBatch  = 32      // datagrams in one call

	defaultKeepAlive = 15 * time.Second // as in package net
)

// A datagram is a UDP payload and its addresses.
type datagram struct {
	data []byte
	peer netip.AddrPort // To send on a connected socket, it is the zero value.

	// The address that it came to, and the one to send or reply from, which differ for
	// a broadcast. Each is the zero value where that is left to the socket.
	to, from netip.Addr
}

// listenConfig returns a net.ListenConfig that passes each socket to prepare before it is bound.
// Package net sets SO_REUSEADDR.
func listenConfig(prepare func(socket) error) *net.ListenConfig {
	lc := &net.ListenConfig{Control: func(_, _ string, raw syscall.RawConn) error {
		return withFD(raw, func(fd int) error { return prepare(socket(fd)) })
	}}
	lc.SetMultipathTCP(false) // not every socket option works there
	return lc
}

func withFD(raw syscall.RawConn, f func(fd int) error) (err error) {
	if failed := raw.Control(func(fd uintptr) { err = f(int(fd)) }); failed != nil {
		return failed
	}
	return err
}

// dupOf returns a descriptor of our own for a socket or file.
func dupOf(c syscall.Conn) (own int, err error) {
	raw, err := c.SyscallConn()
	if err != nil {
		return 0, err
	}
	err = withFD(raw, func(fd int) error {
		own, err = dup(fd)
		return err
	})
	return own, err
}

// streamOf duplicates a TCP or Unix stream connection or listener. It refuses a wrapper,
// because reading the socket directly would bypass the wrapper's logic and its buffered bytes.
func streamOf(v any) (socket, error) {
	switch v.(type) {
	case *net.TCPConn, *net.TCPListener, *net.UnixConn, *net.UnixListener:
	default:
		return noSocket, fmt.Errorf("%T is not a TCP or Unix socket of package net", v)
	}
	fd, err := dupOf(v.(syscall.Conn))
	if err != nil {
		return noSocket, err
	}
	if err := socket(fd).prepareStream(); err != nil {
		closeFD(fd)
		return noSocket, err
	}
	return socket(fd), nil
}

// file returns a duplicate of s.
func (s socket) file() (*os.File, error) {
	fd, err := dup(int(s))
	if err != nil {
		return nil, err
	}
	return os.NewFile(uintptr(fd), "socket"), nil
}

// netConn returns a duplicate of s.
func (s socket) netConn() (net.Conn, error) {
	f, err := s.file()
	if err != nil {
		return nil, err
	}
	defer f.Close()
	defer s.setTCPOptions(s.tcpOptions()) // Package net sets them to its own defaults.
	return net.FileConn(f)
}

func (s socket) close() { closeFD(int(s)) }

var errShortFile = opError("SendFile", io.ErrUnexpectedEOF)

// read returns the part of p that it filled from the start of the span.
func (f *fileSpan) read(p []byte) ([]byte, error) {
	n, err := pread(f.fd, p[:min(f.n, int64(len(p)))], f.offset)
	if n == 0 {
		return nil, cmp.Or(err, errShortFile)
	}
	return p[:n], nil
}
