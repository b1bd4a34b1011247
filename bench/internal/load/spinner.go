package load

import (
	"errors"
	"io"
	"net"
	"net/netip"
	"time"

	"github.com/reactor/reactor/bench/internal/raw"
	"github.com/reactor/reactor/bench/internal/serve"
	"golang.org/x/sys/unix"
)

// A spinner is a socket that waits by trying again, so that no server pays for waking it.
type spinner struct {
	net.Conn // nil; crypto/tls uses only what is below
	fd       int
}

func connectSpinner(addr netip.AddrPort, small bool) (*spinner, error) {
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	if small {
		err = unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_RCVBUF, serve.SmallBuffer)
	}
	if err := errors.Join(err, unix.SetsockoptInt(fd, unix.IPPROTO_TCP, unix.TCP_NODELAY, 1), unix.Connect(fd, sockaddr(addr)), unix.SetNonblock(fd, true)); err != nil {
		unix.Close(fd)
		return nil, err
	}
	return &spinner{fd: fd}, nil
}

func (s *spinner) introduce(kind byte) error {
	p := []byte{kind}
	s.Write(p)
	_, err := s.Read(p)
	return err
}

func (s *spinner) spin(call func(int, []byte) (int, unix.Errno), p []byte) (int, error) {
	var began time.Time
	for {
		switch n, errno := call(s.fd, p); {
		case n > 0:
			return n, nil
		case errno == 0:
			return 0, io.ErrUnexpectedEOF
		case errno != unix.EAGAIN:
			return 0, errno
		case began.IsZero():
			began = time.Now()
		case time.Since(began) > patience:
			return 0, errSilent
		}
		for pause := time.Now(); time.Since(pause) < 20*time.Microsecond; { // It keeps off the socket's lock.
		}
	}
}

func (s *spinner) Read(p []byte) (int, error) { return s.spin(raw.Recv, p) }

func (s *spinner) Write(p []byte) (sent int, err error) {
	for n := 0; sent < len(p) && err == nil; sent += n {
		n, err = s.spin(raw.Send, p[sent:])
	}
	return sent, err
}

func (s *spinner) Close() error { return unix.Close(s.fd) }
