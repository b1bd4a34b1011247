//go:build unix

package frameworks

import (
	"context"
	"fmt"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"sync/atomic"
	"testing"

	"github.com/coder/websocket"
	"github.com/reactor/reactor"
	"github.com/reactor/reactor/interop/internal/rig"
	"golang.org/x/net/netutil"
)

// A LimitListener frees a place when its own connection's Close is called. If that came too
// early, too many users would be in at once. If it never came, the rest would wait for ever.
func TestALimitListenerCountsEachWebSocketUntilItCloses(t *testing.T) {
	const limit, messages = 3, 50
	for name, start := range map[string]func(*httptest.Server){"ws": (*httptest.Server).Start, "wss": (*httptest.Server).StartTLS} {
		t.Run(name, func(t *testing.T) {
			loops := rig.Reactor(t, reactor.WithLogger(slog.New(slog.NewTextHandler(t.Output(), nil))))
			server := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
				if _, err := loops.NextLoop().Upgrade(w, r, func(*reactor.WebSocket) reactor.WebSocketHandler {
					return reactor.WebSocketHandler{OnMessage: (*reactor.WebSocket).Write}
				}); err != nil {
					t.Error(err)
				}
			}))
			server.Listener = netutil.LimitListener(server.Listener, limit)
			start(server)
			defer server.Close()
			ctx, cancel := context.WithTimeout(t.Context(), rig.Patience)
			defer cancel()

			var inside atomic.Int32
			everyone(t, func(i int) error {
				c, _, err := websocket.Dial(ctx, server.URL, &websocket.DialOptions{HTTPClient: server.Client()})
				if err != nil {
					return err
				}
				defer c.CloseNow()
				if n := inside.Add(1); n > limit {
					return fmt.Errorf("%d sockets are open, want at most %d", n, limit)
				}
				for n := range messages {
					want := fmt.Sprint(userName(i), " says ", n)
					if err := c.Write(ctx, websocket.MessageText, []byte(want)); err != nil {
						return err
					}
					if _, got, err := c.Read(ctx); err != nil || string(got) != want {
						return fmt.Errorf("got %q and the error %v, want %q", got, err, want)
					}
				}
				inside.Add(-1)
				return c.Close(websocket.StatusNormalClosure, "")
			})
			rig.Eventually(t, "no bridge is left", func() bool { return loops.Stats().Bridged == 0 })
		})
	}
}
