package reactor

import (
	"bytes"
	"cmp"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"slices"
	"sync"
	"syscall"
	"time"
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

// A carrier is the net.Conn beneath a tls.Conn. A tls.Conn cannot be given a different
// net.Conn, so the carrier has two modes. Off a loop, it reads and writes a socket of package
// net. On a loop, it reads and writes memory. It takes only its own lock, which is never held
// while crypto/tls is called.
//
// A plain connection from Adoptable or Listener is a carrier too, with no tls.Conn above it.
type carrier struct {
	// Set only while nobody is using the tls.Conn.
	local, remote net.Addr

	mu      sync.Mutex
	socket  streamConn   // nil while the connection is on a loop
	source  connSource   // Off a loop, this is the Listener that counts the connection, or nil.
	opening *handshake   // set while a handshake has a goroutine, which is then the caller of Read and Write
	unread  []byte       // for Read to give
	readErr error        // what Read returns once unread is empty; nil means errWouldBlock
	wire    *outbox      // for Write to fill; nil unless the connection is calling crypto/tls
	reading bool         // The connection is in a call that reads.
	later   func() error // to run when that call has returned
}

// A streamConn is a *net.TCPConn, a *net.UnixConn or a *pipeEnd.
type streamConn interface {
	net.Conn
	syscall.Conn
	CloseRead() error
	CloseWrite() error
}

var errAdopted = fmt.Errorf("reactor: a *tls.Conn was used after Adopt: %w", net.ErrClosed)

// carrierOf returns nc's carrier, looking beneath a *tls.Conn if necessary. It returns nil if
// there is none.
func carrierOf(nc net.Conn) *carrier {
	if session, secure := nc.(*tls.Conn); secure {
		nc = session.NetConn()
	}
	k, _ := nc.(*carrier)
	return k
}

// swapSource replaces the source that Close is to tell, and returns the old one.
func (k *carrier) swapSource(source connSource) (old connSource) {
	k.mu.Lock()
	defer k.mu.Unlock()
	old, k.source = k.source, source
	return old
}

// putBack makes Read return input before anything else. The carrier keeps the slice.
func (k *carrier) putBack(input []byte) {
	k.mu.Lock()
	defer k.mu.Unlock()
	if len(input) > 0 {
		k.unread = append(input, k.unread...)
	}
}

// takeUnread returns the input that Read has yet to give, and forgets it.
func (k *carrier) takeUnread() (input []byte) {
	k.mu.Lock()
	defer k.mu.Unlock()
	input, k.unread = k.unread, nil
	return input
}

// useSocket makes the carrier pass bytes to socket or, if that is nil, to and from a loop. It
// keeps the unread bytes.
func (k *carrier) useSocket(socket streamConn) {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.socket, k.readErr = socket, nil
}

// On a loop, Read returns errWouldBlock when it has no input. That is a temporary net.Error,
// after which tls.Conn's Read can be called again. A handshake cannot be resumed in that way,
// so during a handshake Read blocks instead.
func (k *carrier) Read(p []byte) (int, error) {
	k.mu.Lock()
	if socket := k.socket; socket != nil && len(k.unread) == 0 {
		k.mu.Unlock()
		return socket.Read(p)
	}
	defer k.mu.Unlock()
	switch {
	case k.opening != nil:
		k.opening.awaitInput(k)
	case k.socket == nil && !k.reading:
		return 0, errAdopted
	}
	if len(k.unread) == 0 {
		return 0, cmp.Or(k.readErr, errWouldBlock)
	}
	n := copy(p, k.unread)
	k.unread = k.unread[n:]
	if len(k.unread) == 0 {
		k.unread = nil
	}
	return n, nil
}

// On a loop, Write always takes all of p, because a tls.Conn cannot be used again after a
// failed write.
func (k *carrier) Write(p []byte) (int, error) {
	k.mu.Lock()
	if socket := k.socket; socket != nil {
		k.mu.Unlock()
		return socket.Write(p)
	}
	defer k.mu.Unlock()
	switch {
	case k.opening != nil:
		k.opening.output = append(k.opening.output, p...)
	case k.wire != nil:
		k.wire.write(p)
	case !k.reading:
		return 0, errAdopted
	}
	return len(p), nil
}

// beginReading prepares for a call of crypto/tls that reads. That call gets input and then
// readErr, and any answer goes to wire.
func (k *carrier) beginReading(input []byte, readErr error, wire *outbox) {
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.unread == nil {
		k.unread = input
	} else {
		k.unread = append(k.unread, input...)
	}
	k.readErr, k.wire, k.reading = cmp.Or(readErr, errWouldBlock), wire, true
}

// endReading is called after the call that beginReading prepared. If lent is true, the input
// was in the loop's read area, so what is left of it is copied. endReading returns the function
// that putOff kept, if any.
func (k *carrier) endReading(lent bool) (later func() error) {
	k.mu.Lock()
	defer k.mu.Unlock()
	if len(k.unread) == 0 {
		k.unread = nil
	} else if lent {
		k.unread = bytes.Clone(k.unread)
	}
	later, k.later, k.wire, k.reading = k.later, nil, nil, false
	return later
}

// connect begins a call of crypto/tls, whose output is to go to wire.
func (k *carrier) connect(wire *outbox) {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.wire = wire
}

// putOff keeps f for later if the connection is reading, and reports whether it did.
func (k *carrier) putOff(f func() error) bool {
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.reading {
		k.later = f
	}
	return k.reading
}

func (k *carrier) LocalAddr() net.Addr  { return k.local }
func (k *carrier) RemoteAddr() net.Addr { return k.remote }

// onSocket calls f, unless the carrier is on a loop.
func (k *carrier) onSocket(f func(streamConn) error) error {
	k.mu.Lock()
	socket := k.socket
	k.mu.Unlock()
	if socket == nil {
		return errAdopted
	}
	return f(socket)
}

// Close closes the socket, and then removes the connection from its Listener's count.
func (k *carrier) Close() error {
	return k.onSocket(func(s streamConn) error {
		err := s.Close()
		k.takeUnread()
		if source := k.swapSource(nil); source != nil {
			source.connClosed()
		}
		return err
	})
}

func (k *carrier) CloseRead() error  { return k.onSocket(streamConn.CloseRead) }
func (k *carrier) CloseWrite() error { return k.onSocket(streamConn.CloseWrite) }

func (k *carrier) SetDeadline(t time.Time) error {
	return k.onSocket(func(s streamConn) error { return s.SetDeadline(t) })
}

func (k *carrier) SetReadDeadline(t time.Time) error {
	return k.onSocket(func(s streamConn) error { return s.SetReadDeadline(t) })
}

func (k *carrier) SetWriteDeadline(t time.Time) error {
	return k.onSocket(func(s streamConn) error { return s.SetWriteDeadline(t) })
}

func (k *carrier) SyscallConn() (raw syscall.RawConn, err error) {
	err = k.onSocket(func(s streamConn) (err error) { raw, err = s.SyscallConn(); return err })
	return raw, err
}

// ReadFrom is how net/http reaches sendfile.
func (k *carrier) ReadFrom(r io.Reader) (n int64, err error) {
	err = k.onSocket(func(s streamConn) (err error) { n, err = io.Copy(s, r); return err })
	return n, err
}
