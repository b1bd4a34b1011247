// Command group measures what a Group costs for each member, apart from the kernel.
package main

import (
	"log"
	"math/rand/v2"
	"net"
	"time"

	"github.com/reactor/reactor"
	"github.com/reactor/reactor/bench/internal/micro"
	"github.com/reactor/reactor/bench/internal/serve"
)

func main() {
	micro.Main(map[string]func() micro.Values{
		"reactor": func() micro.Values { return measure(10_000) },
		"1,000":   func() micro.Values { return measure(1000) },
	})
}

func measure(members int) micro.Values {
	// The loop never runs, so that nothing is sent, and the members can share a socket.
	l, conns := serve.Must(reactor.NewLoop()), make([]*reactor.Conn, members)
	ours, _ := micro.Pair()
	file := serve.Must(ours.File())
	for i := range conns {
		conns[i] = micro.Adopt(l, serve.Must(net.FileConn(file)))
	}
	rng := rand.New(rand.NewPCG(1, 1))
	var g reactor.Group
	var join, leave, queue time.Duration
	each := func(total *time.Duration, f func(*reactor.Conn)) {
		start := time.Now()
		for _, c := range conns {
			f(c)
		}
		*total += time.Since(start)
	}
	const operations, messages = 300_000, 200
	for range operations / members {
		each(&join, g.Add)
		rng.Shuffle(members, func(i, j int) { conns[i], conns[j] = conns[j], conns[i] })
		each(&leave, g.Remove)
	}
	each(new(time.Duration), g.Add)
	message := make([]byte, 256)
	g.Write(message)
	start := time.Now()
	for range messages {
		g.Write(message)
	}
	queue = time.Since(start)
	if got := conns[0].Buffered(); got != (1+messages)*len(message) {
		log.Fatalf("%d bytes are queued", got)
	}
	return micro.Values{"join": float64(join) / operations, "leave": float64(leave) / operations, "queue": float64(queue) / messages / float64(members)}
}
