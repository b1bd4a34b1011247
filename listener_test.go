//go:build unix

package reactor_test

import (
	"bytes"
	"context"
	"crypto/tls"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"os"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/reactor/reactor"
)

var proxiedAddresses = []string{"192.0.2.1:5000", "192.0.2.2:443"}

func addressesOf(c interface {
	RemoteAddr() net.Addr
	LocalAddr() net.Addr
}) []string {
	return []string{c.RemoteAddr().String(), c.LocalAddr().String()}
}

func publicListener(t *testing.T, r *reactor.Reactor, opts ...reactor.SocketOption) net.Listener {
	t.Helper()
	ln, err := r.Listener(listen(t, "tcp"), opts...)
	ok(t, err)
	t.Cleanup(func() { ln.Close() })
	return ln
}

// eachPublicPort runs f on a plain Listener and on one with TLS, both behind a proxy.
// connect returns a client that has sent its header and, if need be, finished its handshake.
func eachPublicPort(t *testing.T, opts []reactor.SocketOption, f func(t *testing.T, r *reactor.Reactor, ln net.Listener, connect func() peer)) {
	for _, secure := range []bool{false, true} {
		t.Run(fmt.Sprint("TLS=", secure), func(t *testing.T) {
			all := append([]reactor.SocketOption{fromLoopback, reactor.WithOpenTimeout(0)}, opts...)
			if secure {
				all = append(all, reactor.WithTLS(serverTLS()))
			}
			r := newReactor(t, reactor.WithLoops(2))
			ln := publicListener(t, r, all...)
			f(t, r, ln, func() peer {
				p := dial(t, ln.Addr())
				p.send(proxyLine)
				if secure {
					return p.secure(clientTLS())
				}
				return p
			})
		})
	}
}

func TestNetHTTPServesAListenerWithTLSAndHTTP2(t *testing.T) {
	config, file := serverTLS(), noiseFile(t, MiB)
	config.NextProtos = []string{"h2", "http/1.1"}
	for _, want := range [][]string{{"HTTP/1.1", ""}, {"HTTP/1.1", "localhost"}, {"HTTP/2.0", "localhost"}} {
		scheme, opts := "http", []reactor.SocketOption{fromLoopback}
		if want[1] != "" {
			scheme, opts = "https", append(opts, reactor.WithTLS(config))
		}
		ln := publicListener(t, newReactor(t), opts...)
		web := &http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if r.TLS != nil {
				w.Header().Set("Server-Name", r.TLS.ServerName)
			}
			w.Header()["Addresses"] = []string{r.RemoteAddr, fmt.Sprint(r.Context().Value(http.LocalAddrContextKey))}
			http.ServeFile(w, r, file.Name())
		})}
		served := async(func() error { return web.Serve(ln) })
		p := dial(t, ln.Addr())
		p.send(proxyLine)
		transport := &http.Transport{
			TLSClientConfig: clientTLS(), ForceAttemptHTTP2: want[0] == "HTTP/2.0",
			DialContext: func(context.Context, string, string) (net.Conn, error) { return p.Conn, nil },
		}
		response := must((&http.Client{Transport: transport}).Get(scheme + "://" + ln.Addr().String()))
		sameBytes(t, must(io.ReadAll(response.Body)), noise(MiB))
		equal(t, []string{response.Proto, response.Header.Get("Server-Name")}, want)
		equal(t, response.Header["Addresses"], proxiedAddresses)
		ok(t, web.Close())
		wantErr(t, await(t, served), http.ErrServerClosed)
	}
}

func TestAListenersConnectionIsAWholeNetConn(t *testing.T) {
	eachNetwork(t, func(t *testing.T, network string) {
		ln := must(newReactor(t).Listener(listen(t, network)))
		p, ours := dial(t, ln.Addr()), accept(t, ln)
		equal(t, addressesOf(ours)[1], ln.Addr().String())
		ours.SetReadDeadline(time.Now())
		wantErr(t, errOf(ours.Read(make([]byte, 1))), os.ErrDeadlineExceeded)
		ours.SetReadDeadline(time.Time{})
		ok(t, rawConn(ours.Conn).Control(func(uintptr) {}))
		equal(t, must(ours.Conn.(io.ReaderFrom).ReadFrom(noiseFile(t, KiB))), KiB)
		ok(t, ours.closeWrite())
		p.expectRest(noise(KiB))
		p.sendAll(noise(MiB))
		ours.expectRest(noise(MiB))
		ok(t, ours.Close())
		wantErr(t, ours.Close(), net.ErrClosed)
	})
}

func TestWhatCameBehindTheHeaderIsReadOrAdoptedInOrder(t *testing.T) {
	r := newReactor(t)
	ln := publicListener(t, r, fromLoopback)
	p := dial(t, ln.Addr())
	p.send(proxyLine + "one two three ")
	ours := accept(t, ln)
	ours.expect("one ")
	must(r.NextLoop().Adopt(ours.Conn, use(echoHandler), reactor.WithInput(ours.read(4))))
	p.send("four")
	p.expect("two three four")

	dial(t, ln.Addr()).send(proxyLine + "never read")
	ours = accept(t, ln)
	ours.Close()
	wantErr(t, errOf(ours.Read(make([]byte, 1))), net.ErrClosed)
}

func TestRecordsThatCameWithTheHandshakeMoveOffTheLoopAndBack(t *testing.T) {
	r := newReactor(t)
	ln := publicListener(t, r, reactor.WithTLS(serverTLS()))
	raw, held := dial(t, ln.Addr()), new(bytes.Buffer)
	wire := &tap{Conn: raw}
	wire.write = func(hello []byte) (int, error) { wire.write = held.Write; return raw.Write(hello) }
	p := peer{t, wire}.secure(clientTLS())
	must(p.Write(noise(30 * KiB)))
	must(held.WriteTo(raw)) // The loop reads far more than crypto/tls takes for the handshake.

	ours := accept(t, ln)
	must(r.NextLoop().Adopt(ours.Conn, use(echoHandler), reactor.WithInput(ours.read(100))))
	sameBytes(t, p.read(30*KiB), noise(30*KiB))
}

func TestAConnectionKeepsItsAddressesAndItsPlaceWhereverItIs(t *testing.T) {
	eachPublicPort(t, []reactor.SocketOption{reactor.WithMaxConns(1)}, func(t *testing.T, r *reactor.Reactor, ln net.Listener, connect func() peer) {
		other := newLoop(t)
		for moves := range 5 { // It is closed after that many, so on a loop after an odd number.
			p, nc := connect(), must(ln.Accept())
			before, waiting := r.Stats().Accepted, dial(t, ln.Addr())
			check := func(addresses []string) {
				t.Helper()
				equal(t, addresses, proxiedAddresses)
				fallsAsleep(t, r.BaseLoop())
				equal(t, r.Stats().Accepted, before)
			}
			check(addressesOf(nc))
			var c *reactor.Conn
			for move := range moves {
				if move%2 == 0 {
					c = must(other.Adopt(nc, use(echoHandler)))
					p.ping()
					check(addressesOf(c))
				} else {
					detached := make(chan net.Conn, 1)
					ok(t, c.Detach(func(nc net.Conn, _ []byte) { detached <- nc }))
					nc = await(t, detached)
					peer{t, nc}.send("off the loop")
					p.expect("off the loop")
					check(addressesOf(nc))
				}
			}
			if moves%2 == 1 {
				c.Abort(nil)
			} else {
				nc.Close()
				nc.Close() // This must not free a second place.
			}
			eventually(t, "the one that waited is accepted", func() bool { return r.Stats().Accepted == before+1 })
			waiting.reset() // A connection that fails to open frees its place too.
		}
	})
}

func TestClosingTheShellOfAnAdoptedConnectionFreesNoPlace(t *testing.T) {
	r := newReactor(t)
	ln := publicListener(t, r, reactor.WithMaxConns(1))
	p, ours := dial(t, ln.Addr()), accept(t, ln)
	must(r.NextLoop().Adopt(ours.Conn, use(echoHandler)))
	wantErr(t, ours.Close(), net.ErrClosed)
	dial(t, ln.Addr())
	p.ping()
	fallsAsleep(t, r.BaseLoop())
	equal(t, r.Stats().Accepted, 1)
}

func TestASlowOrBadClientNeverReachesAcceptAndHoldsUpNobody(t *testing.T) {
	var log logBuffer
	r := newReactor(t, reactor.WithLogger(slog.New(slog.NewTextHandler(&log, &slog.HandlerOptions{Level: slog.LevelDebug}))))
	ln := publicListener(t, r, reactor.WithTLS(serverTLS()), reactor.WithOpenTimeout(0))
	dial(t, ln.Addr())
	dial(t, ln.Addr()).sendAll([]byte("GET / HTTP/1.1\r\n\r\n"))
	eventually(t, "the bad one is closed", func() bool { return r.Stats().ClosedOther == 1 })
	p := dial(t, ln.Addr()).secure(clientTLS())
	ours := accept(t, ln)
	equal(t, ours.RemoteAddr().String(), p.LocalAddr().String())
	equal(t, ours.Conn.(*tls.Conn).ConnectionState().HandshakeComplete, true)
	contains(t, log.String(), "does not look like a TLS handshake")

	hasty := publicListener(t, r, reactor.WithTLS(serverTLS()), reactor.WithOpenTimeout(50*time.Millisecond))
	dial(t, hasty.Addr()).expectReset()
}

func TestAListenerThatNobodyAcceptsFromLeavesNewcomersInTheBacklog(t *testing.T) {
	const clients = reactor.MaxReady + 20
	r := newReactor(t, reactor.WithLoops(1)) // Two loops may finish their openings in either order.
	ln := publicListener(t, r)
	for i := range clients {
		dial(t, ln.Addr()).send(fmt.Sprintf("%03d", i))
		eventually(t, "it is in", func() bool { return r.Stats().Accepted >= int64(min(i+1, reactor.MaxReady)) })
		eventually(t, "it waits for Accept", func() bool { return r.Stats().Conns == 0 }) // One call of Stats reads Conns first.
		onLoop(t, r.NextLoop(), func() {})
	}
	fallsAsleep(t, r.BaseLoop())
	equal(t, r.Stats().Accepted, reactor.MaxReady)
	for i := range clients {
		accept(t, ln).expect(fmt.Sprintf("%03d", i))
	}
}

func TestEveryWayToEndAListenerEndsAcceptAndClosesWhatItHasNotReturned(t *testing.T) {
	for name, end := range map[string]func(*reactor.Reactor, net.Listener) error{
		"its Close": func(_ *reactor.Reactor, ln net.Listener) error { return ln.Close() },
		"Drain":     func(r *reactor.Reactor, _ net.Listener) error { return r.Drain(t.Context()) },
		"Shutdown":  func(r *reactor.Reactor, _ net.Listener) error { return shutdown(r) },
		"Close":     func(r *reactor.Reactor, _ net.Listener) error { return shutdownClosing(r) },
	} {
		t.Run(name, func(t *testing.T) {
			eachPublicPort(t, nil, func(t *testing.T, r *reactor.Reactor, ln net.Listener, connect func() peer) {
				served, ours := connect(), accept(t, ln)
				queued, opening := connect(), dial(t, ln.Addr())
				eventually(t, "both are in", func() bool { return r.Stats().Accepted == 3 })
				eventually(t, "only one is still opening", func() bool { return r.Stats().Conns == 1 }) // One call of Stats reads Conns first.
				ok(t, end(r, ln))
				wantErr(t, errOf(ln.Accept()), net.ErrClosed)
				wantErr(t, ln.Close(), net.ErrClosed)
				queued.expectRest(nil)
				opening.expectReset()
				ours.send("still open")
				served.expect("still open")
			})

			r := newReactor(t)
			ln := publicListener(t, r)
			accepting := func() error { return errOf(ln.Accept()) }
			first, second := async(accepting), async(accepting)
			fallsAsleep(t, r.BaseLoop())
			ok(t, end(r, ln))
			wantErr(t, await(t, first), net.ErrClosed)
			wantErr(t, await(t, second), net.ErrClosed)
		})
	}
}

func TestClosingAListenerSparesAdoptedConnectionsAndOtherListeners(t *testing.T) {
	r := newReactor(t)
	ln, other := publicListener(t, r), publicListener(t, r, fromLoopback)
	adopted, opening := dial(t, ln.Addr()), dial(t, other.Addr())
	must(r.NextLoop().Adopt(must(ln.Accept()), use(echoHandler)))
	eventually(t, "both are on the loop", func() bool { return r.Stats().Conns == 2 })
	ok(t, ln.Close())
	adopted.ping()
	opening.send(proxyLine + "x")
	accept(t, other).expect("x")
}

func TestClosingAListenerAmidArrivalsLeavesNothingOpen(t *testing.T) {
	r := newReactor(t, reactor.WithLoops(2))
	for round := range 20 {
		ln := publicListener(t, r)
		var clients []peer
		for range round {
			clients = append(clients, dial(t, ln.Addr()))
		}
		ok(t, ln.Close())
		for _, p := range clients {
			if _, err := p.Read(make([]byte, 1)); os.IsTimeout(err) {
				t.Fatal(err)
			}
		}
	}
}

func TestAListenersSocketCanBeHandedOn(t *testing.T) {
	r := newReactor(t)
	old := publicListener(t, r)
	f := must(old.(interface{ File() (*os.File, error) }).File())
	defer f.Close()
	ok(t, old.Close())
	p := dial(t, old.Addr())
	accept(t, must(r.Listener(must(net.FileListener(f))))).send("the successor")
	p.expect("the successor")
}

func TestAListenerThatIsRefusedStaysTheCallers(t *testing.T) {
	r, ln := newReactor(t), listen(t, "tcp")
	wantErrText(t, errOf(r.Listener(ln, reactor.WithIdleTimeout(time.Second))), "WithIdleTimeout: does not fit")
	wantErrText(t, errOf(r.Listener(ln, reactor.WithTLS(new(tls.Config)))), "WithTLS")
	wantErrText(t, errOf(r.Listener(wrappingListener{ln})), "wrappingListener")
	wantErrText(t, errOf(r.Listener(nil)), "nil")
	ok(t, r.Drain(t.Context()))
	wantErr(t, errOf(r.Listener(ln)), net.ErrClosed)
	dial(t, ln.Addr()).send("x")
	accept(t, ln).expect("x")
}

// A wrappingListener is what a limiting or PROXY listener of another package looks like.
type wrappingListener struct{ net.Listener }

type wrappedConn struct{ net.Conn }

func (ln wrappingListener) Accept() (net.Conn, error) {
	nc, err := ln.Listener.Accept()
	return wrappedConn{nc}, err
}

func TestAdoptingAWrapperNamesItAndPointsToListener(t *testing.T) {
	l := newLoop(t)
	for _, ln := range []net.Listener{
		reactor.Adoptable(wrappingListener{listen(t, "tcp")}),
		wrappingListener{reactor.Adoptable(listen(t, "tcp"))},
	} {
		dial(t, ln.Addr())
		plain := accept(t, ln).Conn
		for _, nc := range []net.Conn{plain, tls.Server(plain, serverTLS())} {
			_, err := l.Adopt(nc, use(echoHandler))
			wantErrText(t, err, "reactor_test.wrappedConn")
			wantErrText(t, err, "Reactor.Listener")
		}
	}
}

func TestAWebSocketFromAListenerKeepsItsAddressesAndItsPlace(t *testing.T) {
	eachPublicPort(t, []reactor.SocketOption{reactor.WithMaxConns(1)}, func(t *testing.T, r *reactor.Reactor, ln net.Listener, connect func() peer) {
		s := newWSServer(t, r, wsEcho, nil).serve(ln)
		s.connect = connect
		for range 2 {
			client := s.ask(wsRequest() + masked(wsFin|wsText, "behind the request"))
			client.expectFrame(wsText, "behind the request")
			equal(t, addressesOf(await(t, s.opened).Conn()), proxiedAddresses)

			before, waiting := r.Stats().Accepted, dial(t, ln.Addr())
			client.echoes()
			fallsAsleep(t, r.BaseLoop())
			equal(t, r.Stats().Accepted, before)
			waiting.reset()
			client.send(masked(wsFin|wsClose, closePayload(1000, "")))
			client.expectClose(1000)
			ok(t, s.closeErr())

			refused := s.ask(wsRequest("Origin: https://other.test"))
			equal(t, refused.response.StatusCode, http.StatusForbidden)
			refused.Close() // Its place is freed by net/http's Close.
		}
	})
}

func TestConnsLeavesOutAListenersConnections(t *testing.T) {
	r := newReactor(t)
	ln := must(r.Listener(listen(t, "tcp"), reactor.WithTLS(serverTLS())))
	dial(t, ln.Addr()) // It stays in its handshake.
	eventually(t, "it is on a loop", func() bool { return r.Stats().Conns == 1 })
	equal(t, len(slices.Collect(r.Conns())), 0)
}

func TestAListenerThatIsShortOfDescriptorsServesItsClientsInTurn(t *testing.T) {
	addr := must(net.ResolveTCPAddr("tcp", startChild(t, "Listener with few descriptors").expect("127.0.0.1:")))
	var clients []peer
	for range 100 {
		clients = append(clients, dial(t, addr))
	}
	var served sync.WaitGroup
	for _, p := range clients {
		served.Go(func() { p.ping(); p.Close() })
	}
	served.Wait()
}

func TestTakingOverAUnixListenerLeavesItsPathAsItsOwnCloseWould(t *testing.T) {
	r := newReactor(t)
	for _, takeOver := range []func(net.Listener) io.Closer{
		func(ln net.Listener) io.Closer { return must(r.Listener(ln)) },
		func(ln net.Listener) io.Closer { return must(r.Serve(ln, use(echoHandler))) },
	} {
		for _, unlink := range []bool{true, false} {
			ln := listen(t, "unix")
			if !unlink {
				ln.(*net.UnixListener).SetUnlinkOnClose(false)
			}
			ours := takeOver(ln)
			ok(t, errOf(os.Lstat(ln.Addr().String())))
			ok(t, ours.Close())
			equal(t, os.IsNotExist(errOf(os.Lstat(ln.Addr().String()))), unlink)
		}
	}
}
