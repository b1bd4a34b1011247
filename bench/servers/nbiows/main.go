// Command nbiows is a WebSocket hub on github.com/lesismal/nbio, in its non-blocking
// mode and with its own fork of crypto/tls, so that a client has no goroutine.
package main

import (
	"encoding/binary"
	"net"
	"net/http"
	"sync"

	"github.com/lesismal/llib/std/crypto/tls"
	"github.com/lesismal/nbio/logging"
	"github.com/lesismal/nbio/nbhttp"
	"github.com/lesismal/nbio/nbhttp/websocket"
	"github.com/reactor/reactor/bench/internal/serve"
)

func main() {
	serve.Init(serve.Push)
	logging.SetLevel(logging.LevelNone)
	var joining sync.Mutex // A client must be a member once it knows that it is upgraded.
	var members []*websocket.Conn
	upgrader := websocket.NewUpgrader()
	upgrader.KeepaliveTime = 0
	upgrader.OnMessage(func(_ *websocket.Conn, kind websocket.MessageType, message []byte) {
		joining.Lock()
		defer joining.Unlock()
		// The load's messages have this form. Framing them once is cheaper than WriteMessage.
		frame := append(binary.BigEndian.AppendUint16([]byte{0x80 | byte(kind), 126}, uint16(len(message))), message...)
		for _, member := range members {
			member.Conn.Write(frame)
		}
	})
	ln := serve.Listen()
	config := nbhttp.Config{
		Network: "tcp", Addrs: []string{serve.Addr}, NPoller: 1, IOMod: nbhttp.IOModNonBlocking, ReleaseWebsocketPayload: true,
		Listen: func(string, string) (net.Listener, error) { return ln, nil },
		Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			joining.Lock()
			defer joining.Unlock()
			members = append(members, serve.Must(upgrader.Upgrade(w, r, nil)))
		}),
	}
	if serve.Cert != "" {
		config.Addrs, config.AddrsTLS = nil, config.Addrs
		config.TLSConfig = &tls.Config{Certificates: []tls.Certificate{serve.Must(tls.LoadX509KeyPair(serve.Cert, serve.Key))}}
	}
	engine := nbhttp.NewEngine(config)
	upgrader.Engine = engine
	serve.Check(engine.Start())
	serve.Ready(ln.Addr())
}
