package reactor

import (
	"testing"
	"time"
)

const microsecond = int64(time.Microsecond)

// timePolling feeds a spinner 10,000 messages on a fake clock, and returns the share
// of the gaps between them in which it polled.
func timePolling(window int64, peers int, gap func(i int) int64) float64 {
	const messages = 10_000
	p, now, polled := spinner{window: window}, int64(0), 0
	for i := range messages {
		p.observe([]event{{token: token{slot: int32(i % peers)}}}, now, now+microsecond)
		now += microsecond
		arrival := now + gap(i)
		if p.polling() {
			polled++
		}
		for ; p.polling() && now < arrival; now += microsecond {
			p.observe(nil, now, now)
		}
		now = arrival
	}
	return float64(polled) / messages
}

func TestLoopPollsOnlyWhileItPays(t *testing.T) {
	steady := func(gap int64) func(int) int64 { return func(int) int64 { return gap * microsecond } }
	slowAtFirst := func(i int) int64 { return steady(80 - 70*min(int64(i)/2000, 1))(i) }
	for _, tt := range []struct {
		name        string
		window      int64
		peers       int
		gap         func(int) int64
		least, most float64
	}{
		{"one quick peer", 50, 1, steady(10), 0.99, 1},
		{"turned off", 0, 1, steady(10), 0, 0},
		{"many peers", 50, 2, steady(10), 0, 0},
		{"a light load", 50, 1, steady(1000), 0, 0},
		{"a peer that just misses the window", 50, 1, steady(80), 0, 0.005},
		{"a peer that speeds up", 50, 1, slowAtFirst, 0.65, 0.81},
	} {
		if got := timePolling(tt.window*microsecond, tt.peers, tt.gap); got < tt.least || got > tt.most {
			t.Errorf("%s: polled in %v of the gaps, want %v to %v", tt.name, got, tt.least, tt.most)
		}
	}
}

func TestABusyLoopYieldsOftenButKeepsItsShare(t *testing.T) {
	var y yielder
	var now int64
	// run returns how long the loop works until its next yield, which takes away.
	run := func(away time.Duration) (ran time.Duration) {
		for ; ; ran += 10 * time.Microsecond {
			if now += 10 * microsecond; y.due(now) {
				y.noteYield(now, now+int64(away))
				now += int64(away)
				return ran + 10*time.Microsecond
			}
		}
	}
	for i, tt := range []struct{ wantRun, away time.Duration }{
		{800 * time.Microsecond, 0},
		{800 * time.Microsecond, 10 * time.Millisecond},
		{5 * time.Millisecond, time.Second},
		{10 * time.Millisecond, 0},
		{800 * time.Microsecond, 0},
	} {
		if got := run(tt.away); got != tt.wantRun {
			t.Errorf("run %d lasted %v, want %v", i, got, tt.wantRun)
		}
	}
}
