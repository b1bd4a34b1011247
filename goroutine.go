package reactor

import (
	"runtime"
	"sync"
)

// goroutineID returns the caller's number, from the heading of its stack trace.
// That takes microseconds, so nothing done for every message may call it.
func goroutineID() (id uint64) {
	var buf [32]byte
	for _, digit := range buf[len("goroutine "):runtime.Stack(buf[:], false)] {
		if digit < '0' || digit > '9' {
			break
		}
		id = id*10 + uint64(digit-'0')
	}
	return id
}

// loopGoroutines maps the id of each running loop's goroutine to the *Loop.
var loopGoroutines sync.Map

// loopOf returns the loop that the goroutine runs, or nil.
func loopOf(goroutine uint64) *Loop {
	v, _ := loopGoroutines.Load(goroutine)
	l, _ := v.(*Loop)
	return l
}

// anyLoopInCallback is false if the caller cannot be a loop.
func anyLoopInCallback() (found bool) {
	loopGoroutines.Range(func(_, l any) bool {
		found = l.(*Loop).inCallback.Load()
		return !found
	})
	return found
}
