//go:build unix

// These tests run a server behind the real haproxy.
package haproxy

import (
	"context"
	"crypto/tls"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/gorilla/websocket"
	"github.com/reactor/reactor"
	"github.com/reactor/reactor/interop/internal/rig"
)

var fromLoopback = reactor.WithProxyProtocol(netip.MustParsePrefix("127.0.0.0/8"))

// startHAProxy runs a TCP proxy whose configuration ends in backend, and returns its address.
func startHAProxy(t *testing.T, backend string) string {
	path := rig.Need(t, "haproxy")
	config := filepath.Join(t.TempDir(), "haproxy.cfg")
	if err := os.WriteFile(config, []byte(`
global
	maxconn 100
listen front
	mode tcp
	bind fd@3
	timeout connect 1m
	timeout client 1m
	timeout server 1m
	`+backend+"\n"), 0o600); err != nil {
		t.Fatal(err)
	}
	front := rig.Listen(t)
	defer front.Close()
	file := rig.Must(front.File())
	defer file.Close()
	cmd := exec.Command(path, "-db", "-f", config)
	cmd.ExtraFiles = []*os.File{file}
	rig.Start(t, cmd)
	return front.Addr().String()
}

// servePublicPort serves through a Listener behind haproxy, which passes TLS through. A page
// says the client's address. A WebSocket says both addresses, and then echoes.
func servePublicPort(t *testing.T, r *reactor.Reactor, opts ...reactor.SocketOption) (front string, client *tls.Config) {
	server, client := rig.Certificates()
	ln := rig.Must(r.Listener(rig.Listen(t), append(opts, fromLoopback, reactor.WithTLS(server))...))
	srv := &http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		if req.URL.Path != "/ws" {
			io.WriteString(w, req.RemoteAddr)
			return
		}
		r.NextLoop().Upgrade(w, req, func(ws *reactor.WebSocket) reactor.WebSocketHandler {
			ws.Write(reactor.Message{Text: true, Data: fmt.Append(nil, ws.Conn().RemoteAddr(), ws.Conn().LocalAddr())})
			return reactor.WebSocketHandler{OnMessage: (*reactor.WebSocket).Write}
		})
	})}
	go srv.Serve(ln)
	t.Cleanup(func() { srv.Close() })
	return startHAProxy(t, fmt.Sprintf("server back %v send-proxy-v2", ln.Addr())), client
}

// openWebSocket checks the addresses that the server sees, and an echo.
func openWebSocket(front string, client *tls.Config) (*websocket.Conn, error) {
	ws, _, err := (&websocket.Dialer{TLSClientConfig: client, HandshakeTimeout: rig.Patience}).Dial("wss://"+front+"/ws", nil)
	if err != nil {
		return nil, err
	}
	ws.SetReadDeadline(time.Now().Add(rig.Patience))
	long := strings.Repeat("0123456789", 10_000)
	ws.WriteMessage(websocket.TextMessage, []byte(long))
	for _, want := range []string{fmt.Sprint(ws.LocalAddr(), " ", front), long} {
		if _, got, err := ws.ReadMessage(); err != nil || string(got) != want {
			ws.Close()
			return nil, fmt.Errorf("got %.60q and %v, want %.60q", got, err, want)
		}
	}
	return ws, nil
}

func TestHTTP2ThroughAListenerSeesTheClientsAddress(t *testing.T) {
	front, client := servePublicPort(t, rig.Reactor(t))
	nc := rig.Must(net.Dial("tcp", front))
	defer nc.Close()
	transport := &http.Transport{
		TLSClientConfig: client, ForceAttemptHTTP2: true,
		DialContext: func(context.Context, string, string) (net.Conn, error) { return nc, nil },
	}
	response := rig.Must((&http.Client{Transport: transport, Timeout: rig.Patience}).Get("https://" + front))
	if got := string(rig.Must(io.ReadAll(response.Body))); got != nc.LocalAddr().String() || response.ProtoMajor != 2 {
		t.Errorf("got %q by %s, want %q by HTTP/2", got, response.Proto, nc.LocalAddr())
	}
}

func TestAWebSocketThroughAListenerKeepsItsAddressesAndItsPlace(t *testing.T) {
	r := rig.Reactor(t)
	front, client := servePublicPort(t, r, reactor.WithMaxConns(1))
	first := rig.Must(openWebSocket(front, client))
	second := make(chan error, 1)
	go func() {
		ws, err := openWebSocket(front, client)
		if err == nil {
			ws.Close()
		}
		second <- err
	}()
	select {
	case err := <-second:
		t.Fatalf("the second client did not wait for the only place: %v", err)
	case <-time.After(200 * time.Millisecond):
	}
	first.Close()
	if err := <-second; err != nil {
		t.Fatal(err)
	}
}

// These are the cases that docs/production.md describes.
func TestWhichHealthChecksReachSetup(t *testing.T) {
	server, _ := rig.Certificates()
	for _, tt := range []struct {
		name, backend string
		secure        bool
		setup, opens  bool
	}{
		{"check, version 1", "server back %v send-proxy check inter 20ms", false, true, true},
		{"check, version 2", "server back %v send-proxy-v2 check inter 20ms", false, true, true},
		{"check, under TLS", "server back %v send-proxy-v2 check inter 20ms", true, true, false},
		{"tcp-check", "option tcp-check\ntcp-check connect linger\nserver back %v send-proxy-v2 check inter 20ms", false, false, false},
	} {
		t.Run(tt.name, func(t *testing.T) {
			var setups, opens atomic.Int64
			r, opts := rig.Reactor(t), []reactor.SocketOption{fromLoopback}
			if tt.secure {
				opts = append(opts, reactor.WithTLS(server))
			}
			a := rig.Must(r.Listen("tcp", "127.0.0.1:0", func(*reactor.Conn) reactor.Handler {
				setups.Add(1)
				return reactor.Handler{OnOpen: func(*reactor.Conn) error { opens.Add(1); return nil }}
			}, opts...))
			startHAProxy(t, fmt.Sprintf(tt.backend, a.Addr()))
			rig.Eventually(t, "five checks have ended", func() bool {
				if tt.setup {
					return r.Stats().ClosedNetwork >= 5
				}
				return r.Stats().ClosedOther >= 5
			})
			if (setups.Load() > 0) != tt.setup || (opens.Load() > 0) != tt.opens {
				t.Errorf("setup ran %d times and OnOpen %d; want any: %v and %v", setups.Load(), opens.Load(), tt.setup, tt.opens)
			}
		})
	}
}
