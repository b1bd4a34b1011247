// Command gws is a WebSocket hub on github.com/lxzan/gws, with its Broadcaster, or a
// server that answers each message.
package main

import (
	"compress/flate"
	"net/http"
	"sync"

	"github.com/lxzan/gws"
	"github.com/reactor/reactor/bench/internal/serve"
)

type hub struct {
	gws.BuiltinEventHandler
	joining sync.Mutex // A client must be a member once it knows that it is upgraded.
	members []*gws.Conn
}

func (h *hub) OnMessage(_ *gws.Conn, message *gws.Message) {
	defer message.Close()
	b := gws.NewBroadcaster(message.Opcode, message.Bytes())
	defer b.Close()
	h.joining.Lock()
	defer h.joining.Unlock()
	for _, member := range h.members {
		b.Broadcast(member)
	}
}

type answerer struct{ gws.BuiltinEventHandler }

func (answerer) OnMessage(c *gws.Conn, message *gws.Message) {
	defer message.Close()
	c.WriteMessage(gws.OpcodeBinary, serve.Answer(message.Bytes()))
}

func main() {
	serve.Init(serve.Push, serve.WebSocketEcho, serve.WebSocketText)
	if serve.Mode != serve.Push {
		// A small frame takes one read, and most of a large one bypasses the buffer.
		upgrader := gws.NewUpgrader(answerer{}, &gws.ServerOption{ReadBufferSize: 1024, CheckUtf8Enabled: serve.Mode == serve.WebSocketText})
		serve.HTTP(func(w http.ResponseWriter, r *http.Request) { go serve.Must(upgrader.Upgrade(w, r)).ReadLoop() })
	}
	h := new(hub)
	upgrader := gws.NewUpgrader(h, &gws.ServerOption{
		ReadBufferSize:    512,
		PermessageDeflate: gws.PermessageDeflate{Enabled: serve.Compress, Level: flate.BestSpeed, PoolSize: 1},
	})
	serve.HTTP(func(w http.ResponseWriter, r *http.Request) {
		h.joining.Lock()
		defer h.joining.Unlock()
		c := serve.Must(upgrader.Upgrade(w, r))
		h.members = append(h.members, c)
		go c.ReadLoop() // Returning from the handler frees what net/http holds.
	})
}
