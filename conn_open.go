package reactor

import "cmp"

// This file takes a connection from its socket to OnOpen.

// useSocket gives the connection a socket that is connected, to a trusted proxy
// or to the peer itself.
func (c *Conn) useSocket(s socket, toProxy bool) {
	if c.sock, c.ch.fd = s, int32(s); toProxy {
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
		c.stage == awaitingHeader && c.has(pendingRead|pendingOffer) ||
		c.stage == handshaking && c.transportHasInput()
}

func (c *Conn) advanceOpening() {
	if c.stage == awaitingHeader {
		c.readProxyHeader()
	}
	c.runSetup()
	if c.stage == handshaking {
		c.shakeHands()
	}
	if c.owesOpen() {
		c.announceOpen()
	}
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
		l.badHeaders.error(l.cfg, "reactor: closed a trusted proxy's connection", c.remote, err)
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
	} else {
		input, readErr = c.readForTransport()
	}
	switch done, err := c.transport.handshake(input, readErr, c.local, c.remote); {
	case err != nil:
		c.failTransport(err)
	case done:
		c.apply(transportOpened)
		c.hungUp = false // A failure that the handshake did not reach is reported again.
	}
	c.recount()
}

func (c *Conn) announceOpen() {
	if source := c.cfg.source; source != nil && c.cfg.origin == byConnect {
		c.call(func() error { source.connOpened(c); return nil })
	}
	if c.owesOpen() {
		c.take(pendingOpen)
		c.notify(c.handler.OnOpen)
	}
}
