//go:build unix

// These tests run a server behind the real nginx.
package nginx

import (
	"bytes"
	"context"
	"fmt"
	"net/http"
	"net/http/httptest"
	"testing"
	"time"

	"github.com/gorilla/websocket"
	"github.com/reactor/reactor"
	"github.com/reactor/reactor/interop/internal/rig"
)

const idleTimeout, workTime = time.Second, 3 * time.Second

// startProxy runs nginx in front of the server at a URL, and returns nginx's address.
func startProxy(t *testing.T, backend string) string {
	return rig.StartNginx(t, "", fmt.Sprintf(`location / {
		proxy_pass %s;
		proxy_http_version 1.1;
		proxy_set_header Host $http_host;
		proxy_set_header Upgrade $http_upgrade;
		proxy_set_header Connection upgrade;
		proxy_read_timeout %[2]v;
		proxy_send_timeout %[2]v;
	}`, backend, idleTimeout))
}

func work(ctx context.Context) error {
	select {
	case <-time.After(workTime):
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

// Each of these answers a message with the same in upper case, after slow work.
var slowHandlers = map[string]func(*reactor.WebSocket, reactor.Message) error{
	"Go": func(ws *reactor.WebSocket, m reactor.Message) error {
		return ws.Conn().Go(m.Data, func(ctx context.Context, request []byte, reply *reactor.Buffer) error {
			reply.Write(reactor.Message{Data: bytes.ToUpper(request)}.AppendFrame(nil))
			return work(ctx)
		})
	},
	"Await": func(ws *reactor.WebSocket, m reactor.Message) error {
		answer := reactor.Message{Data: bytes.ToUpper(m.Data)}
		return ws.Conn().Await(work, func(err error) error {
			if err != nil {
				return err
			}
			return ws.Write(answer)
		})
	},
}

// ask sends "question" through nginx to such a handler, and returns the client's socket.
func ask(t *testing.T, handler string, heartbeat time.Duration) *websocket.Conn {
	loops := rig.Reactor(t)
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		setup := func(*reactor.WebSocket) reactor.WebSocketHandler {
			return reactor.WebSocketHandler{OnMessage: slowHandlers[handler]}
		}
		if _, err := loops.NextLoop().Upgrade(w, r, setup, reactor.WithHeartbeat(heartbeat)); err != nil {
			t.Error(err)
		}
	}))
	t.Cleanup(server.Close)
	c, _, err := new(websocket.Dialer).Dial("ws://"+startProxy(t, server.URL), nil)
	rig.Check(t, err)
	t.Cleanup(func() { c.Close() })
	c.SetReadDeadline(time.Now().Add(rig.Patience))
	rig.Check(t, c.WriteMessage(websocket.BinaryMessage, []byte("question")))
	return c
}

func TestTheHeartbeatHoldsASocketThroughSlowWork(t *testing.T) {
	t.Parallel()
	for handler := range slowHandlers {
		t.Run(handler, func(t *testing.T) {
			t.Parallel()
			c := ask(t, handler, 400*time.Millisecond)
			if _, got, err := c.ReadMessage(); err != nil || string(got) != "QUESTION" {
				t.Fatalf("got %q and the error %v, want QUESTION", got, err)
			}
			rig.Check(t, c.WriteMessage(websocket.CloseMessage, websocket.FormatCloseMessage(websocket.CloseNormalClosure, "")))
			if _, _, err := c.ReadMessage(); !websocket.IsCloseError(err, websocket.CloseNormalClosure) {
				t.Errorf("the answer to a close frame is %v, want code 1000", err)
			}
		})
	}
}

// This shows that the proxy's timeout is in force in the test above.
func TestWithoutAHeartbeatNginxEndsTheSocket(t *testing.T) {
	t.Parallel()
	if _, got, err := ask(t, "Go", 0).ReadMessage(); !websocket.IsCloseError(err, websocket.CloseAbnormalClosure) {
		t.Errorf("got %q and the error %v, want code 1006", got, err)
	}
}
