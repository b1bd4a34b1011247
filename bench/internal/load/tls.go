package load

import (
	"crypto/tls"
	"io"
	"net"
	"net/netip"
	"time"
)

type tlsLoad struct {
	conns []tlsConn
	buf   []byte
	seq   int
}

type tlsConn struct {
	*tls.Conn
	want []byte
	sent time.Duration
}

// TLS connects to addr and completes the handshakes.
func TLS(addr netip.AddrPort, cfg Config) (Load, error) {
	l := &tlsLoad{buf: make([]byte, cfg.Size)}
	// The server is a child process that has just made up its certificate.
	config := &tls.Config{InsecureSkipVerify: true, MinVersion: tls.VersionTLS13}
	for range cfg.Conns {
		c, err := tls.DialWithDialer(&net.Dialer{Timeout: patience}, "tcp", addr.String(), config)
		if err != nil {
			l.Close()
			return nil, err
		}
		l.conns = append(l.conns, tlsConn{Conn: c})
	}
	return l, nil
}

// Run goes round the connections in order, which costs less than a goroutine for each.
func (l *tlsLoad) Run(r *Result, more func(time.Duration) bool) error {
	for _, c := range l.conns {
		c.SetDeadline(time.Now().Add(patience))
	}
	r.begin()
	for sending, lap := true, 0; sending; lap++ {
		sending = lap == 0 || more(r.now())
		for i := range l.conns {
			c := &l.conns[i]
			if lap > 0 {
				if err := c.receive(l.buf); err != nil {
					return err
				}
				r.record(1, c.sent)
			}
			if sending {
				l.seq++
				c.want, c.sent = payload(l.seq, len(l.buf)), r.now()
				if _, err := c.Write(c.want); err != nil {
					return err
				}
			}
		}
	}
	return nil
}

func (c *tlsConn) receive(buf []byte) error {
	_, err := io.ReadFull(c.Conn, buf)
	if err == nil {
		_, err = consume(c.want, buf)
	}
	return err
}

func (l *tlsLoad) Close() {
	for _, c := range l.conns {
		c.NetConn().Close()
	}
}
