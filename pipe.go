package reactor

import (
	"errors"
	"io"
	"net"
	"os"
	"sync"
	"syscall"
	"time"
)

// Pipe returns the two ends of a connection, for tests. Give one end to [Loop.Adopt], or to
// an http.Server whose handler calls Upgrade, and play the peer on the other. Adopt
// also takes a *tls.Conn over an end, once its handshake is done.
//
// Unlike the ends of net.Pipe, these ends are buffered, and have the methods CloseWrite and
// CloseRead. They are a pair of Unix sockets, so there is no reset: the peer of an aborted
// connection may see an EOF. Options that tune TCP are accepted, and have no effect.
//
// In a bubble of testing/synctest the ends block durably, and their deadlines keep the
// bubble's time. A loop then needs [WithSynctest] to adopt one.
func Pipe() (a, b net.Conn, err error) {
	files, sockets, err := newSocketPair()
	if err != nil {
		return nil, nil, opError("Pipe", err)
	}
	link := &pipeLink{bubbled: inBubble()}
	link.changed.L = &link.mu
	for i := range link.sides {
		link.sides[i] = pipeSide{pipeLink: link, peer: &link.sides[1-i], file: files[i], socket: sockets[i]}
	}
	wrap := func(side *pipeSide) net.Conn { // With a carrier beneath it, a TLS session can move.
		return &carrier{local: pipeAddr{}, remote: pipeAddr{}, socket: &pipeEnd{pipeSide: side}}
	}
	return wrap(&link.sides[0]), wrap(&link.sides[1]), nil
}

// A pipeLink is what the two sides of a Pipe share. The kernel carries the bytes, but an end
// never waits in the kernel, which would not be durable in a bubble. Instead, after each use of
// its socket, a side wakes anything that is waiting on the other side.
type pipeLink struct {
	bubbled bool // fixed

	mu      sync.Mutex // guards the sides and their ends
	changed sync.Cond
	sides   [2]pipeSide
}

// A pipeSide is one socket of the pair. At any time either one pipeEnd or one Conn uses it.
type pipeSide struct {
	// Fixed.
	*pipeLink
	peer   *pipeSide
	file   *os.File // owns the socket, and closes it if the Pipe is forgotten
	socket socket

	alarm alarm // of the loop that has adopted this side, or nil
}

// tellPeer wakes the other side, and must be called after any use of the socket. It needs mu.
func (s *pipeSide) tellPeer() {
	s.changed.Broadcast()
	s.peer.alarm.ring()
}

// used is tellPeer for a caller that does not hold mu. A Conn calls it whenever it unlocks.
func (s *pipeSide) used() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.tellPeer()
}

// close needs mu. It shuts the socket down first, since a child process that has forked but
// not yet started holds a duplicate, and nobody would tell the peer when that is closed.
func (s *pipeSide) close() {
	s.socket.closeRead()
	s.socket.closeWrite()
	s.file.Close()
	s.tellPeer()
}

// release ends a Conn's use of this side. Unless the Conn is detaching, it closes the side.
func (s *pipeSide) release(detaching bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.alarm = nil
	if !detaching {
		s.close()
	}
}

// newEnd is for Detach. It has the signature of socket.netConn, but cannot fail.
func (s *pipeSide) newEnd() (net.Conn, error) { return &pipeEnd{pipeSide: s}, nil }

// A pipeEnd is the net.Conn of a side that is not on a loop.
type pipeEnd struct {
	*pipeSide

	// Guarded by mu.
	closed                      bool // It has been closed or adopted.
	writing                     bool // A Write is under way, for which other Writes wait.
	readDeadline, writeDeadline time.Time
}

// checkLoop returns an error unless l can adopt the end. A nil end stands for any other connection.
func (e *pipeEnd) checkLoop(l *Loop) error {
	switch bubbled := e != nil && e.bubbled; {
	case bubbled && l.alarm == nil:
		return errors.New("a Pipe from a bubble of testing/synctest needs a loop with WithSynctest")
	case !bubbled && l.alarm != nil:
		return errOnlyPipes
	}
	return nil
}

// moveTo gives the side to a Conn on l, which has a duplicate of the socket.
func (e *pipeEnd) moveTo(l *Loop) {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.closed, e.alarm = true, l.alarm
	e.changed.Broadcast()
}

// retry calls try until it succeeds, the deadline passes or the end is closed. It needs mu,
// which it releases while it waits.
func (e *pipeEnd) retry(deadline *time.Time, try func() (done bool)) error {
	for {
		switch {
		case e.closed:
			return net.ErrClosed
		case !deadline.IsZero() && !time.Now().Before(*deadline):
			return os.ErrDeadlineExceeded
		case try():
			return nil
		case deadline.IsZero():
			e.changed.Wait()
		default:
			timer := time.AfterFunc(time.Until(*deadline), e.used)
			e.changed.Wait()
			timer.Stop()
		}
	}
}

// transfer is retry for a system call that moves bytes.
func (e *pipeEnd) transfer(deadline *time.Time, call func([]byte) (int, error), p []byte) (n int, err error) {
	gaveUp := e.retry(deadline, func() bool {
		n, err = call(p)
		return err != errWouldBlock
	})
	if gaveUp != nil {
		return 0, gaveUp
	}
	e.tellPeer()
	return n, err
}

func (e *pipeEnd) Read(p []byte) (int, error) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if len(p) == 0 && !e.closed {
		return 0, nil
	}
	n, err := e.transfer(&e.readDeadline, e.socket.recv, p)
	return n, pipeError("read", err)
}

func (e *pipeEnd) Write(p []byte) (n int, err error) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if err := e.retry(&e.writeDeadline, func() bool { return !e.writing }); err != nil {
		return 0, pipeError("write", err)
	}
	e.writing = true
	for sent := 0; n < len(p) && err == nil; n += sent {
		sent, err = e.transfer(&e.writeDeadline, e.socket.send, p[n:])
	}
	e.writing = false
	e.changed.Broadcast()
	return n, pipeError("write", err)
}

// change calls f, unless the end is closed, and then wakes every waiter.
func (e *pipeEnd) change(op string, f func() error) error {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.closed {
		return pipeError(op, net.ErrClosed)
	}
	defer e.tellPeer()
	return pipeError(op, f())
}

func (e *pipeEnd) Close() error {
	return e.change("close", func() error { e.closed = true; e.close(); return nil })
}

func (e *pipeEnd) CloseRead() error  { return e.change("close", e.socket.closeRead) }
func (e *pipeEnd) CloseWrite() error { return e.change("close", e.socket.closeWrite) }

func (e *pipeEnd) SetDeadline(t time.Time) error {
	return e.change("set", func() error { e.readDeadline, e.writeDeadline = t, t; return nil })
}

func (e *pipeEnd) SetReadDeadline(t time.Time) error {
	return e.change("set", func() error { e.readDeadline = t; return nil })
}

func (e *pipeEnd) SetWriteDeadline(t time.Time) error {
	return e.change("set", func() error { e.writeDeadline = t; return nil })
}

func (e *pipeEnd) LocalAddr() net.Addr  { return pipeAddr{} }
func (e *pipeEnd) RemoteAddr() net.Addr { return pipeAddr{} }

// SyscallConn gives access to the socket's options.
func (e *pipeEnd) SyscallConn() (syscall.RawConn, error) { return rawPipeEnd{e}, nil }

// A rawPipeEnd cannot read or write, since the peer would not be told.
type rawPipeEnd struct{ end *pipeEnd }

func (r rawPipeEnd) Control(f func(fd uintptr)) error {
	return r.end.change("raw-control", func() error { f(uintptr(r.end.socket)); return nil })
}

func (rawPipeEnd) Read(func(uintptr) bool) error { return pipeError("raw-read", errors.ErrUnsupported) }
func (rawPipeEnd) Write(func(uintptr) bool) error {
	return pipeError("raw-write", errors.ErrUnsupported)
}

// pipeError wraps an error as package net would.
func pipeError(op string, err error) error {
	if err == nil || err == io.EOF {
		return err
	}
	return &net.OpError{Op: op, Net: "pipe", Err: err}
}

type pipeAddr struct{}

func (pipeAddr) Network() string { return "pipe" }
func (pipeAddr) String() string  { return "pipe" }

// WithSynctest is for tests that run in a bubble of testing/synctest. The loops keep the
// bubble's time, and block durably when they have nothing to do. So time.Sleep lets an
// hour of timers and timeouts pass in milliseconds, and synctest.Wait returns when the
// loops have finished their work.
//
// Such loops serve only the ends of a [Pipe] that was made in the bubble, through the same code
// as any other connection. Listen, Serve, Listener, ListenPacket, Dial, Connect and Watch
// return errors, and so does Adopt for any other connection. Using this option outside a bubble
// is also an error.
//
// Use the loops and their connections only from inside the bubble, and end them before it
// ends. A loop without this option keeps real time, and stops a bubble's clock from moving.
// docs/testing.md has two whole tests.
func WithSynctest() Option {
	return Option{"WithSynctest", func(cfg *loopConfig) error {
		if !inBubble() {
			return errors.New("not in a bubble of testing/synctest")
		}
		cfg.timeSource = bubbleTime
		return nil
	}}
}

var errOnlyPipes = errors.New("a loop with WithSynctest serves only the ends of a Pipe from its bubble")

// An alarm is the channel on which a loop with WithSynctest sleeps, since sleeping on a
// descriptor is not durable. The poller still says what is ready. Whatever could make a
// descriptor ready rings the alarm afterwards, which is why only pipes can be served.
type alarm chan struct{}

// ring ends the present sleep or, if there is none, the next. It does nothing on a nil alarm.
func (a alarm) ring() {
	select {
	case a <- struct{}{}:
	default:
	}
}

// chooseSleep returns the sleepFunc for the loop's poller.
func (l *Loop) chooseSleep() sleepFunc {
	if l.timeSource != bubbleTime {
		return l.maySleep
	}
	l.alarm = make(alarm, 1)
	l.spinner.window = 0 // The bubble's clock stands still while a loop polls.
	return l.sleepInBubble
}

// sleepInBubble is a sleepFunc that does the sleeping itself, and so never lets the poller sleep.
func (l *Loop) sleepInBubble() (int64, bool) {
	if until, ok := l.maySleep(); ok {
		var due <-chan time.Time
		if until != never {
			timer := time.NewTimer(time.Duration(until - l.clock()))
			defer timer.Stop()
			due = timer.C
		}
		select {
		case <-l.alarm:
		case <-due:
		}
	}
	return 0, false
}
