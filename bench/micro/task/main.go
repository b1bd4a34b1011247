// Command task measures handing a function to a loop, which is muduo's runInLoop.
package main

import (
	"context"
	"net"
	"time"

	"github.com/panjf2000/gnet/v2"
	"github.com/reactor/reactor"
	"github.com/reactor/reactor/bench/internal/micro"
	"github.com/reactor/reactor/bench/internal/serve"
)

// A loop turns a task into a function that hands the task to that loop.
type loop func(task func()) (hand func())

func main() {
	micro.Main(map[string]func() micro.Values{
		"reactor": func() micro.Values { return measure(reactorLoop(), reactorLoop()) },
		"gnet":    func() micro.Values { return measure(gnetLoop(), gnetLoop()) },
		"channel": func() micro.Values { return measure(channelLoop(), channelLoop()) },
	})
}

func reactorLoop() loop {
	l := serve.Must(reactor.NewLoop())
	go l.Run()
	return func(task func()) func() {
		return func() { serve.Check(l.QueueInLoop(task)) }
	}
}

// gnet gives out a loop only through one of its connections.
func gnetLoop() loop {
	client := serve.Must(gnet.NewClient(new(gnet.BuiltinEventEngine)))
	serve.Check(client.Start())
	silent := serve.Must(net.ListenPacket("udp", serve.Addr))
	l := serve.Must(client.Dial("udp", silent.LocalAddr().String())).EventLoop()
	return func(task func()) func() {
		runnable := gnet.RunnableFunc(func(context.Context) error { task(); return nil })
		return func() { serve.Check(l.Execute(context.Background(), runnable)) }
	}
}

func channelLoop() loop {
	tasks := make(chan func(), 1024)
	go func() {
		for task := range tasks {
			task()
		}
	}()
	return func(task func()) func() {
		return func() { tasks <- task }
	}
}

func measure(a, b loop) micro.Values {
	done := make(chan struct{}, 1)
	finish := a(func() { done <- struct{}{} })

	const trips, streamed = 5000, 200_000
	fromGoroutine := timed(trips, func() {
		for range trips {
			finish()
			<-done
		}
	})

	var toA, toB func()
	left := trips
	toB = b(func() { toA() })
	toA = a(func() {
		if left--; left < 0 {
			done <- struct{}{}
		} else {
			toB()
		}
	})
	betweenLoops := timed(trips, func() { toA(); <-done })

	ran := 0
	count := a(func() {
		if ran++; ran == streamed {
			done <- struct{}{}
		}
	})
	stream := timed(streamed, func() {
		for range streamed {
			count()
		}
		<-done
	})
	return micro.Values{"from a goroutine": fromGoroutine, "between loops": betweenLoops, "streamed": stream}
}

// timed returns the nanoseconds that f takes for each of its n operations.
func timed(n int, f func()) float64 {
	start := time.Now()
	f()
	return float64(time.Since(start)) / float64(n)
}
