//go:build linux

package soak

import (
	"context"
	"fmt"
	"io"
	"math/rand/v2"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	gorilla "github.com/gorilla/websocket"
)

// A talk is the ordinary clients. Only they send text, so all else can be told from their messages.
type talk struct {
	began            time.Time
	ending           chan struct{}
	saying, checking sync.WaitGroup
	noise            atomic.Int64 // bytes of other clients' messages that the talkers have read

	mu      sync.Mutex
	said    int
	slowest time.Duration // from the sending of a message to its arrival
}

// A remark is a talker's message.
type remark struct {
	talker, number int
	sent           time.Duration // since the talk began
	last           bool
}

// String pads some remarks enough for them to be compressed.
func (m remark) String() string {
	return fmt.Sprintf("%d %d %d %t%s", m.talker, m.number, int64(m.sent), m.last, strings.Repeat(" and so on", m.number%60))
}

// startTalk calls fail if a talker is dropped or misses a message. Odd talkers have compression.
func startTalk(t *testing.T, r *room, fail func(error)) *talk {
	k := &talk{began: time.Now(), ending: make(chan struct{})}
	var all []*gorilla.Conn
	for i := range talkers { // All are in the room before the first word.
		c := must(r.join(i%2 == 1))
		t.Cleanup(func() { c.Close() })
		all = append(all, c)
	}
	for i, c := range all {
		report := func(err error) {
			if err != nil {
				fail(fmt.Errorf("talker %d, after %v: %w", i, time.Since(k.began).Round(time.Millisecond), err))
			}
		}
		k.saying.Go(func() { report(k.say(c, i)) })
		k.checking.Go(func() { report(k.check(c)) })
	}
	return k
}

// say sends about ten remarks a second.
func (k *talk) say(c *gorilla.Conn, talker int) error {
	random := rand.New(rand.NewPCG(*seed, uint64(1+talker)))
	for m := (remark{talker: talker}); !m.last; m.number++ {
		select {
		case <-time.After(time.Duration(random.Int64N(int64(200 * time.Millisecond)))):
		case <-k.ending:
			m.last = true
		}
		m.sent = time.Since(k.began)
		if err := c.WriteMessage(gorilla.TextMessage, []byte(m.String())); err != nil {
			return err
		}
		k.mu.Lock()
		k.said++
		k.mu.Unlock()
	}
	return nil
}

// check reads until it has had every talker's last remark. Like a browser, it reads and inflates
// the other clients' messages too.
func (k *talk) check(c *gorilla.Conn) error {
	var next [talkers]int
	for finished := 0; finished < talkers; {
		kind, message, err := c.NextReader()
		if err != nil {
			return err
		}
		if kind != gorilla.TextMessage {
			n, err := io.Copy(io.Discard, message)
			if k.noise.Add(n); err != nil {
				return err
			}
			continue
		}
		text, err := io.ReadAll(message)
		if err != nil {
			return err
		}
		var m remark
		fmt.Sscan(string(text), &m.talker, &m.number, &m.sent, &m.last)
		if m.String() != string(text) || uint(m.talker) >= talkers {
			return fmt.Errorf("got %.80q, which nobody said", text)
		}
		if m.number != next[m.talker] {
			return fmt.Errorf("got message %d of talker %d, want message %d", m.number, m.talker, next[m.talker])
		}
		if next[m.talker]++; m.last {
			finished++
		}
		k.mu.Lock()
		k.slowest = max(k.slowest, time.Since(k.began)-m.sent)
		k.mu.Unlock()
	}
	return nil
}

// takeSlowest returns the longest delay of a remark since the last call.
func (k *talk) takeSlowest() (d time.Duration) {
	k.mu.Lock()
	defer k.mu.Unlock()
	d, k.slowest = k.slowest, 0
	return d
}

// finish returns how many remarks were made, once every talker has had them all. A talker that
// fails ends ctx.
func (k *talk) finish(ctx context.Context) (said int, err error) {
	close(k.ending)
	done := make(chan struct{})
	go func() { k.saying.Wait(); k.checking.Wait(); close(done) }()
	select {
	case <-done:
		return k.said, context.Cause(ctx)
	case <-ctx.Done():
		return 0, context.Cause(ctx)
	case <-time.After(patience):
		return 0, fmt.Errorf("the talkers' last messages have not all arrived after %v", patience)
	}
}
