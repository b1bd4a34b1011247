//go:build unix

package reactor_test

import (
	"math"
	"runtime"
	"testing"
	"testing/synctest"
	"time"

	"github.com/reactor/reactor"
)

func TestTimersRunInOrderAndNeverEarly(t *testing.T) {
	for _, capacity := range []int{2, 3, 256, 65536} {
		l := newLoop(t, reactor.WithTimerCapacity(capacity))
		fired := make(chan time.Duration, 8)
		delays := []time.Duration{math.MinInt64, 0, time.Millisecond, 7 * time.Millisecond, 20 * time.Millisecond}
		l.AfterFunc(math.MaxInt64, func() { t.Error("the longest timer ran") })
		fallsAsleep(t, l)
		for _, d := range delays {
			start := time.Now()
			l.AfterFunc(d, func() {
				if took := time.Since(start); took < d || !l.InLoop() {
					t.Errorf("a timer of %v ran after %v, in the loop: %v", d, took, l.InLoop())
				}
				fired <- d
			})
		}
		for _, d := range delays {
			equal(t, await(t, fired), d)
		}
	}
}

func TestTimerCountsFromTheCallAfterAStall(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l, took := newLoop(t, reactor.WithSynctest()), make(chan time.Duration, 1)
		onLoop(t, l, func() {
			time.Sleep(20 * time.Millisecond)
			start := time.Now()
			l.AfterFunc(10*time.Millisecond, func() { took <- time.Since(start) })
		})
		equal(t, await(t, took), 10*time.Millisecond)
	})
}

func TestTimerStopResetAndActive(t *testing.T) {
	l, fired := newLoop(t), make(chan bool, 1)
	timer := l.AfterFunc(time.Hour, func() { fired <- true })
	equal(t, []bool{timer.Active(), timer.Stop(), timer.Stop(), timer.Active()}, []bool{true, true, false, false})
	equal(t, []bool{timer.Reset(time.Hour), timer.Reset(time.Millisecond), await(t, fired)}, []bool{false, true, true})
	equal(t, []bool{timer.Active(), timer.Stop()}, []bool{false, false})
	equal(t, testing.AllocsPerRun(100, func() { timer.Reset(2 * time.Hour); timer.Reset(time.Hour) }), 0)
	timer = nil
	equal(t, []bool{timer.Active(), timer.Stop()}, []bool{false, false})
}

func TestTimerResetAndStopFromItsOwnCallback(t *testing.T) {
	l, results := newLoop(t), make(chan bool, 8)
	var once, every, victim *reactor.Timer
	runs := 0
	onLoop(t, l, func() {
		once = l.AfterFunc(0, func() {
			if runs++; runs == 1 {
				results <- victim.Stop() // due in this very turn
				results <- once.Reset(time.Millisecond)
				return
			}
			every = l.Every(time.Millisecond, func() { results <- every.Stop() })
		})
		victim = l.AfterFunc(0, func() { t.Error("a stopped timer ran") })
	})
	equal(t, []bool{await(t, results), await(t, results), await(t, results)}, []bool{true, false, true})
	fallsAsleep(t, l)
	equal(t, len(results), 0)
}

func TestEverySkipsMissedBeats(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const period = 5 * time.Millisecond
		l, beats := newLoop(t, reactor.WithSynctest()), make(chan time.Duration, 4)
		start, n := time.Now(), 0
		onLoop(t, l, func() {
			var timer *reactor.Timer
			timer = l.Every(period, func() {
				if n++; n == 1 {
					time.Sleep(10 * period)
				} else if n == 4 {
					timer.Stop()
				}
				beats <- time.Since(start)
			})
		})
		resumed, _, _, last := await(t, beats), await(t, beats), await(t, beats), await(t, beats)
		equal(t, last-resumed >= period, true) // a burst would have run all three at once
	})
}

func TestConnTimersStopWhenItCloses(t *testing.T) {
	s := serve(t, reactor.Handler{})
	p, c := s.connect()
	c.AfterFunc(0, func() { c.WriteString("tick") })
	p.expect("tick")
	late := func() { t.Error("a timer ran after OnClose") }
	timers := []*reactor.Timer{c.AfterFunc(time.Hour, late), c.Every(time.Hour, late), c.Every(time.Hour, late)}
	timers[0].Stop()
	p.Close()
	ok(t, s.closeErr())
	for _, timer := range append(timers, c.AfterFunc(0, late)) {
		timer.Reset(0)
		equal(t, timer.Active(), false)
	}
	equal(t, s.r.Stats().Timers, 0)
}

func TestTimersKeepRealTimeInsideSynctest(t *testing.T) {
	start := time.Now()
	synctest.Test(t, func(t *testing.T) {
		l := must(reactor.NewLoop())
		l.AfterFunc(20*time.Millisecond, l.Quit)
		ok(t, l.Run())
	})
	atLeast(t, time.Since(start), 19*time.Millisecond) // The wall clock may be a little off.
}

// This reports the longest wait of a task that is always ready.
func BenchmarkMillionsOfTimersComingDue(b *testing.B) {
	const timers = 3_000_000
	var longest time.Duration
	for b.Loop() {
		l, left, due := must(reactor.NewLoop()), timers, time.Now().Add(2*time.Second)
		fire := func() {
			if left--; left == 0 {
				l.Quit()
			}
		}
		for i := range timers {
			l.AfterFunc(time.Until(due)+time.Duration(i%200)*time.Millisecond, fire)
		}
		runtime.GC()
		last := time.Now()
		var task func()
		task = func() {
			longest, last = max(longest, time.Since(last)), time.Now()
			l.QueueInLoop(task)
		}
		task()
		l.Run()
	}
	b.ReportMetric(longest.Seconds()*1000, "ms/longest-turn")
}

func TestAConnectionsTimerComesAfterAnOnOpenThatIsDue(t *testing.T) {
	order := make(chan string, 2)
	guard(t)
	a, b := socketPair()
	defer b.Close()
	s := serve(t, reactor.Handler{OnData: func(c *reactor.Conn, in *reactor.Buffer) error {
		in.Reset()
		adopted := must(c.Loop().Adopt(a, use(reactor.Handler{OnOpen: func(*reactor.Conn) error { order <- "open"; return nil }})))
		adopted.AfterFunc(0, func() { order <- "timer" })
		return nil
	}})
	p, _ := s.connect()
	p.send("x")
	equal(t, []string{await(t, order), await(t, order)}, []string{"open", "timer"})
}
