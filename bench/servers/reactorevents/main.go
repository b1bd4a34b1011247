// Command reactorevents is a hub of event streams, on one loop and with default options,
// heartbeats included.
package main

import (
	"io"
	"net/http"

	"github.com/reactor/reactor"
	"github.com/reactor/reactor/bench/internal/serve"
)

func main() {
	serve.Init(serve.Events)
	loops := serve.Must(reactor.New(reactor.WithLoops(0)))
	var streams reactor.Group
	join := func(c *reactor.Conn) reactor.Handler {
		streams.Add(c)
		return reactor.Handler{}
	}
	serve.HTTPOn(reactor.Adoptable(serve.Listen()), func(w http.ResponseWriter, r *http.Request) {
		if r.Method == http.MethodPost {
			serve.Check(streams.WriteMessage(reactor.Message{Data: serve.Must(io.ReadAll(r.Body)), Text: true}))
		} else {
			serve.Check(loops.NextLoop().ServeEvents(w, r, join))
		}
	})
}
