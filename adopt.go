package reactor

import (
	"bytes"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"slices"
)

// Adoptable returns a listener whose connections can move to a loop even after a TLS handshake.
// With srv.ServeTLS(reactor.Adoptable(ln), …), net/http serves HTTP/1 and HTTP/2 as usual, and
// a connection that a handler hijacks can be given to [Loop.Adopt] with its TLS session. ln
// must accept TCP or Unix connections of package net; others are passed on as they are, and
// cannot be adopted. For a public port, which needs a connection limit or the PROXY protocol,
// use [Reactor.Listener].
//
// Until it is adopted, a connection is a full net.Conn, with deadlines, CloseRead, CloseWrite,
// SyscallConn and sendfile.
func Adoptable(ln net.Listener) net.Listener { return adoptableListener{ln} }

type adoptableListener struct{ net.Listener }

func (ln adoptableListener) Accept() (net.Conn, error) { return movable(ln.Listener.Accept()) }

// movable puts a carrier on a bare socket, so that a TLS session over it can move.
func movable(nc net.Conn, err error) (net.Conn, error) {
	if isBareSocket(nc) {
		return &carrier{local: nc.LocalAddr(), remote: nc.RemoteAddr(), socket: nc.(streamConn)}, err
	}
	return nc, err
}

// Adopt moves a connection, such as one hijacked from net/http, to the loop. The connection
// then needs no goroutine. nc must be one of these:
//
//   - a *net.TCPConn or a stream *net.UnixConn
//   - a connection from [Adoptable], [Reactor.Listener] or [Pipe]
//   - a *tls.Conn over a connection from one of those three, once its handshake is done
//   - a connection from [Conn.Detach]
//
// Anything else is refused, because a wrapper can hold bytes or state that would not move with
// the socket.
//
// Use [WithInput] to pass bytes that you have already read from nc. Input that is buffered
// inside crypto/tls moves automatically. Deadlines that were set on nc are not kept. No other
// call on nc may be under way.
//
// On success the Conn takes over the socket, and nc is closed. A *tls.Conn is taken over too:
// do not use it again, not even to Close it, or the connection fails. On an error the caller
// still owns nc, and no callback follows. Once Shutdown has begun the error is net.ErrClosed,
// so first stop the http.Server or whatever else supplies connections.
func (l *Loop) Adopt(nc net.Conn, setup func(*Conn) Handler, opts ...SocketOption) (*Conn, error) {
	c, err := l.adopt(nc, setup, opts)
	return c, opError("Adopt", err)
}

func (l *Loop) adopt(nc net.Conn, setup func(*Conn) Handler, opts []SocketOption) (*Conn, error) {
	if nc == nil {
		return nil, errors.New("nil net.Conn")
	}
	plain, _, err := unwrap(nc)
	if err != nil {
		return nil, err
	}
	cfg, err := newSocketConfig(byAdopt, networkOf(plain), setup, opts)
	if err != nil {
		return nil, err
	}
	return l.takeIn(nc, cfg)
}

// An immovableError says why a connection that works cannot move to a loop.
type immovableError struct{ error }

func (e immovableError) Unwrap() error { return e.error }

// takeIn moves nc to the loop. If it fails, nothing has happened to nc.
func (l *Loop) takeIn(nc net.Conn, cfg *socketConfig) (*Conn, error) {
	plain, session, err := unwrap(nc)
	if err != nil {
		return nil, err
	}
	cfg.unix = networkOf(plain) == "unix"
	if session != nil && (cfg.tls != nil || cfg.proxies != nil) {
		return nil, errors.New("WithTLS and WithProxyProtocol do not fit a *tls.Conn")
	}
	end, _ := plain.(*pipeEnd)
	if err := end.checkLoop(l); err != nil {
		return nil, err
	}
	if end != nil {
		cfg.unix = true
	}
	s, err := cfg.takeOver(plain)
	if err != nil {
		return nil, immovableError{err} // There may be no descriptor to spare.
	}
	remote := nc.RemoteAddr()
	if tcp, ok := remote.(*net.TCPAddr); ok {
		remote = &net.TCPAddr{IP: bytes.Clone(tcp.IP), Port: tcp.Port, Zone: tcp.Zone} // Package net's address would keep a whole sockaddr alive.
	}
	c, err := l.newConn(cfg, l.localAddrs.share(nc.LocalAddr()), remote, func(c *Conn) {
		if end != nil {
			c.ensureExtras().pipe = end.pipeSide
			end.moveTo(l)
		} else {
			plain.Close()
		}
		if session != nil {
			c.transport = adoptTLS(&c.ch, session, *c.local, c.remote)
		}
		input := cfg.input
		if k := carrierOf(nc); k != nil {
			if session == nil {
				input = slices.Concat(input, k.takeUnread())
			}
			if source := k.swapSource(nil); source != nil {
				cfg.source, cfg.followed = source, true
			}
		}
		c.in.receiveFirst(input)
		c.traits |= exposed
		c.useSocket(s, cfg.trusts(c.remote))
	})
	if err != nil {
		s.close()
	}
	return c, err
}

// unwrap returns the connection that has nc's socket, and nc's TLS session if it has one.
func unwrap(nc net.Conn) (plain net.Conn, session *tls.Conn, err error) {
	plain = nc
	session, _ = nc.(*tls.Conn)
	if session != nil {
		plain = session.NetConn()
	}
	k, movable := plain.(*carrier)
	switch {
	case !movable && !isBareSocket(plain):
		return nil, nil, immovableError{fmt.Errorf("%T is not a TCP or Unix socket of package net, and a wrapper cannot move to a loop: "+
			"for a connection limit or the PROXY protocol, use Reactor.Listener in its place", plain)}
	case !movable && session != nil:
		return nil, nil, immovableError{errors.New("a *tls.Conn can move only if it came from Reactor.Listener, a listener wrapped in Adoptable, or Detach")}
	case !movable:
		return plain, nil, nil
	}
	if err := k.onSocket(func(s streamConn) error { plain = s; return nil }); err != nil || session == nil {
		return plain, nil, err
	}
	if !session.ConnectionState().HandshakeComplete {
		return nil, nil, errors.New("a *tls.Conn can move only after its handshake: call Handshake first")
	}
	_, err = session.Write(nil) // This sends nothing, but finds a session that has failed or ended.
	return plain, session, err
}

func isBareSocket(nc net.Conn) bool {
	switch nc.(type) {
	case *net.TCPConn, *net.UnixConn, *pipeEnd:
		return true
	}
	return false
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
	if end, ok := nc.(*pipeEnd); ok {
		fd, err := dupOf(end)
		return socket(fd), err
	}
	s, err := streamOf(nc)
	if err != nil {
		return noSocket, err
	}
	cfg.tune(s) // This fails only if the peer has gone, which the first read reports.
	return s, nil
}
