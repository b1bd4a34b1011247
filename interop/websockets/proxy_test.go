//go:build unix

package websockets

import (
	"context"
	"encoding/base64"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/reactor/reactor"
	"github.com/reactor/reactor/interop/internal/rig"
)

// Package net/http reads the proxy variables once, and uses no proxy for a loopback host. So the
// client is a child process, and it dials a name that only the proxy knows.
const proxiedHost, proxiedURL = "feed.test", "REACTOR_TEST_PROXIED_URL"

func TestTheClientGoesThroughAProxy(t *testing.T) {
	if url := os.Getenv(proxiedURL); url != "" {
		noDNS := &net.Resolver{PreferGo: true, Dial: func(context.Context, string, string) (net.Conn, error) {
			return nil, errors.New("the client looked up a name itself")
		}}
		d := dial(t, rig.Reactor(t), url, reactor.WithDialer(&net.Dialer{Resolver: noDNS}))
		d.echoMixedSizes(true)
		rig.Check(t, d.Close(4001, "proxied"))
		d.expectClose(4001, "proxied")
		return
	}
	test := t.Name()
	for scheme, listen := range map[string]func(http.Handler) *httptest.Server{"http": httptest.NewServer, "https": httptest.NewTLSServer} {
		for variable, secure := range map[string]bool{"HTTP_PROXY": false, "HTTPS_PROXY": true} {
			t.Run(variable+"="+scheme, func(t *testing.T) {
				url, log := peers["gorilla"](t, secure, true)
				var requests rig.Log
				server := listen(proxy(&requests))
				defer server.Close()

				child := exec.CommandContext(t.Context(), rig.Must(os.Executable()), "-test.run=^"+test+"$")
				child.Env = []string{
					variable + "=" + strings.Replace(server.URL, "://", "://ada:secret@", 1),
					proxiedURL + "=" + strings.Replace(url, "127.0.0.1", proxiedHost, 1),
				}
				if out, err := child.CombinedOutput(); err != nil {
					t.Fatalf("%v: %s", err, out)
				}
				log.Await(t, "closed 4001 proxied\n")
				if got := requests.String(); strings.Count(got, "\n") != 1 || secure && !strings.HasPrefix(got, http.MethodConnect) {
					t.Errorf("the proxy got %q, want one request, which under TLS is CONNECT", got)
				}
			})
		}
	}
}

// proxy is a forward proxy that wants a password, and knows only proxiedHost.
func proxy(requests io.Writer) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprintln(requests, r.Method, r.Host)
		backend := net.JoinHostPort("127.0.0.1", r.URL.Port())
		switch {
		case r.Header.Get("Proxy-Authorization") != "Basic "+base64.StdEncoding.EncodeToString([]byte("ada:secret")):
			w.WriteHeader(http.StatusProxyAuthRequired)
		case r.URL.Hostname() != proxiedHost:
			w.WriteHeader(http.StatusBadGateway)
		case r.Method == http.MethodConnect:
			tunnel(w, backend)
		default:
			forward := httputil.ReverseProxy{Transport: new(http.Transport), Rewrite: func(r *httputil.ProxyRequest) { r.Out.URL.Host = backend }}
			forward.ServeHTTP(w, r)
		}
	}
}

func tunnel(w http.ResponseWriter, backend string) {
	server, err := net.Dial("tcp", backend)
	if err != nil {
		http.Error(w, err.Error(), http.StatusBadGateway)
		return
	}
	defer server.Close()
	client, buffered, err := http.NewResponseController(w).Hijack()
	if err != nil {
		http.Error(w, err.Error(), http.StatusInternalServerError)
		return
	}
	defer client.Close()
	io.WriteString(client, "HTTP/1.1 200 OK\r\n\r\n")
	go io.Copy(server, buffered)
	io.Copy(client, server)
}
