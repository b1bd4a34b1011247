//go:build unix

package main

import (
	"bytes"
	"context"
	"errors"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"runtime"
	"strconv"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/reactor/reactor"
)

func listen(t *testing.T) *net.TCPListener {
	t.Helper()
	ln, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { ln.Close() })
	ln.SetDeadline(time.Now().Add(patience))
	return ln
}

// stream starts a proxy, and returns the two ends of a connection through it.
func stream(t *testing.T, args ...string) (client, server *net.TCPConn, stop func() error) {
	t.Helper()
	ln := listen(t)
	addr, stop := start(t, append(args, "-to", ln.Addr().String())...)
	client = dial(t, addr)
	server, err := ln.AcceptTCP()
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { server.Close() })
	server.SetDeadline(time.Now().Add(patience))
	return client, server, stop
}

func bothWays(t *testing.T, f func(t *testing.T, a, b *net.TCPConn)) {
	t.Run("client first", func(t *testing.T) {
		client, server, _ := stream(t)
		f(t, client, server)
	})
	t.Run("server first", func(t *testing.T) {
		client, server, _ := stream(t)
		f(t, server, client)
	})
}

func random(n int) []byte {
	b := make([]byte, n)
	rand.NewChaCha8([32]byte{1}).Read(b)
	return b
}

// transfer sends data and an EOF, and checks that they arrive.
func transfer(t *testing.T, from, to *net.TCPConn, data []byte) {
	t.Helper()
	go func() {
		from.Write(data)
		from.CloseWrite()
	}()
	if got, err := io.ReadAll(to); err != nil || !bytes.Equal(got, data) {
		t.Errorf("%d bytes, %v; want the same %d", len(got), err, len(data))
	}
}

func expectReset(t *testing.T, c net.Conn) {
	t.Helper()
	if _, err := io.ReadAll(c); !errors.Is(err, syscall.ECONNRESET) {
		t.Errorf("read ended with %v, want a reset", err)
	}
}

func TestHalfClose(t *testing.T) {
	bothWays(t, func(t *testing.T, a, b *net.TCPConn) {
		transfer(t, a, b, random(2<<20))
		transfer(t, b, a, random(8<<20))
	})
}

func TestHalfCloseWithNothingSent(t *testing.T) {
	bothWays(t, func(t *testing.T, a, b *net.TCPConn) {
		transfer(t, a, b, nil)
		transfer(t, b, a, []byte("still open"))
	})
}

func TestFullDuplex(t *testing.T) {
	client, server, _ := stream(t)
	go func() {
		io.Copy(server, server)
		server.CloseWrite()
	}()
	transfer(t, client, client, random(16<<20))
}

func TestResetIsPassedOn(t *testing.T) {
	bothWays(t, func(t *testing.T, a, b *net.TCPConn) {
		io.WriteString(a, "x")
		if _, err := b.Read(make([]byte, 1)); err != nil {
			t.Fatal(err)
		}
		a.SetLinger(0)
		a.Close()
		expectReset(t, b)
	})
}

func TestRefusedDialResetsTheClient(t *testing.T) {
	// The local port of an open connection has no listener, and cannot get one.
	unheard := dial(t, listen(t).Addr().String()).LocalAddr()
	addr, _ := start(t, "-to", unheard.String())
	c, err := net.Dial("tcp", addr)
	if errors.Is(err, syscall.ECONNRESET) {
		return // the reset overtook Dial
	} else if err != nil {
		t.Fatal(err)
	}
	defer c.Close()
	c.SetDeadline(time.Now().Add(patience))
	expectReset(t, c)
}

func liveHeap() int64 {
	var m runtime.MemStats
	runtime.GC()
	runtime.ReadMemStats(&m)
	return int64(m.HeapAlloc)
}

func TestMemoryStaysFlatWithAStalledSink(t *testing.T) {
	data := random(48 << 20) // more than the kernel holds, less than the output limit
	bothWays(t, func(t *testing.T, source, sink *net.TCPConn) {
		before, sent := liveHeap(), 0
		for sent < len(data) {
			// Being held back is no event: it shows as a while without progress.
			source.SetWriteDeadline(time.Now().Add(100 * time.Millisecond))
			n, err := source.Write(data[sent:])
			if err != nil && !errors.Is(err, os.ErrDeadlineExceeded) {
				t.Fatal(err)
			}
			if sent += n; n == 0 {
				break
			}
		}
		if grown := liveHeap() - before; grown > 2<<20 {
			t.Errorf("the heap grew by %d bytes, of %d sent", grown, sent)
		}
		source.CloseWrite()
		if got, err := io.ReadAll(sink); err != nil || !bytes.Equal(got, data[:sent]) {
			t.Errorf("%d bytes, %v; want the same %d", len(got), err, sent)
		}
	})
}

func TestShutdownLetsStreamsFinish(t *testing.T) {
	client, server, stop := stream(t)
	go stop()
	// The shutdown has begun when the port is free.
	for deadline := time.Now().Add(patience); ; time.Sleep(time.Millisecond) {
		ln, err := net.Listen("tcp", client.RemoteAddr().String())
		if err == nil {
			ln.Close()
			break
		} else if time.Now().After(deadline) {
			t.Fatal(err)
		}
	}
	transfer(t, client, server, random(1<<20))
	transfer(t, server, client, random(2<<20))
	if err := stop(); err != nil {
		t.Error(err)
	}
}

func TestShutdownResetsStreamsThatOutlastIt(t *testing.T) {
	defer func(old time.Duration) { grace = old }(grace)
	grace = 20 * time.Millisecond
	client, server, stop := stream(t)
	io.WriteString(server, "x")
	if _, err := client.Read(make([]byte, 1)); err != nil {
		t.Fatal(err)
	}
	if err := stop(); !errors.Is(err, context.DeadlineExceeded) {
		t.Errorf("run returned %v, want the deadline's error", err)
	}
	expectReset(t, client)
	expectReset(t, server)
}

// A busy machine can make a transfer late but never early, so this test has only a lower bound.
func TestRateHoldsBackEachDirection(t *testing.T) {
	const rate = 4 << 20 // fast enough to be spliced
	client, server, _ := stream(t, "-rate", strconv.Itoa(rate))
	for _, ends := range [][2]*net.TCPConn{{client, server}, {server, client}} {
		start := time.Now()
		transfer(t, ends[0], ends[1], random(rate/2))
		if took, least := time.Since(start), time.Second/2-burst; took < least {
			t.Errorf("half a second's bytes took %v, want at least %v", took, least)
		}
	}
}

func TestRateHoldsWithinATenthOverThreeSeconds(t *testing.T) {
	for _, rate := range []int64{10, 1000, 100_000, 1 << 20, 8 << 20} {
		synctest.Test(t, func(t *testing.T) {
			r, err := reactor.New(reactor.WithSynctest())
			if err != nil {
				t.Fatal(err)
			}
			defer func() { r.Close(); <-r.Done() }()
			var peers [2]net.Conn
			var ends [2]*reactor.Conn
			for i := range ends {
				var ours net.Conn
				if peers[i], ours, err = reactor.Pipe(); err != nil {
					t.Fatal(err)
				}
				defer peers[i].Close()
				if ends[i], err = r.NextLoop().Adopt(ours, func(*reactor.Conn) reactor.Handler { return reactor.Handler{} }); err != nil {
					t.Fatal(err)
				}
			}
			limitRate(ends[0], rate)
			ends[0].SetHandler(reactor.Relay(ends[0], ends[1]))
			time.Sleep(time.Minute) // Idle time must not be saved up.

			go io.Copy(peers[0], rand.NewChaCha8([32]byte{1}))
			peers[1].SetDeadline(time.Now().Add(3 * time.Second))
			if got, _ := io.Copy(io.Discard, peers[1]); got < 3*rate*9/10 || got > 3*rate*11/10 {
				t.Errorf("at -rate %d, %d bytes came in three seconds", rate, got)
			}
		})
	}
}
