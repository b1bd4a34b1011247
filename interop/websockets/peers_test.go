//go:build unix

package websockets

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os/exec"
	"strings"
	"testing"
	"time"

	coder "github.com/coder/websocket"
	gorilla "github.com/gorilla/websocket"
	"github.com/reactor/reactor/interop/internal/rig"
)

// A peer starts another library's server, for reactor's client. The server chooses the subprotocol
// "second", says "welcome" at once, and sends each message back, except for two commands:
//
//	ping               has it send a ping that says "größe"
//	close CODE REASON  has it close the WebSocket
//
// It logs the lines "pinged", "pong PAYLOAD" and "closed CODE REASON" for the frames that it gets.
type peer func(t *testing.T, secure, compress bool) (url string, log *rig.Log)

var peers = map[string]peer{"gorilla": goPeer(serveGorilla), "coder": goPeer(serveCoder), "node": startNode}

func goPeer(serve func(w http.ResponseWriter, r *http.Request, compress bool, log io.Writer) error) peer {
	return func(t *testing.T, secure, compress bool) (string, *rig.Log) {
		log := new(rig.Log)
		server := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if err := serve(w, r, compress, log); err != nil {
				fmt.Fprintln(log, "failed:", err)
			}
		}))
		if secure {
			server.TLS, _ = rig.Certificates() // It prefers HTTP/2, as most servers do.
			server.EnableHTTP2 = true
			server.StartTLS()
		} else {
			server.Start()
		}
		t.Cleanup(func() {
			if server.Close(); t.Failed() {
				t.Logf("the server logged:\n%s", log)
			}
		})
		return "ws" + strings.TrimPrefix(server.URL, "http"), log
	}
}

func parseClose(message []byte) (code int, reason string, found bool) {
	n, _ := fmt.Sscanf(string(message), "close %d %s", &code, &reason)
	return code, reason, n == 2
}

func serveGorilla(w http.ResponseWriter, r *http.Request, compress bool, log io.Writer) error {
	c, err := (&gorilla.Upgrader{Subprotocols: []string{"second"}, EnableCompression: compress}).Upgrade(w, r, nil)
	if err != nil {
		return err
	}
	defer c.Close()
	answer := c.PingHandler()
	c.SetPingHandler(func(payload string) error { fmt.Fprintln(log, "pinged"); return answer(payload) })
	c.SetPongHandler(func(payload string) error { fmt.Fprintln(log, "pong", payload); return nil })
	for err = c.WriteMessage(text, []byte("welcome")); err == nil; {
		kind, message, readErr := c.ReadMessage()
		if code, reason, found := parseClose(message); readErr != nil {
			err = readErr
		} else if found {
			err = c.WriteMessage(gorilla.CloseMessage, gorilla.FormatCloseMessage(code, reason))
		} else if string(message) == "ping" {
			err = c.WriteControl(gorilla.PingMessage, []byte("größe"), time.Time{})
		} else {
			err = c.WriteMessage(kind, message)
		}
	}
	if e, found := errors.AsType[*gorilla.CloseError](err); found {
		_, err = fmt.Fprintln(log, "closed", e.Code, e.Text)
	}
	return err
}

func serveCoder(w http.ResponseWriter, r *http.Request, compress bool, log io.Writer) error {
	opts := &coder.AcceptOptions{
		Subprotocols:   []string{"second"},
		OnPingReceived: func(context.Context, []byte) bool { fmt.Fprintln(log, "pinged"); return true },
	}
	if compress {
		opts.CompressionMode = coder.CompressionContextTakeover
	}
	c, err := coder.Accept(w, r, opts)
	if err != nil {
		return err
	}
	defer c.CloseNow()
	c.SetReadLimit(-1)
	ctx := r.Context()
	for err = c.Write(ctx, text, []byte("welcome")); err == nil; {
		kind, message, readErr := c.Read(ctx)
		if code, reason, found := parseClose(message); readErr != nil {
			err = readErr
		} else if found { // Close succeeds only if the answer has the same code.
			if err = c.Close(coder.StatusCode(code), reason); err == nil {
				err = coder.CloseError{Code: coder.StatusCode(code)}
			}
		} else if string(message) == "ping" { // Ping chooses the payload, and succeeds only if the pong has it.
			go func() {
				if c.Ping(ctx) == nil {
					fmt.Fprintln(log, "pong größe")
				}
			}()
		} else {
			err = c.Write(ctx, kind, message)
		}
	}
	if e, found := errors.AsType[coder.CloseError](err); found {
		_, err = fmt.Fprintln(log, "closed", int(e.Code), e.Reason)
	}
	return err
}

func startNode(t *testing.T, secure, compress bool) (string, *rig.Log) {
	cmd := exec.Command(rig.Need(t, "node", "node_modules/ws"), "server.mjs", fmt.Sprint(compress))
	if secure {
		cert, key := rig.WriteCertificate(t, t.TempDir())
		cmd.Args = append(cmd.Args, cert, key)
	}
	log := rig.Start(t, cmd)
	return log.Await(t, `listening on (\S+)\n`), log
}
