// Command nbio serves the benchmark with github.com/lesismal/nbio.
package main

import (
	"bytes"
	"net"
	"runtime"
	"slices"

	"github.com/lesismal/nbio"
	"github.com/lesismal/nbio/logging"
	"github.com/reactor/reactor/bench/internal/serve"
)

func main() {
	serve.Init(serve.Echo, serve.Pipeline, serve.Batch, serve.Async, serve.Broadcast, serve.Stalled)
	logging.SetLevel(logging.LevelNone)
	if serve.Loops == 0 {
		serve.Loops = runtime.GOMAXPROCS(0) // the default, a quarter of the cores, is one loop on a small machine
	}
	ln := serve.Listen()
	e := nbio.NewEngine(nbio.Config{
		Network: "tcp",
		Addrs:   []string{serve.Addr},
		Listen:  func(string, string) (net.Listener, error) { return ln, nil },
		NPoller: serve.Loops,

		MaxConnReadTimesPerEventLoop: 1, // no read in vain after one that fills the buffer
	})
	var out []byte // shared by all connections, so Batch is for one loop only
	e.OnData(map[string]func(*nbio.Conn, []byte){
		serve.Echo:  func(c *nbio.Conn, data []byte) { c.Write(data) },
		serve.Async: func(c *nbio.Conn, data []byte) { go c.Write(bytes.Clone(data)) },
		serve.Pipeline: func(c *nbio.Conn, data []byte) {
			for request := range slices.Chunk(data, serve.Request) {
				c.Write(request)
			}
		},
		serve.Broadcast: broadcast,
		serve.Stalled:   broadcast,
		serve.Batch: func(c *nbio.Conn, data []byte) {
			out = serve.Gather(out[:0], data)
			c.Write(out)
		},
	}[serve.Mode])
	serve.Check(e.Start())
	serve.Ready(ln.Addr())
}

// These belong to the loop, so broadcast is for one loop and one publisher only.
var (
	members []*nbio.Conn
	partial []byte
)

func broadcast(c *nbio.Conn, data []byte) {
	switch c.Session() {
	case nil:
		if c.SetSession(data[0]); data[0] == serve.Member {
			serve.Shrink(uintptr(c.Hash())) // That is its descriptor.
			members = append(members, c)
		}
		c.Write(data)
	case byte(serve.Stranger):
		c.Write(data)
	default:
		for partial = append(partial, data...); len(partial) >= serve.Size; partial = partial[serve.Size:] {
			for _, member := range members {
				member.Write(partial[:serve.Size])
			}
		}
	}
}
