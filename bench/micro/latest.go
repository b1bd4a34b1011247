package main

import (
	"encoding/binary"
	"io"
	"time"

	"github.com/reactor/reactor"
	"github.com/reactor/reactor/bench/internal/serve"
)

// latestSides measure how stale a slow reader of a fast feed becomes.
var latestSides = sides{
	"reactor": func() values { return staleness((*reactor.Group).AddLatest) },
	"Add":     func() values { return staleness((*reactor.Group).Add) },
}

// paced calls f once for each interval since start, for 4 s.
func paced(start time.Time, interval time.Duration, f func()) {
	for at := time.Duration(0); at < 4*time.Second; at += interval {
		time.Sleep(time.Until(start.Add(at)))
		f()
	}
}

// staleness returns the age of the oldest message that the reader got. The reader's socket
// has the kernel's default buffer.
func staleness(join func(*reactor.Group, *reactor.Conn)) values {
	const (
		size                 = 1000
		feedEvery, readEvery = time.Millisecond, 5 * time.Millisecond // 1 MB/s and 200 kB/s
	)
	ours, theirs := pair()
	c := adopt(runningLoop(), ours)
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
	return values{"staleness": oldest.Seconds()}
}
