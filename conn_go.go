package reactor

import (
	"bytes"
	"context"
	"errors"
	"net"
	"slices"
)

// Go runs slow work on a new goroutine, with its own copy of request, and
// reserves a place in the output for what work writes to reply. So replies
// leave in the order of the requests, also among plain Writes.
//
// While [WithMaxInFlight] calls are unfinished, reading pauses; a Go past that
// limit still starts. Close waits for the replies, up to the close timeout. ctx
// ends when the connection is reset, aborted or timed out. The peer's EOF does
// not end it, since the peer may be waiting for the reply.
//
// If work returns an error or panics, the output before its place is delivered,
// the rest is dropped, and the connection closes with that error: by a reset if
// the rest held a Write or a file, and otherwise by a FIN. work must not keep
// reply.
func (c *Conn) Go(request []byte, work func(ctx context.Context, request []byte, reply *Buffer) error) error {
	if work == nil {
		return errNoFunc
	}
	j := &job{c: c, request: bytes.Clone(request)}
	j.place = segment{kind: segmentReserved, left: func(bool) { j.dropped = true }}
	c.mu.Lock()
	defer c.mu.Unlock()
	if !c.writable() {
		return net.ErrClosed
	}
	c.out.push(&j.place)
	ctx := c.context()
	c.rare.inFlight++
	c.ch.loop.spawn(func() { j.run(ctx, work) })
	return nil
}

// hasWorker reports whether the goroutine is doing c's work. It takes mu.
func (c *Conn) hasWorker(goroutine uint64) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.rare != nil && slices.Contains(c.rare.workers, goroutine)
}

type job struct {
	c       *Conn
	request []byte
	reply   Buffer

	// Guarded by c.mu.
	place   segment
	dropped bool // place has left the outbox
}

func (j *job) run(ctx context.Context, work func(context.Context, []byte, *Buffer) error) {
	c, id := j.c, goroutineID()
	c.mu.Lock()
	c.rare.workers = append(c.rare.workers, id)
	c.mu.Unlock()

	err := errors.New("reactor: runtime.Goexit in Go work")
	defer func() { j.finish(id, err) }()
	if panicked := c.ch.loop.cfg.contain(c.peer, func() { err = work(ctx, j.request, &j.reply) }); panicked != nil {
		err = panicked
	}
}

func (j *job) finish(goroutine uint64, err error) {
	c := j.c
	c.mu.Lock()
	defer c.mu.Unlock()
	x := c.rare
	i := slices.Index(x.workers, goroutine)
	x.workers = slices.Delete(x.workers, i, i+1)
	j.request = nil
	if x.inFlight--; x.inFlight == c.cfg.maxInFlight-1 {
		c.resume()
	}
	switch {
	case j.dropped:
	case err != nil:
		x.workFailed = true
		c.addCause(err)
		c.beginClose()
		c.lost = c.out.truncate(&j.place) || c.lost
	case c.out.exceeds(c.cfg.outputLimit):
		c.drop(ErrOutputLimit)
	default:
		c.out.fill(&j.place, j.reply.Bytes())
	}
	c.queueChanged()
	c.poke()
}
