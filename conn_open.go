package reactor

// This file takes a connection from its socket to OnOpen.

// useSocket gives the connection a socket that is connected.
func (c *Conn) useSocket(s socket) {
	c.sock, c.ch.fd = s, int32(s)
	c.apply(socketConnected)
	if c.transport.direct() {
		c.apply(transportOpened)
	}
}

func (c *Conn) canAdvanceOpening() bool {
	return c.has(pendingSetup) || c.stage == handshaking && c.transportHasInput() || c.owesOpen()
}

func (c *Conn) advanceOpening() {
	c.runSetup()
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
		c.setup, c.handler = nil, h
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
