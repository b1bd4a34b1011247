// Command gws is a WebSocket hub on github.com/lxzan/gws, with its Broadcaster.
package main

import (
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

func main() {
	serve.Init(serve.Push)
	h := new(hub)
	upgrader := gws.NewUpgrader(h, &gws.ServerOption{ReadBufferSize: 512})
	serve.HTTP(func(w http.ResponseWriter, r *http.Request) {
		h.joining.Lock()
		defer h.joining.Unlock()
		c := serve.Must(upgrader.Upgrade(w, r))
		h.members = append(h.members, c)
		go c.ReadLoop() // Returning from the handler frees what net/http holds.
	})
}
