//go:build unix

package reactor_test

import (
	"bufio"
	"bytes"
	"context"
	"crypto/tls"
	"encoding/gob"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"net/netip"
	"os"
	"strings"
	"sync"
	"time"

	"github.com/reactor/reactor"
)

// A terminal is a client that stays connected.
type terminal struct {
	net.Conn
	in *bufio.Reader
}

// join connects, and waits for the server's first line.
func join(addr net.Addr) terminal {
	nc := must(net.Dial("tcp", addr.String()))
	c := terminal{nc, bufio.NewReader(nc)}
	c.line()
	return c
}

func (c terminal) line() string { return must(c.in.ReadString('\n')) }

func ExampleConn_Writev() {
	r := must(reactor.New())
	defer r.Shutdown(context.Background())

	a := must(r.Listen("tcp", "127.0.0.1:0", func(*reactor.Conn) reactor.Handler {
		return reactor.Handler{OnData: reactor.Frames(reactor.Lines, func(c *reactor.Conn, line []byte) error {
			// No other writer's bytes can come between the two.
			_, err := c.Writev(fmt.Appendf(nil, "%d:", len(line)), line)
			return err
		})}
	}))

	fmt.Println(talk(a.Addr(), "hello\n"))
	// Output: 5:hello
}

func ExampleConn_WriteShared() {
	r := must(reactor.New())
	defer r.Shutdown(context.Background())

	download := make([]byte, 32<<20) // It is never changed again.
	a := must(r.Listen("tcp", "127.0.0.1:0", func(c *reactor.Conn) reactor.Handler {
		c.WriteShared([]byte("here it comes\n"), download)
		return reactor.Handler{}
	}))

	for range 10 {
		defer join(a.Addr()).Close() // It reads no further.
	}
	fmt.Println(r.Stats().Memory>>20, "MiB for ten slow clients")
	// Output: 32 MiB for ten slow clients
}

func ExampleWithMemoryLimit() {
	r := must(reactor.New(reactor.WithMemoryLimit(1 << 20)))
	defer r.Shutdown(context.Background())

	ended := make(chan error, 1)
	a := must(r.Listen("tcp", "127.0.0.1:0", func(*reactor.Conn) reactor.Handler {
		return reactor.Handler{
			OnData:  reactor.Frames(reactor.Lines, func(*reactor.Conn, []byte) error { return nil }),
			OnClose: func(_ *reactor.Conn, err error) { ended <- err },
		}
	}))

	hog := must(net.Dial("tcp", a.Addr().String()))
	defer hog.Close()
	hog.Write(make([]byte, 2<<20)) // This line has no end.
	fmt.Println(errors.Is(<-ended, reactor.ErrMemoryLimit), r.Stats().Memory)
	// Output: true 0
}

// An HTTPS server hands a connection to a loop, with its TLS session.
// examples/push does this for WebSockets.
func ExampleAdoptable() {
	r := must(reactor.New())
	defer r.Shutdown(context.Background())

	srv := &http.Server{TLSConfig: serverTLS(), Handler: http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		nc, rw, err := http.NewResponseController(w).Hijack()
		if err != nil {
			http.Error(w, "cannot upgrade", http.StatusBadRequest)
			return
		}
		early, _ := rw.Peek(rw.Reader.Buffered())
		_, err = r.NextLoop().Adopt(nc, func(c *reactor.Conn) reactor.Handler {
			c.WriteString("HTTP/1.1 101 Switching Protocols\r\n\r\n")
			return echoSetup(c)
		}, reactor.WithInput(early))
		if err != nil {
			nc.Close() // Only now: after a success, this would end the session.
		}
	})}
	defer srv.Close()
	ln := must(net.Listen("tcp", "127.0.0.1:0"))
	go srv.ServeTLS(reactor.Adoptable(ln), "", "")

	client := must(tls.Dial("tcp", ln.Addr().String(), clientTLS()))
	defer client.Close()
	io.WriteString(client, "GET / HTTP/1.1\r\nHost: localhost\r\n\r\nhello")
	client.CloseWrite()
	fmt.Printf("%q\n", must(io.ReadAll(client)))
	// Output: "HTTP/1.1 101 Switching Protocols\r\n\r\nhello"
}

// A public HTTPS port behind a load balancer, with a limit on connections. Its handlers
// can move a connection to a loop, as under Adoptable.
func ExampleReactor_Listener() {
	r := must(reactor.New())
	defer r.Shutdown(context.Background())

	config := serverTLS()
	config.NextProtos = []string{"h2", "http/1.1"}
	ln := must(r.Listener(must(net.Listen("tcp", "127.0.0.1:0")),
		reactor.WithProxyProtocol(netip.MustParsePrefix("127.0.0.0/8")), reactor.WithTLS(config), reactor.WithMaxConns(100_000)))
	srv := &http.Server{ReadHeaderTimeout: 10 * time.Second, Handler: http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		fmt.Fprint(w, req.RemoteAddr, " asked for ", req.TLS.ServerName)
	})}
	defer srv.Close()
	go srv.Serve(ln) // The loops do the handshakes, so this is not ServeTLS.

	balancer := must(net.Dial("tcp", ln.Addr().String()))
	defer balancer.Close()
	io.WriteString(balancer, "PROXY TCP4 192.0.2.1 192.0.2.2 5000 443\r\n")
	client := tls.Client(balancer, clientTLS())
	io.WriteString(client, "GET / HTTP/1.1\r\nHost: localhost\r\n\r\n")
	io.Copy(os.Stdout, must(http.ReadResponse(bufio.NewReader(client), nil)).Body)
	// Output: 192.0.2.1:5000 asked for localhost
}

func ExampleConn_SetHandler() {
	r := must(reactor.New())
	defer r.Shutdown(context.Background())

	a := must(r.Listen("tcp", "127.0.0.1:0", func(*reactor.Conn) reactor.Handler {
		return reactor.Handler{OnData: reactor.Frames(reactor.Lines, func(c *reactor.Conn, line []byte) error {
			fmt.Fprintf(c, "switching to %q\n", line)
			c.SetHandler(echoHandler) // It gets what came behind the line.
			return nil
		})}
	}))

	fmt.Println(talk(a.Addr(), "echo\nraw bytes"))
	// Output:
	// switching to "echo"
	// raw bytes
}

func ExampleWithProxyProtocol() {
	r := must(reactor.New())
	defer r.Shutdown(context.Background())

	a := must(r.Listen("tcp", "127.0.0.1:0", func(c *reactor.Conn) reactor.Handler {
		fmt.Fprint(c, "hello, ", c.RemoteAddr())
		return reactor.Handler{}
	}, reactor.WithProxyProtocol(netip.MustParsePrefix("127.0.0.0/8")))) // the load balancers

	fmt.Println(talk(a.Addr(), "PROXY TCP4 192.0.2.1 192.0.2.2 5000 443\r\n"))
	// Output: hello, 192.0.2.1:5000
}

// A new connection gets short timeouts and small limits, which are raised after its login.
func ExampleConn_Await() {
	r := must(reactor.New())
	defer r.Shutdown(context.Background())

	lookUp := func(context.Context, string) (string, error) { return "ada", nil } // a database, say
	a := must(r.Listen("tcp", "127.0.0.1:0", func(*reactor.Conn) reactor.Handler {
		var user string
		return reactor.Handler{OnData: reactor.Frames(reactor.Lines, func(c *reactor.Conn, line []byte) error {
			if user != "" {
				_, err := fmt.Fprintf(c, "%s said %q\n", user, line)
				return err
			}
			token, found := string(line), "" // line expires when this callback returns.
			return c.Await(func(ctx context.Context) (err error) {
				ctx, cancel := context.WithTimeout(ctx, 5*time.Second) // The read timeout stands still meanwhile.
				defer cancel()
				found, err = lookUp(ctx, token)
				return err
			}, func(err error) error {
				if err != nil {
					c.WriteString("refused\n")
					return err
				}
				user = found
				return c.SetOptions(reactor.WithReadTimeout(time.Hour), reactor.WithCloseTimeout(time.Minute), reactor.WithInputLimit(1<<20))
			})
		})}
	}, reactor.WithReadTimeout(10*time.Second), reactor.WithCloseTimeout(time.Second), reactor.WithInputLimit(256)))

	fmt.Print(talk(a.Addr(), "a token\nhello\n"))
	// Output: ada said "hello"
}

func ExampleRelay() {
	r := must(reactor.New())
	defer r.Shutdown(context.Background())
	backend := must(r.Listen("tcp", "127.0.0.1:0", echoSetup))

	a := must(r.Listen("tcp", "127.0.0.1:0", func(client *reactor.Conn) reactor.Handler {
		server, err := client.Loop().Dial("tcp", backend.Addr().String(), func(server *reactor.Conn) reactor.Handler {
			return reactor.Relay(server, client)
		})
		if err != nil {
			client.Abort(err)
			return reactor.Handler{}
		}
		return reactor.Relay(client, server)
	}))

	fmt.Println(talk(a.Addr(), "there and back"))
	// Output: there and back
}

// A client that pipelines requests from many goroutines on one connection, and fails
// those in flight when it has to reconnect.
func ExampleConnector_Wait() {
	r := must(reactor.New())
	defer r.Shutdown(context.Background())
	backend := must(r.Listen("tcp", "127.0.0.1:0", func(*reactor.Conn) reactor.Handler {
		return reactor.Handler{OnData: reactor.Frames(reactor.Lines, func(c *reactor.Conn, line []byte) error {
			if string(line) == "hang up" {
				return c.Close()
			}
			_, err := fmt.Fprintln(c, len(line))
			return err
		})}
	}))

	var mu sync.Mutex
	var inFlight []chan string // in the order of the requests
	k := must(r.NextLoop().Connect("tcp", backend.Addr().String(), func(*reactor.Conn) reactor.Handler {
		return reactor.Handler{
			OnData: reactor.Frames(reactor.Lines, func(_ *reactor.Conn, line []byte) error {
				mu.Lock()
				defer mu.Unlock()
				if len(inFlight) == 0 {
					return errors.New("a reply to no request")
				}
				inFlight[0] <- string(line)
				inFlight = inFlight[1:]
				return nil
			}),
			OnClose: func(*reactor.Conn, error) {
				mu.Lock()
				defer mu.Unlock()
				for _, reply := range inFlight {
					close(reply)
				}
				inFlight = nil
			},
		}
	}))
	defer k.Close()

	ask := func(ctx context.Context, request string) (string, error) {
		c, err := k.Wait(ctx)
		if err != nil {
			return "", err
		}
		reply := make(chan string, 1)
		mu.Lock() // Write never blocks, so a lock may be held around it.
		if _, err = c.WriteString(request + "\n"); err == nil {
			inFlight = append(inFlight, reply)
		}
		if mu.Unlock(); err != nil {
			return "", err
		}
		select {
		case text, ok := <-reply:
			if !ok {
				return "", errors.New("the connection was lost")
			}
			return text, nil
		case <-ctx.Done():
			return "", ctx.Err()
		}
	}

	for _, request := range []string{"one", "hang up", "three"} {
		text, err := ask(context.Background(), request)
		fmt.Printf("%q %v\n", text, err)
	}
	// Output:
	// "3" <nil>
	// "" the connection was lost
	// "5" <nil>
}

// A graceful stop, in which a client's last request still reaches the backend.
func ExampleReactor_Drain() {
	elsewhere := must(reactor.New())
	defer elsewhere.Shutdown(context.Background())
	backend := must(elsewhere.Listen("tcp", "127.0.0.1:0", echoSetup))

	r := must(reactor.New())
	a := must(r.Listen("tcp", "127.0.0.1:0", func(c *reactor.Conn) reactor.Handler {
		c.WriteString("welcome\n")
		return reactor.Handler{OnShutdown: func(client *reactor.Conn) error {
			// During Shutdown, this Dial would be refused.
			server, err := client.Loop().Dial("tcp", backend.Addr().String(), func(server *reactor.Conn) reactor.Handler {
				return reactor.Relay(server, client)
			})
			if err != nil {
				return err
			}
			server.WriteString("from the backend\n")
			return server.CloseWrite()
		}}
	}))
	client := join(a.Addr())
	go func() {
		fmt.Print(client.line())
		client.Close()
	}()

	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	fmt.Println(r.Drain(ctx), r.Shutdown(ctx))
	// Output:
	// from the backend
	// <nil> <nil>
}

func ExampleReactor_Conns() {
	r := must(reactor.New())
	defer r.Shutdown(context.Background())
	a := must(r.Listen("tcp", "127.0.0.1:0", func(c *reactor.Conn) reactor.Handler {
		c.WriteString("welcome\n")
		return reactor.Handler{}
	}))
	defer join(a.Addr()).Close()

	for c := range r.Conns() {
		fmt.Println("kicking one that was sent", c.Stats().BytesOut, "bytes")
		c.Abort(errors.New("kicked"))
	}
	// Output: kicking one that was sent 8 bytes
}

func ExamplePanicError() {
	r := must(reactor.New(reactor.WithLogger(slog.New(slog.DiscardHandler))))
	a := must(r.Listen("tcp", "127.0.0.1:0", func(c *reactor.Conn) reactor.Handler {
		c.WriteString("welcome\n")
		return reactor.Handler{
			OnShutdown: func(*reactor.Conn) error { panic("a bug") },
			OnClose: func(_ *reactor.Conn, err error) {
				if p, ok := errors.AsType[*reactor.PanicError](err); ok {
					fmt.Println(p.Value) // p.Stack says where.
				}
			},
		}
	}))
	defer join(a.Addr()).Close()
	r.Shutdown(context.Background())
	// Output: a bug
}

// A reply that comes after the callback leaves from the address to which the request was sent.
func ExamplePacketConn_WriteFrom() {
	r := must(reactor.New())
	defer r.Shutdown(context.Background())

	pc := must(r.ListenPacket("udp", "127.0.0.1:0", func(pc *reactor.PacketConn, p reactor.Packet) {
		go pc.WriteFrom([]byte("later"), p.To.Addr(), p.From)
	}))

	client := must(net.Dial("udp", pc.LocalAddr().String()))
	defer client.Close()
	io.WriteString(client, "hello")
	buf := make([]byte, 16)
	fmt.Printf("%q\n", buf[:must(client.Read(buf))])
	// Output: "later"
}

// A socket is handed on, with the datagram that waits in it. The successor would be
// another process, which gets the file through exec.Cmd.ExtraFiles.
func ExampleLoop_AdoptPacket() {
	old := must(reactor.New())
	pc := must(old.ListenPacket("udp", "127.0.0.1:0", func(*reactor.PacketConn, reactor.Packet) {}))
	f := must(pc.File())
	defer f.Close()
	old.Shutdown(context.Background())

	client := must(net.Dial("udp", pc.LocalAddr().String()))
	defer client.Close()
	io.WriteString(client, "sent meanwhile")

	successor := must(reactor.NewLoop())
	must(successor.AdoptPacket(must(net.FilePacketConn(f)).(*net.UDPConn), func(_ *reactor.PacketConn, p reactor.Packet) {
		fmt.Printf("%q\n", p.Data)
		successor.Quit()
	}))
	successor.Run()
	// Output: "sent meanwhile"
}

// Each client may send 1 MB a second. examples/proxy does this to a Relay.
func ExampleConn_PaceReads() {
	r := must(reactor.New())
	defer r.Shutdown(context.Background())

	const timePerByte, burst = time.Microsecond, 10 * time.Millisecond
	a := must(r.Listen("tcp", "127.0.0.1:0", func(c *reactor.Conn) reactor.Handler {
		paidUntil := time.Now() // This is the whole state of a token bucket.
		c.PaceReads(func(n int) time.Duration {
			if full := time.Now().Add(-burst); paidUntil.Before(full) {
				paidUntil = full
			}
			paidUntil = paidUntil.Add(time.Duration(n) * timePerByte)
			return time.Until(paidUntil)
		})
		return echoHandler
	}))

	start := time.Now()
	echoed := talk(a.Addr(), strings.Repeat("x", 100_000))
	fmt.Println(len(echoed), time.Since(start) >= 100*time.Millisecond)
	// Output: 100000 true
}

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
