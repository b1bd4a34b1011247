package reactor

import (
	"strings"
	"time"
)

// Events is a set of things that can happen to a descriptor.
type Events uint8

// The events of [Loop.Watch].
const (
	Readable Events = 1 << iota // a read would not block
	Writable                    // a write would not block
	Hangup                      // both directions have ended; data may remain to be read
	Failed                      // the descriptor has an error to report
)

// String returns the names of the events, joined by "|", or "0".
func (e Events) String() string {
	var names []string
	for i, name := range [...]string{"Readable", "Writable", "Hangup", "Failed"} {
		if e&(1<<i) != 0 {
			names = append(names, name)
		}
	}
	if names == nil {
		return "0"
	}
	return strings.Join(names, "|")
}

// A poller, of which a build has one kind, is level-triggered and has these
// methods:
//
//	update(fd, token, from, to) changes an interest; with none, fd is not in the set
//	wait(yield) returns what is ready, sleeping if its sleepFunc allows
//	wake() ends a sleep
//	close()
//
// Only the loop calls wait. With yield, it lets other goroutines run first.

// A sleepFunc is asked when nothing is ready: may the loop sleep, and until when?
type sleepFunc func() (until int64, ok bool)

// A token names a Channel to the kernel, which must not hold Go pointers. The
// generation tells a slot's present Channel from its earlier ones.
type token struct{ slot, generation int32 }

type event struct {
	token token
	ready Events
}

var epoch = time.Now()

// clock returns monotonic nanoseconds, the time of every deadline here.
func clock() int64 { return int64(time.Since(epoch)) }

// after returns now+d, or never if that overflows.
func after(now int64, d time.Duration) int64 {
	return now + min(max(int64(d), 0), never-now)
}

// timeUntil returns a positive wait that every kernel interface can hold.
func timeUntil(deadline int64) time.Duration {
	return min(max(time.Duration(deadline-clock()), 1), 20*24*time.Hour)
}
