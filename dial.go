package reactor

import (
	"context"
	"net"
	"net/netip"
	"syscall"
)

// Dial starts a connection to address on network "tcp", "tcp4", "tcp6" or
// "unix", spelt as for net.Dial, and returns at once. setup runs on the loop
// before any callback. What is written before OnOpen is queued.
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
