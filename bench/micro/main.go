// Command micro makes the comparisons that need no load from another process. It measures
// one side of the workload that $WORKLOAD names, and prints the values as JSON:
//
//	WORKLOAD=timers go run ./micro reactor
//
// Every sample comes from a new process, so that neither side inherits the other's heap.
// Each workload is in the file of its name, which is how -commits finds it.
package main

import (
	"encoding/json"
	"log"
	"net"
	"os"
	"time"

	"github.com/reactor/reactor"
	"github.com/reactor/reactor/bench/internal/serve"
)

type (
	values = map[string]float64       // one sample's measurements, by name
	sides  = map[string]func() values // reactor and its rivals in one workload
)

var workloads = map[string]sides{
	"blocking": blockingSides,
	"buffer":   bufferSides,
	"inflight": inflightSides,
	"inloop":   inloopSides,
	"latest":   latestSides,
	"publish":  publishSides,
	"quiet":    quietSides,
	"replies":  repliesSides,
	"rooms":    roomsSides,
	"task":     taskSides,
	"timers":   timersSides,
	"writers":  writersSides,
}

func main() {
	workload := workloads[os.Getenv("WORKLOAD")]
	if len(os.Args) != 2 || workload[os.Args[1]] == nil {
		log.Fatal("want a workload in $WORKLOAD, and one of its sides as the argument")
	}
	serve.Check(json.NewEncoder(os.Stdout).Encode(workload[os.Args[1]]()))
}

// timed returns how long f takes.
func timed(f func()) time.Duration {
	start := time.Now()
	f()
	return time.Since(start)
}

// per returns the nanoseconds for each of n operations that took d in all.
func per(d time.Duration, n int) float64 { return float64(d) / float64(n) }

// runningLoop returns a Reactor's only loop.
func runningLoop() *reactor.Loop { return serve.Must(reactor.New(reactor.WithLoops(0))).BaseLoop() }

// loneLoop returns a running loop that has no Reactor.
func loneLoop(opts ...reactor.Option) *reactor.Loop {
	l := serve.Must(reactor.NewLoop(opts...))
	go func() { serve.Check(l.Run()) }()
	return l
}

// pair returns the two ends of a TCP connection.
func pair() (ours, theirs *net.TCPConn) {
	ln := serve.Listen()
	defer ln.Close()
	dialled := serve.Must(net.Dial("tcp", ln.Addr().String()))
	return serve.Must(ln.Accept()).(*net.TCPConn), dialled.(*net.TCPConn)
}

// adopt moves nc to l, with no callbacks.
func adopt(l *reactor.Loop, nc net.Conn) *reactor.Conn {
	return serve.Must(l.Adopt(nc, func(*reactor.Conn) reactor.Handler { return reactor.Handler{} }))
}

// clones returns n connections on l that all use nc's socket, so that they need one peer.
func clones(l *reactor.Loop, nc *net.TCPConn, n int) []*reactor.Conn {
	file, conns := serve.Must(nc.File()), make([]*reactor.Conn, n)
	defer file.Close()
	for i := range conns {
		conns[i] = adopt(l, serve.Must(net.FileConn(file)))
	}
	return conns
}

// onLoop runs f on l, and returns when l has also finished the turn after that.
func onLoop(l *reactor.Loop, f func()) {
	done := make(chan struct{})
	serve.Check(l.QueueInLoop(func() {
		f()
		serve.Check(l.QueueInLoop(func() { close(done) }))
	}))
	<-done
}
