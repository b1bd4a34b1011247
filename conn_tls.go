package reactor

import (
	"crypto/tls"
	"errors"
	"net"
)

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
	defer c.unlock()
	switch {
	case !c.writable() || c.input != inputOpen:
		return net.ErrClosed
	case !c.transport.direct():
		return errors.New("reactor: StartTLS: already under TLS")
	case c.stage != established:
		return errors.New("reactor: StartTLS: not connected yet")
	case c.inFlight() > 0:
		return errors.New("reactor: StartTLS: Go work is unfinished")
	}
	t := newTLSTransport(&c.ch, cfg, role, c.cfg.host)
	t.sendFirst(c.out)
	if onLoop && c.in != nil { // Off the loop, OnData may be using it.
		t.receiveFirst(c.in)
	}
	c.transport = t
	c.stopSplicing()
	c.apply(tlsStarted)
	c.recount()
	return nil
}

// TLS returns the state of the TLS session, or false if no handshake has been
// completed. It works after the connection has closed too.
func (c *Conn) TLS() (tls.ConnectionState, bool) {
	c.mu.Lock()
	t, secure := c.transport.(*tlsTransport)
	secure = secure && t.isOpen()
	c.mu.Unlock()
	if !secure {
		return tls.ConnectionState{}, false
	}
	return t.conn.ConnectionState(), true
}
