package main

import (
	"log"
	"time"

	"github.com/reactor/reactor"
	"github.com/reactor/reactor/bench/internal/serve"
)

const inLoopDepth, inLoopCalls = 20, 2000

// inloopSides measure Loop.InLoop, which RunInLoop calls too.
var inloopSides = sides{"reactor": func() values {
	on, off := askOnAndOff()
	locked, _ := askOnAndOff(reactor.WithLockOSThread())
	idle := runningLoop()
	time.Sleep(time.Millisecond) // for it to fall asleep
	asleep := askInLoop(idle, false, inLoopDepth)
	return values{"off the loop": off, "off a sleeping loop": asleep, "on the loop": on, "on a locked loop": locked}
}}

// askOnAndOff asks on a loop, and then on this goroutine while the loop is still in its task.
func askOnAndOff(opts ...reactor.Option) (on, off float64) {
	l := loneLoop(opts...)
	result, release := make(chan float64), make(chan struct{})
	defer close(release)
	serve.Check(l.QueueInLoop(func() {
		result <- askInLoop(l, true, inLoopDepth)
		<-release
	}))
	on = <-result
	return on, askInLoop(l, false, inLoopDepth)
}

//go:noinline
func askInLoop(l *reactor.Loop, want bool, depth int) float64 {
	if depth > 1 {
		return askInLoop(l, want, depth-1)
	}
	start := time.Now()
	for range inLoopCalls {
		if l.InLoop() != want {
			log.Fatalf("InLoop is not %v", want)
		}
	}
	return per(time.Since(start), inLoopCalls)
}
