//go:build unix

package main

import (
	"net/url"
	"strings"
	"testing"

	gorilla "github.com/gorilla/websocket"
)

func hides(t *testing.T, where, text string, secrets ...string) {
	t.Helper()
	for _, secret := range secrets {
		if strings.Contains(text, secret) {
			t.Errorf("%s shows %q: %.300q", where, secret, text)
		}
	}
}

func TestOnlyASocketThatShowedTheTokenMaySend(t *testing.T) {
	const token = "sesame+/&="
	check := func(t *testing.T, s *instance) {
		listener, query := s.subscribe("a"), "a&token="+url.QueryEscape(token)
		for _, c := range []subscriber{
			s.subscribe("a"), s.subscribe("a&token="), s.subscribe("a&token=sesame"),
			s.subscribe("a", "Authorization", "Bearer sesame"), s.subscribe("a", "Authorization", "Basic "+token),
		} {
			equal(t, c.WriteMessage(gorilla.TextMessage, []byte("forbidden")), nil)
			c.expectClose(gorilla.ClosePolicyViolation)
			c.Close()
		}
		for _, way := range [][]string{
			{query}, {"a", "Authorization", "Bearer " + token}, {"a", "Authorization", "bearer  " + token},
			{query, "Authorization", "Basic for-a-proxy"},
		} {
			c := s.subscribe(way[0], way[1:]...)
			equal(t, c.WriteMessage(gorilla.TextMessage, []byte("allowed")), nil)
			c.expect(gorilla.TextMessage, "allowed")
			listener.expect(gorilla.TextMessage, "allowed")
			c.Close()
		}
		listener.Close()
		equal(t, s.status("GET", "/ws?topic="+query, ""), 400)
		equal(t, s.stop(), nil)
		hides(t, "the log", s.log.String(), "sesame")
	}
	t.Run("alone", func(t *testing.T) { check(t, spawn(t, "-token", token)) })
	eachRedis(t, nil, func(t *testing.T, l *link) { check(t, l.spawn(t, "-token", token)) })
}

func TestNoDebugRouteShowsASecret(t *testing.T) {
	addr := freeAddress()
	startRedis(t, addr, "--requirepass", "swordfish")
	s := spawn(t, "-token", "sesame", "-redis", "redis://:swordfish@"+addr)
	becomes(t, func() int { return s.status("GET", "/healthz", "") }, 200)
	s.subscribe("a&token=sesame")
	equal(t, s.figures().Topics, 1)
	s.url = strings.TrimSuffix(s.debug, "/vars")
	for path, want := range map[string]string{
		"/vars": `"memstats"`, "/pprof/": "goroutine", "/pprof/cmdline": "Unknown profile", "/pprof/symbol": "num_symbols",
		"/pprof/goroutine?debug=2": "goroutine 1 ", "/pprof/heap?debug=1": "heap profile", "/pprof/trace?seconds=0.01": " trace",
	} {
		_, body := s.ask("GET", path, "")
		if hides(t, path, body, "sesame", "swordfish"); !strings.Contains(body, want) {
			t.Errorf("%s: got %.100q, want %q in it", path, body, want)
		}
	}
}
