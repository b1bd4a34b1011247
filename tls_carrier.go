package reactor

import (
	"bytes"
	"cmp"
	"crypto/tls"
	"fmt"
	"io"
	"net"
	"sync"
	"syscall"
	"time"
)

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

// A streamConn is a *net.TCPConn or a *net.UnixConn.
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
