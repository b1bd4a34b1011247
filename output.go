package reactor

import (
	"bytes"
	"errors"
	"fmt"
	"math"
	"net"
	"os"
	"sync/atomic"
	"unsafe"
)

// A connOutput takes a connection's output to the kernel: straight there if it can, and otherwise
// through the outbox, which send empties. In the comments on its methods, c is that connection and
// mu is c.mu.
type connOutput struct {
	box       *outbox // nil while nothing is queued
	member    *member // its place in one of the connection's groups, or nil
	sent      int64
	congested atomic.Bool // It is read without the lock.
	batcher   batcher
}

// conn returns the Conn of which o is a field. A pointer to it would make every Conn an eighth larger.
func (o *connOutput) conn() *Conn {
	return (*Conn)(unsafe.Add(unsafe.Pointer(o), -int(unsafe.Offsetof(Conn{}.out))))
}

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
	return c.out.writeWhole(p)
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
		_, err = c.out.writeCopies(s.buf, rest)
		return err
	}
	s.buf = append(s.buf, rest...)
	whole := s.buf
	if form.masks() {
		s.buf = appendMasked(s.buf, whole)
		whole = s.buf[len(whole):]
	}
	_, err = c.out.writeWhole(whole)
	return err
}

// largestJoined is the largest payload that is copied behind its header, so that the
// connection gets one piece. For a larger one, the copy costs more than a second piece.
const largestJoined = 16 << 10

// writeWhole is Write for bytes that need no check. It takes mu.
func (o *connOutput) writeWhole(p []byte) (int, error) {
	c := o.conn()
	c.mu.Lock()
	atOnce := o.sendsAtOnce(len(p))
	if !atOnce && c.scheduled && !c.blocked && c.writable() && int64(len(p)) <= o.room() && !o.mayHaveUnread() && o.box.topUp(p) {
		c.mu.Unlock() // One more small reply changes no state (benchmark: pipeline).
		return len(p), nil
	}
	err := o.write(p, atOnce)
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
func (o *connOutput) sendsAtOnce(size int) bool {
	return size >= smallestDirect || !o.conn().ch.loop.inCallback.Load() && !o.batcher.waits()
}

// admit is called before new output is accepted, or the output is ended. It takes in the unread
// messages of c's groups, and so keeps them in order with c's own output. Only the fast path of
// writeWhole makes the same checks itself.
func (o *connOutput) admit() error {
	if o.mayHaveUnread() {
		o.queueSpans(o.takeUnread(make([]span, 0, 4)))
	}
	if !o.conn().writable() {
		return net.ErrClosed
	}
	return nil
}

// account brings the counts of queued output up to date, and applies the watermarks. unlock calls
// it before it releases mu.
func (o *connOutput) account() {
	c := o.conn()
	wire := c.transport.wire()
	if c.stage >= broken {
		wire.clear() // TLS may have queued an answer to the last input.
	}
	o.box.pinShared()
	weight, congested := o.box.weight()+wire.weight(), c.Congested()
	if c.scheduled && c.stage == established && !c.blocked && !congested && weight <= int64(c.cfg.highMark) {
		return // A visit is about to send the output.
	}
	o.box.report()
	wire.report()
	if o.box != nil && o.box.empty() {
		o.box.recycle()
		o.box = nil
	} else if o.box != nil {
		o.box.copySparse(o.toleratedWaste())
	}
	if weight > 0 || c.watchdog != nil {
		c.watchIfStuck()
	}
	if c.pauses&pausedForSink != 0 && c.ignores(c.flow().input.queue) {
		c.stopWaitingForSink()
	}
	if congested && weight <= int64(c.cfg.lowMark) || !congested && weight > int64(c.cfg.highMark) {
		o.congested.Store(!congested)
		queue, drain := c.ownQueue(), &c.flow().drain
		if queue.toggle(c.clock()); queue.full() && drain.queue == nil {
			queue.join(drain, false)
		}
	}
	if o.member != nil {
		o.tellGroups()
	}
}

func (o *connOutput) write(p []byte, atOnce bool) error {
	c := o.conn()
	if err := o.admit(); err != nil || len(p) == 0 {
		return err
	}
	if o.makeWay(atOnce) {
		n, err := c.sock().send(p)
		o.completeSend(n, len(p), err)
		p = p[n:]
		if len(p) == 0 {
			return nil
		}
	}
	if !c.writable() {
		return c.cause()
	}
	o.outbox().write(p)
	return nil
}

// makeWay is called before a write. It sends queued output that should wait no longer, applies
// the output limit, and reports whether the write is to go straight to the kernel.
func (o *connOutput) makeWay(atOnce bool) (direct bool) {
	if !o.box.empty() {
		if atOnce || o.box.inMemory >= int64(min(batchLimit, o.conn().cfg.outputLimit)) {
			o.send()
		}
		o.enforceLimit(0)
	}
	return atOnce && o.takesDirect()
}

// enforceLimit aborts the connection if a write found too much output queued. If that
// write is in the outbox already, written is its size.
func (o *connOutput) enforceLimit(written int) {
	c := o.conn()
	limit := min(int64(c.cfg.outputLimit), math.MaxInt64/2) + int64(written)
	if !o.box.exceeds(limit) {
		return
	}
	if o.stillHasAfterSending(func() bool { return o.box.exceeds(limit) }) {
		c.abortWith(ErrOutputLimit)
	}
}

// weight is what the watermarks are compared with.
func (o *connOutput) weight() int64 { return o.box.weight() + o.conn().transport.wire().weight() }

// room returns how far the outbox's weight can grow and pass no watermark or limit.
func (o *connOutput) room() int64 {
	c := o.conn()
	return min(int64(c.cfg.highMark)-c.transport.wire().weight(), int64(c.cfg.outputLimit)) - o.box.weight()
}

// takesDirect reports whether new output can bypass the outbox.
func (o *connOutput) takesDirect() bool {
	c := o.conn()
	return o.box.empty() && c.stage == established && c.canSend() && c.transport.direct()
}

// outbox returns o.box for a caller that adds to it, and makes one if there is none.
func (o *connOutput) outbox() *outbox {
	if o.box == nil {
		o.box = newOutbox(&o.conn().ch.loop.account)
	}
	return o.box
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
	if err := c.out.admit(); err != nil || n == 0 {
		return err
	}
	fd, err := dupOf(f)
	if err != nil {
		return opError("SendFile", err)
	}
	c.out.outbox().push(&segment{kind: segmentFile, file: &fileSpan{fd: fd, offset: offset, n: n}, left: func(bool) { closeFD(fd) }})
	return nil
}

// Writev sends all of bufs, such as a header and a body, as one contiguous Write.
func (c *Conn) Writev(bufs ...[]byte) (int, error) {
	if err := c.form().checkRaw(bufs...); err != nil {
		return 0, opError("Writev", err)
	}
	return c.out.writeCopies(bufs...)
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
	return c.out.writeVector(bufs, func(i, sent int) {
		whole, rest := bufs[i], bufs[i][sent:]
		if len(whole) < smallestShared || !c.blocked && c.out.box.size()+int64(len(whole)) <= mostCopied {
			c.out.outbox().write(rest) // The copy is small, or will be gone at once.
			return
		}
		block := c.ch.loop.account.borrow(whole)
		c.out.outbox().share(rest, block)
		c.out.box.pinShared()
		block.release()
	})
}

// writeCopies is Writev for bytes that need no check. It takes mu.
func (o *connOutput) writeCopies(bufs ...[]byte) (int, error) {
	c := o.conn()
	c.mu.Lock()
	defer c.unlock()
	return o.writeVector(bufs, func(i, sent int) { o.outbox().write(bufs[i][sent:]) })
}

// writeVector makes one write of bufs. It calls queue for each slice that has not gone straight to
// the kernel, with its index and how much of it has.
func (o *connOutput) writeVector(bufs [][]byte, queue func(i, sent int)) (size int, err error) {
	c := o.conn()
	if err := o.admit(); err != nil {
		return 0, err
	}
	for _, p := range bufs {
		size += len(p)
	}
	sent := 0
	if size > 0 && o.makeWay(o.sendsAtOnce(size)) {
		vec, offered := make([][]byte, 0, maxVector), 0
		for _, p := range bufs {
			if len(p) > 0 && len(vec) < maxVector {
				vec, offered = append(vec, p), offered+len(p)
			}
		}
		sent, err = c.sock().sendVector(vec)
		o.completeSend(sent, offered, err)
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
	o.box.endWrite(queued)
	return size, nil
}

// fillPlace puts p in a place that was reserved for it. The outbox may keep p without copying
// it.
func (o *connOutput) fillPlace(box *outbox, place *segment, p []byte) {
	c := o.conn()
	switch {
	case !place.reserved(): // It has been dropped.
	case box.exceeds(int64(c.cfg.outputLimit)):
		c.abortWith(ErrOutputLimit)
	case cap(p) > 2*len(p)+minChunk && place != box.head:
		box.fill(place, bytes.Clone(p)) // The reply may wait long behind others, so its spare capacity is dropped.
	default:
		box.fill(place, p)
	}
}

// writeControl queues a protocol's own output, such as a ping. That goes ahead of any place that
// Go has reserved, so it never waits for the user's work. It returns how many bytes are ahead.
func (o *connOutput) writeControl(p []byte) (ahead int64) {
	c := o.conn()
	if o.admit() != nil {
		return 0
	}
	p, ahead = c.form().seal(p), c.transport.wire().size()
	if c.inFlight() > 0 {
		return ahead + o.outbox().writeAhead(p)
	}
	ahead += o.box.size()
	o.outbox().write(p)
	return ahead
}

// queueFarewell queues a protocol's last output. It counts as a reply, so that the failure of an
// earlier Go can replace it without a loss.
func (o *connOutput) queueFarewell(output []byte) {
	if len(output) > 0 {
		o.outbox().fill(o.box.reserve(), o.conn().form().seal(output))
	}
}

// Buffered returns how many bytes of output wait for the kernel to take them, including files
// from SendFile and messages from c's groups.
func (c *Conn) Buffered() int {
	c.mu.Lock()
	defer c.mu.Unlock()
	return int(min(c.out.box.size()+c.transport.wire().size()+c.out.unreadSize(), math.MaxInt))
}

const (
	sendBudget = 1 << 20         // the most that a connection sends before others get a turn
	callCost   = sendBudget / 64 // the least that a system call takes from that budget
	mostRounds = 16              // how many budgets sendWhile may spend; together they exceed a socket's buffer
)

// isReady reports whether send would do something.
func (o *connOutput) isReady() bool {
	c := o.conn()
	return c.canSend() && (c.stage == established && o.box.ready() || c.transport.wire().ready())
}

// flushed reports whether the kernel has all the output.
func (o *connOutput) flushed() bool {
	c := o.conn()
	return (c.stage == established || c.stage == failing) && o.box.empty() && c.transport.wire().empty()
}

// isStuck reports whether the front of the output cannot be sent now. Either the kernel has refused
// it, or it waits for a reply or a handshake.
func (o *connOutput) isStuck() bool {
	c := o.conn()
	return c.blocked && !c.transport.wire().empty() || !o.box.empty() && !o.isReady()
}

// send gives the kernel as much output as it will take, up to the budget.
func (o *connOutput) send() {
	c := o.conn()
	for budget := sendBudget; budget > 0; {
		box := o.prepareSend()
		if box == nil {
			break
		}
		n, offered, err := c.transport.send(c.sock(), box)
		box.consume(n)
		o.completeSend(n, offered, err)
		budget -= max(n, callCost)
	}
}

// flush is send for a caller outside a visit. It takes mu.
func (o *connOutput) flush() {
	c := o.conn()
	c.mu.Lock()
	defer c.unlock()
	o.send()
}

// bypass gives the transport a short run of a group's messages, while the outbox is empty. It reports
// whether the kernel has them all, in which case no state has changed (benchmark: ws).
func (o *connOutput) bypass(run []byte, block *sharedBlock) (done bool) {
	c, n := o.conn(), 0
	var err error
	if c.transport.direct() {
		n, err = c.sock().send(run)
		o.completeSend(n, len(run), err)
	} else if n, err = c.transport.encodeNow(run); err != nil {
		c.failTransport(err)
	}
	if n < len(run) && c.writable() {
		o.outbox().share(run[n:], block)
	}
	return n == len(run) && c.transport.direct()
}

// sendWhile sends past the budget, until tooMuch is false or the kernel refuses.
func (o *connOutput) sendWhile(tooMuch func() bool) {
	for round := 0; round < mostRounds && o.isReady() && tooMuch(); round++ {
		o.send()
	}
}

// stillHasAfterSending tries to send, and reports whether tooMuch is still true. It is called
// before a connection is aborted for its output, since a socket that was full may have emptied.
func (o *connOutput) stillHasAfterSending(tooMuch func() bool) bool {
	if tooMuch() {
		o.conn().blocked = false
		o.sendWhile(tooMuch)
	}
	return tooMuch()
}

// prepareSend returns the outbox whose front is to be sent now, or nil.
func (o *connOutput) prepareSend() *outbox {
	c := o.conn()
	for o.isReady() {
		box, err := c.transport.encode(o.box)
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
func (o *connOutput) completeSend(n, offered int, err error) {
	c := o.conn()
	if n > 0 {
		o.sent += int64(n)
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

// A batcher decides whether a small Write from a goroutine goes straight to the kernel, or is
// queued for the loop. Sending at once is best for a lone writer. When many goroutines write to
// one connection, queuing lets the loop send all their Writes in one system call. Batching then
// takes a seventh of the CPU that separate sends do (benchmark: writers).
type batcher struct {
	lastSend uint16 // in microseconds, which wrap around
	score    uint8  // Writes wait for the loop while this is batchFrom or more.
	gathered uint8  // how many Writes have waited since the loop last sent
}

const (
	batchFrom  = 16
	maxScore   = 48
	crowdedGap = 50 // microseconds between sends that count as back to back
	worthwhile = 3  // Writes in a batch
	scoreStep  = 8  // what a batch adds to the score if it was worthwhile, and takes off if not
)

// waits notes a Write, and reports whether it should wait for the loop.
func (b *batcher) waits() bool {
	if b.score >= batchFrom {
		b.gathered = min(b.gathered+1, worthwhile)
		return true
	}
	now := uint16(realTime.clock() / 1000)
	b.score++
	if now-b.lastSend > crowdedGap {
		b.score = 0
	}
	b.lastSend = now
	return false
}

// noteInput lowers the score, so that a quick exchange of requests and replies does not start
// batching.
func (b *batcher) noteInput() {
	if b.score > 0 && b.score < batchFrom {
		b.score--
	}
}

// noteVisit keeps batching on while the batches are large enough to be worthwhile.
func (b *batcher) noteVisit() {
	switch {
	case b.gathered == 0:
	case b.gathered >= worthwhile:
		b.score = min(b.score+scoreStep, maxScore)
	case b.score < batchFrom+scoreStep:
		b.score = 0
	default:
		b.score -= scoreStep
	}
	b.gathered = 0
}
