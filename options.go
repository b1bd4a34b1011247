package reactor

import (
	"errors"
	"fmt"
	"log/slog"
	"math"
	"runtime"
	"runtime/debug"
	"time"
)

// An Option configures [New] or [NewLoop]. A bad value is an error from that
// call, and the error names the option.
type Option struct {
	name  string
	apply func(*loopConfig) error
}

type loopConfig struct {
	timeSource
	alone         bool // for NewLoop
	loops         int
	timerCapacity int
	timerTick     time.Duration
	busyPoll      time.Duration
	stallWarning  time.Duration
	memoryLimit   int64
	lockOSThread  bool
	log           logger
}

func newLoopConfig(alone bool, opts []Option) (*loopConfig, error) {
	cfg := &loopConfig{
		timeSource:    realTime,
		alone:         alone,
		loops:         runtime.GOMAXPROCS(0),
		timerCapacity: 256,
		timerTick:     time.Millisecond,
		busyPoll:      50 * time.Microsecond,
		memoryLimit:   1 << 30,
	}
	if limit := debug.SetMemoryLimit(-1); limit != math.MaxInt64 { // A negative value only asks.
		cfg.memoryLimit = limit / 4
	}
	for _, opt := range opts {
		if opt.apply == nil {
			return nil, errors.New("reactor: zero Option")
		}
		if err := opt.apply(cfg); err != nil {
			return nil, opError(opt.name, err)
		}
	}
	cfg.log.timeSource, cfg.log.lines = cfg.timeSource, make(map[string]logLine)
	return cfg, nil
}

// WithLoops sets the number of loops that serve connections, beside the base loop that accepts
// them. With 0 the base loop serves too. The default is GOMAXPROCS. NewLoop does not accept
// this option.
func WithLoops(n int) Option {
	return Option{"WithLoops", func(cfg *loopConfig) error {
		if cfg.alone {
			return errors.New("does not fit NewLoop")
		}
		return setAtLeast(&cfg.loops, n, 0)
	}}
}

// WithTimerCapacity sets the slots in each level of a loop's timing wheel, from
// 2 to 65536, rounded up to a power of two. More slots cost memory and move
// long timers between levels less often; they never limit the number of timers
// or their delay. The default is 256.
func WithTimerCapacity(slots int) Option {
	return Option{"WithTimerCapacity", func(cfg *loopConfig) error {
		return setBetween(&cfg.timerCapacity, slots, 2, 65536)
	}}
}

// WithTimerTick sets the resolution of timers. On an idle loop, a timer is late by at most one
// tick. An idle loop does not wake for ticks. The default is 1ms.
func WithTimerTick(d time.Duration) Option {
	return Option{"WithTimerTick", func(cfg *loopConfig) error { return setAtLeast(&cfg.timerTick, d, 1) }}
}

// WithBusyPoll sets how long a loop may keep polling before it sleeps, up to 1ms; 0 turns that
// off. A loop polls only while a single peer keeps answering within that time, and stops
// polling when the answers come later. The default is 50µs.
func WithBusyPoll(d time.Duration) Option {
	return Option{"WithBusyPoll", func(cfg *loopConfig) error {
		return setBetween(&cfg.busyPoll, d, 0, time.Millisecond)
	}}
}

// WithMemoryLimit limits Stats.Memory, which is the buffered input and output of all the
// connections of a Reactor, or of a Loop from NewLoop. When memory use passes the limit,
// connections are aborted with [ErrMemoryLimit] until seven eighths of the limit are in use.
// Memory use can exceed the limit by at most a quarter, or by one Write. The first abort logs a warning. The
// default is a quarter of GOMEMLIMIT if that is set, and otherwise 1 GiB. 0 is no limit.
//
// The connections that have gone longest without progress are aborted first, starting with
// those that hold the most. A connection that holds nothing is never aborted. A connection is
// also spared if the kernel will take at least half of what it holds. A connection that is
// making progress is aborted only if the stalled connections hold less than half of the memory,
// or if it holds a quarter of the limit itself.
//
// A shared message counts once towards the limit, but it counts in full for each connection
// that has it queued, because any one of them keeps it in memory. So a message of over half the
// limit can abort a whole group.
func WithMemoryLimit(bytes int64) Option {
	return Option{"WithMemoryLimit", func(cfg *loopConfig) error { return setAtLeast(&cfg.memoryLimit, bytes, 0) }}
}

// WithStallWarning logs a warning when a callback has run for d. The warning is logged once,
// while the callback is still running, with the peer's address and the loop's stack. Getting
// that stack stops the world, as a goroutine dump does. The check uses no CPU on an idle loop,
// and adds no system call to a message. The default, 0, is off.
func WithStallWarning(d time.Duration) Option {
	return Option{"WithStallWarning", func(cfg *loopConfig) error { return setAtLeast(&cfg.stallWarning, d, 0) }}
}

// WithLockOSThread gives each loop an OS thread of its own for as long as it
// runs, for callbacks that depend on thread-local state. Waking such a loop
// costs more.
func WithLockOSThread() Option {
	return Option{"WithLockOSThread", func(cfg *loopConfig) error {
		cfg.lockOSThread = true
		return nil
	}}
}

// WithLogger sets the logger for panics in callbacks, and for errors that no caller can
// receive, such as a failed accept. The default is slog.Default().
func WithLogger(l *slog.Logger) Option {
	return Option{"WithLogger", func(cfg *loopConfig) error { return setPointer(&cfg.log.chosen, l) }}
}

func setAtLeast[T int | int64 | time.Duration](field *T, v, least T) error {
	if v < least {
		return fmt.Errorf("%v is less than %v", v, least)
	}
	*field = v
	return nil
}

func setBetween[T int | time.Duration](field *T, v, least, most T) error {
	if v > most {
		return fmt.Errorf("%v is more than %v", v, most)
	}
	return setAtLeast(field, v, least)
}

func setPointer[T any](field **T, v *T) error {
	if v == nil {
		return errors.New("nil")
	}
	*field = v
	return nil
}
