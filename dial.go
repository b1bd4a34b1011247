package reactor

import (
	"cmp"
	"context"
	"math/rand/v2"
	"net"
	"net/netip"
	"sync"
	"syscall"
	"time"
)

// Dial starts a connection to address on network "tcp", "tcp4", "tcp6" or "unix", spelt as for
// net.Dial, and returns at once. setup runs on the loop before any callback. What is written before
// OnOpen is queued.
//
// Resolving and connecting never block the loop. [WithOpenTimeout] limits them, and OnClose
// gets their error. Close or Abort cancels them. If Dial itself returns an error, no callback
// follows. After Quit, or once Shutdown has begun, that error is net.ErrClosed.
//
// A dialled connection keeps reading however much output it has queued; see
// [Conn.ThrottleBy].
func (l *Loop) Dial(network, address string, setup func(*Conn) Handler, opts ...SocketOption) (*Conn, error) {
	cfg, err := newDialConfig(byDial, network, address, setup, opts)
	if err != nil {
		return nil, opError("Dial", err)
	}
	c, err := l.dial(network, address, cfg)
	return c, opError("Dial", err)
}

func newDialConfig(by origin, network, address string, setup func(*Conn) Handler, opts []SocketOption) (*socketConfig, error) {
	cfg, err := newSocketConfig(by, network, setup, opts)
	if err == nil && !cfg.unix {
		cfg.host, _, err = net.SplitHostPort(address)
	}
	return cfg, err
}

func (l *Loop) dial(network, address string, cfg *socketConfig) (*Conn, error) {
	if l.alarm != nil {
		return nil, errOnlyPipes
	}
	return l.newConn(cfg, new(net.Addr(textAddr{network, ""})), textAddr{network, address}, func(c *Conn) {
		if to, ok := literalAddress(network, address); ok && cfg.dialer == nil {
			// If this fails at once, package net tries again below, so that the error is
			// package net's own.
			if s, err := startConnecting(to, cfg.tuneDialled); err == nil {
				c.useConnectingSocket(s)
				return
			}
		}
		ctx := c.workContext()
		l.spawn(func() {
			var err error
			if panicked := l.log.contain(c.peer, func() { err = c.dial(ctx, network, address, cfg) }); panicked != nil {
				err = panicked
			}
			if err != nil {
				c.Abort(err)
			}
		})
	})
}

// literalAddress returns an address that the loop can connect to by itself, with no goroutine.
// An address that needs looking up or interpreting is left to package net, which takes 25% more
// CPU (benchmark: relay-churn).
func literalAddress(network, address string) (netip.AddrPort, bool) {
	to, err := netip.ParseAddrPort(address)
	ip := to.Addr()
	fits := network == "tcp" || network == "tcp4" && ip.Is4() || network == "tcp6" && ip.Is6()
	return to, err == nil && fits && to.Port() != 0 && ip.Zone() == "" && !ip.IsUnspecified() && !ip.Is4In6()
}

// resetting makes d's sockets close with a reset. Package net closes a socket that connects
// just as the dial is cancelled. Output may have been queued for that connection, so the peer
// must not see a clean EOF.
func resetting(d net.Dialer) *net.Dialer {
	control, controlContext := d.Control, d.ControlContext
	d.ControlContext = func(ctx context.Context, network, address string, raw syscall.RawConn) error {
		raw.Control(func(fd uintptr) { socket(fd).resetOnClose(true) })
		switch {
		case controlContext != nil:
			return controlContext(ctx, network, address, raw)
		case control != nil:
			return control(network, address, raw)
		}
		return nil
	}
	return &d
}

// A textAddr stands in for an address that is not known yet.
type textAddr struct{ network, text string }

func (a textAddr) Network() string { return a.network }
func (a textAddr) String() string  { return a.text }

// A Connector keeps a connection to one address, and dials again whenever the connection closes
// or an attempt fails. It stops at Close, or when its loop ends.
type Connector struct {
	// Fixed.
	loop     *Loop
	attempts *attempts // a pointer, so that a Connector is comparable
	cfg      *socketConfig

	// mu guards what follows. Its holder may take a Conn's lock.
	mu       sync.Mutex
	conn     *Conn         // the current attempt; nil between attempts
	openedAt int64         // when it reached OnOpen; 0 if it has not
	ready    bool          // Its OnOpen has returned.
	news     chan struct{} // if not nil, closed when ready or closed is set
	backoff  time.Duration
	retry    *Timer
	closed   bool
}

// attempts starts and cancels a Connector's attempts. Both need the Connector's mu.
type attempts struct {
	start  func() error
	cancel context.CancelFunc // ends an attempt that has no Conn yet; or nil
}

// Connect is Dial with reconnection. Each attempt is a new Conn, with its own call of setup and
// its own OnClose, which tells why it failed or ended. Output is not carried from one attempt
// to the next.
//
// The wait between attempts grows as [WithReconnectDelay] says. It starts over after a connection that
// stayed open for at least the first wait, so a server that accepts and hangs up is not hammered.
func (l *Loop) Connect(network, address string, setup func(*Conn) Handler, opts ...SocketOption) (*Connector, error) {
	cfg, err := newDialConfig(byConnect, network, address, setup, opts)
	if err != nil {
		return nil, opError("Connect", err)
	}
	k := &Connector{loop: l, cfg: cfg}
	k.attempts = &attempts{start: func() (err error) {
		k.conn, err = l.dial(network, address, cfg)
		return err
	}}
	cfg.source = k
	if err := k.dial(); err != nil {
		return nil, opError("Connect", err)
	}
	return k, nil
}

// Conn returns the current connection if it has opened, and otherwise nil.
func (k *Connector) Conn() *Conn {
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.openedAt == 0 {
		return nil
	}
	return k.conn
}

// Wait returns the current connection once it is open and its OnOpen has returned. If there is
// no such connection now, Wait blocks until there is. It returns ctx's error if ctx ends first,
// and net.ErrClosed once the Connector has ended, by Close or with its loop. On a loop it
// cannot wait, and returns an error instead.
func (k *Connector) Wait(ctx context.Context) (*Conn, error) {
	for {
		c, news, err := k.look()
		if c != nil || err != nil {
			return c, err
		}
		if currentLoop() != nil {
			return nil, errOnLoop
		}
		select {
		case <-news:
		case <-k.loop.dialling.Done():
			return nil, net.ErrClosed
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
}

// look returns the open connection or, if there is none, a channel that is closed when that
// may have changed.
func (k *Connector) look() (*Conn, <-chan struct{}, error) {
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.closed || !k.loop.live() {
		return nil, nil, net.ErrClosed
	}
	if k.ready {
		if closing, failed, _ := k.conn.ending(); !closing && !failed {
			return k.conn, nil, nil
		}
	}
	if k.news == nil {
		k.news = make(chan struct{})
	}
	return nil, k.news, nil
}

// tellWaiters wakes the calls of Wait. It needs k.mu.
func (k *Connector) tellWaiters() {
	if k.news != nil {
		close(k.news)
		k.news = nil
	}
}

// Close stops reconnecting and closes the current connection as [Conn.Close] does. A second Close
// returns net.ErrClosed.
func (k *Connector) Close() error {
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.closed {
		return net.ErrClosed
	}
	k.closed = true
	k.tellWaiters()
	k.retry.Stop()
	if k.attempts.cancel != nil {
		k.attempts.cancel()
	}
	if k.conn != nil {
		k.conn.Close()
	}
	return nil
}

func (k *Connector) dial() error {
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.closed {
		return nil
	}
	return k.attempts.start()
}

// attemptOffLoop starts an attempt that blocks, and that has a Conn only if it succeeds. It needs mu.
func (k *Connector) attemptOffLoop(attempt func(context.Context) error) error {
	l := k.loop
	if l.dialling.Err() != nil {
		return net.ErrClosed
	}
	ctx, cancel := l.openingContext(k.cfg)
	k.attempts.cancel = cancel
	l.spawn(func() {
		defer cancel()
		var err error
		panicked := l.log.contain(func() any { return "a Connector" }, func() { err = attempt(ctx) })
		if err != nil && ctx.Err() != context.Canceled {
			l.log.slog().Warn("reactor: could not connect; will retry", "err", err)
		}
		if err != nil || panicked != nil {
			k.connClosed()
		}
	})
	return nil
}

// use gives the Connector the Conn of such an attempt, before its OnOpen.
func (k *Connector) use(c *Conn) {
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.conn = c; k.closed {
		c.Close()
	}
}

func (k *Connector) connOpening() {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.openedAt = cmp.Or(k.openedAt, k.loop.clock())
}

func (k *Connector) connOpened() {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.ready = true
	k.tellWaiters()
}

func (k *Connector) connClosed() {
	k.mu.Lock()
	defer k.mu.Unlock()
	first, limit := k.cfg.minBackoff, k.cfg.maxBackoff
	if k.backoff == 0 || k.openedAt != 0 && k.loop.clock() >= after(k.openedAt, first) {
		k.backoff = first
	} else {
		k.backoff += min(k.backoff, limit-k.backoff)
	}
	k.conn, k.openedAt, k.ready = nil, 0, false
	if !k.closed {
		// Jitter keeps the clients of a restarted server from returning together.
		wait := k.backoff - rand.N(k.backoff/2+1)
		k.retry = k.loop.AfterFunc(wait, func() { k.dial() }) // fails only when the loop is stopping
	}
}
