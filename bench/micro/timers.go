package main

import (
	"math/rand/v2"
	"runtime"
	"time"
)

const timerCount = 1_000_000

type timer interface {
	Stop() bool
	Reset(time.Duration) bool
}

// timersSides compare Loop.AfterFunc with time.AfterFunc at a million pending timers.
var timersSides = sides{"reactor": loopTimers, "time": runtimeTimers}

// Either side may put work off, so a phase ends only when its scheduler has had a turn.

func loopTimers() values {
	loop, measure := loneLoop(), timerMeasurer()
	add := func(d time.Duration) timer { return loop.AfterFunc(d, never) }
	on := func(f func()) { onLoop(loop, f) }
	off := func(f func()) { f(); onLoop(loop, func() {}) }
	return timerValues(measure(add, on), measure(add, on), measure(add, off))
}

func runtimeTimers() values {
	add := func(d time.Duration) timer { return time.AfterFunc(d, never) }
	run := func(f func()) { f(); time.Sleep(time.Microsecond) }
	measure := timerMeasurer()
	cold, warm := measure(add, run), measure(add, run)
	return timerValues(cold, warm, warm) // package time has no loop to be on or off
}

func never() { panic("a timer fired a minute early") }

// A timerCost is per timer: nanoseconds, and bytes.
type timerCost struct{ add, reset, extend, stop, heap float64 }

// timerValues takes memory from the first pass, before anything is there to reuse,
// and times from the later ones, which do not wait for the kernel to map pages.
func timerValues(cold, on, off timerCost) values {
	return values{
		"heap": cold.heap, "extend": on.extend,
		"add on loop": on.add, "reset on loop": on.reset, "stop on loop": on.stop,
		"add off loop": off.add, "reset off loop": off.reset, "stop off loop": off.stop,
	}
}

// timerMeasurer returns a function that adds every timer, resets it to a random delay,
// extends that as a timeout is, and stops it, handing each phase to run.
func timerMeasurer() func(add func(time.Duration) timer, run func(func())) timerCost {
	timers, delays, random := make([]timer, timerCount), make([]time.Duration, timerCount), rand.New(rand.NewPCG(1, 2))
	for i := range delays {
		delays[i] = time.Minute + time.Duration(random.Int64N(int64(time.Hour)))
	}
	return func(add func(time.Duration) timer, run func(func())) (c timerCost) {
		phase := func(f func(i int)) float64 {
			start := time.Now()
			run(func() {
				for i := range timerCount {
					f(i)
				}
			})
			return per(time.Since(start), timerCount)
		}
		before := liveHeap()
		c.add = phase(func(i int) { timers[i] = add(delays[i]) })
		c.heap = (liveHeap() - before) / timerCount
		c.reset = phase(func(i int) { pending(timers[i].Reset(delays[timerCount-1-i])) })
		c.extend = phase(func(i int) { pending(timers[i].Reset(delays[timerCount-1-i] + time.Minute)) })
		c.stop = phase(func(i int) { pending(timers[i].Stop()) })
		clear(timers)
		return c
	}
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
