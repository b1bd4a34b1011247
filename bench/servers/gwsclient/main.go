// Command gwsclient dials WebSockets with github.com/lxzan/gws, and receives their messages. Its
// read buffer takes a whole burst.
package main

import (
	"github.com/lxzan/gws"
	"github.com/reactor/reactor/bench/internal/serve"
)

type receiver struct{ gws.BuiltinEventHandler }

func (receiver) OnMessage(_ *gws.Conn, message *gws.Message) {
	defer message.Close()
	serve.Received(message.Bytes())
}

func main() {
	serve.Init(serve.Client)
	var options *gws.ClientOption // One serves for all, since each client keeps it.
	serve.Clients(func(url string) {
		if options == nil || options.Addr != url {
			options = &gws.ClientOption{Addr: url, ReadBufferSize: 2 * serve.Size}
		}
		c, _, err := gws.NewClient(receiver{}, options)
		serve.Check(err)
		go c.ReadLoop()
	})
}
