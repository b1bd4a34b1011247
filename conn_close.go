package reactor

import (
	"context"
	"errors"
	"net"
)

// This file is how a connection ends. The graceful way comes first, from Close to
// Conn.finish. Abort and failures, Detach, and Drain or Shutdown follow. Each of those
// leads to Conn.finish too.

// Close ends the connection without losing output, and returns at once. From now on input is
// discarded. The queued output and the replies of unfinished Go calls are sent, followed by a
// FIN. The socket is closed when the peer's EOF comes, or once the peer has acknowledged
// everything and been silent for half a second. [WithCloseTimeout] bounds the wait. If the
// close fails, OnClose gets the error.
//
// If nothing is queued, Close cancels a dial or handshake that is under way, and
// OnClose gets net.ErrClosed. On a connection that is already closing, Close
// returns net.ErrClosed.
func (c *Conn) Close() error { return c.CloseWithError(nil) }

// CloseWithError is like Close, but passes cause to OnClose. If the close then fails, OnClose
// gets an error that wraps both. On a WebSocket that is already closing, a cause can still stop the
// peer's last messages; see [WebSocket.Close].
func (c *Conn) CloseWithError(cause error) error {
	cause = vetted(cause)
	c.mu.Lock()
	defer c.unlock()
	if !c.closeBegun() {
		c.close(cause)
		return nil
	}
	if c.takesLastMessages() && !c.overlooks(cause) {
		if _, _, fault := c.protocol.farewell(cause, false); fault != nil {
			c.close(cause) // It is too late for this farewell, but not to shut the peer out.
		}
	}
	return net.ErrClosed
}

// CloseWrite sends the queued output and then a FIN. Under TLS, a close_notify comes before the
// FIN. Reading continues. When the peer's EOF has come too, the connection closes itself. If
// writing has already ended, CloseWrite returns net.ErrClosed. On a WebSocket, CloseWrite is Close.
func (c *Conn) CloseWrite() error {
	if c.protocol != nil {
		return c.Close()
	}
	c.mu.Lock()
	defer c.unlock()
	if err := c.out.admit(); err != nil {
		return err
	}
	c.apply(closeWriteCalled)
	return nil
}

// ending reports whether c is closing or its socket has failed, and why. A connection that has
// failed may still be delivering input. It takes mu.
func (c *Conn) ending() (closing, failed bool, cause error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.closeBegun(), c.stage == broken, c.cause()
}

// close begins a graceful close. If a Detach is under way, close replaces it only when cause
// is not nil. It queues the protocol's farewell and ends the output under one hold of mu, so
// nothing can follow the farewell.
func (c *Conn) close(cause error) {
	if c.stage == closed {
		return
	}
	next := closeCalled
	if c.out.admit() == nil && c.protocol != nil {
		var farewell []byte
		farewell, next, cause = c.protocol.farewell(cause, c.stopping)
		c.out.queueFarewell(farewell)
	} else if c.takesLastMessages() {
		// No farewell can be sent any more, but its kind still decides whether messages are delivered.
		_, kind, reported := c.protocol.farewell(cause, c.stopping && !c.parting())
		if kind == partingBegun && c.takesInput() {
			c.in.offerAgain()
			return
		} else if reported == nil {
			cause = nil
		}
		if c.output == outputParting {
			next = answerAwaited
		}
	}
	c.addCause(cause)
	if c.closing() && (c.output != outputDetaching || cause == nil) {
		return
	}
	if next == partingBegun && !c.takesInput() {
		next = closeCalled
	} else if next != closeCalled {
		c.in.offerAgain() // The last messages, and the answer, may have been read already.
	}
	c.apply(next)
	switch {
	case c.stage >= established || !c.out.box.empty():
	case c.stage == handshaking && !c.cfg.secure: // Output from before StartTLS must still be sent.
		c.giveUpTLS(lostUnseen, nil)
	default:
		c.abortWith(nil)
	}
}

// awaitsAnswer reports whether the FIN is held back for the peer's answer to a farewell. Some
// peers lose the farewell if the FIN comes first.
func (c *Conn) awaitsAnswer() bool {
	return (c.output == outputParting || c.output == outputClosing && c.input == inputSkimmed) && !c.watchdog.foundOverdue()
}

// takesLastMessages reports whether nothing can be sent any more, but the messages of a protocol are
// still being delivered. They may still start work. A protocol with no OnData has no messages.
func (c *Conn) takesLastMessages() bool {
	return !c.closing() && (c.parting() || c.stage == broken && c.protocol != nil && c.handler.OnData != nil)
}

// overlooks reports whether the error of a callback or of work is only an effect of the end of a
// connection with a protocol: a Write came too late, or a reset cancelled a context. Such an error
// does not end the delivery of the last messages. If it may have cost one, OnClose gets the reset.
func (c *Conn) overlooks(err error) bool {
	switch {
	case c.protocol == nil || c.writable():
		return false
	case c.stage != broken:
		return cameTooLate(err) && (!c.closing() || c.input == inputEnded || c.input == inputFinished)
	case errors.Is(err, context.Canceled):
		c.noteCancelledWork()
		return true
	}
	return cameTooLate(err) || errors.Is(err, c.cause())
}

// canSendFIN reports whether the FIN is due now. It is never due after a loss of output that a
// FIN would hide. The watchdog then sends a reset instead, once the peer has the output from
// before the loss.
func (c *Conn) canSendFIN() bool {
	return (c.output == outputEnding || c.output == outputParting || c.output == outputClosing) &&
		c.out.flushed() && c.loss != lostUnseen && !c.awaitsAnswer()
}

func (c *Conn) canAdvanceClosing() bool {
	return c.bothEnded() || c.canSendFIN() || c.detachment().isDue()
}

// advanceClosing is the step of a visit that sends the FIN, once the kernel has all the output.
func (c *Conn) advanceClosing() {
	if c.bothEnded() {
		c.close(nil)
	} else if d := c.detachment(); d.isDue() {
		d.takeSocket()
	}
	if c.canSendFIN() && c.transport.end() {
		c.out.send()
	}
	if !c.canSendFIN() {
		return
	}
	// If the peer's FIN has come, the socket is about to be closed, which sends our FIN without a
	// call of shutdown.
	if c.output != outputClosing || c.input != inputFinished {
		if err := c.transport.closeWrite(c.sock()); err != nil {
			c.failSocket(err)
		}
	}
	c.apply(finSent)
}

// finished reports whether there is nothing left to wait for. A graceful close
// lingers, because closing a socket that still has input to come would make the
// kernel reset it and drop the output that the peer has not acknowledged.
func (c *Conn) finished() bool {
	switch {
	case c.stage >= broken:
		return c.stage == aborted
	case c.output == outputLingering:
		working := c.inFlight() > 0 && c.loss == lostNothing // Go was called while it was parting.
		return (c.input == inputFinished || c.watchdog.foundQuiet()) && !working
	}
	return c.output == outputDetaching && c.detachment().nc != nil
}

// finish closes the socket, releases mu and calls OnClose.
func (c *Conn) finish() {
	var handOver func()
	if c.output == outputDetaching && c.stage == established {
		handOver = c.detachment().handOver()
	}
	c.apply(socketClosed)
	if c.sock() != noSocket {
		c.ch.SetInterest(0) // Otherwise a duplicate of the descriptor would keep it in the poller's set.
		c.closeSocket()
	}
	c.transport.close(c.loss == lostUnseen)
	if c.pipe() != nil {
		c.pipe().release(handOver != nil)
	}
	l, err, source, onClose := c.ch.loop, c.cause(), c.cfg.source, c.handler.OnClose
	if c.protocol != nil {
		if verdict := c.protocol.end(err); c.traits&overruled == 0 && !isPanic(err) {
			err = verdict
		}
	}
	if handOver == nil || c.cfg.origin != byListener {
		l.counters.countClose(err)
	}
	if handOver != nil && c.cfg.followed {
		source = nil // The connection lives on, and its carrier tells the source when it closes.
	}
	c.release()
	c.unlock()

	l.counters.conns.Add(-1)
	if source != nil {
		source.connClosed()
	}
	if onClose != nil {
		l.callback(c.RemoteAddr(), func() { l.log.contain(c.peer, func() { onClose(c, err) }) })
	}
	if handOver != nil {
		handOver()
	}
	c.ch.Close() // This comes last, since Shutdown waits for it.
}

// closeSocket closes the socket, unless Control is using it. Control then calls this again.
func (c *Conn) closeSocket() {
	if c.sock() == noSocket || c.extras != nil && c.extras.controls > 0 {
		return
	}
	if reset := c.loss == lostUnseen; reset || c.isExposed() {
		c.sock().resetOnClose(reset) // SO_LINGER would make close block or drop output.
	}
	c.sock().closeQuickly()
}

// release frees a closed connection's buffers, and takes it out of its timers, queues and
// groups.
func (c *Conn) release() {
	c.in.buf, c.handler = nil, Handler{}
	for c.out.member != nil {
		c.out.dropMembership(c.out.member)
	}
	c.stopWatchdog()
	c.transport.stop()
	c.transport.wire().clear()
	c.in.charge()
	c.out.account()
	if x := c.extras; x != nil {
		x.detachment = nil
		x.timers.stop(c.ch.loop)
		c.releaseWork()
		c.leaveFlowControl()
		c.in.stopSplicing()
		c.in.stopPacing()
	}
}

// Abort drops the queued output and resets the connection, even one that is closing. OnClose
// gets cause. If cause is nil and the connection has no earlier error, OnClose gets
// net.ErrClosed.
func (c *Conn) Abort(cause error) {
	cause = vetted(cause)
	c.mu.Lock()
	defer c.unlock()
	if c.stage < aborted {
		c.traits |= overruled
	}
	c.abortWith(cause)
}

// abort is how a loop that is ending resets a connection. It takes mu.
func (c *Conn) abort(cause error) { c.Abort(cause) }

// abortWith is Abort for a caller that holds mu. If the connection is already aborted, cause
// is ignored unless it is a panic.
func (c *Conn) abortWith(cause error) {
	if c.apply(abortCalled) || c.stage == aborted && isPanic(cause) {
		c.dropOutput(lostUnseen, cause)
		c.transport.wire().clear()
		if c.protocol != nil {
			c.protocol.end(nil)
		}
		c.in.charge()
	}
}

// failSocket ends a connection whose socket has failed. As with package net, input that arrived
// first is still delivered.
func (c *Conn) failSocket(err error) {
	switch flushed := c.out.flushed(); {
	case c.stage == broken: // A second error must not cut short the input.
	case c.transport.hasEnded() && (c.input == inputEnded || c.input == inputFinished):
		// Only our close_notify is lost, and the peer has already sent its own and gone.
		c.transport.wire().clear()
		c.apply(finReceived)
	case c.apply(socketFailed):
		c.dropOutput(lostUnseen, err)
		if flushed && c.closeBegun() {
			c.traits |= saidAll
		}
		c.transport.wire().clear()
	case c.stage == failing:
		c.abortWith(nil) // A peer often hangs up after an alert, so err adds nothing.
	default:
		c.abortWith(err)
	}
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

// giveUpTLS drops the queued output, and closes once the transport's own bytes have been sent.
func (c *Conn) giveUpTLS(how loss, cause error) {
	c.apply(tlsGivenUp)
	c.apply(closeCalled)
	c.dropOutput(how, cause)
}

// dropOutput discards the output that the transport has not taken, and cancels the work that
// would add to it.
func (c *Conn) dropOutput(how loss, cause error) {
	if cause == nil && c.cause() == nil {
		cause = net.ErrClosed
	}
	c.joinCause(cause)
	c.loss = max(c.loss, how)
	c.out.box.clear()
	c.transport.stop()
	if c.takesLastMessages() || c.stage == broken && c.input == inputSkimmed {
		c.pending |= pendingFarewell // settleReset follows.
	} else if c.stage != broken || c.traits&peerClosed == 0 {
		c.cancelWork()
	}
}

// Detach takes the connection off its loop, and returns at once. Reading stops and queued
// output is sent, within the close timeout. Then OnClose gets nil, and f is called on a new
// goroutine. Its arguments are a blocking connection, which f must close, and the input that
// OnData had not consumed. If the connection fails first, OnClose gets the error and f is not
// called.
//
// Without TLS, nc is a *net.TCPConn or *net.UnixConn whose socket keeps its options. The
// exceptions are a connection from [Reactor.Listener] and one with the addresses of a PROXY header.
// For those, nc keeps the addresses, and has the type that a Listener's Accept returns.
//
// Under TLS, nc is a *tls.Conn that continues the session, and unread is decrypted text. With
// or without TLS, nc can be adopted again. On a WebSocket, Detach is an error.
func (c *Conn) Detach(f func(nc net.Conn, unread []byte)) error {
	if f == nil {
		return errNoFunc
	}
	return c.detach(func(nc net.Conn, unread []byte) { go f(nc, unread) })
}

// detach is Detach for a function that is to run on the loop. It takes mu.
func (c *Conn) detach(f func(nc net.Conn, unread []byte)) error {
	if c.protocol != nil {
		return opError("Detach", errHasProtocol)
	}
	c.mu.Lock()
	defer c.unlock()
	if err := c.out.admit(); err != nil {
		return err
	}
	c.apply(detachCalled)
	c.ensureExtras().detachment = &detachment{c: c, f: f}
	return nil
}

// A detachment is a call of Detach that is under way. The Conn's mu guards it.
type detachment struct {
	c       *Conn
	f       func(nc net.Conn, unread []byte)
	nc      net.Conn // nil until the output has been sent
	waiting bool     // The process has no descriptor to spare, and a timer will try again.
}

// detachment returns nil unless c is detaching.
func (c *Conn) detachment() *detachment {
	if c.output != outputDetaching || c.extras == nil {
		return nil
	}
	return c.extras.detachment
}

func (d *detachment) isDue() bool {
	return d != nil && d.nc == nil && !d.waiting && d.c.out.flushed() && !d.c.in.serving()
}

// takeSocket makes a net.Conn for the socket, which takes handOverCost descriptors for a moment.
func (d *detachment) takeSocket() {
	c := d.c
	netConn := c.sock().netConn
	if c.pipe() != nil {
		netConn = c.pipe().newEnd
	}
	var err error
	if d.nc, err = netConn(); lacksDescriptors(err) {
		d.waiting = true
		c.afterFunc(minAcceptBackoff, false, func() {
			c.mu.Lock()
			defer c.unlock()
			d.waiting = false
		})
	} else if err != nil {
		c.abortWith(err)
	}
}

const handOverCost = 2

// handOver returns the call of f.
func (d *detachment) handOver() func() {
	c := d.c
	peer, isTCP := c.remote.(*net.TCPAddr)
	own, _ := d.nc.RemoteAddr().(*net.TCPAddr)
	proxied := isTCP && peer.String() != own.String()
	nc, unread := c.transport.detach(d.nc), []byte(nil)
	if (c.cfg.followed || proxied) && c.transport.direct() {
		nc = &carrier{local: *c.local, remote: c.remote, socket: nc.(streamConn)}
	}
	if c.cfg.followed {
		carrierOf(nc).swapSource(c.cfg.source)
	}
	if c.in.buf != nil {
		unread = c.in.buf.Bytes()
	}
	return func() { d.f(nc, unread) }
}

// shutdown is how the loop asks a connection to finish, at Drain or Shutdown. It takes mu.
func (c *Conn) shutdown() {
	c.mu.Lock()
	defer c.unlock()
	c.askToFinish()
}

func (c *Conn) askToFinish() {
	if !c.stopping {
		c.stopping = true
		c.pending |= pendingShutdown
	}
}

// owesShutdown reports whether it is time to call OnShutdown or, if that is nil, to close.
func (c *Conn) owesShutdown() bool {
	hasHandler := c.stage != awaitingHeader && !c.has(pendingSetup)
	return c.has(pendingShutdown) && hasHandler && !c.owesOpen() && !c.closeBegun() &&
		(c.handler.OnShutdown != nil || !c.awaiting() && !c.in.serving())
}

func (c *Conn) announceShutdown() {
	if !c.owesShutdown() {
		return
	}
	c.take(pendingShutdown)
	if c.handler.OnShutdown == nil {
		c.close(nil)
	}
	c.notify(c.handler.OnShutdown)
}
