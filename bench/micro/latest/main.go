// Command latest measures how stale a slow reader of a fast feed becomes.
package main

import (
	"encoding/binary"
	"io"
	"time"

	"github.com/reactor/reactor"
	"github.com/reactor/reactor/bench/internal/micro"
	"github.com/reactor/reactor/bench/internal/serve"
)

func main() {
	micro.Main(map[string]func() micro.Values{
		"reactor": func() micro.Values { return measure((*reactor.Group).AddLatest) },
		"Add":     func() micro.Values { return measure((*reactor.Group).Add) },
	})
}

const (
	size                 = 1000
	feedEvery, readEvery = time.Millisecond, 5 * time.Millisecond // 1 MB/s and 200 kB/s
	duration             = 4 * time.Second
)

// paced calls f once for each interval since start, until the duration is over.
func paced(start time.Time, interval time.Duration, f func()) {
	for at := time.Duration(0); at < duration; at += interval {
		time.Sleep(time.Until(start.Add(at)))
		f()
	}
}

// measure returns the age of the oldest message that the reader got. The reader's socket
// has the kernel's default buffer.
func measure(join func(*reactor.Group, *reactor.Conn)) micro.Values {
	ours, theirs := micro.Pair()
	c := micro.Adopt(micro.Loop(), ours)
	serve.Check(c.SetOptions(reactor.WithUnsentLimit(16 << 10)))
	var feed reactor.Group
	join(&feed, c)

	start, sent, got := time.Now(), make([]byte, size), make([]byte, size)
	go paced(start, feedEvery, func() {
		binary.BigEndian.PutUint64(sent, uint64(time.Since(start)))
		feed.Write(sent)
	})
	var oldest time.Duration
	paced(start, readEvery, func() {
		serve.Must(io.ReadFull(theirs, got))
		oldest = max(oldest, time.Since(start)-time.Duration(binary.BigEndian.Uint64(got)))
	})
	return micro.Values{"staleness": oldest.Seconds()}
}
