//go:build unix

package reactor_test

import (
	"bytes"
	"context"
	"io"
	"testing"

	"github.com/reactor/reactor"
	"golang.org/x/sys/unix"
)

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
