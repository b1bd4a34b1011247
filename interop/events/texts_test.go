//go:build unix

// These tests read event streams with Chromium's EventSource.
package events

import (
	"cmp"
	"encoding/base64"
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/reactor/reactor"
	"github.com/reactor/reactor/interop/internal/rig"
)

// An event is what a page's listener gets.
type event struct{ Type, LastEventID, Data string }

// awkward returns messages that an encoder could get wrong, and the events that they must become.
func awkward() (messages []reactor.Message, want []event) {
	add := func(m reactor.Message, e event) { messages, want = append(messages, m), append(want, e) }
	for _, s := range []string{
		"\ufeffa BOM comes first", "", " ", "  two spaces", "a space ", "\ttab", "\n", "\n\n", "end\n", "end\n\n", "\nstart", "a\n\n b",
		":", ": a comment", "data: x", "x\n\nevent: forged\nid: forged\nretry: 1\ndata: y", "\x00", "a\x00b", "\ufeff", "a\n\ufeffb",
		"größe 世界 🙂", "\u0085\u2028\u2029\v\f", "\ufffd\U0010ffff", strings.Repeat("世🙂", 100_000), strings.Repeat(" line\n", 20_000),
	} {
		add(reactor.Message{Data: []byte(s), Text: true}, event{"message", "", s})
	}
	for _, s := range [][2]string{{"\r", "\n"}, {"\r\n", "\n"}, {"a\rb\r\nc\n\rd", "a\nb\nc\n\nd"}, {"\r\r\n\r", "\n\n\n"}} {
		add(reactor.Message{Data: []byte(s[0]), Text: true}, event{"message", "", s[1]})
	}
	noise := make([]byte, 100_000)
	rand.NewChaCha8([32]byte{}).Read(noise)
	add(reactor.Message{}, event{"binary", "", ""})
	add(reactor.Message{Data: noise}, event{"binary", "", base64.StdEncoding.EncodeToString(noise)})
	add(reactor.Message{Data: []byte{0, '\n', 0xff}, ID: "1", Event: "picture"}, event{"picture", "1", "AAr/"})
	add(reactor.Message{Text: true, ID: " id: 世 ", Event: " event: 🙂 "}, event{" event: 🙂 ", " id: 世 ", ""})
	add(reactor.Message{Data: []byte("an ID lasts"), Text: true}, event{"message", " id: 世 ", "an ID lasts"})
	return messages, want
}

// collect is a script that gives the events of the named types. The stream stays open, so it
// finishes only if nothing holds the last events back.
const collect = `new Promise((resolve, reject) => {
	const source = new EventSource("/events"), events = [];
	source.onerror = () => reject(new Error("the stream failed after " + events.length + " events"));
	source.onopen = () => fetch("/publish", { method: "POST" });
	for (const type of %s) {
		source.addEventListener(type, ({ type, lastEventId, data }) => events.push({ type, lastEventId, data }));
	}
	source.addEventListener("done", () => { source.close(); resolve(JSON.stringify(events)); });
})`

// throughNginx leaves all else at nginx's defaults, which buffer a response and ask for it in HTTP/1.0.
const throughNginx = `location / { proxy_pass %s; proxy_set_header Browser-Protocol $server_protocol; }`

func TestAwkwardTextsArriveIntact(t *testing.T) {
	rig.Need(t, "chromium")
	for _, route := range []struct {
		name, protocol string
		start          func(*testing.T, *httptest.Server) (url string)
	}{
		{"http", "HTTP/1.1", func(_ *testing.T, s *httptest.Server) string { s.Start(); return s.URL }},
		{"https", "HTTP/1.1", func(_ *testing.T, s *httptest.Server) string { s.StartTLS(); return s.URL }},
		{"h2", "HTTP/2.0", func(_ *testing.T, s *httptest.Server) string { s.EnableHTTP2 = true; s.StartTLS(); return s.URL }},
		{"nginx", "HTTP/1.1", func(t *testing.T, s *httptest.Server) string {
			s.Start()
			return "http://" + rig.StartNginx(t, "", fmt.Sprintf(throughNginx, s.URL))
		}},
		{"nginx-h2", "HTTP/2.0", func(t *testing.T, s *httptest.Server) string {
			s.Start()
			cert, key := rig.WriteCertificate(t, t.TempDir())
			return "https://" + rig.StartNginx(t, "ssl http2", fmt.Sprintf("ssl_certificate %q; ssl_certificate_key %q;"+throughNginx, cert, key, s.URL))
		}},
	} {
		t.Run(route.name, func(t *testing.T) {
			messages, want := awkward()
			server, closed := newServer(t, route.protocol, messages)
			script := fmt.Sprintf(collect, `["message", "binary", "picture", " event: 🙂 ", "forged"]`)
			var got []event
			rig.Check(t, json.Unmarshal([]byte(rig.InChromium(t, route.start(t, server)+"/", script)), &got))
			if len(got) != len(want) {
				t.Errorf("got %d events, want %d", len(got), len(want))
			}
			for i := range min(len(got), len(want)) {
				if got[i] != want[i] {
					t.Errorf("event %d is %.60q with %d bytes, want %.60q with %d", i, got[i], len(got[i].Data), want[i], len(want[i].Data))
				}
			}
			if err := rig.Receive(t, closed); err != nil {
				t.Errorf("OnClose got %v when the page closed the stream, want nil", err)
			}
		})
	}
}

// newServer returns a server that is yet to start, and what its stream's OnClose gets. POST
// /publish sends the messages to the stream.
func newServer(t *testing.T, protocol string, messages []reactor.Message) (*httptest.Server, <-chan error) {
	var group reactor.Group
	loops, mux, closed := rig.Reactor(t), http.NewServeMux(), make(chan error, 1)
	mux.HandleFunc("GET /{$}", func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, "<!doctype html>") })
	mux.HandleFunc("GET /events", func(w http.ResponseWriter, r *http.Request) {
		if got := cmp.Or(r.Header.Get("Browser-Protocol"), r.Proto); got != protocol {
			t.Errorf("Chromium used %s, want %s", got, protocol)
		}
		if err := loops.NextLoop().ServeEvents(w, r, func(c *reactor.Conn) reactor.Handler {
			group.Add(c)
			return reactor.Handler{OnClose: func(_ *reactor.Conn, err error) { closed <- err }}
		}); err != nil {
			t.Error(err)
		}
	})
	mux.HandleFunc("POST /publish", func(http.ResponseWriter, *http.Request) {
		for i, m := range append(messages, reactor.Message{Text: true, Event: "done"}) {
			if err := group.WriteMessage(m); err != nil {
				t.Errorf("message %d: %v", i, err)
			}
		}
	})
	server := httptest.NewUnstartedServer(mux)
	server.Listener = reactor.Adoptable(server.Listener)
	t.Cleanup(server.Close)
	return server, closed
}
