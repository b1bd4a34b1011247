// Command rooms measures a publish among very many groups of one or two members.
package main

import (
	"io"
	"math/rand/v2"
	"time"

	"github.com/reactor/reactor"
	"github.com/reactor/reactor/bench/internal/micro"
	"github.com/reactor/reactor/bench/internal/serve"
)

const (
	rooms, conns     = 100_000, 5000
	batches, inBatch = 500, 100
	size             = 128
)

type room struct {
	group   reactor.Group
	members []*reactor.Conn
}

func main() {
	micro.Main(map[string]func() micro.Values{
		"reactor": func() micro.Values { return measure(func(r *room, p []byte) { r.group.Write(p) }) },
		"Conn.Write": func() micro.Values {
			return measure(func(r *room, p []byte) {
				for _, c := range r.members {
					c.Write(p)
				}
			})
		},
	})
}

// measure publishes from a callback to rooms at random. The time in all includes the loop's
// sends, and reading what they sent.
func measure(publish func(*room, []byte)) micro.Values {
	ours, theirs := micro.Pair()
	l, rng := micro.Loop(), rand.New(rand.NewPCG(1, 1))
	clones, all := micro.Clones(l, ours, conns), make([]room, rooms)
	for i := range all {
		first := rng.IntN(conns - 1)
		all[i].members = clones[first:][:1+i%2]
		for _, c := range all[i].members {
			all[i].group.Add(c)
		}
	}
	message, received := make([]byte, size), make([]byte, 2*size*inBatch)
	var inWrite time.Duration
	start := time.Now()
	for range batches {
		deliveries := 0
		micro.OnLoop(l, func() {
			start := time.Now()
			for range inBatch {
				r := &all[rng.IntN(rooms)]
				publish(r, message)
				deliveries += len(r.members)
			}
			inWrite += time.Since(start)
		})
		serve.Must(io.ReadFull(theirs, received[:deliveries*size]))
	}
	return micro.Values{"in Write": float64(inWrite) / batches / inBatch, "in all": float64(time.Since(start)) / batches / inBatch}
}
