// Command reactor serves the benchmark with this project's library, on default
// options but for the number of loops.
package main

import (
	"bufio"
	"bytes"
	"context"
	"flag"
	"time"

	"github.com/reactor/reactor"
	"github.com/reactor/reactor/bench/internal/serve"
)

func main() {
	noPolling := flag.Bool("no-polling", false, "use WithBusyPoll(0)")
	serve.Init(serve.Echo, serve.Pipeline, serve.Batch, serve.Async, serve.Busy, serve.TLS, serve.UDP,
		serve.Timed, serve.Go, serve.Await, serve.Framed, serve.Relay, serve.Broadcast, serve.Stalled)
	var opts []reactor.Option
	if *noPolling {
		opts = append(opts, reactor.WithBusyPoll(0))
	}
	switch {
	case serve.Loops == 1:
		opts = append(opts, reactor.WithLoops(0)) // the base loop accepts and serves
	case serve.Loops > 1:
		opts = append(opts, reactor.WithLoops(serve.Loops))
	}
	r := serve.Must(reactor.New(opts...))

	h := reactor.Handler{OnData: echo}
	setup := func(*reactor.Conn) reactor.Handler { return h }
	var socket []reactor.SocketOption
	switch serve.Mode {
	case serve.Pipeline, serve.Batch: // batching is the library's job, so both are one handler
		h.OnData = pipeline
	case serve.Async:
		h.OnData = async
	case serve.Busy:
		h.OnData = busy
	case serve.Go:
		h.OnData = slowWork
	case serve.Await:
		h.OnData = await
	case serve.Framed:
		h.OnData = reactor.Blocking(func(_ context.Context, c *reactor.Conn, r *bufio.Reader) error { return serve.EchoFrame(c, r) })
	case serve.Relay:
		setup = relay
	case serve.Broadcast, serve.Stalled:
		h.OnData = introduce
	case serve.Timed:
		socket = append(socket, reactor.WithIdleTimeout(time.Hour), reactor.WithReadTimeout(time.Hour))
	case serve.TLS:
		socket = append(socket, reactor.WithTLS(serve.TLSConfig()))
	case serve.UDP:
		serve.Ready(serve.Must(r.ListenPacket("udp", serve.Addr, packet)).LocalAddr())
	}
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

func slowWork(c *reactor.Conn, in *reactor.Buffer) error {
	data, _ := in.Next(in.Len())
	return c.Go(data, func(_ context.Context, request []byte, reply *reactor.Buffer) error {
		_, err := reply.Write(request)
		return err
	})
}

func await(c *reactor.Conn, in *reactor.Buffer) error {
	data, _ := in.Next(in.Len())
	request := bytes.Clone(data)
	return c.Await(func(context.Context) error { return nil }, func(error) error {
		_, err := c.Write(request)
		return err
	})
}

func relay(client *reactor.Conn) reactor.Handler {
	// As for package net, no option of keep-alive is set for each connection.
	server := serve.Must(client.Loop().Dial("tcp", serve.Backend, func(server *reactor.Conn) reactor.Handler {
		return reactor.Relay(server, client)
	}, reactor.WithKeepAlive(0)))
	return reactor.Relay(client, server)
}

var members reactor.Group

func introduce(c *reactor.Conn, in *reactor.Buffer) error {
	kind, _ := in.Next(1)
	var h reactor.Handler
	if c.Write(kind); kind[0] == serve.Member {
		if serve.Mode == serve.Stalled {
			c.Control(serve.Shrink)
		}
		members.Add(c)
		h.OnData = publish
	} else { // A stranger's answers go through a group of its own, which takes turns with the other.
		own := new(reactor.Group)
		own.Add(c)
		h.OnData = func(_ *reactor.Conn, in *reactor.Buffer) error {
			_, err := in.WriteTo(own)
			return err
		}
	}
	c.SetHandler(h)
	return nil
}

var publish = reactor.Frames(func(in *reactor.Buffer) ([]byte, bool, error) {
	message, ok := in.Next(serve.Size)
	return message, ok, nil
}, func(_ *reactor.Conn, message []byte) error {
	_, err := members.Write(message)
	return err
})
