// Command reactor serves the benchmark with this project's library, on default
// options but for the number of loops.
package main

import (
	"bytes"

	"github.com/reactor/reactor"
	"github.com/reactor/reactor/bench/internal/serve"
)

func main() {
	serve.Init(serve.Echo, serve.Pipeline, serve.Batch, serve.Async, serve.Busy, serve.TLS, serve.UDP)
	var opts []reactor.Option
	switch {
	case serve.Loops == 1:
		opts = append(opts, reactor.WithLoops(0)) // the base loop accepts and serves
	case serve.Loops > 1:
		opts = append(opts, reactor.WithLoops(serve.Loops))
	}
	r := serve.Must(reactor.New(opts...))

	h := reactor.Handler{OnData: echo}
	var socket []reactor.SocketOption
	switch serve.Mode {
	case serve.Pipeline, serve.Batch: // batching is the library's job, so both are one handler
		h.OnData = pipeline
	case serve.Async:
		h.OnData = async
	case serve.Busy:
		h.OnData = busy
	case serve.TLS:
		socket = append(socket, reactor.WithTLS(serve.TLSConfig()))
	case serve.UDP:
		serve.Ready(serve.Must(r.ListenPacket("udp", serve.Addr, packet)).LocalAddr())
	}
	setup := func(*reactor.Conn) reactor.Handler { return h }
	serve.Ready(serve.Must(r.Listen("tcp", serve.Addr, setup, socket...)).Addr())
}

func echo(c *reactor.Conn, in *reactor.Buffer) error {
	data, _ := in.Next(in.Len())
	_, err := c.Write(data)
	return err
}

func pipeline(c *reactor.Conn, in *reactor.Buffer) error {
	for {
		request, ok := in.Next(serve.Request)
		if !ok {
			return nil
		}
		if _, err := c.Write(request); err != nil {
			return err
		}
	}
}

func async(c *reactor.Conn, in *reactor.Buffer) error {
	data, _ := in.Next(in.Len())
	go c.Write(bytes.Clone(data))
	return nil
}

func busy(c *reactor.Conn, in *reactor.Buffer) error {
	serve.Work()
	return echo(c, in)
}

func packet(pc *reactor.PacketConn, p reactor.Packet) {
	pc.WriteTo(p.Data, p.From)
}
