//go:build unix

package reactor_test

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"sync/atomic"

	"github.com/reactor/reactor"
)

// A browser stands in for a real WebSocket client. It handles only short messages.
type browser struct {
	net.Conn
	in *bufio.Reader
}

func openBrowser(srv *httptest.Server, headers ...string) browser {
	nc := must(net.Dial("tcp", srv.Listener.Addr().String()))
	io.WriteString(nc, wsRequest(headers...))
	b := browser{nc, bufio.NewReader(nc)}
	if response := must(http.ReadResponse(b.in, nil)); response.StatusCode != http.StatusSwitchingProtocols {
		fmt.Println(response.Status)
	}
	return b
}

func (b browser) say(text string) { io.WriteString(b, masked(wsFin|wsText, text)) }

func (b browser) hear() string {
	first, payload := must(b.in.ReadByte()), make([]byte, must(b.in.ReadByte()))
	must(io.ReadFull(b.in, payload))
	if first == wsFin|wsClose {
		return fmt.Sprintf("closed: %d %s", int(payload[0])<<8|int(payload[1]), payload[2:])
	}
	return string(payload)
}

// A WebSocket echo server. openBrowser stands in for a client.
func ExampleLoop_Upgrade() {
	r := must(reactor.New())
	defer r.Shutdown(context.Background())

	srv := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		// If this fails, the client has been told why.
		r.NextLoop().Upgrade(w, req, func(ws *reactor.WebSocket) reactor.WebSocketHandler {
			ws.Write(reactor.Message{Data: []byte("we speak " + ws.Subprotocol()), Text: true})
			return reactor.WebSocketHandler{OnMessage: func(ws *reactor.WebSocket, m reactor.Message) error {
				return ws.Write(m)
			}}
		}, reactor.WithOrigins("https://pages.example"), reactor.WithSubprotocols("echo.v2", "echo.v1"), reactor.WithCompression())
	}))
	defer srv.Close()

	b := openBrowser(srv, "Origin: https://pages.example", "Sec-WebSocket-Protocol: echo.v1")
	defer b.Close()
	b.say("hello")
	fmt.Println(b.hear())
	fmt.Println(b.hear())
	openBrowser(srv, "Origin: https://other.example").Close()
	// Output:
	// we speak echo.v1
	// hello
	// 403 Forbidden
}

// A chat room in which each message goes to all but its sender.
func ExampleGroup_WriteMessageIf() {
	r := must(reactor.New())
	defer r.Shutdown(context.Background())

	var room reactor.Group
	srv := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		r.NextLoop().Upgrade(w, req, func(ws *reactor.WebSocket) reactor.WebSocketHandler {
			room.Add(ws.Conn()) // It leaves by itself when it closes.
			return reactor.WebSocketHandler{OnMessage: func(ws *reactor.WebSocket, m reactor.Message) error {
				return room.WriteMessageIf(m, func(c *reactor.Conn) bool { return c != ws.Conn() })
			}}
		})
	}))
	defer srv.Close()

	one, two := openBrowser(srv), openBrowser(srv)
	defer one.Close()
	defer two.Close()
	one.say("hello, two")
	fmt.Println(two.hear())
	room.WriteMessage(reactor.Message{Data: []byte("hello, all"), Text: true})
	fmt.Println(one.hear())
	// Output:
	// hello, two
	// hello, all
}

// The first message is a token. Checking it is slow, so that is done off the loop, and a
// bad one closes the WebSocket with a code of the application's own.
func ExampleCloseError() {
	r := must(reactor.New())
	defer r.Shutdown(context.Background())

	lookUp := func(_ context.Context, token string) error { return errors.New("no such row") }
	closed := make(chan error, 1)
	srv := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		r.NextLoop().Upgrade(w, req, func(*reactor.WebSocket) reactor.WebSocketHandler {
			return reactor.WebSocketHandler{
				OnMessage: func(ws *reactor.WebSocket, m reactor.Message) error {
					token := string(m.Data) // m.Data expires when this returns.
					return ws.Conn().Await(func(ctx context.Context) error { return lookUp(ctx, token) }, func(err error) error {
						if err != nil {
							return &reactor.CloseError{Code: 4401, Reason: "bad token"}
						}
						return ws.Write(reactor.Message{Data: []byte("welcome"), Text: true})
					})
				},
				OnClose: func(_ *reactor.WebSocket, err error) { closed <- err },
			}
		})
	}))
	defer srv.Close()

	b := openBrowser(srv)
	b.say("guess")
	fmt.Println(b.hear())
	b.Close()
	fmt.Println(<-closed)
	// Output:
	// closed: 4401 bad token
	// reactor: WebSocket closed with code 4401: "bad token"
}

// The server streams a long answer from a goroutine. It stops when the client says so, or leaves.
func ExampleConn_Context() {
	r := must(reactor.New())
	defer r.Shutdown(context.Background())

	stopped := make(chan error)
	answer := func(ctx context.Context, c *reactor.Conn) {
		for word := 1; ctx.Err() == nil; word++ {
			c.WriteMessage(reactor.Message{Data: fmt.Append(nil, "word ", word), Text: true})
			c.WaitSent(ctx) // The answer comes only as fast as the client reads it.
		}
		stopped <- context.Cause(ctx)
	}
	srv := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		r.NextLoop().Upgrade(w, req, func(ws *reactor.WebSocket) reactor.WebSocketHandler {
			ctx, stop := context.WithCancelCause(ws.Conn().Context())
			go answer(ctx, ws.Conn())
			return reactor.WebSocketHandler{OnMessage: func(_ *reactor.WebSocket, m reactor.Message) error {
				if string(m.Data) == "stop" {
					stop(errors.New("the client said stop"))
				}
				return nil
			}}
		})
	}))
	defer srv.Close()

	b := openBrowser(srv)
	defer b.Close()
	fmt.Println(b.hear(), b.hear())
	b.say("stop")
	fmt.Println(<-stopped)

	leaver := openBrowser(srv)
	leaver.Close()
	fmt.Println("stopped for the one that left:", <-stopped != nil)
	// Output:
	// word 1 word 2
	// the client said stop
	// stopped for the one that left: true
}

// A gateway relays an upstream WebSocket feed to WebSockets and event streams alike, and reconnects
// whenever the feed ends.
func ExampleLoop_ConnectWebSocket() {
	r := must(reactor.New())
	defer r.Shutdown(context.Background())

	var subscribers reactor.Group
	mux := http.NewServeMux()
	mux.HandleFunc("GET /", func(w http.ResponseWriter, req *http.Request) {
		r.NextLoop().Upgrade(w, req, func(ws *reactor.WebSocket) reactor.WebSocketHandler {
			subscribers.Add(ws.Conn())
			return reactor.WebSocketHandler{}
		})
	})
	mux.HandleFunc("GET /events", func(w http.ResponseWriter, req *http.Request) {
		r.NextLoop().ServeEvents(w, req, func(c *reactor.Conn) reactor.Handler {
			subscribers.Add(c)
			return reactor.Handler{}
		})
	})
	gateway, upstream := httptest.NewServer(mux), flakyFeed(r)
	defer gateway.Close()
	defer upstream.Close()
	socket, stream := openBrowser(gateway), must(http.Get(gateway.URL+"/events")).Body
	defer socket.Close()
	defer stream.Close()

	feed := must(r.NextLoop().ConnectWebSocket(func(ctx context.Context) (*http.Request, error) {
		return http.NewRequestWithContext(ctx, "GET", upstream.URL, nil) // This is the place for a fresh token.
	}, func(*reactor.WebSocket) reactor.WebSocketHandler {
		return reactor.WebSocketHandler{OnMessage: func(_ *reactor.WebSocket, m reactor.Message) error {
			return subscribers.WriteMessage(m)
		}}
	}))
	defer feed.Close()

	fmt.Println(socket.hear())
	fmt.Println(socket.hear())
	fmt.Print(must(bufio.NewReader(stream).ReadString('\n')))
	// Output:
	// news on connection 1
	// news on connection 2
	// data: news on connection 1
}

// flakyFeed is a server that sends one message on each connection, and then closes it.
func flakyFeed(r *reactor.Reactor) *httptest.Server {
	var connections atomic.Int64
	return httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		r.NextLoop().Upgrade(w, req, func(ws *reactor.WebSocket) reactor.WebSocketHandler {
			ws.Write(reactor.Message{Data: fmt.Append(nil, "news on connection ", connections.Add(1)), Text: true})
			ws.Close(1012, "restarting")
			return reactor.WebSocketHandler{}
		})
	}))
}

// A client says hello, and waits for the echo.
func ExampleLoop_DialWebSocket() {
	r := must(reactor.New())
	defer r.Shutdown(context.Background())
	srv := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		r.NextLoop().Upgrade(w, req, func(*reactor.WebSocket) reactor.WebSocketHandler {
			return reactor.WebSocketHandler{OnMessage: (*reactor.WebSocket).Write}
		})
	}))
	defer srv.Close()

	heard := make(chan string, 1)
	ws := must(r.NextLoop().DialWebSocket(must(http.NewRequest("GET", srv.URL, nil)), func(*reactor.WebSocket) reactor.WebSocketHandler {
		return reactor.WebSocketHandler{OnMessage: func(_ *reactor.WebSocket, m reactor.Message) error {
			heard <- string(m.Data)
			return nil
		}}
	}))
	ws.Write(reactor.Message{Data: []byte("hello"), Text: true})
	fmt.Println(<-heard)
	// Output: hello
}

// The stream has one event, and then ends.
func ExampleLoop_ServeEvents() {
	r := must(reactor.New())
	defer r.Shutdown(context.Background())
	srv := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		r.NextLoop().ServeEvents(w, req, func(c *reactor.Conn) reactor.Handler {
			c.WriteMessage(reactor.Message{ID: "7", Event: "poem", Data: []byte("two\nlines"), Text: true})
			c.Close()
			return reactor.Handler{}
		})
	}))
	defer srv.Close()

	stream := must(http.Get(srv.URL)).Body
	defer stream.Close()
	io.Copy(os.Stdout, stream)
	// Output:
	// id: 7
	// event: poem
	// data: two
	// data: lines
}
