package reactor

import (
	"bytes"
	"context"
	"fmt"
	"runtime"
	"runtime/pprof"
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

// stackOf returns the stack of another goroutine. The runtime gives only all of
// them at once, for which it stops the world.
func stackOf(goroutine uint64) string {
	const largest = 256 << 20
	var all []byte
	for size := 64<<10 + runtime.NumGoroutine()<<10; ; size *= 2 {
		all = make([]byte, min(size, largest))
		all = all[:runtime.Stack(all, true)]
		if len(all) < cap(all) || size >= largest {
			break
		}
	}
	heading := fmt.Appendf(nil, "goroutine %d ", goroutine)
	for stack := range bytes.SplitSeq(all, []byte("\n\n")) {
		if bytes.HasPrefix(stack, heading) {
			return string(stack)
		}
	}
	return ""
}

// labelsFor returns the pprof labels of a goroutine that does that for a loop.
func labelsFor(loop, role string) context.Context {
	return pprof.WithLabels(context.Background(), pprof.Labels("reactor.loop", loop, "reactor.role", role))
}
