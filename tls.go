package reactor

import (
	"bytes"
	"cmp"
	"crypto/tls"
	"errors"
	"io"
	"net"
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
		t.ciphertext.expect(min(len(text)+len(text)/32+128, maxCiphertext))
		t.beneath.connect(&t.ciphertext)
		_, err = t.conn.Write(text)
		t.beneath.connect(nil)
	}
	if err == net.ErrClosed { // Only the user calls Close on a tls.Conn.
		err = errAdopted
	}
	if err != nil {
		return nil, cmp.Or(t.alertErr(), err)
	}
	out.consume(len(text))
	return &t.ciphertext, nil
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
