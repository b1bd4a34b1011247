// Command reactorclient dials WebSockets and receives their messages, on one loop and with
// default options, heartbeats included.
package main

import (
	"net/http"

	"github.com/reactor/reactor"
	"github.com/reactor/reactor/bench/internal/serve"
)

func main() {
	serve.Init(serve.Client)
	loops := serve.Must(reactor.New(reactor.WithLoops(0)))
	h := reactor.WebSocketHandler{OnMessage: func(_ *reactor.WebSocket, m reactor.Message) error {
		serve.Received(m.Data)
		return nil
	}}
	setup := func(*reactor.WebSocket) reactor.WebSocketHandler { return h }
	serve.Clients(func(url string) {
		serve.Must(loops.NextLoop().DialWebSocket(serve.Must(http.NewRequest(http.MethodGet, url, nil)), setup))
	})
}
