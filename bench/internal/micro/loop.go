package micro

import (
	"net"

	"github.com/reactor/reactor"
	"github.com/reactor/reactor/bench/internal/serve"
)

// Loop returns a loop that is running.
func Loop() *reactor.Loop { return serve.Must(reactor.New(reactor.WithLoops(0))).BaseLoop() }

// Pair returns the two ends of a TCP connection.
func Pair() (ours, theirs *net.TCPConn) {
	ln := serve.Listen()
	defer ln.Close()
	dialled := serve.Must(net.Dial("tcp", ln.Addr().String()))
	return serve.Must(ln.Accept()).(*net.TCPConn), dialled.(*net.TCPConn)
}

// Adopt moves nc to l, with no callbacks.
func Adopt(l *reactor.Loop, nc net.Conn) *reactor.Conn {
	return serve.Must(l.Adopt(nc, func(*reactor.Conn) reactor.Handler { return reactor.Handler{} }))
}

// Clones returns n connections on l that all use nc's socket, so that they need one peer.
func Clones(l *reactor.Loop, nc *net.TCPConn, n int) []*reactor.Conn {
	file, conns := serve.Must(nc.File()), make([]*reactor.Conn, n)
	defer file.Close()
	for i := range conns {
		conns[i] = Adopt(l, serve.Must(net.FileConn(file)))
	}
	return conns
}

// OnLoop runs f on l, and returns when l has also finished the turn after that.
func OnLoop(l *reactor.Loop, f func()) {
	done := make(chan struct{})
	serve.Check(l.QueueInLoop(func() {
		f()
		serve.Check(l.QueueInLoop(func() { close(done) }))
	}))
	<-done
}
