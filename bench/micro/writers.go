package main

import (
	"os"
	"sync"
	"syscall"
	"time"

	"github.com/reactor/reactor"
	"github.com/reactor/reactor/bench/internal/serve"
)

// writersSides measure goroutines that share one connection to an echo server.
// Each sends a request that names it, and waits until that has come back.
var writersSides = sides{
	"reactor": func() values {
		return shareConn(func(c *reactor.Conn) func([]byte) { return func(p []byte) { c.Write(p) } })
	},
	"by hand": func() values { return shareConn(byHand) },
}

// byHand gathers requests, and has the loop write them together.
func byHand(c *reactor.Conn) func([]byte) {
	var mu sync.Mutex
	var gathered []byte
	flush := func() {
		mu.Lock()
		defer mu.Unlock()
		c.Write(gathered)
		gathered = gathered[:0]
	}
	return func(p []byte) {
		mu.Lock()
		defer mu.Unlock()
		if len(gathered) == 0 {
			c.Loop().QueueInLoop(flush)
		}
		gathered = append(gathered, p...)
	}
}

func shareConn(sender func(*reactor.Conn) func([]byte)) values {
	_, lone := askTogether(1, 2000, sender)
	cpu, took := askTogether(64, 2000, sender)
	return values{"CPU, 64 goroutines": cpu, "time, 64 goroutines": took, "time, 1 goroutine": lone}
}

// askTogether returns the nanoseconds for a request.
func askTogether(goroutines, each int, sender func(*reactor.Conn) func([]byte)) (cpu, took float64) {
	answered := make([]chan struct{}, goroutines)
	for i := range answered {
		answered[i] = make(chan struct{}, 1)
	}
	c := serve.Must(runningLoop().Dial("tcp", os.Getenv("BACKEND"), func(*reactor.Conn) reactor.Handler {
		return reactor.Handler{OnData: func(_ *reactor.Conn, in *reactor.Buffer) error {
			for reply, ok := in.Next(serve.Request); ok; reply, ok = in.Next(serve.Request) {
				answered[reply[0]] <- struct{}{}
			}
			return nil
		}}
	}))
	defer c.Close()
	send, start, before := sender(c), time.Now(), cpuTime()
	var all sync.WaitGroup
	for i := range goroutines {
		all.Go(func() {
			request := make([]byte, serve.Request)
			request[0] = byte(i)
			for range each {
				send(request)
				<-answered[i]
			}
		})
	}
	all.Wait()
	return per(cpuTime()-before, goroutines*each), per(time.Since(start), goroutines*each)
}

func cpuTime() time.Duration {
	var usage syscall.Rusage
	serve.Check(syscall.Getrusage(syscall.RUSAGE_SELF, &usage))
	return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
}
