package main

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"math"
	"strings"
	"sync"

	"golang.org/x/sync/semaphore"

	"github.com/gobwas/ws"
	"github.com/reactor/reactor"
)

// smallMessage is a size that is not worth a budget, since a connection costs about as much.
const smallMessage = 4 << 10

// A hub is the topics that have subscribers on this instance.
type hub struct {
	bridge  *bridge             // nil without Redis
	waiting *semaphore.Weighted // bytes of the large messages whose clients wait for a crowded bridge

	mu     sync.Mutex
	topics map[string]*topic
}

// A topic is an endpoint.
type topic struct {
	hub     *hub
	name    string
	members reactor.Group
	ready   *round // tells Redis of the topic; nil if there is nothing to wait for
	users   int    // subscribers, and upgrades under way; guarded by hub.mu
}

// acquire returns a topic, which is remembered until the matching release.
func (h *hub) acquire(name string) *topic {
	h.mu.Lock()
	defer h.mu.Unlock()
	t := h.topics[name]
	if t == nil {
		t = &topic{hub: h, name: strings.Clone(name)} // The name must not keep its request alive.
		if h.topics[t.name] = t; h.bridge != nil {
			t.ready = h.bridge.want(t.name, true)
		}
	}
	t.users++
	return t
}

func (t *topic) release() {
	h := t.hub
	h.mu.Lock()
	defer h.mu.Unlock()
	if t.users--; t.users == 0 {
		if delete(h.topics, t.name); h.bridge != nil {
			h.bridge.want(t.name, false)
		}
	}
}

func (h *hub) count() int {
	h.mu.Lock()
	defer h.mu.Unlock()
	return len(h.topics)
}

// publish blocks only with Redis. A message then reaches even this instance's own
// subscribers through Redis, so that all instances have one order.
func (h *hub) publish(name string, op ws.OpCode, message []byte) error {
	if h.bridge != nil {
		done := make(chan error, 1)
		if err := h.bridge.post(name, op, message, func(err error) { done <- err }); err != nil {
			return err
		}
		return <-done
	}
	h.deliver(name, op, message)
	return nil
}

func (h *hub) deliver(name string, op ws.OpCode, message []byte) {
	h.mu.Lock()
	t := h.topics[name]
	h.mu.Unlock()
	if t != nil {
		t.members.Write(frame(op, message))
	}
}

func (t *topic) joined(c *reactor.Conn) { t.members.Add(c) }

func (t *topic) received(c *reactor.Conn, op ws.OpCode, message []byte) error {
	if t.hub.bridge == nil {
		t.members.Write(frame(op, message))
		return nil
	}
	return t.forward(c, op, message)
}

var errRedisBehind = errors.New("too much is waiting for Redis")

// forward passes a client's message to Redis. A client whose message may be lost is
// disconnected, since the protocol has no other way to tell it.
func (t *topic) forward(c *reactor.Conn, op ws.OpCode, message []byte) error {
	h := t.hub
	crowded, charge := h.bridge.queue.crowded(), int64(0)
	if crowded && len(message) > smallMessage {
		if charge = int64(len(message)); !h.waiting.TryAcquire(charge) {
			t.turnAway(c, errRedisBehind)
			return nil
		}
	}
	finished := make(chan struct{})
	done := func(err error) {
		if err != nil {
			t.turnAway(c, errRedisAway)
		}
		h.waiting.Release(charge)
		close(finished)
	}
	if err := h.bridge.post(t.name, op, message, done); err != nil {
		done(err)
	} else if crowded {
		// Reading pauses meanwhile, so each client adds only one message to a crowded queue.
		c.Await(func(context.Context) error { <-finished; return nil }, func(error) error { return nil })
	}
	return nil
}

func (t *topic) turnAway(c *reactor.Conn, why error) {
	const tryAgainLater = 1013
	t.members.Remove(c)
	c.Write(frame(ws.OpClose, ws.NewCloseFrameBody(tryAgainLater, why.Error())))
	c.CloseWithError(why)
}

func (t *topic) left(c *reactor.Conn, err error) {
	t.members.Remove(c)
	t.release()
	if errors.Is(err, reactor.ErrOutputLimit) || errors.Is(err, reactor.ErrMemoryLimit) || errors.Is(err, errNoHeartbeat) {
		slog.Warn("dropped a subscriber", "peer", c.RemoteAddr().String(), "topic", t.name, "err", err)
	}
}

// connect starts the hub's bridge, and waits for its first attempt to reach Redis.
// Clients that wait for Redis may hold half as much again as memoryLimit, unless that is 0.
func (h *hub) connect(address string, memoryLimit int64) (stop func(), err error) {
	if h.bridge, err = newBridge(address, h.deliver); err != nil {
		return nil, err
	}
	h.waiting = semaphore.NewWeighted(cmp.Or(memoryLimit/2, math.MaxInt64))
	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	running.Go(func() { h.bridge.run(ctx) })
	<-h.bridge.tried
	return func() { cancel(); running.Wait() }, nil
}
