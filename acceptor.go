package reactor

import (
	"net"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"sync"
	"time"
)

// An Acceptor is a listening socket on a Reactor's base loop. It distributes the connections
// that it accepts among the serving loops.
//
// When accept fails, for example because descriptors have run out, the Acceptor logs the error,
// leaves clients waiting in the backlog and tries again shortly. It never gives up.
type Acceptor struct {
	// Fixed.
	ch       Channel
	cfg      *socketConfig
	addr     net.Addr
	wildcard bool // The address is a wildcard, so each connection's local address must come from the kernel.

	// mu guards what follows. It is held across accept, so that Close can close
	// sock from any goroutine. Its holder may take a loop's lock.
	mu       sync.Mutex
	sock     socket // noSocket once closed
	open     int    // how many accepted connections are still open
	shared   bool   // Other code has had the socket, and may have changed its options or made it block.
	paused   bool   // A Listener has too many connections waiting for Accept.
	backoff  time.Duration
	retry    *Timer // pending while backing off
	path     string // the Unix socket's path, if Close should remove it
	pathInfo os.FileInfo

	// Loop only.
	loops    []*Loop // a copy, so that a picker cannot change the pool's slice
	dealt    int     // the index of the next loop; sharing the counter of NextLoop would skip loops
	heritage heritage
}

// A heritage says whether accepted sockets get their options from the listener. Setting
// them on each socket instead takes 8% more CPU (benchmark: churn).
type heritage uint8

const (
	heritageUnknown heritage = iota // Sockets inherit options on Linux, but not on gVisor.
	heritageWhole
	heritageNone
)

const (
	acceptBudget     = 64 // connections in one turn
	minAcceptBackoff = 5 * time.Millisecond
	maxAcceptBackoff = 250 * time.Millisecond
)

// newAcceptor takes over ln's socket and closes ln, or fails and leaves it open.
func newAcceptor(p *pool, ln net.Listener, cfg *socketConfig) (*Acceptor, error) {
	s, err := streamOf(ln)
	if err != nil {
		return nil, err
	}
	a := &Acceptor{loops: slices.Clone(p.serving), cfg: cfg, addr: ln.Addr(), sock: s}
	a.shared = cfg.origin != byListen
	// Connections that already wait in a caller's listener cannot inherit our options.
	if a.shared || !optionsAreInherited {
		a.heritage = heritageNone
	}
	cfg.source = a
	if tcp, ok := a.addr.(*net.TCPAddr); ok {
		a.wildcard = tcp.IP.IsUnspecified()
	} else if name := a.addr.String(); unlinksOnClose(ln) && !strings.HasPrefix(name, "@") {
		a.path, _ = filepath.Abs(name)
		a.pathInfo, _ = os.Lstat(a.path)
	}
	if cfg.backlog > 0 {
		err = s.setBacklog(cfg.backlog)
	}
	if err == nil {
		err = p.all[0].attach(&a.ch, a, roleListener, int(s), Readable)
	}
	if err != nil {
		s.close()
		return nil, err
	}
	if ln, ok := ln.(interface{ SetUnlinkOnClose(bool) }); ok {
		ln.SetUnlinkOnClose(false)
	}
	ln.Close()
	return a, nil
}

// unlinksOnClose reports whether ln's own Close would remove its path. Package net has a setter
// for that, but no getter.
func unlinksOnClose(ln net.Listener) bool {
	unlink := reflect.ValueOf(ln).Elem().FieldByName("unlink")
	return unlink.Kind() == reflect.Bool && unlink.Bool()
}

// Addr returns the address listened on, with the real port if 0 was asked for.
func (a *Acceptor) Addr() net.Addr { return a.addr }

// File returns a duplicate of the listening socket, which the caller must close. A process that
// inherits it can pass it to net.FileListener and then to [Reactor.Serve], so that a restart
// refuses no connection. For that reason, after File, Close no longer removes a Unix socket's path.
func (a *Acceptor) File() (*os.File, error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.sock == noSocket {
		return nil, net.ErrClosed
	}
	f, err := a.sock.file()
	if err == nil {
		a.pathInfo, a.shared = nil, true
	}
	return f, opError("File", err)
}

// Close stops accepting. The port is free when Close returns, and connections that are open stay open.
// Close removes a Unix socket's path if Listen made it, or the Close of the listener that was taken
// over would have removed it, and it is still the same file. A second Close returns net.ErrClosed.
func (a *Acceptor) Close() error {
	err := a.closeSocket()
	if err == nil && a.cfg.afterClose != nil {
		a.cfg.afterClose()
	}
	return err
}

func (a *Acceptor) closeSocket() error {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.sock == noSocket {
		return net.ErrClosed
	}
	// While the socket is open, no other file can have its inode.
	if a.pathInfo != nil {
		if info, err := os.Lstat(a.path); err == nil && os.SameFile(info, a.pathInfo) {
			os.Remove(a.path)
		}
	}
	a.retry.Stop()
	a.ch.Close()
	a.sock.close()
	a.sock = noSocket
	return nil
}

func (a *Acceptor) shutdown()   { a.Close() }
func (a *Acceptor) abort(error) { a.Close() }

func (a *Acceptor) handle(Events) {
	for range acceptBudget {
		s, remote, err := a.accept()
		if err == errWouldBlock {
			return
		}
		if err != nil {
			a.ch.loop.log.limited("reactor: accept failed; will retry", a.addr.String(), err)
			return
		}
		if a.deal(s, remote) != nil {
			s.resetOnClose(true)
			s.close()
			a.connClosed()
		}
	}
}

func (a *Acceptor) accept() (socket, net.Addr, error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.sock == noSocket {
		return noSocket, nil, errWouldBlock
	}
	if a.open == a.cfg.maxConns || a.paused {
		a.ch.SetInterest(0)
		return noSocket, nil, errWouldBlock
	}
	s, remote, err := a.acceptIfRoom()
	if err == nil {
		a.open, a.backoff = a.open+1, 0
	} else if err != errWouldBlock {
		a.backOff() // The listener is still readable, so without a pause the loop would spin.
	}
	return s, remote, err
}

// acceptIfRoom leaves a Listener the descriptors that it needs to hand its connections to Accept.
// If the connections took them all, none could ever be served.
func (a *Acceptor) acceptIfRoom() (socket, net.Addr, error) {
	for i := 0; i < handOverCost && a.cfg.origin == byListener; i++ {
		spare, err := dup(int(a.sock))
		if err != nil {
			return noSocket, nil, err
		}
		defer closeFD(spare)
	}
	return a.sock.accept(a.shared)
}

func (a *Acceptor) backOff() {
	a.ch.SetInterest(0)
	a.retry.Stop()
	a.backoff = min(max(2*a.backoff, minAcceptBackoff), maxAcceptBackoff)
	a.retry = a.ch.loop.AfterFunc(a.backoff, func() {
		a.mu.Lock()
		defer a.mu.Unlock()
		a.resume()
	})
}

func (a *Acceptor) resume() {
	if a.sock != noSocket && a.ch.SetInterest(Readable) != nil {
		a.backOff()
	}
}

// setPaused stops or resumes accepting. During a pause, newcomers wait in the backlog.
func (a *Acceptor) setPaused(paused bool) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.paused && !paused {
		a.resume()
	}
	a.paused = paused
}

func (a *Acceptor) connClosed() {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.open--
	if a.open == a.cfg.maxConns-1 {
		a.resume()
	}
}

// deal gives an accepted socket to a loop.
func (a *Acceptor) deal(s socket, remote net.Addr) error {
	var l *Loop
	if a.cfg.pick != nil {
		var err error
		base := a.ch.loop
		base.callback(remote, func() {
			err = base.log.contain(func() any { return remote }, func() { l = a.cfg.pick(a.loops, remote) })
		})
		if err != nil {
			return err
		}
	}
	if l == nil || !slices.Contains(a.loops, l) {
		l, a.dealt = a.loops[a.dealt], (a.dealt+1)%len(a.loops)
	}
	shared := a.tune(s)
	local := &a.addr
	if a.wildcard {
		if own := s.localAddr(); own != nil {
			local = l.localAddrs.share(own)
		}
	}
	_, err := l.newConn(a.cfg, local, remote, func(c *Conn) {
		l.counters.accepted.Add(1)
		if shared {
			c.traits |= exposed
		}
		c.useSocket(s, a.cfg.trusts(remote))
	})
	return err
}

// tune sets the listener's options on s, unless s has inherited them. It reports whether other
// code has had access to the listener, and so may have set other options.
func (a *Acceptor) tune(s socket) (shared bool) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.heritage == heritageUnknown {
		a.heritage = heritageNone
		if a.sock != noSocket && s.tcpOptions() == a.sock.tcpOptions() {
			a.heritage = heritageWhole
		}
	}
	if a.heritage == heritageNone {
		a.cfg.tune(s) // This fails only if the peer has gone, which the first read reports.
	}
	return a.shared
}
