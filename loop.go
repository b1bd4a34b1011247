package reactor

import (
	"context"
	"errors"
	"net"
	"runtime"
	"runtime/pprof"
	"sync"
	"sync/atomic"
	"time"
)

// A Loop is one goroutine that waits for events and runs their callbacks, one at a time. A callback
// that blocks holds up everything on its loop.
//
// A panic in a task, a loop's timer or a Watch callback crashes the program, as it would on any
// goroutine; so does runtime.Goexit in any callback.
//
// For pprof, the loop's goroutine and its workers have two labels. The label reactor.loop is
// "base", an index in [Reactor.Loops], or "alone" for a loop from NewLoop. The label
// reactor.role is "loop" or "worker".
type Loop struct {
	// Fixed.
	timeSource
	alarm        alarm // nil without WithSynctest
	cfg          *loopConfig
	log          *logger
	name         string // in logs and profiles
	workerLabels context.Context
	poller       *poller         // closed, under mu, when state becomes loopEnded
	dialling     context.Context // ended by refuseDials, at Shutdown or Quit
	refuseDials  func()
	plainTimers  timerTraits

	// These fields do their own locking.
	inCallback atomic.Bool  // a user's function is running: Writes can wait for a visit
	sending    atomic.Bool  // The loop is in runSends.
	helpers    atomic.Int64 // goroutines that dial, shake hands or work for a connection
	thread     atomic.Int64 // the thread to which the running loop is locked, or 0
	counters   counters
	account    account
	localAddrs addrCache
	configs    configCache
	workers    workers
	feeds      feedSet
	inflating  lane

	// The holder of mu takes no lock but the poller's, and calls no user's function.
	mu          sync.Mutex
	state       loopState
	busy        int64 // the time spent on turns that had work
	busyFrom    int64 // when the current turn began if it has work, or 0
	claimed     bool  // someone has the right to run the loop
	wakeBy      int64 // while asleep, when the loop will wake by itself; else 0
	pollTime    time.Time
	tasks       fifo[func()]
	visits      fifo[*Channel] // the channels that have asked for a visit
	wheel       *wheel[timerJob]
	channels    slotTable[Channel]
	sockets     int           // channels that Shutdown waits for
	whenEmpty   func()        // set when Shutdown begins; queued as a task when sockets is 0
	inbound     int           // connections that Drain waits for
	inboundGone chan struct{} // if not nil, closed when inbound reaches 0
	draining    bool

	// Loop only.
	now       int64       // when the last piece of work ended
	slept     bool        // The loop has slept since its last turn.
	sliceEnds int64       // when the events, or the scheduled visits, have had their time in this turn
	visiting  *Conn       // the connection whose visit is under way, or nil
	owed      []appended  // the sending that the present callback has left to the loop
	refills   fifo[*Conn] // whose sockets have room again, and which wait for their turn among the sends
	warmth    int64       // keeps the compiler from dropping loads that only fill the cache
	yielder   yielder
	spinner   spinner
	area      readArea
	pipe      pipe
	stalls    *stallWatch // or nil

	// Loop only, for finding a connection that spins.
	callbacks, checkedWork, emptyVisits int64
}

type loopState uint8

const (
	loopLive     loopState = iota
	loopQuitting           // refuses new work
	loopEnded              // holds no descriptor
)

// turnBudget is the most tasks, and the most timers, that one turn runs.
const turnBudget = 1024

// NewLoop returns a loop that belongs to no Reactor, for timers, tasks, Watch, Dial and Adopt.
// It does nothing until Run, and holds descriptors until Quit. Connections are closed only
// inside Run. So after Dial or Adopt you must call Run, even if you have already called Quit.
//
// Quit aborts connections. To let a connection finish, call Quit from its OnClose.
func NewLoop(opts ...Option) (*Loop, error) {
	cfg, err := newLoopConfig(true, opts)
	if err != nil {
		return nil, err
	}
	return newLoop(cfg, "alone", newMemoryGuard(cfg.memoryLimit))
}

func newLoop(cfg *loopConfig, name string, memory *memoryGuard) (l *Loop, err error) {
	l = &Loop{
		timeSource:   cfg.timeSource,
		cfg:          cfg,
		log:          &cfg.log,
		name:         name,
		workerLabels: labelsFor(name, "worker"),
		claimed:      !cfg.alone,
		wheel:        newWheel[timerJob](cfg.timerCapacity, int64(cfg.timerTick)),
		spinner:      spinner{window: int64(cfg.busyPoll)},
	}
	l.plainTimers.loop, l.workers.loop = l, l
	memory.watch(l)
	dialling, refuse := context.WithCancelCause(context.Background())
	l.dialling, l.refuseDials = dialling, func() { refuse(net.ErrClosed) }
	l.poller, err = newPoller(l.chooseSleep(), cfg.lockOSThread)
	if err != nil {
		return nil, opError("new loop", err)
	}
	return l, nil
}

// Run runs the loop on the caller's goroutine. It returns nil after Quit, or the error if the
// poller fails. A loop runs only once. Run returns an error if it is called a second time, on a
// Reactor's loop, or from a callback of another loop.
func (l *Loop) Run() error {
	if currentLoop() != nil {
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
		l.thread.Store(int64(threadID()))
		defer l.thread.Store(0)
	}
	id := goroutineID()
	loopGoroutines.Store(id, l)
	defer loopGoroutines.Delete(id)
	pprof.SetGoroutineLabels(labelsFor(l.name, "loop"))
	defer pprof.SetGoroutineLabels(context.Background())
	if l.cfg.stallWarning > 0 {
		l.stalls = newStallWatch(l.cfg, l.name, id)
		defer l.stalls.timer.Stop()
	}

	returned := false
	defer func() {
		l.Quit() // should the caller recover, a dead loop must not accept tasks
		if v := recover(); v != nil {
			panic(v)
		} else if !returned {
			panic("reactor: runtime.Goexit in a callback ended its loop")
		}
	}()
	err = l.serve()
	returned = true
	return err
}

// serve turns the loop until it quits or fails, and then ends it.
func (l *Loop) serve() (err error) {
	loopLandmark.note()
	for live := l.live(); live && err == nil; {
		live, err = l.turn()
	}
	l.end(err)
	return err
}

// turn is one pass of the event loop: it waits for events, and then runs all the work that is
// ready.
func (l *Loop) turn() (live bool, err error) {
	events, err := l.poller.wait()
	if err != nil {
		return false, opError("poll", err)
	}
	start, live, hasWork := l.beginTurn(len(events) > 0)
	if hasWork {
		l.sliceEnds = start + workBudget
		l.dispatch(events)
		l.runTimers()
		l.runTasks()
		l.sliceEnds = l.now + workBudget
		l.runVisits(l.sliceEnds)
		l.runSends(l.now + max(workBudget, l.now-start)) // Sends get as long as all the rest has taken.
		l.endTurn()
	} else {
		l.pace()
	}
	l.spinner.observe(events, start, l.now)
	return live, nil
}

// maySleep is the poller's sleepFunc. From here until the next turn, whoever gives the loop work
// must wake it.
func (l *Loop) maySleep() (until int64, ok bool) {
	if l.spinner.polling() {
		return 0, false
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.state != loopLive || l.hasWork() {
		return 0, false
	}
	l.wakeBy, l.slept = l.wheel.next(), true
	return l.wakeBy, true
}

// hasWork needs l.mu.
func (l *Loop) hasWork() bool {
	return l.tasks.len()+l.visits.len() > 0 || l.hasSends() || l.wheel.next() <= l.now
}

func (l *Loop) beginTurn(hasEvents bool) (now int64, live, hasWork bool) {
	t := time.Now()
	l.now, l.yielder.unclocked = l.clockAt(t), 0
	if l.slept {
		l.slept = false
		l.yielder.noteSleep(l.now)
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.wakeBy, l.pollTime = 0, t
	hasWork = hasEvents || l.hasWork()
	if hasWork {
		l.busyFrom = l.now
	}
	return l.now, l.state == loopLive, hasWork
}

func (l *Loop) endTurn() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.now = l.clock() // Read under the lock, it is never behind what Stats has reported.
	l.busy, l.busyFrom = l.busy+l.now-l.busyFrom, 0
}

// wake ends the loop's sleep. It needs l.mu, which keeps it from using a closed poller.
func (l *Loop) wake() {
	if l.wakeBy != 0 {
		l.wakeBy = 0
		l.poller.wake()
		l.alarm.ring()
	}
}

func (l *Loop) live() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.state == loopLive
}

// Quit ends the loop without waiting for it: timers are dropped, new tasks are refused, those
// already accepted run, and connections are aborted. On a Reactor's loop it closes the Reactor.
// After a Quit before Run, Run runs the accepted tasks and returns. Quit may be repeated.
func (l *Loop) Quit() {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.state != loopLive {
		return
	}
	l.state = loopQuitting
	l.wheel.clear()
	l.refuseDials()
	l.wake()
	if !l.claimed {
		l.closePoller() // Run may never be called
	}
}

func (l *Loop) end(failure error) {
	l.Quit()
	for l.runTasks() > 0 {
	}
	l.runVisits(never)
	l.runSends(l.now + workBudget)
	for _, ch := range l.attached() {
		ch.owner.abort(failure)
	}
	for l.refills.len() > 0 {
		l.refills.pop().handle(0)
	}
	for l.runVisits(never) {
	}
	l.workers.stop()
	l.pipe.close()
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

// InLoop reports whether the caller is this loop's goroutine. It returns false in a goroutine
// that a callback started.
//
// On Linux with [WithLockOSThread], InLoop takes one quick system call. Otherwise it walks the
// caller's stack, which takes a microsecond or two on most goroutines and twenty or more on a
// loop's goroutine. [Loop.QueueInLoop] has no such cost.
func (l *Loop) InLoop() bool {
	if thread := l.thread.Load(); thread != 0 {
		return thread == int64(threadID()) && thread == l.thread.Load() // A loop that ends frees its thread.
	}
	l.mu.Lock()
	asleep := l.wakeBy != 0 // A sleeping loop cannot be the caller, so no stack walk is needed (benchmark: inloop).
	l.mu.Unlock()
	return !asleep && currentLoop() == l
}

// PollTime returns when the loop's poll last returned. In a callback, that is about when the
// callback's event arrived. It is zero until the loop has run.
func (l *Loop) PollTime() time.Time {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.pollTime
}

// Between polls, a loop dispatches events, runs tasks, makes scheduled visits and sends. Each of
// those has a budget, so that none starves the others.

// RunInLoop calls f at once if the caller is the loop, and otherwise acts like QueueInLoop.
// After Quit it refuses f in both cases.
func (l *Loop) RunInLoop(f func()) error {
	if f == nil || !l.InLoop() || !l.live() {
		return l.QueueInLoop(f)
	}
	f()
	return nil
}

// QueueInLoop makes the loop call f, after the tasks that were queued before it. If QueueInLoop
// returns nil, f runs exactly once. After Quit it returns net.ErrClosed, and f does not run.
// The queue has no bound. The loop serves its sockets after at most 1,024 tasks.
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
	l.tasks.push(f)
	l.wake()
	return nil
}

// runTasks runs the tasks that were queued before it began, and returns how many.
func (l *Loop) runTasks() int {
	l.mu.Lock()
	total := min(l.tasks.len(), turnBudget)
	for range total {
		task := l.tasks.pop()
		l.mu.Unlock()
		l.callback(nil, task)
		l.pace()
		l.mu.Lock()
	}
	l.mu.Unlock()
	return total
}

// workBudget is how long a loop stays with one job, when more of it waits, before it looks at its
// other jobs.
const workBudget = int64(2 * time.Millisecond)

// shortestVisit is how long a connection may work when the others have used up the turn's budget.
const shortestVisit = int64(200 * time.Microsecond)

// visitIsOver reports whether the connection that is being visited should let the others in.
func (l *Loop) visitIsOver() bool { return l.clock() > max(l.sliceEnds, l.now+shortestVisit) }

// dispatch passes each event to its channel's owner. It looks up the channel just before that,
// since an earlier callback may have closed its channel or changed the interest.
func (l *Loop) dispatch(events []event) {
	for _, ev := range events {
		var ready Events
		l.mu.Lock()
		ch := l.channels.lookup(ev.token)
		if ch != nil && ch.interest != 0 {
			ready = ev.ready & (ch.interest | Hangup | Failed)
		}
		l.mu.Unlock()
		if ready != 0 {
			ch.owner.handle(ready)
			l.pace()
		}
	}
}

// schedule makes the loop visit the channel's owner soon, even without an event. Its caller may
// hold any lock but the loop's.
func (ch *Channel) schedule() {
	l := ch.loop
	l.mu.Lock()
	defer l.mu.Unlock()
	if ch.attached && !ch.scheduled {
		ch.scheduled = true
		l.visits.push(ch)
		l.wake()
	}
}

// runVisits makes the visits that were scheduled before it began, and reports
// whether there were any.
func (l *Loop) runVisits(deadline int64) (visited bool) {
	l.mu.Lock()
	for n := l.visits.len(); n > 0 && l.now < deadline; n-- {
		ch := l.visits.pop()
		ch.scheduled, visited = false, true
		l.mu.Unlock()
		ch.owner.handle(0)
		l.pace()
		l.mu.Lock()
	}
	l.mu.Unlock()
	return visited
}

// runSends serves the feeds and refills sockets, by turns.
func (l *Loop) runSends(deadline int64) {
	if !l.hasSends() {
		return
	}
	l.sending.Store(true)
	defer l.sending.Store(false)
	for l.now < deadline && l.hasSends() {
		if !l.feeds.idle() {
			l.serveMembers()
			l.pace()
		}
		if l.refills.len() > 0 {
			l.refills.pop().handle(0)
			l.yielder.unclocked = 0 // A refill can be slow although the last was quick.
			l.pace()
		}
	}
}

func (l *Loop) hasSends() bool { return !l.feeds.idle() || l.refills.len() > 0 }

// callback runs a user's function outside any visit. peer may be nil.
func (l *Loop) callback(peer net.Addr, f func()) {
	l.enterCallback(peer)
	f()
	l.leaveCallback()
}

func (l *Loop) enterCallback(peer net.Addr) {
	l.callbacks++
	l.inCallback.Store(true)
	if l.stalls != nil {
		l.stalls.enter(peer)
	}
}

func (l *Loop) leaveCallback() {
	l.inCallback.Store(false)
	if l.stalls != nil {
		l.stalls.leave()
	}
}

// spawn starts a goroutine that Shutdown waits for.
func (l *Loop) spawn(f func()) {
	l.helpers.Add(1)
	go func() {
		defer l.helpers.Add(-1)
		pprof.SetGoroutineLabels(l.workerLabels)
		f()
	}()
}

// A fifo is a queue in a slice. The zero value is empty.
type fifo[T any] struct {
	items []T
	taken int // items[taken:] are in the queue
}

// keptCapacity is the largest slice that an empty queue keeps for reuse.
const keptCapacity = 16 << 10

func (q *fifo[T]) len() int { return len(q.items) - q.taken }

func (q *fifo[T]) push(item T) {
	if len(q.items) == cap(q.items) && q.taken > len(q.items)/2 {
		n := copy(q.items, q.items[q.taken:])
		clear(q.items[n:])
		q.items, q.taken = q.items[:n], 0
	}
	q.items = append(q.items, item)
}

// pop removes and returns the first item. The queue must not be empty.
func (q *fifo[T]) pop() (item T) {
	item, q.items[q.taken] = q.items[q.taken], item
	q.taken++
	if q.taken == len(q.items) {
		q.items, q.taken = q.items[:0], 0
		if cap(q.items) > keptCapacity {
			q.items = nil
		}
	}
	return item
}

// first returns the first item. The queue must not be empty.
func (q *fifo[T]) first() T { return q.items[q.taken] }
