package reactor

import (
	"cmp"
	"fmt"
	"net"
	"time"
)

// This file joins two connections. Relay's handler copies from one to the other, and a
// splicer takes over from it for as long as the input comes in bulk.

// Relay returns a handler for src that copies src's input to dst. A proxy also gives dst the
// handler Relay(dst, src). The handler may be passed to [Conn.SetHandler] after some input has
// been inspected. The two connections may be on any loops, with or without TLS.
//
// Relay throttles src by dst, so dst's watermarks bound the memory of a stalled relay. When
// src's input ends, Relay calls dst's CloseWrite. Each connection closes itself when both its
// directions have ended. If src fails, dst gets half a second to deliver its queued output and
// is then reset, and dst's OnClose gets an error that wraps src's error. If dst has closed, src
// is ended in the same way. At Shutdown or Drain the relay carries on.
//
// Between plain sockets, bulk data goes by splice(2). It then bypasses OnData, but is counted
// in Stats and paced by [Conn.PaceReads]. Splicing uses one pipe for each loop, not one for
// each connection.
//
// A WebSocket cannot be relayed as bytes. If src or dst is one, both are closed with an error.
func Relay(src, dst *Conn) Handler {
	if src.protocol != nil || dst.protocol != nil {
		src.CloseWithError(opError("Relay", errHasProtocol))
		dst.CloseWithError(opError("Relay", errHasProtocol))
		return Handler{}
	}
	src.ThrottleBy(dst)
	r := relay{src, dst}
	// An error from dst is never returned. That would close src gracefully, and its
	// peer would think that all was well.
	return Handler{
		OnOpen: func(*Conn) error {
			if closing, _, cause := dst.ending(); closing {
				resetAfterOutput(src, cause)
			}
			return nil
		},
		OnData: func(_ *Conn, in *Buffer) error {
			if n, err := in.WriteTo(dst); err != nil {
				in.Reset()
				r.endSource()
			} else if n >= bulkRead {
				r.startSplicing()
			}
			return nil
		},
		OnEOF:      func(*Conn, *Buffer) error { dst.CloseWrite(); return nil },
		OnShutdown: func(*Conn) error { return nil },
		OnClose: func(_ *Conn, err error) {
			if err == nil {
				dst.CloseWrite() // src may have been closed before its EOF.
			} else {
				resetAfterOutput(dst, err)
			}
		},
	}
}

// A relay copies until it sees a read this large. Splicing then halves its CPU (benchmark: relay-bulk).
const bulkRead = 16 << 10

// A relay is one direction of a proxy. Its methods take the connections' locks.
type relay struct{ src, dst *Conn }

// endSource is called after a write to dst has failed.
func (r relay) endSource() {
	c, dst := r.src, r.dst
	_, failed, cause := dst.ending()
	if !failed {
		resetAfterOutput(c, cause)
		return
	}
	// dst may still have input to relay to c. dst's OnClose resets c once that is done, and
	// this timer resets c if it takes too long.
	c.PauseRead()
	c.AfterFunc(relayGrace, func() { resetAfterOutput(c, cause) })
}

// relayGrace is how long a reset waits for the output before it.
const relayGrace = 500 * time.Millisecond

// resetAfterOutput passes on the failure of the other side: c is reset once its peer has
// the output, or after relayGrace. It takes c.mu.
func resetAfterOutput(c *Conn, otherSide error) {
	cause := fmt.Errorf("reactor: relay: the other side ended: %w", cmp.Or(otherSide, net.ErrClosed))
	c.mu.Lock()
	open := c.stage < broken && c.loss != lostUnseen
	if open {
		c.close(cause)
		c.loss = lostUnseen
	}
	c.unlock()
	if open {
		c.AfterFunc(relayGrace, func() { c.Abort(nil) })
	}
}

// A splicer is a relay's fast path. It moves a source's input through the loop's pipe straight
// to another socket, for as long as the input comes in bulk and that socket takes it all.
type splicer struct {
	dst  *Conn // nil while the relay copies
	size int   // the most to move at once, all of which dst may have to queue
}

// splicing reports whether the next input is to bypass OnData.
func (i *connInput) splicing() bool {
	c := i.conn()
	return c.extras != nil && c.extras.splicer != nil && c.extras.splicer.dst != nil
}

// startSplicing makes the next input bypass OnData, if neither side has TLS and dst has nothing
// queued.
func (r relay) startSplicing() {
	c, dst := r.src, r.dst
	c.mu.Lock()
	direct := c.transport.direct()
	c.mu.Unlock()
	if !direct { // Asking dst costs a system call.
		return
	}
	dst.mu.Lock()
	fit := dst.out.takesDirect() && dst.sock().takesSplices()
	size := min(max(dst.cfg.highMark, readSize), pipeSize)
	dst.mu.Unlock()
	c.mu.Lock()
	defer c.mu.Unlock()
	if fit && c.transport.direct() && c.delivering() { // After SetHandler this is false, so the new handler gets the input.
		x := c.ensureExtras()
		if x.splicer == nil {
			x.splicer = new(splicer)
		}
		*x.splicer = splicer{dst, size}
	}
}

func (i *connInput) stopSplicing() {
	if i.splicing() {
		i.conn().extras.splicer.dst = nil
	}
}

// smallestSplice is about where copying becomes cheaper.
const smallestSplice = 4 << 10

// splice moves input to the destination, and reports whether it has moved any or failed. If
// not, an ordinary read follows, since only that can tell the end of the stream from urgent
// data.
func (i *connInput) splice() bool {
	c := i.conn()
	total := 0
	for total < sendBudget && i.canSplice() {
		n := i.spliceOnce(*c.extras.splicer)
		total += n
		if n == 0 {
			break
		}
	}
	return total > 0 || c.stage >= aborted
}

func (i *connInput) canSplice() bool {
	c := i.conn()
	return i.splicing() && i.buf == nil && c.has(pendingRead) && c.delivering() && !c.sinkIsFull()
}

// spliceOnce fills the pipe from the socket, empties it into the destination, and returns how
// much it moved.
func (i *connInput) spliceOnce(to splicer) (n int) {
	c := i.conn()
	l, size := c.ch.loop, i.readLimit(to.size)
	n, err := l.pipe.fill(c.sock(), size, c.isExposed())
	if n < smallestSplice {
		i.stopSplicing()
	}
	if err != nil {
		c.abortWith(err)
	}
	if n == 0 {
		return 0
	}
	if n < size { // The socket is empty, so another call would be wasted.
		c.take(pendingRead)
	}
	i.noteReceived(n)
	c.noteReadSize(n)
	keptUp := false
	c.call(func() error {
		if keptUp, err = to.dst.out.writeFromPipe(&l.pipe, n, l.area.space()); err != nil {
			relay{c, to.dst}.endSource()
		}
		return nil
	})
	if !keptUp {
		i.stopSplicing()
	}
	i.keepPace(n)
	return n
}

// writeFromPipe is Write for the n bytes in a pipe, which it empties whatever
// happens. It reports whether the kernel took them all. It takes mu.
func (o *connOutput) writeFromPipe(p *pipe, n int, scratch []byte) (keptUp bool, err error) {
	c := o.conn()
	c.mu.Lock()
	defer c.unlock()
	if o.admit() == nil && o.makeWay(true) {
		sent, err := p.emptyInto(c.sock(), n, c.isExposed())
		o.completeSend(sent, n, err)
		n -= sent
		if n == 0 {
			return true, nil
		}
	}
	for n > 0 && c.writable() {
		piece, err := p.read(scratch[:min(n, len(scratch))])
		n -= len(piece)
		if err != nil {
			c.abortWith(err)
		} else {
			o.outbox().write(piece)
		}
	}
	if n > 0 {
		p.close()
		return false, net.ErrClosed
	}
	return false, nil
}
