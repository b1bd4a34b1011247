package reactor

import (
	"cmp"
	"context"
	"crypto/tls"
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"runtime"
	"sync"
)

// A handshake runs on a goroutine of its own, because crypto/tls cannot resume a handshake
// after a read that would block. The loop reads and writes the socket for it.
type handshake struct {
	// Fixed.
	ch     *Channel
	server bool

	// Set as the goroutine starts.
	cancel   context.CancelFunc
	hasInput *sync.Cond

	// Guarded by the carrier's mu.
	starved bool   // The goroutine is waiting for input.
	output  []byte // for the loop to send
	done    bool
	err     error
}

func (t *tlsTransport) handshake(input []byte, readErr error, local, remote net.Addr) (done bool, err error) {
	h, k := t.opening, t.beneath
	k.mu.Lock()
	defer k.mu.Unlock()
	k.unread = append(k.unread, input...)
	if readErr != nil && readErr != errWouldBlock {
		k.readErr = readErr
	}
	if len(h.output) > 0 && (h.starved || h.done) {
		t.ciphertext.write(h.output)
		t.alerted, h.output = h.err != nil && !isRefusal(h.err), nil
	}
	switch news := len(k.unread) > 0 || k.readErr != nil; {
	case h.done && h.err != nil:
		return false, opError("TLS handshake", h.err)
	case h.done:
		t.opening, k.opening = nil, nil
		t.state = transportHasWork // Records may have come behind the handshake.
		return true, nil
	case h.cancel == nil && h.server && !startsWithRecord(k.unread) && k.readErr == nil:
		t.state = transportNeedsInput // A client that is silent or slow costs no goroutine.
	case h.cancel == nil:
		k.local, k.remote, k.opening, t.state = local, remote, h, transportBusy
		h.start(t.conn, k)
	case h.starved && news:
		h.starved, t.state = false, transportBusy
		h.hasInput.Signal()
	case h.starved:
		t.state = transportNeedsInput
	}
	return false, nil
}

// startsWithRecord reports whether input holds a whole record, or something else
// for crypto/tls to refuse.
func startsWithRecord(input []byte) bool {
	const headerSize, handshakeRecord, maxRecord = 5, 22, 16 << 10
	return len(input) >= headerSize && (input[0] != handshakeRecord ||
		len(input) >= headerSize+min(int(binary.BigEndian.Uint16(input[3:])), maxRecord))
}

func (t *tlsTransport) stop() {
	if h, k := t.opening, t.beneath; h != nil && h.cancel != nil {
		h.cancel()
		k.mu.Lock()
		defer k.mu.Unlock()
		k.unread, k.readErr = nil, net.ErrClosed
		h.hasInput.Signal()
	}
}

func (h *handshake) start(conn *tls.Conn, k *carrier) {
	ctx, cancel := context.WithCancel(context.Background())
	h.cancel, h.hasInput = cancel, sync.NewCond(&k.mu)
	l := h.ch.loop
	l.spawn(func() {
		defer cancel()
		err := errors.New("runtime.Goexit")
		defer func() {
			k.mu.Lock()
			h.done, h.err = true, err
			k.mu.Unlock()
			h.ch.schedule()
		}()
		awaitProcessor()
		if panicked := l.log.contain(func() any { return k.remote }, func() { err = vetted(conn.HandshakeContext(ctx)) }); panicked != nil {
			err = panicked
		}
	})
}

// awaitInput blocks until the loop supplies input or an error. It needs k.mu, and releases it
// while waiting.
func (h *handshake) awaitInput(k *carrier) {
	if len(k.unread) > 0 || k.readErr != nil {
		return
	}
	h.starved = true
	h.ch.schedule()
	for h.starved && k.readErr == nil {
		h.hasInput.Wait()
	}
	k.mu.Unlock()
	defer k.mu.Lock()
	awaitProcessor()
}

// maxHandshakes is how many handshakes may be in the Go scheduler's run queue at once. A loop
// that wakes up has to wait behind them.
const maxHandshakes = 32

var handshakeQueue = make(chan struct{}, maxHandshakes)

// awaitProcessor is called before each step of a handshake. A handshake holds a place in
// handshakeQueue only while it waits to run. So a step that blocks, for example in
// GetCertificate, delays no other handshake.
func awaitProcessor() {
	handshakeQueue <- struct{}{}
	runtime.Gosched()
	<-handshakeQueue
}

// A TLSRole says which side of a TLS handshake a connection takes.
type TLSRole uint8

// The roles for [Conn.StartTLS].
const (
	TLSServer TLSRole = iota + 1
	TLSClient
)

func (cfg *socketConfig) tlsRole() TLSRole {
	if cfg.origin&dialled != 0 {
		return TLSClient
	}
	return TLSServer
}

func checkTLS(cfg *tls.Config, role TLSRole) error {
	switch {
	case cfg == nil:
		return errors.New("nil config")
	case role != TLSServer && role != TLSClient:
		return fmt.Errorf("unknown role %d", role)
	case role == TLSServer && len(cfg.Certificates) == 0 && cfg.GetCertificate == nil && cfg.GetConfigForClient == nil:
		return errors.New("a server's config needs Certificates, GetCertificate or GetConfigForClient")
	case role == TLSClient && cfg.Renegotiation != tls.RenegotiateNever:
		return fmt.Errorf("renegotiation: %w", errors.ErrUnsupported)
	}
	return nil
}

// clientConfig returns the config for one connection to host.
func clientConfig(cfg *tls.Config, host string, beneath *carrier) *tls.Config {
	cfg = cfg.Clone()
	cfg.ServerName = cmp.Or(cfg.ServerName, host)
	if cfg.ClientSessionCache != nil {
		cfg.ClientSessionCache = sessionCache{cfg.ClientSessionCache, beneath}
	}
	return cfg
}

// A sessionCache defers storing a session ticket that arrives after the handshake, as TLS 1.3
// tickets do. crypto/tls reads such a ticket on the loop with the Conn locked, when the user's
// cache must not be called.
type sessionCache struct {
	tls.ClientSessionCache
	beneath *carrier
}

func (s sessionCache) Put(key string, state *tls.ClientSessionState) {
	// A connection has one key, so it is enough to keep the latest.
	if put := func() error { s.ClientSessionCache.Put(key, state); return nil }; !s.beneath.putOff(put) {
		put()
	}
}
