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
//
// On a WebSocket, p must be whole messages, framed as by [Message.AppendFrame]. On an event stream
// it must be whole events. Anything else is an error, and the connection stays open.
// The same holds for every other way to write bytes.
func (c *Conn) Write(p []byte) (int, error) {
	if c.protocol != nil {
		if err := c.form().checkRaw(p); err != nil {
			return 0, opError("Write", err)
		}
	}
	return c.writeWhole(p)
}

// WriteMessage sends m in c's own protocol, as a [Group] would, and otherwise acts like Write.
// Text that is not UTF-8 is an error, and nothing is sent.
func (c *Conn) WriteMessage(m Message) error {
	form, err := c.form(), m.check()
	if form == eventForm && err == nil {
		err = m.checkFields()
	}
	if err != nil {
		return opError("WriteMessage", err)
	}
	s := newScratch()
	defer s.recycle()
	var rest []byte
	if s.buf, rest = form.encode(s.buf, m); len(rest) > largestJoined && !form.masks() {
		_, err = c.writeCopies(s.buf, rest)
		return err
	}
	s.buf = append(s.buf, rest...)
	whole := s.buf
	if form.masks() {
		s.buf = appendMasked(s.buf, whole)
		whole = s.buf[len(whole):]
	}
	_, err = c.writeWhole(whole)
	return err
}

// largestJoined is the largest payload that is copied behind its header, so that the
// connection gets one piece. For a larger one, the copy costs more than a second piece.
const largestJoined = 16 << 10

// writeWhole is Write for bytes that need no check. It takes mu.
func (c *Conn) writeWhole(p []byte) (int, error) {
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

// admit is the one way into the output: whatever adds to it, or ends it, calls admit first. That
// takes in the unread messages of c's groups, and so keeps them in order with c's own output.
func (c *Conn) admit() error {
	if c.mayHaveUnread() {
		c.takeMessages(false)
	}
	if !c.writable() {
		return net.ErrClosed
	}
	return nil
}

func (c *Conn) write(p []byte, atOnce bool) error {
	if err := c.admit(); err != nil || len(p) == 0 {
		return err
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

// SendFile sends n bytes of the regular file f from offset, in order with Writes. It uses
// sendfile(2). Under TLS, or where sendfile is refused, it reads and sends a chunk at a time.
// It duplicates the descriptor, so f may be closed at once; f's own offset is not used. The
// kernel sends from the file's own pages, so the file must not change until the peer has it.
//
// The bytes count towards congestion but not the output limit. If the file ends before n bytes,
// the connection is aborted with io.ErrUnexpectedEOF. The loop waits while the disk is read, so
// for slow storage use [Conn.BlockingWriter]. On a WebSocket, SendFile is an error.
func (c *Conn) SendFile(f *os.File, offset, n int64) error {
	info, err := f.Stat()
	switch {
	case c.protocol != nil:
		err = errHasProtocol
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
	if err := c.admit(); err != nil || n == 0 {
		return err
	}
	fd, err := dupOf(f)
	if err != nil {
		return opError("SendFile", err)
	}
	c.outbox().push(&segment{kind: segmentFile, file: &fileSpan{fd: fd, offset: offset, n: n}, left: func(bool) { closeFD(fd) }})
	return nil
}

// Writev sends all of bufs, such as a header and a body, as one contiguous Write.
func (c *Conn) Writev(bufs ...[]byte) (int, error) {
	if err := c.form().checkRaw(bufs...); err != nil {
		return 0, opError("Writev", err)
	}
	return c.writeCopies(bufs...)
}

// WriteShared is like Writev, but keeps the slices instead of copying them, so they must never
// be changed again. A slice that is queued for many connections is stored once, and counted
// once in Stats.Memory. Small slices are copied where that costs less.
func (c *Conn) WriteShared(bufs ...[]byte) (int, error) {
	if err := c.form().checkRaw(bufs...); err != nil {
		return 0, opError("WriteShared", err)
	}
	c.mu.Lock()
	defer c.unlock()
	return c.writeVector(bufs, func(i, sent int) {
		whole, rest := bufs[i], bufs[i][sent:]
		if len(whole) < smallestShared || !c.blocked && c.out.size()+int64(len(whole)) <= mostCopied {
			c.outbox().write(rest) // The copy is small, or will be gone at once.
			return
		}
		block := c.ch.loop.account.borrow(whole)
		c.outbox().share(rest, block)
		c.out.pinShared()
		block.release()
	})
}

// writeCopies is Writev for bytes that need no check. It takes mu.
func (c *Conn) writeCopies(bufs ...[]byte) (int, error) {
	c.mu.Lock()
	defer c.unlock()
	return c.writeVector(bufs, func(i, sent int) { c.outbox().write(bufs[i][sent:]) })
}

// writeVector makes one write of bufs. It calls queue for each slice that has not gone straight to
// the kernel, with its index and how much of it has.
func (c *Conn) writeVector(bufs [][]byte, queue func(i, sent int)) (size int, err error) {
	if err := c.admit(); err != nil {
		return 0, err
	}
	for _, p := range bufs {
		size += len(p)
	}
	sent := 0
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
	queued := size - sent
	if queued == 0 {
		return size, nil
	} else if !c.writable() {
		return 0, c.cause()
	}
	for i, p := range bufs {
		if sent < len(p) {
			queue(i, sent)
		}
		sent = max(0, sent-len(p))
	}
	c.out.endWrite(queued)
	return size, nil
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
	for budget := sendBudget; budget > 0; {
		box := c.prepareSend()
		if box == nil {
			break
		}
		n, offered, err := c.transport.send(c.sock(), box)
		box.consume(n)
		c.completeSend(n, offered, err)
		budget -= max(n, callCost)
	}
}

// sendWhile sends past the budget, until tooMuch is false or the kernel refuses.
func (c *Conn) sendWhile(tooMuch func() bool) {
	for round := 0; round < mostRounds && c.hasOutput() && tooMuch(); round++ {
		c.send()
	}
}

// stillHasAfterSending tries to send, and reports whether tooMuch is still true. It is called
// before a connection is aborted for its output, since a socket that was full may have emptied.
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
