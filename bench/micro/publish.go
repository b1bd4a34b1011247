package main

import (
	"log"
	"math/rand/v2"
	"time"

	"github.com/reactor/reactor"
	"github.com/reactor/reactor/bench/internal/serve"
)

// publishSides measure what a Group's calls cost, apart from the kernel.
var publishSides = sides{
	"reactor": func() values { return publishTo(10_000) },
	"10":      func() values { return publishTo(10) },
}

func publishTo(members int) values {
	const (
		rounds   = 10
		messages = 500 // in a round; too few for the publisher to have to send
	)
	// The loop never runs, so that nothing is sent.
	ours, theirs := pair()
	defer theirs.Close() // Or the collector would close it, and the members would fail.
	conns := clones(serve.Must(reactor.NewLoop()), ours, 10_000+messages)
	rand.New(rand.NewPCG(1, 1)).Shuffle(len(conns), func(i, j int) { conns[i], conns[j] = conns[j], conns[i] })
	visitors, conns := conns[:messages], conns[messages:][:members]
	message := make([]byte, 256)
	var write, joinAndWrite time.Duration
	for range rounds {
		var plain, visited reactor.Group
		for _, c := range conns {
			plain.Add(c)
			visited.Add(c)
		}
		start := time.Now()
		for range messages {
			plain.Write(message)
		}
		write += time.Since(start)

		start = time.Now()
		for _, c := range visitors {
			visited.Add(c)
			visited.Write(message)
			visited.Remove(c)
		}
		joinAndWrite += time.Since(start)
	}
	if got := conns[0].Buffered() + int(conns[0].Stats().BytesOut); got != 2*rounds*messages*len(message) {
		log.Fatalf("a member has got %d bytes", got)
	}
	return values{"Write": per(write, rounds*messages), "Add, Write and Remove": per(joinAndWrite, rounds*messages)}
}
