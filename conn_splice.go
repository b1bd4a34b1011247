package reactor

import "net"

// This file is a relay's fast path. Input goes through the loop's pipe straight to
// another socket, for as long as it comes in bulk and that socket takes it all.

// A spliceTarget is where a source's next input is to go. The zero value is nowhere.
type spliceTarget struct {
	dst  *Conn
	size int // the most to move at once, all of which dst may have to queue
}

// spliceTo has the next input bypass OnData, if dst is fit for that. It takes mu.
func (c *Conn) spliceTo(dst *Conn) {
	c.mu.Lock()
	direct := c.transport.direct()
	c.mu.Unlock()
	if !direct { // Asking dst costs a system call.
		return
	}
	dst.mu.Lock()
	fit := dst.takesDirect() && dst.sock().takesSplices()
	size := min(max(dst.cfg.highMark, readSize), pipeSize)
	dst.mu.Unlock()
	c.mu.Lock()
	defer c.mu.Unlock()
	if fit && c.transport.direct() && c.delivering() { // A new handler has not been opened yet.
		c.ensureFlow().splice = spliceTarget{dst, size}
	}
}

func (c *Conn) stopSplicing() {
	if f := c.flow(); f != nil {
		f.splice = spliceTarget{}
	}
}

// smallestSplice is about where copying becomes cheaper.
const smallestSplice = 4 << 10

// splice reports whether it has dealt with the input. If not, an ordinary read
// follows: only that can tell the end of the stream from urgent data.
func (c *Conn) splice() bool {
	total := 0
	for total < sendBudget && c.canSplice() {
		n := c.spliceOnce(c.flow().splice)
		total += n
		if n == 0 {
			break
		}
	}
	return total > 0 || c.stage >= aborted
}

func (c *Conn) canSplice() bool {
	f := c.flow()
	return f != nil && f.splice.dst != nil && c.in == nil && c.has(pendingRead) && c.delivering() && !c.sinkIsFull()
}

func (c *Conn) spliceOnce(to spliceTarget) (n int) {
	l := c.ch.loop
	n, err := l.pipe.fill(c.sock(), to.size, c.exposed)
	if n < smallestSplice {
		c.stopSplicing()
	}
	if err != nil {
		c.abortWith(err)
	}
	if n == 0 {
		return 0
	}
	if n < to.size { // Asking again would be a wasted call.
		c.take(pendingRead)
	}
	c.noteReceived(n)
	c.noteReadSize(n)
	keptUp := false
	c.call(func() error {
		if keptUp, err = to.dst.writeFromPipe(&l.pipe, n, l.area.space()); err != nil {
			c.endWithout(to.dst)
		}
		return nil
	})
	if !keptUp {
		c.stopSplicing()
	}
	return n
}

// writeFromPipe is Write for the n bytes in a pipe, which it empties whatever
// happens. It reports whether the kernel took them all. It takes mu.
func (c *Conn) writeFromPipe(p *pipe, n int, scratch []byte) (keptUp bool, err error) {
	c.mu.Lock()
	defer c.unlock()
	if c.writable() && c.makeWay(true) {
		sent, err := p.emptyInto(c.sock(), n, c.exposed)
		c.completeSend(sent, n, err)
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
			c.outbox().write(piece)
		}
	}
	c.recount()
	if n > 0 {
		p.close()
		return false, net.ErrClosed
	}
	return false, nil
}
