package reactor

import (
	"cmp"
	"fmt"
	"log/slog"
	"net"
	"runtime/debug"
	"sync"
	"time"
)

// A logger is the log of one Reactor, or of one Loop from NewLoop. Its methods call the user's
// code, so their callers hold no lock.
type logger struct {
	// Fixed.
	timeSource
	chosen *slog.Logger // nil for the default

	mu    sync.Mutex
	lines map[string]logLine // by message
}

// A logLine is the history of a message that could come too often.
type logLine struct {
	next    int64 // when it may be logged again
	skipped int
}

func (lg *logger) slog() *slog.Logger { return cmp.Or(lg.chosen, slog.Default()) }

// due reports whether msg may be logged now, and then keeps it from being logged for d.
func (lg *logger) due(msg string, d time.Duration) (skipped int, due bool) {
	now := lg.clock()
	lg.mu.Lock()
	defer lg.mu.Unlock()
	line := lg.lines[msg]
	if now < line.next {
		lg.lines[msg] = logLine{line.next, line.skipped + 1}
		return 0, false
	}
	lg.lines[msg] = logLine{next: after(now, d)}
	return line.skipped, true
}

// limited logs an error that a peer can cause repeatedly. It writes at most one line every few
// seconds, and counts the errors that it skips.
func (lg *logger) limited(msg, addr string, err error) {
	if skipped, due := lg.due(msg, 5*time.Second); due {
		lg.slog().Error(msg, "addr", addr, "err", err, "skipped", skipped)
	}
}

// once logs a warning about a setting, the first time that the setting matters.
func (lg *logger) once(msg string, args ...any) {
	if _, due := lg.due(msg, never); due {
		lg.slog().Warn(msg, args...)
	}
}

// contain runs a user's function. If it panics, contain logs that with the stack
// and the peer, and returns a *PanicError.
func (lg *logger) contain(peer func() any, f func()) (err error) {
	defer func() {
		if v := recover(); v != nil {
			stack := debug.Stack()
			lg.slog().Error("reactor: panic", "peer", fmt.Sprint(peer()), "panic", v, "stack", string(stack))
			err = &PanicError{Value: v, Stack: stack}
		}
	}()
	f()
	return nil
}

// A stallWatch logs a callback that keeps its loop for too long. It uses a runtime timer, since
// a stalled loop cannot run its own timers. Entering a callback starts the timer, which is
// restarted only while a callback is running, so an idle loop costs nothing.
type stallWatch struct {
	// Fixed once the loop runs.
	cfg       *loopConfig
	name      string
	goroutine uint64
	timer     *time.Timer

	mu    sync.Mutex // guards what follows
	since int64      // when the present callback began; 0 between callbacks
	peer  net.Addr   // whom it serves, or nil
	armed bool       // The timer is pending.
}

func newStallWatch(cfg *loopConfig, name string, goroutine uint64) *stallWatch {
	w := &stallWatch{cfg: cfg, name: name, goroutine: goroutine}
	w.timer = time.AfterFunc(never, w.check)
	w.timer.Stop()
	return w
}

func (w *stallWatch) enter(peer net.Addr) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.since, w.peer = w.cfg.clock(), peer
	if !w.armed {
		w.armed = true
		w.timer.Reset(w.cfg.stallWarning)
	}
}

func (w *stallWatch) leave() {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.since, w.peer = 0, nil
}

func (w *stallWatch) check() {
	w.mu.Lock()
	peer, stalled := w.peer, time.Duration(w.cfg.clock()-w.since)
	inCallback := w.since != 0
	w.armed = inCallback && stalled < w.cfg.stallWarning
	if w.armed {
		w.timer.Reset(w.cfg.stallWarning - stalled)
	}
	w.mu.Unlock()
	if inCallback && stalled >= w.cfg.stallWarning {
		w.report(peer, stalled)
	}
}

func (w *stallWatch) report(peer net.Addr, stalled time.Duration) {
	attrs := []any{"loop", w.name, "for", stalled}
	if peer != nil {
		attrs = append(attrs, "peer", peer.String())
	}
	w.cfg.log.slog().Warn("reactor: a callback is stalling its loop", append(attrs, "stack", stackOf(w.goroutine))...)
}
