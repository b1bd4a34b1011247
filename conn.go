package reactor

import (
	"errors"
	"net"
	"sync"
	"time"
)

// This file declares Conn, makes one, and has the methods that describe it, configure it or give it
// timers.

// A Conn is a TCP or Unix stream connection, or an HTTP/2 stream from [Loop.ServeEvents], served
// by one loop. Its methods are safe from any goroutine, and only WaitSent and a BlockingWriter
// block. A Conn is never reused: after it closes, methods return net.ErrClosed or do nothing.
type Conn struct {
	// Fixed.
	ch       Channel
	protocol protocol // nil if there is none
	created  int64

	// mu guards all that follows. The loop holds it for a whole visit, except during callbacks.
	// Its holder never takes another Conn's. The unexported methods of a Conn and of its parts
	// need it held, unless they say otherwise.
	mu sync.Mutex
	connState
	traits       traits
	inputCharged uint32 // the input memory charged to the loop's account, capped at 4 GiB

	cfg       *connConfig // shared with others, so it is replaced and never changed
	transport transport
	out       connOutput
	in        connInput
	extras    *connExtras
	watchdog  *watchdog // nil while there is no progress to watch
	remote    net.Addr
	local     *net.Addr // a pointer, which keeps a Conn within 256 bytes
	handler   Handler
}

// traits are what has been done to a connection that changes how it is served.
type traits uint8

const (
	exposed     traits = 1 << iota // Other code has had the socket or its listener, and may have made it block.
	unthrottled                    // Until it has a flowControl, this says that it is not its own sink.
	overruled                      // The program or its work has failed, which its protocol must not pass off as a clean end.
	peerClosed                     // The peer has said by its protocol that it is leaving, so a reset is no news.
	saidAll                        // The kernel had all the output of a close when the socket failed, and no cause has followed.
	takesLatest                    // It has joined a group by AddLatest.
)

func (c *Conn) isExposed() bool { return c.traits&exposed != 0 }

// sock returns the socket, or noSocket while a goroutine dials. The loop closes the socket,
// unless Control is using it at that moment. The last call of Control then closes it.
func (c *Conn) sock() socket { return socket(c.ch.fd) }

// clock returns the time of the connection's loop. It needs no lock.
func (c *Conn) clock() int64 { return c.ch.loop.clock() }

// form returns how the connection takes a Message. It needs no lock.
func (c *Conn) form() form {
	if c.protocol == nil {
		return rawForm
	}
	return c.protocol.form()
}

// connExtras is what most connections never need, kept apart so that they do not
// pay for it.
type connExtras struct {
	causes     causeList
	timers     timerGroup
	controls   int // calls of Control under way
	flow       *flowControl
	work       *connWork
	pace       *readPace
	splicer    *splicer
	groups     *otherGroups // for a connection that is in several
	mark       *sentMark    // the latest mark that WaitSent has queued
	pipe       *pipeSide    // nil unless the socket is an end of a Pipe
	detachment *detachment
	value      any // the argument of SetValue
}

func (c *Conn) ensureExtras() *connExtras {
	if c.extras == nil {
		c.extras = new(connExtras)
		if c.stage == closed {
			c.extras.timers.stop(c.ch.loop)
		}
	}
	return c.extras
}

// pipe returns nil unless the socket is an end of a Pipe.
func (c *Conn) pipe() *pipeSide {
	if c.extras == nil {
		return nil
	}
	return c.extras.pipe
}

// An openWatcher is a connSource that is also called before and after each OnOpen.
type openWatcher interface {
	connOpening() // before it
	connOpened()  // after it
}

// newConn puts a connection on the loop and calls begin with the connection's mu held, before
// the loop's first visit. If it fails, nothing has happened.
func (l *Loop) newConn(cfg *socketConfig, local *net.Addr, remote net.Addr, begin func(*Conn)) (*Conn, error) {
	c := &Conn{
		connState: connState{stage: connecting, input: inputOpen, output: outputOpen, pending: pendingSetup | pendingOpen},
		cfg:       &cfg.connConfig, local: local, remote: remote,
		created: l.clock(), transport: plainTransport{}, protocol: cfg.protocol,
	}
	role := roleInbound
	if cfg.origin&dialled != 0 {
		role, c.traits = roleOther, unthrottled
	}
	c.mu.Lock()
	if err := l.attach(&c.ch, c, role, int(noSocket), 0); err != nil {
		c.mu.Unlock()
		return nil, err
	}
	defer c.unlock()
	l.counters.conns.Add(1)
	if cfg.tls != nil {
		c.transport = newTLSTransport(&c.ch, cfg.tls, cfg.tlsRole(), cfg.host)
	}
	if c.protocol != nil {
		c.out.outbox().reserve() // for its greeting
	}
	begin(c)
	if role == roleInbound && l.isDraining() {
		c.askToFinish()
	}
	return c, nil
}

// listed reports whether Conns includes c. It takes mu.
func (c *Conn) listed() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.stage != awaitingHeader && c.stage != closed && c.cfg.origin != byListener
}

// peer names the connection in logs. It takes mu.
func (c *Conn) peer() any { return c.RemoteAddr() }

// Loop returns the loop that runs the connection's callbacks.
func (c *Conn) Loop() *Loop { return c.ch.loop }

// LocalAddr returns this end's address, also after the connection has closed. Until a dial has
// succeeded it is an empty address, not nil. Do not modify it.
func (c *Conn) LocalAddr() net.Addr {
	c.mu.Lock()
	defer c.mu.Unlock()
	return *c.local
}

// RemoteAddr returns the peer's address, also after the connection has closed. Until a dial has
// succeeded it is the text that was dialled, not a *net.TCPAddr. Do not modify it.
func (c *Conn) RemoteAddr() net.Addr {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.remote
}

// SetValue stores v with the connection, in place of any earlier value. Use it to reach your
// own state from a *Conn that came from [Group.Members] or [Reactor.Conns].
func (c *Conn) SetValue(v any) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.ensureExtras().value = v
}

// Value returns what [Conn.SetValue] last stored, or nil, also after the connection has closed.
func (c *Conn) Value() any {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.extras == nil {
		return nil
	}
	return c.extras.value
}

// ConnStats describes one connection.
type ConnStats struct {
	BytesIn  int64     // bytes received while on its loop, including TLS framing
	BytesOut int64     // bytes that the kernel took, including TLS framing
	Created  time.Time // when it was accepted, dialled or adopted
	_        struct{}  // fields may be added
}

// Stats returns the connection's figures, also after it has closed.
func (c *Conn) Stats() ConnStats {
	c.mu.Lock()
	defer c.mu.Unlock()
	return ConnStats{BytesIn: c.in.received, BytesOut: c.out.sent, Created: c.ch.loop.epoch.Add(time.Duration(c.created))}
}

// Control calls f with the socket's descriptor, to set options or read TCP_INFO. The descriptor
// stays open until f returns. f must not read, write or close it, or make it blocking.
// SO_LINGER has no effect: use Close or Abort. The loop empties the socket's error queue, so
// timestamps that are delivered through that queue are lost. Control fails before a dial has
// connected, and with net.ErrClosed once the connection is aborted or has reached OnClose.
func (c *Conn) Control(f func(fd uintptr)) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	switch {
	case c.stage >= aborted:
		return net.ErrClosed
	case c.stage == connecting:
		return errors.New("reactor: Control: not connected yet")
	}
	c.ensureExtras().controls++
	c.traits |= exposed
	t, s := c.transport, c.sock()
	c.mu.Unlock()
	defer func() {
		c.mu.Lock()
		c.extras.controls--
		if c.stage == closed {
			c.closeSocket()
		}
	}()
	if !t.control(s, func(s socket) { f(uintptr(s)) }) {
		return errors.New("reactor: Control: the connection's wrapper hides its socket")
	}
	return nil
}

// AfterFunc is [Loop.AfterFunc] for a callback of c: a panic in f aborts only c, and the timer
// stops for good at Abort or OnClose. The timer keeps running after Close, while input is being
// discarded, so stop a heartbeat timer before you close.
func (c *Conn) AfterFunc(d time.Duration, f func()) *Timer { return c.startTimer(d, false, f) }

// Every is [Loop.Every] for a callback of c, as with [Conn.AfterFunc].
func (c *Conn) Every(d time.Duration, f func()) *Timer { return c.startTimer(d, true, f) }

func (c *Conn) startTimer(d time.Duration, every bool, f func()) *Timer {
	if f == nil {
		panic(errNoFunc)
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.afterFunc(d, every, f)
}

func (c *Conn) afterFunc(d time.Duration, every bool, f func()) *Timer {
	traits := &timerTraits{loop: c.ch.loop, group: &c.ensureExtras().timers, every: every}
	// The timer calls f directly, and not in a later visit, so that f cannot run after a Stop on
	// the loop.
	return traits.start(d, func() {
		c.mu.Lock()
		c.runSetup()
		if c.owesOpen() {
			c.announceOpen()
		}
		if c.stage < aborted {
			c.call(func() error { f(); return nil })
		}
		c.unlock()
	})
}

// SetHandler replaces the connection's callbacks, for example to switch to another protocol.
// The change takes effect when the current callback returns, and [Frames] passes no more frames
// to the old handler. Under [Blocking], the change takes effect when serve returns. If setup
// calls SetHandler, the handler that setup returns is ignored.
//
// The new handler gets the events that it missed, in this order. First it gets OnOpen, once the
// connection is established, which after StartTLS means when the handshake is done. Next it
// gets the unconsumed input. Then it gets OnEOF and OnShutdown, if those events have happened.
// Only the last handler gets OnClose. Pauses, sinks, timers and groups stay as they are.
//
// A WebSocket keeps its handler, and is closed with code 1011.
func (c *Conn) SetHandler(h Handler) {
	c.mu.Lock()
	defer c.unlock()
	c.setHandler(h)
}

func (c *Conn) setHandler(h Handler) {
	if c.stage == closed {
		return
	}
	if c.protocol != nil {
		c.close(opError("SetHandler", errHasProtocol))
		return
	}
	if j := c.in.serveJob(); j != nil {
		j.replaceHandlerLater(h)
		return
	}
	c.handler = h
	c.in.stopSplicing()
	c.pending |= pendingOpen | pendingHandler
	if c.input == inputEnded || c.input == inputFinished {
		c.pending |= pendingEOF
	}
	if c.stopping {
		c.pending |= pendingShutdown
	}
	c.in.offerAgain()
}

// SetOptions changes this connection's timeouts, watermarks and limits, for example after a
// login. It takes WithIdleTimeout, WithReadTimeout, WithOpenTimeout, WithCloseTimeout,
// WithWatermarks, WithInputLimit, WithOutputLimit, WithUnsentLimit and WithMaxInFlight. If
// SetOptions returns an error, nothing has changed.
//
// All timeouts restart at this call. However, a dial that is under way to a host name, or with
// [WithDialer], cannot be given more time than it started with.
func (c *Conn) SetOptions(opts ...SocketOption) error {
	c.mu.Lock()
	defer c.unlock()
	cfg := &socketConfig{connConfig: *c.cfg, isPipe: c.pipe() != nil}
	if err := cfg.applyAll(bySetOptions, opts); err != nil {
		return opError("SetOptions", err)
	}
	if c.stage >= aborted {
		return net.ErrClosed
	}
	before := c.unsentLimit()
	c.cfg = c.ch.loop.configs.share(&cfg.connConfig)
	c.limitUnsent(before)
	c.applyInFlightLimit()
	c.restartWatchdog()
	return nil
}

// unsentLimit returns how much unsent output the kernel is to hold, or 0 for the system's setting.
func (c *Conn) unsentLimit() int {
	if c.traits&takesLatest != 0 && !c.cfg.unsentChosen {
		return latestBurst
	}
	return c.cfg.unsentLimit
}

// limitUnsent gives the socket that limit, unless it has it already.
func (c *Conn) limitUnsent(present int) {
	if limit := c.unsentLimit(); limit != present && !c.cfg.unix {
		c.transport.control(c.sock(), func(s socket) { s.setUnsentLimit(limit) })
	}
}

// keptAlive returns the memory that c holds, or shares with others.
func (c *Conn) keptAlive() int64 {
	return int64(c.inputCharged) + c.out.box.keptAlive() + c.transport.wire().keptAlive()
}
