//go:build linux && !reactor_poll

package reactor_test

import (
	"io"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/reactor/reactor"
	"golang.org/x/sys/unix"
)

const epoll = true

// pipeSizes returns the capacity of each pipe that the process has open, by its name.
func pipeSizes() map[string]int {
	sizes := make(map[string]int)
	for _, link := range must(filepath.Glob("/proc/self/fd/*")) {
		if name, _ := os.Readlink(link); strings.HasPrefix(name, "pipe:") {
			sizes[name], _ = unix.FcntlInt(uintptr(must(strconv.Atoi(filepath.Base(link)))), unix.F_GETPIPE_SZ, 0)
		}
	}
	return sizes
}

// startSplicing sends bulk data from the first peer to the second, until the relay is splicing it.
func (k *link) startSplicing() {
	t := k.peers[0].t
	t.Helper()
	eventually(t, "the relay splices", func() bool {
		copied, release := k.copied.Load(), hold(t, k.ends[0].Loop()) // It all arrives as one read.
		must(k.peers[0].Write(noise(20 * KiB)))
		release()
		sameBytes(t, k.peers[1].read(20*KiB), noise(20*KiB))
		return k.copied.Load() == copied
	})
	onLoop(t, k.ends[0].Loop(), func() {})
}

func TestALoopsPipeIsNoLargerThanOneSpliceMayMove(t *testing.T) {
	for high, want := range map[int]int{KiB: 64 * KiB, 256 * KiB: 256 * KiB, 500 * KiB: 256 * KiB} {
		k, before := newLink(t, 1, [2]string{"tcp", "tcp"}), pipeSizes()
		ok(t, k.ends[1].SetOptions(reactor.WithWatermarks(0, high)))
		k.startSplicing()
		var made []int
		for name, size := range pipeSizes() {
			if _, old := before[name]; !old {
				made = append(made, size)
			}
		}
		equal(t, made, []int{want})
	}
}

func TestWhatOneRelayCouldNotDeliverNeverReachesAnothersPeer(t *testing.T) {
	r := newReactor(t)
	failing, other := newLinkOn(t, r, [2]string{"tcp", "tcp"}), newLinkOn(t, r, [2]string{"tcp", "tcp"})
	failing.startSplicing()
	other.startSplicing()

	ok(t, failing.ends[1].CloseWrite()) // The source hears of this only when it has filled the pipe.
	failing.peers[0].send(strings.Repeat("secret", 2*KiB))
	failing.peers[0].expectReset()

	copied := other.copied.Load()
	must(other.peers[0].Write(noise(20 * KiB)))
	sameBytes(t, other.peers[1].read(20*KiB), noise(20*KiB))
	equal(t, other.copied.Load(), copied)
}

func TestAPacedRelayStillSplices(t *testing.T) {
	k := newLink(t, 1, [2]string{"tcp", "tcp"})
	k.ends[0].PaceReads(pauseFor(time.Millisecond))
	k.startSplicing()
}

func TestStartTLSOnASplicingRelayIsNeverBypassed(t *testing.T) {
	for end := range 2 { // The source, and then the destination, turns to TLS.
		k := newLink(t, 1, [2]string{"tcp", "tcp"})
		k.startSplicing()
		ok(t, k.ends[end].StartTLS(serverTLS(), reactor.TLSServer))
		k.peers[end] = k.peers[end].secure(clientTLS())
		sent := k.peers[0].sendAll(noise(MiB))
		sameBytes(t, must(io.ReadAll(k.peers[1])), noise(MiB))
		ok(t, await(t, sent))
	}
}

func TestSplicingStopsAsSoonAsAnySinkIsCongested(t *testing.T) {
	k := newLink(t, 1, [2]string{"tcp", "tcp"})
	_, stalled := serveOn(t, k.r, "tcp", reactor.Handler{}).connect()
	k.startSplicing()
	src, reads := k.ends[0], make(chan int, 8)
	release := hold(t, src.Loop())
	src.ThrottleBy(k.ends[1], stalled)
	ok(t, src.SetOptions(reactor.WithInputLimit(8*KiB))) // The input takes three splices.
	src.PaceReads(func(n int) time.Duration {
		stalled.Write(noise(16 * MiB))
		reads <- n
		return 0
	})
	must(k.peers[0].Write(noise(24 * KiB)))
	release()
	await(t, reads)
	fallsAsleep(t, src.Loop())
	equal(t, len(reads), 0)
}
