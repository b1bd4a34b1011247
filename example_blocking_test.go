//go:build unix

package reactor_test

import (
	"bufio"
	"context"
	"encoding/gob"
	"fmt"
	"io"
	"net"

	"github.com/reactor/reactor"
)

// The server adds up numbers that come as gobs. Between requests, a connection has
// its decoder but no goroutine.
func ExampleBlocking() {
	r := must(reactor.New())
	defer r.Shutdown(context.Background())

	a := must(r.Listen("tcp", "127.0.0.1:0", func(c *reactor.Conn) reactor.Handler {
		var requests *gob.Decoder
		replies := gob.NewEncoder(c)
		return reactor.Handler{OnData: reactor.Blocking(func(_ context.Context, _ *reactor.Conn, in *bufio.Reader) error {
			if requests == nil {
				requests = gob.NewDecoder(in) // Every call for this connection gets the same reader.
			}
			var terms [2]int
			if err := requests.Decode(&terms); err != nil {
				return err
			}
			return replies.Encode(terms[0] + terms[1])
		})}
	}))

	client := must(net.Dial("tcp", a.Addr().String()))
	defer client.Close()
	requests, replies := gob.NewEncoder(client), gob.NewDecoder(client)
	for _, terms := range [][2]int{{1, 2}, {30, 40}} {
		var sum int
		requests.Encode(terms)
		replies.Decode(&sum)
		fmt.Println(sum)
	}
	// Output:
	// 3
	// 70
}

// A handler is tested without opening a port. For a test with fake time, see docs/testing.md.
func ExamplePipe() {
	r := must(reactor.New())
	defer r.Shutdown(context.Background())

	client, server, err := reactor.Pipe()
	if err != nil {
		panic(err)
	}
	defer client.Close()
	must(r.NextLoop().Adopt(server, func(*reactor.Conn) reactor.Handler {
		return reactor.Handler{OnData: reactor.Frames(reactor.Lines, func(c *reactor.Conn, name []byte) error {
			_, err := fmt.Fprintf(c, "hello, %s\n", name)
			return err
		})}
	}))

	io.WriteString(client, "Ada\n")
	fmt.Print(must(bufio.NewReader(client).ReadString('\n')))
	// Output: hello, Ada
}
