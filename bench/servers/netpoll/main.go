// Command netpoll serves the benchmark with github.com/cloudwego/netpoll.
//
// Handlers run on the library's goroutine pool. Config.Runner could run them on
// the poller, but a Flush into a full socket would then wait for itself.
package main

import (
	"context"
	"encoding/binary"
	"io"
	"sync"

	"github.com/cloudwego/netpoll"
	"github.com/reactor/reactor/bench/internal/serve"
)

func main() {
	serve.Init(serve.Echo, serve.Pipeline, serve.Batch, serve.Async, serve.Framed)
	config := netpoll.Config{PollerNum: serve.Loops, LoggerOutput: io.Discard}
	if serve.Size > 8<<10 {
		config.BufferSize = 2 * serve.Size // a message in one node, which Next need not copy
	}
	serve.Check(netpoll.Configure(config))

	handler := map[string]netpoll.OnRequest{serve.Echo: echo, serve.Pipeline: pipeline, serve.Batch: batch, serve.Async: async, serve.Framed: frame}
	var opts []netpoll.Option
	if serve.Mode == serve.Async {
		opts = append(opts, netpoll.WithOnPrepare(func(netpoll.Connection) context.Context {
			return context.WithValue(context.Background(), writeLock{}, new(sync.Mutex))
		}))
	}
	loop := serve.Must(netpoll.NewEventLoop(handler[serve.Mode], opts...))
	ln := serve.Listen()
	go serve.Ready(ln.Addr())
	serve.Check(loop.Serve(ln))
}

func echo(_ context.Context, c netpoll.Connection) error {
	r, w := c.Reader(), c.Writer()
	defer r.Release()
	data, _ := r.Next(r.Len())
	w.WriteBinary(data) // refers to a large slice, and copies a small one
	return w.Flush()
}

func frame(_ context.Context, c netpoll.Connection) error {
	r, w := c.Reader(), c.Writer()
	defer r.Release()
	header, err := r.Peek(4)
	if err != nil {
		return err
	}
	message, err := r.Next(4 + int(binary.BigEndian.Uint32(header)))
	if err != nil {
		return err
	}
	w.WriteBinary(message)
	return w.Flush()
}

func pipeline(_ context.Context, c netpoll.Connection) error {
	defer c.Reader().Release()
	for c.Reader().Len() > 0 && reply(c) {
		c.Writer().Flush()
	}
	return nil
}

func batch(_ context.Context, c netpoll.Connection) error {
	defer c.Reader().Release()
	for c.Reader().Len() > 0 && reply(c) {
	}
	return c.Writer().Flush()
}

// reply answers one request without flushing.
func reply(c netpoll.Connection) bool {
	request, err := c.Reader().Next(serve.Request)
	c.Writer().WriteBinary(request)
	return err == nil
}

// writeLock keys a connection's mutex: netpoll refuses a Write while the last has yet to return.
type writeLock struct{}

func async(ctx context.Context, c netpoll.Connection) error {
	r, mu := c.Reader(), ctx.Value(writeLock{}).(*sync.Mutex)
	data, _ := r.ReadBinary(r.Len())
	go func() {
		mu.Lock()
		defer mu.Unlock()
		c.Write(data)
	}()
	return r.Release()
}
