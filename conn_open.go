package reactor

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"net"
	"net/netip"
)

// This file takes a connection from its socket to OnOpen: the dial, the PROXY header,
// setup and the TLS handshake. StartTLS takes an open connection back to the handshake.

// useSocket gives the connection a socket that is connected, to a trusted proxy or to the peer itself.
func (c *Conn) useSocket(s socket, toProxy bool) {
	c.ch.fd = int32(s)
	c.limitUnsent(0)
	if toProxy {
		c.apply(proxyConnected)
		c.take(pendingSetup) // Setup must wait until a valid header has come.
	} else {
		c.beginHandshake(socketConnected)
	}
}

// useConnectingSocket gives the connection a socket whose connect is under way.
func (c *Conn) useConnectingSocket(s socket) {
	c.ch.fd = int32(s)
	c.limitUnsent(0)
	c.pending |= pendingRead // A connect to this machine has usually succeeded already.
}

// dial runs on a goroutine, and takes mu.
func (c *Conn) dial(ctx context.Context, network, address string, cfg *socketConfig) error {
	// Package net shares out the time among a name's addresses if it knows the limit.
	giveUp := deadline(c.clock(), cfg.openTimeout)
	if giveUp != never {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, cfg.openTimeout)
		defer cancel()
	}
	nc, err := resetting(*cmp.Or(cfg.dialer, new(net.Dialer))).DialContext(ctx, network, address)
	if err != nil && c.clock() >= giveUp {
		return ErrOpenTimeout
	} else if err != nil {
		return err
	}
	defer nc.Close()
	if isSelf(nc.LocalAddr(), nc.RemoteAddr()) {
		return &net.OpError{Op: "dial", Net: network, Addr: nc.RemoteAddr(), Err: errRefused}
	}
	s, err := cfg.takeOver(nc)
	if err != nil {
		return err
	}
	c.mu.Lock()
	defer c.unlock()
	if c.stage != connecting {
		s.close()
		return nil
	}
	s.resetOnClose(false)
	if cfg.dialer != nil {
		c.traits |= exposed
	}
	c.local, c.remote = new(nc.LocalAddr()), nc.RemoteAddr()
	c.useSocket(s, false)
	return nil
}

func (c *Conn) beginHandshake(after change) {
	c.apply(after)
	if c.transport.isOpen() {
		c.apply(transportOpened)
	}
}

func (c *Conn) canAdvanceOpening() bool {
	return c.has(pendingSetup) || c.owesOpen() ||
		c.stage == connecting && c.sock() != noSocket && c.has(pendingRead) ||
		c.stage == awaitingHeader && c.has(pendingRead|pendingOffer) ||
		c.stage == handshaking && c.in.transportIsReady()
}

// advanceOpening is the step of a visit that takes the connection as far towards OnOpen as it
// can go without waiting.
func (c *Conn) advanceOpening() {
	if c.stage == awaitingHeader {
		c.readProxyHeader()
	}
	c.runSetup()
	if c.stage == connecting && c.sock() != noSocket && c.take(pendingRead) {
		c.finishConnecting()
	}
	if c.stage == handshaking {
		c.shakeHands()
	}
	if c.owesOpen() {
		c.announceOpen()
	}
}

// readProxyHeader collects the header in c.in.buf, and leaves there what follows it.
func (c *Conn) readProxyHeader() {
	l, input, readErr := c.ch.loop, []byte(nil), errWouldBlock
	if !c.take(pendingOffer) { // pendingOffer means that Adopt supplied input, which comes first.
		input, readErr = c.in.readSocket(l.area.space())
	}
	in := l.area.join(c.in.buf, len(input), 0)
	header, err := parseProxyHeader(in.Bytes())
	in.Discard(header.size)
	c.in.buf = l.area.keep(c.in.buf, in, 0)
	switch {
	case err != nil:
		proxy := c.remote
		c.call(func() error { // The logger is a user's code.
			l.log.limited("reactor: closed a trusted proxy's connection", proxy.String(), err)
			return nil
		})
		c.abortWith(err)
	case header.size > 0:
		c.local, c.remote = l.localAddrs.share(cmp.Or(header.local, *c.local)), cmp.Or(header.remote, c.remote)
		c.pending |= pendingSetup
		c.beginHandshake(headerRead)
		c.in.offerAgain()
	case readErr != nil && readErr != errWouldBlock:
		c.abortWith(opError("PROXY header", readErr))
	}
}

func (c *Conn) runSetup() {
	if c.take(pendingSetup) {
		var h Handler
		cfg, setup := *c.cfg, *c.cfg.setup
		cfg.setup = nil
		c.cfg = c.ch.loop.configs.share(&cfg)
		c.call(func() error { h = setup(c); return nil })
		if !c.has(pendingHandler) {
			c.handler = h
		}
	}
}

// finishConnecting finds out whether the connect has succeeded. It reports the same addresses
// and errors as package net.
func (c *Conn) finishConnecting() {
	local, remote, err := c.sock().connected()
	if err == errWouldBlock && !c.hungUp {
		return
	}
	if err == errWouldBlock || err == nil && isSelf(local, remote) {
		err = errRefused
	}
	if err != nil {
		remote = net.TCPAddrFromAddrPort(netip.MustParseAddrPort(c.remote.String()))
	}
	if local == nil || err == errRefused || err != nil && !c.transport.isOpen() {
		c.abortWith(&net.OpError{Op: "dial", Net: c.remote.Network(), Addr: remote, Err: err})
		return
	}
	c.local, c.remote, c.hungUp = new(local), remote, false
	c.beginHandshake(socketConnected)
	if err != nil {
		c.failSocket(err) // What the peer sent before its reset is still delivered.
	}
}

// isSelf reports whether a socket has connected to itself. That happens when nobody
// listens on a local port, and the kernel picks it as the source.
func isSelf(local, remote net.Addr) bool {
	from, isTCP := local.(*net.TCPAddr)
	to, _ := remote.(*net.TCPAddr)
	return isTCP && from.Port == to.Port && from.IP.Equal(to.IP)
}

// shakeHands passes input to the transport's handshake, and acts on the result.
func (c *Conn) shakeHands() {
	var input []byte
	var readErr error
	if c.in.buf != nil { // What the handler did not consume belongs to the handshake.
		input = c.in.buf.Bytes()
		c.in.buf = nil
	} else if c.transport.status() == transportNeedsInput {
		input, readErr = c.in.readSocket(c.transport.readSpace(&c.ch.loop.area))
	}
	switch done, err := c.transport.handshake(input, readErr, *c.local, c.remote); {
	case err != nil:
		c.failTransport(err)
	case done:
		c.apply(transportOpened)
		c.hungUp = false // If the socket has failed since the handshake, the poller reports that again.
	}
}

// announceOpen calls OnOpen, and notifies the connection's source if that is an openWatcher.
func (c *Conn) announceOpen() {
	c.take(pendingOpen)
	onOpen := c.handler.OnOpen
	source, watches := c.cfg.source.(openWatcher)
	if !watches {
		c.notify(onOpen)
		return
	}
	c.call(func() error {
		source.connOpening()
		if onOpen == nil {
			return nil
		}
		return onOpen(c)
	})
	c.call(func() error { source.connOpened(); return nil }) // An error from OnOpen has closed c by now.
}

// StartTLS turns an open plain connection into a TLS one. What was written before the call is
// sent in the clear, and what is written after it is encrypted. Unconsumed input goes to the
// handshake, never to OnData: when called from OnData, StartTLS empties the input Buffer, so
// consume the command that asked for TLS first. From another goroutine, call PauseRead, Write
// the reply that tells the peer to begin, call StartTLS, and then call ResumeRead.
//
// OnOpen is not called again, and the next OnData gets decrypted input. If the handshake fails,
// or outlasts the open timeout, OnClose gets the error. StartTLS fails while Go work is
// unfinished, and on a WebSocket. See also [Blocking].
func (c *Conn) StartTLS(cfg *tls.Config, role TLSRole) error {
	if err := checkTLS(cfg, role); err != nil {
		return opError("StartTLS", err)
	}
	onLoop, callersJob := c.ch.loop.InLoop(), job(nil)
	if !onLoop {
		callersJob = jobOf(goroutineID())
	}
	c.mu.Lock()
	defer c.unlock()
	switch {
	case c.protocol != nil:
		return opError("StartTLS", errHasProtocol)
	case c.out.admit() != nil || c.input != inputOpen:
		return net.ErrClosed
	case !c.transport.direct():
		return errors.New("reactor: StartTLS: already under TLS")
	case c.stage != established:
		return errors.New("reactor: StartTLS: not connected yet")
	case c.inFlight() > 0:
		return errors.New("reactor: StartTLS: Go work is unfinished")
	case c.in.serving() && callersJob != c.in.serveJob():
		return errors.New("reactor: StartTLS: while Blocking's serve runs, only it may call this")
	}
	t := newTLSTransport(&c.ch, cfg, role, c.cfg.host)
	t.sendFirst(c.out.box)
	if onLoop && c.in.buf != nil { // Off the loop, OnData may be using it.
		t.receiveFirst(c.in.buf)
	} else if c.in.serving() {
		t.receiveFirst(c.in.serveJob().giveBack(new(Buffer)))
	}
	c.transport = t
	c.in.stopSplicing()
	c.apply(tlsStarted)
	return nil
}

// TLS returns the state of the TLS session, or false if no handshake has been
// completed. It works after the connection has closed too.
func (c *Conn) TLS() (tls.ConnectionState, bool) {
	c.mu.Lock()
	session := c.transport.session()
	c.mu.Unlock()
	if session == nil {
		return tls.ConnectionState{}, false
	}
	return session(), true
}
