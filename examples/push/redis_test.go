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
	"time"

	"github.com/reactor/reactor"

	gorilla "github.com/gorilla/websocket"
	"github.com/redis/go-redis/v9"
)

// startRedis runs a real server on a port of loopback.
func startRedis(t *testing.T, addr string, flags ...string) (signal func(syscall.Signal), kill func()) {
	_, port, _ := net.SplitHostPort(addr)
	cmd := exec.Command(program(t, "redis-server"), "--bind", "127.0.0.1", "--port", port, "--dir", t.TempDir(), "--save", "")
	cmd.Args = append(cmd.Args, flags...)
	equal(t, cmd.Start(), nil)
	kill = sync.OnceFunc(func() { cmd.Process.Kill(); cmd.Wait() })
	t.Cleanup(kill)
	return func(s syscall.Signal) { cmd.Process.Signal(s) }, kill
}

func TestTwoInstancesShareTopicsThroughARedisThatComesAndGoes(t *testing.T) {
	addr := freeAddress()
	one := spawn(t, "-redis", addr)
	healthIs := func(status int, all ...*instance) {
		t.Helper()
		for _, s := range all {
			s.healthBecomes(status)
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

	bothLoseRedis := func() {
		t.Helper()
		for _, s := range []*instance{one, two} { // Health fails before the topics are abandoned.
			becomes(t, func() int { return s.figures().Topics }, 0)
		}
		healthIs(http.StatusServiceUnavailable, one, two)
	}
	kill()
	bothLoseRedis()
	equal(t, one.status("POST", "/publish?topic=t", "refused"), http.StatusServiceUnavailable)
	equal(t, two.status("GET", "/ws?topic=t", "", upgrade...), http.StatusServiceUnavailable)
	bothReturn := func() {
		t.Helper()
		healthIs(http.StatusOK, one, two)
		a.expectClose(gorilla.CloseTryAgainLater)
		b.expectClose(gorilla.CloseTryAgainLater)
		a, b = one.subscribe("t"), two.subscribe("t")
		bothHearBoth()
	}
	signal, _ := startRedis(t, addr)
	bothReturn()

	signal(syscall.SIGSTOP) // A Redis that hangs is away too.
	bothLoseRedis()
	signal(syscall.SIGCONT)
	bothReturn()

	one.publish("t", "the last")
	go one.stop()
	a.expect(gorilla.TextMessage, "the last")
	a.expectClose(gorilla.CloseGoingAway)
}

func TestDeploymentsOnDifferentDatabasesAreApart(t *testing.T) {
	addr := freeAddress()
	startRedis(t, addr)
	on := func(database string) *instance { return (&link{url: "redis://" + addr + database}).spawn(t) }
	deployments := [][2]*instance{{on(""), on("/0")}, {on("/1"), on("?db=01")}, {on("/11"), on("/11/")}}
	topics := []string{"t", "1t", "1:t", "-1:t"} // No topic's name reaches into another deployment.
	clients := map[string]subscriber{}
	for i, pair := range deployments {
		for _, topic := range topics {
			clients[fmt.Sprint(i, topic)] = pair[0].subscribe(topic)
		}
	}
	for _, round := range []string{"first", "second"} {
		for i, pair := range deployments {
			for _, topic := range topics {
				pair[1].publish(topic, round+fmt.Sprint(i, topic))
			}
		}
		for name, c := range clients {
			c.expect(gorilla.TextMessage, round+name)
		}
	}
	admin := redis.NewClient(&redis.Options{Addr: addr})
	defer admin.Close()
	for _, channel := range []string{"push:t", "push-1:t", "push-11:t"} { // ACLs name these.
		equal(t, admin.PubSubNumSub(t.Context(), channel).Val()[channel], 1)
	}
	for _, c := range clients {
		c.Close()
	}
}

func withRedis(t *testing.T) *instance {
	addr := freeAddress()
	startRedis(t, addr)
	s := spawn(t, "-redis", addr)
	s.healthBecomes(http.StatusOK)
	return s
}

func TestWithRedisAClientMaySendAndHangUp(t *testing.T) {
	s := withRedis(t)
	listener := s.subscribe("t")
	for range 10 {
		c := s.subscribe("t")
		must(io.WriteString(c.NetConn(), strings.Repeat(masked(gorilla.TextMessage, "hello"), 5)))
		c.Close()
		for range 5 {
			listener.expect(gorilla.TextMessage, "hello")
		}
	}
}

func TestBusyClientsCannotMakeRedisCutTheInstanceOff(t *testing.T) {
	s, large := withRedis(t), masked(gorilla.BinaryMessage, strings.Repeat("x", maxMessage))
	quiet := s.subscribe("quiet")
	var senders sync.WaitGroup
	for i := range 64 {
		c := s.subscribe(fmt.Sprint(i))
		senders.Go(func() {
			io.WriteString(c.NetConn(), large)
			if _, got, err := c.ReadMessage(); len(got) != maxMessage { // Only this shows that Redis has passed it on.
				t.Errorf("sender %d got %d bytes, %v; want its message", i, len(got), err)
			}
		})
	}
	for i := range 20 {
		s.publish("quiet", fmt.Sprint(i))
		quiet.expect(gorilla.TextMessage, fmt.Sprint(i))
	}
	senders.Wait()
}

func TestABacklogFromRedisIsNoOutage(t *testing.T) {
	eachRedis(t, nil, func(t *testing.T, l *link) {
		const burst = 8000
		s := l.spawn(t)
		sender, listener, quiet := s.subscribe("busy"), s.subscribe("busy"), s.subscribe("quiet")
		l.rate.Store(100 << 10) // The burst then takes longer than redisSilence.
		var frames strings.Builder
		for i := range burst {
			frames.WriteString(masked(gorilla.BinaryMessage, string([]byte{byte(i)})))
		}
		must(io.WriteString(sender.NetConn(), frames.String()))
		s.publish("quiet", "meanwhile")
		quiet.expect(gorilla.TextMessage, "meanwhile")
		for i := range burst {
			listener.expect(gorilla.BinaryMessage, string([]byte{byte(i)}))
		}
		equal(t, len(l.dialled()), 2)
	})
}

func TestSlowDeliveryIsNoOutage(t *testing.T) {
	addr := freeAddress()
	startRedis(t, addr)
	b := must(newBridge(addr, func(string, reactor.Message) { time.Sleep(redisSilence * 3 / 2) }))
	go b.run(t.Context(), func() {})
	becomes(t, b.up.Load, true)
	<-b.want("t", true).done
	done := make(chan error)
	equal(t, b.post("t", reactor.Message{}, func(err error) { done <- err }), nil)
	equal(t, <-done, nil)
}

func TestAMessageMayTakeLongerThanTheSilenceThatIsAllowed(t *testing.T) {
	eachRedis(t, nil, func(t *testing.T, l *link) {
		s, large := l.spawn(t), strings.Repeat("x", maxMessage)
		c := s.subscribe("t")
		l.rate.Store(maxMessage * 2 / 5) // 2.5 s each way
		s.publish("t", large)
		c.expect(gorilla.TextMessage, large)
		equal(t, len(l.dialled()), 2)
	})
}

func TestPublishConfirmsOnlyWhatIsDelivered(t *testing.T) {
	eachRedis(t, nil, func(t *testing.T, l *link) {
		s := l.spawn(t)
		var dropped []subscriber
		for _, fault := range []struct {
			name string
			do   func(subscription, publishing *wire)
		}{
			{"the subscription is cut", func(subscription, _ *wire) { subscription.cut() }},
			{"the subscription is silent", func(subscription, _ *wire) { subscription.silent.Store(true) }},
			{"both are silent", func(a, b *wire) { a.silent.Store(true); b.silent.Store(true) }},
			{"both are cut", func(a, b *wire) { a.cut(); b.cut() }},
		} {
			c, wires := s.subscribe("t"), l.dialled()
			s.publish("t", fault.name)
			c.expect(gorilla.TextMessage, fault.name)
			l.down.Store(true)
			fault.do(wires[len(wires)-2], wires[len(wires)-1])
			if status := s.status("POST", "/publish?topic=t", "lost"); status != http.StatusServiceUnavailable {
				t.Fatalf("%s: got status %d, want 503", fault.name, status)
			}
			becomes(t, func() int { return s.figures().Topics }, 0)
			l.down.Store(false)
			s.healthBecomes(http.StatusOK)
			dropped = append(dropped, c)
		}
		for _, c := range dropped {
			c.expectClose(gorilla.CloseTryAgainLater)
		}
	})
}

func TestSubscribersThatMayHaveMissedAMessageGet1013AndNothingAfterTheGap(t *testing.T) {
	const clients = 40
	addr := freeAddress()
	startRedis(t, addr)
	l := newLink(t, "redis", addr)
	s, other := l.spawn(t), (&link{url: addr}).spawn(t)
	bystander := other.subscribe("t")
	var all []subscriber
	for range clients {
		all = append(all, s.subscribe("t"))
	}
	other.publish("t", "before")
	type ending struct {
		text string
		at   time.Time
	}
	endings := make(chan ending, clients)
	for _, c := range all {
		c.expect(gorilla.TextMessage, "before")
		go func() {
			_, m, err := c.ReadMessage()
			c.Close()
			endings <- ending{fmt.Sprint(string(m), err), time.Now()}
		}()
	}

	l.cut()
	s.healthBecomes(http.StatusServiceUnavailable)
	other.publish("t", "missed")
	l.down.Store(false)
	s.healthBecomes(http.StatusOK)
	fresh := s.subscribe("t")
	other.publish("t", "after")
	fresh.expect(gorilla.TextMessage, "after")

	var times []time.Time
	for range clients {
		e := <-endings
		equal(t, e.text, "websocket: close 1013: messages may have been missed")
		times = append(times, e.at)
	}
	if spread := slices.MaxFunc(times, time.Time.Compare).Sub(slices.MinFunc(times, time.Time.Compare)); spread < time.Second {
		t.Errorf("all closed within %v, want a few seconds", spread)
	}
	becomes(t, func() int64 { return s.figures().Reactor.Conns }, 1)
	other.publish("t", "last") // Those that have left did not take the topic with them.
	fresh.expect(gorilla.TextMessage, "last")
	for _, message := range []string{"before", "missed", "after", "last"} {
		bystander.expect(gorilla.TextMessage, message)
	}
	equal(t, s.figures().Topics, 1)
}

func TestAClientThatJoinsAsTheLinkIsCutIsRefusedOrClosed(t *testing.T) {
	addr := freeAddress()
	startRedis(t, addr)
	l := newLink(t, "redis", addr)
	s := l.spawn(t)
	const joiners, most = 4, 200
	joined := make(chan *gorilla.Conn, joiners*most)
	var joining sync.WaitGroup
	for i := range joiners {
		joining.Go(func() {
			for n := range most {
				c, err := s.dial(fmt.Sprint(i % 2 * n)) // Some topics are new, and one is not.
				if err != nil {
					return
				}
				joined <- c
			}
		})
	}
	becomes(t, func() bool { return len(joined) > 20 }, true)
	l.cut()
	joining.Wait()
	close(joined)
	for c := range joined {
		c.SetReadDeadline(time.Now().Add(patience))
		subscriber{t, c}.expectClose(gorilla.CloseTryAgainLater)
		c.Close()
	}
	equal(t, s.figures().Topics, 0)
}

func TestWhenOnlyPublishingFailsTheSenderIsToldAndTheSubscriptionStays(t *testing.T) {
	eachRedis(t, nil, func(t *testing.T, l *link) {
		s := l.spawn(t)
		other := l.spawn(t)
		sender, listener := s.subscribe("elsewhere"), s.subscribe("t")
		l.dialled()[1].silent.Store(true)
		equal(t, sender.WriteMessage(gorilla.TextMessage, []byte("lost")), nil)
		sender.expectClose(gorilla.CloseTryAgainLater)
		other.publish("t", "from the other")
		listener.expect(gorilla.TextMessage, "from the other")
		becomes(t, func() int { return s.status("POST", "/publish?topic=t", "again") }, http.StatusNoContent)
		listener.expect(gorilla.BinaryMessage, "again")
		equal(t, len(l.dialled()), 5)
	})
}

func TestARedisThatClosesIdleClientsLosesNothing(t *testing.T) {
	// An instance that stalls for as long as this timeout rightly loses its connection.
	eachRedis(t, []string{"--timeout", "3"}, func(t *testing.T, l *link) {
		s := l.spawn(t)
		c := s.subscribe("t")
		s.publish("t", "before")
		c.expect(gorilla.TextMessage, "before")
		idle := must(net.Dial("tcp", strings.Split(l.url, "//")[1]))
		defer idle.Close()
		idle.SetDeadline(time.Now().Add(patience))
		io.Copy(io.Discard, idle) // Redis closes this, which has been idle for less long.
		s.publish("t", "after")
		c.expect(gorilla.TextMessage, "after")
		equal(t, len(l.dialled()), 3)
	})
}

// hasTaken waits until the loops have read n bytes in all, and hold none of them.
func (s *instance) hasTaken(n int) {
	s.t.Helper()
	becomes(s.t, func() bool { f := s.figures().Reactor; return int(f.BytesIn) >= n && f.Memory == 0 }, true)
}

func TestWhatWaitsForASlowRedisIsBounded(t *testing.T) {
	eachRedis(t, nil, func(t *testing.T, l *link) {
		const memory, clients = 16, 60 // in MiB, and of a MiB each
		s, large := l.spawn(t, "-memory", fmt.Sprint(memory)), strings.Repeat("x", maxMessage)
		polite, frame := s.subscribe("polite"), masked(gorilla.BinaryMessage, large)
		l.rate.Store(32 << 10)
		var senders []subscriber
		for i := range clients {
			c := s.subscribe("busy" + fmt.Sprint(i))
			senders = append(senders, c)
		}
		for i, c := range senders {
			must(io.WriteString(c.NetConn(), frame))
			s.hasTaken((i + 1) * len(frame))
		}
		senders[clients-1].expectClose(gorilla.CloseTryAgainLater)
		equal(t, polite.WriteMessage(gorilla.TextMessage, []byte("small")), nil)
		l.rate.Store(0)
		polite.expect(gorilla.TextMessage, "small")
		kept := 0
		for _, c := range senders[:clients-1] {
			if _, got, err := c.ReadMessage(); string(got) == large {
				kept++
			} else if !gorilla.IsCloseError(err, gorilla.CloseTryAgainLater) {
				t.Fatalf("got %.20q, %v; want the message or close code 1013", got, err)
			}
		}
		equal(t, kept, maxInFlight>>20+memory/2)
	})
}

func TestRequestsThatWaitForASlowRedisAreBoundedThoughTheyHangUp(t *testing.T) {
	eachRedis(t, nil, func(t *testing.T, l *link) {
		s, body := l.spawn(t, "-memory", "2"), strings.Repeat("x", smallBody)
		l.rate.Store(32 << 10)
		const requests, mayWait = 300, 100 // The queue holds 64 of them, and the budget for waiting 10.
		answers := make(chan string, requests)
		for range requests {
			nc := must(net.Dial("tcp", s.addr))
			defer nc.Close()
			nc.SetDeadline(time.Now().Add(patience))
			fmt.Fprintf(nc, "POST /publish?topic=a HTTP/1.1\r\nHost: a\r\nContent-Length: %d\r\n\r\n%s", len(body), body)
			nc.(*net.TCPConn).CloseWrite() // net/http takes this for a hang-up, and the test still sees a refusal.
			go func() {
				answer, _ := io.ReadAll(nc)
				answers <- string(answer)
			}()
		}
		for refused, published := 0, 0; refused < requests-mayWait; {
			switch answer := <-answers; {
			case strings.HasSuffix(answer, "\r\n\r\ntoo much is waiting for redis\n"):
				refused++
			case strings.HasPrefix(answer, "HTTP/1.1 204 ") && published < mayWait: // The link passes one every 2 s.
				published++
			default:
				t.Fatalf("after %d refusals, got %q; want another", refused, answer)
			}
		}
		becomes(t, func() bool { return s.figures().Goroutines < mayWait+50 }, true)
		response, reason := s.ask("POST", "/publish?topic=a", body)
		equal(t, fmt.Sprint(response.StatusCode, " ", reason), "503 too much is waiting for redis\n")
		l.rate.Store(0)
		becomes(t, func() int { return s.status("POST", "/publish?topic=a", body) }, 204)
	})
}

func TestASenderIsToldIfSIGTERMCannotWaitForASlowRedis(t *testing.T) {
	addr := freeAddress()
	startRedis(t, addr)
	l := newLink(t, "redis", addr)
	s := l.spawn(t)
	sender := s.subscribe("a")
	l.rate.Store(32 << 10)
	equal(t, sender.WriteMessage(gorilla.BinaryMessage, make([]byte, maxMessage)), nil)
	s.hasTaken(maxMessage + 1)
	go s.stop()
	sender.expectClose(gorilla.CloseTryAgainLater)
}
