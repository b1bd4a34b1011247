// Command gorilla is a WebSocket hub or echo server on github.com/gorilla/websocket.
//
// The hub frames a message once and writes it to each client from the publisher's
// goroutine. That is the cheapest way that it has, though one slow client would hold up
// all. It has no call that sends several messages at once.
package main

import (
	"io"
	"net/http"
	"sync"

	"github.com/gorilla/websocket"
	"github.com/reactor/reactor/bench/internal/serve"
)

func main() {
	serve.Init(serve.Push, serve.WebSocketEcho)
	if serve.Mode == serve.WebSocketEcho {
		serve.HTTP(echo)
	}
	var members serve.Members[*websocket.Conn]
	var joining sync.Mutex // A client must be a member once it knows that it is upgraded.
	upgrader := websocket.Upgrader{ReadBufferSize: 512, WriteBufferSize: 512, WriteBufferPool: new(sync.Pool), EnableCompression: serve.Compress}
	serve.HTTP(func(w http.ResponseWriter, r *http.Request) {
		joining.Lock()
		defer joining.Unlock()
		c := serve.Must(upgrader.Upgrade(w, r, nil))
		members.Add(c)
		go func() { // Returning from the handler frees what net/http holds.
			for {
				kind, message, err := c.ReadMessage()
				if err != nil {
					return
				}
				prepared := serve.Must(websocket.NewPreparedMessage(kind, message))
				joining.Lock()
				for _, member := range members.All() {
					member.WritePreparedMessage(prepared)
				}
				joining.Unlock()
			}
		}()
	})
}

// echo has buffers that take a whole frame, and allocates none for a message.
func echo(w http.ResponseWriter, r *http.Request) {
	upgrader := websocket.Upgrader{ReadBufferSize: 2 * serve.Size, WriteBufferSize: 2 * serve.Size}
	c := serve.Must(upgrader.Upgrade(w, r, nil))
	go func() {
		for buf := make([]byte, serve.Size); ; {
			kind, message, err := c.NextReader()
			if err != nil {
				return
			}
			n, _ := io.ReadFull(message, buf)
			c.WriteMessage(kind, buf[:n])
		}
	}()
}
