// Command quiet measures what being in many groups adds to a connection's own Writes.
package main

import (
	"io"
	"time"

	"github.com/reactor/reactor"
	"github.com/reactor/reactor/bench/internal/micro"
)

func main() {
	micro.Main(map[string]func() micro.Values{
		"reactor": func() micro.Values { return measure(1000) },
		"none":    func() micro.Values { return measure(0) },
	})
}

// measure times the cheapest Write, which only adds to a callback's batch.
func measure(groups int) micro.Values {
	const batches, writes = 3000, 500
	ours, theirs := micro.Pair()
	c := micro.Adopt(micro.Loop(), ours)
	for range groups {
		new(reactor.Group).Add(c)
	}
	reply, batch := make([]byte, 16), make([]byte, 16*writes)
	var total time.Duration
	for range batches {
		micro.OnLoop(c.Loop(), func() {
			start := time.Now()
			for range writes {
				c.Write(reply)
			}
			total += time.Since(start)
		})
		if _, err := io.ReadFull(theirs, batch); err != nil {
			panic(err)
		}
	}
	return micro.Values{"Write": float64(total) / batches / writes}
}
