package main

import (
	"io"
	"time"

	"github.com/reactor/reactor"
	"github.com/reactor/reactor/bench/internal/serve"
)

// quietSides measure what being in many groups adds to a connection's own Writes.
var quietSides = sides{
	"reactor": func() values { return writeInGroups(1000) },
	"none":    func() values { return writeInGroups(0) },
}

// writeInGroups times the cheapest Write, which only adds to a callback's batch.
func writeInGroups(groups int) values {
	const batches, writes = 3000, 500
	ours, theirs := pair()
	c := adopt(runningLoop(), ours)
	for range groups {
		new(reactor.Group).Add(c)
	}
	reply, batch := make([]byte, 16), make([]byte, 16*writes)
	var total time.Duration
	for range batches {
		onLoop(c.Loop(), func() {
			start := time.Now()
			for range writes {
				c.Write(reply)
			}
			total += time.Since(start)
		})
		serve.Must(io.ReadFull(theirs, batch))
	}
	return values{"Write": per(total, batches*writes)}
}
