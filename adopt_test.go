//go:build unix

package reactor_test

import (
	"bytes"
	"crypto/tls"
	"io"
	"log"
	"net"
	"net/http"
	"net/netip"
	"os"
	"runtime"
	"slices"
	"testing"
	"time"

	"github.com/reactor/reactor"
)

const upgradeRequest = "GET /upgrade HTTP/1.1\r\nHost: x\r\n\r\n"

// besideHTTP serves net/http, under TLS if secure. /upgrade moves to a loop.
func besideHTTP(t *testing.T, secure bool, s *spy, file *os.File) net.Addr {
	l, ln, mux := newLoop(t), listen(t, "tcp"), http.NewServeMux()
	mux.HandleFunc("/upgrade", func(w http.ResponseWriter, _ *http.Request) {
		nc, rw, _ := http.NewResponseController(w).Hijack()
		nc.SetDeadline(time.Now()) // It must not follow the connection.
		must(l.Adopt(nc, s.setup, reactor.WithInput(must(rw.Peek(rw.Reader.Buffered())))))
	})
	mux.HandleFunc("/file", func(w http.ResponseWriter, r *http.Request) {
		if r.TLS != nil {
			w.Header().Set("Server-Name", r.TLS.ServerName)
		}
		http.ServeFile(w, r, file.Name())
	})
	web := &http.Server{Handler: mux, TLSConfig: serverTLS(), ErrorLog: log.New(io.Discard, "", 0)}
	t.Cleanup(func() { web.Close() })
	if secure {
		go web.ServeTLS(reactor.Adoptable(ln), "", "")
	} else {
		go web.Serve(reactor.Adoptable(ln))
	}
	return ln.Addr()
}

func TestNetHTTPWorksAsEverOnAnAdoptableListener(t *testing.T) {
	for scheme, want := range map[string][]string{"http": {"HTTP/1.1", ""}, "https": {"HTTP/2.0", "localhost"}} {
		addr := besideHTTP(t, scheme == "https", nil, noiseFile(t, MiB))
		transport := &http.Transport{TLSClientConfig: clientTLS(), ForceAttemptHTTP2: true}
		response := must((&http.Client{Transport: transport}).Get(scheme + "://" + addr.String() + "/file"))
		sameBytes(t, must(io.ReadAll(response.Body)), noise(MiB))
		equal(t, []string{response.Proto, response.Header.Get("Server-Name")}, want)
		transport.CloseIdleConnections()
	}
}

func TestAnAdoptableConnectionIsAWholeNetConn(t *testing.T) {
	eachNetwork(t, func(t *testing.T, network string) {
		ln := reactor.Adoptable(listen(t, network))
		p, ours := dial(t, ln.Addr()), accept(t, ln)
		equal(t, ours.LocalAddr().String(), ln.Addr().String())
		ours.SetReadDeadline(time.Now())
		wantErr(t, errOf(ours.Read(make([]byte, 1))), os.ErrDeadlineExceeded)
		ok(t, rawConn(ours.Conn).Control(func(uintptr) {}))
		equal(t, must(ours.Conn.(io.ReaderFrom).ReadFrom(noiseFile(t, KiB))), KiB)
		ok(t, ours.closeWrite())
		p.expectRest(noise(KiB))

		got := make(chan string, 1)
		must(newLoop(t).Adopt(ours.Conn, use(reactor.Handler{OnData: func(_ *reactor.Conn, in *reactor.Buffer) error {
			got <- in.String()
			return nil
		}})))
		wantErr(t, ours.Close(), net.ErrClosed)
		p.send("still there")
		equal(t, await(t, got), "still there")
	})
}

func TestAHijackedTLSConnectionMovesWithAllThatCameBehindTheRequest(t *testing.T) {
	eachVersion(t, func(t *testing.T, client *tls.Config) {
		s := newSpy(t, echoHandler)
		addr := besideHTTP(t, true, s, nil)
		dial(t, addr).secure(client).send(upgradeRequest)
		s.conn()
		before := runtime.NumGoroutine()
		// The request shares a record with more than net/http's buffer takes. Records
		// follow it, the last of which is cut at every place in turn.
		for cut := 1; cut < 40; cut++ {
			raw := dial(t, addr)
			wire := &tap{Conn: raw, write: raw.Write}
			client.DynamicRecordSizingDisabled = true
			p := peer{t, wire}.secure(client)
			var held bytes.Buffer
			wire.write = held.Write
			behind := noise(cut * 300)
			p.Write(slices.Concat([]byte(upgradeRequest), behind))
			p.send("a whole record")
			p.send("and a cut one")
			raw.Write(held.Next(held.Len() - cut))
			c := s.conn()
			sameBytes(t, p.read(len(behind)), behind)
			must(held.WriteTo(raw))
			p.expect("a whole recordand a cut one")
			state, secure := c.TLS()
			equal(t, []any{secure, state.Version, c.RemoteAddr().String()}, []any{true, client.MaxVersion, raw.LocalAddr().String()})
		}
		eventually(t, "no connection has a goroutine", func() bool { return runtime.NumGoroutine() <= before })
	})
}

func TestATLSSessionMovesBackAndForthInMidStream(t *testing.T) {
	const size = 4 * MiB
	eachVersion(t, func(t *testing.T, client *tls.Config) {
		r, moves, done := newReactor(t, reactor.WithLoops(2)), 0, make(chan error, 1)
		var setup func(*reactor.Conn) reactor.Handler
		onGoroutine := func(nc net.Conn, unread []byte) {
			tc := nc.(*tls.Conn)
			tc.Write(unread)
			buf := make([]byte, 1000) // The rest of a record stays inside crypto/tls.
			n, _ := tc.Read(buf)
			tc.Write(buf[:n/2])
			moves++
			must(r.NextLoop().Adopt(tc, setup, reactor.WithInput(buf[n/2:n])))
		}
		setup = use(reactor.Handler{
			OnData: func(c *reactor.Conn, in *reactor.Buffer) error {
				half, _ := in.Next(in.Len() / 2)
				c.Write(half)
				if len(half) > KiB {
					return c.Detach(onGoroutine)
				}
				return echo(c, in)
			},
			OnEOF: func(c *reactor.Conn, _ *reactor.Buffer) error { done <- nil; return c.Close() },
		})
		a := must(r.Listen("tcp", loopback, setup, reactor.WithTLS(serverTLS())))
		p := dial(t, a.Addr()).secure(client)
		sent := p.sendAll(noise(size))
		p.expectRest(noise(size))
		ok(t, await(t, sent))
		await(t, done)
		atLeast(t, moves, 20)
	})
}

// Moving a session rests on these habits of crypto/tls, none of which it documents.
func TestWhatMovingASessionAssumesOfCryptoTLS(t *testing.T) {
	eachVersion(t, func(t *testing.T, client *tls.Config) {
		ln := listen(t, "tcp")
		p := peer{t, tls.Client(dial(t, ln.Addr()).Conn, client)}
		raw, writes := accept(t, ln), 0
		wire := &tap{Conn: raw, write: func(b []byte) (int, error) { writes++; return raw.Write(b) }}
		server := tls.Server(wire, serverTLS())
		shaken := async(server.Handshake)
		p.send("ab")
		ok(t, await(t, shaken))

		// It gives back the very connection that it was given.
		same(t, server.NetConn(), net.Conn(wire))
		// An empty Write sends nothing.
		writes = 0
		ok(t, errOf(server.Write(nil)))
		equal(t, writes, 0)
		// Text that it holds comes out without a read beneath it.
		peer{t, server}.expect("a")
		raw.SetReadDeadline(time.Now())
		peer{t, server}.expect("b")
		// The timeout by which net/http ends its own read is not final.
		wantErr(t, errOf(server.Read(make([]byte, 1))), os.ErrDeadlineExceeded)
		raw.SetReadDeadline(time.Time{})
		p.send("c")
		peer{t, server}.expect("c")
		// It remembers the end of either direction.
		ok(t, p.closeWrite())
		for range 2 {
			wantErr(t, errOf(server.Read(make([]byte, 1))), io.EOF)
		}
		ok(t, server.CloseWrite())
		wantErrText(t, errOf(server.Write(nil)), "shutdown")
	})
}

func TestAdoptingTheWrongTLSConnSaysWhatToDo(t *testing.T) {
	l, ln, s := newLoop(t), reactor.Adoptable(listen(t, "tcp")), newSpy(t, echoHandler)
	client := tls.Client(dial(t, ln.Addr()).Conn, clientTLS())
	server := tls.Server(accept(t, ln).Conn, serverTLS())
	wantErrText(t, errOf(l.Adopt(server, s.setup)), "Handshake first")
	shaken := async(client.Handshake)
	ok(t, server.Handshake())
	ok(t, await(t, shaken))
	wantErrText(t, errOf(l.Adopt(client, s.setup)), "Adoptable")
	wantErrText(t, errOf(l.Adopt(server, s.setup, reactor.WithTLS(serverTLS()))), "WithTLS")

	c := must(l.Adopt(server, s.setup))
	peer{t, client}.ping()
	wantErr(t, errOf(l.Adopt(server, s.setup)), net.ErrClosed)
	server.Close()
	c.WriteString("lost")
	wantErrText(t, s.closeErr(), "used after Adopt")
}

// secureEnds returns the two ends of a TLS session. The server's can be adopted.
func secureEnds(t *testing.T) (client peer, server *tls.Conn) {
	ln := reactor.Adoptable(listen(t, "tcp"))
	raw := dial(t, ln.Addr())
	server = tls.Server(accept(t, ln).Conn, serverTLS())
	shaken := async(server.Handshake)
	client = raw.secure(clientTLS())
	ok(t, await(t, shaken))
	return client, server
}

func TestASessionThatHasEndedIsNotAdoptedAndStaysTheCallers(t *testing.T) {
	client, server := secureEnds(t)
	ok(t, server.CloseWrite())
	wantErrText(t, errOf(newLoop(t).Adopt(server, use(echoHandler))), "shutdown")
	client.send("still readable")
	peer{t, server}.expect("still readable")
}

func TestReadingASessionAfterAdoptSaysWhatIsWrong(t *testing.T) {
	client, server := secureEnds(t)
	c := must(newLoop(t).Adopt(server, use(echoHandler)))
	client.ping()
	onLoop(t, c.Loop(), func() {})
	wantErrText(t, errOf(server.Read(make([]byte, 1))), "used after Adopt")
}

func TestDetachUnderTLSWaitsForOutputThatIsAlreadyEncrypted(t *testing.T) {
	s := serveOn(t, newReactor(t), "unix", reactor.Handler{}, reactor.WithTLS(serverTLS()))
	p, c, sent := dial(t, s.Addr()).secure(clientTLS()), s.conn(), 0
	for ; c.Buffered() == 0; sent += 4 * KiB { // The last piece is then encrypted, and refused by the kernel.
		must(c.Write(noise(sent + 4*KiB)[sent:]))
		onLoop(t, c.Loop(), func() {})
		onLoop(t, c.Loop(), func() {}) // A visit has come between these two.
	}
	ok(t, c.Detach(func(nc net.Conn, _ []byte) { nc.Close() }))
	fallsAsleep(t, c.Loop())
	p.expectRest(noise(sent))
}

func TestDetachKeepsTheAddressesOfAPROXYHeader(t *testing.T) {
	for _, secure := range []bool{false, true} {
		opts := []reactor.SocketOption{reactor.WithProxyProtocol(netip.MustParsePrefix("127.0.0.0/8"))}
		if secure {
			opts = append(opts, reactor.WithTLS(serverTLS()))
		}
		s := serve(t, reactor.Handler{}, opts...)
		p := s.dial()
		if p.send("PROXY TCP4 192.0.2.1 192.0.2.2 5000 443\r\n"); secure {
			p = p.secure(clientTLS())
		}
		detached := make(chan net.Conn, 1)
		ok(t, s.conn().Detach(func(nc net.Conn, _ []byte) { detached <- nc }))
		nc := await(t, detached)
		equal(t, nc.RemoteAddr().String()+" "+nc.LocalAddr().String(), "192.0.2.1:5000 192.0.2.2:443")
		c := must(s.r.NextLoop().Adopt(nc, use(echoHandler)))
		p.ping()
		equal(t, c.RemoteAddr().String(), "192.0.2.1:5000")
	}
}
