package reactor

import (
	"cmp"
	"context"
	"errors"
	"net"
	"syscall"
)

// Dial starts a connection to address on network "tcp", "tcp4", "tcp6" or
// "unix", spelt as for net.Dial, and returns at once. setup runs on the loop
// before any callback. What is written before OnOpen is queued.
//
// Resolving and connecting happen off the loop, within [WithOpenTimeout], and
// their failure arrives at OnClose. Close or Abort cancels them. If Dial itself
// returns an error, no callback follows; it is net.ErrClosed after Quit or once
// Shutdown has begun.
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
	return l.newConn(cfg, textAddr{network, ""}, textAddr{network, address}, func(c *Conn) {
		ctx := c.context()
		l.spawn(func() {
			var err error
			if panicked := l.cfg.contain(c.peer, func() { err = c.dial(ctx, network, address) }); panicked != nil {
				err = panicked
			}
			if err != nil {
				c.Abort(err)
			}
		})
	})
}

// dial runs on a goroutine, and takes mu.
func (c *Conn) dial(ctx context.Context, network, address string) error {
	nc, err := resetting(*cmp.Or(c.cfg.dialer, new(net.Dialer))).DialContext(ctx, network, address)
	if err != nil {
		return err
	}
	defer nc.Close()
	s, err := c.cfg.takeOver(nc)
	if err != nil {
		return err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.stage != stageConnecting {
		s.close()
		return nil
	}
	s.resetOnClose(false)
	c.local, c.remote = nc.LocalAddr(), nc.RemoteAddr()
	c.connect(s)
	c.poke()
	return nil
}

// resetting makes d's sockets close with a reset. Package net closes one that
// connects just as the dial is cancelled, and output may have been queued for it.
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

// Adopt moves a *net.TCPConn or a stream *net.UnixConn to the loop: one hijacked
// from net/http, say. Pass what was already read from it with [WithInput]. On
// success nc is closed and the socket lives on in the Conn; on an error nc stays
// the caller's, and no callback follows. No other call on nc may be under way.
// Once Shutdown has begun the error is net.ErrClosed, so stop the source, the
// http.Server say, first.
//
// Any other net.Conn is refused, because a wrapper holds bytes or state that its
// socket lacks. In particular a *tls.Conn cannot be adopted. Instead, adopt the
// TCP connection before the handshake, with [WithTLS], or end TLS in front of the
// process.
func (l *Loop) Adopt(nc net.Conn, setup func(*Conn) Handler, opts ...SocketOption) (*Conn, error) {
	c, err := l.adopt(nc, setup, opts)
	return c, opError("Adopt", err)
}

func (l *Loop) adopt(nc net.Conn, setup func(*Conn) Handler, opts []SocketOption) (*Conn, error) {
	if nc == nil {
		return nil, errors.New("nil net.Conn")
	}
	cfg, err := newSocketConfig(byAdopt, networkOf(nc), setup, opts)
	if err != nil {
		return nil, err
	}
	s, err := cfg.takeOver(nc)
	if err != nil {
		return nil, err
	}
	input := cfg.input
	cfg.input = nil
	c, err := l.newConn(cfg, nc.LocalAddr(), nc.RemoteAddr(), func(c *Conn) {
		nc.Close()
		if len(input) > 0 {
			c.in = new(Buffer)
			c.in.Write(input)
			c.owed |= oweInput
		}
		c.connect(s)
	})
	if err != nil {
		s.close()
	}
	return c, err
}

// networkOf returns the network of a connection or listener that streamOf takes.
func networkOf(v any) string {
	switch v.(type) {
	case *net.UnixConn, *net.UnixListener:
		return "unix"
	}
	return "tcp"
}

// takeOver returns a duplicate of nc's socket, with the options set.
func (cfg *socketConfig) takeOver(nc net.Conn) (socket, error) {
	s, err := streamOf(nc)
	if err != nil {
		return noSocket, err
	}
	cfg.tune(s) // fails only if the peer has gone, which the first read reports
	return s, nil
}
