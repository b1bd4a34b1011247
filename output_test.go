//go:build unix

package reactor_test

import (
	"bytes"
	"context"
	"io"
	"math"
	"math/rand/v2"
	"os"
	"runtime"
	"slices"
	"sync"
	"testing"

	"github.com/reactor/reactor"
	"golang.org/x/sys/unix"
)

func TestWritesFromTheLoopAndGoroutinesKeepTheirOrder(t *testing.T) {
	s := serve(t, reactor.Handler{})
	p, c := s.connect()
	var mu sync.Mutex
	rest, sizes := noise(8*MiB), rand.New(rand.NewPCG(1, 1))
	write := func() bool {
		mu.Lock()
		defer mu.Unlock()
		n := min(len(rest), 1<<sizes.IntN(16))
		c.Write(rest[:n])
		if rest = rest[n:]; len(rest) == 0 {
			c.Close()
		}
		return len(rest) > 0
	}
	for range 3 {
		go func() {
			for write() {
				runtime.Gosched()
			}
		}()
	}
	var task func()
	task = func() {
		if write() {
			c.Loop().QueueInLoop(task)
		}
	}
	c.Loop().QueueInLoop(task)
	p.expectRest(noise(8 * MiB))
}

func TestEachWriteIsContiguous(t *testing.T) {
	const writers, each, size = 4, 20, 100 * KiB
	p, c := serve(t, reactor.Handler{}).connect()
	for w := range writers {
		go func() {
			message := make([]byte, size)
			for range each {
				copy(message, allNoise()[w:])
				c.Write(message)
				clear(message) // Write must not have kept it
			}
		}()
	}
	for range writers * each {
		got := p.read(size)
		writer := max(0, bytes.Index(noise(size+writers), got[:16]))
		sameBytes(t, got, allNoise()[writer:][:size])
	}
}

func TestALargeWriteInOnOpenReachesASilentClient(t *testing.T) {
	s := serve(t, reactor.Handler{OnOpen: func(c *reactor.Conn) error { return errOf(c.Write(noise(16 * MiB))) }})
	p, _ := s.connect()
	sameBytes(t, p.read(16*MiB), noise(16*MiB))
}

func TestSmallWritesOfACallbackLeaveTogether(t *testing.T) {
	s := serve(t, reactor.Handler{})
	p, c := s.connect()
	var held int
	onLoop(t, c.Loop(), func() {
		for range 16 {
			c.WriteString("ab")
		}
		held = c.Buffered()
	})
	equal(t, held, 32)
	equal(t, must(p.Read(make([]byte, 64))), 32)
}

func TestThousandsOfQueuedSegmentsAllArrive(t *testing.T) {
	s := serve(t, reactor.Handler{})
	p, c := s.connect()
	gate := make(chan struct{})
	c.Go(nil, func(context.Context, []byte, *reactor.Buffer) error { <-gate; return nil })
	for piece := range slices.Chunk(noise(3000*100), 200) {
		c.Write(piece[:100])
		c.Go(piece[100:], echoWork)
	}
	c.Close()
	close(gate)
	p.expectRest(noise(3000 * 100))
}

func TestSendFileKeepsItsPlaceAmongWrites(t *testing.T) {
	eachTransport(t, func(t *testing.T, connect connectFunc) {
		const size = 24 * MiB
		f := noiseFile(t, size)
		s, p, c := connect(reactor.Handler{}, reactor.WithOutputLimit(256*KiB))
		c.Write(noise(10))
		ok(t, c.SendFile(f, 10, size-30))
		ok(t, c.SendFile(f, 0, 0))
		c.Write(noise(size)[size-20 : size-10])
		ok(t, c.SendFile(f, size-10, 10))
		f.Close()
		equal(t, c.Congested(), true)
		c.Close()
		p.expectRest(noise(size))
		p.Close()
		ok(t, s.closeErr())
	})
}

func TestSendFileOfAShortFileAborts(t *testing.T) {
	eachTransport(t, func(t *testing.T, connect connectFunc) {
		f := noiseFile(t, KiB)
		s, p, c := connect(reactor.Handler{})
		wantErrText(t, c.SendFile(f, -1, 1), "range")
		wantErrText(t, c.SendFile(f, 1, math.MaxInt64), "range")
		wantErr(t, c.SendFile(nil, 0, 1), os.ErrInvalid)
		null := must(os.Open(os.DevNull))
		defer null.Close()
		wantErrText(t, c.SendFile(null, 0, 1), "regular")
		ok(t, c.SendFile(f, 0, KiB+1))
		c.SendFile(f, 0, 1) // its duplicate must be closed too
		wantErr(t, s.closeErr(), io.ErrUnexpectedEOF)
		p.expectReset()
	})
}

func TestWaitSent(t *testing.T) {
	s := serve(t, reactor.Handler{})
	p, c := s.connect()
	ok(t, c.WaitSent(t.Context()))
	c.Write(noise(16 * MiB))
	expired, cancel := context.WithCancel(t.Context())
	cancel()
	wantErr(t, c.WaitSent(expired), context.Canceled)

	waited := async(func() error { return c.WaitSent(t.Context()) })
	sameBytes(t, p.read(16*MiB), noise(16*MiB))
	ok(t, await(t, waited))
	equal(t, c.Buffered(), 0)

	c.Write(noise(64 * MiB))
	waited = async(func() error { return c.WaitSent(t.Context()) })
	p.reset()
	wantErr(t, await(t, waited), unix.ECONNRESET)
}

func TestBlockingWriterCopiesInBoundedMemory(t *testing.T) {
	s := serve(t, reactor.Handler{}, reactor.WithOutputLimit(1))
	p, c := s.connect()
	copied := async(func() error {
		defer c.Close()
		return errOf(io.Copy(c.BlockingWriter(t.Context()), bytes.NewReader(noise(32*MiB))))
	})
	eventually(t, "the socket fills", func() bool { return c.Buffered() > 0 })
	fallsAsleep(t, c.Loop())
	atMost(t, c.Buffered(), 64*KiB)
	p.expectRest(noise(32 * MiB))
	ok(t, await(t, copied))
}

func TestWaitSentInGoWork(t *testing.T) {
	s, results := serve(t, reactor.Handler{}), make(chan error, 2)
	_, c := s.connect()
	_, other := s.connect()
	c.Go(nil, func(context.Context, []byte, *reactor.Buffer) error {
		results <- c.WaitSent(context.Background())
		results <- other.WaitSent(context.Background())
		return nil
	})
	wantErrText(t, await(t, results), "its own connection")
	ok(t, await(t, results))
}
