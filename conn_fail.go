package reactor

import "net"

// This file is the ways in which a connection ends with a loss.

// Abort drops the queued output and resets the connection, even one that is
// closing. OnClose gets cause, or net.ErrClosed if there is no other.
func (c *Conn) Abort(cause error) {
	cause = vetted(cause)
	c.mu.Lock()
	defer c.unlock()
	c.abortWith(cause)
}

// abortWith is Abort. Once a connection is aborted, only a panic is still news.
func (c *Conn) abortWith(cause error) {
	if c.apply(abortCalled) || c.stage == aborted && isPanic(cause) {
		c.dropOutput(lostUnseen, cause)
		c.transport.wire().clear()
		c.recount()
		c.chargeInput()
	}
}

// failSocket ends a connection whose socket has failed. As with package net,
// input that arrived first is still delivered.
func (c *Conn) failSocket(err error) {
	switch {
	case c.stage == broken: // A second error must not cut short the input.
	case c.transport.hasEnded() && (c.input == inputEnded || c.input == inputFinished):
		// All that is lost is close_notify, to a peer that has said its own and gone.
		c.transport.wire().clear()
		c.apply(finReceived)
	case c.apply(socketFailed):
		c.dropOutput(lostUnseen, err)
		c.transport.wire().clear()
	case c.stage == failing:
		c.abortWith(nil) // A peer that has had an alert may well hang up.
	default:
		c.abortWith(err)
	}
	c.recount()
}

// failTransport ends a connection whose stream cannot go on. An alert that tells
// the peer why is delivered as the output of Close would be.
func (c *Conn) failTransport(err error) {
	if c.transport.hasAlerted() && c.stage <= established {
		c.giveUpTLS(lostOpenly, err)
	} else {
		c.abortWith(err)
	}
}

func (c *Conn) giveUpTLS(how loss, cause error) {
	c.apply(tlsGivenUp)
	c.apply(closeCalled)
	c.dropOutput(how, cause)
	c.recount()
}

// dropOutput gives up on all that the transport has not taken, and on the work
// that would add to it.
func (c *Conn) dropOutput(how loss, cause error) {
	if cause == nil && c.cause() == nil {
		cause = net.ErrClosed
	}
	c.joinCause(cause)
	c.loss = max(c.loss, how)
	c.out.clear()
	c.transport.stop()
	c.cancelWork()
}
