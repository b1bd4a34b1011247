// Command net serves the benchmark with package net and a goroutine per connection.
package main

import (
	"bytes"
	"crypto/tls"
	"net"
	"slices"

	"github.com/reactor/reactor/bench/internal/serve"
)

func main() {
	serve.Init(serve.Echo, serve.Pipeline, serve.Batch, serve.Async, serve.Busy, serve.TLS, serve.UDP)
	if serve.Mode == serve.UDP {
		packets()
	}
	ln := serve.Listen()
	if serve.Mode == serve.TLS {
		ln = tls.NewListener(ln, serve.TLSConfig())
	}
	go serve.Ready(ln.Addr())
	for {
		go stream(serve.Must(ln.Accept()))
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
