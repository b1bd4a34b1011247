package reactor

import (
	"context"
	"crypto/tls"
	"encoding/binary"
	"errors"
	"net"
)

// A handshake runs on a goroutine of its own, because crypto/tls cannot resume
// one that would block. Its fields are guarded by the Conn's mu.
type handshake struct {
	hungry   bool            // the loop is to watch for input
	readable chan struct{}   // from the loop to the goroutine; nil until that starts
	ctx      context.Context // the connection's
	hasSlot  bool            // goroutine only
}

// tendHandshake is the loop's part.
func (t *tlsLayer) tendHandshake(readable bool) {
	if t.readable != nil {
		if readable && t.hungry {
			t.hungry = false
			t.readable <- struct{}{}
		}
		return
	}
	if t.c.pay(oweHandshake) {
		t.takeInput()
		t.c.in = nil
	}
	if t.hungry && !t.helloArrived(readable) {
		return
	}
	t.hungry, t.readable, t.ctx = false, make(chan struct{}, 1), t.c.context()
	t.c.ch.loop.spawn(t.shakeHands)
}

// takeInput moves the connection's unconsumed input to the handshake.
func (t *tlsLayer) takeInput() {
	if in := t.c.in; in != nil {
		in.WriteTo(&t.early)
	}
}

// helloArrived reads towards the client's first record, so that a client that
// is silent or slow costs no goroutine. Anything else is for crypto/tls to refuse.
func (t *tlsLayer) helloArrived(readable bool) bool {
	const headerSize, handshakeRecord, maxRecord = 5, 22, 16 << 10
	if readable {
		space := t.c.ch.loop.area.space()
		n, err := t.c.recv(space)
		if err != nil && err != errWouldBlock {
			t.c.drop(handshakeError(err))
			return false
		}
		t.early.Write(space[:n])
	}
	header, ok := t.early.Peek(headerSize)
	return ok && (header[0] != handshakeRecord ||
		t.early.Len() >= headerSize+min(int(binary.BigEndian.Uint16(header[3:])), maxRecord))
}

func handshakeError(err error) error { return opError("TLS handshake", err) }

// shakeHands is the goroutine. It takes mu.
func (t *tlsLayer) shakeHands() {
	c, err := t.c, errors.New("runtime.Goexit")
	defer func() {
		t.releaseSlot()
		c.mu.Lock()
		defer c.mu.Unlock()
		switch {
		case c.stage != stageHandshaking:
		case err != nil:
			c.flush() // the alert
			c.drop(handshakeError(err))
		default:
			t.established = true
			c.endHandshake()
		}
	}()
	if !t.takeSlot() {
		return
	}
	if panicked := c.ch.loop.cfg.contain(c.peer, func() { err = t.conn.HandshakeContext(t.ctx) }); panicked != nil {
		err = panicked
	}
}

// readForHandshake blocks until there is input. It takes mu.
func (t *tlsLayer) readForHandshake(p []byte) (int, error) {
	for {
		if n, err := t.tryRead(p); err != errWouldBlock {
			return n, err
		}
		t.releaseSlot()
		select {
		case <-t.readable:
		case <-t.ctx.Done():
		}
		if !t.takeSlot() {
			return 0, net.ErrClosed
		}
	}
}

// tryRead takes mu.
func (t *tlsLayer) tryRead(p []byte) (int, error) {
	c := t.c
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.stage != stageHandshaking {
		return 0, net.ErrClosed
	}
	if t.early.Len() > 0 {
		return t.readEarly(p), nil
	}
	n, err := c.recv(p)
	if err == errWouldBlock {
		t.hungry = true
		c.poke()
	}
	return n, err
}

func (t *tlsLayer) takeSlot() bool {
	select {
	case t.c.ch.loop.handshakeSlots <- struct{}{}:
		t.hasSlot = true
	case <-t.ctx.Done():
	}
	return t.hasSlot
}

func (t *tlsLayer) releaseSlot() {
	if t.hasSlot {
		t.hasSlot = false
		<-t.c.ch.loop.handshakeSlots
	}
}

// A sessionCache puts off storing a ticket that comes after the handshake, as
// those of TLS 1.3 do: crypto/tls finds it on the loop, with the Conn locked.
type sessionCache struct {
	tls.ClientSessionCache
	t *tlsLayer
}

func (s sessionCache) Put(key string, state *tls.ClientSessionState) {
	put := func() error { s.ClientSessionCache.Put(key, state); return nil }
	if s.t.established {
		s.t.storeTicket = put // a connection has one key, so the latest is enough
	} else {
		put()
	}
}
