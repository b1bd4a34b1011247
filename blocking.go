package reactor

import (
	"bufio"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"sync"
	"sync/atomic"
	"time"
)

// This file lets ordinary blocking code use a connection: Blocking for its input, and WaitSent and
// BlockingWriter for its output.

// Blocking returns an OnData for decoders that take a reader, such as encoding/gob or
// http.ReadRequest. When input comes, serve runs on another goroutine. Each call of serve reads
// one message from r, which blocks until the bytes arrive, and answers with [Conn.Write] or a
// [Conn.BlockingWriter]. While more input is waiting, serve is called again, but never twice at
// once. When the input runs out, the goroutine and r's buffer are released, so an idle
// connection has neither.
//
// # The reader
//
// A connection has the same r in every call, so a decoder that has state, as gob's does, can be
// made once and kept. However, r can be read only while serve runs. When serve returns, the
// bytes that r has read ahead go back to the connection's input. A decoder that reads ahead
// into a buffer of its own, as json.Decoder does, hides those bytes from the connection. So
// give such a decoder one message at a time, as the JSON example does.
//
// r gives io.EOF after the peer's last byte, and an error once c fails or is closing. The
// socket is read only while serve waits in r and c is not paused or congested, and only then
// does the read timeout run. One call of serve may read as much as [WithInputLimit] allows, which
// bounds a decoder's memory. If it asks for more, the connection is aborted with [ErrInputLimit].
//
// # Ending
//
// ctx is cancelled in the same cases as the context of [Conn.Go]. If serve returns an error or
// panics, what it wrote is delivered and the connection closes with that error. If serve
// consumes nothing and does not replace the handler, the connection closes with
// io.ErrNoProgress.
//
// OnEOF waits for serve to return. If OnShutdown is nil, Shutdown and Drain also wait for serve
// before they close the connection. Timers and the other callbacks do not wait, not even
// OnClose, so guard any state that they share with serve.
//
// Input that came before a reset is still served, so OnClose does wait for serve in that case, for
// up to the close timeout. ctx is then cancelled already.
//
// # Changing the protocol
//
// After [Conn.SetHandler] or [Conn.Detach], the next owner gets all the input that serve has not
// consumed when it returns. Detach must be the last thing that serve does, since reading and
// writing fail from then on.
//
// If serve calls [Conn.StartTLS], the unconsumed input goes to the handshake, and r gives only
// decrypted input from then on. Any other caller of StartTLS gets an error while serve runs.
func Blocking(serve func(ctx context.Context, c *Conn, r *bufio.Reader) error) func(*Conn, *Buffer) error {
	return func(c *Conn, in *Buffer) error {
		if serve == nil {
			return errNoFunc
		}
		if job := c.in.feedReader(in, serve); job != nil {
			c.ch.loop.workers.start(job)
		}
		return nil
	}
}

type serveFunc = func(context.Context, *Conn, *bufio.Reader) error

// A connReader is all that Blocking keeps for an idle connection.
type connReader struct {
	bufio.Reader           // It has the job's buffer, or is a copy of idleReader.
	job          *serveJob // nil while the connection is idle
}

// idleReader fails every read, and so never writes to the buffer that its copies share.
var idleReader = *bufio.NewReaderSize(idleSource{}, 0)

type idleSource struct{}

var errNotServing = errors.New("reactor: Blocking's reader was used after serve returned")

func (idleSource) Read([]byte) (int, error) { return 0, errNotServing }

// A serveJob calls serve for as long as a connection has input for it. The job and the loop
// alternate: input is paused except while the job is waiting for more.
type serveJob struct {
	// Fixed while the job is in use.
	c     *Conn
	serve serveFunc
	spare *bufio.Reader // owns the buffer that the connection's reader borrows; set by run

	// Guarded by c.mu.
	state   serveState
	input   *segment      // a chunk that OnData has filled and r has yet to take, or nil
	eof     bool          // The peer has finished sending, so no input follows that chunk.
	begun   int64         // the bytes that earlier calls of serve have consumed
	taken   int64         // the bytes that r has taken
	wake    chan struct{} // made by the first wait, since a channel cannot leave its synctest bubble
	handler *Handler      // from SetHandler, for when serve returns
	reading bool          // Some goroutine is in awaitInput, so the job cannot be used again.
}

type serveState uint8

const (
	serveRunning  serveState = iota
	serveWaiting             // serve is waiting in r.
	serveFinished            // serve is not to be called again, but the input has not been given back.
)

// readerSize is the size of the buffer that serve's reader has.
const readerSize = 4096

var (
	serveJobs    = sync.Pool{New: func() any { return new(serveJob) }}
	spareReaders = sync.Pool{New: func() any { return bufio.NewReaderSize(nil, readerSize) }}
)

// serveJob returns the job that is under way, or nil.
func (i *connInput) serveJob() *serveJob {
	if i.reader == nil {
		return nil
	}
	return i.reader.job
}

func (i *connInput) serving() bool { return i.serveJob() != nil }

// feedReader moves a chunk of input to the connection's job. If there was no job, feedReader
// returns a new one for the caller to start. It takes mu.
func (i *connInput) feedReader(in *Buffer, serve serveFunc) (started *serveJob) {
	c := i.conn()
	c.mu.Lock()
	defer c.unlock()
	j := i.serveJob()
	switch {
	case in.Len() == 0, j == nil && !c.delivering(), j != nil && j.input != nil:
		return nil
	case j == nil:
		j = serveJobs.Get().(*serveJob)
		j.c, j.serve, started = c, serve, j
		if i.reader == nil {
			i.reader = &connReader{Reader: idleReader}
		}
		i.reader.job = j
		c.setPause(pausedForServe, true)
	}
	p, _ := in.Next(min(in.Len(), maxChunk))
	j.input = newChunk(len(p))
	j.input.buf = append(j.input.buf, p...)
	return started
}

func (j *serveJob) conn() *Conn { return j.c }

func (j *serveJob) run(*worker) {
	c, err := j.c, errGoexit
	j.spare = spareReaders.Get().(*bufio.Reader) // Taken this late, it is often still in the cache.
	c.in.reader.Reader = *j.spare
	c.in.reader.Reset(j)
	defer func() { j.finish(err) }()
	if panicked := c.ch.loop.log.contain(c.peer, func() { err = j.serveAll() }); panicked != nil {
		err = panicked
	}
}

var errReadNothing = fmt.Errorf("reactor: Blocking: serve read nothing: %w", io.ErrNoProgress)

// serveAll calls serve until the input runs out or the loop has to decide what comes next.
func (j *serveJob) serveAll() error {
	c, r := j.c, &j.c.in.reader.Reader
	for consumed := int64(0); ; {
		if err := vetted(j.serve((*connContext)(c), c, r)); err != nil {
			return err
		}
		c.mu.Lock()
		before, ours := consumed, j.handler == nil && c.open()
		consumed = j.taken - int64(r.Buffered())
		j.begun = consumed
		again := ours && (r.Buffered() > 0 || j.input != nil) &&
			c.pauses == pausedForServe && !c.sinkIsFull() && !c.has(pendingShutdown)
		c.mu.Unlock()
		if ours && consumed == before {
			return errReadNothing
		} else if !again {
			return nil
		}
	}
}

// finish is called after the last call of serve. It takes mu.
func (j *serveJob) finish(err error) {
	c := j.c
	c.mu.Lock()
	defer c.unlock()
	if j.state == serveWaiting { // serve has left a goroutine behind that is still reading.
		j.wake <- struct{}{}
	}
	j.state = serveFinished
	c.setPause(pausedForServe, true)
	// Once a connection is ending, most errors from serve are only effects of that, and are
	// ignored. But an error must cancel a Detach, because serve may have dropped part of a
	// message.
	isEffect := c.stage >= failing || c.output >= outputClosing && cameTooLate(err)
	if isPanic(err) || err != nil && !isEffect {
		c.close(err)
	} else if err != nil && c.stage == broken {
		c.close(nil) // Otherwise serve would be offered the same input again.
	}
}

// Read is the source of the connection's reader. It takes mu.
func (j *serveJob) Read(p []byte) (int, error) {
	c := j.c
	c.mu.Lock()
	defer c.mu.Unlock()
	for j.state != serveFinished && !j.canRead() {
		j.awaitInput()
	}
	room := int64(c.cfg.inputLimit) - (j.taken - j.begun)
	if room <= 0 && j.state != serveFinished && j.input != nil && !c.closing() {
		c.abortWith(ErrInputLimit)
		c.unlock()
		c.mu.Lock()
	}
	switch {
	case j.state == serveFinished:
		return 0, errNotServing
	case c.closing():
		return 0, cmp.Or(c.cause(), net.ErrClosed)
	case j.input == nil:
		return 0, io.EOF
	}
	n := copy(p[:min(int64(len(p)), room)], j.input.bytes())
	j.taken += int64(n)
	if j.input.sent += n; len(j.input.bytes()) == 0 {
		j.input.recycle()
		j.input = nil
	}
	return n, nil
}

// awaitInput lets the loop read, and releases mu until settleReader wakes the job.
func (j *serveJob) awaitInput() {
	c := j.c
	if j.wake == nil {
		j.wake = make(chan struct{}, 1)
	}
	j.state, j.reading = serveWaiting, true
	c.setPause(pausedForServe, false)
	if !c.scheduled {
		c.in.charge()
	}
	c.unlock()
	<-j.wake
	c.mu.Lock()
	j.reading = false
}

func (j *serveJob) canRead() bool { return j.input != nil || j.eof || j.c.closing() }

// settleReader is called before mu is released. It wakes a job that has something to read, and
// ends a job that has finished, unless a visit may be using the connection's input.
func (i *connInput) settleReader() {
	c := i.conn()
	switch j := i.serveJob(); {
	case j == nil:
	case j.state == serveWaiting && j.canRead():
		j.state = serveRunning
		c.setPause(pausedForServe, true)
		j.wake <- struct{}{}
	case j.state == serveFinished && (!c.scheduled || c.stage == closed):
		j.end()
	}
}

// end returns the unconsumed input to the connection, and applies a SetHandler or a shutdown
// that waited for serve.
func (j *serveJob) end() {
	c, next := j.c, j.handler
	if c.in.buf = j.giveBack(c.in.buf); c.output >= outputClosing || c.stage >= aborted {
		c.in.buf = nil
	}
	*c.in.reader = connReader{Reader: idleReader}
	if !j.reading {
		spareReaders.Put(j.spare)
		*j = serveJob{}
		serveJobs.Put(j)
	}
	c.setPause(pausedForServe, false)
	c.in.charge()
	if next != nil {
		c.setHandler(*next)
	} else if c.handler.OnShutdown == nil {
		c.announceShutdown() // A shutdown that waited for this message must not wait for the next too.
	}
}

// giveBack puts the input that serve has not consumed in front of rest, which may be nil.
func (j *serveJob) giveBack(rest *Buffer) *Buffer {
	r := &j.c.in.reader.Reader
	ahead, _ := r.Peek(r.Buffered())
	var behind []byte
	if j.input != nil {
		behind = j.input.bytes()
		defer j.input.recycle()
		j.input, j.taken = nil, j.taken+int64(len(behind))
	}
	if rest != nil {
		rest.Prepend(behind)
		rest.Prepend(ahead)
	} else if size := len(ahead) + len(behind); size > 0 {
		rest = &Buffer{buf: append(append(make([]byte, 0, size), ahead...), behind...)}
	}
	r.Discard(len(ahead))
	return rest
}

// heldByReader returns the memory that a job takes for input.
func (i *connInput) heldByReader() (size int64) {
	if j := i.serveJob(); j != nil {
		size = readerSize
		if j.input != nil {
			size += int64(cap(j.input.buf))
		}
	}
	return size
}

// noteEOF tells the job that no input is to come.
func (j *serveJob) noteEOF() { j.eof = true }

// replaceHandlerLater is SetHandler while serve runs.
func (j *serveJob) replaceHandlerLater(h Handler) {
	j.handler, j.c.handler.OnClose = &h, h.OnClose
}

// isWaiting reports whether there is a job, and it is waiting for input.
func (j *serveJob) isWaiting() bool { return j != nil && j.state == serveWaiting }

// A connContext is the context of a connection's work. It creates the real context only on
// demand, because a real context would more than double the memory that Blocking keeps for an
// idle connection. Its methods take mu.
type connContext Conn

func (x *connContext) real() context.Context {
	c := (*Conn)(x)
	c.mu.Lock()
	defer c.mu.Unlock()
	ctx := c.workContext()
	if c.stage >= failing {
		c.cancelWork()
	}
	return ctx
}

func (x *connContext) Deadline() (time.Time, bool) { return time.Time{}, false }
func (x *connContext) Done() <-chan struct{}       { return x.real().Done() }
func (x *connContext) Value(key any) any           { return x.real().Value(key) }
func (x *connContext) String() string              { return "reactor.Blocking" }

func (x *connContext) Err() error {
	x.mu.Lock()
	failed := x.stage >= failing
	x.mu.Unlock()
	if failed {
		return context.Canceled
	}
	return nil
}

// WaitSent and BlockingWriter let a goroutine wait until the kernel has taken a connection's output.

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

// BlockingWriter returns a writer for goroutines, whose Write returns only when the kernel has
// taken the bytes, as a net.Conn's does. io.Copy to it takes bounded memory however slow the peer
// is. It sends a large slice in pieces, between which other writers' bytes can come. On a
// WebSocket or an event stream, each Write stays whole instead.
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
