// Command reactorrooms is the README's room, on one loop and with default options. Clients that
// ask for no topic each get a room of their own.
package main

import (
	"bytes"
	"context"
	"flag"
	"net/http"

	"github.com/reactor/reactor"
	"github.com/reactor/reactor/bench/internal/serve"
)

func main() {
	latest := flag.Bool("latest", false, "join by AddLatest")
	publishers := flag.Int("publishers", 0, "have `n` goroutines share the work of publishing each message many times")
	serve.Init(serve.Push)
	loops := serve.Must(reactor.New(reactor.WithLoops(0)))
	join := (*reactor.Group).Add
	if *latest {
		join = (*reactor.Group).AddLatest
	}
	var common reactor.Group
	serve.HTTPOn(reactor.Adoptable(serve.Listen()), func(w http.ResponseWriter, r *http.Request) {
		room := &common
		if r.FormValue("topic") == "" {
			room = new(reactor.Group)
		}
		serve.Must(loops.NextLoop().Upgrade(w, r, func(ws *reactor.WebSocket) reactor.WebSocketHandler {
			join(room, ws.Conn())
			return reactor.WebSocketHandler{OnMessage: func(_ *reactor.WebSocket, m reactor.Message) error {
				if room == &common && *publishers > 0 {
					m.Data = bytes.Clone(m.Data)
					go repeat(room, m, *publishers) // Starting hundreds of goroutines would itself block the loop.
					return nil
				}
				return room.WriteMessage(m)
			}}
		}, reactor.WithCompression()))
	})
}

// repeat starts goroutines that publish m serve.Copies times in all, and call Wait after each.
func repeat(room *reactor.Group, m reactor.Message, goroutines int) {
	for range goroutines {
		go func() {
			for range serve.Copies / goroutines {
				serve.Check(room.WriteMessage(m))
				serve.Check(room.Wait(context.Background()))
			}
		}()
	}
}
