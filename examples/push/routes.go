package main

import (
	"context"
	"crypto/subtle"
	_ "embed"
	"errors"
	"fmt"
	"io"
	"mime"
	"net/http"
	"net/http/httptest"
	"strings"
	"time"
	"unicode/utf8"

	"golang.org/x/sync/semaphore"

	"github.com/reactor/reactor"
)

const (
	maxTopic  = 256      // bytes
	maxBodies = 64 << 20 // bytes of large requests to publish that are held at once
	smallBody = 64 << 10 // bytes of a request that are read before it counts as large

	requestTimeout = time.Minute
	uploadSilence  = 5 * time.Second // after which a large request loses its share of maxBodies
)

//go:embed index.html
var page []byte

// A server is the part that net/http serves.
type server struct {
	loops   *reactor.Reactor
	options []reactor.SocketOption // for Upgrade
	origins []string
	hub     *hub
	bodies  *semaphore.Weighted
	token   string
}

func (s *server) routes() http.Handler {
	mux := http.NewServeMux()
	mux.HandleFunc("GET /ws", s.subscribe)
	mux.HandleFunc("POST /publish", s.publish)
	mux.HandleFunc("GET /healthz", s.health)
	mux.HandleFunc("GET /{$}", func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Type", "text/html; charset=utf-8")
		w.Write(page)
	})
	return mux
}

// topicOf returns "" if it has refused the request.
func topicOf(w http.ResponseWriter, r *http.Request) string {
	name := r.URL.Query().Get("topic")
	if name == "" || len(name) > maxTopic {
		http.Error(w, fmt.Sprintf("want ?topic= and a name of 1 to %d bytes", maxTopic), http.StatusBadRequest)
		return ""
	}
	return name
}

// accepts reports whether a client that shows token may publish.
func (s *server) accepts(token string) bool {
	return s.token == "" || subtle.ConstantTimeCompare([]byte(token), []byte(s.token)) == 1
}

func bearerToken(r *http.Request) string {
	scheme, token, _ := strings.Cut(r.Header.Get("Authorization"), " ")
	if !strings.EqualFold(scheme, "Bearer") {
		return ""
	}
	return strings.TrimLeft(token, " ")
}

func (s *server) subscribe(w http.ResponseWriter, r *http.Request) {
	name := topicOf(w, r)
	if name == "" {
		return
	}
	t, err := s.hub.acquire(r.Context(), name)
	if err != nil {
		http.Error(w, errRedisAway.Error(), http.StatusServiceUnavailable)
		return
	}
	setup := t.listen
	if s.accepts(bearerToken(r)) || s.accepts(r.URL.Query().Get("token")) { // A browser cannot set the header.
		setup = t.join
	}
	if _, err := s.loops.NextLoop().Upgrade(w, r, setup, s.options...); err != nil {
		t.release() // Upgrade has answered the request.
	}
}

// checkOptions finds a bad flag before any client does. Upgrade checks its options
// before the request, and answers 500 only for them.
func (s *server) checkOptions() error {
	trial := httptest.NewRecorder()
	if _, err := s.loops.NextLoop().Upgrade(trial, new(http.Request), new(topic).join, s.options...); trial.Code == http.StatusInternalServerError {
		return fmt.Errorf("-origins or -subprotocols: %w", err)
	}
	return nil
}

func (s *server) publish(w http.ResponseWriter, r *http.Request) {
	if !s.accepts(bearerToken(r)) {
		w.Header().Set("WWW-Authenticate", "Bearer")
		http.Error(w, "want the header Authorization: Bearer TOKEN", http.StatusUnauthorized)
		return
	}
	if !allowsOrigin(s.origins, r) {
		http.Error(w, "the Origin is another site", http.StatusForbidden)
		return
	}
	name := topicOf(w, r)
	if name == "" {
		return
	}
	kind, _, _ := mime.ParseMediaType(r.Header.Get("Content-Type"))
	body := &upload{ctx: r.Context(), body: http.MaxBytesReader(w, r.Body, maxMessage), control: http.NewResponseController(w), bodies: s.bodies}
	defer body.release()
	data, err := io.ReadAll(body)
	m := reactor.Message{Data: data, Text: kind == "text/plain"}
	switch _, tooLarge := errors.AsType[*http.MaxBytesError](err); {
	case tooLarge:
		http.Error(w, fmt.Sprintf("a message may have %d bytes at the most", maxMessage), http.StatusRequestEntityTooLarge)
	case err != nil:
		http.Error(w, "the body was cut short", http.StatusBadRequest)
	case m.Text && !utf8.Valid(data):
		http.Error(w, "text/plain must be UTF-8", http.StatusBadRequest)
	case s.hub.publish(name, m) != nil:
		http.Error(w, errRedisAway.Error(), http.StatusServiceUnavailable)
	default:
		w.WriteHeader(http.StatusNoContent)
	}
}

// An upload is the body of a request to publish. It takes a share of the server's budget
// only once it has proved large, so uploads that send nothing hold up nobody.
type upload struct {
	ctx     context.Context
	body    io.Reader
	control *http.ResponseController
	bodies  *semaphore.Weighted

	size     int       // bytes read so far
	deadline time.Time // zero until it has its share
}

func (u *upload) Read(p []byte) (int, error) {
	if u.size > smallBody {
		if u.deadline.IsZero() {
			if err := u.bodies.Acquire(u.ctx, maxMessage); err != nil {
				return 0, err
			}
			u.deadline = time.Now().Add(requestTimeout)
		}
		u.control.SetReadDeadline(time.Now().Add(min(uploadSilence, time.Until(u.deadline))))
	}
	n, err := u.body.Read(p)
	u.size += n
	return n, err
}

func (u *upload) release() {
	if !u.deadline.IsZero() {
		u.bodies.Release(maxMessage)
	}
}

func (s *server) health(w http.ResponseWriter, _ *http.Request) {
	if b := s.hub.bridge; b != nil && !b.up.Load() {
		http.Error(w, errRedisAway.Error(), http.StatusServiceUnavailable)
		return
	}
	fmt.Fprintln(w, "ok")
}
