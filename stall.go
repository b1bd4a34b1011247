package reactor

import (
	"net"
	"sync"
	"time"
)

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
