// Command reactorws answers WebSocket messages with this project's library, on one loop
// and with default options, heartbeats included. The hub for push is examples/push.
package main

import (
	"net/http"

	"github.com/reactor/reactor"
	"github.com/reactor/reactor/bench/internal/serve"
)

func main() {
	serve.Init(serve.WebSocketEcho, serve.WebSocketText)
	r := serve.Must(reactor.New(reactor.WithLoops(0)))
	h := reactor.WebSocketHandler{OnMessage: func(ws *reactor.WebSocket, m reactor.Message) error {
		return ws.Write(reactor.Message{Data: serve.Answer(m.Data)})
	}}
	serve.HTTPOn(reactor.Adoptable(serve.Listen()), func(w http.ResponseWriter, req *http.Request) {
		serve.Must(r.NextLoop().Upgrade(w, req, func(*reactor.WebSocket) reactor.WebSocketHandler { return h }))
	})
}
