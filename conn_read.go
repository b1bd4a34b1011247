package reactor

import "io"

// wantsRead reports whether the socket should be read when it has input.
func (c *Conn) wantsRead() bool {
	switch {
	case c.stage == stageHandshaking:
		return c.tls.hungry
	case c.output >= outputClosing:
		return !c.fin
	}
	return !c.eof && c.output != outputDetaching && !c.paused()
}

// inputWaits reports whether there is input to deliver that no event will announce.
func (c *Conn) inputWaits() bool {
	waits := c.owed&oweRecords != 0 || c.owed&oweInput != 0 && c.in != nil
	return waits && !c.eof && !c.closing() && !c.paused()
}

// receive makes at most one read, so that no connection can hold the loop.
func (c *Conn) receive(readable bool) {
	switch {
	case c.stage == stageConnecting || c.stage >= stageAborted:
	case c.stage == stageHandshaking:
		c.tls.tendHandshake(readable)
	case c.output >= outputClosing:
		c.discard(readable)
	case c.owed&oweOpen != 0: // the handshake ended during this visit
	case !c.wantsRead():
		if c.stage == stageBroken {
			c.beginClose()
		}
	case c.in != nil && c.owed&oweInput != 0:
		if c.offer(0); c.owed&oweInput == 0 {
			c.receive(readable)
		}
	case readable || c.owed&oweRecords != 0 || c.stage == stageBroken:
		c.read()
	}
}

func (c *Conn) read() {
	var n int
	var err error
	if space := c.ch.loop.area.space(); c.tls != nil {
		n, err = c.tls.decrypt(space)
	} else {
		n, err = c.recv(space)
	}
	switch {
	case n > 0:
		c.offer(n)
	case err != errWouldBlock && err != io.EOF:
		c.drop(err)
	case c.stage == stageBroken:
		c.beginClose()
	case err == io.EOF:
		c.reachEOF()
	}
	if t := c.tls; t != nil && t.storeTicket != nil {
		c.call(t.storeTicket)
		t.storeTicket = nil
	}
}

func (c *Conn) recv(p []byte) (int, error) {
	n, err := c.sock.recv(p)
	if n > 0 {
		c.ch.loop.counters.bytesIn.Add(int64(n))
		c.watchdog.noteRead()
	}
	return n, err
}

func (c *Conn) discard(readable bool) {
	c.in = nil
	if !readable || c.fin {
		return
	}
	switch _, err := c.recv(c.ch.loop.area.space()); err {
	case nil, errWouldBlock:
	case io.EOF:
		c.eof, c.fin = true, true
	default:
		c.fail(err)
	}
}

// offer calls OnData with the leftover input and the n bytes just read.
func (c *Conn) offer(n int) {
	c.owed &^= oweInput
	if c.handler.OnData == nil {
		c.in = nil
		return
	}
	c.lend(n, c.handler.OnData)
	if c.in != nil && !c.paused() && c.owed&oweInput == 0 && c.in.Len() > c.cfg.inputLimit &&
		c.stage != stageHandshaking && !c.closing() {
		c.drop(ErrInputLimit)
	}
}

func (c *Conn) lend(n int, f func(*Conn, *Buffer) error) {
	area, leftover := &c.ch.loop.area, c.in
	in := area.join(leftover, n)
	lent := in.Bytes()
	c.in = in
	c.call(func() error { return f(c, in) })
	c.in = area.keep(leftover, in)
	if raceEnabled {
		poison(lent, in, c.in)
	}
}

func (c *Conn) reachEOF() {
	if c.in != nil && c.rare != nil && len(c.rare.sinks) > 0 {
		// OnData may have stopped for a sink whose recovery we have yet to hear of.
		c.offer(0)
		if c.stage != stageEstablished || c.closing() || c.paused() || c.owed&oweInput != 0 {
			return // the EOF can be read again
		}
	}
	c.eof, c.fin = true, c.tls == nil
	if c.handler.OnEOF != nil {
		c.lend(0, c.handler.OnEOF)
	} else {
		if c.in != nil {
			c.addCause(io.ErrUnexpectedEOF)
		}
		c.beginClose()
	}
	if c.output != outputDetaching {
		c.in = nil
	}
}
