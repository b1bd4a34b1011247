package reactor

import "cmp"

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
