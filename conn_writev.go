package reactor

import "net"

// Writev is one Write of all of bufs, end to end: a header and a body, say.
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

// WriteShared is Writev that keeps the slices rather than copy them, so they must
// never be changed again. A slice that waits for many connections is then held, and
// counted in Stats.Memory, once. Small ones are copied where that costs less.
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
		case len(whole) < smallestShared, !c.blocked && c.out.size()+int64(len(whole)) <= largeWrite:
			c.outbox().write(p) // The copy is small, or will be gone at once.
		default:
			block := c.ch.loop.account.borrow(whole)
			c.outbox().share(p, block)
			block.release()
		}
	}
	c.out.endWrite(rest)
	c.enqueued()
	return size, nil
}

// skipSent returns what is left of p, and takes the rest off sent.
func skipSent(p []byte, sent *int) []byte {
	n := min(*sent, len(p))
	*sent -= n
	return p[n:]
}

// smallestShared is about what it costs to keep track of a shared slice.
const smallestShared = 256

// beginVector is the start of a write of bufs. It returns their size, and how much
// of that has gone straight to the kernel.
func (c *Conn) beginVector(bufs [][]byte) (size, sent int, err error) {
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
