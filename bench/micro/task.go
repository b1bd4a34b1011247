package main

import (
	"context"
	"net"

	"github.com/panjf2000/gnet/v2"
	"github.com/reactor/reactor/bench/internal/serve"
)

// A taskLoop turns a task into a function that hands the task to that loop.
type taskLoop func(task func()) (hand func())

// taskSides measure handing a function to a loop, which is muduo's runInLoop.
var taskSides = sides{
	"reactor": func() values { return handTasks(reactorLoop(), reactorLoop()) },
	"gnet":    func() values { return handTasks(gnetLoop(), gnetLoop()) },
	"channel": func() values { return handTasks(channelLoop(), channelLoop()) },
}

func reactorLoop() taskLoop {
	l := loneLoop()
	return func(task func()) func() {
		return func() { serve.Check(l.QueueInLoop(task)) }
	}
}

// gnet gives out a loop only through one of its connections.
func gnetLoop() taskLoop {
	client := serve.Must(gnet.NewClient(new(gnet.BuiltinEventEngine)))
	serve.Check(client.Start())
	silent := serve.Must(net.ListenPacket("udp", serve.Addr))
	l := serve.Must(client.Dial("udp", silent.LocalAddr().String())).EventLoop()
	return func(task func()) func() {
		runnable := gnet.RunnableFunc(func(context.Context) error { task(); return nil })
		return func() { serve.Check(l.Execute(context.Background(), runnable)) }
	}
}

func channelLoop() taskLoop {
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

func handTasks(a, b taskLoop) values {
	done := make(chan struct{}, 1)
	finish := a(func() { done <- struct{}{} })

	const trips, streamed = 5000, 200_000
	fromGoroutine := timed(func() {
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
	betweenLoops := timed(func() { toA(); <-done })

	ran := 0
	count := a(func() {
		if ran++; ran == streamed {
			done <- struct{}{}
		}
	})
	stream := timed(func() {
		for range streamed {
			count()
		}
		<-done
	})
	return values{"from a goroutine": per(fromGoroutine, trips), "between loops": per(betweenLoops, trips), "streamed": per(stream, streamed)}
}
