package main

import (
	"context"
	"errors"
	"log/slog"
	"strings"
	"sync"

	"github.com/gobwas/ws"
	"github.com/reactor/reactor"
)

// A hub is the topics that have subscribers on this instance.
type hub struct {
	bridge *bridge // nil without Redis

	mu     sync.Mutex
	topics map[string]*topic
}

// A topic is an endpoint.
type topic struct {
	hub     *hub
	name    string
	members reactor.Group
	ready   <-chan struct{} // closed when Redis has confirmed it or is away; nil without Redis
	users   int             // subscribers, and upgrades under way; guarded by hub.mu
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
func (h *hub) publish(ctx context.Context, name string, op ws.OpCode, message []byte) error {
	if h.bridge != nil {
		return h.bridge.publish(ctx, newOutgoing(name, op, message))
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
	m := newOutgoing(t.name, op, message)
	if t.hub.bridge.tryPost(m) {
		return nil
	}
	// Waiting slows a client that outruns Redis, and keeps its messages in order.
	return c.Await(func(ctx context.Context) error { return t.hub.bridge.post(ctx, m) }, func(err error) error { return err })
}

func (t *topic) left(c *reactor.Conn, err error) {
	t.members.Remove(c)
	t.release()
	if errors.Is(err, reactor.ErrOutputLimit) || errors.Is(err, reactor.ErrMemoryLimit) || errors.Is(err, errNoHeartbeat) {
		slog.Warn("dropped a subscriber", "peer", c.RemoteAddr().String(), "topic", t.name, "err", err)
	}
}

// connect starts the hub's bridge, and waits for its first attempt to reach Redis.
func (h *hub) connect(address string) (stop func(), err error) {
	if h.bridge, err = newBridge(address, h.deliver); err != nil {
		return nil, err
	}
	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	tried := h.bridge.sync()
	running.Go(func() { h.bridge.run(ctx) })
	running.Go(func() { h.bridge.send(ctx) })
	<-tried
	return func() { cancel(); h.bridge.client.Close(); running.Wait() }, nil
}
