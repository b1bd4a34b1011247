package main

import (
	"context"
	"runtime"
	"time"

	"github.com/reactor/reactor"
	"github.com/reactor/reactor/bench/internal/serve"
)

// inflightSides measure what finishing a call of Go costs while many are unfinished.
var inflightSides = sides{
	"reactor": func() values { return finishAmong(100_000) },
	"1,000":   func() values { return finishAmong(1000) },
}

// finishAmong lets the oldest call finish, waits for its reply, and starts another.
func finishAmong(inFlight int) values {
	const calls = 2000
	ours, theirs := pair()
	c, gates, started := adopt(runningLoop(), ours), make([]chan struct{}, inFlight+calls), make(chan struct{})
	begin := func(i int) {
		gates[i] = make(chan struct{})
		serve.Check(c.Go(nil, func(_ context.Context, _ []byte, reply *reactor.Buffer) error {
			started <- struct{}{}
			<-gates[i]
			return reply.WriteByte(0)
		}))
		<-started
	}
	for i := range inFlight {
		begin(i)
	}
	runtime.GC()
	start, reply := time.Now(), make([]byte, 1)
	for i := range calls {
		close(gates[i])
		serve.Must(theirs.Read(reply))
		begin(inFlight + i)
	}
	return values{"finish": per(time.Since(start), calls)}
}
