// Command gorillaclient dials WebSockets with github.com/gorilla/websocket, and receives their
// messages. Its read buffer takes a whole burst, and it allocates none for a message.
package main

import (
	"io"
	"sync"

	"github.com/gorilla/websocket"
	"github.com/reactor/reactor/bench/internal/serve"
)

func main() {
	serve.Init(serve.Client)
	dialer := websocket.Dialer{ReadBufferSize: 2 * serve.Size, WriteBufferPool: new(sync.Pool)}
	serve.Clients(func(url string) {
		c, _, err := dialer.Dial(url, nil)
		serve.Check(err)
		go func() {
			var buf []byte
			for {
				_, message, err := c.NextReader()
				if err != nil {
					return
				}
				if buf == nil { // An idle client has none.
					buf = make([]byte, serve.Size)
				}
				n, _ := io.ReadFull(message, buf)
				serve.Received(buf[:n])
			}
		}()
	})
}
