package reactor

import (
	"cmp"
	"context"
	"io"
	"sync/atomic"
)

// This file lets a goroutine wait until the kernel has taken a connection's output.

// WaitSent blocks until the kernel has taken all that was written so far, including the replies
// of unfinished Go calls. It returns ctx's error if ctx ends first, and the connection's error
// if output was lost.
//
// Call WaitSent from your own goroutines. On any loop, or in this connection's Go work, waiting
// could deadlock, so there it returns an error instead.
func (c *Conn) WaitSent(ctx context.Context) error {
	if err := c.mayWait(); err != nil {
		return err
	}
	return c.out.waitSent(ctx)
}

// mayWait returns an error if waiting could deadlock the caller. It takes mu.
func (c *Conn) mayWait() error {
	if currentLoop() != nil {
		return errOnLoop
	}
	c.mu.Lock()
	hasWork := c.inFlight() > 0
	c.mu.Unlock()
	if !hasWork {
		return nil // This avoids goroutineID, which takes many microseconds.
	}
	if job, ok := jobOf(goroutineID()).(*goJob); ok && job.c == c {
		return errInWork
	}
	return nil
}

// allSent reports whether WaitSent has nothing to wait for.
func (o *connOutput) allSent() bool { return o.box.empty() && o.conn().transport.wire().empty() }

// waitSent is WaitSent without the check of the caller. It takes mu.
func (o *connOutput) waitSent(ctx context.Context) error {
	c := o.conn()
	c.mu.Lock()
	defer c.unlock()
	o.admit() // The wait includes the messages of its groups.
	if c.loss != lostNothing {
		return c.cause()
	}
	if o.allSent() {
		return nil
	}
	// Calls that wait for the same place share one mark. Otherwise each call that times out would
	// leave a mark in the outbox.
	x := c.ensureExtras()
	if x.mark == nil || o.box == nil || x.mark.segment != o.box.tail {
		m := &sentMark{passed: make(chan struct{})}
		m.segment = &segment{kind: segmentMark, left: func(sent bool) {
			m.sent = sent
			close(m.passed)
		}}
		x.mark = m
		o.outbox().push(m.segment)
	}
	mark := x.mark
	c.unlock()
	select {
	case <-mark.passed:
	case <-ctx.Done():
	}
	err := ctx.Err() // The context of Blocking takes a connection's lock.
	c.mu.Lock()
	if mark.sent {
		return nil
	}
	return cmp.Or(err, c.cause())
}

// A sentMark is a place in the output that goroutines wait for.
type sentMark struct {
	segment *segment
	passed  chan struct{}
	sent    bool // The output before it was sent, not dropped. The Conn's mu guards this.
}

// BlockingWriter returns a writer for goroutines, whose Write returns only when
// the kernel has taken the bytes, as a net.Conn's does. io.Copy to it takes
// bounded memory however slow the peer is. It sends a large slice in pieces,
// between which other writers' bytes can come. On a WebSocket, each Write stays whole instead.
//
// The writer's Write returns an error in the places where [Conn.WaitSent] would. That check
// takes microseconds, so once a Write has succeeded, later Writes make it only when they have
// to wait. If ctx ends, the piece that was waiting stays queued, and is counted as written.
func (c *Conn) BlockingWriter(ctx context.Context) io.Writer { return &blockingWriter{c: c, ctx: ctx} }

type blockingWriter struct {
	c     *Conn
	ctx   context.Context
	tried atomic.Bool // A Write has already checked that its caller is allowed to wait (benchmark: blocking).
}

func (w *blockingWriter) Write(p []byte) (n int, err error) {
	if err := w.c.form().checkRaw(p); err != nil {
		return 0, opError("Write", err)
	}
	mayWait, largest := false, maxChunk
	if w.c.protocol != nil {
		largest = len(p)
	}
	if !w.tried.Load() {
		if err := w.c.mayWait(); err != nil {
			return 0, err
		}
		mayWait = true
		w.tried.Store(true)
	}
	for len(p) > n {
		if err := w.ctx.Err(); err != nil {
			return n, err
		}
		piece := p[n:][:min(largest, len(p)-n)]
		sent, err := w.c.out.writeNow(piece)
		if err != nil {
			return n, err
		}
		n += len(piece)
		if sent {
			continue
		}
		if !mayWait {
			if err := w.c.mayWait(); err != nil {
				return n, err
			}
			mayWait = true
		}
		if err := w.c.out.waitSent(w.ctx); err != nil {
			return n, err
		}
	}
	return n, nil
}

// writeNow is Write without batching. It reports whether the kernel has taken
// everything. It takes mu.
func (o *connOutput) writeNow(p []byte) (sent bool, err error) {
	c := o.conn()
	c.mu.Lock()
	defer c.unlock()
	if err = o.write(p, true); err == nil && !o.box.empty() {
		o.send()
	}
	return o.allSent() && c.loss == lostNothing, err
}
