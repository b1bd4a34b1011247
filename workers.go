package reactor

import (
	"runtime/pprof"
	"slices"
	"sync"
	"time"
)

// workers are the goroutines that do a loop's slow work. There is one for every
// job that is under way. An idle one is used again, which keeps its stack, and
// spares it reading its own number for each job.
type workers struct {
	loop *Loop

	mu      sync.Mutex
	idle    []*worker   // the longest idle first
	unused  int         // how many of them have been idle since the last sweep
	sweeper *time.Timer // nil unless it is pending
	stopped bool
}

// A job runs on a worker's goroutine.
type job interface{ run(*worker) }

// A worker's fields, but for next, are used by its own goroutine alone.
type worker struct {
	next    chan job // closed to end it
	job     job
	scratch Buffer // for its jobs to use
}

// sweepPeriod is how long a worker may stay idle, or up to twice that.
const sweepPeriod = 100 * time.Millisecond

func (ws *workers) start(j job) {
	ws.mu.Lock()
	last := len(ws.idle) - 1
	if last < 0 {
		ws.mu.Unlock()
		ws.loop.spawn(func() { ws.work(j) })
		return
	}
	w := ws.idle[last]
	ws.idle[last], ws.idle, ws.unused = nil, ws.idle[:last], min(ws.unused, last)
	ws.mu.Unlock()
	w.next <- j
}

func (ws *workers) work(first job) {
	w, id := &worker{next: make(chan job, 1), job: first}, goroutineID()
	workerGoroutines.Store(id, w)
	defer workerGoroutines.Delete(id)
	for w.job != nil {
		w.job.run(w)
		pprof.SetGoroutineLabels(ws.loop.workerLabels) // The job may have set its own.
		w.job = nil
		if ws.rest(w) {
			w.job = <-w.next
		}
	}
}

// rest reports whether w may wait for another job.
func (ws *workers) rest(w *worker) bool {
	ws.mu.Lock()
	defer ws.mu.Unlock()
	if ws.stopped {
		return false
	}
	ws.idle = append(ws.idle, w)
	if ws.sweeper == nil {
		ws.sweeper = time.AfterFunc(sweepPeriod, ws.sweep)
	}
	return true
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
		close(w.next)
	}
	ws.idle = slices.Delete(ws.idle, 0, n)
	ws.unused = len(ws.idle)
}

// workerGoroutines maps the number of each worker's goroutine to the *worker.
var workerGoroutines sync.Map

// jobOf returns the job that the caller, whose number it needs, is doing, or nil.
func jobOf(goroutine uint64) job {
	if w, ok := workerGoroutines.Load(goroutine); ok {
		return w.(*worker).job
	}
	return nil
}
