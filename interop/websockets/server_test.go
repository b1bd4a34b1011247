//go:build unix

package websockets

import (
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"testing"
	"time"

	"github.com/reactor/reactor"
	"github.com/reactor/reactor/interop/internal/rig"
)

// A server is what every client talks to. It has one path for each part of the scenario:
//
//	/echo    sends each message back, and /group does so through a Group
//	/refuse  closes with 4000 at the first message, and /fail returns a plain error
//	/quiet   says "answered" once the client has answered the heartbeat's ping
type server struct {
	*httptest.Server
	t        *testing.T
	loops    *reactor.Reactor
	link     link
	compress bool
	endings  chan ending
}

// An ending is the server's view of one WebSocket that has closed.
type ending struct {
	path  string
	err   error
	stats reactor.ConnStats
}

// eachServer runs a client's scenario against each kind of server, and then checks what
// the server saw.
func eachServer(t *testing.T, scenario func(*testing.T, *server)) {
	for _, l := range links {
		for _, compress := range []bool{false, true} {
			t.Run(fmt.Sprintf("%s,compression=%v", l.name, compress), func(t *testing.T) {
				t.Parallel()
				s := start(t, l, compress)
				scenario(t, s)
				s.checkEndings()
			})
		}
	}
}

// A link is how a connection comes to its loop.
type link struct {
	name            string
	secure, bridged bool
}

var links = []link{{name: "ws"}, {name: "wss", secure: true}, {name: "wss-bridged", secure: true, bridged: true}}

func start(t *testing.T, l link, compress bool) *server {
	loops := rig.Reactor(t, reactor.WithLogger(slog.New(slog.NewTextHandler(t.Output(), nil))))
	s := &server{t: t, loops: loops, link: l, compress: compress, endings: make(chan ending, 10)}
	mux := http.NewServeMux()
	mux.Handle("GET /files/", http.StripPrefix("/files/", http.FileServer(http.Dir("."))))
	for _, path := range []string{"/echo", "/group", "/refuse", "/fail", "/quiet"} {
		mux.HandleFunc(path, s.upgrade)
	}
	s.Server = httptest.NewUnstartedServer(mux)
	if !l.bridged {
		s.Listener = reactor.Adoptable(s.Listener)
	}
	if l.secure {
		s.StartTLS()
	} else {
		s.Start()
	}
	t.Cleanup(s.Close)
	return s
}

func (s *server) wsURL() string { return "ws" + s.URL[len("http"):] }

func (s *server) upgrade(w http.ResponseWriter, r *http.Request) {
	path, opts := r.URL.Path, []reactor.SocketOption{reactor.WithSubprotocols("second", "third")}
	if s.compress {
		opts = append(opts, reactor.WithCompression())
	}
	if path == "/quiet" {
		opts = append(opts, reactor.WithHeartbeat(2*time.Second))
	}
	_, err := s.loops.NextLoop().Upgrade(w, r, func(ws *reactor.WebSocket) reactor.WebSocketHandler {
		var group reactor.Group
		group.Add(ws.Conn())
		if path == "/quiet" {
			sayWhenHeard(ws)
		}
		return reactor.WebSocketHandler{
			OnMessage: func(ws *reactor.WebSocket, m reactor.Message) error {
				if n := s.loops.Stats().Bridged; n > 0 != s.link.bridged {
					s.t.Errorf("%d connections are bridged over %s", n, s.link.name)
				}
				switch path {
				case "/group":
					return group.WriteMessage(m)
				case "/refuse":
					return &reactor.CloseError{Code: 4000, Reason: "refusé"}
				case "/fail":
					return errors.New("a secret")
				}
				return ws.Write(m)
			},
			OnClose: func(ws *reactor.WebSocket, err error) { s.endings <- ending{path, err, ws.Conn().Stats()} },
		}
	}, opts...)
	if err != nil {
		s.t.Error(err)
	}
}

func sayWhenHeard(ws *reactor.WebSocket) {
	var poll *reactor.Timer
	poll = ws.Conn().Every(20*time.Millisecond, func() {
		if ws.Conn().Stats().BytesIn > 0 {
			poll.Stop()
			ws.Write(reactor.Message{Data: []byte("answered"), Text: true})
		}
	})
}

func (s *server) checkEndings() {
	codes := map[string]int{"/echo": 4001, "/group": 4001, "/refuse": 4000, "/fail": 1011, "/quiet": 0}
	for range len(codes) {
		e := rig.Receive(s.t, s.endings)
		closeErr, _ := errors.AsType[*reactor.CloseError](e.err)
		if want := codes[e.path]; want == 0 && e.err != nil || want != 0 && (closeErr == nil || closeErr.Code != want) {
			s.t.Errorf("%s: OnClose got %v, want code %d", e.path, e.err, want)
		}
		// About 1.2 MB of text goes each way, and 0.2 MB of bytes that do not shrink.
		const between = 700_000
		if codes[e.path] == 4001 && (e.stats.BytesIn < between != s.compress || e.stats.BytesOut < between != s.compress) {
			s.t.Errorf("%s: %d bytes came and %d left, with compression %v", e.path, e.stats.BytesIn, e.stats.BytesOut, s.compress)
		}
	}
}
