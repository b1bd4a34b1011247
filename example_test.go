//go:build unix

package reactor_test

import (
	"bytes"
	"context"
	"crypto/tls"
	"encoding/binary"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"strings"
	"syscall"
	"time"

	"github.com/reactor/reactor"
)

// talk is a client: it sends text, half-closes, and returns all that comes back.
func talk(addr net.Addr, text string) string {
	nc := must(net.Dial("tcp", addr.String()))
	defer nc.Close()
	io.WriteString(nc, text)
	nc.(*net.TCPConn).CloseWrite()
	return string(must(io.ReadAll(nc)))
}

func echoSetup(*reactor.Conn) reactor.Handler { return echoHandler }

// An echo server. In these examples, must panics on an error, and talk is a
// client that sends its text and returns all that comes back.
func Example() {
	r := must(reactor.New())
	defer r.Shutdown(context.Background())

	a := must(r.Listen("tcp", "127.0.0.1:0", func(*reactor.Conn) reactor.Handler {
		return reactor.Handler{OnData: func(c *reactor.Conn, in *reactor.Buffer) error {
			_, err := in.WriteTo(c)
			return err
		}}
	}))

	fmt.Println(talk(a.Addr(), "hello"))
	// Output: hello
}

func ExampleFrames() {
	r := must(reactor.New())
	defer r.Shutdown(context.Background())

	a := must(r.Listen("tcp", "127.0.0.1:0", func(*reactor.Conn) reactor.Handler {
		count := 0 // this connection's own, so it needs no lock
		return reactor.Handler{OnData: reactor.Frames(reactor.Lines, func(c *reactor.Conn, line []byte) error {
			count++
			_, err := fmt.Fprintf(c, "%d: %q\n", count, line)
			return err
		})}
	}))

	fmt.Print(talk(a.Addr(), "one\r\ntwo\nhalf a li"))
	// Output:
	// 1: "one"
	// 2: "two"
}

func ExampleLengthPrefixed() {
	var b reactor.Buffer
	b.WriteString("hello")
	b.Prepend(binary.BigEndian.AppendUint32(nil, uint32(b.Len())))
	b.WriteString("\xff\xff\xff\xff")

	split := reactor.LengthPrefixed(1024)
	frame, _, _ := split(&b)
	fmt.Printf("%q\n", frame)
	_, _, err := split(&b)
	fmt.Println(err)
	// Output:
	// "hello"
	// reactor: input limit exceeded: a frame of 4294967295 bytes, over 1024
}

func ExampleBuffer() {
	var b reactor.Buffer
	b.WriteString("SIZE 5\r\nhel")
	line, _ := b.Line()
	fmt.Printf("%q\n", line)

	_, ok := b.Next(5) // all or nothing
	fmt.Println(ok, b.Len())

	b.WriteString("lo")
	body, _ := b.Next(5)
	fmt.Printf("%q\n", body)
	// Output:
	// "SIZE 5"
	// false 3
	// "hello"
}

func ExampleNewLoop() {
	l := must(reactor.NewLoop())
	l.QueueInLoop(func() {
		l.QueueInLoop(func() { fmt.Println("next turn"); l.Quit() })
		l.RunInLoop(func() { fmt.Println("at once") })
	})
	fmt.Println(l.Run())
	// Output:
	// at once
	// next turn
	// <nil>
}

func ExampleLoop_Every() {
	l := must(reactor.NewLoop())
	beats := 0
	var ticker *reactor.Timer
	ticker = l.Every(time.Millisecond, func() {
		beats++
		fmt.Println("beat", beats)
		if beats == 2 {
			ticker.Stop()
			l.AfterFunc(5*time.Millisecond, l.Quit)
		}
	})
	l.Run()
	// Output:
	// beat 1
	// beat 2
}

func ExampleLoop_Watch() {
	var pipe [2]int
	syscall.Pipe(pipe[:])
	defer syscall.Close(pipe[0])
	defer syscall.Close(pipe[1])
	syscall.SetNonblock(pipe[0], true)

	l := must(reactor.NewLoop())
	ch := must(l.Watch(pipe[0], reactor.Readable, func(ready reactor.Events) {
		buf := make([]byte, 16)
		n := must(syscall.Read(pipe[0], buf))
		fmt.Printf("%v %q\n", ready, buf[:n])
		l.Quit()
	}))
	defer ch.Close() // before its descriptor

	syscall.Write(pipe[1], []byte("hello"))
	l.Run()
	// Output: Readable "hello"
}

func ExampleReactor_Shutdown() {
	r := must(reactor.New())
	a := must(r.Listen("tcp", "127.0.0.1:0", func(c *reactor.Conn) reactor.Handler {
		c.WriteString("!")
		return reactor.Handler{OnShutdown: func(c *reactor.Conn) error {
			c.WriteString("goodbye")
			return c.Close()
		}}
	}))
	client := must(net.Dial("tcp", a.Addr().String()))
	defer client.Close()
	client.Read(make([]byte, 1))

	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	fmt.Println(r.Shutdown(ctx))
	fmt.Printf("%q\n", must(io.ReadAll(client)))
	// Output:
	// <nil>
	// "goodbye"
}

func ExampleReactor_Stats() {
	r := must(reactor.New())
	a := must(r.Listen("tcp", "127.0.0.1:0", echoSetup))
	talk(a.Addr(), "hello")
	r.Shutdown(context.Background())

	s := r.Stats()
	fmt.Println(s.Accepted, s.BytesIn, s.BytesOut, s.ClosedClean)
	// Output: 1 5 5 1
}

// A producer on the loop writes until the connection is congested, and goes on
// in OnDrain.
func ExampleConn_Congested() {
	r := must(reactor.New())
	defer r.Shutdown(context.Background())

	a := must(r.Listen("tcp", "127.0.0.1:0", func(*reactor.Conn) reactor.Handler {
		row, left := bytes.Repeat([]byte("x"), 1000), 10_000
		produce := func(c *reactor.Conn) error {
			for ; left > 0; left-- {
				if c.Congested() {
					return nil
				}
				if _, err := c.Write(row); err != nil {
					return err
				}
			}
			return c.Close()
		}
		return reactor.Handler{
			OnOpen:  produce,
			OnDrain: produce,
			OnEOF:   func(*reactor.Conn, *reactor.Buffer) error { return nil }, // the client may still be reading
		}
	}))

	fmt.Println(len(talk(a.Addr(), "")))
	// Output: 10000000
}

// Many connections write to one sink, and are read only as fast as the sink's peer reads.
func ExampleConn_ThrottleBy() {
	r := must(reactor.New())
	defer r.Shutdown(context.Background())
	archive := must(net.Listen("tcp", "127.0.0.1:0"))
	defer archive.Close()
	sink := must(r.NextLoop().Dial("tcp", archive.Addr().String(), func(*reactor.Conn) reactor.Handler { return reactor.Handler{} }))

	a := must(r.Listen("tcp", "127.0.0.1:0", func(c *reactor.Conn) reactor.Handler {
		c.ThrottleBy(sink)
		return reactor.Handler{OnData: reactor.Frames(reactor.Lines, func(_ *reactor.Conn, line []byte) error {
			fmt.Fprintf(sink, "%q\n", line) // An error would be the sink's, not this connection's.
			return nil
		})}
	}))

	talk(a.Addr(), "one\n")
	talk(a.Addr(), "two\n")
	sink.Close()
	nc := must(archive.Accept())
	defer nc.Close()
	fmt.Print(string(must(io.ReadAll(nc))))
	// Output:
	// "one"
	// "two"
}

func ExampleConn_BlockingWriter() {
	r := must(reactor.New())
	defer r.Shutdown(context.Background())

	a := must(r.Listen("tcp", "127.0.0.1:0", func(c *reactor.Conn) reactor.Handler {
		go func() {
			_, err := io.Copy(c.BlockingWriter(context.Background()), strings.NewReader("a stream of any length"))
			c.CloseWithError(err)
		}()
		// Without an OnEOF, the client's half-close would close c under the copy.
		return reactor.Handler{OnEOF: func(*reactor.Conn, *reactor.Buffer) error { return nil }}
	}))

	fmt.Println(talk(a.Addr(), ""))
	// Output: a stream of any length
}

func ExampleConn_Go() {
	r := must(reactor.New())
	defer r.Shutdown(context.Background())

	slow := func(ctx context.Context, request []byte, reply *reactor.Buffer) error {
		d, err := time.ParseDuration(string(request))
		if err != nil {
			return err
		}
		select {
		case <-time.After(d):
			fmt.Fprintln(reply, "slept", d)
			return nil
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	a := must(r.Listen("tcp", "127.0.0.1:0", func(*reactor.Conn) reactor.Handler {
		return reactor.Handler{OnData: reactor.Frames(reactor.Lines, func(c *reactor.Conn, line []byte) error {
			return c.Go(line, slow)
		})}
	}, reactor.WithMaxInFlight(8)))

	fmt.Print(talk(a.Addr(), "20ms\n1ms\n"))
	// Output:
	// slept 20ms
	// slept 1ms
}

func ExampleConn_SendFile() {
	f := must(os.CreateTemp("", "example"))
	defer os.Remove(f.Name())
	defer f.Close()
	f.WriteString("0123456789")

	r := must(reactor.New())
	defer r.Shutdown(context.Background())
	a := must(r.Listen("tcp", "127.0.0.1:0", func(*reactor.Conn) reactor.Handler {
		return reactor.Handler{OnOpen: func(c *reactor.Conn) error {
			c.WriteString("[")
			if err := c.SendFile(f, 2, 5); err != nil {
				return err
			}
			c.WriteString("]")
			return c.Close()
		}}
	}))

	fmt.Println(talk(a.Addr(), ""))
	// Output: [23456]
}

func ExampleLoop_Dial() {
	r := must(reactor.New())
	defer r.Shutdown(context.Background())
	a := must(r.Listen("tcp", "127.0.0.1:0", echoSetup))

	done := make(chan error)
	c := must(r.NextLoop().Dial("tcp", a.Addr().String(), func(*reactor.Conn) reactor.Handler {
		return reactor.Handler{
			OnData: reactor.Frames(reactor.Lines, func(_ *reactor.Conn, line []byte) error {
				fmt.Printf("%q\n", line)
				return nil
			}),
			OnClose: func(_ *reactor.Conn, err error) { done <- err }, // a failure to connect comes here too
		}
	}))
	c.WriteString("queued until connected\n")
	c.CloseWrite() // not Close, which would discard the reply
	fmt.Println(<-done)
	// Output:
	// "queued until connected"
	// <nil>
}

func ExampleLoop_Connect() {
	r := must(reactor.New())
	defer r.Shutdown(context.Background())
	hangsUp := must(r.Listen("tcp", "127.0.0.1:0", func(*reactor.Conn) reactor.Handler {
		return reactor.Handler{OnOpen: (*reactor.Conn).Close}
	}))

	opened, done := 0, make(chan struct{})
	k := must(r.NextLoop().Connect("tcp", hangsUp.Addr().String(), func(*reactor.Conn) reactor.Handler {
		return reactor.Handler{OnOpen: func(*reactor.Conn) error {
			if opened++; opened == 3 {
				close(done)
			}
			return nil
		}}
	}, reactor.WithReconnectDelay(time.Millisecond, time.Second)))
	defer k.Close()

	<-done
	fmt.Println("connected three times")
	// Output: connected three times
}

// serverTLS and clientTLS return ordinary configs.
func ExampleWithTLS() {
	r := must(reactor.New())
	defer r.Shutdown(context.Background())

	server := serverTLS()
	server.NextProtos = []string{"greeting/1"}
	a := must(r.Listen("tcp", "127.0.0.1:0", func(*reactor.Conn) reactor.Handler {
		return reactor.Handler{OnOpen: func(c *reactor.Conn) error {
			state, _ := c.TLS()
			c.WriteString("hello, in " + state.NegotiatedProtocol)
			return c.Close()
		}}
	}, reactor.WithTLS(server)))

	client := clientTLS()
	client.NextProtos = server.NextProtos
	tc := must(tls.Dial("tcp", a.Addr().String(), client))
	defer tc.Close()
	fmt.Printf("%q\n", must(io.ReadAll(tc)))
	// Output: "hello, in greeting/1"
}

func ExampleConn_StartTLS() {
	r := must(reactor.New())
	defer r.Shutdown(context.Background())

	a := must(r.Listen("tcp", "127.0.0.1:0", func(*reactor.Conn) reactor.Handler {
		return reactor.Handler{OnData: reactor.Frames(reactor.Lines, func(c *reactor.Conn, line []byte) error {
			if string(line) == "STARTTLS" {
				c.WriteString("OK\n") // in the clear
				return c.StartTLS(serverTLS(), reactor.TLSServer)
			}
			_, secure := c.TLS()
			fmt.Fprint(c, "secure: ", secure)
			return c.Close()
		})}
	}))

	nc := must(net.Dial("tcp", a.Addr().String()))
	io.WriteString(nc, "STARTTLS\n")
	io.ReadFull(nc, make([]byte, len("OK\n")))
	tc := tls.Client(nc, clientTLS())
	defer tc.Close()
	io.WriteString(tc, "STATUS\n")
	fmt.Printf("%q\n", must(io.ReadAll(tc)))
	// Output: "secure: true"
}

// A restart that refuses no connection. The successor would be another process,
// which gets the file through exec.Cmd.ExtraFiles.
func ExampleAcceptor_File() {
	old := must(reactor.New())
	a := must(old.Listen("tcp", "127.0.0.1:0", echoSetup))
	f := must(a.File())
	defer f.Close()
	old.Shutdown(context.Background()) // clients now wait in the backlog

	successor := must(reactor.New())
	defer successor.Shutdown(context.Background())
	must(successor.Serve(must(net.FileListener(f)), echoSetup))

	fmt.Println(talk(a.Addr(), "same port"))
	// Output: same port
}

// A connection that net/http has upgraded moves to a loop, and its goroutine ends.
func ExampleLoop_Adopt() {
	r := must(reactor.New())
	defer r.Shutdown(context.Background())

	upgrade := func(w http.ResponseWriter, _ *http.Request) {
		nc, rw, err := http.NewResponseController(w).Hijack()
		if err != nil {
			http.Error(w, "cannot upgrade", http.StatusInternalServerError)
			return
		}
		early, _ := rw.Peek(rw.Reader.Buffered()) // what net/http read past the request
		_, err = r.NextLoop().Adopt(nc, func(c *reactor.Conn) reactor.Handler {
			c.WriteString("HTTP/1.1 101 Switching Protocols\r\n\r\n") // in setup, so before any echo
			return echoSetup(c)
		}, reactor.WithInput(early))
		if err != nil {
			nc.Close()
		}
	}
	ln := must(net.Listen("tcp", "127.0.0.1:0"))
	defer ln.Close()
	go http.Serve(ln, http.HandlerFunc(upgrade))

	fmt.Printf("%q\n", talk(ln.Addr(), "GET / HTTP/1.1\r\nHost: localhost\r\n\r\nhello"))
	// Output: "HTTP/1.1 101 Switching Protocols\r\n\r\nhello"
}

func ExampleConn_Detach() {
	r := must(reactor.New())
	defer r.Shutdown(context.Background())

	a := must(r.Listen("tcp", "127.0.0.1:0", func(*reactor.Conn) reactor.Handler {
		return reactor.Handler{OnData: reactor.Frames(reactor.Lines, func(c *reactor.Conn, _ []byte) error {
			return c.Detach(func(nc net.Conn, unread []byte) {
				defer nc.Close()
				body, _ := io.ReadAll(io.LimitReader(io.MultiReader(bytes.NewReader(unread), nc), 1024))
				fmt.Fprintf(nc, "%q, read by blocking calls", body)
			})
		})}
	}))

	fmt.Println(talk(a.Addr(), "UPLOAD\nthe body"))
	// Output: "the body", read by blocking calls
}

func ExampleReactor_ListenPacket() {
	r := must(reactor.New())
	defer r.Shutdown(context.Background())

	pc := must(r.ListenPacket("udp", "127.0.0.1:0", func(pc *reactor.PacketConn, p reactor.Packet) {
		pc.WriteTo(bytes.ToUpper(p.Data), p.From)
	}))

	client := must(net.Dial("udp", pc.LocalAddr().String()))
	defer client.Close()
	io.WriteString(client, "hello")
	buf := make([]byte, 16)
	fmt.Printf("%q\n", buf[:must(client.Read(buf))])
	// Output: "HELLO"
}

func ExampleWithLoopPicker() {
	r := must(reactor.New(reactor.WithLoops(4)))
	defer r.Shutdown(context.Background())

	// The clients of one host share a loop, and so can share state without a lock.
	byHost := func(loops []*reactor.Loop, remote net.Addr) *reactor.Loop {
		ip := remote.(*net.TCPAddr).IP
		return loops[int(ip[len(ip)-1])%len(loops)]
	}
	a := must(r.Listen("tcp", "127.0.0.1:0", echoSetup, reactor.WithLoopPicker(byHost)))

	talk(a.Addr(), "one")
	talk(a.Addr(), "two")
	fmt.Println(r.Loops()[1].Stats().Accepted)
	// Output: 2
}

func ExampleConn_Control() {
	r := must(reactor.New())
	defer r.Shutdown(context.Background())

	a := must(r.Listen("tcp", "127.0.0.1:0", func(c *reactor.Conn) reactor.Handler {
		c.Control(func(fd uintptr) {
			keepAlive := must(syscall.GetsockoptInt(int(fd), syscall.SOL_SOCKET, syscall.SO_KEEPALIVE))
			noDelay := must(syscall.GetsockoptInt(int(fd), syscall.IPPROTO_TCP, syscall.TCP_NODELAY))
			fmt.Fprintln(c, "keep-alive:", keepAlive != 0, "Nagle:", noDelay == 0)
		})
		return reactor.Handler{}
	}, reactor.WithKeepAlive(time.Minute), reactor.WithNagle()))

	fmt.Print(talk(a.Addr(), ""))
	// Output: keep-alive: true Nagle: true
}
