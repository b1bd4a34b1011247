package interop

import (
	"net"
	"testing"

	"github.com/reactor/reactor"
	"golang.org/x/net/nettest"
)

func TestPipePassesNettest(t *testing.T) {
	nettest.TestConn(t, func() (a, b net.Conn, stop func(), err error) {
		a, b, err = reactor.Pipe()
		return a, b, func() { a.Close(); b.Close() }, err
	})
}
