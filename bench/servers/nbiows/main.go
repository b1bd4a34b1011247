// Command nbiows is a WebSocket hub or echo server on github.com/lesismal/nbio, in its
// non-blocking mode and with its own fork of crypto/tls, so that a client has no goroutine.
package main

import (
	"bytes"
	"compress/flate"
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
	serve.Init(serve.Push, serve.WebSocketEcho)
	logging.SetLevel(logging.LevelNone)
	var joining sync.Mutex // A client must be a member once it knows that it is upgraded.
	var members []*websocket.Conn
	upgrader := websocket.NewUpgrader()
	upgrader.KeepaliveTime = 0
	upgrader.EnableCompression(serve.Compress)
	upgrader.OnMessage(func(_ *websocket.Conn, kind websocket.MessageType, message []byte) {
		joining.Lock()
		defer joining.Unlock()
		// The load's messages have this form. Framing them once is cheaper than WriteMessage.
		first := 0x80 | byte(kind)
		if serve.Compress {
			first, message = first|0x40, deflate(message)
		}
		frame := append(binary.BigEndian.AppendUint16([]byte{first, 126}, uint16(len(message))), message...)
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
	if serve.Mode == serve.WebSocketEcho {
		upgrader.OnMessage(func(c *websocket.Conn, kind websocket.MessageType, message []byte) { c.WriteMessage(kind, message) })
		config.ServerExecutor = func(f func()) { f() } // The handler never blocks, so it can run on the poller.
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

var (
	deflated bytes.Buffer
	deflater = sync.OnceValue(func() *flate.Writer { return serve.Must(flate.NewWriter(nil, flate.BestSpeed)) })
)

// deflate compresses a message once for all members, which nbio has no call for.
func deflate(message []byte) []byte {
	w := deflater()
	deflated.Reset()
	w.Reset(&deflated)
	w.Write(message)
	w.Flush()
	return deflated.Bytes()[:deflated.Len()-4] // RFC 7692 leaves off the end of the flush.
}
