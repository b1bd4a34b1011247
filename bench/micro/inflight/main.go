// Command inflight measures what finishing a call of Go costs while many are unfinished.
package main

import (
	"context"
	"runtime"
	"time"

	"github.com/reactor/reactor"
	"github.com/reactor/reactor/bench/internal/micro"
	"github.com/reactor/reactor/bench/internal/serve"
)

func main() {
	micro.Main(map[string]func() micro.Values{
		"reactor": func() micro.Values { return measure(100_000) },
		"1,000":   func() micro.Values { return measure(1000) },
	})
}

// measure lets the oldest call finish, waits for its reply, and starts another.
func measure(inFlight int) micro.Values {
	const calls = 2000
	ours, theirs := micro.Pair()
	c, gates, started := micro.Adopt(micro.Loop(), ours), make([]chan struct{}, inFlight+calls), make(chan struct{})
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
	return micro.Values{"finish": float64(time.Since(start)) / calls}
}
