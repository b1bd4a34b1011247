//go:build unix

package clients

import (
	"context"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
)

// A strictLog fails the test at any line, since that is how go-redis warns.
type strictLog struct{ t *testing.T }

func (l strictLog) Printf(_ context.Context, format string, args ...any) {
	l.t.Errorf("go-redis logged %q, want nothing", fmt.Sprintf(format, args...))
}

func expect[T comparable](t *testing.T, cmd interface{ Result() (T, error) }, want T) {
	t.Helper()
	if got, err := cmd.Result(); err != nil || got != want {
		t.Errorf("got %.200s, %v; want %.200s", fmt.Sprintf("%#v", got), err, fmt.Sprintf("%#v", want))
	}
}

func TestGoRedis(t *testing.T) {
	redis.SetLogger(strictLog{t})
	ctx, addr := t.Context(), start(t)
	c := redis.NewClient(&redis.Options{Addr: addr})
	defer c.Close()

	// The client falls back to RESP2 in silence, so ask what was agreed.
	reply, err := c.Do(ctx, "HELLO").Result()
	if hello, _ := reply.(map[any]any); err != nil || hello["proto"] != int64(3) {
		t.Errorf("HELLO = %v, %v; want a map with proto 3", reply, err)
	}
	expect(t, c.Ping(ctx), "PONG")
	expect(t, c.Echo(ctx, "hi"), "hi")
	if got, err := c.Get(ctx, "k").Result(); err != redis.Nil {
		t.Errorf("Get of a missing key = %q, %v; want redis.Nil", got, err)
	}

	// These go out as a plain SET, and with EX, PX and KEEPTTL.
	for _, ttl := range []time.Duration{0, time.Hour, time.Hour + time.Millisecond, redis.KeepTTL} {
		expect(t, c.Set(ctx, "k", ttl.String(), ttl), "OK")
		expect(t, c.Get(ctx, "k"), ttl.String())
	}
	large := strings.Repeat("\x00\r\n\xff", 1<<16)
	expect(t, c.Set(ctx, "k", large, time.Hour), "OK")
	expect(t, c.Get(ctx, "k"), large)

	expect(t, c.Incr(ctx, "n"), 1)
	expect(t, c.IncrBy(ctx, "n", 10), 11)
	expect(t, c.Decr(ctx, "n"), 10)
	expect(t, c.DecrBy(ctx, "n", 15), -5)
	if got, err := c.Incr(ctx, "k").Result(); !redis.HasErrorPrefix(err, "value is not an integer") {
		t.Errorf("Incr of text = %d, %v; want an error that it is not an integer", got, err)
	}

	pipe := c.Pipeline()
	get, del := pipe.Get(ctx, "n"), pipe.Del(ctx, "k", "n", "other")
	pipe.Exec(ctx) // Each command holds its own error.
	expect(t, get, "-5")
	expect(t, del, 2)

	if info, err := c.InfoMap(ctx).Result(); err != nil || info["Persistence"]["loading"] != "0" {
		t.Errorf("InfoMap = %v, %v; want loading 0 under Persistence", info, err)
	}

	named := redis.NewClient(&redis.Options{Addr: addr, ClientName: "me"})
	defer named.Close()
	expect(t, named.Ping(ctx), "PONG")
}
