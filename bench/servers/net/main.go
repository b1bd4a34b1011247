// Command net serves the benchmark with package net and a goroutine per connection.
package main

import (
	"bufio"
	"bytes"
	"crypto/tls"
	"io"
	"net"
	"slices"
	"sync"

	"github.com/reactor/reactor/bench/internal/serve"
)

func main() {
	serve.Init(serve.Echo, serve.Pipeline, serve.Batch, serve.Async, serve.Busy, serve.TLS, serve.UDP,
		serve.Go, serve.Framed, serve.Relay, serve.Sum, serve.Broadcast, serve.Stalled)
	if serve.Mode == serve.UDP {
		packets()
	}
	ln := serve.Listen()
	if serve.Mode == serve.TLS {
		ln = tls.NewListener(ln, serve.TLSConfig())
	}
	go serve.Ready(ln.Addr())
	handle := stream // In mode Go too: a handler with a goroutine of its own simply blocks.
	switch serve.Mode {
	case serve.Framed:
		handle = frames
	case serve.Relay:
		handle = relay
	case serve.Sum:
		handle = sum
	case serve.Broadcast, serve.Stalled:
		handle = introduce
	}
	for {
		go handle(serve.Must(ln.Accept()))
	}
}

func stream(c net.Conn) {
	defer c.Close()
	buf := make([]byte, serve.Size) // the least that takes a message in one read
	var out []byte
	for {
		n, err := c.Read(buf)
		if err != nil {
			return
		}
		switch data := buf[:n]; serve.Mode {
		case serve.Pipeline:
			for request := range slices.Chunk(data, serve.Request) {
				c.Write(request)
			}
		case serve.Batch:
			out = serve.Gather(out[:0], data)
			c.Write(out)
		case serve.Async:
			go c.Write(bytes.Clone(data))
		case serve.Busy:
			serve.Work()
			c.Write(data)
		default:
			c.Write(data)
		}
	}
}

func frames(c net.Conn) {
	defer c.Close()
	for in := bufio.NewReaderSize(c, serve.Size); serve.EchoFrame(c, in) == nil; {
	}
}

func packets() {
	c := serve.Must(net.ListenPacket("udp", serve.Addr)).(*net.UDPConn)
	go serve.Ready(c.LocalAddr())
	buf := make([]byte, 64<<10)
	for {
		n, from, err := c.ReadFromUDPAddrPort(buf)
		serve.Check(err)
		c.WriteToUDPAddrPort(buf[:n], from)
	}
}

// relay splices, as io.Copy does between TCP connections.
func relay(client net.Conn) {
	defer client.Close()
	server := serve.Must((&net.Dialer{KeepAlive: -1}).Dial("tcp", serve.Backend))
	defer server.Close()
	pass := func(dst, src net.Conn) {
		io.Copy(dst, src)
		dst.(*net.TCPConn).CloseWrite()
	}
	var back sync.WaitGroup
	back.Go(func() { pass(client, server) })
	pass(server, client)
	back.Wait()
}

func sum(c net.Conn) {
	defer c.Close()
	for buf := make([]byte, serve.Size); ; {
		if _, err := io.ReadFull(c, buf); err != nil {
			return
		}
		c.Write(serve.Checksum(nil, buf))
	}
}

var members serve.Members[chan []byte]

func introduce(c net.Conn) {
	kind := make([]byte, 1)
	if _, err := c.Read(kind); err != nil || kind[0] != serve.Member {
		c.Write(kind)
		stream(c)
		return
	}
	serve.Must(c.(*net.TCPConn).SyscallConn()).Control(serve.Shrink)
	queue := make(chan []byte, 64)
	members.Add(queue)
	first := len(members.All()) == 1 // The next member joins as soon as this one has its answer.
	c.Write(kind)
	go deliver(c, queue)
	if !first {
		return // Only the first member publishes, so the others need no second goroutine.
	}
	for in := bufio.NewReaderSize(c, 64<<10); ; {
		message := make([]byte, serve.Size)
		if _, err := io.ReadFull(in, message); err != nil {
			return
		}
		for _, member := range members.All() {
			member <- message
		}
	}
}

// deliver drains a member's queue into one write.
func deliver(c net.Conn, queue chan []byte) {
	var batch, unsent net.Buffers
	for message := range queue {
		if len(queue) == 0 {
			c.Write(message)
			continue
		}
		for batch = append(batch[:0], message); len(queue) > 0; {
			batch = append(batch, <-queue)
		}
		unsent = batch
		unsent.WriteTo(c)
	}
}
