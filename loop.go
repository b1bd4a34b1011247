package reactor

import (
	"errors"
	"net"
	"runtime"
	"sync"
	"sync/atomic"
	"time"
)

// A Loop is one goroutine that waits for events and runs their callbacks, one
// at a time. A callback that blocks holds up everything on its loop.
//
// A panic in a task, a loop's timer or a Watch callback crashes the program, as
// it would on any goroutine; so does runtime.Goexit in any callback.
type Loop struct {
	// Fixed.
	cfg            *loopConfig
	poller         *poller // closed, under mu, when state becomes loopEnded
	plainTimers    timerTraits
	handshakeSlots chan struct{} // a semaphore of maxHandshakes

	// Atomic.
	inCallback atomic.Bool  // a user's function is running: Writes can wait for the flush
	helpers    atomic.Int64 // goroutines that dial, shake hands or work for a connection
	counters   counters

	// mu is a leaf: its holder takes no other lock and calls no user's function.
	mu       sync.Mutex
	state    loopState
	claimed  bool  // someone has the right to run the loop
	wakeBy   int64 // while asleep, when the loop wakes unaided; else 0
	pollTime time.Time
	tasks    []func()
	poked    []*Channel // to visit in the flush phase
	wheel    *wheel[timerJob]
	channels channelTable
	sockets  int    // channels that Shutdown waits for
	drained  func() // set when Shutdown begins; queued as a task when sockets is 0

	// Loop only.
	now      int64    // when the poll returned
	running  []func() // tasks swapped out of the queue
	ran      int      // how many of them have run
	flushing []*Channel
	yielder  yielder
	spinner  spinner
	area     readArea
}

type loopState uint8

const (
	loopLive     loopState = iota
	loopQuitting           // refuses new work
	loopEnded              // holds no descriptor
)

// maxHandshakes is how many TLS handshakes of one loop may be running at once.
// One that is waiting for its peer gives up its slot meanwhile, or a few stalled
// clients could lock all others out.
const maxHandshakes = 32

// turnBudget is the most tasks, and the most timers, that one turn runs.
const turnBudget = 1024

// NewLoop returns a loop on its own, for timers, tasks, Watch, Dial and Adopt.
// It does nothing until Run, and holds descriptors until Quit. Only Run closes
// connections, so after Dial or Adopt it must be called, even after Quit.
//
// Quit aborts connections. To let one finish, call Quit from its OnClose.
func NewLoop(opts ...Option) (*Loop, error) {
	cfg, err := newLoopConfig(true, opts)
	if err != nil {
		return nil, err
	}
	return newLoop(cfg)
}

func newLoop(cfg *loopConfig) (l *Loop, err error) {
	l = &Loop{
		cfg:            cfg,
		claimed:        !cfg.alone,
		wheel:          newWheel[timerJob](cfg.timerCapacity, int64(cfg.timerTick)),
		spinner:        spinner{window: int64(cfg.busyPoll)},
		handshakeSlots: make(chan struct{}, maxHandshakes),
	}
	l.plainTimers.loop = l
	if l.poller, err = newPoller(l.maySleep); err != nil {
		return nil, opError("new loop", err)
	}
	return l, nil
}

// Run runs the loop on the caller's goroutine. It returns nil after Quit, or
// the error if the poller fails. A loop runs once: a second Run, or Run on a
// Reactor's loop, is an error. So is Run from a callback of another loop.
func (l *Loop) Run() error {
	if loopOf(goroutineID()) != nil {
		return errOnLoop
	}
	l.mu.Lock()
	claimed := l.claimed
	l.claimed = true
	l.mu.Unlock()
	if claimed {
		return errors.New("reactor: a loop runs once")
	}
	return l.run()
}

func (l *Loop) run() (err error) {
	if l.cfg.lockOSThread {
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
	}
	id := goroutineID()
	loopGoroutines.Store(id, l)
	defer loopGoroutines.Delete(id)

	returned := false
	defer func() {
		l.Quit() // should the caller recover, a dead loop must not accept tasks
		if v := recover(); v != nil {
			panic(v)
		} else if !returned {
			panic("reactor: runtime.Goexit in a callback ended its loop")
		}
	}()
	for live := l.live(); live && err == nil; {
		live, err = l.turn()
	}
	l.end(err)
	returned = true
	return err
}

// turn is the reactor pattern.
func (l *Loop) turn() (live bool, err error) {
	events, err := l.poller.wait(l.yielder.due())
	if err != nil {
		return false, opError("poll", err)
	}
	live = l.awake()
	work := l.dispatch(events) + l.runTimers() + l.runTasks() + l.flush()
	end := clock()
	l.yielder.observe(l.now, end)
	l.spinner.observe(events, l.now, end)
	if work > 0 {
		l.counters.busy.Add(end - l.now)
	}
	return live, nil
}

// maySleep is the poller's sleepFunc. From here until awake, whoever gives the
// loop work must wake it.
func (l *Loop) maySleep() (until int64, ok bool) {
	if l.spinner.polling() {
		return 0, false
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	until = l.wheel.next()
	if l.state != loopLive || len(l.tasks)+len(l.running)+len(l.poked) > 0 || until <= l.yielder.turnEnd {
		return 0, false
	}
	l.wakeBy, l.yielder.rested = until, true
	return until, true
}

func (l *Loop) awake() (live bool) {
	t := time.Now()
	l.now = int64(t.Sub(epoch))
	l.mu.Lock()
	defer l.mu.Unlock()
	l.wakeBy, l.pollTime = 0, t
	return l.state == loopLive
}

// wake needs l.mu, which is what keeps it from writing to a closed eventfd.
func (l *Loop) wake() {
	if l.wakeBy != 0 {
		l.wakeBy = 0
		l.poller.wake()
	}
}

func (l *Loop) live() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.state == loopLive
}

// callback runs a user's function that belongs to no connection.
func (l *Loop) callback(f func()) {
	l.inCallback.Store(true)
	f()
	l.inCallback.Store(false)
}

// spawn starts a goroutine that Shutdown waits for.
func (l *Loop) spawn(f func()) {
	l.helpers.Add(1)
	go func() {
		defer l.helpers.Add(-1)
		f()
	}()
}

// Quit ends the loop without waiting for it: timers are dropped, new tasks are
// refused, those already accepted run, and connections are aborted. On a
// Reactor's loop it closes the Reactor. After a Quit before Run, Run runs the
// accepted tasks and returns. Quit may be repeated.
func (l *Loop) Quit() {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.state != loopLive {
		return
	}
	l.state = loopQuitting
	l.wheel.clear()
	l.wake()
	if !l.claimed {
		l.closePoller() // Run may never be called
	}
}

func (l *Loop) end(failure error) {
	l.Quit()
	for l.runTasks() > 0 {
	}
	l.flush()
	for _, o := range l.owners() {
		o.abort(failure)
	}
	for l.flush() > 0 {
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.closePoller()
}

func (l *Loop) closePoller() {
	if l.state != loopEnded {
		l.state, l.wakeBy = loopEnded, 0
		l.poller.close()
	}
}

// InLoop reports whether the caller is this loop's goroutine. One that a
// callback started is not. It takes microseconds: keep it off hot paths.
func (l *Loop) InLoop() bool {
	l.mu.Lock()
	asleep := l.wakeBy != 0
	l.mu.Unlock()
	return !asleep && loopOf(goroutineID()) == l
}

// PollTime returns when the loop's poll last returned: in a callback, about
// when its event arrived. It is zero until the loop has run.
func (l *Loop) PollTime() time.Time {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.pollTime
}

// RunInLoop calls f now if the caller is the loop, and is QueueInLoop otherwise.
// After Quit it refuses f either way.
func (l *Loop) RunInLoop(f func()) error {
	if f == nil || !l.InLoop() || !l.live() {
		return l.QueueInLoop(f)
	}
	f()
	return nil
}

// QueueInLoop has the loop call f, after the tasks queued before it. Either f
// runs exactly once or, after Quit, the result is net.ErrClosed. The queue has
// no bound. The loop serves its sockets at least once in 1,024 tasks.
func (l *Loop) QueueInLoop(f func()) error {
	if f == nil {
		return errNoFunc
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.queue(f)
}

func (l *Loop) queue(f func()) error {
	if l.state != loopLive {
		return net.ErrClosed
	}
	l.tasks = append(l.tasks, f)
	l.counters.tasks.Add(1)
	l.wake()
	return nil
}

// runTasks swaps the queue out and runs it unlocked, so tasks can queue more,
// which wait for the next turn.
func (l *Loop) runTasks() (n int) {
	if len(l.running) == 0 {
		l.mu.Lock()
		l.running, l.tasks = l.tasks, l.running
		l.mu.Unlock()
	}
	for ; n < turnBudget && l.ran < len(l.running); n++ {
		l.counters.tasks.Add(-1)
		l.callback(l.running[l.ran])
		l.ran++
	}
	if l.ran == len(l.running) {
		l.running, l.ran = emptied(l.running), 0
	}
	return n
}

// emptied returns a queue for reuse, unless a burst has made it large.
func emptied[T any](queue []T) []T {
	if cap(queue) > 16*turnBudget {
		return nil
	}
	clear(queue)
	return queue[:0]
}
