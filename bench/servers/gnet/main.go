// Command gnet serves the benchmark with github.com/panjf2000/gnet.
package main

import (
	"bytes"
	"net"

	"github.com/panjf2000/gnet/v2"
	"github.com/panjf2000/gnet/v2/pkg/logging"
	"github.com/reactor/reactor/bench/internal/serve"
	"golang.org/x/sys/unix"
)

func main() {
	serve.Init(serve.Echo, serve.Pipeline, serve.Batch, serve.Async, serve.UDP, serve.Go, serve.Broadcast, serve.Stalled)
	network, s := "tcp", &server{traffic: echo}
	switch serve.Mode {
	case serve.Pipeline:
		s.traffic = pipeline
	case serve.Batch:
		s.traffic = batch
	case serve.Async, serve.Go:
		s.traffic = async
	case serve.Broadcast, serve.Stalled:
		s.traffic = broadcast
	case serve.UDP:
		network = "udp"
	}
	serve.Check(gnet.Run(s, network+"://"+serve.Addr,
		gnet.WithMulticore(serve.Loops == 0),
		gnet.WithNumEventLoop(serve.Loops),
		gnet.WithReusePort(serve.Loops == 1), // the loop accepts for itself, with no hand-over
		gnet.WithTCPNoDelay(gnet.TCPNoDelay),
		gnet.WithLogger(quiet{logging.GetDefaultLogger()})))
}

type server struct {
	gnet.BuiltinEventEngine
	traffic func(gnet.Conn)
}

func (*server) OnBoot(e gnet.Engine) gnet.Action {
	fd := serve.Must(e.Dup())
	defer unix.Close(fd)
	sa := serve.Must(unix.Getsockname(fd)).(*unix.SockaddrInet4)
	go serve.Ready(&net.TCPAddr{IP: sa.Addr[:], Port: sa.Port})
	return gnet.None
}

func (s *server) OnTraffic(c gnet.Conn) gnet.Action {
	s.traffic(c)
	return gnet.None
}

func echo(c gnet.Conn) {
	data, _ := c.Next(-1) // the loop's own buffer, not a copy
	c.Write(data)
}

func pipeline(c gnet.Conn) {
	for c.InboundBuffered() >= serve.Request {
		request, _ := c.Next(serve.Request)
		c.Write(request)
	}
}

func batch(c gnet.Conn) {
	out := gathered[:0]
	for c.InboundBuffered() >= serve.Request {
		request, _ := c.Next(serve.Request)
		out = append(out, request...)
	}
	c.Write(out)
}

// gathered is shared by all connections, so batch is for one loop only.
var gathered [64 << 10]byte

func async(c gnet.Conn) {
	data, _ := c.Next(-1)
	go c.AsyncWrite(bytes.Clone(data), nil)
}

// members belong to the loop, so broadcast is for one loop only.
var members []gnet.Conn

func broadcast(c gnet.Conn) {
	if c.Context() == nil {
		kind, _ := c.Next(1)
		if c.SetContext(kind[0]); kind[0] == serve.Member {
			serve.Shrink(uintptr(c.Fd()))
			members = append(members, c)
		}
		c.Write(kind)
	}
	if c.Context() == byte(serve.Stranger) && c.InboundBuffered() > 0 {
		echo(c)
	}
	for c.InboundBuffered() >= serve.Size {
		message, _ := c.Next(serve.Size)
		for _, member := range members {
			member.Write(message)
		}
	}
}

// quiet drops everything below an error.
type quiet struct{ logging.Logger }

func (quiet) Debugf(string, ...any) {}
func (quiet) Infof(string, ...any)  {}
func (quiet) Warnf(string, ...any)  {}
