package load

import (
	"cmp"
	"encoding/binary"
	"fmt"
	"io"
	"net/netip"
	"time"

	"github.com/reactor/reactor/bench/internal/serve"

	"github.com/reactor/reactor/bench/internal/raw"
	"golang.org/x/sys/unix"
)

type tcpLoad struct {
	Config
	server, source *unix.SockaddrInet4
	epfd           int
	conns          []tcpConn
	events         []unix.EpollEvent
	buf            []byte
	frames         [variety][]byte // the messages, if they are Framed
	seq            int             // exchanges begun
	inFlight       int
	blocked        []int // connections with something unsent
}

type tcpConn struct {
	fd           int    // -1 when closed
	unsent, want []byte // what remains of the request, and of the reply
	sent         time.Duration
	sum          [4]byte
}

// TCP connects to addr.
func TCP(addr netip.AddrPort, cfg Config) (Load, error) {
	epfd, err := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	if err != nil {
		return nil, err
	}
	cfg.Depth = max(cfg.Depth, 1)
	l := &tcpLoad{
		Config: cfg, server: sockaddr(addr), source: new(unix.SockaddrInet4), epfd: epfd,
		events: make([]unix.EpollEvent, 1024), buf: make([]byte, cfg.Size*cfg.Depth+1),
	}
	for i := 0; cfg.Framed && i < variety; i++ {
		l.frames[i] = append(binary.BigEndian.AppendUint32(nil, uint32(cfg.Size-4)), payload(i, cfg.Size-4)...)
	}
	for i := range cfg.Conns {
		l.conns = append(l.conns, tcpConn{fd: -1})
		if cfg.Churn {
			continue
		}
		if err := l.connect(i); err != nil {
			l.Close()
			return nil, err
		}
	}
	return l, nil
}

// connect does not wait: on loopback the handshake is nearly always over when the call returns.
func (l *tcpLoad) connect(i int) error {
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_STREAM|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
	if err != nil {
		return fmt.Errorf("socket: %w", err)
	}
	l.conns[i].fd = fd
	if l.Churn {
		// Closing first leaves a port in TIME_WAIT, so spread over many source addresses.
		l.source.Addr = [4]byte{127, 0, 0, byte(2 + l.seq%250)}
		err = cmp.Or(unix.SetsockoptInt(fd, unix.IPPROTO_IP, unix.IP_BIND_ADDRESS_NO_PORT, 1), unix.Bind(fd, l.source))
	} else {
		err = unix.SetsockoptInt(fd, unix.IPPROTO_TCP, unix.TCP_NODELAY, 1)
	}
	if err != nil {
		return fmt.Errorf("preparing a socket: %w", err)
	}
	if err := unix.Connect(fd, l.server); err != nil && err != unix.EINPROGRESS {
		return fmt.Errorf("connect: %w", err)
	}
	return raw.Watch(l.epfd, fd, i)
}

func (l *tcpLoad) Run(r *Result, more func(time.Duration) bool) (err error) {
	r.begin()
	for i := 0; i < l.Conns && l.Pace == 0 && err == nil; i++ {
		err = l.request(i, r.now())
	}
	var due time.Duration // of the next paced message
	for err == nil {
		now := r.now()
		switch {
		case now-r.Elapsed > patience:
			return errSilent
		case l.inFlight > 0:
			err = cmp.Or(l.resend(), l.poll(r, more))
		case l.Pace == 0 || !more(now):
			return nil
		case now >= due:
			due += l.Pace
			err = l.request(l.seq%l.Conns, now)
		}
	}
	return err
}

// poll takes in the replies that have come, and follows each whole one with a request.
func (l *tcpLoad) poll(r *Result, more func(time.Duration) bool) error {
	ready := raw.Poll(l.epfd, l.events, 0)
	if len(ready) == 0 && l.Sleepy {
		unix.EpollWait(l.epfd, l.events, 1)
	}
	for _, e := range ready {
		c := &l.conns[e.Fd]
		whole, err := c.receive(l.buf)
		if err != nil {
			return err
		}
		if !whole {
			continue
		}
		l.inFlight--
		r.record(l.Depth, c.sent)
		if l.Churn {
			c.close()
		}
		if l.Pace == 0 && more(r.Elapsed) {
			if err := l.request(int(e.Fd), r.Elapsed); err != nil {
				return err
			}
		}
	}
	return nil
}

func (l *tcpLoad) request(i int, now time.Duration) error {
	if l.Churn {
		if err := l.connect(i); err != nil {
			return err
		}
	}
	l.seq++
	l.inFlight++
	c, p := &l.conns[i], payload(l.seq, l.Size*l.Depth)
	if l.Framed {
		p = l.frames[l.seq%variety]
	}
	c.unsent, c.want, c.sent = p, p, now
	if l.Summed {
		c.want = serve.Checksum(c.sum[:0], p)
	}
	return l.send(i)
}

func (l *tcpLoad) send(i int) error {
	c := &l.conns[i]
	n, errno := raw.Send(c.fd, c.unsent)
	if errno != 0 && errno != unix.EAGAIN {
		return fmt.Errorf("send: %w", errno)
	}
	if c.unsent = c.unsent[n:]; len(c.unsent) > 0 {
		l.blocked = append(l.blocked, i)
	}
	return nil
}

// resend retries the sockets that were full or not yet connected: too rare to watch for.
func (l *tcpLoad) resend() error {
	blocked := l.blocked
	l.blocked = blocked[:0]
	for _, i := range blocked {
		if err := l.send(i); err != nil {
			return err
		}
	}
	return nil
}

func (l *tcpLoad) Close() {
	for i := range l.conns {
		l.conns[i].close()
	}
	unix.Close(l.epfd)
}

// receive reads once, and reports whether that completed the reply.
func (c *tcpConn) receive(buf []byte) (whole bool, err error) {
	n, errno := raw.Recv(c.fd, buf)
	switch {
	case errno == unix.EAGAIN:
		return false, nil
	case errno != 0:
		return false, fmt.Errorf("recv: %w", errno)
	case n == 0:
		return false, io.ErrUnexpectedEOF
	}
	c.want, err = consume(c.want, buf[:n])
	return len(c.want) == 0, err
}

func (c *tcpConn) close() {
	if c.fd >= 0 {
		unix.Close(c.fd)
		c.fd = -1
	}
}
