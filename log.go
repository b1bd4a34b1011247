package reactor

import (
	"cmp"
	"fmt"
	"log/slog"
	"runtime/debug"
	"time"
)

func (cfg *loopConfig) log() *slog.Logger { return cmp.Or(cfg.logger, slog.Default()) }

// contain runs a user's function. If it panics, contain logs that with the stack
// and the peer, and returns a *PanicError.
func (cfg *loopConfig) contain(peer func() any, f func()) (err error) {
	defer func() {
		if v := recover(); v != nil {
			stack := debug.Stack()
			cfg.log().Error("reactor: panic", "peer", fmt.Sprint(peer()), "panic", v, "stack", string(stack))
			err = &PanicError{Value: v, Stack: stack}
		}
	}()
	f()
	return nil
}

// A quietLog logs an error that a peer can cause repeatedly. It writes at most one line every
// few seconds, and counts the errors that it skips.
type quietLog struct {
	next    int64
	skipped int
}

func (q *quietLog) error(cfg *loopConfig, msg string, addr fmt.Stringer, err error) {
	now := cfg.clock()
	if now < q.next {
		q.skipped++
		return
	}
	cfg.log().Error(msg, "addr", addr.String(), "err", err, "skipped", q.skipped)
	q.next, q.skipped = after(now, 5*time.Second), 0
}
