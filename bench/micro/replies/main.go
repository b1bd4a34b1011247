// Command replies measures a server that answers each one-byte request with a stored value.
// The times include the client, which runs in the same process.
package main

import (
	"bufio"
	"bytes"
	"io"
	"net"
	"time"

	"github.com/reactor/reactor"
	"github.com/reactor/reactor/bench/internal/micro"
	"github.com/reactor/reactor/bench/internal/serve"
)

// A request is an index of values.
var values = [][]byte{make([]byte, 256<<10), make([]byte, 512)}

func main() {
	micro.Main(map[string]func() micro.Values{
		"reactor": func() micro.Values { return measure(onLoop) },
		"net":     func() micro.Values { return measure(func(nc net.Conn) { go onGoroutine(nc) }) },
	})
}

func onLoop(nc net.Conn) {
	serve.Must(micro.Loop().Adopt(nc, func(*reactor.Conn) reactor.Handler {
		return reactor.Handler{OnData: func(c *reactor.Conn, in *reactor.Buffer) error {
			requests, _ := in.Next(in.Len())
			for _, i := range requests {
				if i == 0 {
					serve.Must(c.Write(values[i]))
				} else {
					serve.Must(c.WriteShared(values[i]))
				}
			}
			return nil
		}}
	}))
}

func onGoroutine(nc net.Conn) {
	r, w := bufio.NewReader(nc), bufio.NewWriterSize(nc, 16<<10)
	for {
		serve.Must(w.Write(values[serve.Must(r.ReadByte())]))
		if r.Buffered() == 0 {
			serve.Check(w.Flush())
		}
	}
}

func measure(server func(net.Conn)) micro.Values {
	ours, theirs := micro.Pair()
	server(ours)
	ask := func(value byte, depth, times int) float64 {
		requests, replies := bytes.Repeat([]byte{value}, depth), make([]byte, depth*len(values[value]))
		start := time.Now()
		for range times {
			serve.Must(theirs.Write(requests))
			serve.Must(io.ReadFull(theirs, replies))
		}
		return float64(time.Since(start)) / float64(depth*times)
	}
	return micro.Values{"256 KiB": ask(0, 1, 500), "512 B, pipelined": ask(1, 16, 2000)}
}
