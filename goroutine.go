package reactor

import (
	"bytes"
	"context"
	"fmt"
	"runtime"
	"runtime/pprof"
	"slices"
	"sync"
	"sync/atomic"
)

// goroutineID returns the ID of the calling goroutine, from the heading of its stack trace.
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

// A landmark is a return address that every goroutine of one kind has on its stack. Looking for it
// is twenty times as quick as goroutineID (benchmark: inloop).
type landmark struct{ pc atomic.Uintptr }

var loopLandmark, workerLandmark landmark

// note makes the return address of its caller the landmark.
func (m *landmark) note() {
	var pc [1]uintptr
	runtime.Callers(3, pc[:])
	m.pc.Store(pc[0])
}

// absent reports whether the goroutine with this stack is certainly of another kind. The callers
// walk their own stacks, since each further frame makes that slower.
func (m *landmark) absent(stack []uintptr) bool {
	return len(stack) < cap(stack) && !slices.Contains(stack, m.pc.Load())
}

// currentLoop returns the loop whose goroutine is the caller, or nil.
func currentLoop() *Loop {
	var pcs [128]uintptr
	if loopLandmark.absent(pcs[:runtime.Callers(2, pcs[:])]) {
		return nil
	}
	return loopOf(goroutineID())
}

// workingFor returns the connection whose Go, Await or Blocking the caller is running, or nil.
func workingFor() *Conn {
	var pcs [128]uintptr
	if workerLandmark.absent(pcs[:runtime.Callers(2, pcs[:])]) {
		return nil
	}
	if job, ok := jobOf(goroutineID()).(interface{ conn() *Conn }); ok {
		return job.conn()
	}
	return nil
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

// labelsFor returns the pprof labels for a goroutine that has the given role in a loop.
func labelsFor(loop, role string) context.Context {
	return pprof.WithLabels(context.Background(), pprof.Labels("reactor.loop", loop, "reactor.role", role))
}
