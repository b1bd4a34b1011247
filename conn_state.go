package reactor

import (
	"crypto/tls"
	"errors"
	"net"
)

// This file is the connection's state machine: every change of stage or output
// is here. Other goroutines change the state and poke the loop; the loop's visit
// then does whatever the state calls for.

// A stage is how far the socket has come.
//
//	connecting -> handshaking <-> established -> broken -> aborted -> closed
//
// Any may be skipped, and only StartTLS goes back.
type stage uint8

const (
	stageConnecting  stage = iota // a goroutine is dialling
	stageHandshaking              // TLS
	stageEstablished
	stageBroken  // the peer has gone; what it sent first is still being delivered
	stageAborted // output is dropped; the next visit resets the socket
	stageClosed
)

// An output is what the user has asked of the sending direction.
//
//	open --CloseWrite--> ending --flushed, FIN--> ended
//	 | \                   | Close or EOF           | Close or EOF
//	 |  '----Close-----> closing --flushed, FIN--> lingering --EOF or quiet--> closed
//	 '--Detach--> detaching --flushed--> closed
type output uint8

const (
	outputOpen output = iota
	outputEnding
	outputEnded
	outputDetaching // from here on, the handler gets no input
	outputClosing   // from here on, input is discarded
	outputLingering
)

// A debt is a set of things that the loop has yet to do for a connection.
type debt uint8

const (
	oweSetup     debt = 1 << iota
	oweOpen           // OnOpen
	oweShutdown       // OnShutdown
	oweDrain          // OnDrain, and waking the connections that this one throttles
	oweInput          // after a pause, offering leftover input again
	oweHandshake      // starting it, or waiting for the hello
	oweRecords        // reading what may wait inside crypto/tls
)

type connState struct {
	stage  stage
	output output
	owed   debt
	eof    bool // the peer has finished sending, and we have read it all
	fin    bool // the socket is at its end too; under TLS, eof can come first
	lost   bool // output was dropped, so the peer must not see a clean EOF

	// Flow control.
	pausedByUser bool
	ownSink      bool
	drainFirst   bool

	// Dealings with the loop.
	interest Events
	blocked  bool // the socket is full: wait for Writable
	hungUp   bool // the poller would report Hangup every turn
	poked    bool // a visit is coming or under way
}

func (s *connState) writable() bool { return s.output == outputOpen && s.stage < stageBroken }

// closing reports whether the handler has had its last callback but OnClose.
func (s *connState) closing() bool { return s.output >= outputDetaching || s.stage >= stageAborted }

// pay clears a debt and reports whether it was owed.
func (s *connState) pay(d debt) bool {
	owed := s.owed&d != 0
	s.owed &^= d
	return owed
}

func (c *Conn) poke() {
	if !c.poked && c.stage != stageClosed {
		c.poked = true
		c.ch.schedule()
	}
}

// handle, shutdown and abort make a Conn its Channel's owner. They take mu.

func (c *Conn) handle(ready Events) {
	c.mu.Lock()
	c.visit(ready)
	c.mu.Unlock()
}

func (c *Conn) shutdown() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.owed |= oweShutdown
	c.poke()
}

func (c *Conn) abort(cause error) { c.Abort(cause) }

// visit is the connection's turn on the loop.
func (c *Conn) visit(ready Events) {
	if c.stage == stageClosed {
		return
	}
	c.poked = true
	if ready&^Readable != 0 {
		c.notice(ready)
	}
	if c.owed&^oweInput != 0 {
		c.announce()
	}
	// After a drain, OnDrain and input take turns to go first, since either may
	// congest the connection again. The poller could not report input meanwhile.
	drained := c.owed&oweDrain != 0
	if drained {
		if c.drainFirst = !c.drainFirst; c.drainFirst {
			c.announceDrain()
		}
	}
	c.receive(ready&^Writable != 0 || drained && c.ownSink)
	c.announceDrain()
	c.flush()
	c.settle()
}

func (c *Conn) notice(ready Events) {
	c.hungUp = c.hungUp || ready&(Hangup|Failed) != 0
	// A handshake finds a failure by reading, after the alert that explains it.
	if ready&Failed != 0 && c.stage == stageEstablished {
		c.fail(c.sock.failure())
	}
	c.blocked = false
	c.flush()
}

// announce makes the callbacks that are owed and come before input.
func (c *Conn) announce() {
	if c.pay(oweSetup) {
		var h Handler
		c.call(func() error { h = c.cfg.setup(c); return nil })
		c.handler = h
	}
	if c.stage >= stageEstablished && c.pay(oweOpen) {
		c.notify(c.handler.OnOpen)
	}
	if c.pay(oweShutdown) {
		if c.handler.OnShutdown == nil {
			c.beginClose()
		}
		c.notify(c.handler.OnShutdown)
	}
}

func (c *Conn) notify(f func(*Conn) error) {
	if f != nil && !c.closing() {
		c.call(func() error { return f(c) })
	}
}

// settle ends a visit: it takes the steps that need no more events, and says
// which events the connection waits for. No callback but OnClose comes after
// flush, so nothing can be left undone.
func (c *Conn) settle() {
	if c.output != outputOpen {
		c.advanceOutput()
	}
	if interest := c.wantedInterest(); interest != c.interest {
		if err := c.ch.SetInterest(interest); err != nil {
			c.drop(err)
		}
		c.interest = interest
	}
	if c.stage == stageAborted || c.done() {
		c.finish()
		return
	}
	c.armWatchdog()
	c.poked = false
	if c.owed&(oweShutdown|oweDrain|oweHandshake) != 0 || c.stage == stageBroken ||
		c.stage == stageEstablished && (c.owed&oweOpen != 0 || c.inputWaits()) {
		c.poke()
	}
}

func (c *Conn) advanceOutput() {
	if c.eof && c.output < outputDetaching {
		c.beginClose()
	}
	if c.output != outputEnding && c.output != outputClosing || !c.flushed() || c.lost {
		return
	}
	if c.tls != nil && !c.tls.notifyClose() {
		return
	}
	if !c.fin && c.sock.closeWrite() != nil { // after fin, the close that follows sends ours
		c.fail(c.sock.failure())
	}
	if c.output == outputEnding {
		c.output = outputEnded
	} else {
		c.output = outputLingering
	}
}

// done reports whether a graceful close or a Detach has nothing left to wait
// for. Closing a socket that still has input to come would make the kernel
// reset it and drop the output that the peer has not acknowledged.
func (c *Conn) done() bool {
	return c.output == outputLingering && (c.fin || c.watchdog.quiet()) ||
		c.output == outputDetaching && c.flushed()
}

func (c *Conn) wantedInterest() (interest Events) {
	if c.stage == stageConnecting || c.stage >= stageBroken || c.done() {
		return 0
	}
	if c.wantsRead() {
		interest |= Readable
	}
	if c.blocked {
		interest |= Writable
	}
	if interest == 0 && !c.hungUp {
		return Failed // even a paused connection hears of a reset
	}
	return interest
}

// connect gives the connection its socket.
func (c *Conn) connect(s socket) {
	c.sock, c.ch.fd, c.stage = s, int32(s), stageEstablished
	if c.cfg.tls != nil {
		c.beginTLS(c.cfg.tls, c.cfg.tlsRole(), new(outbox))
	}
}

// beginTLS has the contents of clear sent before the handshake.
func (c *Conn) beginTLS(cfg *tls.Config, role TLSRole, clear *outbox) {
	c.stage, c.tls = stageHandshaking, newTLSLayer(c, cfg, role)
	c.tls.wire, *clear = *clear, outbox{}
	c.owed |= oweHandshake
}

func (c *Conn) endHandshake() {
	c.stage, c.hungUp = stageEstablished, false
	c.owed |= oweRecords
	c.poke()
}

// setOutput starts CloseWrite or Detach.
func (c *Conn) setOutput(o output) error {
	if !c.writable() {
		return net.ErrClosed
	}
	c.output = o
	c.poke()
	return nil
}

// beginClose is Close. It does nothing to a connection that is closing, but an
// error turns a Detach into a Close.
func (c *Conn) beginClose() {
	switch {
	case c.output == outputDetaching && c.cause() != nil:
		c.output = outputClosing
	case c.closing():
	case c.stage == stageBroken:
		c.stage = stageAborted
	case c.stage < stageEstablished && c.owed&oweOpen != 0 && c.out.empty():
		c.drop(nil)
	case c.output == outputEnded:
		c.output = outputLingering
	default:
		c.output = outputClosing
	}
	c.poke()
}

// fail ends a connection whose socket or TLS layer has failed. As with package
// net, input that arrived first is still delivered.
func (c *Conn) fail(err error) {
	if c.tls != nil && c.tls.notified && c.eof {
		c.tls.wire.clear() // only close_notify, to a peer that has said its own and gone
		c.fin = true
		return
	}
	deliver := c.stage == stageEstablished && !c.closing()
	if c.drop(err); deliver {
		c.stage = stageBroken
	}
}

// drop is Abort. Without any cause, OnClose gets net.ErrClosed.
func (c *Conn) drop(cause error) {
	if c.stage == stageClosed || c.stage == stageAborted && !errors.Is(cause, errPanic) {
		return
	}
	if cause == nil && c.cause() == nil {
		cause = net.ErrClosed
	}
	c.addCause(cause)
	c.stage, c.lost = stageAborted, true
	c.out.clear()
	if c.tls != nil {
		c.tls.wire.clear()
	}
	c.queueChanged()
	if c.rare.cancel != nil {
		c.rare.cancel()
	}
	c.poke()
}

// finish closes the socket and calls OnClose.
func (c *Conn) finish() {
	var handOver func()
	if c.output == outputDetaching && !c.lost {
		handOver = c.takeForDetach()
	}
	c.stage = stageClosed
	if c.sock != noSocket {
		c.ch.SetInterest(0) // first, or a duplicate of the descriptor would keep it in the set
		c.closeSocket()
	}
	c.release()
	l, err, onClose := c.ch.loop, c.cause(), c.handler.OnClose
	c.handler = Handler{}
	l.counters.countClose(err)

	c.mu.Unlock()
	if c.cfg.closed != nil {
		c.cfg.closed()
	}
	if onClose != nil {
		l.callback(func() { l.cfg.contain(c.peer, func() { onClose(c, err) }) })
	}
	if handOver != nil {
		go handOver()
	}
	c.ch.Close() // last, since Shutdown waits for it
	c.mu.Lock()
}
