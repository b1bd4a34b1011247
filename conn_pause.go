package reactor

// PauseRead stops OnData and OnEOF until ResumeRead; input waits in the kernel,
// which slows the peer. It is independent of pauses for congestion and Go, and
// does not nest. Called off the loop, it does not wait for a callback that is
// under way. A reset discards the input that waited behind any pause.
func (c *Conn) PauseRead() {
	c.mu.Lock()
	defer c.unlock()
	c.setPause(pausedByUser, true)
}

// ResumeRead undoes PauseRead. Input that OnData left is offered again before
// any more is read. So an OnData that waits for the rest of a message must not
// pause: it would be offered the same bytes for ever.
func (c *Conn) ResumeRead() {
	c.mu.Lock()
	defer c.unlock()
	c.setPause(pausedByUser, false)
}

// setPause adds or removes a reason to pause. It is the one place that notices
// when a pause begins or ends.
func (c *Conn) setPause(reason pause, on bool) {
	pauses := c.pauses &^ reason
	if on {
		pauses |= reason
	}
	if (pauses == 0) != (c.pauses == 0) {
		c.advanceReadClock()
		if pauses == 0 {
			c.offerAgain()
		}
	}
	c.pauses = pauses
}

// canOfferAgain is false from OnEOF on, which is a handler's last sight of input.
func (c *Conn) canOfferAgain() bool {
	return c.in != nil && (c.input == inputOpen || c.has(pendingEOF))
}

// offerAgain has OnData called with what it left.
func (c *Conn) offerAgain() {
	if c.canOfferAgain() {
		c.pending |= pendingOffer
	}
}
