// Command inloop measures Loop.InLoop, which RunInLoop calls too.
package main

import (
	"log"
	"time"

	"github.com/reactor/reactor"
	"github.com/reactor/reactor/bench/internal/micro"
	"github.com/reactor/reactor/bench/internal/serve"
)

const depth, calls = 20, 2000

func main() {
	micro.Main(map[string]func() micro.Values{"reactor": func() micro.Values {
		on, off := measure()
		locked, _ := measure(reactor.WithLockOSThread())
		idle := serve.Must(reactor.New(reactor.WithLoops(0))).BaseLoop()
		time.Sleep(time.Millisecond) // for it to fall asleep
		asleep := ask(idle, false, depth)
		return micro.Values{"off the loop": off, "off a sleeping loop": asleep, "on the loop": on, "on a locked loop": locked}
	}})
}

// measure asks on a loop, and then on this goroutine while the loop is still in its task.
func measure(opts ...reactor.Option) (on, off float64) {
	l := serve.Must(reactor.NewLoop(opts...))
	go l.Run()
	result, release := make(chan float64), make(chan struct{})
	defer close(release)
	serve.Check(l.QueueInLoop(func() {
		result <- ask(l, true, depth)
		<-release
	}))
	on = <-result
	return on, ask(l, false, depth)
}

//go:noinline
func ask(l *reactor.Loop, want bool, depth int) float64 {
	if depth > 1 {
		return ask(l, want, depth-1)
	}
	start := time.Now()
	for range calls {
		if l.InLoop() != want {
			log.Fatalf("InLoop is not %v", want)
		}
	}
	return float64(time.Since(start)) / calls
}
