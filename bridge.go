package reactor

import (
	"cmp"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"reflect"
	"syscall"
	"time"
)

// A bridge is the transport of a connection that cannot move to a loop, because a wrapper or a
// TLS session holds its socket. The Conn then has no socket. One goroutine reads the net.Conn,
// and a worker writes to it whenever there is output. Each direction holds one chunk at the most,
// so back-pressure passes through.
type bridge struct {
	plainTransport

	// Fixed.
	c      *Conn
	nc     net.Conn
	socket syscall.RawConn      // beneath nc, for options and for what the kernel knows; or nil
	tls    *tls.ConnectionState // or nil
	taken  chan struct{}        // wakes the reader when the loop has taken its input

	// Guarded by the Conn's mu.
	input   []byte   // what the reader has read, and the loop has not
	readErr error    // follows input
	output  outbox   // holds only sending
	sending segment  // refers to chunk, which an abort must not recycle while the worker has it
	chunk   *segment // nil unless the worker is writing
}

const (
	bridgeChunk = 32 << 10
	idleRead    = 1 << 10 // The reader waits with a buffer this small, unless input comes in bulk.
)

// bridge is takeIn for a connection that cannot move.
func (l *Loop) bridge(nc net.Conn, cfg *socketConfig, why error) (*Conn, error) {
	b := &bridge{nc: nc, tls: cfg.session, taken: make(chan struct{}, 1), output: outbox{account: &l.account}}
	if bare, found := beneath[syscall.Conn](nc); found {
		b.socket, _ = bare.SyscallConn()
	}
	_, isTCP := nc.LocalAddr().(*net.TCPAddr)
	cfg.unix = !isTCP
	_, isResponse := nc.(*responseBody) // Its handler's goroutine is the reader, and it has no cheaper way.
	c, err := l.newConn(cfg, l.localAddrs.share(nc.LocalAddr()), nc.RemoteAddr(), func(c *Conn) {
		b.c, c.transport = c, b
		l.counters.bridged.Add(1)
		b.control(noSocket, func(s socket) { cfg.tune(s) })
		c.in.receiveFirst(cfg.input)
		c.useSocket(noSocket, false)
		if !isResponse {
			l.spawn(b.read)
		}
	})
	if err == nil && !isResponse {
		l.log.once("reactor: a connection cannot move to a loop, so goroutines serve it; "+
			"to save them, serve from reactor.Adoptable or Reactor.Listener with no other wrapper", "type", fmt.Sprintf("%T", nc), "why", why)
	}
	return c, err
}

// beneath returns the first connection that is a T, from nc inwards. A wrapper shows what it
// wraps by a method NetConn, as a *tls.Conn does, or by embedding net.Conn.
func beneath[T any](nc net.Conn) (_ T, found bool) {
	for depth := 0; nc != nil && depth < 16; depth++ {
		if wanted, found := nc.(T); found {
			return wanted, true
		}
		if wrapper, shows := nc.(interface{ NetConn() net.Conn }); shows {
			nc = wrapper.NetConn()
			continue
		}
		v := reflect.Indirect(reflect.ValueOf(nc))
		nc = nil
		for i := 0; v.Kind() == reflect.Struct && i < v.NumField() && nc == nil; i++ {
			if field := v.Type().Field(i); field.Anonymous && field.IsExported() {
				nc, _ = v.Field(i).Interface().(net.Conn)
			}
		}
	}
	return *new(T), false
}

// call contains a panic in a wrapper, as net/http would have done.
func (b *bridge) call(f func([]byte) (int, error), p []byte) (n int, err error) {
	if panicked := b.c.ch.loop.log.contain(b.c.peer, func() { n, err = f(p) }); panicked != nil {
		return 0, panicked
	}
	return n, err
}

// spawn is call for a method whose result is not wanted, and runs it on a new goroutine.
func (b *bridge) spawn(f func()) {
	l := b.c.ch.loop
	l.spawn(func() { l.log.contain(b.c.peer, f) })
}

// read is the goroutine that passes input to the loop.
func (b *bridge) read() {
	small, c := make([]byte, idleRead), b.c
	for inBulk := false; ; {
		buf, chunk := small, (*segment)(nil)
		if inBulk {
			chunk = newChunk(bridgeChunk)
			buf = chunk.buf[:bridgeChunk]
		}
		n, err := b.call(b.nc.Read, buf)
		c.mu.Lock()
		b.input, b.readErr = buf[:n], cmp.Or(b.readErr, err)
		c.pending |= pendingRead
		if err != nil && err != io.EOF {
			c.failSocket(err)
		}
		c.unlock()
		if err != nil {
			return
		}
		if n > 0 {
			if _, open := <-b.taken; !open {
				return
			}
		}
		if inBulk = n >= idleRead; chunk != nil {
			chunk.recycle()
		}
	}
}

func (b *bridge) recv(_ socket, p []byte) (int, error) {
	if len(b.input) == 0 {
		return 0, cmp.Or(b.readErr, errWouldBlock)
	}
	n := copy(p, b.input)
	if b.input = b.input[n:]; len(b.input) > 0 || b.readErr != nil {
		b.c.pending |= pendingRead
	} else {
		b.input = nil
		b.taken <- struct{}{}
	}
	return n, nil
}

// encode takes the next chunk of output, unless the last is still being written.
func (b *bridge) encode(out *outbox) (*outbox, error) {
	if !b.output.empty() {
		return &b.output, nil
	}
	if out.passMarks(); out.ready() {
		b.chunk = newChunk(int(min(out.size(), bridgeChunk)))
		b.sending = segment{kind: segmentLarge, buf: out.copyFront(b.chunk.buf)}
		out.consume(len(b.sending.buf))
		b.output.push(&b.sending)
		b.c.ch.loop.workers.start(b)
	}
	return &b.output, nil
}

// send always finds the bridge full, since encode has given the output to a worker.
func (b *bridge) send(socket, *outbox) (n, offered int, err error) { return 0, 0, errWouldBlock }

// run is the worker's job.
func (b *bridge) run(*worker) {
	n, err := b.call(b.nc.Write, b.sending.buf) // Nothing changes this field while the output holds it.
	c := b.c
	c.mu.Lock()
	defer c.unlock()
	b.chunk.recycle()
	b.chunk = nil
	switch {
	case c.stage >= broken:
	case err == nil:
		b.output.consume(n)
		b.sending = segment{}
		c.out.completeSend(n, n, nil)
		c.blocked = false
		c.out.send()
	default:
		c.failSocket(err)
		b.limitLastInput(err)
	}
}

// limitLastInput is for a wrapper whose Write has failed, and whose Read may go on. After a failure of
// the socket itself the input is bounded, so all of that is delivered.
func (b *bridge) limitLastInput(err error) {
	c, received := b.c, b.c.in.received
	_, bounded := errors.AsType[*os.SyscallError](err)
	c.afterFunc(lingerQuiet, true, func() {
		c.mu.Lock()
		defer c.unlock()
		if !bounded || c.in.awaitsLast() && c.in.received == received {
			b.readErr = cmp.Or(b.readErr, err)
		}
		received = c.in.received
	})
}

// status keeps a broken connection from taking a pause between two chunks for the end of its input.
func (b *bridge) status() transportStatus {
	if b.c.stage == broken && len(b.input) == 0 && b.readErr == nil {
		return transportBusy
	}
	return transportNeedsInput
}

func (b *bridge) closeWrite(socket) error {
	if half, found := beneath[interface{ CloseWrite() error }](b.nc); found {
		b.spawn(func() { half.CloseWrite() }) // The reader finds any failure.
	} else if b.c.input == inputEnded {
		b.c.apply(finReceived) // Only closing can tell the peer, which has nothing more to send.
	}
	return nil
}

func (b *bridge) close(reset bool) {
	close(b.taken)
	l, nc := b.c.ch.loop, b.nc
	l.counters.bridged.Add(-1)
	b.control(noSocket, func(s socket) { s.resetOnClose(reset) })
	b.spawn(func() {
		if reset {
			nc.SetWriteDeadline(time.Unix(1, 0)) // Close may wait for a Write that is under way.
		}
		if session, secure := beneath[*tls.Conn](nc); secure && reset {
			session.NetConn().Close() // A close_notify would hide the loss.
			if nc == net.Conn(session) {
				return
			}
		}
		nc.Close()
	})
}

func (b *bridge) control(_ socket, f func(socket)) bool {
	return b.socket != nil && b.socket.Control(func(fd uintptr) { f(socket(fd)) }) == nil
}

func (b *bridge) direct() bool   { return false }
func (b *bridge) wire() *outbox  { return &b.output }
func (b *bridge) heldInput() int { return len(b.input) }

func (b *bridge) session() func() tls.ConnectionState {
	if b.tls == nil {
		return nil
	}
	return func() tls.ConnectionState { return *b.tls }
}
