package main

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"math"
	"math/rand/v2"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/reactor/reactor"
)

const (
	maxMessage = 1 << 20
	maxLag     = 8 << 20 // bytes by which a client may fall behind, beyond what the kernel holds

	// smallMessage is a size that is not worth a budget, since a connection costs about as much.
	smallMessage = 4 << 10

	requestCost = 32 << 10 // about what net/http holds for a request that waits

	policyViolation, tryAgainLater = 1008, 1013 // close codes

	closeSpread = 3 * time.Second // over which subscribers are closed after a gap
)

var errCrowded = errors.New("too much is waiting for redis")

// A hub is the topics that have subscribers on this instance.
type hub struct {
	// These are nil without Redis.
	bridge     *bridge
	waiting    *semaphore.Weighted // bytes of the requests and large messages that wait for a crowded bridge
	disconnect func()              // stops the bridge, which fails the messages that it holds

	mu     sync.Mutex
	topics map[string]*topic
}

type topic struct {
	hub     *hub
	name    string
	members reactor.Group
	handler reactor.WebSocketHandler // shared by all its WebSockets
	ready   *round                   // tells Redis of the topic; nil if there is nothing to wait for
	users   int                      // subscribers, and requests to subscribe; guarded by hub.mu

	abandoned atomic.Bool // The subscription to Redis that fed it has ended.
}

// acquire returns a topic that gets every message from now on, and is remembered until the
// matching release. It fails while Redis is away.
func (h *hub) acquire(ctx context.Context, name string) (*topic, error) {
	t, err := h.use(name)
	if err != nil || t.ready == nil {
		return t, err
	}
	select {
	case <-t.ready.done:
		err = t.ready.err
	case <-ctx.Done():
		err = ctx.Err()
	}
	if err != nil {
		t.release()
		return nil, err
	}
	return t, nil
}

// use is acquire without the wait for Redis.
func (h *hub) use(name string) (*topic, error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	t := h.topics[name]
	if t == nil {
		t = &topic{hub: h, name: strings.Clone(name)} // The name must not keep its request alive.
		t.handler = reactor.WebSocketHandler{OnMessage: t.onMessage, OnClose: func(ws *reactor.WebSocket, err error) { t.onClose(ws.Conn(), err) }}
		if h.bridge != nil {
			if t.handler.OnMessage, t.ready = t.forward, h.bridge.want(t.name, true); t.ready == nil {
				return nil, errRedisAway
			}
		}
		h.topics[t.name] = t
	}
	t.users++
	return t, nil
}

func (t *topic) release() {
	h := t.hub
	h.mu.Lock()
	defer h.mu.Unlock()
	if t.users--; t.users == 0 && h.topics[t.name] == t {
		if delete(h.topics, t.name); h.bridge != nil {
			h.bridge.want(t.name, false)
		}
	}
}

// abandonTopics closes all subscribers, since they may have missed a message. Their topics are
// forgotten at once, so that nobody gets a message from after the gap.
func (h *hub) abandonTopics() {
	h.mu.Lock()
	topics := h.topics
	h.topics = map[string]*topic{}
	h.mu.Unlock()
	for _, t := range topics {
		t.abandoned.Store(true)
		for c := range t.members.Members() {
			closeForGap(c)
		}
	}
}

// closeForGap picks a random moment, so that the clients do not all return at once. An event
// stream has no close codes, so it just ends.
func closeForGap(c *reactor.Conn) {
	c.AfterFunc(rand.N(closeSpread), func() {
		c.CloseWithError(&reactor.CloseError{Code: tryAgainLater, Reason: "messages may have been missed"})
	})
}

func (h *hub) count() int {
	h.mu.Lock()
	defer h.mu.Unlock()
	return len(h.topics)
}

// publish returns when this instance's subscribers have m queued. With Redis, m reaches
// even them through Redis, so that all instances have one order.
func (h *hub) publish(name string, m reactor.Message) error {
	if h.bridge == nil {
		h.deliver(name, m)
		return nil
	}
	if h.bridge.queue.crowded() { // A request's message is kept even if its client hangs up.
		charge := int64(len(m.Data) + requestCost)
		if !h.waiting.TryAcquire(charge) {
			return errCrowded
		}
		defer h.waiting.Release(charge)
	}
	done := make(chan error, 1)
	if err := h.bridge.post(name, m, func(err error) { done <- err }); err != nil {
		return err
	}
	return <-done
}

// deliver is for goroutines. It waits for loops that are behind, but for no subscriber.
func (h *hub) deliver(name string, m reactor.Message) {
	h.mu.Lock()
	t := h.topics[name]
	h.mu.Unlock()
	// The write refuses text that is not UTF-8, which only a stranger to Redis could have sent.
	if t != nil && t.members.WriteMessage(m) == nil && t.members.Behind() {
		t.members.Wait(context.Background())
	}
}

// add runs before the client can know that its request has succeeded.
func (t *topic) add(c *reactor.Conn) {
	t.members.Add(c)
	if t.abandoned.Load() { // It was abandoned during the request.
		closeForGap(c)
	}
}

// stream is the setup of an event stream.
func (t *topic) stream(c *reactor.Conn) reactor.Handler {
	t.add(c)
	return reactor.Handler{OnClose: t.onClose}
}

// join is the setup of a WebSocket.
func (t *topic) join(ws *reactor.WebSocket) reactor.WebSocketHandler {
	t.add(ws.Conn())
	return t.handler
}

// listen is join for a client that may not publish.
func (t *topic) listen(ws *reactor.WebSocket) reactor.WebSocketHandler {
	handler := t.join(ws)
	handler.OnMessage = func(*reactor.WebSocket, reactor.Message) error {
		return &reactor.CloseError{Code: policyViolation, Reason: "publishing needs the token"}
	}
	return handler
}

func (t *topic) onMessage(_ *reactor.WebSocket, m reactor.Message) error {
	return t.members.WriteMessage(m)
}

// forward is onMessage with Redis. A client whose message may be lost is closed, since
// the protocol has no other way to tell it.
func (t *topic) forward(ws *reactor.WebSocket, m reactor.Message) error {
	h := t.hub
	crowded, charge := h.bridge.queue.crowded(), int64(0)
	if crowded && len(m.Data) > smallMessage {
		if charge = int64(len(m.Data)); !h.waiting.TryAcquire(charge) {
			return &reactor.CloseError{Code: tryAgainLater, Reason: errCrowded.Error()}
		}
	}
	finished := make(chan struct{})
	done := func(err error) {
		if err != nil {
			ws.Close(tryAgainLater, errRedisAway.Error())
		}
		if charge > 0 {
			h.waiting.Release(charge)
		}
		close(finished)
	}
	if err := h.bridge.post(t.name, m, done); err != nil {
		done(err)
	} else if crowded { // So each client adds only one message to a crowded queue.
		// Await fails only for a client that has gone, and the messages that it left behind are still wanted.
		ws.Conn().Await(func(ctx context.Context) error {
			select {
			case <-finished:
			case <-ctx.Done():
			}
			return nil
		}, func(error) error { return nil })
	}
	return nil
}

func (t *topic) onClose(c *reactor.Conn, err error) {
	t.release()
	if errors.Is(err, reactor.ErrOutputLimit) || errors.Is(err, reactor.ErrMemoryLimit) || errors.Is(err, reactor.ErrHeartbeat) {
		slog.Warn("dropped a subscriber", "peer", c.RemoteAddr().String(), "topic", t.name, "err", err)
	}
}

// connect starts the hub's bridge, and waits for its first attempt to reach Redis. Clients
// that wait for Redis may hold half as much again as memoryLimit, unless that is 0.
func (h *hub) connect(address string, memoryLimit int64) (err error) {
	if h.bridge, err = newBridge(address, h.deliver); err != nil {
		return err
	}
	h.waiting = semaphore.NewWeighted(cmp.Or(memoryLimit/2, math.MaxInt64))
	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	running.Go(func() { h.bridge.run(ctx, h.abandonTopics) })
	<-h.bridge.tried
	h.disconnect = func() { cancel(); running.Wait() }
	return nil
}

// flush waits for the messages that are on their way through Redis. If ctx ends first, it gives
// them up, so that their senders are told.
func (h *hub) flush(ctx context.Context) {
	if h.bridge != nil && !h.bridge.flush(ctx) {
		slog.Warn("gave up any messages that were waiting for Redis")
		h.disconnect()
	}
}
