package reactor

import (
	"context"
	"net"
)

// Await runs slow work whose result changes the connection's state, a login or a
// route say, on another goroutine. then is a callback of c, and gets work's error.
// Reading pauses, whatever [WithMaxInFlight] says, until then has returned, so the
// next frame sees its effects. The thens of several calls run in the order of the calls.
// Like any pause, this stops the read timeout: give work a deadline of its own.
//
// then does not run once c is closing. At Shutdown or Drain, the Close that a nil
// OnShutdown stands for waits for it. ctx is as for [Conn.Go]. So is a panic in
// work: the connection closes with it, and then is not called. On a connection that
// is closing or has failed, Await returns net.ErrClosed.
func (c *Conn) Await(work func(ctx context.Context) error, then func(err error) error) error {
	if work == nil || then == nil {
		return errNoFunc
	}
	job := &awaitJob{c: c, work: work, then: then}
	c.mu.Lock()
	if c.closing() || c.stage == broken {
		c.mu.Unlock()
		return net.ErrClosed
	}
	w := c.ensureWork()
	job.ctx = w.ctx
	w.awaited.push(job)
	c.setPause(pausedForAwait, true)
	c.unlock()
	c.ch.loop.workers.start(job)
	return nil
}

// An awaitJob is one call of Await.
type awaitJob struct {
	// Fixed.
	c    *Conn
	ctx  context.Context
	work func(context.Context) error
	then func(error) error

	// Guarded by c.mu.
	done bool
	err  error
}

func (j *awaitJob) conn() *Conn { return j.c }

func (j *awaitJob) run(*worker) {
	c, result, failure := j.c, error(nil), errGoexit
	defer func() {
		c.mu.Lock()
		defer c.unlock()
		j.done, j.err = true, result
		if failure != nil && c.stage < aborted {
			c.close(failure)
		}
	}()
	failure = c.ch.loop.cfg.contain(c.peer, func() { result = j.work(j.ctx) })
}

func (c *Conn) awaiting() bool { return c.pauses&pausedForAwait != 0 }

func (c *Conn) owesThen() bool {
	return c.awaiting() && !c.closing() && !c.has(pendingSetup) && !c.owesOpen() &&
		c.work().awaited.len() > 0 && c.work().awaited.first().done
}

func (c *Conn) announceThen() {
	if !c.owesThen() {
		return
	}
	awaited := &c.work().awaited
	job := awaited.pop()
	c.call(func() error { return job.then(job.err) })
	c.setPause(pausedForAwait, awaited.len() > 0)
	c.announceShutdown() // It may have waited for this, and must not have to wait for the next frame's.
}
