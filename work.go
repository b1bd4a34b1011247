package reactor

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"io"
	"net"
	"runtime/pprof"
	"slices"
	"sync"
	"time"
)

// This file runs a connection's slow work off its loop. Go reserves a place in the output for the
// work's reply, and Await pauses input until the work's result has been handled. The file also has
// the contexts that end such work, and the workers that run it.

// A connWork is the state of what a connection does off its loop, such as Go, Await and a dial, and
// the contexts that end it.
type connWork struct {
	ctx       context.Context // ends when the connection fails or closes
	cancel    context.CancelFunc
	inFlight  int             // calls of Go that have not finished
	awaited   fifo[*awaitJob] // calls of Await whose then callback has not begun
	published *groupPause     // nil until the connection has published too much

	// Once work has been started after a reset, this ends the context of the work from before it.
	cancelEarlier context.CancelFunc

	// The result of Context, and the function that ends it. Both are nil until they are needed.
	output    context.Context
	endOutput context.CancelCauseFunc
}

// Context returns a context that is cancelled once nothing more can reach the peer: c is closing
// or has failed, its writing has ended, or a WebSocket's peer has sent its close frame or EOF.
// context.Cause says why. The context carries no values.
//
// Use it on a goroutine that streams a long answer with Write and [Conn.WaitSent], while the
// callbacks go on hearing from the peer. The context of [Conn.Go] and [Conn.Await] lasts longer,
// so that a peer's last message can still be saved.
func (c *Conn) Context() context.Context {
	c.mu.Lock()
	defer c.unlock()
	return c.ensureWork().outputContext()
}

func (w *connWork) outputContext() context.Context {
	if w.output == nil {
		w.output, w.endOutput = context.WithCancelCause(context.Background())
	}
	return w.output
}

// cancelContext ends the result of Context, whether or not anyone has asked for it yet.
func (c *Conn) cancelContext(cause error) {
	w := c.ensureWork()
	w.outputContext()
	w.endOutput(cause)
}

// settleContext is called before mu is released.
func (c *Conn) settleContext(w *connWork) {
	switch {
	case w.output == nil:
	case !c.writable():
		w.endOutput(cmp.Or(c.cause(), net.ErrClosed))
	case c.protocol != nil && c.input != inputOpen:
		w.endOutput(io.ErrUnexpectedEOF)
	}
}

// work returns the connection's connWork, or nil.
func (c *Conn) work() *connWork {
	if c.extras == nil {
		return nil
	}
	return c.extras.work
}

func (c *Conn) ensureWork() *connWork {
	x := c.ensureExtras()
	if x.work == nil {
		x.work = new(connWork)
		x.work.ctx, x.work.cancel = context.WithCancel(context.Background())
	}
	return x.work
}

// workContext returns a context that ends when the connection fails or closes.
func (c *Conn) workContext() context.Context { return c.ensureWork().ctx }

// contextForNewWork is workContext, but work for a message that came before a reset starts afresh.
func (c *Conn) contextForNewWork() context.Context {
	w := c.ensureWork()
	if c.stage == broken && w.cancelEarlier == nil {
		w.cancelEarlier = w.cancel
		w.ctx, w.cancel = context.WithCancel(context.Background())
		context.AfterFunc(w.ctx, w.cancelEarlier)
	}
	return w.ctx
}

// settleReset ends a broken connection's search for the peer's farewell. If there was none, the reset
// cancels the work that began before it.
func (c *Conn) settleReset() {
	switch w := c.work(); {
	case !c.take(pendingFarewell) || c.traits&peerClosed != 0:
	case w != nil && w.cancelEarlier != nil:
		c.noteCancelledWork()
		w.cancelEarlier()
	default:
		c.cancelWork()
	}
}

// isWorking reports whether there is work that has not been cancelled, and whose end matters.
func (c *Conn) isWorking() bool {
	return (c.inFlight() > 0 || c.awaiting() && !c.closing()) && c.work().ctx.Err() == nil
}

func (c *Conn) finishesWork() bool { return c.stage == broken && c.isWorking() }

// cancelWork ends the context of all work, whose output is no longer wanted.
func (c *Conn) cancelWork() {
	if c.isWorking() {
		c.noteCancelledWork()
	}
	if w := c.work(); w != nil {
		w.cancel()
	}
}

// noteCancelledWork rules out a clean close, if that work may have been saving a message.
func (c *Conn) noteCancelledWork() {
	if c.handler.OnData != nil {
		c.traits |= overruled
	}
}

// releaseWork lets go of the callbacks that a closed connection will never run.
func (c *Conn) releaseWork() {
	if w := c.work(); w != nil {
		w.cancel()
		w.awaited = fifo[*awaitJob]{}
		if w.published != nil {
			w.published.stop()
		}
	}
}

// Go runs slow work on another goroutine, with its own copy of request, and reserves a place in
// the output for what work writes to reply. So replies are sent in the order of the requests,
// and keep their places among plain Writes. All later output waits for the reply, even a group's
// messages, so use [Conn.Await] for work that has none. One call's work never waits for another's
// to finish, although goroutines are reused.
//
// Reading pauses while the number of unfinished calls is at the limit of [WithMaxInFlight]. A
// call of Go beyond that limit still starts. Close waits for the replies, up to the close
// timeout. ctx is cancelled when the connection is reset, aborted or timed out, and OnClose then
// need not wait for work or its result. The peer's EOF does not cancel ctx, since the peer may be
// waiting for the reply. If work queues a task on the loop, that task may run after the next frame
// has been handled.
//
// If work returns an error or panics, the connection closes with that error. Output from before
// the call of Go is delivered, and later output is dropped. The peer gets a reset if the
// dropped output included a Write or a file, and otherwise a FIN. work must not keep reply
// after it returns.
//
// Once writing has ended, Go returns net.ErrClosed. To stream a reply, see [Conn.Context].
//
// On a WebSocket, a reply that is not whole frames counts as an error of work. So that a peer's last
// messages are saved, Go and Await also run work for a message that crosses a close frame with code
// 1001 or 1012, or that came before a reset. Its reply is dropped. A net.ErrClosed that is not in a
// *net.OpError is then taken for that of a late Write, and ignored. After a reset, context.Canceled
// stops no later message either, and OnClose gets the reset. A reset that follows the peer's close
// frame cancels no work. To finish a save even if the peer vanishes without one, give it
// [context.WithoutCancel].
func (c *Conn) Go(request []byte, work func(ctx context.Context, request []byte, reply *Buffer) error) error {
	if work == nil {
		return errNoFunc
	}
	job := &goJob{c: c, request: bytes.Clone(request), work: work}
	c.mu.Lock()
	if err := c.out.admit(); err == nil {
		job.place = c.out.outbox().reserve()
	} else if c.takesLastMessages() {
		job.place = &segment{kind: segmentDropped}
	} else {
		c.unlock()
		return err
	}
	job.ctx = c.contextForNewWork()
	c.addInFlight(+1)
	c.unlock()
	c.ch.loop.workers.start(job)
	return nil
}

// inFlight returns how many calls of Go have not finished.
func (c *Conn) inFlight() int {
	if w := c.work(); w != nil {
		return w.inFlight
	}
	return 0
}

func (c *Conn) addInFlight(delta int) {
	c.ensureWork().inFlight += delta
	c.applyInFlightLimit()
}

func (c *Conn) applyInFlightLimit() { c.setPause(pausedForWork, c.inFlight() >= c.cfg.maxInFlight) }

// A goJob is one call of Go.
type goJob struct {
	c       *Conn
	ctx     context.Context
	request []byte
	work    func(context.Context, []byte, *Buffer) error
	place   *segment // guarded by c.mu
}

func (j *goJob) conn() *Conn { return j.c }

var errGoexit = errors.New("reactor: runtime.Goexit in a connection's work")

func (j *goJob) run(w *worker) {
	err := errGoexit
	defer func() { j.finish(&w.scratch, err) }()
	if panicked := j.c.ch.loop.log.contain(j.c.peer, func() { err = vetted(j.work(j.ctx, j.request, &w.scratch)) }); panicked != nil {
		err = panicked
	} else if err == nil {
		err = opError("Go", j.c.form().checkRaw(w.scratch.Bytes()))
	}
}

// finish puts the reply in its place, or closes the connection with err. It empties reply,
// which keeps its storage unless the outbox still needs that. It takes mu.
func (j *goJob) finish(reply *Buffer, err error) {
	c := j.c
	c.mu.Lock()
	defer c.unlock()
	if err != nil && c.overlooks(err) {
		reply.Reset()
		err = nil
	} else if err != nil && c.stage < aborted && !cameTooLate(err) {
		c.traits |= overruled
	}
	switch {
	case err == nil:
		c.out.fillPlace(c.out.box, j.place, reply.buf[reply.r:]) // Its capacity counts as memory.
	case j.place.reserved():
		j.dropReply(err)
	case c.protocol != nil && (c.loss == lostNothing || c.stage == broken):
		c.close(err) // The work was for one of the last messages, and no more of them are wanted.
	}
	c.addInFlight(-1)
	// Sending the last reply from here saves waking the loop. The loop sends the earlier
	// replies, so that they can share a system call (benchmark: go).
	if c.inFlight() == 0 && !c.scheduled {
		c.out.send()
	}
	if c.out.box.empty() && reply.Cap() <= maxChunk {
		reply.Reset()
	} else {
		*reply = Buffer{}
	}
}

// dropReply closes the connection, and drops the output that would have followed the reply.
func (j *goJob) dropReply(err error) {
	c := j.c
	c.close(err)
	c.loss = max(c.loss, lostOpenly)
	if c.cause() == nil { // The protocol took err for a normal close, but a reply is missing.
		c.addCause(err)
	}
	if !j.place.reserved() { // Closing has found a failure, and dropped all the output.
		return
	}
	if c.out.box.truncate(j.place) {
		c.loss = lostUnseen
	}
	if c.protocol != nil { // Its farewell was among that output.
		farewell, _, _ := c.protocol.farewell(err, c.stopping)
		c.out.queueFarewell(farewell)
	}
}

// Await runs slow work on another goroutine, for cases such as a login where the result changes
// the connection's state. When work returns, the function then runs as a callback of c, and
// gets work's error. Reading pauses, whatever [WithMaxInFlight] says, until that callback has
// returned, so the next frame sees its effects. With several calls, the callbacks run in call
// order. Like any pause, this stops the read timeout, so give work a deadline of its own.
//
// The callback does not run once c is closing. If OnShutdown is nil, Shutdown and Drain wait
// for the callback before they close c. ctx is cancelled in the same cases as the context of
// [Conn.Go]. If work panics, the connection closes with a [*PanicError], and the callback does
// not run. On a connection that is closing or has failed, Await returns net.ErrClosed. A WebSocket's
// last messages are the exception: both work and the callback run for them; see [Conn.Go]. So a reset
// may cancel a WebSocket's work, but OnClose waits for the callback, up to the close timeout.
func (c *Conn) Await(work func(ctx context.Context) error, then func(err error) error) error {
	if work == nil || then == nil {
		return errNoFunc
	}
	job := &awaitJob{c: c, work: work, then: then}
	c.mu.Lock()
	if c.closing() || c.stage == broken && !c.takesLastMessages() {
		c.mu.Unlock()
		return net.ErrClosed
	}
	w := c.ensureWork()
	job.ctx = c.contextForNewWork()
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
	failure = c.ch.loop.log.contain(c.peer, func() { result = j.work(j.ctx) })
}

// awaiting reports whether the then callback of some Await has yet to return.
func (c *Conn) awaiting() bool { return c.pauses&pausedForAwait != 0 }

// thensToCome returns how many then callbacks have not begun.
func (c *Conn) thensToCome() int {
	if w := c.work(); w != nil {
		return w.awaited.len()
	}
	return 0
}

// owesThen reports whether the then callback of the oldest Await can run now.
func (c *Conn) owesThen() bool {
	return c.awaiting() && !c.closing() && !c.has(pendingSetup) && !c.owesOpen() &&
		c.thensToCome() > 0 && c.work().awaited.first().done
}

func (c *Conn) announceThen() {
	if !c.owesThen() {
		return
	}
	awaited := &c.work().awaited
	job := awaited.pop()
	c.call(func() error { return job.then(job.err) })
	c.setPause(pausedForAwait, awaited.len() > 0)
	c.announceShutdown() // A shutdown that waited for this Await must not wait for the next frame's too.
}

// workers are the goroutines that do a loop's slow work. An idle worker is reused, which keeps
// its grown stack and saves a call of goroutineID for each job.
//
// Jobs wait in a queue. While the queue is not empty, one worker has been woken or started to
// take from it. If more jobs remain, that worker wakes another before it begins its own job. So
// a job that blocks delays no other job, while quick jobs run one after another on one
// goroutine (benchmark: decoder).
type workers struct {
	loop *Loop

	mu      sync.Mutex
	queue   fifo[job]
	called  bool        // A worker has been woken or started, and has yet to take from the queue.
	idle    []*worker   // the longest idle first
	unused  int         // how many idle workers have been idle since the last sweep
	sweeper *time.Timer // nil unless it is pending
	stopped bool
}

// A job runs on a worker's goroutine.
type job interface{ run(*worker) }

// A worker is one such goroutine. Only that goroutine uses its fields, except for call.
type worker struct {
	call    chan struct{} // A send wakes the worker, and closing the channel ends it.
	job     job
	scratch Buffer // for its jobs to use
}

// A worker exits after it has been idle for one to two times sweepPeriod.
const sweepPeriod = 100 * time.Millisecond

func (ws *workers) start(j job) {
	ws.mu.Lock()
	defer ws.mu.Unlock()
	ws.queue.push(j)
	ws.callWorker()
}

// callWorker wakes or starts a worker, if a job is waiting and no worker has been called yet.
// It needs mu.
func (ws *workers) callWorker() {
	if ws.called || ws.queue.len() == 0 {
		return
	}
	ws.called = true
	last := len(ws.idle) - 1
	if last < 0 {
		ws.loop.spawn(ws.work)
		return
	}
	ws.idle[last].call <- struct{}{}
	ws.idle[last], ws.idle, ws.unused = nil, ws.idle[:last], min(ws.unused, last)
}

func (ws *workers) work() {
	w, id := &worker{call: make(chan struct{}, 1)}, goroutineID()
	workerGoroutines.Store(id, w)
	defer workerGoroutines.Delete(id)
	ws.runJobs(w)
}

func (ws *workers) runJobs(w *worker) {
	workerLandmark.note()
	for called := true; called; _, called = <-w.call {
		for w.job = ws.take(w, true); w.job != nil; w.job = ws.take(w, false) {
			w.job.run(w)
			pprof.SetGoroutineLabels(ws.loop.workerLabels) // The job may have set its own.
		}
	}
}

// take returns the next job. If there is none, it makes w idle or dismisses it.
func (ws *workers) take(w *worker, wasCalled bool) job {
	ws.mu.Lock()
	defer ws.mu.Unlock()
	ws.called = ws.called && !wasCalled
	switch {
	case ws.queue.len() > 0:
		defer ws.callWorker()
		return ws.queue.pop()
	case ws.stopped:
		close(w.call)
	default:
		ws.idle = append(ws.idle, w)
		if ws.sweeper == nil {
			ws.sweeper = time.AfterFunc(sweepPeriod, ws.sweep)
		}
	}
	return nil
}

// sweep ends the workers that were not needed since the last sweep.
func (ws *workers) sweep() {
	ws.mu.Lock()
	defer ws.mu.Unlock()
	ws.dismiss(ws.unused)
	if len(ws.idle) == 0 {
		ws.idle, ws.sweeper = nil, nil
	} else {
		ws.sweeper.Reset(sweepPeriod)
	}
}

// stop ends each worker as soon as it is idle.
func (ws *workers) stop() {
	ws.mu.Lock()
	defer ws.mu.Unlock()
	ws.stopped = true
	ws.dismiss(len(ws.idle))
	if ws.sweeper != nil {
		ws.sweeper.Stop()
	}
}

func (ws *workers) dismiss(n int) {
	for _, w := range ws.idle[:n] {
		close(w.call)
	}
	ws.idle = slices.Delete(ws.idle, 0, n)
	ws.unused = len(ws.idle)
}

// A lane runs jobs on a worker one at a time, in order.
type lane struct {
	mu      sync.Mutex
	queue   fifo[job]
	running bool
}

func (la *lane) start(j job, ws *workers) {
	la.mu.Lock()
	defer la.mu.Unlock()
	if la.queue.push(j); !la.running {
		la.running = true
		ws.start(la)
	}
}

func (la *lane) run(w *worker) {
	la.mu.Lock()
	defer la.mu.Unlock()
	for la.queue.len() > 0 {
		j := la.queue.pop()
		la.mu.Unlock()
		j.run(w)
		la.mu.Lock()
	}
	la.running = false
}

// workerGoroutines maps the ID of each worker's goroutine to the *worker.
var workerGoroutines sync.Map

// jobOf returns the job that the calling goroutine is running, or nil. The argument must be the
// caller's own ID.
func jobOf(goroutine uint64) job {
	if w, ok := workerGoroutines.Load(goroutine); ok {
		return w.(*worker).job
	}
	return nil
}
