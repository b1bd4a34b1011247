//go:build unix

package main

import (
	"net"
	"net/http"
	"sync"
	"sync/atomic"
	"testing"
	"time"
)

// A link carries connections to a real Redis, and can slow, silence and cut them.
type link struct {
	url  string       // for -redis
	rate atomic.Int64 // bytes a second, each way on each connection; 0 for no limit
	down atomic.Bool  // New connections are closed at once.

	mu    sync.Mutex
	wires []*wire // in the order in which they were dialled
}

// A wire is one connection of a link.
type wire struct {
	near, far net.Conn
	silent    atomic.Bool
}

func (w *wire) cut() { w.near.Close(); w.far.Close() }

func freeAddress() string {
	ln := must(net.Listen("tcp", "127.0.0.1:0"))
	defer ln.Close()
	return ln.Addr().String()
}

// eachRedis runs f with a link to a new Redis, which gets flags, plain and under TLS.
func eachRedis(t *testing.T, flags []string, f func(t *testing.T, l *link)) {
	for _, scheme := range []string{"redis", "rediss"} {
		t.Run(scheme, func(t *testing.T) {
			addr, flags := freeAddress(), flags
			if scheme == "rediss" {
				_, port, _ := net.SplitHostPort(addr)
				files := withTLS(t)
				t.Setenv("SSL_CERT_FILE", files[1]) // for the instances that are spawned
				flags = append([]string{"--port", "0", "--tls-port", port, "--tls-cert-file", files[1], "--tls-key-file", files[3], "--tls-auth-clients", "no"}, flags...)
			}
			startRedis(t, addr, flags...)
			becomes(t, func() bool { nc, err := net.Dial("tcp", addr); return err == nil && nc.Close() == nil }, true)
			f(t, newLink(t, scheme, addr))
		})
	}
}

func newLink(t *testing.T, scheme, redisAddr string) *link {
	ln := must(net.Listen("tcp", "127.0.0.1:0"))
	t.Cleanup(func() { ln.Close() })
	l := &link{url: scheme + "://" + ln.Addr().String()}
	go func() {
		for {
			near, err := ln.Accept()
			if err != nil {
				return
			}
			if l.down.Load() {
				near.Close()
				continue
			}
			far, err := net.Dial("tcp", redisAddr)
			if err != nil {
				near.Close()
				continue
			}
			w := &wire{near: near, far: far}
			l.mu.Lock()
			l.wires = append(l.wires, w)
			l.mu.Unlock()
			go l.carry(w, near, far)
			go l.carry(w, far, near)
		}
	}()
	return l
}

func (l *link) carry(w *wire, from, to net.Conn) {
	defer w.cut()
	for buffer := make([]byte, 16<<10); ; {
		n, err := from.Read(buffer)
		if rate := l.rate.Load(); rate > 0 {
			time.Sleep(time.Duration(n) * time.Second / time.Duration(rate))
		}
		if !w.silent.Load() {
			to.Write(buffer[:n])
		}
		if err != nil {
			return
		}
	}
}

// dialled returns the connections so far. An instance dials its subscription first,
// and then the connection that it publishes on.
func (l *link) dialled() []*wire {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.wires
}

// cut ends all connections, and takes the link down.
func (l *link) cut() {
	l.down.Store(true)
	for _, w := range l.dialled() {
		w.cut()
	}
}

// spawn returns an instance that has reached Redis through the link.
func (l *link) spawn(t *testing.T, flags ...string) *instance {
	s := spawn(t, append(flags, "-redis", l.url)...)
	s.healthBecomes(http.StatusOK)
	return s
}

func (s *instance) healthBecomes(status int) {
	s.t.Helper()
	becomes(s.t, func() int { return s.status("GET", "/healthz", "") }, status)
}
