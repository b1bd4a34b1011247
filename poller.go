package reactor

import (
	"strings"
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

// Each build has one kind of poller. It is level-triggered, and has these methods:
//
//	update(fd, token, from, to) changes an interest; with none, fd is not in the set
//	wait() returns what is ready, sleeping if its sleepFunc allows
//	wake() ends a sleep
//	yield() lets the goroutines that wait on the network run
//	close()
//
// Only the loop calls wait and yield.

// The poller calls its sleepFunc when nothing is ready. The result says whether the loop may
// sleep, and until when.
type sleepFunc func() (until int64, ok bool)

type event struct {
	token token
	ready Events
}

// readiness translates the kernel's mask, given its bit for each event.
func readiness(mask, readable, writable, hangup, failed uint32) (ready Events) {
	for i, bit := range [...]uint32{readable, writable, hangup, failed} {
		if mask&bit != 0 {
			ready |= 1 << i
		}
	}
	return ready
}
