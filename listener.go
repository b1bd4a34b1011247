package reactor

import (
	"net"
	"sync"
)

// Listener is like [Adoptable], but adds what a public port needs: a connection limit and the
// PROXY protocol. It takes ln over as [Reactor.Serve] does, and returns a listener for an
// http.Server or any other server of package net. The loops accept each connection, read its
// PROXY header and do its TLS handshake. Accept then returns it as a blocking net.Conn, which
// [Loop.Adopt] and [Loop.Upgrade] take.
//
// Listener takes the options WithProxyProtocol, WithTLS, WithMaxConns, WithOpenTimeout,
// WithCloseTimeout (for a refused handshake), WithBacklog, WithKeepAlive, WithNagle and
// WithLoopPicker. These timeouts stop applying once a connection is ready for Accept, so set
// the server's own timeouts as well.
//
// Under WithTLS, Accept returns a *tls.Conn whose handshake is done: call the server's
// Serve, not ServeTLS. For HTTP/2, list "h2" and "http/1.1" in the config's NextProtos.
// A connection that fails to open is counted in [Stats] and logged at level Debug.
//
// A connection keeps the addresses of its PROXY header, and counts towards WithMaxConns, until
// it is closed, however often it is adopted or detached. While 128 connections wait for Accept,
// or the process is out of descriptors, newcomers wait in the backlog. [Reactor.Conns]
// does not include these connections.
//
// Accept returns net.ErrClosed after the listener's Close, and after the Reactor's Drain,
// Shutdown or Close. Each of those also closes the connections that Accept has not returned.
// The caller must close the connections that Accept has returned. The listener also has a File
// method, like [Acceptor.File].
func (r *Reactor) Listener(ln net.Listener, opts ...SocketOption) (net.Listener, error) {
	public := &listener{loops: r.pool.serving}
	public.changed.L = &public.mu
	cfg, err := newSocketConfig(byListener, networkOf(ln), public.setup, opts)
	if err != nil {
		return nil, opError("Listener", err)
	}
	cfg.followed, cfg.afterClose = true, public.closeUnaccepted
	public.mu.Lock() // The loops may have a connection ready before newAcceptor returns.
	defer public.mu.Unlock()
	public.Acceptor, err = newAcceptor(r.pool, ln, cfg)
	if err != nil {
		return nil, opError("Listener", err)
	}
	return public, nil
}

// A listener is an Acceptor whose connections leave their loops as soon as they are
// open, and wait in a queue for Accept.
type listener struct {
	// Fixed.
	*Acceptor
	loops []*Loop

	// mu guards what follows. Its holder may take the Acceptor's lock.
	mu      sync.Mutex
	changed sync.Cond
	ready   fifo[net.Conn]
	closed  bool
}

// maxReady is how many open connections may wait for Accept before the Acceptor pauses.
const maxReady = 128

func (ln *listener) setup(*Conn) Handler {
	return Handler{
		OnOpen: func(c *Conn) error { return c.detach(ln.enqueue) },
		OnClose: func(c *Conn, err error) {
			if err != nil {
				c.Loop().log.slog().Debug("reactor: a connection failed to open", "addr", c.RemoteAddr().String(), "err", err)
			}
		},
	}
}

// enqueue runs on the loop that nc has just left.
func (ln *listener) enqueue(nc net.Conn, unread []byte) {
	carrierOf(nc).putBack(unread) // These bytes followed a PROXY header. Under TLS there are none, since the session has them.
	ln.mu.Lock()
	defer ln.mu.Unlock()
	if ln.closed {
		carrierOf(nc).Close()
		return
	}
	ln.ready.push(nc)
	ln.setPaused(ln.ready.len() >= maxReady)
	ln.changed.Signal()
}

// Accept waits for the next open connection.
func (ln *listener) Accept() (net.Conn, error) {
	ln.mu.Lock()
	defer ln.mu.Unlock()
	for ln.ready.len() == 0 {
		if ln.closed {
			return nil, net.ErrClosed
		}
		ln.changed.Wait()
	}
	nc := ln.ready.pop()
	ln.setPaused(ln.ready.len() >= maxReady)
	return nc, nil
}

// closeUnaccepted is called after the Acceptor's Close. It ends Accept, and closes the
// connections that are in the queue or still opening.
func (ln *listener) closeUnaccepted() {
	ln.mu.Lock()
	ln.closed = true
	for ln.ready.len() > 0 {
		carrierOf(ln.ready.pop()).Close() // A tls.Conn's own Close would write, and could block a loop.
	}
	ln.changed.Broadcast()
	ln.mu.Unlock()

	for _, l := range ln.loops {
		for _, ch := range l.attached() {
			if c, isConn := ch.owner.(*Conn); isConn && ln.isOpening(c) {
				c.Abort(nil)
			}
		}
	}
}

// isOpening reports whether c came from this listener, and has yet to leave its first loop.
func (ln *listener) isOpening(c *Conn) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.cfg.origin == byListener && c.cfg.source == ln.Acceptor
}
