package reactor_test

import (
	"os"
	"slices"
	"testing"

	"github.com/reactor/reactor"
	"golang.org/x/sys/unix"
)

func TestSignalsToTheLoopsThreadLoseNothing(t *testing.T) {
	s := serveOn(t, newReactor(t, reactor.WithLockOSThread()), "tcp", echoHandler)
	p, c := s.connect()
	var thread, threadAfter int
	onLoop(t, c.Loop(), func() { thread = unix.Gettid() })
	sent := p.sendAll(noise(16 * MiB))
	for piece := range slices.Chunk(noise(16*MiB), 16*KiB) {
		ok(t, unix.Tgkill(os.Getpid(), thread, unix.SIGURG))
		sameBytes(t, p.read(len(piece)), piece)
	}
	ok(t, await(t, sent))
	ok(t, s.closeErr())
	onLoop(t, c.Loop(), func() { threadAfter = unix.Gettid() })
	equal(t, threadAfter, thread)
}
