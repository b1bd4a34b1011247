package reactor

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"unsafe"
)

const (
	largeWrite  = 16 << 10 // a Write this large is not worth copying to batch it
	batchLimit  = 64 << 10 // nor is a batch worth holding past this
	flushBudget = 1 << 20  // the most that one flush sends before others get a turn
)

// Write sends p, all of it or none. It never blocks and never keeps p: what the
// kernel cannot take now is copied to a queue. Calls of Write, SendFile, Go and
// Close take effect in the order in which they happen, from any goroutines, and
// each Write is contiguous. Small Writes that a callback makes to a connection
// of its loop leave together, after it returns.
//
// A nil error means that p was accepted, not that it arrived; OnClose tells the
// rest. After Close or CloseWrite the error is net.ErrClosed.
//
// Since Write never blocks, nothing slows a producer that is not fed by this
// connection's input, until [WithOutputLimit] aborts the connection. Pace one
// with [Conn.Congested], [Conn.ThrottleBy] or [Conn.BlockingWriter].
func (c *Conn) Write(p []byte) (int, error) {
	c.mu.Lock()
	err := c.write(p)
	c.mu.Unlock()
	if err != nil {
		return 0, err
	}
	return len(p), nil
}

// WriteString is Write for a string.
func (c *Conn) WriteString(s string) (int, error) {
	return c.Write(unsafe.Slice(unsafe.StringData(s), len(s)))
}

func (c *Conn) write(p []byte) error {
	if !c.writable() {
		return net.ErrClosed
	}
	if len(p) == 0 {
		return nil
	}
	// Asking who the caller is would be slow, and does not matter: if the loop is
	// in a callback then its flush is near, and otherwise the caller is not the loop.
	urgent := len(p) >= largeWrite || !c.ch.loop.inCallback.Load()
	if !c.out.empty() && (urgent || c.out.inMemory >= int64(min(batchLimit, c.cfg.outputLimit))) {
		c.flush()
	}
	if c.out.exceeds(c.cfg.outputLimit) {
		c.drop(ErrOutputLimit)
	}
	if urgent && c.out.empty() && c.tls == nil && c.canSend() {
		n, err := c.sock.send(p)
		c.sent(n, len(p), err)
		if p = p[n:]; len(p) == 0 {
			return nil
		}
	}
	if !c.writable() {
		return c.cause()
	}
	c.out.write(p)
	c.enqueued()
	return nil
}

// enqueued sees to it that new output is sent.
func (c *Conn) enqueued() {
	// During a visit, the coming flush brings the counts up to date.
	if !c.poked || c.blocked || c.queued()+c.out.upkeep > int64(c.cfg.highMark) {
		c.queueChanged()
	}
	if !c.blocked || c.interest&Writable == 0 {
		c.poke()
	}
}

// SendFile sends n bytes of the regular file f from offset, in order among
// Writes: by sendfile(2) or, under TLS, a chunk at a time. It duplicates the
// descriptor, so f may be closed at once; f's own offset is not used.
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
	defer c.mu.Unlock()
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
	c.out.push(&segment{kind: segmentFile, file: &fileSpan{fd, offset, n}, left: func(bool) { closeFD(fd) }})
	c.enqueued()
	return nil
}

var errShortFile = opError("SendFile", io.ErrUnexpectedEOF)

func (c *Conn) canSend() bool {
	return !c.blocked && (c.stage == stageEstablished || c.stage == stageHandshaking)
}

// flushed reports whether the kernel has all the output.
func (c *Conn) flushed() bool {
	return c.stage == stageEstablished && c.out.empty() && (c.tls == nil || c.tls.wire.empty())
}

// flush gives the kernel as much output as it will take.
func (c *Conn) flush() {
	for budget := flushBudget; c.canSend(); {
		box := &c.out
		if c.tls != nil {
			box = c.tls.encrypt()
		}
		front := box.front()
		if front == nil {
			break
		}
		if budget <= 0 {
			c.blocked = true // the poller will say at once that it is not
			break
		}
		n, offered, err := c.sendFront(box, front)
		box.consume(n)
		c.sent(n, offered, err)
		budget -= n
	}
	c.queueChanged()
}

func (c *Conn) sendFront(box *outbox, front *segment) (n, offered int, err error) {
	switch {
	case front.kind == segmentFile:
		n, err = c.sock.sendFile(front.file.fd, front.file.offset, int(min(front.file.n, flushBudget)))
		if n == 0 {
			err = cmp.Or(err, errShortFile)
		}
		return n, n, err // a short count need not mean a full socket
	case front.next.holdsBytes():
		vec, offered := box.gather(make([][]byte, 0, maxVector))
		n, err = c.sock.sendVector(vec)
		return n, offered, err
	}
	n, err = c.sock.send(front.bytes())
	return n, len(front.bytes()), err
}

// sent notes the result of offering bytes to the kernel.
func (c *Conn) sent(n, offered int, err error) {
	if n > 0 {
		c.ch.loop.counters.bytesOut.Add(int64(n))
		c.watchdog.noteSent(n)
	}
	switch {
	case err == nil || err == errWouldBlock:
		c.blocked = err != nil || n < offered
	case err == errShortFile:
		c.drop(err)
	default:
		c.fail(err)
	}
}
