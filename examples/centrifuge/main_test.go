//go:build unix

package main

import (
	"context"
	"crypto/tls"
	"flag"
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"strings"
	"testing"
	"time"

	"github.com/golang-jwt/jwt/v5"
	"github.com/gorilla/websocket"
)

func TestHelpAndBadCommandLines(t *testing.T) {
	var help strings.Builder
	equal(t, run(t.Context(), []string{"-h"}, &help), flag.ErrHelp)
	if !strings.HasPrefix(help.String(), "Usage: centrifuge") || !strings.Contains(help.String(), "127.0.0.1:7005") {
		t.Errorf("help = %q", &help)
	}
	ctx, cancel := context.WithCancel(t.Context())
	cancel() // so that run returns even if it sees nothing wrong
	for args, want := range map[string]string{
		"-nope": "-nope", "stray": "argument 3", "-cert a": "together", "-cert a -key b": "no such file",
		"-secret x": "32 bytes", "-secret " + strings.Repeat("x", 31): "32 bytes",
		"-redis nonsense": "-redis", "-origins app.test": "-origins", "-addr " + spawn(t).addr: "in use",
	} {
		var out strings.Builder
		if err := run(ctx, strings.Fields("-addr 127.0.0.1:0 "+args), &out); err == nil || !strings.Contains(err.Error(), want) || out.Len() > 0 {
			t.Errorf("%s: error %v, output %q; want only an error with %q", args, err, &out, want)
		}
	}
}

func TestThePrintedTokenAndCommandWork(t *testing.T) {
	program(t, "curl")
	s := spawn(t, "-secret", "", "-api-key", "", "-public", "other") // The token itself names "news".
	c := s.dial()
	c.call("connect", `{"token":%q}`, s.printed("token, for a day: "))
	c.expect(`"connect":`)
	c.call("subscribe", `{"channel":"news"}`)
	c.expect(`"recoverable":true`)
	curl := exec.Command("sh", "-c", s.printed("publish with: "))
	curl.Env = append(os.Environ(), "no_proxy=*")
	if out, err := curl.Output(); err != nil || !strings.Contains(string(out), `"offset":1`) {
		t.Fatalf("curl gave %q, %v", out, err)
	}
	c.expect(`"data":"hello"`)

	status, _ := s.post("", `{"channel":"news","data":1}`)
	equal(t, status, http.StatusUnauthorized)
	forged := s.dial()
	forged.call("connect", `{"token":%q}`, must(newToken([]byte{}, "eve", time.Hour)))
	forged.expect("close 3500")
}

func TestSecretsComeFromTheEnvironmentUnlessAFlagGivesThem(t *testing.T) {
	addr, _ := startRedis(t, "--requirepass", "swordfish")
	t.Setenv("CENTRIFUGE_REDIS", "redis://:swordfish@"+addr)
	t.Setenv("CENTRIFUGE_SECRET", testSecret)
	t.Setenv("CENTRIFUGE_API_KEY", testKey)
	s := spawn(t, "-secret", "", "-api-key", "")
	var help strings.Builder
	equal(t, run(t.Context(), []string{"-h"}, &help), flag.ErrHelp)
	for _, secret := range []string{"swordfish", testSecret, testKey} {
		equal(t, strings.Contains(help.String(), secret), false)
	}

	t.Setenv("CENTRIFUGE_SECRET", "short")
	t.Setenv("CENTRIFUGE_API_KEY", "another")
	withFlags := spawn(t)
	c := withFlags.login("ann", "news")
	for _, publisher := range []*instance{s, withFlags} {
		publisher.publish("news", `"shared"`)
		c.expect("shared")
	}
	if _, err := parse(nil, io.Discard); err == nil || !strings.Contains(err.Error(), "32 bytes") {
		t.Errorf("a short secret in the environment gave %v, want an error", err)
	}

	s.login("bob").Close()
	s.terminate()
	s.printed("stopping within") // and no token or key before it
}

func TestOnlyAGoodTokenLogsInOrRefreshes(t *testing.T) {
	s, later := spawn(t), time.Now().Add(time.Hour).Unix()
	signed := func(method jwt.SigningMethod, key any, claims jwt.MapClaims) string {
		return must(jwt.NewWithClaims(method, claims).SignedString(key))
	}
	good, secret := jwt.MapClaims{"sub": "ann", "exp": later}, []byte(testSecret)
	for name, tc := range map[string]struct{ token, login, refresh string }{
		"good":              {signed(jwt.SigningMethodHS256, secret, good), `"expires":true`, `"expires":true`},
		"another user's":    {tokenFor("bob", time.Hour), `"expires":true`, "close 3500"},
		"expired":           {tokenFor("ann", -time.Hour), `"code":109`, "close 3005"},
		"none":              {"", "close 3500", "close 3501"},
		"garbage":           {"a.b.c", "close 3500", "close 3500"},
		"another secret":    {signed(jwt.SigningMethodHS256, []byte("other"), good), "close 3500", "close 3500"},
		"HS512":             {signed(jwt.SigningMethodHS512, secret, good), "close 3500", "close 3500"},
		"unsigned":          {signed(jwt.SigningMethodNone, jwt.UnsafeAllowNoneSignatureType, good), "close 3500", "close 3500"},
		"no exp":            {signed(jwt.SigningMethodHS256, secret, jwt.MapClaims{"sub": "ann"}), "close 3500", "close 3500"},
		"another service's": {tokenWith("aud", "billing"), "close 3500", "close 3500"},
		"also for nobody":   {tokenWith("aud", []string{"billing", ""}), "close 3500", "close 3500"},
		"no sub":            {signed(jwt.SigningMethodHS256, secret, jwt.MapClaims{"exp": later}), "close 3500", "close 3500"},
	} {
		t.Run(name, func(t *testing.T) {
			fresh, known := s.dial(), s.login("ann")
			fresh.t, known.t = t, t
			fresh.call("connect", `{"token":%q}`, tc.token)
			fresh.expect(tc.login)
			known.call("refresh", `{"token":%q}`, tc.token)
			known.expect(tc.refresh)
		})
	}
}

func TestATokenWithAnAudienceMustNameOurs(t *testing.T) {
	s := spawn(t, "-audience", "realtime")
	for _, tc := range []struct {
		audience any
		want     string
	}{
		{nil, `"expires":true`}, {"realtime", `"expires":true`}, {[]string{"billing", "realtime"}, `"expires":true`},
		{"billing", "close 3500"}, {[]string{"billing", "Realtime"}, "close 3500"}, {7, "close 3500"},
	} {
		t.Run(fmt.Sprint(tc.audience), func(t *testing.T) {
			fresh, known := s.dial(), s.login("ann") // whose token has no aud
			fresh.t, known.t = t, t
			fresh.call("connect", `{"token":%q}`, tokenWith("aud", tc.audience))
			fresh.expect(tc.want)
			known.call("refresh", `{"token":%q}`, tokenWith("aud", tc.audience))
			known.expect(tc.want)
		})
	}
}

func TestABadRequestToPublishIsToldWhyAndPublishesNothing(t *testing.T) {
	s := spawn(t)
	c := s.login("ann", "a")
	for _, tc := range []struct {
		key, body string
		status    int
		why       string
	}{
		{"", `{"channel":"a","data":1}`, 401, "X-API-Key"},
		{testKey + "x", `{"channel":"a","data":1}`, 401, "X-API-Key"},
		{testKey, ``, 400, "EOF"},
		{testKey, `{"channel":"a","data":{`, 400, "EOF"},
		{testKey, `{"channel":"a"}`, 400, "data is missing"},
		{testKey, `{"data":1}`, 400, "1 to 255"},
		{testKey, `{"channel":7,"data":1}`, 400, "number"},
		{testKey, fmt.Sprintf(`{"channel":"%0256d","data":1}`, 0), 400, "1 to 255"},
		{testKey, `{"channel":"a","data":1}}`, 400, "follows"},
		{testKey, `{"channel":"a","data":1,"skip_history":true}`, 400, "skip_history"},
		{testKey, "{\"channel\":\"a\",\"data\":\"\xff\"}", 400, "UTF-8"},
		{testKey, `{"channel":"a","data":"` + strings.Repeat("x", maxRequest) + `"}`, 413, "bytes"},
		{testKey, "{\"channel\":\"a\",\"data\":[1,\n2],\"idempotency_key\":\"k\"}\n", 200, `"offset":1`},
		{testKey, `{"channel":"a","data":"again","idempotency_key":"k"}`, 200, `"offset":1`},
	} {
		if status, answer := s.post(tc.key, tc.body); status != tc.status || !strings.Contains(answer, tc.why) {
			t.Errorf("%.60q: got %d %q, want %d with %q", tc.body, status, answer, tc.status, tc.why)
		}
	}
	s.publish("a", `"last"`)
	c.expect(`"data":[1,2]`)
	c.expect(`"data":"last"`)
}

func TestAnIdempotencyKeyBelongsToItsChannel(t *testing.T) {
	eachBroker(t, func(t *testing.T, flags []string) {
		s := spawn(t, flags...)
		c := s.login("ann", "chat", "chat_1", "chat.1")
		publish := func(channel, key, data string) {
			status, _ := s.post(testKey, fmt.Sprintf(`{"channel":%q,"idempotency_key":%q,"data":%q}`, channel, key, data))
			equal(t, status, http.StatusOK)
		}
		for _, m := range [][2]string{{"chat", "1_2"}, {"chat_1", "2"}, {"chat", "1.2"}, {"chat.1", "2"}, {"chat", "2"}} {
			publish(m[0], m[1], fmt.Sprint(m))
			publish(m[0], m[1], "a repeat")
			publish(m[0], "", "without a key")
			c.expect(fmt.Sprint(m))
			c.expect("without a key")
		}
	})
}

func TestAChannelCannotTakeTheRedisKeyOfAnother(t *testing.T) {
	eachBroker(t, func(t *testing.T, flags []string) {
		s := spawn(t, append(flags, "-public", "*")...)
		status, _ := s.post(testKey, `{"channel":"meta.news","data":1}`)
		c := s.login("ann", "news")
		s.publish("news", `"hello"`)
		c.expect("hello")
		if c.call("subscribe", `{"channel":"meta.news"}`); flags == nil {
			c.expect(`"subscribe":`)
			equal(t, status, http.StatusOK)
		} else {
			c.expect(`"code":102`)
			equal(t, status, http.StatusBadRequest)
		}
	})
}

func TestOnlyListedOriginsAreLetIn(t *testing.T) {
	s := spawn(t, "-origins", "https://a.test, https://b.test")
	for origin, want := range map[string]int{"https://b.test": 101, "http://" + s.addr: 101, "https://c.test": 403} {
		c, response, err := websocket.DefaultDialer.Dial(s.endpoint, http.Header{"Origin": {origin}})
		if err == nil {
			c.Close()
		}
		equal(t, fmt.Sprint(origin, response.StatusCode), fmt.Sprint(origin, want))
	}
	s.terminate() // A client that was refused must not be waited for.
	equal(t, s.wait(), nil)
}

func TestARenewedCertificateIsPickedUp(t *testing.T) {
	old, renewed := withTLS(t), withTLS(t)
	s, trustingRenewed := spawn(t, old...), trusting(renewed[1])
	c := s.login("ann", "a")
	handshake := func(config *tls.Config) error {
		tc, err := tls.Dial("tcp", s.addr, config)
		if err == nil {
			tc.Close()
		}
		return err
	}
	equal(t, os.Rename(renewed[1], old[1]), nil)
	equal(t, handshake(s.tls), nil) // The new certificate does not match the old key.
	equal(t, os.Rename(renewed[3], old[3]), nil)
	equal(t, handshake(trustingRenewed), nil)
	c.call("presence_stats", `{"channel":"a"}`)
	c.expect(`"num_clients":1`)
}
