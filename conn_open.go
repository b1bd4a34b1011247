package reactor

// This file takes a connection from its socket to OnOpen.

// useSocket gives the connection a socket that is connected, to a trusted proxy
// or to the peer itself.
func (c *Conn) useSocket(s socket, toProxy bool) {
	c.ch.fd = int32(s)
	if toProxy {
		c.apply(proxyConnected)
		c.take(pendingSetup) // It is called only for a good header.
	} else {
		c.beginHandshake(socketConnected)
	}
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

func (c *Conn) runSetup() {
	if c.take(pendingSetup) {
		var h Handler
		setup := c.setup
		c.call(func() error { h = setup(c); return nil })
		c.setup = nil
		if !c.has(pendingHandler) {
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
