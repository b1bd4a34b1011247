//go:build unix

package frameworks

import (
	"context"
	"fmt"
	"log/slog"
	"net/http"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/coder/websocket"
	"github.com/reactor/reactor"
	"github.com/reactor/reactor/interop/internal/rig"
)

const users, rounds = 16, 5

// chat is a room that puts its sender's name before each message.
func chat(t *testing.T, loops *reactor.Reactor) route {
	var room reactor.Group
	return func(w http.ResponseWriter, r *http.Request, user func() string) {
		http.SetCookie(w, &http.Cookie{Name: "seat", Value: user()})
		_, err := loops.NextLoop().Upgrade(w, r, func(ws *reactor.WebSocket) reactor.WebSocketHandler {
			name := user()
			room.Add(ws.Conn())
			return reactor.WebSocketHandler{OnMessage: func(_ *reactor.WebSocket, m reactor.Message) error {
				return room.WriteMessage(reactor.Message{Data: fmt.Appendf(nil, "%s: %s", name, m.Data), Text: true})
			}}
		})
		if err != nil {
			t.Error(err)
		}
	}
}

func TestAChatRoomKnowsEachSender(t *testing.T) {
	for framework := range frameworks {
		t.Run(framework, func(t *testing.T) {
			var warnings rig.Log
			loops := rig.Reactor(t, reactor.WithLogger(slog.New(slog.NewTextHandler(&warnings, nil))))
			s := startSite(t, framework, map[string]route{"/chat": chat(t, loops)})
			ctx, cancel := context.WithTimeout(t.Context(), rig.Patience)
			defer cancel()

			_, response, err := websocket.Dial(ctx, s.url("/chat"), &websocket.DialOptions{HTTPClient: s.stranger(t)})
			if response == nil || response.StatusCode != http.StatusUnauthorized {
				t.Errorf("a stranger got the error %v, want status 401", err)
			}
			clients := make([]*http.Client, users)
			for i := range clients {
				if clients[i] = s.logIn(t, userName(i)); i%2 == 1 {
					clients[i].Transport = lowerCaseUpgrade{clients[i].Transport}
				}
			}
			for range rounds {
				meet(ctx, t, s, clients)
			}

			// A framework logs a request last, so its other middleware has finished by then.
			var lines []string
			rig.Eventually(t, "every request is logged", func() bool {
				lines = regexp.MustCompile(`.*/chat.*`).FindAllString(s.requests.String(), -1)
				return len(lines) == 1+users*rounds
			})
			status := map[string]string{"gin": "| 101 |", "echo": "status=200", "chi": " - 000 "}[framework] // as docs/frameworks.md says
			if logged := strings.Join(lines, "\n"); strings.Count(logged, status) != users*rounds {
				t.Errorf("want %q %d times in this log:\n%s", status, users*rounds, logged)
			}
			s.checkNoErrors(t)
			if got := warnings.String(); strings.Count(got, "\n") != 1 || !strings.Contains(got, "Adoptable") {
				t.Errorf("reactor logged %q, want one warning that names Adoptable", got)
			}
		})
	}
}

func userName(i int) string { return fmt.Sprintf("user%02d", i) }

// meet has all the users join at once, say who they are, hear everyone, and leave.
func meet(ctx context.Context, t *testing.T, s *site, clients []*http.Client) {
	sockets := make([]*websocket.Conn, users)
	everyone(t, func(i int) error {
		c, response, err := websocket.Dial(ctx, s.url("/chat"), &websocket.DialOptions{HTTPClient: clients[i]})
		if err != nil {
			return err
		}
		t.Cleanup(func() { c.CloseNow() })
		sockets[i] = c
		if got, want := fmt.Sprint(response.Cookies()), "[seat="+userName(i)+"]"; got != want {
			return fmt.Errorf("the 101 has the cookies %s, want %s", got, want)
		}
		return nil
	})
	var want []string
	for i := range users {
		want = append(want, userName(i)+": I am "+userName(i))
	}
	everyone(t, func(i int) error {
		if err := sockets[i].Write(ctx, websocket.MessageText, []byte("I am "+userName(i))); err != nil {
			return err
		}
		var got []string
		for range users {
			_, message, err := sockets[i].Read(ctx)
			if err != nil {
				return err
			}
			got = append(got, string(message))
		}
		if slices.Sort(got); !slices.Equal(got, want) {
			return fmt.Errorf("heard %q, want %q", got, want)
		}
		return sockets[i].Close(websocket.StatusNormalClosure, "")
	})
}

// everyone calls f for all the users at once, and ends the test if any call fails.
func everyone(t *testing.T, f func(user int) error) {
	var all sync.WaitGroup
	for i := range users {
		all.Go(func() {
			if err := f(i); err != nil {
				t.Errorf("%s: %v", userName(i), err)
			}
		})
	}
	if all.Wait(); t.Failed() {
		t.FailNow()
	}
}

// lowerCaseUpgrade spells the Connection header as a proxy often does. Gin's gzip stands aside
// only for "Upgrade", so it wraps the ResponseWriter of these requests.
type lowerCaseUpgrade struct{ http.RoundTripper }

func (l lowerCaseUpgrade) RoundTrip(r *http.Request) (*http.Response, error) {
	r = r.Clone(r.Context())
	r.Header.Set("Connection", "upgrade")
	return l.RoundTripper.RoundTrip(r)
}
