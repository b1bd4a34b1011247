package main

import (
	"bufio"
	"bytes"
	"io"
	"net"
	"time"

	"github.com/reactor/reactor"
	"github.com/reactor/reactor/bench/internal/serve"
)

// A request is an index of stored.
var stored = [][]byte{make([]byte, 256<<10), make([]byte, 512)}

// repliesSides measure a server that answers each one-byte request with a stored value.
// The times include the client, which runs in the same process.
var repliesSides = sides{
	"reactor": func() values { return askForValues(replyOnLoop) },
	"net":     func() values { return askForValues(func(nc net.Conn) { go replyOnGoroutine(nc) }) },
}

func replyOnLoop(nc net.Conn) {
	serve.Must(runningLoop().Adopt(nc, func(*reactor.Conn) reactor.Handler {
		return reactor.Handler{OnData: func(c *reactor.Conn, in *reactor.Buffer) error {
			requests, _ := in.Next(in.Len())
			for _, i := range requests {
				if i == 0 {
					serve.Must(c.Write(stored[i]))
				} else {
					serve.Must(c.WriteShared(stored[i]))
				}
			}
			return nil
		}}
	}))
}

func replyOnGoroutine(nc net.Conn) {
	r, w := bufio.NewReader(nc), bufio.NewWriterSize(nc, 16<<10)
	for {
		serve.Must(w.Write(stored[serve.Must(r.ReadByte())]))
		if r.Buffered() == 0 {
			serve.Check(w.Flush())
		}
	}
}

func askForValues(server func(net.Conn)) values {
	ours, theirs := pair()
	server(ours)
	ask := func(value byte, depth, times int) float64 {
		requests, replies := bytes.Repeat([]byte{value}, depth), make([]byte, depth*len(stored[value]))
		start := time.Now()
		for range times {
			serve.Must(theirs.Write(requests))
			serve.Must(io.ReadFull(theirs, replies))
		}
		return per(time.Since(start), depth*times)
	}
	return values{"256 KiB": ask(0, 1, 500), "512 B, pipelined": ask(1, 16, 2000)}
}
