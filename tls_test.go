//go:build unix

package reactor_test

import (
	"bytes"
	"crypto/ecdsa"
	"crypto/elliptic"
	crand "crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"io"
	"net"
	"os"
	"runtime"
	"runtime/metrics"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/reactor/reactor"
)

var certificate = sync.OnceValue(func() tls.Certificate {
	key := must(ecdsa.GenerateKey(elliptic.P256(), nil))
	template := &x509.Certificate{
		DNSNames:    []string{"localhost"},
		IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1)},
		NotAfter:    time.Date(2100, 1, 1, 0, 0, 0, 0, time.UTC), // The first caller may have a bubble's time.
	}
	der := must(x509.CreateCertificate(crand.Reader, template, template, key.Public(), key))
	return tls.Certificate{Certificate: [][]byte{der}, PrivateKey: key, Leaf: must(x509.ParseCertificate(der))}
})

func roots() *x509.CertPool {
	pool := x509.NewCertPool()
	pool.AddCert(certificate().Leaf)
	return pool
}

func serverTLS() *tls.Config { return &tls.Config{Certificates: []tls.Certificate{certificate()}} }
func clientTLS() *tls.Config { return &tls.Config{RootCAs: roots(), ServerName: "localhost"} }

func (p peer) secure(cfg *tls.Config) peer {
	p.t.Helper()
	tc := tls.Client(p.Conn, cfg)
	ok(p.t, tc.Handshake())
	return peer{p.t, tc}
}

type connectFunc func(reactor.Handler, ...reactor.SocketOption) (*server, peer, *reactor.Conn)

// eachTransport runs f over plain TCP and over both versions of TLS.
func eachTransport(t *testing.T, f func(*testing.T, connectFunc)) {
	t.Run("plain", func(t *testing.T) {
		f(t, func(h reactor.Handler, opts ...reactor.SocketOption) (*server, peer, *reactor.Conn) {
			s := serve(t, h, opts...)
			p, c := s.connect()
			return s, p, c
		})
	})
	eachVersion(t, func(t *testing.T, client *tls.Config) {
		f(t, func(h reactor.Handler, opts ...reactor.SocketOption) (*server, peer, *reactor.Conn) {
			s := serve(t, h, append(opts, reactor.WithTLS(serverTLS()))...)
			return s, dial(t, s.Addr()).secure(client), s.conn()
		})
	})
}

func eachVersion(t *testing.T, f func(t *testing.T, client *tls.Config)) {
	for _, version := range []uint16{tls.VersionTLS12, tls.VersionTLS13} {
		t.Run(tls.VersionName(version), func(t *testing.T) {
			client := clientTLS()
			client.MinVersion, client.MaxVersion = version, version
			f(t, client)
		})
	}
}

func TestEchoWithFlowControlAndHalfCloseOnEveryTransport(t *testing.T) {
	eachTransport(t, func(t *testing.T, connect connectFunc) {
		s, p, c := connect(echoHandler)
		sent := p.sendAll(noise(12 * MiB))
		eventually(t, "congestion", c.Congested)
		fallsAsleep(t, c.Loop())
		atMost(t, c.Buffered(), (256+65)*KiB)
		p.expectRest(noise(12 * MiB))
		ok(t, await(t, sent))
		ok(t, s.closeErr())
	})
}

func TestTLSNegotiatesALPNAndSNIAndClientCertificates(t *testing.T) {
	eachVersion(t, func(t *testing.T, client *tls.Config) {
		server := serverTLS()
		server.NextProtos, server.ClientAuth, server.ClientCAs = []string{"b"}, tls.RequireAndVerifyClientCert, roots()
		s := serve(t, echoHandler, reactor.WithTLS(server))

		anonymous := newSpy(t, echoHandler)
		must(s.r.NextLoop().Dial("tcp", s.Addr().String(), anonymous.setup, reactor.WithTLS(client.Clone())))
		wantErrText(t, s.closeErr(), "TLS handshake")
		wantErrText(t, anonymous.closeErr(), "remote error") // the alert, not just the reset

		client.NextProtos, client.Certificates = []string{"a", "b"}, server.Certificates
		dial(t, s.Addr()).secure(client).ping()
		c := s.conn()
		state, secure := c.TLS()
		equal(t, []any{secure, state.Version, state.NegotiatedProtocol, state.ServerName, len(state.VerifiedChains)},
			[]any{true, client.MaxVersion, "b", "localhost", 1})
	})
}

func TestDialWithTLSInfersTheServerNameAndVerifiesIt(t *testing.T) {
	eachVersion(t, func(t *testing.T, client *tls.Config) {
		l, ln, s := newLoop(t), tls.NewListener(listen(t, "tcp"), serverTLS()), newSpy(t, echoHandler)
		client.ServerName = ""
		c := must(l.Dial("tcp", ln.Addr().String(), s.setup, reactor.WithTLS(client)))
		c.WriteString("early")
		_, secure := c.TLS()
		equal(t, secure, false)
		p := accept(t, ln)
		p.expect("early")
		p.ping()
		p.closeWrite()
		p.expectRest(nil)
		ok(t, s.closeErr())
		equal(t, client.ServerName, "")

		client.ServerName = "other.test"
		must(l.Dial("tcp", ln.Addr().String(), s.setup, reactor.WithTLS(client)))
		accept(t, ln).Read(make([]byte, 1))
		wantErrType[*tls.CertificateVerificationError](t, s.closeErr())
	})
}

// A tap lets a test come between a tls.Conn and its socket.
type tap struct {
	net.Conn
	write  func([]byte) (int, error)
	sawEOF bool
}

func (c *tap) Write(p []byte) (int, error) { return c.write(p) }

func (c *tap) Read(p []byte) (int, error) {
	n, err := c.Conn.Read(p)
	c.sawEOF = c.sawEOF || err == io.EOF
	return n, err
}

// The library relies on tls.Conn's Read resuming after a temporary error, at any
// point of a record. That is not documented, so this test pins it.
func TestTLSResumesAfterEveryByte(t *testing.T) {
	eachVersion(t, func(t *testing.T, client *tls.Config) {
		s := serve(t, echoHandler, reactor.WithTLS(serverTLS()))
		raw := dial(t, s.Addr())
		wire := &tap{Conn: raw, write: raw.Write}
		p, _ := peer{t, wire}.secure(client), s.conn()
		p.ping()
		wire.write = func(record []byte) (int, error) {
			for i := range record {
				before := s.r.Stats().BytesIn
				raw.Write(record[i : i+1])
				eventually(t, "the byte is read", func() bool { return s.r.Stats().BytesIn > before })
			}
			return len(record), nil
		}
		p.ping()
		p.closeWrite()
		p.expectRest(nil)
		equal(t, wire.sawEOF, false) // close_notify ended it
		ok(t, s.closeErr())
	})
}

func TestTLSRecordsThatArriveTogetherAreAllDelivered(t *testing.T) {
	eachVersion(t, func(t *testing.T, client *tls.Config) {
		s := serve(t, echoHandler, reactor.WithTLS(serverTLS()))
		raw := dial(t, s.Addr())
		wire := &tap{Conn: raw, write: raw.Write}
		p := peer{t, wire}.secure(client)
		var held bytes.Buffer
		wire.write = held.Write
		for piece := range slices.Chunk(noise(200*KiB), 300) {
			p.Write(piece)
		}
		p.closeWrite()
		raw.SetWriteDeadline(time.Time{})
		must(held.WriteTo(raw))
		p.expectRest(noise(200 * KiB))
	})
}

func TestACutOrCorruptTLSRecordIsAnError(t *testing.T) {
	for want, damage := range map[string]func([]byte) []byte{
		"unexpected EOF": func(record []byte) []byte { return record[:len(record)-1] },
		"bad record MAC": func(record []byte) []byte { record[len(record)-1]++; return record },
	} {
		s := serve(t, reactor.Handler{OnData: echo, OnEOF: keepOpen}, reactor.WithTLS(serverTLS()))
		raw := dial(t, s.Addr())
		wire := &tap{Conn: raw, write: raw.Write}
		p := peer{t, wire}.secure(clientTLS())
		p.ping()
		wire.write = func(record []byte) (int, error) { return raw.Write(damage(bytes.Clone(record))) }
		p.Write([]byte("damaged"))
		raw.closeWrite()
		wantErrText(t, s.closeErr(), want)
	}
}

// clientHello returns a real first flight.
func clientHello() (hello []byte) {
	tls.Client(&tap{write: func(p []byte) (int, error) {
		if hello == nil {
			hello = bytes.Clone(p)
		}
		return 0, errBoom
	}}, clientTLS()).Handshake()
	return hello
}

func TestASilentOrGarbageHandshakeEndsInAnError(t *testing.T) {
	s := serve(t, echoHandler, reactor.WithTLS(serverTLS()), reactor.WithOpenTimeout(50*time.Millisecond))
	for _, stalls := range [][]byte{nil, clientHello()[:20], clientHello()} {
		dial(t, s.Addr()).Write(stalls)
		wantErr(t, s.closeErr(), os.ErrDeadlineExceeded)
	}
	equal(t, len(s.opened), 0)

	s = serve(t, echoHandler, reactor.WithTLS(serverTLS()))
	for _, garbage := range [][]byte{[]byte("GET / HTTP/1.1\r\n\r\n"), noise(64 * KiB), {22, 3, 1, 0, 1, 0}, {22}, nil} {
		dial(t, s.Addr()).sendAll(garbage)
		wantErrText(t, s.closeErr(), "TLS handshake")
	}
	equal(t, len(s.opened), 0)
}

func TestNoGoroutineForAnEstablishedOrSilentTLSConnection(t *testing.T) {
	s := serve(t, echoHandler, reactor.WithTLS(serverTLS()), reactor.WithOpenTimeout(0))
	before := runtime.NumGoroutine()
	for range 10 {
		dial(t, s.Addr())
		dial(t, s.Addr()).Write(clientHello()[:20])
		dial(t, s.Addr()).secure(clientTLS()).ping()
	}
	eventually(t, "the handshakes' goroutines end", func() bool { return runtime.NumGoroutine() <= before })
}

func TestBlockedAndStalledHandshakesHoldUpNoOther(t *testing.T) {
	const clients = 3 * reactor.MaxHandshakes
	gate, blocked := make(chan struct{}), make(chan bool, clients)
	s := serve(t, echoHandler, reactor.WithOpenTimeout(0), reactor.WithTLS(&tls.Config{
		GetCertificate: func(hello *tls.ClientHelloInfo) (*tls.Certificate, error) {
			if hello.ServerName == "localhost" {
				blocked <- true
				<-gate
			}
			return new(certificate()), nil
		},
	}))
	hello, other := clientHello(), clientTLS()
	other.ServerName = "127.0.0.1"
	for range clients {
		dial(t, s.Addr()).Write(hello)
	}
	for range reactor.MaxHandshakes {
		await(t, blocked)
	}
	dial(t, s.Addr()).secure(other).ping()
	close(gate) // Now they wait for peers that say no more.
	dial(t, s.Addr()).secure(clientTLS()).ping()
	ok(t, shutdownClosing(s.r))
}

// A loop that wakes has to wait behind every goroutine that is ready to run.
func TestABurstOfHandshakesDoesNotFillTheSchedulersQueue(t *testing.T) {
	t.Run("Listen", func(t *testing.T) {
		burstOfHandshakes(t, func(r *reactor.Reactor, opts ...reactor.SocketOption) net.Addr {
			return serveOn(t, r, "tcp", echoHandler, opts...).Addr()
		})
	})
	t.Run("Listener", func(t *testing.T) {
		burstOfHandshakes(t, func(r *reactor.Reactor, opts ...reactor.SocketOption) net.Addr {
			return publicListener(t, r, opts...).Addr()
		})
	})
}

func burstOfHandshakes(t *testing.T, open func(*reactor.Reactor, ...reactor.SocketOption) net.Addr) {
	const clients = 10 * reactor.MaxHandshakes
	runnable := make(chan uint64, clients)
	r := newReactor(t)
	addr := open(r, reactor.WithOpenTimeout(0), reactor.WithTLS(&tls.Config{
		GetCertificate: func(*tls.ClientHelloInfo) (*tls.Certificate, error) {
			sample := []metrics.Sample{{Name: "/sched/goroutines/runnable:goroutines"}}
			metrics.Read(sample)
			runnable <- sample[0].Value.Uint64()
			compute(500 * time.Microsecond)
			return nil, errBoom
		},
	}))
	hello, release := clientHello(), hold(t, r.Loops()[0])
	for range clients {
		dial(t, addr).Write(hello)
	}
	release()
	var samples []uint64
	for range clients {
		samples = append(samples, await(t, runnable))
	}
	slices.Sort(samples)
	atMost(t, samples[clients/2], 2*reactor.MaxHandshakes) // New goroutines pass through the queue too.
}

// shutdownClosing aborts what is open, and waits as Shutdown does.
func shutdownClosing(r *reactor.Reactor) error {
	r.Close()
	return shutdown(r)
}

func TestPanicInATLSConfigFunctionIsContained(t *testing.T) {
	var log logBuffer
	s := serveOn(t, newReactor(t, log.option()), "tcp", echoHandler,
		reactor.WithTLS(&tls.Config{GetCertificate: func(*tls.ClientHelloInfo) (*tls.Certificate, error) { panic("boom") }}))
	dial(t, s.Addr()).Write(clientHello())
	wantErrText(t, s.closeErr(), "panic: boom")
}

var startTLSServer = reactor.Handler{OnData: func(c *reactor.Conn, in *reactor.Buffer) error {
	for line, ok := in.Line(); ok; line, ok = in.Line() {
		if _, secure := c.TLS(); secure || string(line) != "STARTTLS" {
			echoLine(c, line)
			continue
		}
		c.WriteString("go ahead\n")
		if err := c.StartTLS(serverTLS(), reactor.TLSServer); err != nil {
			return err
		}
		c.WriteString("secret\n")
	}
	return nil
}}

func TestAdoptWithTLSFeedsItsInputToTheHandshake(t *testing.T) {
	ln, l := listen(t, "tcp"), newLoop(t)
	p := peer{t, tls.Client(dial(t, ln.Addr()).Conn, clientTLS())}
	shaken := async(p.Conn.(*tls.Conn).Handshake)
	sniffed := accept(t, ln)
	must(l.Adopt(sniffed.Conn, use(echoHandler), reactor.WithInput(sniffed.read(3)), reactor.WithTLS(serverTLS())))
	ok(t, await(t, shaken))
	p.ping()
}

func TestBytesAfterCloseNotifyCostNoOutput(t *testing.T) {
	eof := make(chan struct{})
	s := serve(t, reactor.Handler{OnEOF: func(*reactor.Conn, *reactor.Buffer) error { close(eof); return nil }}, reactor.WithTLS(serverTLS()))
	raw := dial(t, s.Addr())
	p, c := raw.secure(clientTLS()), s.conn()
	ok(t, p.closeWrite())
	await(t, eof)
	raw.SetDeadline(time.Now().Add(patience))
	raw.send("stray")
	c.Write(noise(MiB))
	c.Close()
	fallsAsleep(t, c.Loop())
	p.expectRest(noise(MiB))
	raw.Close()
	ok(t, s.closeErr())
}

type hookedCache struct {
	tls.ClientSessionCache
	afterPut func()
}

func (c hookedCache) Put(key string, state *tls.ClientSessionState) {
	c.ClientSessionCache.Put(key, state)
	c.afterPut()
}

func TestASessionCacheResumesAndMayUseTheConnOrPanic(t *testing.T) {
	eachVersion(t, func(t *testing.T, client *tls.Config) {
		s, l := serve(t, echoHandler, reactor.WithTLS(serverTLS())), newLoop(t, new(logBuffer).option())
		conns, dialled := make(chan *reactor.Conn, 1), newSpy(t, reactor.Handler{})
		sessions := tls.NewLRUClientSessionCache(1)
		client.ClientSessionCache = hookedCache{sessions, func() { panic((<-conns).RemoteAddr()) }}
		conns <- must(l.Dial("tcp", s.Addr().String(), dialled.setup, reactor.WithTLS(client)))
		wantErrText(t, dialled.closeErr(), "panic: "+s.Addr().String())

		client, dialled = client.Clone(), newSpy(t, reactor.Handler{})
		client.ClientSessionCache = sessions
		must(l.Dial("tcp", s.Addr().String(), dialled.setup, reactor.WithTLS(client)))
		state, _ := dialled.conn().TLS()
		equal(t, state.DidResume, true)
	})
}

func TestAHandshakesOwnOutputCountsTowardsCongestion(t *testing.T) {
	ln, s := tls.NewListener(listen(t, "tcp"), serverTLS()), newSpy(t, reactor.Handler{OnOpen: (*reactor.Conn).CloseWrite})
	c := must(newLoop(t).Dial("tcp", ln.Addr().String(), s.setup, reactor.WithTLS(clientTLS())))
	c.Write(noise(256 * KiB)) // just short of congestion
	accept(t, ln).expectRest(noise(256 * KiB))
}
