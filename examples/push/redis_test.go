//go:build unix

package main

import (
	"fmt"
	"io"
	"net"
	"net/http"
	"os/exec"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/gobwas/ws"

	gorilla "github.com/gorilla/websocket"
	"github.com/redis/go-redis/v9"
)

// startRedis runs a real server on a port of loopback.
func startRedis(t *testing.T, addr string) (signal func(syscall.Signal), kill func()) {
	_, port, _ := net.SplitHostPort(addr)
	cmd := exec.Command(program(t, "redis-server"), "--bind", "127.0.0.1", "--port", port, "--dir", t.TempDir(), "--save", "")
	equal(t, cmd.Start(), nil)
	kill = sync.OnceFunc(func() { cmd.Process.Kill(); cmd.Wait() })
	t.Cleanup(kill)
	return func(s syscall.Signal) { cmd.Process.Signal(s) }, kill
}

func TestTwoInstancesShareTopicsThroughARedisThatComesAndGoes(t *testing.T) {
	free := must(net.Listen("tcp", "127.0.0.1:0"))
	addr := free.Addr().String()
	free.Close()
	one := spawn(t, "-redis", addr)
	healthIs := func(status int, all ...*instance) {
		t.Helper()
		for _, s := range all {
			becomes(t, func() int { return s.status("GET", "/healthz", "") }, status)
		}
	}
	healthIs(http.StatusServiceUnavailable, one)
	_, kill := startRedis(t, addr)
	two := spawn(t, "-redis", "redis://"+addr)
	healthIs(http.StatusOK, one, two)

	admin := redis.NewClient(&redis.Options{Addr: addr})
	defer admin.Close()
	channels := func() string {
		return fmt.Sprint(slices.Sorted(slices.Values(admin.PubSubChannels(t.Context(), "*").Val())))
	}
	for i := range 20 {
		c := two.subscribe(fmt.Sprint(i))
		one.publish(fmt.Sprint(i), "at once")
		c.expect(gorilla.TextMessage, "at once")
		c.Close()
	}
	becomes(t, channels, "[]")

	a, b := one.subscribe("t"), two.subscribe("t")
	equal(t, channels(), "[push:t]")
	bothHearBoth := func() {
		t.Helper()
		for i := range 50 {
			equal(t, a.WriteMessage(gorilla.BinaryMessage, []byte{byte(i), 0xff}), nil)
		}
		for i := range 50 {
			a.expect(gorilla.BinaryMessage, string([]byte{byte(i), 0xff}))
			b.expect(gorilla.BinaryMessage, string([]byte{byte(i), 0xff}))
		}
		two.publish("t", "text")
		a.expect(gorilla.TextMessage, "text")
		b.expect(gorilla.TextMessage, "text")
	}
	for _, bad := range []string{"", "\x01\xff", "\x08a close frame"} {
		equal(t, admin.Publish(t.Context(), "push:t", bad).Err(), nil)
	}
	bothHearBoth()

	kill()
	healthIs(http.StatusServiceUnavailable, one, two)
	equal(t, one.status("POST", "/publish?topic=t", "refused"), http.StatusServiceUnavailable)
	late := two.subscribe("late")
	signal, _ := startRedis(t, addr)
	healthIs(http.StatusOK, one, two)
	bothHearBoth()
	one.publish("late", "it joined while Redis was away")
	late.expect(gorilla.TextMessage, "it joined while Redis was away")

	signal(syscall.SIGSTOP) // A Redis that hangs is away too.
	healthIs(http.StatusServiceUnavailable, one, two)
	signal(syscall.SIGCONT)
	healthIs(http.StatusOK, one, two)
	bothHearBoth()

	one.publish("t", "the last")
	go one.stop()
	a.expect(gorilla.TextMessage, "the last")
	a.expectClose(gorilla.CloseGoingAway)
}

func withRedis(t *testing.T) *instance {
	free := must(net.Listen("tcp", "127.0.0.1:0"))
	free.Close()
	startRedis(t, free.Addr().String())
	s := spawn(t, "-redis", free.Addr().String())
	becomes(t, func() int { return s.status("GET", "/healthz", "") }, http.StatusOK)
	return s
}

func TestWithRedisAClientMaySendAndHangUp(t *testing.T) {
	s := withRedis(t)
	listener := s.subscribe("t")
	for range 10 {
		c := s.subscribe("t")
		must(io.WriteString(c.NetConn(), strings.Repeat(masked(ws.OpText, true, "hello"), 5)))
		c.Close()
		for range 5 {
			listener.expect(gorilla.TextMessage, "hello")
		}
	}
}

func TestBusyClientsCannotMakeRedisCutTheInstanceOff(t *testing.T) {
	s, large := withRedis(t), masked(ws.OpBinary, true, strings.Repeat("x", maxMessage))
	quiet := s.subscribe("quiet")
	var senders sync.WaitGroup
	for i := range 64 {
		c := s.subscribe(fmt.Sprint(i))
		senders.Go(func() { io.WriteString(c.NetConn(), large) })
	}
	for i := range 20 {
		s.publish("quiet", fmt.Sprint(i))
		quiet.expect(gorilla.TextMessage, fmt.Sprint(i))
	}
	senders.Wait()
}
