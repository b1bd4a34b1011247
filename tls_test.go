//go:build unix

package reactor_test

import (
	"bytes"
	"crypto/aes"
	"crypto/cipher"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/hkdf"
	crand "crypto/rand"
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"encoding/binary"
	"encoding/hex"
	"io"
	"net"
	"os"
	"regexp"
	"runtime"
	"runtime/metrics"
	"slices"
	"strings"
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

// These tests are of TLS peers that fail, are refused, or do unusual things.

func TestATicketFromAServerWithNoNameIsStored(t *testing.T) {
	ln, got := tls.NewListener(listen(t, "unix"), serverTLS()), make(chan string, 1)
	cache := tls.NewLRUClientSessionCache(1)
	must(newLoop(t).Dial("unix", ln.Addr().String(), use(reactor.Handler{OnData: func(_ *reactor.Conn, in *reactor.Buffer) error {
		got <- in.String()
		return nil
	}}), reactor.WithTLS(&tls.Config{InsecureSkipVerify: true, ClientSessionCache: cache})))
	accept(t, ln).send("hello")
	equal(t, await(t, got), "hello")
	eventually(t, "the ticket is stored", func() bool { _, found := cache.Get(ln.Addr().String()); return found })
}

// A recordWriter makes the TLS 1.3 records that crypto/tls never sends, in place
// of a client that has just shaken hands.
type recordWriter struct {
	secret []byte
	seq    uint64
	out    []byte
}

func takeOverClient(t *testing.T, raw peer) *recordWriter {
	var keys bytes.Buffer
	cfg := clientTLS()
	cfg.KeyLogWriter = &keys
	if suite := raw.secure(cfg).Conn.(*tls.Conn).ConnectionState().CipherSuite; suite != tls.TLS_AES_128_GCM_SHA256 {
		t.Skip("needs AES-GCM, not", tls.CipherSuiteName(suite))
	}
	secret := regexp.MustCompile(`CLIENT_TRAFFIC_SECRET_0 \w+ (\w+)`).FindStringSubmatch(keys.String())[1]
	return &recordWriter{secret: must(hex.DecodeString(secret))}
}

// derive is HKDF-Expand-Label of RFC 8446.
func (w *recordWriter) derive(label string, size int) []byte {
	label = "tls13 " + label
	return must(hkdf.Expand(sha256.New, w.secret, string([]byte{0, byte(size), byte(len(label))})+label+"\x00", size))
}

func (w *recordWriter) record(kind byte, content []byte) {
	aead, nonce := must(cipher.NewGCM(must(aes.NewCipher(w.derive("key", 16))))), w.derive("iv", 12)
	binary.BigEndian.PutUint64(nonce[4:], binary.BigEndian.Uint64(nonce[4:])^w.seq)
	header := binary.BigEndian.AppendUint16([]byte{23, 3, 3}, uint16(len(content)+1+aead.Overhead()))
	w.out = aead.Seal(append(w.out, header...), nonce, append(content, kind), header)
	w.seq++
}

// keyUpdates puts n of them in one record.
func (w *recordWriter) keyUpdates(n int) {
	w.record(22, bytes.Repeat([]byte{24, 0, 0, 1, 1}, n))
	w.secret, w.seq = w.derive("traffic upd", 32), 0
}

func TestTwoKeyUpdatesInOneRecordEndThatConnectionAlone(t *testing.T) {
	s := serve(t, echoHandler, reactor.WithTLS(serverTLS()))
	raw := dial(t, s.Addr())
	w := takeOverClient(t, raw)
	w.keyUpdates(2)
	raw.sendAll(w.out)
	wantErrText(t, s.closeErr(), "tls:")
	dial(t, s.Addr()).secure(clientTLS()).ping()
}

func TestKeyUpdatesCannotMakeAVisitLong(t *testing.T) {
	const groups = 300
	sizes := make(chan int, groups)
	s := serve(t, reactor.Handler{OnData: func(c *reactor.Conn, in *reactor.Buffer) error {
		sizes <- in.Len()
		return discard(c, in)
	}}, reactor.WithTLS(serverTLS()))
	raw := dial(t, s.Addr())
	w := takeOverClient(t, raw)
	for range groups {
		for range 15 {
			w.keyUpdates(1)
		}
		w.record(23, []byte("x"))
	}
	release := hold(t, s.conn().Loop())
	must(raw.Write(w.out))
	release()
	for got := 0; got < groups; {
		size := await(t, sizes)
		atMost(t, size, 60) // One read brings over a hundred.
		got += size
	}
}

func TestAnAlertReachesThePeer(t *testing.T) {
	eachVersion(t, func(t *testing.T, client *tls.Config) {
		for _, before := range []string{"", "a good record, whose echo cannot be sent"} {
			s := serve(t, echoHandler, reactor.WithTLS(serverTLS()))
			raw := dial(t, s.Addr())
			wire := &tap{Conn: raw, write: raw.Write}
			p := peer{t, wire}.secure(client)
			var held bytes.Buffer
			wire.write = held.Write
			p.send(before)
			p.send("damaged")
			held.Bytes()[held.Len()-1]++
			p.Write(noise(200 * KiB)) // Unread input must not turn the close into a reset.
			must(held.WriteTo(raw))
			wantErrText(t, errOf(io.ReadAll(p)), "remote error: tls: bad record MAC")
			raw.Close()
			wantErrText(t, s.closeErr(), "bad record MAC")
		}
	})
}

func TestADiallerHearsThatItsCertificateIsRequired(t *testing.T) {
	strict := serverTLS()
	strict.ClientAuth = tls.RequireAnyClientCert
	for name, start := range map[string]func(*testing.T) net.Addr{
		"reactor": func(t *testing.T) net.Addr { return serve(t, echoHandler, reactor.WithTLS(strict)).Addr() },
		"package net": func(t *testing.T) net.Addr {
			ln := tls.NewListener(listen(t, "tcp"), strict)
			go func() {
				for nc, err := ln.Accept(); err == nil; nc, err = ln.Accept() {
					nc.(*tls.Conn).Handshake()
					nc.Close()
				}
			}()
			return ln.Addr()
		},
	} {
		t.Run(name, func(t *testing.T) {
			addr, l, s := start(t), newLoop(t), newSpy(t, reactor.Handler{})
			for _, size := range []int{1, MiB} {
				for _, then := range []func(*reactor.Conn){func(*reactor.Conn) {}, (*reactor.Conn).PauseRead, func(c *reactor.Conn) { c.Close() }} {
					c := must(l.Dial("tcp", addr.String(), s.setup, reactor.WithTLS(clientTLS())))
					c.Write(noise(size))
					then(c)
					fallsAsleep(t, l)
					c.ResumeRead()
					wantErrText(t, s.closeErr(), "certificate required")
				}
			}
		})
	}
}

func TestShutdownCancelsAStartTLSThatThePeerIgnores(t *testing.T) {
	s := serve(t, reactor.Handler{OnOpen: func(c *reactor.Conn) error {
		c.WriteString("go ahead\n")
		return c.StartTLS(serverTLS(), reactor.TLSServer)
	}}, reactor.WithOpenTimeout(0))
	p, _ := s.connect()
	ok(t, shutdown(s.r))
	wantErr(t, s.closeErr(), net.ErrClosed)
	p.expect("go ahead\n")
	p.expectReset()
}

func TestNothingThatATLSClientSendsSpoilsAClose(t *testing.T) {
	s := serve(t, echoHandler, reactor.WithTLS(serverTLS()))
	raw := dial(t, s.Addr())
	p, c := raw.secure(clientTLS()), s.conn()
	c.Write(noise(16 * MiB))
	c.Close()
	raw.send("this is no record")
	p.expectRest(noise(16 * MiB))
	raw.Close()
	ok(t, s.closeErr())
}

func TestInputThatCameBeforeAResetDuringTheHandshakeIsDelivered(t *testing.T) {
	var got strings.Builder
	entered, proceed := make(chan struct{}), make(chan struct{})
	server, client := serverTLS(), clientTLS()
	server.ClientAuth, client.Certificates = tls.RequireAnyClientCert, server.Certificates
	server.VerifyConnection = func(tls.ConnectionState) error { close(entered); <-proceed; return nil }
	banner := noise(16 * KiB)
	s := serve(t, reactor.Handler{OnData: collect(&got), OnOpen: func(c *reactor.Conn) error {
		c.WriteString("header")
		c.Write(banner)
		return nil
	}}, reactor.WithTLS(server))
	raw := dial(t, s.Addr())
	p := raw.secure(client)
	await(t, entered)
	p.send("last words")
	raw.reset()
	fallsAsleep(t, s.r.Loops()[0])
	close(proceed)
	wantErrText(t, s.closeErr(), "")
	equal(t, got.String(), "last words")
}

func TestACorruptRecordBeforeAResetIsAnError(t *testing.T) {
	s := serve(t, reactor.Handler{OnData: discard}, reactor.WithTLS(serverTLS()))
	raw := dial(t, s.Addr())
	p := raw.secure(clientTLS())
	c := s.conn()
	fallsAsleep(t, c.Loop())
	release := hold(t, c.Loop())
	p.send("good")
	raw.send("\x17\x03\x03\x00\x20" + strings.Repeat("x", 32))
	raw.reset()
	release()
	wantErrText(t, s.closeErr(), "")
}

func TestAPeerCannotProlongAFailedHandshakeByTalking(t *testing.T) {
	s := serve(t, echoHandler, reactor.WithTLS(serverTLS()), reactor.WithCloseTimeout(0))
	p := dial(t, s.Addr())
	p.send("\x16\x03\x01\x00\x04\x01\x00\x00\x00") // an empty ClientHello
	for sent := 0; len(s.closed) == 0; sent++ {
		atMost(t, sent, 200)
		time.Sleep(50 * time.Millisecond)
		p.Write([]byte{0})
	}
	wantErrText(t, s.closeErr(), "TLS handshake")
}
