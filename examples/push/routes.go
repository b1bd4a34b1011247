package main

import (
	"context"
	"crypto/subtle"
	_ "embed"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"mime"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"sync/atomic"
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

	publishing sync.RWMutex // Each request to publish holds it for reading, and stopPublishing takes it for good.
	stopped    atomic.Bool  // Subscribers are being closed, so they may miss what is published now.
}

func (s *server) routes() http.Handler {
	mux := http.NewServeMux()
	mux.HandleFunc("GET /ws", s.subscribe)
	mux.HandleFunc("GET /events", s.forOrigins(s.stream))
	mux.HandleFunc("POST /publish", s.forOrigins(s.publish))
	mux.HandleFunc("OPTIONS /events", s.forOrigins(preflight))
	mux.HandleFunc("OPTIONS /publish", s.forOrigins(preflight))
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

// acquire returns the topic that a subscriber asks for, or nil if it has refused the request.
func (s *server) acquire(w http.ResponseWriter, r *http.Request) *topic {
	name := topicOf(w, r)
	if name == "" {
		return nil
	}
	t, err := s.hub.acquire(r.Context(), name)
	if err != nil {
		http.Error(w, errRedisAway.Error(), http.StatusServiceUnavailable)
		return nil
	}
	return t
}

func (s *server) subscribe(w http.ResponseWriter, r *http.Request) {
	t := s.acquire(w, r)
	if t == nil {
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

// stream needs no token, since its client can only listen.
func (s *server) stream(w http.ResponseWriter, r *http.Request) {
	t := s.acquire(w, r)
	if t == nil {
		return
	}
	if err := s.loops.NextLoop().ServeEvents(w, r, t.stream, reactor.WithOutputLimit(maxLag)); err != nil {
		t.release() // ServeEvents has answered the request.
	}
}

// checkOptions finds a bad flag before any client does. Upgrade checks its options
// before the request, and answers 500 only for them. The trial has a loop of its own, so that
// its refusal is in neither the server's figures nor its log.
func checkOptions(options []reactor.SocketOption) error {
	loops, err := reactor.New(reactor.WithLoops(1), reactor.WithLogger(slog.New(slog.DiscardHandler)))
	if err != nil {
		return err
	}
	defer loops.Close()
	trial := httptest.NewRecorder()
	if _, err := loops.NextLoop().Upgrade(trial, new(http.Request), new(topic).join, options...); trial.Code == http.StatusInternalServerError {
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
	if !s.publishing.TryRLock() {
		http.Error(w, stopping, http.StatusServiceUnavailable)
		return
	}
	defer s.publishing.RUnlock()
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
	default:
		s.confirm(w, name, m)
	}
}

// confirm publishes m, and answers with the result.
func (s *server) confirm(w http.ResponseWriter, topic string, m reactor.Message) {
	control := http.NewResponseController(w)
	control.SetWriteDeadline(time.Time{}) // A slow Redis may take longer than the server's WriteTimeout.
	err := s.hub.publish(topic, m)
	control.SetWriteDeadline(time.Now().Add(requestTimeout))
	switch {
	case err == errCrowded:
		http.Error(w, err.Error(), http.StatusServiceUnavailable)
	case err != nil:
		http.Error(w, errRedisAway.Error(), http.StatusServiceUnavailable)
	case s.stopped.Load():
		http.Error(w, stopping, http.StatusServiceUnavailable)
	default:
		w.WriteHeader(http.StatusNoContent)
	}
}

const stopping = "the server is stopping"

// stopPublishing refuses new requests to publish, and gives those under way some time to finish.
func (s *server) stopPublishing() {
	finished := make(chan struct{})
	go func() { s.publishing.Lock(); close(finished) }()
	select {
	case <-finished:
	case <-time.After(requestGrace):
	}
	s.stopped.Store(true)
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
