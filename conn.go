package reactor

import (
	"context"
	"errors"
	"net"
	"sync"
	"sync/atomic"
	"time"
)

// A Conn is a TCP or Unix stream connection, served by one loop. Its methods are
// safe from any goroutine, and only WaitSent and a BlockingWriter block. A Conn is
// never reused: after it closes, methods return net.ErrClosed or do nothing.
type Conn struct {
	// Fixed.
	ch  Channel
	cfg *socketConfig

	// Written under mu; connections that this one throttles read it without.
	congested atomic.Bool

	// mu guards all that follows. The loop holds it for a whole visit, except
	// during callbacks. Its holder may take the loop's lock, never another Conn's.
	// Unexported methods need it held, unless they say otherwise.
	mu sync.Mutex
	connState

	// sock is valid from stageHandshaking to stageAborted. Only the loop closes
	// it, or the last Control call if one is under way then.
	sock socket

	local, remote net.Addr
	handler       Handler
	in            *Buffer // unconsumed input, or nil; during OnData, its argument
	out           outbox
	counted       int64 // our share of Stats.Queued
	tls           *tlsLayer
	watchdog      *watchdog
	rare          *connRare
}

// connRare is what most connections never need, kept apart so that they do not
// pay for it.
type connRare struct {
	err        error           // for OnClose
	ctx        context.Context // ends when the connection fails or closes
	cancel     context.CancelFunc
	timers     timerGroup
	workFailed bool     // and the replies from its place on were dropped
	inFlight   int      // calls of Go that have not finished
	workers    []uint64 // their goroutines
	controls   int      // calls of Control under way
	sinks      []*Conn  // other connections whose congestion pauses this one
	sources    map[*Conn]int
	mark       *sentMark // the latest of WaitSent
	detached   func(net.Conn, []byte)
}

func (c *Conn) extra() *connRare {
	if c.rare == nil {
		c.rare = &connRare{timers: timerGroup{stopped: c.stage == stageClosed}}
	}
	return c.rare
}

func (c *Conn) context() context.Context {
	x := c.extra()
	if x.ctx == nil {
		x.ctx, x.cancel = context.WithCancel(context.Background())
	}
	return x.ctx
}

// newConn puts a connection on the loop and calls begin on it, locked, before
// the loop's first visit. If it fails, nothing has happened.
func (l *Loop) newConn(cfg *socketConfig, local, remote net.Addr, begin func(*Conn)) (*Conn, error) {
	c := &Conn{cfg: cfg, sock: noSocket, local: local, remote: remote}
	c.owed, c.ownSink = oweSetup|oweOpen, cfg.origin&dialled == 0
	c.mu.Lock()
	defer c.mu.Unlock()
	if err := l.attach(&c.ch, c, int(noSocket), 0); err != nil {
		return nil, err
	}
	l.counters.conns.Add(1)
	begin(c)
	c.poke()
	return c, nil
}

// call runs one of the connection's callbacks, with mu released.
func (c *Conn) call(f func() error) {
	l := c.ch.loop
	var err error
	l.inCallback.Store(true)
	c.mu.Unlock()
	panicked := l.cfg.contain(c.peer, func() { err = f() })
	c.mu.Lock()
	l.inCallback.Store(false)
	switch {
	case panicked != nil:
		c.drop(panicked)
	case err != nil:
		// Once a connection is ending, net.ErrClosed is an effect, not a cause.
		if !errors.Is(err, net.ErrClosed) || !c.closing() && c.stage != stageBroken {
			c.addCause(err)
		}
		c.beginClose()
	}
}

// peer is for logs. It takes mu.
func (c *Conn) peer() any { return c.RemoteAddr() }

// Loop returns the loop that runs the connection's callbacks.
func (c *Conn) Loop() *Loop { return c.ch.loop }

// LocalAddr returns this end's address, also after the connection has closed.
// Until a dial has succeeded it is an empty address, not nil. Do not modify it.
func (c *Conn) LocalAddr() net.Addr {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.local
}

// RemoteAddr returns the peer's address, also after the connection has closed.
// Until a dial has succeeded it is the text that was dialled, not a
// *net.TCPAddr. Do not modify it.
func (c *Conn) RemoteAddr() net.Addr {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.remote
}

// Control calls f with the socket's descriptor, to set options or read TCP_INFO.
// The descriptor stays open until f returns. f must not read, write or close it,
// or make it blocking. SO_LINGER has no effect: use Close or Abort. Control fails
// before a dial has connected, and with net.ErrClosed once the connection is
// aborted or has reached OnClose.
func (c *Conn) Control(f func(fd uintptr)) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	switch {
	case c.stage >= stageAborted:
		return net.ErrClosed
	case c.stage == stageConnecting:
		return errors.New("reactor: Control: not connected yet")
	}
	c.extra().controls++
	c.mu.Unlock()
	defer func() {
		c.mu.Lock()
		if c.rare.controls--; c.stage == stageClosed {
			c.closeSocket()
		}
	}()
	f(uintptr(c.sock))
	return nil
}

// closeSocket leaves the socket to Control, if that is using it.
func (c *Conn) closeSocket() {
	if c.rare != nil && c.rare.controls > 0 {
		return
	}
	// Whoever else has had the socket may have set SO_LINGER, which would make
	// close block or drop output. A call of Control has made c.rare.
	if c.lost || c.rare != nil || c.cfg.shared.Load() {
		c.sock.resetOnClose(c.lost)
	}
	c.sock.closeQuickly()
}

// AfterFunc is [Loop.AfterFunc] for a callback of c: a panic in f aborts only c,
// and the timer stops for good at Abort or OnClose. It runs on after Close, while
// input is being discarded, so stop a heartbeat before you close.
func (c *Conn) AfterFunc(d time.Duration, f func()) *Timer { return c.startTimer(d, false, f) }

// Every is [Loop.Every] for a callback of c, as with [Conn.AfterFunc].
func (c *Conn) Every(d time.Duration, f func()) *Timer { return c.startTimer(d, true, f) }

func (c *Conn) startTimer(d time.Duration, every bool, f func()) *Timer {
	if f == nil {
		panic(errNoFunc)
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	traits := &timerTraits{loop: c.ch.loop, group: &c.extra().timers, every: every}
	return traits.start(d, func() {
		c.mu.Lock()
		if c.owed&oweSetup != 0 {
			c.visit(0)
		}
		if c.stage < stageAborted {
			c.call(func() error { f(); return nil })
		}
		c.mu.Unlock()
	})
}
