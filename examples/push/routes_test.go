//go:build unix

package main

import (
	"bufio"
	"fmt"
	"net"
	"net/http"
	"strings"
	"testing"

	coder "github.com/coder/websocket"
	gorilla "github.com/gorilla/websocket"
)

func TestMessagesReachTheWholeTopicAndNoOther(t *testing.T) {
	eachScheme(t, func(t *testing.T, flags []string) {
		s, largest := start(t, flags...), strings.Repeat("é", maxMessage/2)
		a, other := s.subscribe("a"), s.subscribe("other")
		b, _, err := coder.Dial(t.Context(), s.url+"/ws?topic=a", &coder.DialOptions{
			HTTPClient: &http.Client{Transport: &http.Transport{TLSClientConfig: s.tls}},
		})
		equal(t, err, nil)
		defer b.CloseNow()
		b.SetReadLimit(maxMessage)
		bothGet := func(kind int, message string) {
			t.Helper()
			a.expect(kind, message)
			gotKind, got, err := b.Read(t.Context())
			equal(t, fmt.Sprint(int(gotKind), string(got), err), fmt.Sprint(kind, message, nil))
		}
		for _, message := range []string{"", "hello", strings.Repeat("x", 126), largest} {
			for _, kind := range []int{gorilla.TextMessage, gorilla.BinaryMessage} {
				equal(t, a.WriteMessage(kind, []byte(message)), nil) // It sends a large one in fragments.
				bothGet(kind, message)
				equal(t, b.Write(t.Context(), coder.MessageType(kind), []byte(message)), nil)
				bothGet(kind, message)
			}
			s.publish("a", message)
			bothGet(gorilla.TextMessage, message)
			equal(t, s.status("POST", "/publish?topic=a", message), http.StatusNoContent)
			bothGet(gorilla.BinaryMessage, message)
		}
		equal(t, b.Close(coder.StatusNormalClosure, "done"), nil)
		s.publish("other", "the first")
		other.expect(gorilla.TextMessage, "the first")

		response, body := s.ask("GET", "/healthz", "")
		equal(t, body, "ok\n")
		equal(t, response.ProtoMajor, 1+len(flags)/4)
	})
}

func TestASubscriberIsInByTheEndOfItsUpgradeAndHasNoGoroutine(t *testing.T) {
	eachScheme(t, func(t *testing.T, flags []string) {
		s := start(t, flags...)
		s.publish("nobody", "hello")
		before := s.figures().Goroutines
		var all []subscriber
		for i := range 100 {
			all = append(all, s.subscribe(fmt.Sprint(i)))
			s.publish(fmt.Sprint(i), "at once")
			all[i].expect(gorilla.TextMessage, "at once")
		}
		becomes(t, func() int { return max(s.figures().Goroutines, before+5) }, before+5)
		equal(t, s.figures().Topics, 100)
		for _, c := range all {
			c.Close()
		}
		becomes(t, func() int { return s.figures().Topics }, 0)
	})
}

// upgrade is the headers that ask for a WebSocket.
var upgrade = []string{"Connection", "Upgrade", "Upgrade", "websocket", "Sec-WebSocket-Version", "13", "Sec-WebSocket-Key", "AAAAAAAAAAAAAAAAAAAAAA=="}

func TestABadRequestIsToldWhy(t *testing.T) {
	s := start(t, "-token", "secret")
	with := func(headers []string, more ...string) []string {
		return append(headers[:len(headers):len(headers)], more...)
	}
	token := []string{"Authorization", "Bearer secret"}
	for _, tc := range []struct {
		request, body string
		headers       []string
		status        int
		why           string
	}{
		{"GET /ws", "", upgrade, 400, "topic"},
		{"GET /ws?topic=" + strings.Repeat("x", maxTopic+1), "", upgrade, 400, "topic"},
		{"GET /ws?topic=a", "", nil, 400, "upgrade"},
		{"GET /ws?topic=a", "", with(upgrade, "Sec-WebSocket-Version", "8"), 426, "Version"},
		{"GET /ws?topic=a", "", with(upgrade, "Sec-WebSocket-Key", "short"), 400, "Key"},
		{"GET /ws?topic=a", "", with(upgrade, "Origin", "http://other.test"), 403, "Origin"},
		{"GET /ws?topic=a", "", with(upgrade, "Origin", "null"), 403, "Origin"},
		{"GET /ws?topic=a", "", with(upgrade, "Sec-WebSocket-Key", strings.Repeat("!", 24)), 400, "base64"},
		{"GET /events", "", nil, 400, "topic"},
		{"GET /events?topic=" + strings.Repeat("x", maxTopic+1), "", nil, 400, "topic"},
		{"GET /events?topic=a", "", []string{"Origin", "http://other.test"}, 403, "Origin"},
		{"HEAD /events?topic=a", "", nil, 405, ""},
		{"POST /events?topic=a", "", token, 405, "Method"},
		{"GET /healthz", "", []string{"Large", strings.Repeat("x", 32<<10)}, 431, "Large"},
		{"POST /ws?topic=a", "", upgrade, 405, "Method"},
		{"GET /publish?topic=a", "", token, 405, "Method"},
		{"POST /publish?topic=a", "", nil, 401, "Bearer"},
		{"POST /publish?topic=a", "", []string{"Authorization", "Bearer secre"}, 401, "Bearer"},
		{"POST /publish?topic=a", "", with(token, "Origin", "http://other.test"), 403, "Origin"},
		{"POST /publish", "", token, 400, "topic"},
		{"POST /publish?topic=a", "\xff", with(token, "Content-Type", "text/plain"), 400, "UTF-8"},
		{"POST /publish?topic=a", strings.Repeat("x", maxMessage+1), token, 413, "bytes"},
		{"POST /publish?topic=a", "good", with(token, "Origin", s.url), 204, ""},
		{"GET /debug/vars", "", nil, 404, "not found"},
	} {
		method, path, _ := strings.Cut(tc.request, " ")
		if response, body := s.ask(method, path, tc.body, tc.headers...); response.StatusCode != tc.status || !strings.Contains(body, tc.why) {
			t.Errorf("%.40s %v: got %d %q, want %d with %q", tc.request, tc.headers, response.StatusCode, body, tc.status, tc.why)
		}
	}
	becomes(t, func() int { return s.figures().Topics }, 0)
	equal(t, must(s.client.Head(strings.Replace(s.debug, "vars", "pprof/", 1))).StatusCode, http.StatusOK)

	response, body := start(t, withTLS(t)...).ask("GET", "/ws?topic=a", "")
	equal(t, fmt.Sprintf("%s %d %s", response.Proto, response.StatusCode, body), "HTTP/2.0 400 a WebSocket needs HTTP/1.1\n")
}

func TestASubscriberThatLagsIsDroppedAlone(t *testing.T) {
	for _, flags := range [][]string{nil, {"-memory", "1"}} {
		s, message := start(t, flags...), strings.Repeat("x", 100_000)
		s.subscribe("a")
		reader := s.subscribe("a")
		for i := 0; s.figures().Reactor.ClosedLimit == 0; i++ {
			if i*len(message) > 3*maxLag {
				t.Fatalf("the subscriber is still there after %d messages", i)
			}
			s.publish("a", fmt.Sprint(i, message))
			reader.expect(gorilla.TextMessage, fmt.Sprint(i, message))
		}
		s.publish("a", "still here")
		reader.expect(gorilla.TextMessage, "still here")
	}
}

func TestUploadsThatStallHoldUpNoOtherPublisher(t *testing.T) {
	const many = maxBodies/maxMessage + 8
	for name, begun := range map[string]string{
		"chunked":    "Transfer-Encoding: chunked\r\n\r\n",
		"announced":  fmt.Sprintf("Content-Length: %d\r\n\r\n", maxMessage),
		"part given": fmt.Sprintf("Content-Length: %d\r\n\r\n%s", maxMessage, strings.Repeat("x", smallBody+1)),
	} {
		t.Run(name, func(t *testing.T) {
			s := start(t)
			s.client.Timeout = requestTimeout / 2
			c := s.subscribe("a")
			for range many {
				nc := must(net.Dial("tcp", s.addr))
				defer nc.Close()
				fmt.Fprint(nc, "POST /publish?topic=a HTTP/1.1\r\nHost: x\r\nExpect: 100-continue\r\n", begun)
				equal(t, must(http.ReadResponse(bufio.NewReader(nc), nil)).StatusCode, http.StatusContinue)
			}
			for _, message := range []string{"small", strings.Repeat("x", maxMessage)} {
				s.publish("a", message)
				c.expect(gorilla.TextMessage, message)
			}
		})
	}
}

func TestMoreLargeUploadsThanFitTakeTurns(t *testing.T) {
	eachScheme(t, func(t *testing.T, flags []string) {
		const many = 2 * maxBodies / maxMessage
		s, large, statuses := start(t, flags...), strings.Repeat("x", maxMessage), make(chan int)
		s.publish("a", "HTTP/2 shares this connection")
		for range many {
			go func() { statuses <- s.status("POST", "/publish?topic=a", large) }()
		}
		for range many {
			equal(t, <-statuses, http.StatusNoContent)
		}
	})
}
