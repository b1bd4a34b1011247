//go:build unix

package websockets

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/http"
	"strings"
	"testing"
	"time"

	coder "github.com/coder/websocket"
	gorilla "github.com/gorilla/websocket"
	"github.com/reactor/reactor/interop/internal/rig"
)

// A client is one library's WebSocket. Both libraries number text 1 and binary 2, as the RFC does.
type client struct {
	subprotocol string
	write       func(kind int, data []byte) error
	read        func() (kind int, data []byte, err error)
	close       func(code int, reason string) error // waits for the server's answer
	closeFrame  func(error) (code int, reason string)
}

const text, binary = 1, 2

var offered = []string{"first", "third", "second"}

func TestGorilla(t *testing.T) {
	eachServer(t, func(t *testing.T, s *server) {
		dialer := gorilla.Dialer{
			TLSClientConfig: s.Client().Transport.(*http.Transport).TLSClientConfig, Subprotocols: offered, EnableCompression: true,
		}
		runScenario(t, func(path string) client {
			c, _, err := dialer.Dial(s.wsURL()+path, nil)
			rig.Check(t, err)
			t.Cleanup(func() { c.Close() })
			c.SetReadDeadline(time.Now().Add(rig.Patience))
			return client{
				subprotocol: c.Subprotocol(), write: c.WriteMessage, read: c.ReadMessage,
				close: func(code int, reason string) error {
					rig.Check(t, c.WriteMessage(gorilla.CloseMessage, gorilla.FormatCloseMessage(code, reason)))
					if _, _, err := c.ReadMessage(); !gorilla.IsCloseError(err, code) {
						return fmt.Errorf("the answer to a close frame is %v", err)
					}
					return c.Close()
				},
				closeFrame: func(err error) (int, string) {
					e, found := errors.AsType[*gorilla.CloseError](err)
					if c.Close(); !found {
						return 0, fmt.Sprint(err)
					}
					return e.Code, e.Text
				},
			}
		})
	})
}

func TestCoder(t *testing.T) {
	eachServer(t, func(t *testing.T, s *server) {
		ctx, cancel := context.WithTimeout(t.Context(), rig.Patience)
		defer cancel()
		// It would like to keep its context, and must be told not to.
		opts := &coder.DialOptions{HTTPClient: s.Client(), Subprotocols: offered, CompressionMode: coder.CompressionContextTakeover}
		runScenario(t, func(path string) client {
			c, _, err := coder.Dial(ctx, s.wsURL()+path, opts)
			rig.Check(t, err)
			t.Cleanup(func() { c.CloseNow() })
			c.SetReadLimit(-1)
			return client{
				subprotocol: c.Subprotocol(),
				write:       func(kind int, data []byte) error { return c.Write(ctx, coder.MessageType(kind), data) },
				read: func() (int, []byte, error) {
					kind, data, err := c.Read(ctx)
					return int(kind), data, err
				},
				close: func(code int, reason string) error { return c.Close(coder.StatusCode(code), reason) },
				closeFrame: func(err error) (int, string) {
					e, _ := errors.AsType[coder.CloseError](err)
					return int(e.Code), e.Reason
				},
			}
		})
	})
}

// runScenario is what scenario.mjs does for the clients in JavaScript.
func runScenario(t *testing.T, dial func(path string) client) {
	expect := func(c client, kind int, want []byte) {
		t.Helper()
		gotKind, got, err := c.read()
		if err != nil || gotKind != kind || !bytes.Equal(got, want) {
			t.Fatalf("got %d bytes of kind %d and the error %v, want %d of kind %d", len(got), gotKind, err, len(want), kind)
		}
	}
	noise := make([]byte, 70_000)
	rand.NewChaCha8([32]byte{}).Read(noise)
	for _, path := range []string{"/echo", "/group"} {
		c := dial(path)
		if c.subprotocol != "second" {
			t.Errorf("the subprotocol is %q, want second", c.subprotocol)
		}
		for _, repeats := range []int{0, 1, 20, 200, 200, 10_000, 65_000} {
			message := []byte(strings.Repeat("größe 世🙂", repeats))
			rig.Check(t, c.write(text, message))
			expect(c, text, message)
		}
		for _, size := range []int{0, 125, 126, 65535, 65536, 70_000} {
			rig.Check(t, c.write(binary, noise[:size]))
			expect(c, binary, noise[:size])
		}
		rig.Check(t, c.close(4001, "adiós"))
	}
	for path, want := range map[string]string{"/refuse": "4000 refusé", "/fail": "1011 "} {
		c := dial(path)
		rig.Check(t, c.write(text, []byte("hello")))
		_, _, err := c.read()
		if code, reason := c.closeFrame(err); fmt.Sprint(code, " ", reason) != want {
			t.Errorf("%s: closed with %d %q, want %q", path, code, reason, want)
		}
	}
	c := dial("/quiet")
	expect(c, text, []byte("answered"))
	rig.Check(t, c.close(1000, ""))
}
