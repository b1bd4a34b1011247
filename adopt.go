package reactor

import (
	"errors"
	"net"
)

// Adopt moves a *net.TCPConn or a stream *net.UnixConn to the loop: one hijacked
// from net/http, say. Pass what was already read from it with [WithInput]. On
// success nc is closed and the socket lives on in the Conn; on an error nc stays
// the caller's, and no callback follows. No other call on nc may be under way.
// Once Shutdown has begun the error is net.ErrClosed, so stop the source, the
// http.Server say, first.
//
// Any other net.Conn is refused, because a wrapper holds bytes or state that its
// socket lacks. In particular a *tls.Conn cannot be adopted. Instead, adopt the
// TCP connection before the handshake, with [WithTLS], or end TLS in front of the
// process.
func (l *Loop) Adopt(nc net.Conn, setup func(*Conn) Handler, opts ...SocketOption) (*Conn, error) {
	c, err := l.adopt(nc, setup, opts)
	return c, opError("Adopt", err)
}

func (l *Loop) adopt(nc net.Conn, setup func(*Conn) Handler, opts []SocketOption) (*Conn, error) {
	if nc == nil {
		return nil, errors.New("nil net.Conn")
	}
	cfg, err := newSocketConfig(byAdopt, networkOf(nc), setup, opts)
	if err != nil {
		return nil, err
	}
	s, err := cfg.takeOver(nc)
	if err != nil {
		return nil, err
	}
	c, err := l.newConn(cfg, nc.LocalAddr(), nc.RemoteAddr(), func(c *Conn) {
		nc.Close()
		if len(cfg.input) > 0 {
			c.in = new(Buffer)
			c.in.Write(cfg.input)
			c.offerAgain()
		}
		c.exposed = true
		c.useSocket(s)
	})
	if err != nil {
		s.close()
	}
	return c, err
}

// networkOf returns the network of a connection or listener that streamOf takes.
func networkOf(v any) string {
	switch v.(type) {
	case *net.UnixConn, *net.UnixListener:
		return "unix"
	}
	return "tcp"
}

// takeOver returns a duplicate of nc's socket, with the options set.
func (cfg *socketConfig) takeOver(nc net.Conn) (socket, error) {
	s, err := streamOf(nc)
	if err != nil {
		return noSocket, err
	}
	cfg.tune(s) // fails only if the peer has gone, which the first read reports
	return s, nil
}
