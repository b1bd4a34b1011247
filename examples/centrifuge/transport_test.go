//go:build unix

package main

import (
	"fmt"
	"net/http"
	"regexp"
	"runtime"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/gorilla/websocket"
)

func TestAnIdleClientHasNoGoroutine(t *testing.T) {
	s := start(t)
	s.login("first", "a")
	before := runtime.NumGoroutine()
	var all []*rawClient
	for i := range 100 {
		all = append(all, s.login(fmt.Sprint(i), "a"))
	}
	becomes(t, func() int { return max(runtime.NumGoroutine(), before+10) }, before+10)
	for _, c := range all {
		c.Close()
	}
}

func TestCommandsKeepTheirOrderAndBadInputGetsItsCode(t *testing.T) {
	s := spawn(t, "-public", "*")
	c := s.dial()
	c.call("connect", `{"token":%q}`, tokenFor("ann", time.Hour))
	for i := range 50 {
		c.call("subscribe", `{"channel":"%d"}`, i)
		c.call("presence_stats", `{"channel":"%d"}`, i)
	}
	c.expect(`"connect":`)
	for range 50 {
		c.expect(`"subscribe":`)
		c.expect(`"num_clients":1`)
	}
	c.call("presence", `{"channel":"another"}`)
	c.expect(`"code":103`)

	for message, want := range map[string]string{
		"": "close 3501", "not JSON": "close 3501", `{"id":1,"subscribe":{"channel":"before login"}}`: "close 3501",
		strings.Repeat("x", maxCommand+1): "close 1009",
	} {
		c := s.dial()
		equal(t, c.WriteMessage(websocket.TextMessage, []byte(message)), nil)
		c.expect(want)
	}
}

func TestASlowClientGetsAnUnbrokenRunAndThen3008AndCanRecover(t *testing.T) {
	eachScheme(t, func(t *testing.T, flags []string) {
		const size, count = 128 << 10, 3 * maxLag / (128 << 10)
		s, padding := spawn(t, append(flags, "-public", "a")...), strings.Repeat("x", size)
		data := func(i int) string { return fmt.Sprintf(`"%d %s"`, i, padding) }
		slow, quick := s.login("slow"), s.login("quick", "a")
		slow.call("subscribe", `{"channel":"a"}`)
		epoch := regexp.MustCompile(`"epoch":"\w+"`).FindString(slow.expect(`"subscribe":`))
		for i := range count {
			s.publish("a", data(i))
			quick.expect(data(i))
		}
		got := 0
		for ; ; got++ {
			push, err := slow.next()
			if err != nil {
				equal(t, err.Error(), "websocket: close 3008: slow")
				break
			}
			equal(t, strings.Contains(push, data(got)), true)
		}
		if got*size < maxLag || got*size > 2*maxLag {
			t.Errorf("the server kept %d bytes for it, want a little over %d", got*size, maxLag)
		}

		again := s.login("slow") // The reply is larger than maxLag.
		again.call("subscribe", `{"channel":"a","recover":true,"offset":%d,%s}`, got, epoch)
		equal(t, strings.Count(again.expect(`"recovered":true`), padding), count-got)
	})
}

func TestWhileRedisHangsTheLoopServesOthersAndPublishingGives503(t *testing.T) {
	t.Setenv("GOMAXPROCS", "1") // so that there is one loop
	addr, redis := startRedis(t)
	s := spawn(t, "-redis", "redis://"+addr+"?io_timeout=1h", "-public", "b")
	waiting, leaving := s.login("ann"), s.login("bob", "a")
	equal(t, redis.Signal(syscall.SIGSTOP), nil)
	waiting.call("subscribe", `{"channel":"b"}`)
	leaving.Close() // Removing its presence waits too.
	for range 20 {
		s.login("cat")
	}
	equal(t, redis.Signal(syscall.SIGCONT), nil)
	waiting.expect(`"subscribe":`)

	redis.Kill()
	becomes(t, func() int { status, _ := s.post(testKey, `{"channel":"b","data":1}`); return status }, http.StatusServiceUnavailable)
}

func TestAtSIGTERMClosesAreSpreadAndPresenceIsRemoved(t *testing.T) {
	const clients = 40
	addr, _ := startRedis(t)
	s, other := spawn(t, "-redis", addr), spawn(t, "-redis", addr)
	watcher := other.login("watcher", "a")
	type ending struct {
		err error
		at  time.Time
	}
	endings := make(chan ending, clients)
	for i := range clients {
		c := s.dial() // One has not even logged in.
		if i > 0 {
			c.Close()
			c = s.login(fmt.Sprint(i), "a")
		}
		go func() { _, err := c.next(); c.Close(); endings <- ending{err, time.Now()} }()
	}
	watcher.call("presence_stats", `{"channel":"a"}`)
	watcher.expect(fmt.Sprintf(`"num_clients":%d,`, clients))

	s.terminate()
	var times []time.Time
	for range clients {
		e := await(t, endings)
		equal(t, fmt.Sprint(e.err), "websocket: close 3001: shutdown")
		times = append(times, e.at)
	}
	if spread := slices.MaxFunc(times, time.Time.Compare).Sub(slices.MinFunc(times, time.Time.Compare)); spread < closeSpread/3 {
		t.Errorf("all closed within %v, want about %v", spread, closeSpread)
	}
	equal(t, s.wait(), nil)
	watcher.call("presence_stats", `{"channel":"a"}`)
	watcher.expect(`"num_clients":1,`)
}
