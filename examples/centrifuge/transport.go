package main

// This file serves centrifuge's WebSocket protocol on reactor's loops. It uses nothing
// else in this directory, so any centrifuge application can take it in place of
// centrifuge.NewWebsocketHandler.

import (
	"bytes"
	"context"
	"math/rand/v2"
	"net/http"
	"sync"
	"sync/atomic"
	"time"

	"github.com/centrifugal/centrifuge"
	"github.com/centrifugal/protocol"
	"github.com/reactor/reactor"
)

const (
	maxCommand = 64 << 10 // bytes in a client's message, as in centrifuge's own handler
	maxLag     = 4 << 20  // bytes of unsent output, beyond which a client is slow

	closeSpread = 5 * time.Second // over which clients are closed at shutdown
)

// A LoopHandler is the http.Handler for centrifuge's WebSocket endpoint.
//
// An idle client has no goroutine, provided that the node's OnConnecting replies with
// WriteDelay and WriteWithTimer. Otherwise centrifuge starts one to write.
type LoopHandler struct {
	node    *centrifuge.Node
	loops   *reactor.Reactor
	options []reactor.SocketOption

	clients sync.WaitGroup // those that centrifuge has not finished closing
	mu      sync.Mutex     // orders clients.Add before clients.Wait
	closed  bool
}

// NewLoopHandler returns a handler that passes options, such as WithOrigins, to Upgrade.
func NewLoopHandler(node *centrifuge.Node, loops *reactor.Reactor, options ...reactor.SocketOption) *LoopHandler {
	return &LoopHandler{node: node, loops: loops, options: append([]reactor.SocketOption{
		reactor.WithSubprotocols("centrifuge-json", "centrifuge-protobuf"), reactor.WithMessageLimit(maxCommand),
	}, options...)}
}

// Shutdown shuts the Reactor down. It closes each client at a random moment within
// closeSpread, so that they do not all return at once, and waits until centrifuge has
// removed their presence. Shut the node down afterwards.
func (h *LoopHandler) Shutdown(ctx context.Context) error {
	h.mu.Lock()
	h.closed = true
	h.mu.Unlock()
	if err := h.loops.Shutdown(ctx); err != nil {
		return err
	}
	done := make(chan struct{})
	go func() { h.clients.Wait(); close(done) }()
	select {
	case <-done:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (h *LoopHandler) admit() bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	if !h.closed {
		h.clients.Add(1)
	}
	return !h.closed
}

func (h *LoopHandler) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	if !h.admit() {
		http.Error(w, "the server is shutting down", http.StatusServiceUnavailable)
		return
	}
	query := r.URL.Query()
	t := &transport{
		handler:    h,
		protobuf:   query.Get("format") == "protobuf" || query.Get("cf_protocol") == "protobuf",
		framePings: query.Get("cf_ws_frame_ping_pong") == "true",
	}
	// The client outlives the request, but keeps the values that middleware gave it.
	ctx, cancel := context.WithCancel(context.WithoutCancel(r.Context()))
	var err error
	if t.client, t.closeClient, err = centrifuge.NewClient(ctx, h.node, t); err != nil {
		cancel()
		h.clients.Done()
		http.Error(w, "cannot make a client", http.StatusInternalServerError)
		return
	}
	t.cancel = cancel
	options := h.options
	if !t.framePings { // centrifuge has pings of its own.
		options = append([]reactor.SocketOption{reactor.WithHeartbeat(0)}, options...)
	}
	if _, err := h.loops.NextLoop().Upgrade(w, r, t.setup, options...); err != nil {
		t.release() // Upgrade has answered the request.
	}
}

// A transport is one client's centrifuge.Transport. centrifuge's calls can wait for
// Redis, so the callbacks, which run on a loop, leave every one to another goroutine.
type transport struct {
	// Fixed once setup has run.
	handler     *LoopHandler
	client      *centrifuge.Client
	closeClient centrifuge.ClientCloseFunc
	cancel      context.CancelFunc
	protobuf    bool
	framePings  bool // The client, wscat say, answers only WebSocket's own pings.

	ws      atomic.Pointer[reactor.WebSocket] // nil if the upgrade failed
	refused bool                              // centrifuge wants no more commands; loop only
}

func (t *transport) setup(ws *reactor.WebSocket) reactor.WebSocketHandler {
	t.protobuf = t.protobuf || ws.Subprotocol() == "centrifuge-protobuf"
	t.ws.Store(ws)
	ws.Conn().ThrottleBy() // A client that is behind must still have its pongs read, and it is in no Group.
	return reactor.WebSocketHandler{
		OnMessage: t.onMessage,
		OnShutdown: func(ws *reactor.WebSocket) error {
			ws.Conn().AfterFunc(rand.N(closeSpread), func() { go t.client.Disconnect(centrifuge.DisconnectShutdown) })
			return nil
		},
		OnClose: func(*reactor.WebSocket, error) { go t.release() },
	}
}

// onMessage pauses reading until centrifuge has handled m, which keeps commands in order.
func (t *transport) onMessage(ws *reactor.WebSocket, m reactor.Message) error {
	if t.refused {
		return nil
	}
	commands, proceed := bytes.NewReader(bytes.Clone(m.Data)), false
	return ws.Conn().Await(func(context.Context) error {
		proceed = centrifuge.HandleReadFrame(t.client, commands, maxCommand)
		return nil
	}, func(error) error {
		if t.refused = !proceed; t.refused {
			// centrifuge is about to call Close with its own code, unless the application
			// has ended the client's context.
			ws.Conn().AfterFunc(5*time.Second, func() { ws.Conn().Close() })
		}
		return nil
	})
}

func (t *transport) release() {
	t.cancel()
	t.closeClient()
	t.handler.clients.Done()
}

func (t *transport) Write(reply []byte) error {
	if t.protobuf {
		return t.WriteMany(reply)
	}
	return t.send(reply)
}

func (t *transport) WriteMany(replies ...[]byte) error {
	kind := protocol.Type(t.Protocol())
	encoder := protocol.GetDataEncoder(kind)
	defer protocol.PutDataEncoder(kind, encoder)
	for _, reply := range replies {
		if err := encoder.Encode(reply); err != nil {
			return err
		}
	}
	return t.send(encoder.FinishNoCopy())
}

// send never waits for the client: under WriteWithTimer, that would hold up the channel's
// other subscribers. So centrifuge's own queue never fills, and the limit is kept here.
func (t *transport) send(data []byte) error {
	ws := t.ws.Load()
	if ws.Conn().Buffered() > maxLag {
		t.Close(centrifuge.DisconnectSlow) // at once, so that nothing can follow the message that is dropped
		return centrifuge.DisconnectSlow
	}
	return ws.Write(reactor.Message{Data: data, Text: !t.protobuf})
}

// Close sends centrifuge's code and reason behind all that is queued.
func (t *transport) Close(d centrifuge.Disconnect) error {
	if ws := t.ws.Load(); ws != nil {
		// Unlike ws.Close, this closes even if the application's code or reason does not fit a frame.
		return ws.Conn().CloseWithError(&reactor.CloseError{Code: int(d.Code), Reason: d.Reason})
	}
	return nil
}

func (t *transport) Protocol() centrifuge.ProtocolType {
	if t.protobuf {
		return centrifuge.ProtocolTypeProtobuf
	}
	return centrifuge.ProtocolTypeJSON
}

func (t *transport) PingPongConfig() centrifuge.PingPongConfig {
	if t.framePings {
		return centrifuge.PingPongConfig{PingInterval: -1, PongTimeout: -1}
	}
	return centrifuge.PingPongConfig{} // The defaults, which OnConnecting can change.
}

func (*transport) Name() string                                { return "websocket" }
func (*transport) AcceptProtocol() string                      { return "h1" }
func (*transport) ProtocolVersion() centrifuge.ProtocolVersion { return centrifuge.ProtocolVersion2 }
func (*transport) Unidirectional() bool                        { return false }
func (*transport) Emulation() bool                             { return false }
func (*transport) DisabledPushFlags() uint64                   { return centrifuge.PushFlagDisconnect }
