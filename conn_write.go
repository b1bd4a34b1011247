package reactor

import (
	"errors"
	"fmt"
	"net"
	"os"
	"unsafe"
)

const (
	largeWrite = 16 << 10 // a Write this large is not worth copying to batch it
	batchLimit = 64 << 10 // nor is a batch worth holding past this
)

// Write sends p, all of it or none. It never blocks and never keeps p: what the
// kernel cannot take now is copied to a queue. Calls of Write, SendFile, Go and
// Close take effect in the order in which they happen, from any goroutines, and
// each Write is contiguous. Small Writes that a callback makes to a connection
// of its loop leave together, after it returns. So do those that goroutines make in
// quick succession.
//
// A nil error means that p was accepted, not that it arrived; OnClose tells the
// rest. After Close or CloseWrite the error is net.ErrClosed.
//
// Since Write never blocks, nothing slows a producer that is not fed by this
// connection's input, until [WithOutputLimit] aborts the connection. Pace one
// with [Conn.Congested], [Conn.ThrottleBy] or [Conn.BlockingWriter].
func (c *Conn) Write(p []byte) (int, error) {
	c.mu.Lock()
	atOnce := c.sendsAtOnce(len(p))
	if !atOnce && c.scheduled && !c.blocked && c.writable() && int64(len(p)) <= c.room() && c.out.topUp(p) {
		c.mu.Unlock() // One more small reply changes no state.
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

// sendsAtOnce reports whether a write of that size should not wait for others.
// Asking who the caller is would be slow, and does not matter: if the loop is in
// a callback then its visit is near, and otherwise the caller is not the loop.
func (c *Conn) sendsAtOnce(size int) bool {
	return size >= largeWrite || !c.ch.loop.inCallback.Load() && !c.batcher.waits()
}

func (c *Conn) write(p []byte, atOnce bool) error {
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

// makeWay comes before a write. It sends what should wait no longer, applies the
// output limit, and reports whether the write is to go straight to the kernel.
func (c *Conn) makeWay(atOnce bool) (direct bool) {
	if !c.out.empty() {
		if atOnce || c.out.inMemory >= int64(min(batchLimit, c.cfg.outputLimit)) {
			c.send()
		}
		if c.out.exceeds(c.cfg.outputLimit) {
			c.abortWith(ErrOutputLimit)
		}
	}
	return atOnce && c.takesDirect()
}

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

// enqueued follows an addition to the outbox. If a visit is coming to send it,
// the counts can wait for that.
func (c *Conn) enqueued() {
	if !c.scheduled && !c.has(pendingBroadcast) || c.blocked || c.out.weight()+c.transport.wire().weight() > int64(c.cfg.highMark) {
		c.recount()
	}
}

// SendFile sends n bytes of the regular file f from offset, in order among
// Writes: by sendfile(2) or, under TLS or where that is refused, a chunk at a
// time. It duplicates the descriptor, so f may be closed at once; f's own offset
// is not used. The kernel sends from the file's own pages, so the file must not
// change until the peer has it.
//
// The bytes count towards congestion but not the output limit. If the file
// turns out shorter, the connection is aborted with io.ErrUnexpectedEOF. The
// loop waits while the disk is read, so for slow storage use [Conn.BlockingWriter].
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
