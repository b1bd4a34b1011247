package reactor

import (
	"syscall"
	"time"
)

var epoch = time.Now()

// clock returns monotonic nanoseconds, the time of every deadline here.
func clock() int64 { return realTime(time.Since(epoch)) }

// clockAt is clock for a caller that has just called time.Now.
func clockAt(now time.Time) int64 { return realTime(now.Sub(epoch)) }

func realTime(sinceEpoch time.Duration) int64 {
	if sinceEpoch >= 0 {
		return int64(sinceEpoch)
	}
	// Inside testing/synctest, package time has a fake clock that starts in the
	// year 2000. A loop sleeps in the kernel, so it needs the real time.
	var now syscall.Timeval
	syscall.Gettimeofday(&now)
	return now.Nano() - epoch.UnixNano()
}

// after returns now+d, or never if that overflows.
func after(now int64, d time.Duration) int64 {
	return now + min(max(int64(d), 0), never-now)
}

// timeUntil returns a positive wait that every kernel interface can hold.
func timeUntil(deadline int64) time.Duration {
	return min(max(time.Duration(deadline-clock()), 1), 20*24*time.Hour)
}
