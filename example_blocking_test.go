//go:build unix

package reactor_test

import (
	"bufio"
	"bytes"
	"context"
	"encoding/gob"
	"encoding/json"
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

// A json.Decoder reads ahead into a buffer of its own, where the connection cannot see the next
// request. So it gets one request at a time, and all three pipelined requests are answered.
func ExampleBlocking_json() {
	r := must(reactor.New())
	defer r.Shutdown(context.Background())

	a := must(r.Listen("tcp", "127.0.0.1:0", func(*reactor.Conn) reactor.Handler {
		return reactor.Handler{OnData: reactor.Blocking(func(_ context.Context, c *reactor.Conn, in *bufio.Reader) error {
			line, err := in.ReadBytes('\n') // A json.Encoder ends each value with a newline.
			if err != nil {
				return err
			}
			var terms [2]int
			if err := json.NewDecoder(bytes.NewReader(line)).Decode(&terms); err != nil {
				return err
			}
			return json.NewEncoder(c).Encode(terms[0] + terms[1])
		})}
	}))

	fmt.Print(talk(a.Addr(), "[1, 2]\n[30, 40]\n[500, 600]\n"))
	// Output:
	// 3
	// 70
	// 1100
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
