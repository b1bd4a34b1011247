//go:build unix

package reactor_test

import (
	"bytes"
	"context"
	"crypto/tls"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/reactor/reactor"
)

const proxyLine = "PROXY TCP4 192.0.2.1 192.0.2.2 5000 443\r\n"

var fromLoopback = reactor.WithProxyProtocol(netip.MustParsePrefix("127.0.0.0/8"))

// greet says the addresses that setup sees, and then echoes.
func greet(c *reactor.Conn) reactor.Handler {
	fmt.Fprintln(c, c.RemoteAddr(), c.LocalAddr())
	return echoHandler
}

func TestAProxyHeaderComesBeforeSetupHoweverItIsCut(t *testing.T) {
	eachNetwork(t, func(t *testing.T, network string) {
		r, trust := newReactor(t), fromLoopback
		if network == "unix" {
			trust = reactor.WithProxyProtocol()
		}
		a := must(r.Listen(network, freeAddress(t, network), greet, trust))
		for cut := range len(proxyLine) {
			p, before := dial(t, a.Addr()), r.Stats().BytesIn
			p.send(proxyLine[:cut])
			eventually(t, "the first part is read", func() bool { return r.Stats().BytesIn == before+int64(cut) })
			p.send(proxyLine[cut:] + "behind it")
			p.expect("192.0.2.1:5000 192.0.2.2:443\nbehind it")
		}
	})
}

func TestAProxyHeaderComesBeforeTLS(t *testing.T) {
	a := must(newReactor(t).Listen("tcp", loopback, greet, fromLoopback, reactor.WithTLS(serverTLS())))
	raw := dial(t, a.Addr())
	wire := &tap{Conn: raw}
	wire.write = func(hello []byte) (int, error) {
		wire.write = raw.Write
		raw.send(proxyLine + string(hello))
		return len(hello), nil
	}
	peer{t, wire}.secure(clientTLS()).expect("192.0.2.1:5000 192.0.2.2:443\n")
}

func TestAdoptFindsAProxyHeaderInItsInput(t *testing.T) {
	ours, theirs := socketPair()
	must(newLoop(t).Adopt(ours, greet, reactor.WithProxyProtocol(), reactor.WithInput([]byte(proxyLine+"x"))))
	newPeer(t, theirs).expect("192.0.2.1:5000 192.0.2.2:443\nx")
}

func TestAnUntrustedPeersBytesAreNeverAHeader(t *testing.T) {
	a := must(newReactor(t).Listen("tcp", loopback, greet, reactor.WithProxyProtocol(netip.MustParsePrefix("192.0.2.0/24"))))
	p := dial(t, a.Addr())
	p.expect(fmt.Sprintln(p.LocalAddr(), a.Addr()))
	p.send(proxyLine)
	p.expect(proxyLine)
}

func TestATrustedPeerWithoutAGoodHeaderIsClosedUnseen(t *testing.T) {
	var log logBuffer
	r := newReactor(t, log.option())
	setup := func(*reactor.Conn) reactor.Handler { t.Error("setup ran"); return reactor.Handler{} }
	patient := must(r.Listen("tcp", loopback, setup, fromLoopback, reactor.WithOpenTimeout(0), reactor.WithMaxConns(1)))
	for _, sent := range []string{"GET / HTTP/1.1\r\n", "PROXY nonsense\r\n"} {
		p := dial(t, patient.Addr())
		p.send(sent)
		p.expectReset()
	}
	dial(t, patient.Addr()).sendAll([]byte("PROXY TCP4"))
	hasty := must(r.Listen("tcp", loopback, setup, fromLoopback, reactor.WithOpenTimeout(100*time.Millisecond)))
	dial(t, hasty.Addr()).expectReset()
	dial(t, patient.Addr()).closeWrite()
	eventually(t, "the last is accepted", func() bool { return r.Stats().Accepted == 5 })
	ok(t, shutdown(r))
	equal(t, []int64{r.Stats().ClosedOther, r.Stats().ClosedTimeout}, []int64{4, 1})
	equal(t, strings.Count(log.String(), "bad PROXY header"), 1)
}

func TestDrainWaitsForAHeaderThatIsDue(t *testing.T) {
	s := serve(t, reactor.Handler{OnData: echo, OnShutdown: func(*reactor.Conn) error { return nil }}, fromLoopback)
	p := dial(t, s.Addr())
	eventually(t, "it is on its loop", func() bool { return s.r.Stats().Conns == 1 })
	ctx, cancel := context.WithTimeout(t.Context(), 20*time.Millisecond)
	defer cancel()
	wantErr(t, s.r.Drain(ctx), context.DeadlineExceeded)
	p.send(proxyLine)
	p.ping()
}

func TestTheLoggerMayLookAtTheConnectionWhoseHeaderIsBad(t *testing.T) {
	var r *reactor.Reactor
	looked := make(chan []*reactor.Conn, 1)
	r = newReactor(t, onLog(func() { looked <- slices.Collect(r.Conns()) }))
	p := dial(t, serveOn(t, r, "tcp", echoHandler, fromLoopback).Addr())
	p.send("GET / HTTP/1.1\r\n")
	equal(t, len(await(t, looked)), 0)
	p.expectReset()
}

func TestBehindHAProxy(t *testing.T) {
	haproxy := program(t, "haproxy")
	for _, send := range []string{"send-proxy", "send-proxy-v2", "send-proxy-v2 proxy-v2-options crc32c"} {
		t.Run(send, func(t *testing.T) {
			a := must(newReactor(t).Listen("tcp", loopback, greet, fromLoopback, reactor.WithTLS(serverTLS())))
			front, config := listen(t, "tcp"), filepath.Join(t.TempDir(), "haproxy.cfg")
			ok(t, os.WriteFile(config, fmt.Appendf(nil, `
global
	maxconn 10
listen front
	mode tcp
	bind fd@3
	timeout connect 1m
	timeout client 1m
	timeout server 1m
	server back %v %s
`, a.Addr(), send), 0o600))
			var output bytes.Buffer
			cmd := exec.Command(haproxy, "-db", "-f", config)
			cmd.ExtraFiles, cmd.Stdout, cmd.Stderr = []*os.File{must(front.(*net.TCPListener).File())}, &output, &output
			ok(t, cmd.Start())
			cmd.ExtraFiles[0].Close()
			front.Close()
			defer func() {
				cmd.Process.Kill()
				cmd.Wait()
				io.Copy(t.Output(), &output)
			}()
			p := dial(t, front.Addr()).secure(clientTLS())
			p.expect(fmt.Sprintln(p.LocalAddr(), front.Addr()))
			p.ping()
		})
	}
}

func TestStartTLSAsServer(t *testing.T) {
	s := serve(t, startTLSServer)
	p, c := s.connect()
	p.ping()
	p.send("STARTTLS\n")
	p.expect("go ahead\n")
	p = p.secure(clientTLS())
	p.expect("secret\n")
	p.ping()
	wantErrText(t, c.StartTLS(serverTLS(), reactor.TLSServer), "already")
	wantErrText(t, c.StartTLS(serverTLS(), 0), "role")
	p.Close()
	ok(t, s.closeErr())
	equal(t, len(s.opened), 0)
}

func TestInputBehindStartTLSGoesToTheHandshakeNeverToOnData(t *testing.T) {
	s := serve(t, startTLSServer)
	p, _ := s.connect()
	p.send("STARTTLS\ninjected\n")
	wantErrText(t, s.closeErr(), "TLS handshake")
	got, _ := io.ReadAll(p)
	equal(t, string(got), "go ahead\n")

	// A hello sent without waiting for the go-ahead is not lost.
	raw, _ := s.connect()
	wire := &tap{Conn: raw}
	wire.write = func(hello []byte) (int, error) {
		wire.write = raw.Write
		raw.send("STARTTLS\n" + string(hello))
		raw.expect("go ahead\n")
		return len(hello), nil
	}
	peer{t, wire}.secure(clientTLS()).expect("secret\n")
}

func TestStartTLSAsClientFromAGoroutine(t *testing.T) {
	s, lines := serve(t, startTLSServer), make(chan string, 4)
	client := newSpy(t, reactor.Handler{OnData: reactor.Frames(reactor.Lines, func(_ *reactor.Conn, line []byte) error {
		lines <- string(line)
		return nil
	})})
	c := must(s.r.NextLoop().Dial("tcp", s.Addr().String(), client.setup))
	c.WriteString("STARTTLS\n")
	equal(t, await(t, lines), "go ahead")
	ok(t, c.StartTLS(&tls.Config{RootCAs: roots()}, reactor.TLSClient))
	c.WriteString("hello\n")
	c.CloseWrite()
	equal(t, []string{await(t, lines), await(t, lines)}, []string{"secret", "hello"})
	ok(t, client.closeErr())
}
