//go:build unix

package reactor_test

import (
	"bufio"
	"bytes"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/reactor/reactor"
	"golang.org/x/sys/unix"
)

// This file makes the connections and peers of TestRandomOperations.

func configFor(role reactor.TLSRole) *tls.Config {
	if role == reactor.TLSClient {
		return clientTLS()
	}
	return serverTLS()
}

// options also decides whether the connection is under TLS, and from when.
func (s *scenario) options(dialled bool) []reactor.SocketOption {
	high := 1 << s.roll(19)
	opts := []reactor.SocketOption{reactor.WithWatermarks(s.roll(high+1), high), reactor.WithMaxInFlight(1 + s.roll(3))}
	s.hasty = s.roll(8) == 0
	for i, with := range []func(time.Duration) reactor.SocketOption{
		reactor.WithOpenTimeout, reactor.WithCloseTimeout, reactor.WithIdleTimeout, reactor.WithReadTimeout,
	} {
		if s.hasty && s.roll(2) == 0 {
			opts = append(opts, with(time.Duration(1+s.roll(50))*time.Millisecond))
		} else if i < 2 || s.roll(3) == 0 {
			opts = append(opts, with(patience))
		}
	}
	switch s.roll(6) {
	case 0:
		s.startTLSAt, s.clear, s.role = 1+s.roll(1<<s.roll(18)), -1, reactor.TLSServer+reactor.TLSRole(s.roll(2))
	case 1, 2:
		if s.role = reactor.TLSServer; dialled {
			s.role = reactor.TLSClient
		}
		opts = append(opts, reactor.WithTLS(configFor(s.role)))
	}
	if s.startTLSAt == 0 {
		close(s.tlsStarted)
	}
	s.kind = fmt.Sprintf("dialled %v, TLS role %d from %d, high mark %d, hasty %v", dialled, s.role, s.startTLSAt, high, s.hasty)
	return opts
}

func (s *scenario) newReactor(opts ...reactor.Option) *reactor.Reactor {
	if s.bubbled {
		opts = append(opts, reactor.WithSynctest())
	}
	return must(reactor.New(append(opts, reactor.WithLoops(s.roll(3)))...))
}

// pair returns the ends of a Pipe or, outside a bubble, perhaps of a plain Unix socket.
func (s *scenario) pair() (a, b net.Conn) {
	if !s.bubbled && (s.roll(2) == 0 || falseRefusals.Load()) {
		return socketPair()
	}
	a, b, err := reactor.Pipe()
	return must(a, err), b
}

// readMessage is the work of a serve function. It checks a random amount of input.
func (s *scenario) readMessage(r *bufio.Reader) {
	message, clearLeft := make([]byte, 1+s.roll(1<<s.roll(19))), s.startTLSAt-s.received
	if clearLeft > 0 {
		message = message[:min(len(message), clearLeft)]
	}
	n, _ := io.ReadFull(r, message) // OnEOF or OnClose hears why it fell short.
	s.check(bytes.HasPrefix(noise(maxStream)[s.received:], message[:n]), "serve got wrong input at %d", s.received)
	if s.received += n; n == clearLeft && n > 0 {
		s.switchToTLS()
	}
	for s.roll(3) == 0 {
		s.operate()
	}
}

// startNeighbour adopts a second connection, whose peer reads slowly and sends
// some noise. The result says whether that all arrived.
func (s *scenario) startNeighbour() <-chan error {
	ours, theirs := s.pair()
	size, received, done := s.roll(MiB), 0, make(chan error, 1)
	s.neighbour = must(s.r.NextLoop().Adopt(ours, use(reactor.Handler{
		OnData: func(_ *reactor.Conn, in *reactor.Buffer) error {
			s.check(bytes.HasPrefix(noise(size)[received:], in.Bytes()), "the neighbour got wrong input at %d", received)
			received += in.Discard(in.Len())
			return nil
		},
		OnEOF:      keepOpen,
		OnShutdown: func(c *reactor.Conn) error { c.CloseWrite(); return nil },
		OnClose: func(_ *reactor.Conn, err error) {
			if err == nil && received != size {
				err = fmt.Errorf("it got %d of %d bytes", received, size)
			} else if errors.Is(err, errBoom) || s.evicted(err) {
				err = nil
			}
			done <- err
		},
	})))
	s.background.Go(func() {
		defer theirs.Close()
		sent := peer{Conn: theirs}.sendAll(noise(size))
		peer{Conn: theirs}.sip()
		<-sent
	})
	return done
}

// falseRefusals is set while system calls may give EAGAIN for no reason. The end of a Pipe
// would then wait for ever, since only its peer can wake it.
var falseRefusals atomic.Bool

// open makes the connection, and returns the peer's end.
func (s *scenario) open() (raw net.Conn, err error) {
	network, address := "tcp", loopback
	if s.bubbled || s.roll(8) == 0 && !falseRefusals.Load() {
		network = "pipe"
	} else if s.roll(4) == 0 {
		dir := must(os.MkdirTemp("", "reactor"))
		defer os.RemoveAll(dir)
		network, address = "unix", dir+"/s"
	}
	dialled := s.roll(3) == 0 && network != "pipe"
	s.dialled, s.relays = dialled, s.newReactor()
	opts := s.options(dialled)
	s.kind += ", " + network
	ready, connected := make(chan struct{}), make(chan struct{})
	setup := func(c *reactor.Conn) reactor.Handler {
		s.c = c
		close(ready)
		if !dialled {
			<-connected // or a reset could overtake the peer's Dial
		}
		s.callback()
		return s.handler(0, s.roll(2) == 0)
	}
	if dialled {
		ln := must(net.Listen(network, address))
		defer ln.Close()
		s.background.Go(func() { <-s.done; ln.Close() })
		must(s.r.NextLoop().Dial(network, ln.Addr().String(), setup, opts...))
		raw, err = ln.Accept()
	} else if network == "pipe" {
		var ours net.Conn
		ours, raw = s.pair()
		close(connected)
		must(s.r.NextLoop().Adopt(ours, setup, opts...))
	} else {
		a := must(s.r.Listen(network, address, setup, opts...))
		defer a.Close()
		raw, err = net.Dial(network, a.Addr().String())
		close(connected)
	}
	if err != nil {
		return nil, err
	}
	<-ready
	if size := 32 * KiB << s.roll(4); s.roll(2) == 0 { // so that little output is enough to fill the socket
		s.c.Control(func(fd uintptr) { unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_SNDBUF, size) })
	}
	if s.roll(4) == 0 {
		raw, s.kind = s.throughRelay(raw), s.kind+", relayed"
	}
	raw.SetDeadline(time.Now().Add(patience))
	return raw, nil
}

// throughRelay puts a relay before the peer, which must be unable to tell.
func (s *scenario) throughRelay(near net.Conn) (raw net.Conn) {
	var far net.Conn
	if s.bubbled {
		raw, far = s.pair()
	} else {
		ln := must(net.Listen("tcp", loopback))
		defer ln.Close()
		raw = must(net.Dial("tcp", ln.Addr().String()))
		far = must(ln.Accept())
	}
	var ends [2]*reactor.Conn
	known := make(chan struct{})
	for i, nc := range []net.Conn{near, far} {
		high := 1 << s.roll(20)
		ends[i] = must(s.relays.NextLoop().Adopt(nc, func(c *reactor.Conn) reactor.Handler {
			<-known
			return reactor.Relay(c, ends[1-i])
		}, reactor.WithWatermarks(s.roll(high+1), high)))
		if pause := time.Duration(s.roll(2)) * time.Millisecond; s.roll(3) == 0 {
			ends[i].PaceReads(func(int) time.Duration { return pause })
		}
	}
	close(known)
	return raw
}

type randomPeer struct {
	finished          sync.WaitGroup
	toSend, received  int
	readErr, writeErr error
	reset             atomic.Bool
}

// take checks output that the peer has read.
func (p *randomPeer) take(s *scenario, data []byte) {
	s.check(bytes.HasPrefix(noise(maxStream)[p.received:], data), "wrong output at %d", p.received)
	p.received += len(data)
}

// A splitConn reads from somewhere other than it writes to.
type splitConn struct {
	net.Conn
	r io.Reader
}

func (c splitConn) Read(p []byte) (int, error) { return c.r.Read(p) }

// skipClear takes the output that comes before StartTLS, and returns the rest.
func (p *randomPeer) skipClear(s *scenario, raw net.Conn) *io.PipeReader {
	r, w := io.Pipe()
	p.finished.Go(func() {
		var err error
		for buf, total := make([]byte, 64*KiB), 0; err == nil; {
			var n int
			n, err = raw.Read(buf)
			s.mu.Lock()
			clear := n
			if s.clear >= 0 {
				clear = min(n, max(0, s.clear-total))
			}
			s.mu.Unlock()
			if total += n; clear > 0 {
				p.take(s, buf[:clear])
			}
			if clear < n {
				w.Write(buf[clear:n])
			}
		}
		w.CloseWithError(err)
	})
	return r
}

func (s *scenario) startPeer(raw net.Conn) *randomPeer {
	p, nc, mayRead := &randomPeer{toSend: s.startTLSAt + s.roll(2<<s.roll(21))}, raw, make(chan struct{})
	afterReading := func() error { return nil }
	if s.startTLSAt > 0 {
		rest := p.skipClear(s, raw)
		nc, afterReading = splitConn{raw, rest}, rest.Close
	}
	if s.role == reactor.TLSClient {
		nc = tls.Server(nc, serverTLS())
	} else if s.role == reactor.TLSServer {
		cfg := clientTLS()
		cfg.MaxVersion = tls.VersionTLS12 + uint16(s.roll(2))
		nc = tls.Client(nc, cfg)
	}
	stall := func(often int) {
		if s.roll(often) == 0 {
			time.Sleep(time.Duration(s.roll(10)) * time.Millisecond)
		}
	}
	if s.roll(8) == 0 {
		p.finished.Go(func() {
			stall(1)
			p.reset.Store(true)
			if tcp, ok := raw.(*net.TCPConn); ok {
				tcp.SetLinger(0)
			}
			raw.Close()
		})
	}
	p.finished.Go(func() {
		defer afterReading()
		<-mayRead
		stall(2)
		for buf := make([]byte, 64*KiB); p.readErr == nil; stall(20) {
			var n int
			if n, p.readErr = nc.Read(buf); n > 0 {
				p.take(s, buf[:n])
			}
		}
	})
	p.finished.Go(func() {
		if s.startTLSAt > 0 {
			raw.Write(noise(s.startTLSAt)) // If this fails, so does the handshake.
		}
		letRead := sync.OnceFunc(func() { close(mayRead) })
		if !s.bubbled { // A reader that waited for the handshake's mutex would stop the bubble's clock.
			letRead()
		}
		_, p.writeErr = nc.Write(nil) // This completes a TLS handshake.
		letRead()
		for piece := range slices.Chunk(noise(p.toSend)[s.startTLSAt:], 1+p.toSend/(1+s.roll(20))) {
			if stall(10); p.writeErr == nil {
				_, p.writeErr = nc.Write(piece)
			}
		}
		if stall(2); p.writeErr == nil {
			p.writeErr = peer{Conn: nc}.closeWrite()
		}
		if s.roll(100) > 0 { // after close_notify alone, a Close has to linger
			peer{Conn: raw}.closeWrite()
		}
	})
	return p
}
