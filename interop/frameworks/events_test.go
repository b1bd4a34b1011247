//go:build unix

package frameworks

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"strings"
	"testing"

	"github.com/reactor/reactor"
	"github.com/reactor/reactor/interop/internal/rig"
)

// A stream is the server's side of one request for events.
type stream struct {
	conn   *reactor.Conn
	closed chan error // gets OnClose's error
}

// feed greets each user by name, and hands the stream to the test.
func feed(t *testing.T, loops *reactor.Reactor, streams chan<- stream) route {
	return func(w http.ResponseWriter, r *http.Request, user func() string) {
		http.SetCookie(w, &http.Cookie{Name: "seat", Value: user()})
		if err := loops.NextLoop().ServeEvents(w, r, func(c *reactor.Conn) reactor.Handler {
			s := stream{c, make(chan error, 1)}
			streams <- s
			c.WriteMessage(reactor.Message{Data: []byte(user()), Text: true})
			return reactor.Handler{OnClose: func(_ *reactor.Conn, err error) { s.closed <- err }}
		}); err != nil {
			t.Error(err)
		}
	}
}

func TestGzipNeitherHoldsBackNorCorruptsEvents(t *testing.T) {
	for framework := range frameworks {
		t.Run(framework, func(t *testing.T) {
			loops, streams := rig.Reactor(t, reactor.WithLogger(slog.New(slog.NewTextHandler(t.Output(), nil)))), make(chan stream, 1)
			s := startSite(t, framework, map[string]route{"/events": feed(t, loops, streams)})
			http2, http1 := s.logIn(t, "ada"), s.stranger(t)
			http1.Jar = http2.Jar
			transport := http1.Transport.(*http.Transport)
			transport.ForceAttemptHTTP2 = false

			requests := 0
			for protocol, client := range map[string]*http.Client{"HTTP/1.1": http1, "HTTP/2.0": http2} {
				for _, accept := range []string{"text/event-stream", "*/*"} { // as from EventSource, and from fetch
					for _, ender := range []string{"client", "server"} {
						requests++
						t.Run(fmt.Sprintf("%s,Accept=%s,the %s ends", protocol, accept, ender), func(t *testing.T) {
							ctx, cancel := context.WithTimeout(t.Context(), rig.Patience)
							defer cancel()
							request := rig.Must(http.NewRequestWithContext(ctx, http.MethodGet, s.url("/events"), nil))
							request.Header.Set("Accept", accept)
							response, err := client.Do(request)
							rig.Check(t, err)
							defer response.Body.Close()
							got := fmt.Sprint(response.Proto, " ", response.Status, " ", response.Header["Content-Type"], response.Cookies())
							if want := protocol + " 200 OK [text/event-stream] [seat=ada]"; got != want {
								t.Fatalf("got %s, want %s", got, want)
							}
							follow(t, rig.Receive(t, streams), response.Body, ender)
						})
					}
				}
			}

			// A framework logs a request last, so its other middleware has finished by then.
			rig.Eventually(t, "every request is logged", func() bool { return strings.Count(s.requests.String(), "/events") == requests })
			s.checkNoErrors(t)
		})
	}
}

// follow sends each event only once the last has arrived, so one that is held back fails the test.
func follow(t *testing.T, s stream, body io.ReadCloser, ender string) {
	events := bufio.NewReader(body)
	expect := func(text string) {
		t.Helper()
		if first, _ := events.Peek(1); string(first) == ":" { // EventSource ignores a comment and its blank line.
			events.ReadString('\n')
			events.ReadString('\n')
		}
		want := "data: " + text + "\n\n"
		got := make([]byte, len(want))
		if n, err := io.ReadFull(events, got); err != nil || string(got) != want {
			t.Fatalf("got %.60q and the error %v, want %.60q", got[:n], err, want)
		}
	}
	expect("ada")
	for _, text := range []string{"", "short", strings.Repeat("größe 世🙂", 20_000), "short again"} {
		rig.Check(t, s.conn.WriteMessage(reactor.Message{Data: []byte(text), Text: true}))
		expect(text)
	}
	if ender == "server" {
		s.conn.Close()
		if rest, err := io.ReadAll(events); len(rest) > 0 || err != nil {
			t.Errorf("the stream ended with %q and the error %v, want neither", rest, err)
		}
	}
	body.Close()
	if err := rig.Receive(t, s.closed); err != nil {
		t.Errorf("OnClose got %v, want nil", err)
	}
}
