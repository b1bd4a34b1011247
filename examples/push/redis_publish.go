package main

// This file is the bridge's way out to Redis.

import (
	"context"
	"log/slog"

	"github.com/gobwas/ws"
	"github.com/redis/go-redis/v9"
)

// maxOutgoing bounds the bytes that are on their way through Redis and back. Redis
// cuts off a subscriber that is 32 MiB behind, and all its topics with it.
const maxOutgoing = 8 << 20

// An outgoing is a message that waits for Redis.
type outgoing struct {
	channel string
	payload []byte
	result  chan error
}

func newOutgoing(topic string, op ws.OpCode, message []byte) *outgoing {
	return &outgoing{channelPrefix + topic, append([]byte{byte(op)}, message...), make(chan error, 1)}
}

func (m *outgoing) weight() int64 { return int64(len(m.payload)) + 1024 }

// tryPost queues m if there is room.
func (b *bridge) tryPost(m *outgoing) bool {
	if !b.room.TryAcquire(m.weight()) {
		return false
	}
	b.outgoing <- m
	return true
}

// post waits for room, and queues m.
func (b *bridge) post(ctx context.Context, m *outgoing) error {
	err := b.room.Acquire(ctx, m.weight())
	if err == nil {
		b.outgoing <- m
	}
	return err
}

// publish returns when this instance's subscribers have m queued.
func (b *bridge) publish(ctx context.Context, m *outgoing) error {
	if !b.up.Load() {
		return errRedisAway
	}
	if err := b.post(ctx, m); err != nil {
		return err
	}
	return <-m.result
}

// flush waits for the messages that are queued.
func (b *bridge) flush(ctx context.Context) {
	if b.room.Acquire(ctx, maxOutgoing) == nil {
		b.room.Release(maxOutgoing)
	}
}

// send publishes what is queued, in order and in batches, until ctx ends.
func (b *bridge) send(ctx context.Context) {
	for {
		var batch []*outgoing
		select {
		case m := <-b.outgoing:
			for batch = append(batch, m); len(b.outgoing) > 0; {
				batch = append(batch, <-b.outgoing)
			}
		case <-ctx.Done():
			return
		}
		err := b.sendBatch(ctx, batch)
		for _, m := range batch {
			m.result <- err
			b.room.Release(m.weight())
		}
	}
}

func (b *bridge) sendBatch(ctx context.Context, batch []*outgoing) error {
	if !b.up.Load() {
		return errRedisAway
	}
	_, err := b.client.Pipelined(ctx, func(p redis.Pipeliner) error {
		for _, m := range batch {
			p.Publish(ctx, m.channel, m.payload)
		}
		return nil
	})
	if err != nil {
		b.lose(err)
		return err
	}
	select {
	case <-b.sync(): // They have come back, so publishers cannot outrun our own subscription.
	case <-ctx.Done():
	}
	return nil
}

// lose notes that Redis is away, until subscribe finds otherwise.
func (b *bridge) lose(err error) {
	if b.up.Swap(false) {
		slog.Error("Redis is away; no message is delivered until it is back", "err", err)
	}
}
