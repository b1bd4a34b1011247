package reactor

import (
	"runtime/pprof"
	"slices"
	"sync"
	"time"
)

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

// A worker exits after it has been idle for one to two sweepPeriods.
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
