package load

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"fmt"
	"net/netip"
	"time"

	"github.com/reactor/reactor/bench/internal/raw"
	"golang.org/x/sys/unix"
)

// lossTimeout is when a datagram counts as lost.
const lossTimeout = 20 * time.Millisecond

// A udpLoad sends a burst of Depth datagrams from each socket, and the next when that one is back.
// A datagram is its own number, in 8 bytes, and then the payload of that number.
type udpLoad struct {
	Config
	socks []udpSock
	out   []byte
	in    [][]byte
	msgs  []raw.Mmsghdr
	seq   int
}

type udpSock struct {
	fd, owed    int
	first, last int // the burst's numbers that may yet come; those before first were lost
	sent        time.Duration
}

// UDP opens sockets that send to addr.
func UDP(addr netip.AddrPort, cfg Config) (Load, error) {
	l := &udpLoad{Config: cfg, msgs: make([]raw.Mmsghdr, cfg.Depth)}
	for i := range l.msgs {
		l.in = append(l.in, make([]byte, cfg.Size+1))
		iov := &unix.Iovec{Base: &l.in[i][0]}
		iov.SetLen(cfg.Size + 1)
		l.msgs[i].Hdr = unix.Msghdr{Iov: iov, Iovlen: 1}
	}
	for range cfg.Conns {
		fd, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
		if err == nil {
			l.socks = append(l.socks, udpSock{fd: fd})
			// The kernel cuts one send into a burst, at a fraction of the cost of sendmmsg.
			err = cmp.Or(unix.SetsockoptInt(fd, unix.IPPROTO_UDP, unix.UDP_SEGMENT, cfg.Size), unix.Connect(fd, sockaddr(addr)))
		}
		if err != nil {
			l.Close()
			return nil, err
		}
	}
	return l, nil
}

func (l *udpLoad) Run(r *Result, more func(time.Duration) bool) error {
	r.begin()
	for active := true; active; {
		active = false
		for i := range l.socks {
			s := &l.socks[i]
			if err := l.receive(s, r); err != nil {
				return err
			}
			if now := r.now(); s.owed == 0 && more(now) {
				if err := l.send(s, now); err != nil {
					return err
				}
			}
			active = active || s.owed > 0
		}
	}
	return nil
}

func (l *udpLoad) send(s *udpSock, now time.Duration) error {
	l.out = l.out[:0]
	s.first = l.seq + 1
	for range l.Depth {
		l.seq++
		l.out = binary.LittleEndian.AppendUint64(l.out, uint64(l.seq))
		l.out = append(l.out, payload(l.seq, l.Size-8)...)
	}
	s.last, s.owed, s.sent = l.seq, l.Depth, now
	if _, errno := raw.Send(s.fd, l.out); errno != 0 {
		return fmt.Errorf("send: %w", errno)
	}
	return nil
}

func (l *udpLoad) receive(s *udpSock, r *Result) error {
	if s.owed == 0 {
		return nil
	}
	n, errno := raw.RecvMany(s.fd, l.msgs)
	if errno != 0 && errno != unix.EAGAIN {
		return fmt.Errorf("recvmmsg: %w", errno)
	}
	for i, p := range l.in[:n] {
		seq := binary.LittleEndian.Uint64(p)
		if int(l.msgs[i].Len) != l.Size || seq > uint64(s.last) || !bytes.Equal(p[8:l.Size], payload(int(seq), l.Size-8)) {
			return errMismatch
		}
		if int(seq) >= s.first { // a repeat, or one out of order, counts as lost
			s.first, s.owed = int(seq)+1, s.owed-1
		}
	}
	if s.owed == 0 || r.now()-s.sent > lossTimeout {
		r.record(l.Depth-s.owed, s.sent)
		r.Lost += s.owed
		s.owed = 0
	}
	return nil
}

func (l *udpLoad) Close() {
	for _, s := range l.socks {
		unix.Close(s.fd)
	}
}
