package reactor

import (
	"context"
	"io"
	"slices"
)

// WaitSent blocks until the kernel has taken all that was written so far, the
// replies that Go owes included. It returns ctx's error if ctx ends first, and
// the connection's if output was lost.
//
// It is for goroutines. On any loop, or in this connection's Go work, it could
// only wait for itself, and returns an error instead.
func (c *Conn) WaitSent(ctx context.Context) error {
	if err := c.mayWait(); err != nil {
		return err
	}
	return c.waitSent(ctx)
}

// mayWait takes mu.
func (c *Conn) mayWait() error {
	id := goroutineID()
	if loopOf(id) != nil {
		return errOnLoop
	}
	if c.hasWorker(id) {
		return errInWork
	}
	return nil
}

// waitSent takes mu.
func (c *Conn) waitSent(ctx context.Context) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.lost || c.rare != nil && c.rare.workFailed {
		return c.cause()
	}
	if c.queued() == 0 && c.out.empty() {
		return nil
	}
	// Sharing a mark keeps calls that time out from piling them up.
	x := c.extra()
	if x.mark == nil || x.mark.segment != c.out.tail {
		m := &sentMark{passed: make(chan struct{})}
		m.segment = &segment{kind: segmentMark, left: func(sent bool) {
			m.sent = sent
			close(m.passed)
		}}
		x.mark = m
		c.out.push(m.segment)
		c.enqueued()
	}
	mark := x.mark
	c.mu.Unlock()
	select {
	case <-mark.passed:
	case <-ctx.Done():
	}
	c.mu.Lock()
	if mark.sent {
		return nil
	}
	if err := ctx.Err(); err != nil {
		return err
	}
	return c.cause()
}

// A sentMark is a place in the output that goroutines wait for.
type sentMark struct {
	segment *segment
	passed  chan struct{}
	sent    bool // rather than dropped; guarded by the Conn's mu
}

// BlockingWriter returns a writer for goroutines, whose Write returns only when
// the kernel has taken the bytes, as a net.Conn's does. io.Copy to it takes
// bounded memory however slow the peer is. It sends a large slice in pieces,
// between which other writers' bytes can come.
//
// It fails where [Conn.WaitSent] would. If ctx ends, the piece that was waiting
// stays queued, and is counted as written.
func (c *Conn) BlockingWriter(ctx context.Context) io.Writer { return blockingWriter{c, ctx} }

type blockingWriter struct {
	c   *Conn
	ctx context.Context
}

func (w blockingWriter) Write(p []byte) (n int, err error) {
	if err := w.c.mayWait(); err != nil {
		return 0, err
	}
	for piece := range slices.Chunk(p, maxChunk) {
		if err := w.ctx.Err(); err != nil {
			return n, err
		}
		if _, err := w.c.Write(piece); err != nil {
			return n, err
		}
		n += len(piece)
		if err := w.c.waitSent(w.ctx); err != nil {
			return n, err
		}
	}
	return n, nil
}
