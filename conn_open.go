package reactor

import (
	"cmp"
	"net"
	"net/netip"
)

// This file takes a connection from its socket to OnOpen.

// useSocket gives the connection a socket that is connected, to a trusted proxy
// or to the peer itself.
func (c *Conn) useSocket(s socket, toProxy bool) {
	if c.ch.fd = int32(s); toProxy {
		c.apply(proxyConnected)
		c.take(pendingSetup) // It is called only for a good header.
	} else {
		c.beginHandshake(socketConnected)
	}
}

func (c *Conn) beginHandshake(after change) {
	if c.apply(after); c.transport.isOpen() {
		c.apply(transportOpened)
	}
}

func (c *Conn) canAdvanceOpening() bool {
	return c.has(pendingSetup) || c.owesOpen() ||
		c.stage == connecting && c.sock() != noSocket && c.has(pendingRead) ||
		c.stage == awaitingHeader && c.has(pendingRead|pendingOffer) ||
		c.stage == handshaking && c.transportHasInput()
}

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

// useConnectingSocket gives the connection a socket whose connect is under way.
func (c *Conn) useConnectingSocket(s socket) {
	c.ch.fd = int32(s)
	c.pending |= pendingRead // To a peer on this machine, it has succeeded already.
}

// finishConnecting gives the addresses and errors that package net would.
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
	if local == nil || err == errRefused {
		c.abortWith(&net.OpError{Op: "dial", Net: c.remote.Network(), Addr: remote, Err: err})
		return
	}
	c.local, c.remote, c.hungUp = local, remote, false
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

// readProxyHeader collects the header in c.in, and leaves there what follows it.
func (c *Conn) readProxyHeader() {
	l, input, readErr := c.ch.loop, []byte(nil), errWouldBlock
	if !c.take(pendingOffer) { // That stands for input which came with Adopt.
		input, readErr = c.readSocket(l.area.space())
	}
	in := l.area.join(c.in, len(input), 0)
	header, err := parseProxyHeader(in.Bytes())
	in.Discard(header.size)
	c.in = l.area.keep(c.in, in, 0)
	switch {
	case err != nil:
		proxy := c.remote
		c.call(func() error { // The logger is a user's code.
			l.badHeaders.error(l.cfg, "reactor: closed a trusted proxy's connection", proxy, err)
			return nil
		})
		c.abortWith(err)
	case header.size > 0:
		c.local, c.remote = cmp.Or(header.local, c.local), cmp.Or(header.remote, c.remote)
		c.pending |= pendingSetup
		c.beginHandshake(headerRead)
		c.offerAgain()
	case readErr != nil && readErr != errWouldBlock:
		c.abortWith(opError("PROXY header", readErr))
	}
}

func (c *Conn) runSetup() {
	if c.take(pendingSetup) {
		var h Handler
		setup := c.setup
		c.call(func() error { h = setup(c); return nil })
		if c.setup = nil; !c.has(pendingHandler) {
			c.handler = h
		}
	}
}

// shakeHands passes input to the transport's handshake, and asks how that is going.
func (c *Conn) shakeHands() {
	var input []byte
	var readErr error
	if c.in != nil { // What the handler did not consume belongs to the handshake.
		input = c.in.Bytes()
		c.in = nil
	} else if c.transport.status() == transportNeedsInput {
		input, readErr = c.readSocket(c.transport.readSpace(&c.ch.loop.area))
	}
	switch done, err := c.transport.handshake(input, readErr, c.local, c.remote); {
	case err != nil:
		c.failTransport(err)
	case done:
		c.apply(transportOpened)
		c.hungUp = false // A failure that the handshake did not reach is reported again.
	}
	c.recountWire()
}

func (c *Conn) announceOpen() {
	c.take(pendingOpen)
	source, onOpen := c.cfg.source, c.handler.OnOpen
	if c.cfg.origin != byConnect { // An Acceptor does not care.
		c.notify(onOpen)
		return
	}
	c.call(func() error {
		if source.connOpening(); onOpen == nil {
			return nil
		}
		return onOpen(c)
	})
	c.call(func() error { source.connOpened(); return nil }) // An error from OnOpen has closed c by now.
}
