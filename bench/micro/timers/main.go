// Command timers compares Loop.AfterFunc with time.AfterFunc at a million pending timers.
package main

import (
	"math/rand/v2"
	"runtime"
	"time"

	"github.com/reactor/reactor"
	"github.com/reactor/reactor/bench/internal/micro"
	"github.com/reactor/reactor/bench/internal/serve"
)

const count = 1_000_000

type timer interface {
	Stop() bool
	Reset(time.Duration) bool
}

var (
	timers = make([]timer, count)
	delays = make([]time.Duration, count)
)

func main() {
	random := rand.New(rand.NewPCG(1, 2))
	for i := range delays {
		delays[i] = time.Minute + time.Duration(random.Int64N(int64(time.Hour)))
	}
	micro.Main(map[string]func() micro.Values{"reactor": ours, "time": theirs})
}

// Either side may put work off, so a phase ends only when its scheduler has had a turn.

func ours() micro.Values {
	loop := serve.Must(reactor.NewLoop())
	go func() { serve.Check(loop.Run()) }()
	onLoop := func(f func()) {
		done := make(chan struct{})
		serve.Check(loop.QueueInLoop(func() { f(); close(done) }))
		<-done
	}
	add := func(d time.Duration) timer { return loop.AfterFunc(d, never) }
	on := func(f func()) { onLoop(f); onLoop(func() {}) }
	off := func(f func()) { f(); onLoop(func() {}) }
	return values(measure(add, on), measure(add, on), measure(add, off))
}

func theirs() micro.Values {
	add := func(d time.Duration) timer { return time.AfterFunc(d, never) }
	run := func(f func()) { f(); time.Sleep(time.Microsecond) }
	cold, warm := measure(add, run), measure(add, run)
	return values(cold, warm, warm) // package time has no loop to be on or off
}

func never() { panic("a timer fired a minute early") }

// A cost is per timer: nanoseconds, and bytes.
type cost struct{ add, reset, extend, stop, heap float64 }

// values takes memory from the first pass, before anything is there to reuse,
// and times from the later ones, which do not wait for the kernel to map pages.
func values(cold, on, off cost) micro.Values {
	return micro.Values{
		"heap": cold.heap, "extend": on.extend,
		"add on loop": on.add, "reset on loop": on.reset, "stop on loop": on.stop,
		"add off loop": off.add, "reset off loop": off.reset, "stop off loop": off.stop,
	}
}

// measure adds every timer, resets it to a random delay, extends that as a
// timeout is, and stops it, handing each phase to run.
func measure(add func(time.Duration) timer, run func(func())) (c cost) {
	phase := func(f func(i int)) float64 {
		start := time.Now()
		run(func() {
			for i := range count {
				f(i)
			}
		})
		return float64(time.Since(start)) / count
	}
	before := liveHeap()
	c.add = phase(func(i int) { timers[i] = add(delays[i]) })
	c.heap = (liveHeap() - before) / count
	c.reset = phase(func(i int) { pending(timers[i].Reset(delays[count-1-i])) })
	c.extend = phase(func(i int) { pending(timers[i].Reset(delays[count-1-i] + time.Minute)) })
	c.stop = phase(func(i int) { pending(timers[i].Stop()) })
	clear(timers)
	return c
}

func pending(ok bool) {
	if !ok {
		panic("a timer was not pending")
	}
}

func liveHeap() float64 {
	var m runtime.MemStats
	runtime.GC()
	runtime.ReadMemStats(&m)
	return float64(m.HeapAlloc)
}
