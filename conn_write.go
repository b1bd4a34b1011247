package reactor

import (
	"errors"
	"fmt"
	"math"
	"net"
	"os"
	"unsafe"
)

// This file takes output from a Write to the kernel: straight there if it can, and
// otherwise through the outbox, which Conn.send empties.

const (
	// A Write this large goes straight to the kernel, and is not copied to be batched
	// (benchmark: replies).
	smallestDirect = 16 << 10

	// Until the outbox holds this much, WriteShared copies a slice that is about to be sent,
	// which is quicker than keeping track of it (benchmark: replies).
	mostCopied = 16 << 10

	// A batch this large is sent without waiting for more.
	batchLimit = 64 << 10
)

// Write sends p, all of it or none. It never blocks and never keeps p: what the kernel cannot
// take now is copied to a queue. Calls of Write, SendFile, Go and Close take effect in the
// order in which they happen, from any goroutines, and each Write is contiguous. Small Writes
// that a callback makes to a connection on the same loop are sent together, after the callback
// returns. Small Writes that goroutines make in quick succession are also batched.
//
// A nil error means that p was accepted, not that it arrived. If output is lost later, OnClose
// gets an error. After Close or CloseWrite the error is net.ErrClosed.
//
// Back-pressure works by pausing this connection's input. It does not slow any other producer,
// which can go on writing until [WithOutputLimit] aborts the connection. Slow such a producer
// with [Conn.Congested], [Conn.ThrottleBy] or [Conn.BlockingWriter].
func (c *Conn) Write(p []byte) (int, error) {
	c.mu.Lock()
	atOnce := c.sendsAtOnce(len(p))
	if !atOnce && c.scheduled && !c.blocked && c.writable() && int64(len(p)) <= c.room() && !c.mayHaveUnread() && c.out.topUp(p) {
		c.mu.Unlock() // One more small reply changes no state (benchmark: pipeline).
		return len(p), nil
	}
	err := c.write(p, atOnce)
	c.unlock()
	if err != nil {
		return 0, err
	}
	return len(p), nil
}

// WriteString is Write for a string.
func (c *Conn) WriteString(s string) (int, error) {
	return c.Write(unsafe.Slice(unsafe.StringData(s), len(s)))
}

// sendsAtOnce reports whether a write of that size should not wait for others. It does not
// check whether the caller is the loop, which would be slow and is not needed. If the loop is
// in a callback, a visit will send the write soon. Otherwise the caller cannot be the loop.
func (c *Conn) sendsAtOnce(size int) bool {
	return size >= smallestDirect || !c.ch.loop.inCallback.Load() && !c.batcher.waits()
}

func (c *Conn) write(p []byte, atOnce bool) error {
	c.catchUp()
	if !c.writable() {
		return net.ErrClosed
	}
	if len(p) == 0 {
		return nil
	}
	if c.makeWay(atOnce) {
		n, err := c.sock().send(p)
		c.completeSend(n, len(p), err)
		p = p[n:]
		if len(p) == 0 {
			return nil
		}
	}
	if !c.writable() {
		return c.cause()
	}
	c.outbox().write(p)
	c.enqueued()
	return nil
}

// makeWay is called before a write. It sends queued output that should wait no longer, applies
// the output limit, and reports whether the write is to go straight to the kernel.
func (c *Conn) makeWay(atOnce bool) (direct bool) {
	if !c.out.empty() {
		if atOnce || c.out.inMemory >= int64(min(batchLimit, c.cfg.outputLimit)) {
			c.send()
		}
		c.enforceOutputLimit(0)
	}
	return atOnce && c.takesDirect()
}

// enforceOutputLimit aborts the connection if a write found too much output queued. If that
// write is in the outbox already, written is its size.
func (c *Conn) enforceOutputLimit(written int) {
	limit := min(int64(c.cfg.outputLimit), math.MaxInt64/2) + int64(written)
	if !c.out.exceeds(limit) {
		return
	}
	if c.stillHasAfterSending(func() bool { return c.out.exceeds(limit) }) {
		c.abortWith(ErrOutputLimit)
	}
	c.recount()
}

// weight is what the watermarks are compared with.
func (c *Conn) weight() int64 { return c.out.weight() + c.transport.wire().weight() }

// room returns how far the outbox's weight can grow and pass no watermark or limit.
func (c *Conn) room() int64 {
	return min(int64(c.cfg.highMark)-c.transport.wire().weight(), int64(c.cfg.outputLimit)) - c.out.weight()
}

// takesDirect reports whether new output can bypass the outbox.
func (c *Conn) takesDirect() bool {
	return c.out.empty() && c.stage == established && c.canSend() && c.transport.direct()
}

// outbox returns c.out, for adding to.
func (c *Conn) outbox() *outbox {
	if c.out == nil {
		c.out = newOutbox(&c.ch.loop.account)
	}
	return c.out
}

// enqueued is called after output is added to the outbox. It updates the counts, unless a visit
// is about to do so.
func (c *Conn) enqueued() {
	if !c.scheduled || c.blocked || c.weight() > int64(c.cfg.highMark) {
		c.recount()
	}
}

// SendFile sends n bytes of the regular file f from offset, in order with Writes. It uses
// sendfile(2). Under TLS, or where sendfile is refused, it reads and sends a chunk at a time.
// It duplicates the descriptor, so f may be closed at once; f's own offset is not used. The
// kernel sends from the file's own pages, so the file must not change until the peer has it.
//
// The bytes count towards congestion but not the output limit. If the file ends before n bytes,
// the connection is aborted with io.ErrUnexpectedEOF. The loop waits while the disk is read, so
// for slow storage use [Conn.BlockingWriter].
func (c *Conn) SendFile(f *os.File, offset, n int64) error {
	info, err := f.Stat()
	switch {
	case err != nil:
	case !info.Mode().IsRegular():
		err = errors.New("not a regular file")
	case offset < 0 || n < 0 || offset+n < 0 || n > 1<<56:
		err = fmt.Errorf("bad range: %d bytes from %d", n, offset)
	}
	if err != nil {
		return opError("SendFile", err)
	}
	c.mu.Lock()
	defer c.unlock()
	c.catchUp()
	if !c.writable() {
		return net.ErrClosed
	}
	if n == 0 {
		return nil
	}
	fd, err := dupOf(f)
	if err != nil {
		return opError("SendFile", err)
	}
	c.outbox().push(&segment{kind: segmentFile, file: &fileSpan{fd: fd, offset: offset, n: n}, left: func(bool) { closeFD(fd) }})
	c.enqueued()
	return nil
}

// Writev sends all of bufs, such as a header and a body, as one contiguous Write.
func (c *Conn) Writev(bufs ...[]byte) (int, error) {
	c.mu.Lock()
	defer c.unlock()
	size, sent, err := c.beginVector(bufs)
	if err != nil || sent == size {
		return sent, err
	}
	rest := size - sent
	for _, whole := range bufs {
		if p := skipSent(whole, &sent); len(p) > 0 {
			c.outbox().write(p)
		}
	}
	c.out.endWrite(rest)
	c.enqueued()
	return size, nil
}

// WriteShared is like Writev, but keeps the slices instead of copying them, so they must never
// be changed again. A slice that is queued for many connections is stored once, and counted
// once in Stats.Memory. Small slices are copied where that costs less.
func (c *Conn) WriteShared(bufs ...[]byte) (int, error) {
	c.mu.Lock()
	defer c.unlock()
	size, sent, err := c.beginVector(bufs)
	if err != nil || sent == size {
		return sent, err
	}
	rest := size - sent
	for _, whole := range bufs {
		switch p := skipSent(whole, &sent); {
		case len(p) == 0:
		case len(whole) < smallestShared, !c.blocked && c.out.size()+int64(len(whole)) <= mostCopied:
			c.outbox().write(p) // The copy is small, or will be gone at once.
		default:
			block := c.ch.loop.account.borrow(whole)
			c.outbox().share(p, block)
			c.out.pinShared()
			block.release()
		}
	}
	c.out.endWrite(rest)
	c.enqueued()
	return size, nil
}

// skipSent returns the part of p that has not been sent, and subtracts the sent part from
// *sent.
func skipSent(p []byte, sent *int) []byte {
	n := min(*sent, len(p))
	*sent -= n
	return p[n:]
}

// beginVector is the start of a write of bufs. It returns their size, and how much
// of that has gone straight to the kernel.
func (c *Conn) beginVector(bufs [][]byte) (size, sent int, err error) {
	c.catchUp()
	if !c.writable() {
		return 0, 0, net.ErrClosed
	}
	for _, p := range bufs {
		size += len(p)
	}
	if size > 0 && c.makeWay(c.sendsAtOnce(size)) {
		vec, offered := make([][]byte, 0, maxVector), 0
		for _, p := range bufs {
			if len(p) > 0 && len(vec) < maxVector {
				vec, offered = append(vec, p), offered+len(p)
			}
		}
		sent, err = c.sock().sendVector(vec)
		c.completeSend(sent, offered, err)
	}
	if sent < size && !c.writable() {
		return 0, 0, c.cause()
	}
	return size, sent, nil
}

const (
	sendBudget = 1 << 20         // the most that a connection sends before others get a turn
	callCost   = sendBudget / 64 // the least that a system call takes from that budget
	mostRounds = 16              // how many budgets sendWhile may spend; together they exceed a socket's buffer
)

// hasOutput reports whether send would do something.
func (c *Conn) hasOutput() bool {
	return c.canSend() && (c.stage == established && c.out.ready() || c.transport.wire().ready())
}

// flushed reports whether the kernel has all the output.
func (c *Conn) flushed() bool {
	return (c.stage == established || c.stage == failing) && c.out.empty() && c.transport.wire().empty()
}

// send gives the kernel as much output as it will take, up to the budget.
func (c *Conn) send() {
	c.sendSome()
	c.recount()
}

// sendSome is send for a caller that will call recount.
func (c *Conn) sendSome() {
	for budget := sendBudget; budget > 0; {
		box := c.prepareSend()
		if box == nil {
			break
		}
		n, offered, err := c.sock().sendFront(box)
		box.consume(n)
		c.completeSend(n, offered, err)
		budget -= max(n, callCost)
	}
}

// sendWhile sends past the budget, until tooMuch is false or the kernel refuses. The caller
// must call recount.
func (c *Conn) sendWhile(tooMuch func() bool) {
	for round := 0; round < mostRounds && c.hasOutput() && tooMuch(); round++ {
		c.sendSome()
	}
}

// stillHasAfterSending tries to send, and reports whether tooMuch is still true. It is called
// before a connection is aborted for its output, since a socket that was full may have emptied.
// The caller must call recount.
func (c *Conn) stillHasAfterSending(tooMuch func() bool) bool {
	if tooMuch() {
		c.blocked = false
		c.sendWhile(tooMuch)
	}
	return tooMuch()
}

// prepareSend returns the outbox whose front is to be sent now, or nil.
func (c *Conn) prepareSend() *outbox {
	for c.hasOutput() {
		box, err := c.transport.encode(c.out)
		if err != nil {
			c.failTransport(err)
			continue
		}
		box.passMarks()
		if box.ready() {
			return box
		}
	}
	return nil
}

// completeSend notes that the kernel took n of the bytes that it was offered.
func (c *Conn) completeSend(n, offered int, err error) {
	if n > 0 {
		c.bytesOut += int64(n)
		c.ch.loop.counters.bytesOut.Add(int64(n))
		c.noteSent()
	}
	switch {
	case err == errWouldBlock || err == nil && n < offered:
		c.blocked = true
	case err == errShortFile:
		c.abortWith(err)
	case err != nil:
		c.failSocket(err)
	}
}
