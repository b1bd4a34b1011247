package reactor

import (
	"cmp"
	"context"
	"iter"
	"net"
	"slices"
	"time"
)

// A Reactor is a base loop that accepts connections and a pool of loops that serve them. Its
// methods are safe from any goroutine.
type Reactor struct {
	pool *pool
}

// New returns a Reactor whose loops are running. End it with Shutdown or Close.
// Where there is no poller, as on Windows, the error is errors.ErrUnsupported.
func New(opts ...Option) (*Reactor, error) {
	cfg, err := newLoopConfig(false, opts)
	if err != nil {
		return nil, err
	}
	p, err := startPool(cfg)
	if err != nil {
		return nil, err
	}
	return &Reactor{pool: p}, nil
}

// Listen accepts connections on network "tcp", "tcp4", "tcp6" or "unix", at an address spelt as for
// net.Listen. It waits while a host name is resolved. A Unix path that exists is an error, even if
// a crash left it there.
//
// setup is called for each connection, on that connection's loop and before any
// callback, possibly before Listen returns. It is the place for the connection's
// own state: the callbacks it returns can close over it without a lock.
func (r *Reactor) Listen(network, address string, setup func(*Conn) Handler, opts ...SocketOption) (*Acceptor, error) {
	cfg, err := newSocketConfig(byListen, network, setup, opts)
	if err != nil {
		return nil, opError("Listen", err)
	}
	ln, err := listenConfig(cfg.beforeBind).Listen(context.Background(), network, address)
	if err != nil {
		return nil, opError("Listen", err)
	}
	a, err := newAcceptor(r.pool, ln, cfg)
	if err != nil {
		ln.Close()
	}
	return a, opError("Listen", err)
}

// Serve is Listen on a *net.TCPListener or a stream *net.UnixListener that exists already, such
// as one from socket activation or [Acceptor.File]. On success ln is closed and its socket
// lives on in the Acceptor; on an error the caller still owns ln. A wrapper, such as
// tls.NewListener's, is refused: use [WithTLS].
func (r *Reactor) Serve(ln net.Listener, setup func(*Conn) Handler, opts ...SocketOption) (*Acceptor, error) {
	cfg, err := newSocketConfig(byServe, networkOf(ln), setup, opts)
	if err != nil {
		return nil, opError("Serve", err)
	}
	a, err := newAcceptor(r.pool, ln, cfg)
	return a, opError("Serve", err)
}

// ListenPacket calls f, on the next loop, for each datagram that arrives on network "udp",
// "udp4" or "udp6" at address. A panic in f is logged, and only that datagram is lost. To use
// several loops, call ListenPacket once for each, with [WithReusePort].
func (r *Reactor) ListenPacket(network, address string, f func(*PacketConn, Packet), opts ...SocketOption) (*PacketConn, error) {
	if f == nil {
		return nil, errNoFunc
	}
	cfg, err := newSocketConfig(byListenPacket, network, nil, opts)
	if err != nil {
		return nil, opError("ListenPacket", err)
	}
	npc, err := listenConfig(cfg.beforeBind).ListenPacket(context.Background(), network, address)
	if err != nil {
		return nil, opError("ListenPacket", err)
	}
	defer npc.Close()
	pc, err := r.NextLoop().newPacketConn(npc.(*net.UDPConn), f)
	return pc, opError("ListenPacket", err)
}

// BaseLoop returns the loop that accepts.
func (r *Reactor) BaseLoop() *Loop { return r.pool.all[0] }

// Loops returns the loops that serve, in a new slice. With WithLoops(0) that is the base loop.
func (r *Reactor) Loops() []*Loop { return slices.Clone(r.pool.serving) }

// NextLoop returns the serving loops in turn.
func (r *Reactor) NextLoop() *Loop { return r.pool.next() }

// Stats returns the sum of every loop's figures, the base loop's included.
func (r *Reactor) Stats() (s Stats) {
	for _, l := range r.pool.all {
		s.add(l)
	}
	return s
}

// Conns returns the connections of all the loops: open, opening or closing, but not those whose
// PROXY header has yet to come. Each range takes a snapshot and then holds no lock, so its body
// may call anything, and may get a connection that has closed since the snapshot.
//
// Connections that are on their way to the Accept of a [Reactor.Listener] are left out too.
func (r *Reactor) Conns() iter.Seq[*Conn] {
	return func(yield func(*Conn) bool) {
		var conns []*Conn
		for _, l := range r.pool.all {
			for _, ch := range l.attached() {
				if c, ok := ch.owner.(*Conn); ok && c.listed() {
					conns = append(conns, c)
				}
			}
		}
		slices.Values(conns)(yield)
	}
}

// Drain is the first half of a graceful stop, and Shutdown follows it. It closes the acceptors
// and refuses new ones, calls OnShutdown on accepted and adopted connections, and waits until
// those have closed. A connection that is adopted later gets OnShutdown at once, and no handler
// gets it twice. Dialled connections, Dial, Connect, packet sockets and timers keep working, so
// that the last requests can still reach a backend.
//
// Beside an http.Server, stop in this order, so that no slow request delays the close frames:
//
//	srv.RegisterOnShutdown(func() { r.Drain(ctx) })
//	srv.Shutdown(ctx)
//	r.Drain(ctx)
//	r.Shutdown(ctx)
//
// If ctx ends first, Drain returns ctx's error and aborts nothing. If Close or Quit cuts it
// short, it returns net.ErrClosed. Drain may be called again. Like Shutdown, it returns an
// error if it is called on a loop, or in the work of an open connection.
func (r *Reactor) Drain(ctx context.Context) error {
	if err := r.pool.mayWait(); err != nil {
		return err
	}
	began := r.pool.live()
	if err := r.pool.drainInbound(ctx); err != nil {
		return err
	}
	if began && !r.pool.live() && !r.pool.emptied.Load() {
		return cmp.Or(r.Err(), net.ErrClosed)
	}
	return r.Err()
}

// Shutdown stops the Reactor gracefully. It closes the acceptors and packet sockets, refuses
// new Dials and Adopts, calls every connection's OnShutdown, and waits for them all to close.
// That takes about half a second if a peer stays connected, and a second more if a WebSocket's
// peer does not answer; see [WebSocket.Close]. If ctx ends first, it aborts the rest and returns
// ctx's error; if Close or Quit cuts it short, it returns net.ErrClosed. Even then it waits for a
// callback that is running. Called after Close, it only waits, and returns Err.
//
// When Shutdown returns, every OnClose has run, and no descriptor or goroutine is left. The
// exceptions are Go work that is still running a quarter of a second after its context was
// cancelled, and a bridged write that net/http or a wrapper does not end. Shutdown may be called
// again. On any loop, or in the Go or Await work of an open connection, it could deadlock, so it
// returns an error instead. In those places, start it with a go statement.
func (r *Reactor) Shutdown(ctx context.Context) error {
	if err := r.pool.mayWait(); err != nil {
		return err
	}
	// This runs on the base loop, so that every accepted connection has already reached its
	// loop.
	began := r.BaseLoop().QueueInLoop(r.pool.shutDown) == nil
	cut := net.ErrClosed
	select {
	case <-r.Done():
	case <-ctx.Done():
		cut = ctx.Err()
		r.Close()
		<-r.Done()
	}
	r.pool.awaitHelpers(250 * time.Millisecond)
	if began && !r.pool.emptied.Load() {
		return cmp.Or(r.Err(), cut)
	}
	return r.Err()
}

// Close aborts every connection and ends the loops, without waiting; Done tells
// when they have ended. It may be repeated, and always returns nil.
func (r *Reactor) Close() error {
	r.pool.stop()
	return nil
}

// Done returns a channel that is closed when every loop has ended.
func (r *Reactor) Done() <-chan struct{} { return r.pool.done }

// Err returns the failure of a poller that ended the Reactor. It is nil while the Reactor runs, and
// after Shutdown or Close.
func (r *Reactor) Err() error { return r.pool.failure() }
