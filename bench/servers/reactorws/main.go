// Command reactorws answers WebSocket messages with this project's library, on one loop
// and with default options, heartbeats included. It is also the hub for push over a bridge.
// The usual hub is examples/push.
package main

import (
	"flag"
	"log/slog"
	"net/http"

	"github.com/reactor/reactor"
	"github.com/reactor/reactor/bench/internal/serve"
)

func main() {
	bridged := flag.Bool("bridged", false, "leave out Adoptable, so that connections under TLS are bridged")
	serve.Init(serve.WebSocketEcho, serve.WebSocketText, serve.Push)
	ln := serve.Listen()
	if *bridged {
		slog.SetLogLoggerLevel(slog.LevelError) // The first bridge logs a warning.
	} else {
		ln = reactor.Adoptable(ln)
	}
	r := serve.Must(reactor.New(reactor.WithLoops(0)))
	h := reactor.WebSocketHandler{OnMessage: func(ws *reactor.WebSocket, m reactor.Message) error {
		return ws.Write(reactor.Message{Data: serve.Answer(m.Data)})
	}}
	setup := func(*reactor.WebSocket) reactor.WebSocketHandler { return h }
	if serve.Mode == serve.Push {
		var room reactor.Group
		h.OnMessage = func(_ *reactor.WebSocket, m reactor.Message) error { return room.WriteMessage(m) }
		setup = func(ws *reactor.WebSocket) reactor.WebSocketHandler {
			room.Add(ws.Conn())
			return h
		}
	}
	serve.HTTPOn(ln, func(w http.ResponseWriter, req *http.Request) { serve.Must(r.NextLoop().Upgrade(w, req, setup)) })
}
