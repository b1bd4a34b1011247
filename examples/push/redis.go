package main

// This file is the bridge's subscription: the way in from Redis.

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"os"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/redis/go-redis/v9/logging"
	"github.com/reactor/reactor"
)

// A bridge shares topics with other instances through Redis pub/sub. A topic's
// channel is its name behind a prefix, and a message is its kind, one byte,
// and then its data.
//
// Redis answers a ping only after the messages that it already had for the same
// connection. So a pong proves that every message published before the ping has
// been delivered, and a late pong proves nothing as long as messages keep coming.
type bridge struct {
	options  redis.Options
	prefix   string
	deliver  func(topic string, m reactor.Message)
	queue    *queue
	up       atomic.Bool   // Both the subscription and publishing work.
	tried    chan struct{} // closed when the first attempt to connect has a result
	nudge    chan struct{} // Somebody waits for the next round.
	firstTry sync.Once
	pending  sync.WaitGroup // the batches that wait for their rounds

	mu      sync.Mutex
	changes map[string]bool // whether each channel is wanted, if that has changed since the last round began
	next    *round          // nil while there is no subscription
}

// A round tells Redis of the changes to our channels, and then waits for a pong.
type round struct {
	done chan struct{}
	err  error // set before done is closed
}

func newRound() *round { return &round{done: make(chan struct{})} }

func (r *round) finish(err error) {
	r.err = err
	close(r.done)
}

const (
	redisSilence = 2 * time.Second        // A connection that is silent for this long has failed.
	redisCheck   = 250 * time.Millisecond // between pings, and between attempts to connect
	maxChannels  = 128                    // in one command, so that even a slow link answers in time
)

// The kinds of message are WebSocket's opcodes.
const kindText, kindBinary = 1, 2

var errRedisAway = errors.New("redis is away")

func init() { logging.Disable() } // The bridge logs each outage once.

// errRedisAddress stands for any parser's error, since those quote the address and its password.
var errRedisAddress = errors.New("want HOST:PORT or redis[s]://[USER:PASSWORD@]HOST:PORT[/DATABASE][?OPTIONS], with the password and any other @ percent-encoded")

// parseRedis takes HOST:PORT, or a URL such as rediss://user:password@host.
func parseRedis(address string) (*redis.Options, error) {
	if !strings.Contains(address, "://") {
		address = "redis://" + address
	}
	// A password with a bare /, ? or # ends the host early, and a part of it could pass for an address.
	_, rest, _ := strings.Cut(address, "://")
	if end := strings.IndexAny(rest, "/?#"); end >= 0 && strings.Contains(rest[end:], "@") {
		return nil, errRedisAddress
	}
	options, err := redis.ParseURL(address)
	if err != nil {
		return nil, errRedisAddress
	}
	return options, nil
}

// prefixFor keeps deployments apart by their database numbers, which pub/sub itself ignores.
func prefixFor(database int) string {
	if database == 0 {
		return "push:"
	}
	return fmt.Sprintf("push-%d:", database)
}

func newBridge(address string, deliver func(string, reactor.Message)) (*bridge, error) {
	options, err := parseRedis(address)
	if err != nil {
		return nil, err
	}
	options.MaxRetries = -1 // A PUBLISH that is tried again may be delivered twice.
	options.Protocol = 2    // Under RESP3, go-redis may move a subscription to another server unasked.
	options.DialerRetries, options.DialTimeout = 1, redisSilence
	// go-redis's own timeouts cover a whole reply or pipeline, however large that is.
	options.ReadTimeout, options.WriteTimeout, options.ContextTimeoutEnabled = -1, -1, true
	return &bridge{
		options: *options, prefix: prefixFor(options.DB), deliver: deliver, queue: newQueue(),
		tried: make(chan struct{}), nudge: make(chan struct{}, 1),
	}, nil
}

// want subscribes to a topic or unsubscribes, without blocking. It returns the round
// that will tell Redis. If there is no subscription, it does nothing and returns nil.
func (b *bridge) want(topic string, wanted bool) *round {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.next != nil {
		b.changes[b.prefix+topic] = wanted
		notify(b.nudge)
	}
	return b.next
}

// nextRound asks for a round that has not begun yet. It returns nil if there is no subscription.
func (b *bridge) nextRound() *round {
	b.mu.Lock()
	defer b.mu.Unlock()
	notify(b.nudge)
	return b.next
}

// notify wakes the reader of a channel that has a capacity of one.
func notify(wake chan<- struct{}) {
	select {
	case wake <- struct{}{}:
	default:
	}
}

// beginRound returns what Redis has to be told.
func (b *bridge) beginRound() (r *round, add, drop []string) {
	b.mu.Lock()
	defer b.mu.Unlock()
	for channel, wanted := range b.changes {
		if wanted {
			add = append(add, channel)
		} else {
			drop = append(drop, channel)
		}
	}
	r, b.next, b.changes = cmp.Or(b.next, newRound()), newRound(), map[string]bool{}
	return r, add, drop
}

// endRounds fails those who wait for a subscription that has ended.
func (b *bridge) endRounds(err error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.next != nil {
		b.next.finish(err)
		b.next, b.changes = nil, nil
	}
}

// setState notes that Redis works, if err is nil, or that it is away.
func (b *bridge) setState(err error) {
	first := false
	b.firstTry.Do(func() { first = true })
	switch wasUp := b.up.Swap(err == nil); {
	case err == nil && !wasUp:
		slog.Info("connected to Redis")
	case err != nil && (wasUp || first):
		slog.Error("Redis is away; nothing can be published until it is back", "err", err)
	}
	if first {
		close(b.tried)
	}
}

// run keeps a subscription open until ctx ends. Redis keeps nothing for one that has failed,
// so run then calls lost, and the next subscription begins with no topics.
func (b *bridge) run(ctx context.Context, lost func()) {
	defer b.pending.Wait()
	for ctx.Err() == nil {
		err := b.subscribe(ctx)
		b.endRounds(err)
		if ctx.Err() == nil {
			b.setState(err)
			lost()
		} else {
			b.up.Store(false) // This is no outage, but post must refuse from now on.
		}
		b.queue.failAll(err)
		select {
		case <-time.After(redisCheck):
		case <-ctx.Done():
		}
	}
}

// subscribe serves one connection to Redis, until that fails. Publishing goes on only
// meanwhile, so no message is ever confirmed by the pong of a later connection.
func (b *bridge) subscribe(ctx context.Context) error {
	ctx, fail := context.WithCancelCause(ctx)
	var running sync.WaitGroup
	defer running.Wait()
	defer fail(nil)

	options := b.options
	options.Dialer = dialOnce(ctx, &b.options)
	client := redis.NewClient(&options)
	defer client.Close()
	s := subscription{client.Subscribe(ctx), make(chan struct{}, 1)}
	defer s.Close()
	// The ping connects. If receive did, it would be the only one to learn why Redis refused.
	if err := s.Ping(ctx); err != nil {
		return err
	}
	running.Go(func() { fail(b.receive(ctx, s)) })
	if err := s.awaitPong(ctx); err != nil { // New subscribers do not wait for a Redis that has yet to answer.
		return err
	}

	for first := true; ; first = false {
		r, add, drop := b.beginRound()
		if r.finish(s.tell(ctx, add, drop)); r.err != nil {
			return r.err
		}
		if first {
			running.Go(func() { b.send(ctx) })
		}
		select {
		case <-b.nudge:
		case <-time.After(redisCheck):
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
}

// receive delivers messages and passes on pongs, until the connection fails.
func (b *bridge) receive(ctx context.Context, s subscription) error {
	for {
		news, err := s.Receive(ctx)
		if err != nil {
			return err
		}
		switch news := news.(type) {
		case *redis.Pong:
			notify(s.pongs)
		case *redis.Message:
			// Anyone can publish to Redis, so the message may be none of ours.
			if p := []byte(news.Payload); len(p) > 0 && len(p) <= 1+maxMessage && (p[0] == kindText || p[0] == kindBinary) {
				b.deliver(strings.TrimPrefix(news.Channel, b.prefix), reactor.Message{Data: p[1:], Text: p[0] == kindText})
			}
		}
	}
}

// A subscription is one connection to Redis, with at most one ping unanswered.
type subscription struct {
	*redis.PubSub
	pongs chan struct{}
}

// tell returns when Redis has made the changes.
func (s subscription) tell(ctx context.Context, add, drop []string) error {
	if len(add)+len(drop) == 0 {
		return s.roundTrip(ctx)
	}
	if err := s.change(ctx, s.Subscribe, add); err != nil {
		return err
	}
	return s.change(ctx, s.Unsubscribe, drop)
}

func (s subscription) change(ctx context.Context, command func(context.Context, ...string) error, channels []string) error {
	for some := range slices.Chunk(channels, maxChannels) {
		if err := command(ctx, some...); err != nil {
			return err
		}
		if err := s.roundTrip(ctx); err != nil {
			return err
		}
	}
	return nil
}

func (s subscription) roundTrip(ctx context.Context) error {
	if err := s.Ping(ctx); err != nil {
		return err
	}
	return s.awaitPong(ctx)
}

// awaitPong has no timeout, since any number of messages may be ahead of the pong.
func (s subscription) awaitPong(ctx context.Context) error {
	select {
	case <-s.pongs:
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

// dialOnce returns a dialer for one connection, which is closed when life ends. Left
// to itself, go-redis replaces a subscription's connection, and hides what was missed.
func dialOnce(life context.Context, options *redis.Options) func(context.Context, string, string) (net.Conn, error) {
	var first sync.Once
	failure := errors.New("the subscription was cut")
	return func(ctx context.Context, network, address string) (watched net.Conn, _ error) {
		first.Do(func() {
			nc, err := redis.NewDialer(options)(ctx, network, address)
			if err != nil {
				failure = err
				return
			}
			context.AfterFunc(life, func() { nc.Close() })
			watched = watchedConn{nc}
		})
		if watched == nil {
			return nil, failure
		}
		return watched, nil
	}
}

// A watchedConn fails when a Read has had no byte for redisSilence. The time that is
// spent on delivering messages, between Reads, does not count.
type watchedConn struct{ net.Conn }

func (c watchedConn) Read(p []byte) (n int, err error) {
	// One long wait could also run out because this process, and not Redis, had stalled.
	for range redisSilence / redisCheck {
		c.SetReadDeadline(time.Now().Add(redisCheck))
		if n, err = c.Conn.Read(p); !errors.Is(err, os.ErrDeadlineExceeded) {
			return n, err
		} else if n > 0 {
			return n, nil
		}
	}
	return 0, fmt.Errorf("silent for %v: %w", redisSilence, err)
}

func (c watchedConn) Write(p []byte) (int, error) {
	c.SetWriteDeadline(time.Now().Add(redisSilence)) // Commands are small, and each waits for the last one's answer.
	return c.Conn.Write(p)
}
