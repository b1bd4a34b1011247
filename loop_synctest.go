package reactor

import (
	"errors"
	"time"
)

// WithSynctest is for tests that run in a bubble of testing/synctest. The loops keep the
// bubble's time, and block durably when they have nothing to do. So time.Sleep lets an
// hour of timers and timeouts pass in milliseconds, and synctest.Wait returns when the
// loops have finished their work.
//
// Such loops serve only the ends of a [Pipe] that was made in the bubble, through the same code
// as any other connection. Listen, Serve, Listener, ListenPacket, Dial, Connect and Watch
// return errors, and so does Adopt for any other connection. Using this option outside a bubble
// is also an error.
//
// Use the loops and their connections only from inside the bubble, and end them before it
// ends. A loop without this option keeps real time, and stops a bubble's clock from moving.
// docs/testing.md has two whole tests.
func WithSynctest() Option {
	return Option{"WithSynctest", func(cfg *loopConfig) error {
		if !inBubble() {
			return errors.New("not in a bubble of testing/synctest")
		}
		cfg.timeSource = bubbleTime
		return nil
	}}
}

var errOnlyPipes = errors.New("a loop with WithSynctest serves only the ends of a Pipe from its bubble")

// An alarm is the channel on which a loop with WithSynctest sleeps, since sleeping on a
// descriptor is not durable. The poller still says what is ready. Whatever could make a
// descriptor ready rings the alarm afterwards, which is why only pipes can be served.
type alarm chan struct{}

// ring ends the present sleep or, if there is none, the next. It does nothing on a nil alarm.
func (a alarm) ring() {
	select {
	case a <- struct{}{}:
	default:
	}
}

// chooseSleep returns the sleepFunc for the loop's poller.
func (l *Loop) chooseSleep() sleepFunc {
	if l.timeSource != bubbleTime {
		return l.maySleep
	}
	l.alarm = make(alarm, 1)
	l.spinner.window = 0 // The bubble's clock stands still while a loop polls.
	return l.sleepInBubble
}

// sleepInBubble is a sleepFunc that does the sleeping itself, and so never lets the poller sleep.
func (l *Loop) sleepInBubble() (int64, bool) {
	if until, ok := l.maySleep(); ok {
		var due <-chan time.Time
		if until != never {
			timer := time.NewTimer(time.Duration(until - l.clock()))
			defer timer.Stop()
			due = timer.C
		}
		select {
		case <-l.alarm:
		case <-due:
		}
	}
	return 0, false
}
