//go:build unix

package main

// These tests use the SDKs, unchanged.

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	sdk "github.com/centrifugal/centrifuge-go"
)

var formats = map[string]func(string, sdk.Config) *sdk.Client{"json": sdk.NewJsonClient, "protobuf": sdk.NewProtobufClient}

// goClient subscribes to "numbers". Its events are the lines that client.mjs prints.
func goClient(t *testing.T, endpoint, format string, config sdk.Config) (*sdk.Subscription, <-chan string) {
	config.MinReconnectDelay, config.MaxReconnectDelay, config.HandshakeTimeout = 20*time.Millisecond, 200*time.Millisecond, patience
	client, events := formats[format](endpoint, config), make(chan string, 10_000)
	t.Cleanup(client.Close)
	client.OnDisconnected(func(e sdk.DisconnectedEvent) { events <- fmt.Sprintln("disconnected", e.Code, e.Reason) })
	numbers := must(client.NewSubscription("numbers"))
	numbers.OnSubscribed(func(e sdk.SubscribedEvent) {
		if e.WasRecovering && !e.Recovered {
			events <- "lost"
		} else {
			events <- "subscribed"
		}
	})
	numbers.OnPublication(func(e sdk.PublicationEvent) { events <- string(e.Data) })
	equal(t, errors.Join(numbers.Subscribe(), client.Connect()), nil)
	return numbers, events
}

func nodeClient(t *testing.T, endpoint, format, certFile string) <-chan string {
	_, err := os.Stat("node_modules")
	need(t, "npm ci", err)
	cmd := exec.Command(program(t, "node"), "client.mjs", endpoint, format, tokenFor("node", time.Hour, "numbers"))
	cmd.Env, cmd.Stderr = append(os.Environ(), "NODE_EXTRA_CA_CERTS="+certFile), t.Output()
	lines, events := bufio.NewScanner(must(cmd.StdoutPipe())), make(chan string, 10_000)
	equal(t, cmd.Start(), nil)
	t.Cleanup(func() { cmd.Process.Kill(); cmd.Wait() })
	go func() {
		for lines.Scan() {
			events <- lines.Text()
		}
		events <- "node ended"
	}()
	return events
}

func TestAClientRefreshesSeesPresenceAndMayNotPublish(t *testing.T) {
	eachScheme(t, func(t *testing.T, flags []string) {
		for format := range formats {
			t.Run(format, func(t *testing.T) {
				t.Parallel()
				s, asked := spawn(t, flags...), make(chan struct{}, 100)
				numbers, events := goClient(t, s.endpoint, format, sdk.Config{TLSConfig: s.tls, GetToken: func(sdk.ConnectionTokenEvent) (string, error) {
					asked <- struct{}{}
					return tokenFor("ann", 3*time.Second, "numbers"), nil
				}})
				equal(t, await(t, events), "subscribed")
				for range 3 { // The SDK asks for the third only once the server has taken the second.
					await(t, asked)
				}
				s.login("bob", "numbers")
				var users []string
				for _, info := range must(numbers.Presence(t.Context())).Clients {
					users = append(users, info.User)
				}
				equal(t, fmt.Sprint(slices.Sorted(slices.Values(users))), "[ann bob]")

				_, err := numbers.Publish(t.Context(), []byte(`"mine"`))
				equal(t, fmt.Sprint(err), "103: permission denied")
				s.publish("numbers", `{"é":"世"}`)
				equal(t, await(t, events), `{"é":"世"}`) // and not "subscribed", as after a reconnect
			})
		}
	})
}

// A balancer deals connections to instances in turn, and can reset them.
type balancer struct {
	addr string

	mu    sync.Mutex
	conns []*net.TCPConn
}

func newBalancer(t *testing.T, instances ...*instance) *balancer {
	ln := must(net.Listen("tcp", "127.0.0.1:0"))
	t.Cleanup(func() { ln.Close() })
	b := &balancer{addr: ln.Addr().String()}
	go func() {
		for turn := 0; ; turn++ {
			near, err := ln.Accept()
			if err != nil {
				return
			}
			far, err := net.Dial("tcp", instances[turn%len(instances)].addr)
			if err != nil {
				near.Close()
				continue
			}
			b.mu.Lock()
			b.conns = append(b.conns, near.(*net.TCPConn), far.(*net.TCPConn))
			b.mu.Unlock()
			go func() { io.Copy(near, far); near.Close() }()
			go func() { io.Copy(far, near); far.Close() }()
		}
	}()
	return b
}

func (b *balancer) resetAll() {
	b.mu.Lock()
	defer b.mu.Unlock()
	for _, c := range b.conns {
		c.SetLinger(0)
		c.Close()
	}
	b.conns = nil
}

func TestEveryClientGetsEveryMessageOnceThroughResetsAndAKilledInstance(t *testing.T) {
	eachScheme(t, func(t *testing.T, flags []string) {
		redis, _ := startRedis(t)
		survivor, victim := spawn(t, append(flags, "-redis", redis)...), spawn(t, append(flags, "-redis", "redis://"+redis)...)
		b := newBalancer(t, survivor, victim)
		endpoint, certFile := "ws://"+b.addr+"/connection/websocket", ""
		if flags != nil {
			endpoint, certFile = "wss"+endpoint[len("ws"):], flags[1]
		}
		clients := map[string]<-chan string{}
		for format := range formats {
			clients["node "+format] = nodeClient(t, endpoint, format, certFile)
			for i := range 4 {
				_, clients[fmt.Sprint("go ", format, i)] = goClient(t, endpoint, format, sdk.Config{Token: tokenFor("go", time.Hour, "numbers"), TLSConfig: survivor.tls})
			}
		}
		for _, events := range clients {
			equal(t, await(t, events), "subscribed")
		}

		// Messages flow from before each fault until all clients have caught up with it.
		var sent atomic.Int64
		next, returns := map[string]int64{}, 0
		flowThrough := func(fault func(), publishers ...*instance) {
			var flowing sync.WaitGroup
			var enough atomic.Bool
			defer flowing.Wait()
			defer enough.Store(true)
			began := sent.Load()
			flowing.Go(func() {
				for n := began; !enough.Load(); n = sent.Add(1) {
					if status, why := publishers[int(n)%len(publishers)].post(testKey, fmt.Sprintf(`{"channel":"numbers","data":%d}`, n)); status != 200 {
						t.Errorf("publishing gave %d %s", status, why)
					}
					time.Sleep(10 * time.Millisecond)
				}
			})
			becomes(t, func() bool { return sent.Load() > began+5 }, true)
			fault()
			goal := sent.Load() + 30
			for name, events := range clients {
				for next[name] < goal {
					if event := await(t, events); event == "subscribed" {
						returns++
					} else {
						equal(t, name+": "+event, fmt.Sprint(name, ": ", next[name]))
						next[name]++
					}
				}
			}
		}
		const resets = 3
		for range resets {
			flowThrough(b.resetAll, survivor, victim)
		}
		equal(t, min(returns, resets*len(clients)), resets*len(clients))
		returns = 0
		flowThrough(func() { victim.process.Kill() }, survivor)
		if returns == 0 {
			t.Error("no client was on the instance that was killed")
		}
	})
}
