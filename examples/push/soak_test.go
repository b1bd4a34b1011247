//go:build linux

package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"math/rand/v2"
	"net"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	gorilla "github.com/gorilla/websocket"
)

var (
	soakFor         = flag.Duration("soak", 0, "run TestSoak for this long: a few minutes at least")
	soakSubscribers = flag.Int("subscribers", 5000, "how many TestSoak keeps")
)

const (
	soakTopics  = 50
	longestStay = 40 * time.Second
)

type soak struct {
	*instance
	visits, messages, dropped atomic.Int64
}

// visit subscribes, checks that the messages count up, and ends in one of four ways.
func (s *soak) visit(ctx context.Context, topic int, rng *rand.Rand) error {
	c, err := s.dial(fmt.Sprint(topic))
	if err != nil {
		return fmt.Errorf("subscribing: %w", err)
	}
	raw := c.NetConn().(interface{ NetConn() net.Conn }).NetConn().(*net.TCPConn)
	defer raw.Close()
	s.visits.Add(1)
	fate, leave := rng.IntN(4), time.Now().Add(time.Duration(rng.Int64N(int64(longestStay))))
	stalls := fate == 0 || topic == 0
	for last := -1; ctx.Err() == nil && time.Now().Before(leave); s.messages.Add(1) {
		if stalls && rng.IntN(20) == 0 {
			select {
			case <-time.After(time.Duration(rng.Int64N(int64(longestStay)))):
			case <-ctx.Done():
			}
		}
		c.SetReadDeadline(time.Now().Add(patience))
		_, message, err := c.ReadMessage()
		if timeout := net.Error(nil); err != nil && stalls && !(errors.As(err, &timeout) && timeout.Timeout()) {
			s.dropped.Add(1) // It lagged or missed a heartbeat, and an error says so.
			return nil
		} else if err != nil {
			return fmt.Errorf("after message %d: %w", last, err)
		}
		n, _ := strconv.Atoi(strings.TrimSpace(string(message[:16])))
		if last >= 0 && n != last+1 {
			return fmt.Errorf("a gap: message %d came after %d", n, last)
		}
		last = n
	}
	switch fate {
	case 1:
		raw.SetLinger(0)
	case 2:
		c.WriteMessage(gorilla.CloseMessage, gorilla.FormatCloseMessage(gorilla.CloseNormalClosure, ""))
	}
	return nil
}

// sample returns the server's resident MiB, descriptors and goroutines.
func (s *soak) sample() [3]int {
	pages := strings.Fields(string(must(os.ReadFile(fmt.Sprintf("/proc/%d/statm", s.pid)))))[1]
	descriptors := must(os.ReadDir(fmt.Sprintf("/proc/%d/fd", s.pid)))
	return [3]int{must(strconv.Atoi(pages)) * os.Getpagesize() >> 20, len(descriptors), s.figures().Goroutines}
}

// TestSoak runs the server under TLS while subscribers come, go, stall and are reset.
//
//	go test -run Soak -v -timeout 0 -soak 20m
func TestSoak(t *testing.T) {
	if *soakFor == 0 {
		t.Skip("needs -soak")
	}
	s := &soak{instance: spawn(t, withTLS(t)...)}
	clients, stopClients := context.WithCancel(t.Context())
	publishers, stopPublishers := context.WithCancel(t.Context())
	var publishing, subscribing sync.WaitGroup
	for topic := range soakTopics {
		size, pace := 256, 250*time.Millisecond
		if topic == 0 { // This one is heavy enough that those who stall pass the output limit.
			size, pace = 64<<10, 100*time.Millisecond
		}
		publishing.Go(func() {
			for n := 0; publishers.Err() == nil; n++ {
				if status := s.status("POST", fmt.Sprint("/publish?topic=", topic), fmt.Sprintf("%-*d", size, n)); status != 204 {
					t.Errorf("publishing gave %d", status)
				}
				time.Sleep(pace)
			}
		})
	}
	for i := range *soakSubscribers {
		topic, rng := 1+i%(soakTopics-1), rand.New(rand.NewPCG(1, uint64(i)))
		if i < 20 {
			topic = 0
		}
		subscribing.Go(func() {
			for clients.Err() == nil {
				if err := s.visit(clients, topic, rng); err != nil {
					t.Errorf("subscriber %d: %v", i, err)
					stopClients()
				}
			}
		})
		time.Sleep(2 * time.Millisecond)
	}

	const samples = 120
	var history [3][]int
	for i := 1; i <= samples && !t.Failed(); i++ {
		time.Sleep(*soakFor / samples)
		now := s.sample()
		for k := range history {
			history[k] = append(history[k], now[k])
		}
		if i%(samples/10) == 0 {
			t.Logf("%v: %d MiB resident, %d descriptors, %d goroutines", *soakFor*time.Duration(i)/samples, now[0], now[1], now[2])
		}
	}
	stopClients()
	subscribing.Wait()
	stopPublishers()
	publishing.Wait()
	if t.Failed() {
		return
	}
	median := func(values []int) int { return slices.Sorted(slices.Values(values))[len(values)/2] }
	for k, name := range []string{"resident MiB", "descriptors", "goroutines"} {
		early, late := median(history[k][samples/4:samples/2]), median(history[k][samples*3/4:])
		if t.Logf("%s: a median of %d in the second quarter, and %d in the last", name, early, late); late > early+early/10+5 {
			t.Errorf("%s grew", name)
		}
	}
	becomes(t, func() [3]int64 {
		f := s.figures()
		return [3]int64{f.Reactor.Conns, f.Reactor.Memory, int64(f.Topics)}
	}, [3]int64{})
	t.Logf("%d subscriptions got %d messages with no gap; %d that stalled saw themselves dropped; %+v",
		s.visits.Load(), s.messages.Load(), s.dropped.Load(), s.figures().Reactor)
}
