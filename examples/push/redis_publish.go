package main

// This file is the bridge's way out to Redis.

import (
	"context"
	"sync"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/reactor/reactor"
)

const (
	// maxInFlight bounds the bytes that are on their way through Redis and back. By
	// default, Redis cuts off a subscriber that stays 8 MiB behind.
	maxInFlight = 4 << 20

	maxBatch = 256 << 10 // bytes after which a pipeline takes no further message
	overhead = 1 << 10   // what a message costs beside its payload, in bytes
	framing  = 32        // what RESP adds to a PUBLISH, in bytes

	// slowestLink is in bytes a second. Redis says nothing until it has a whole message,
	// so on the publishing connection only a rate can tell slowness from silence.
	slowestLink = 16 << 10
)

// An outgoing is a message that waits for Redis.
type outgoing struct {
	channel string
	payload []byte
	done    func(error) // gets nil once this instance's subscribers have the message queued
}

func weight(payload []byte) int { return len(payload) + overhead }

// A queue holds messages in order. Its users bound it, by waiting while it is crowded.
type queue struct {
	wake chan struct{} // There may be a batch to take.

	mu       sync.Mutex
	waiting  []outgoing
	held     int // the weight of all the messages that are not done
	inFlight int // the weight of those that have been taken
}

func newQueue() *queue { return &queue{wake: make(chan struct{}, 1)} }

func (q *queue) add(m outgoing) {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.waiting, q.held = append(q.waiting, m), q.held+weight(m.payload)
	notify(q.wake)
}

func (q *queue) crowded() bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	return q.held >= maxInFlight
}

// take returns the next batch and its weight, for a later call of finish. It returns
// nothing while too much is in flight.
func (q *queue) take() (batch []outgoing, size int) {
	q.mu.Lock()
	defer q.mu.Unlock()
	for len(q.waiting) > 0 && size < maxBatch && q.inFlight < maxInFlight {
		batch, size = append(batch, q.waiting[0]), size+weight(q.waiting[0].payload)
		q.waiting[0], q.waiting = outgoing{}, q.waiting[1:]
	}
	q.inFlight += size
	return batch, size
}

func (q *queue) finish(batch []outgoing, size int, err error) {
	q.mu.Lock()
	q.held, q.inFlight = q.held-size, q.inFlight-size
	q.mu.Unlock()
	notify(q.wake)
	for _, m := range batch {
		m.done(err)
	}
}

// failAll fails the messages that have not been taken.
func (q *queue) failAll(err error) {
	q.mu.Lock()
	all := q.waiting
	q.waiting = nil
	for _, m := range all {
		q.held -= weight(m.payload)
	}
	q.mu.Unlock()
	for _, m := range all {
		m.done(err)
	}
}

// post queues a copy of m without blocking. Unless it returns an error, done
// is called once, on another goroutine.
func (b *bridge) post(topic string, m reactor.Message, done func(error)) error {
	if !b.up.Load() {
		return errRedisAway
	}
	kind := byte(kindBinary)
	if m.Text {
		kind = kindText
	}
	b.queue.add(outgoing{b.prefix + topic, append([]byte{kind}, m.Data...), done})
	return nil
}

// flush waits for the messages that are queued, by sending one to no topic behind them.
// It returns false if ctx ends first.
func (b *bridge) flush(ctx context.Context) bool {
	done := make(chan struct{})
	if b.post("", reactor.Message{}, func(error) { close(done) }) == nil {
		select {
		case <-done:
		case <-ctx.Done():
			return false
		}
	}
	return true
}

// send publishes what is queued, in order, until ctx and the subscription end. A failure
// of its own connection leaves the subscription alone.
func (b *bridge) send(ctx context.Context) {
	options := b.options
	client := redis.NewClient(&options)
	context.AfterFunc(ctx, func() { client.Close() }) // Cancelling alone does not interrupt go-redis.
	check := time.NewTicker(redisCheck)
	defer check.Stop()
	for {
		batch, size := b.queue.take()
		if len(batch) == 0 && b.up.Load() {
			select {
			case <-b.queue.wake:
				continue
			case <-check.C:
			case <-ctx.Done():
			}
		}
		err := b.pipeline(ctx, client, batch)
		if ctx.Err() != nil {
			b.queue.finish(batch, size, context.Cause(ctx))
			return
		}
		if b.setState(err); err != nil {
			b.queue.finish(batch, size, err)
			b.queue.failAll(err)
			select {
			case <-check.C:
			case <-ctx.Done():
			}
		} else if len(batch) > 0 {
			r := b.nextRound() // It is not nil, since the subscription waits for send to return.
			b.pending.Go(func() { <-r.done; b.queue.finish(batch, size, r.err) })
		}
	}
}

// pipeline returns when Redis has published the batch. An empty batch is a check, which
// also keeps Redis from closing the connection as idle. Under TLS, go-redis would not
// notice that until a message had been lost on it.
func (b *bridge) pipeline(ctx context.Context, client *redis.Client, batch []outgoing) error {
	bytes := 0
	for _, m := range batch {
		bytes += len(m.channel) + len(m.payload) + framing
	}
	ctx, cancel := context.WithTimeout(ctx, redisSilence+time.Duration(bytes)*time.Second/slowestLink)
	defer cancel()
	p := client.Pipeline()
	for _, m := range batch {
		p.Publish(ctx, m.channel, m.payload)
	}
	if !b.up.Load() {
		p.Publish(ctx, b.prefix, "") // An ACL might allow a ping and not this.
	} else if len(batch) == 0 {
		p.Ping(ctx)
	}
	_, err := p.Exec(ctx)
	return err
}
