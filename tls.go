package reactor

import (
	"bytes"
	"cmp"
	"context"
	"crypto/tls"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"runtime"
	"sync"
)

// A tlsTransport is crypto/tls on a carrier that never blocks.
//
// Output is encrypted only just before it is sent, for two reasons. The reply of a Go call may
// have to go in front of output that is already queued. And plain text can be shared among
// connections, whereas ciphertext cannot.
type tlsTransport struct {
	plainTransport

	// Fixed.
	conn    *tls.Conn
	beneath *carrier

	// Guarded by the Conn's mu.
	opening    *handshake // nil once the handshake has succeeded
	state      transportStatus
	ciphertext outbox
	readErr    error // to report once the text before it is delivered
	callback   func() error
	unproven   bool // We are the client, and the server may yet refuse our certificate.
	ended      bool // close_notify has been written.
	alerted    bool
}

const (
	// maxCiphertext is the most that encode puts on the wire. Records add a little to their text.
	maxCiphertext = 32 << 10
	maxText       = maxCiphertext - 1<<10

	// maxAnswers bounds the replies to TLS key updates that can be queued for a peer that does
	// not read.
	maxAnswers = 256 << 10
)

// newTLSTransport returns a transport that schedules a visit of ch whenever its handshake needs
// input or finishes.
func newTLSTransport(ch *Channel, cfg *tls.Config, role TLSRole, host string) *tlsTransport {
	t := &tlsTransport{
		beneath: new(carrier), opening: &handshake{ch: ch, server: role == TLSServer},
		state: transportHasWork, ciphertext: outbox{account: &ch.loop.account}, unproven: role == TLSClient,
	}
	if role == TLSServer {
		t.conn = tls.Server(t.beneath, cfg)
	} else {
		t.conn = tls.Client(t.beneath, clientConfig(cfg, host, t.beneath))
	}
	return t
}

// adoptTLS continues a session that was established on a carrier's socket. Input may be waiting
// inside conn.
func adoptTLS(ch *Channel, conn *tls.Conn, local, remote net.Addr) *tlsTransport {
	beneath := conn.NetConn().(*carrier)
	beneath.local, beneath.remote = local, remote // Sharing the Conn's equal addresses saves memory.
	beneath.useSocket(nil)
	return &tlsTransport{conn: conn, beneath: beneath, state: transportHasWork, ciphertext: outbox{account: &ch.loop.account}}
}

func (t *tlsTransport) detach(socket net.Conn) net.Conn {
	t.beneath.useSocket(socket.(streamConn))
	return t.conn
}

// sendFirst takes the output from clear, to be sent unencrypted before the handshake.
func (t *tlsTransport) sendFirst(clear *outbox) { clear.moveTo(&t.ciphertext) }

// receiveFirst consumes the Buffer's bytes as the start of the peer's handshake.
func (t *tlsTransport) receiveFirst(in *Buffer) {
	t.beneath.unread = bytes.Clone(in.Bytes())
	in.Discard(in.Len())
}

func (t *tlsTransport) direct() bool                    { return false }
func (t *tlsTransport) isOpen() bool                    { return t.opening == nil }
func (t *tlsTransport) status() transportStatus         { return t.state }
func (t *tlsTransport) readSpace(area *readArea) []byte { return area.encodedSpace() }
func (t *tlsTransport) wire() *outbox                   { return &t.ciphertext }
func (t *tlsTransport) hasEnded() bool                  { return t.ended }
func (t *tlsTransport) hasAlerted() bool                { return t.alerted }

func (t *tlsTransport) heldInput() int {
	if t.opening == nil && t.state == transportNeedsInput {
		return 0
	}
	t.beneath.mu.Lock()
	defer t.beneath.mu.Unlock()
	return cap(t.beneath.unread)
}

func (t *tlsTransport) session() func() tls.ConnectionState {
	if !t.isOpen() {
		return nil
	}
	return t.conn.ConnectionState
}

func (t *tlsTransport) takeCallback() (f func() error) {
	f, t.callback = t.callback, nil
	return f
}

func (t *tlsTransport) decode(text, input []byte, readErr error) (n int, err error) {
	if t.readErr == nil {
		n = t.decrypt(text, input, readErr)
	}
	if t.readErr != nil {
		t.state = transportHasWork
	}
	switch {
	case n > 0:
		return n, nil
	case t.state == transportNeedsInput:
		return 0, errWouldBlock
	}
	return 0, t.readErr
}

// decrypt continues until crypto/tls needs more input, text is full, or its time is up. The
// time limit is needed because a few bytes of key updates can cost more than a whole record of
// data.
func (t *tlsTransport) decrypt(text, input []byte, readErr error) (n int) {
	t.beneath.beginReading(input, readErr, t.wireWhileOpen())
	t.state = transportHasWork
	for began := realTime.clock(); n < len(text); {
		written := t.ciphertext.size()
		m, err := t.conn.Read(text[n:])
		n += m
		if err == errWouldBlock {
			t.state = transportNeedsInput
			break
		} else if err != nil {
			t.readErr, t.alerted = err, t.ciphertext.size() > written && !isRefusal(err) && err != io.EOF
			break
		} else if realTime.clock()-began > shortestVisit {
			break
		}
	}
	t.callback = t.beneath.endReading(len(input) > 0)
	t.unproven = t.unproven && n == 0
	if t.ciphertext.size() > maxCiphertext+maxAnswers {
		t.readErr, t.alerted = ErrOutputLimit, false
	}
	return n
}

// wireWhileOpen returns nil after close_notify, when nothing more may be sent.
func (t *tlsTransport) wireWhileOpen() *outbox {
	if t.ended {
		return nil
	}
	return &t.ciphertext
}

// discard drops input, but first checks whether the server has refused our client certificate,
// which in TLS 1.3 happens after the handshake. Nothing else that a peer sends may make a Close
// fail.
func (t *tlsTransport) discard(text, input []byte) error {
	if !t.unproven || t.opening != nil {
		return nil
	}
	if _, err := t.decode(text, input, nil); isRefusal(err) {
		return err
	}
	return nil
}

// isRefusal reports whether err is an alert from the peer.
func isRefusal(err error) bool {
	op, ok := errors.AsType[*net.OpError](err)
	return ok && op.Op == "remote error"
}

// encode refills the wire, if it is empty.
func (t *tlsTransport) encode(out *outbox) (*outbox, error) {
	if !t.ciphertext.empty() || t.opening != nil {
		return &t.ciphertext, nil
	}
	out.passMarks()
	if !out.ready() { // All that came before a mark has now been sent.
		return &t.ciphertext, nil
	}
	var text []byte
	var err error
	if front := out.head; front.holdsBytes() && (len(front.bytes()) >= maxText || !front.next.holdsBytes()) {
		text = front.bytes()[:min(len(front.bytes()), maxText)]
	} else {
		chunk := newChunk(maxText)
		defer chunk.recycle()
		if front.kind == segmentFile {
			text, err = front.file.read(chunk.buf[:maxText])
		} else {
			text = out.copyFront(chunk.buf[:0:maxText]) // A record for each piece would cost more.
		}
	}
	if err == nil {
		_, err = t.encodeNow(text)
	}
	if err != nil {
		return nil, err
	}
	out.consume(len(text))
	return &t.ciphertext, nil
}

func (t *tlsTransport) encodeNow(text []byte) (int, error) {
	if !t.ciphertext.empty() {
		return 0, nil
	}
	t.ciphertext.expect(min(len(text)+len(text)/32+128, maxCiphertext))
	t.beneath.connect(&t.ciphertext)
	n, err := t.conn.Write(text)
	t.beneath.connect(nil)
	if err == net.ErrClosed { // Only the user calls Close on a tls.Conn.
		err = errAdopted
	}
	if err != nil {
		return 0, cmp.Or(t.alertErr(), err)
	}
	return n, nil
}

// alertErr returns the read error for which an alert was sent, or nil.
func (t *tlsTransport) alertErr() error {
	if t.alerted {
		return t.readErr
	}
	return nil
}

func (t *tlsTransport) end() bool {
	if t.ended || t.alerted {
		return false
	}
	t.beneath.connect(&t.ciphertext)
	t.conn.CloseWrite() // This can fail only if Write does.
	t.beneath.connect(nil)
	t.ended = true
	return true
}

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
