//go:build unix

package main

import (
	"context"
	"errors"
	"flag"
	"io"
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
	s.healthBecomes(200)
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

func TestABadCommandLineDoesNotShowASecret(t *testing.T) {
	addr := freeAddress()
	startRedis(t, addr)
	ctx, cancel := context.WithCancel(t.Context())
	cancel() // so that run returns even if it sees nothing wrong
	for _, args := range []string{
		"-redis redis://:sword/fish@ADDR", "-redis :sword/fish@ADDR", "-redis redis://:sword%fish@ADDR",
		"-redis redis://:sword?fish@ADDR", "-redis redis://:sword#fish@ADDR", "-redis redis://:swordfish",
		"-redis redis://:swordfish@ADDR:x", "-redis redis://:swordfish@ADDR/x", "-redis sword://fish@ADDR",
		// In these, the start of the password passes for a port or a host.
		"-redis redis://ADDR/swordfish@ADDR", "-redis redis://ADDR?swordfish@ADDR", "-redis redis://ADDR#swordfish@ADDR",
		"-redis redis://:sword@ADDR#fish@ADDR",
		"redis://:swordfish@ADDR", "-token sword fish", "-origins -token=swordfish", "--memory --redis=redis://:swordfish@ADDR",
	} {
		err := run(ctx, strings.Fields("-addr 127.0.0.1:0 "+strings.ReplaceAll(args, "ADDR", addr)), io.Discard)
		if err == nil {
			t.Errorf("%s: got no error", args)
		}
		for ; err != nil; err = errors.Unwrap(err) {
			hides(t, args, strings.ReplaceAll(err.Error(), "password", ""), "sword", "fish")
		}
	}
}

func TestARedisPasswordMayBePercentEncodedAndAWrongOneIsNotLogged(t *testing.T) {
	eachRedis(t, []string{"--requirepass", "sword/@#fish"}, func(t *testing.T, l *link) {
		wrong := spawn(t, "-redis", strings.Replace(l.url, "//", "//:catfish@", 1))
		equal(t, wrong.stop(), nil)
		if hides(t, "the log", wrong.log.String(), "fish"); !strings.Contains(wrong.log.String(), "WRONGPASS") {
			t.Errorf("got the log %q, want WRONGPASS in it", wrong.log)
		}
		l.url = strings.Replace(l.url, "//", "//:sword%2F%40%23fish@", 1)
		l.spawn(t).publish("a", "hello")
	})
}

func TestSecretsComeFromTheEnvironmentUnlessAFlagGivesThem(t *testing.T) {
	addr := freeAddress()
	startRedis(t, addr, "--requirepass", "swordfish")
	t.Setenv("PUSH_TOKEN", "sesame")
	t.Setenv("PUSH_REDIS", "redis://:swordfish@"+addr)
	one, two := spawn(t), spawn(t, "-token", "other")
	for _, s := range []*instance{one, two} {
		s.healthBecomes(200)
	}
	c := two.subscribe("a")
	equal(t, one.status("POST", "/publish?topic=a", "refused"), 401)
	equal(t, two.status("POST", "/publish?topic=a", "refused", "Authorization", "Bearer sesame"), 401)
	equal(t, one.status("POST", "/publish?topic=a", "shared", "Authorization", "Bearer sesame"), 204)
	c.expect(gorilla.BinaryMessage, "shared")

	var help strings.Builder
	equal(t, run(t.Context(), []string{"-h"}, &help), flag.ErrHelp)
	hides(t, "the help", help.String(), "sesame", "swordfish")
}
