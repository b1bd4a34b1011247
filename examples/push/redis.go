package main

import (
	"context"
	"errors"
	"log/slog"
	"strings"
	"sync"
	"sync/atomic"
	"time"
	"unicode/utf8"

	"golang.org/x/sync/semaphore"

	"github.com/gobwas/ws"
	"github.com/redis/go-redis/v9"
	"github.com/redis/go-redis/v9/logging"
)

// A bridge shares topics with other instances through Redis pub/sub. A topic's
// channel is its name behind channelPrefix, and a message is its opcode, one byte,
// and then its payload.
type bridge struct {
	client   *redis.Client
	deliver  func(topic string, op ws.OpCode, message []byte)
	up       atomic.Bool   // Redis answers, and knows of our topics.
	nudge    chan struct{} // There are changes.
	outgoing chan *outgoing
	room     *semaphore.Weighted // for outgoing, which therefore never blocks

	mu      sync.Mutex
	wanted  map[string]bool // channels
	changed map[string]bool // since Redis was last told
	told    chan struct{}   // closed when it next has been, or is found to be away
}

const (
	channelPrefix = "push:"
	redisTimeout  = 2 * time.Second
	redisCheck    = 250 * time.Millisecond // between pings, and between attempts to connect
)

var errRedisAway = errors.New("redis is away")

func init() { logging.Disable() } // The bridge logs each outage once.

// newBridge takes HOST:PORT, or a URL such as rediss://user:password@host.
func newBridge(address string, deliver func(string, ws.OpCode, []byte)) (*bridge, error) {
	if !strings.Contains(address, "://") {
		address = "redis://" + address
	}
	opts, err := redis.ParseURL(address)
	if err != nil {
		return nil, err
	}
	opts.MaxRetries = -1 // A PUBLISH that is tried again may be delivered twice.
	opts.DialerRetries, opts.DialTimeout, opts.ReadTimeout, opts.WriteTimeout = 1, redisTimeout, redisTimeout, redisTimeout
	return &bridge{
		client: redis.NewClient(opts), deliver: deliver, nudge: make(chan struct{}, 1),
		outgoing: make(chan *outgoing, maxOutgoing/1024), room: semaphore.NewWeighted(maxOutgoing),
		wanted: map[string]bool{}, changed: map[string]bool{}, told: make(chan struct{}),
	}, nil
}

// want subscribes to a topic or unsubscribes, without blocking. It returns what sync does.
func (b *bridge) want(topic string, wanted bool) <-chan struct{} {
	b.mu.Lock()
	if b.changed[channelPrefix+topic] = true; wanted {
		b.wanted[channelPrefix+topic] = true
	} else {
		delete(b.wanted, channelPrefix+topic)
	}
	b.mu.Unlock()
	return b.sync()
}

// sync returns a channel that is closed when Redis has our subscriptions as they are
// now, and we have all that it had for us. It is also closed if Redis is away.
func (b *bridge) sync() <-chan struct{} {
	b.mu.Lock()
	defer b.mu.Unlock()
	select {
	case b.nudge <- struct{}{}:
	default:
	}
	return b.told
}

// takeChanges returns what Redis has to be told: on a new connection, everything.
func (b *bridge) takeChanges(everything bool) (add, drop []string, told chan struct{}) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if everything {
		b.changed = b.wanted
	}
	for channel := range b.changed {
		if b.wanted[channel] {
			add = append(add, channel)
		} else {
			drop = append(drop, channel)
		}
	}
	told, b.told, b.changed = b.told, make(chan struct{}), map[string]bool{}
	return add, drop, told
}

// run keeps a subscription open until ctx ends.
func (b *bridge) run(ctx context.Context) {
	for first := true; ; first = false {
		err := b.subscribe(ctx)
		if ctx.Err() != nil {
			return
		}
		if first && !b.up.Load() {
			slog.Error("cannot reach Redis; no message is delivered until that works", "err", err)
		}
		b.lose(err)
		select {
		case <-time.After(redisCheck):
		case <-ctx.Done():
		}
	}
}

// subscribe serves one connection to Redis, until that fails.
func (b *bridge) subscribe(ctx context.Context) error {
	ctx, fail := context.WithCancelCause(ctx)
	sub, pongs := b.client.Subscribe(ctx), make(chan struct{}, 1)
	var receiver sync.WaitGroup
	defer receiver.Wait()
	defer sub.Close()
	defer fail(nil)
	receiver.Go(func() { fail(b.receive(ctx, sub, pongs)) })

	for first := true; ctx.Err() == nil; first = false {
		add, drop, told := b.takeChanges(first)
		err := tell(ctx, sub, add, drop, pongs)
		if err == nil && !b.up.Load() { // Publishing has connections of its own, which must work too.
			if err = b.client.Publish(ctx, channelPrefix, "").Err(); err == nil {
				b.up.Store(true)
				slog.Info("connected to Redis")
			}
		}
		if close(told); err != nil {
			return err
		}
		select {
		case <-b.nudge:
		case <-time.After(redisCheck):
		case <-ctx.Done():
		}
	}
	return context.Cause(ctx)
}

// tell follows the changes with a ping, whose answer shows that they have been made.
func tell(ctx context.Context, sub *redis.PubSub, add, drop []string, pongs <-chan struct{}) (err error) {
	if len(add) > 0 {
		err = sub.Subscribe(ctx, add...)
	}
	if len(drop) > 0 && err == nil {
		err = sub.Unsubscribe(ctx, drop...)
	}
	if err == nil {
		err = sub.Ping(ctx)
	}
	if err != nil {
		return err
	}
	select {
	case <-pongs:
		return nil
	case <-time.After(redisTimeout):
		return errors.New("no answer to a ping")
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

func (b *bridge) receive(ctx context.Context, sub *redis.PubSub, pongs chan<- struct{}) error {
	for {
		news, err := sub.Receive(ctx)
		if err != nil {
			return err
		}
		switch news := news.(type) {
		case *redis.Pong:
			select {
			case pongs <- struct{}{}:
			default:
			}
		case *redis.Message:
			// Anyone can publish to Redis, and a bad message would fail every subscriber.
			if p := []byte(news.Payload); len(p) > 0 && len(p) <= 1+maxMessage {
				if op := ws.OpCode(p[0]); op == ws.OpBinary || op == ws.OpText && utf8.Valid(p[1:]) {
					b.deliver(strings.TrimPrefix(news.Channel, channelPrefix), op, p[1:])
				}
			}
		}
	}
}
