package reactor

import (
	"cmp"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"time"
)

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

// StartTLS turns an open plain connection into a TLS one. What was written
// before the call is sent in the clear, and what is written after it is
// encrypted. Unconsumed input goes to the handshake, never to OnData: called
// from OnData, StartTLS empties in, so consume the command first. Called off the
// loop, it should come between PauseRead and ResumeRead, with the go-ahead Write.
//
// OnOpen does not come again: the next OnData is of decrypted input. If the
// handshake fails, or outlasts the open timeout, OnClose gets the error.
// StartTLS fails while Go work is unfinished.
func (c *Conn) StartTLS(cfg *tls.Config, role TLSRole) error {
	if err := checkTLS(cfg, role); err != nil {
		return opError("StartTLS", err)
	}
	onLoop := c.ch.loop.InLoop()
	c.mu.Lock()
	defer c.mu.Unlock()
	switch {
	case !c.writable() || c.eof:
		return net.ErrClosed
	case c.underTLS():
		return errors.New("reactor: StartTLS: already under TLS")
	case c.stage == stageConnecting:
		return errors.New("reactor: StartTLS: not connected yet")
	case c.rare != nil && c.rare.inFlight > 0:
		return errors.New("reactor: StartTLS: Go work is unfinished")
	}
	c.beginTLS(cfg, role, &c.out)
	if onLoop {
		c.tls.takeInput()
	}
	c.poke()
	return nil
}

// underTLS is true from the start for a connection that is still being dialled.
func (c *Conn) underTLS() bool { return c.tls != nil || c.cfg.tls != nil }

// TLS returns the state of the TLS session, or false if no handshake has been
// completed. It works after the connection has closed too.
func (c *Conn) TLS() (tls.ConnectionState, bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.tls == nil || !c.tls.established {
		return tls.ConnectionState{}, false
	}
	return c.tls.conn.ConnectionState(), true
}

// A tlsLayer stands between a Conn and its socket. It is the net.Conn beneath a
// tls.Conn, one that never blocks once the handshake is done:
//
//	socket -> Read  -> tls.Conn -> decrypt -> OnData
//	socket <- wire <- Write <- tls.Conn <- encrypt <- Conn.out
//
// Output is encrypted only as it leaves, since a reply that Go owes may have to
// come before what is already queued.
type tlsLayer struct {
	// Fixed.
	c    *Conn
	conn *tls.Conn

	// Guarded by c.mu, which every use of conn holds but the handshake.
	established bool
	notified    bool         // close_notify has been written
	early       Buffer       // input that was read before conn was there to ask for it
	wire        outbox       // ready for the socket
	readBudget  int          // how much Read may still take from the socket in this visit
	readErr     error        // to report once the text before it is delivered
	storeTicket func() error // a callback that is owed; see sessionCache
	handshake
}

func newTLSLayer(c *Conn, cfg *tls.Config, role TLSRole) *tlsLayer {
	t := &tlsLayer{c: c, handshake: handshake{hungry: role == TLSServer}}
	if role == TLSServer {
		t.conn = tls.Server(t, cfg)
		return t
	}
	cfg = cfg.Clone()
	cfg.ServerName = cmp.Or(cfg.ServerName, c.cfg.host)
	if cfg.ClientSessionCache != nil {
		cfg.ClientSessionCache = sessionCache{cfg.ClientSessionCache, t}
	}
	t.conn = tls.Client(t, cfg)
	return t
}

// decrypt is recv for a TLS connection. It reads until the transport would block,
// because whole records can wait inside conn, where no poller sees them.
func (t *tlsLayer) decrypt(p []byte) (n int, err error) {
	t.readBudget = readSize
	for err = t.readErr; err == nil && n < len(p); {
		var m int
		m, err = t.conn.Read(p[n:])
		n += m
	}
	if err == errWouldBlock {
		t.c.owed &^= oweRecords
	} else {
		t.c.owed |= oweRecords
		t.readErr = err
	}
	// Reading can write, to answer a key update, and the peer may not be reading.
	// What encrypt has put on the wire, up to two chunks and their framing, is not that.
	if t.wire.exceeds(max(t.c.cfg.outputLimit, 3*maxChunk)) {
		return 0, ErrOutputLimit
	}
	return n, err
}

// encrypt refills the wire, if it is empty, with about a chunk of output.
func (t *tlsLayer) encrypt() (wire *outbox) {
	c := t.c
	if t.wire.front() != nil || c.stage != stageEstablished {
		return &t.wire
	}
	for s := c.out.front(); s != nil && t.wire.inMemory < maxChunk; s = c.out.head {
		var n int
		var err error
		switch {
		case s.holdsBytes():
			n, err = t.conn.Write(s.bytes()[:min(len(s.bytes()), maxChunk)])
		case s.kind == segmentFile:
			n, err = t.encryptFile(s.file)
		default: // a mark must wait until the wire is empty again
			return &t.wire
		}
		if err != nil {
			c.drop(err)
			break
		}
		c.out.consume(n)
	}
	return &t.wire
}

func (t *tlsLayer) encryptFile(f *fileSpan) (int, error) {
	chunk := newChunk(maxChunk)
	defer chunk.recycle()
	n, err := pread(f.fd, chunk.buf[:min(f.n, maxChunk)], f.offset)
	if n == 0 {
		return 0, cmp.Or(err, errShortFile)
	}
	return t.conn.Write(chunk.buf[:n])
}

// notifyClose sends close_notify, once, and reports whether the kernel has it.
func (t *tlsLayer) notifyClose() bool {
	if !t.notified {
		t.conn.CloseWrite() // can fail only if Write does
		t.notified = true
		t.c.flush()
	}
	return t.c.flushed()
}

// Read gives errWouldBlock, a temporary net.Error, after which tls.Conn's Read
// can be called again. Its handshake cannot, so that one waits instead.
func (t *tlsLayer) Read(p []byte) (int, error) {
	if !t.established {
		return t.readForHandshake(p)
	}
	if t.early.Len() > 0 {
		return t.readEarly(p), nil
	}
	if t.readBudget <= 0 {
		return 0, errWouldBlock
	}
	n, err := t.c.recv(p)
	if t.readBudget -= n; n < len(p) {
		t.readBudget = 0 // the socket is empty; asking again would be a wasted call
	}
	return n, err
}

func (t *tlsLayer) readEarly(p []byte) int {
	n, _ := t.early.Read(p)
	if t.early.Len() == 0 {
		t.early = Buffer{}
	}
	return n
}

// Write takes everything: to tls.Conn, any failed write is final.
func (t *tlsLayer) Write(p []byte) (int, error) {
	if !t.established {
		t.c.mu.Lock()
		defer t.c.mu.Unlock()
		defer t.c.poke()
	}
	if len(p) > 0 && !t.notified && t.c.stage < stageBroken {
		t.wire.write(p)
	}
	return len(p), nil
}

// The rest of net.Conn. A config's functions can ask for the addresses.

func (t *tlsLayer) LocalAddr() net.Addr              { return t.c.LocalAddr() }
func (t *tlsLayer) RemoteAddr() net.Addr             { return t.c.RemoteAddr() }
func (t *tlsLayer) Close() error                     { return nil }
func (t *tlsLayer) SetDeadline(time.Time) error      { return nil }
func (t *tlsLayer) SetReadDeadline(time.Time) error  { return nil }
func (t *tlsLayer) SetWriteDeadline(time.Time) error { return nil }
