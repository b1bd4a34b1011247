//go:build unix

package reactor_test

import (
	"bufio"
	"encoding/base64"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"runtime"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/reactor/reactor"
	"golang.org/x/sys/unix"
)

// answers checks the status for a request, and that only a 101 leads to a WebSocket.
func (s *wsServer) answers(status int, changes ...string) *wsClient {
	s.t.Helper()
	c := s.ask(wsRequest(changes...))
	if c.response.StatusCode != status {
		s.t.Fatalf("%q: got status %d, want %d", changes, c.response.StatusCode, status)
	}
	if status == http.StatusSwitchingProtocols {
		await(s.t, s.opened)
		c.echoes()
		return c
	}
	wantErrText(s.t, await(s.t, s.refused), "reactor: Upgrade: ")
	atLeast(s.t, len(must(io.ReadAll(c.response.Body))), 10)
	return c
}

func TestUpgradeChecksTheRequest(t *testing.T) {
	s := serveWS(t, wsEcho)
	key := func(n int) string { return "Sec-WebSocket-Key: " + base64.StdEncoding.EncodeToString(noise(n)) }
	for status, requests := range map[int][][]string{
		101: {
			{key(16)}, {"Upgrade: WebSocket", "Connection: keep-alive,\tUPGRADE"}, {"Content-Length: 0"},
			{"Upgrade: websocket, websocket"}, {"Upgrade: websocket, foo/2"}, {"Upgrade: foo/2", "Upgrade: ,websocket"},
			{"Connection: keep-alive", "Connection: upgrade"},
		},
		400: {
			{"GET / HTTP/1.0"}, {"Upgrade"}, {"Upgrade: websockets"}, {"Upgrade: websoc\u212aet"}, {"Connection"}, {"Connection: keep-alive"},
			{"Sec-WebSocket-Key"}, {key(15)}, {key(17)}, {key(18)}, {key(16), key(16)}, {"Sec-WebSocket-Key: " + strings.Repeat("!", 24)},
		},
		405: {{"POST / HTTP/1.1"}},
		426: {{"Sec-WebSocket-Version"}, {"Sec-WebSocket-Version: 8"}, {"Sec-WebSocket-Version: 130"}},
	} {
		for _, changes := range requests {
			s.answers(status, changes...)
		}
	}
	equal(t, s.answers(426, "Sec-WebSocket-Version: 8").response.Header.Get("Sec-WebSocket-Version"), "13")
	equal(t, s.answers(405, "PUT / HTTP/1.1").response.Header.Get("Allow"), "GET")
	equal(t, s.ask(wsRequest("Content-Length: 2")+"hi").response.StatusCode, 400)
}

func TestTheResponseHasTheUsersHeadersButNotInPlaceOfItsOwn(t *testing.T) {
	s := newWSServer(t, newReactor(t), wsEcho, nil)
	s.before = func(w http.ResponseWriter) {
		w.Header()["Set-Cookie"] = []string{"a=1", "b=2\r\nInjected: yes"}
		for _, name := range []string{"Upgrade", "Content-Length", "Sec-WebSocket-Accept", "Sec-WebSocket-Extensions", "Sec-WebSocket-Protocol"} {
			w.Header().Set(name, "7")
		}
	}
	equal(t, s.listen(false).answers(101).response.Header, http.Header{
		"Upgrade": {"websocket"}, "Connection": {"Upgrade"}, "Set-Cookie": {"a=1", "b=2  Injected: yes"},
		"Sec-Websocket-Accept": {"s3pPLMBiTxaQ9kYGzzhZRbK+xOo="}, // from the example in RFC 6455
	})
}

func TestOnlyTheOwnOriginAndThoseListedAreLetIn(t *testing.T) {
	eachScheme(t, func(t *testing.T, secure bool) {
		listed := reactor.WithOrigins("https://Pages.test:443", "http://localhost:3000", "capacitor://localhost", "https://*.Sites.test")
		s := newWSServer(t, newReactor(t), wsEcho, []reactor.SocketOption{listed}).listen(secure)
		unlessTLS := map[bool]int{false: 101, true: 403}[secure]
		for _, tc := range []struct {
			host, origin string
			status       int
		}{
			{"app.test", "https://app.test", 101},
			{"app.test:443", "https://app.test", 101},
			{"app.test", "https://APP.test:443", 101},
			{"app.test", "wss://app.test", 101},
			{"[::1]:8443", "https://[::1]:8443", 101},
			{"app.test", "http://app.test", unlessTLS},
			{"app.test:80", "ws://app.test", unlessTLS},
			{"app.test:8443", "http://app.test:8443", unlessTLS},
			{"app.test:443", "http://app.test", 403},
			{"app.test", "https://app.test:8443", 403},
			{"app.test", "https://app.test.other.test", 403},
			{"app.test", "https://app.test@other.test", 403},
			{"app.test", "https://other.test/app.test", 403},
			{"app.test", "ftp://app.test", 403},
			{"app.test", "app.test", 403},
			{"app.test", "null", 403},
			{"app.test", "", 403},
			{"backend.test:7000", "https://pages.test", 101}, // A proxy has rewritten Host.
			{"backend.test:7000", "http://pages.test", 403},
			{"app.test", "https://a.sites.test", 101},
			{"app.test", "https://A.b.sites.test:443", 101},
			{"app.test", "https://sites.test", 403},
			{"app.test", "https://.sites.test", 403},
			{"app.test", "https://websites.test", 403},
			{"app.test", "https://a.sites.test.other.test", 403},
			{"app.test", "https://a.sites.test:8443", 403},
			{"app.test", "http://a.sites.test", 403},
			{"backend.test:7000", "http://localhost:3000", 101},
			{"backend.test:7000", "http://localhost:3001", 403},
			{"backend.test:7000", "capacitor://localhost", 101},
		} {
			s.answers(tc.status, "Host: "+tc.host, "Origin: "+tc.origin)
		}
		s.answers(403, "Origin: https://app.test", "Origin: https://other.test")
	})
	serveWS(t, wsEcho).answers(403, "Host: backend.test:7000", "Origin: https://pages.test")
	serveWS(t, wsEcho, reactor.WithOrigins("*")).answers(101, "Origin: null")
}

func TestTheServersFirstSubprotocolThatIsOfferedIsChosen(t *testing.T) {
	s := newWSServer(t, newReactor(t), wsEcho, []reactor.SocketOption{reactor.WithSubprotocols("v2", "v1")})
	s.before = func(w http.ResponseWriter) { w.Header().Set("Sec-WebSocket-Protocol", "own") }
	s.listen(false)
	for offers, want := range map[string]string{"v1, v2": "v2", "x,v1": "v1", "x\nv1": "v1", "own": "own", "V1, v11": "", "": ""} {
		var lines []string
		for offer := range strings.SplitSeq(offers, "\n") {
			lines = append(lines, "Sec-WebSocket-Protocol: "+offer)
		}
		c, ws := s.open(lines...)
		equal(t, []string{ws.Subprotocol(), c.response.Header.Get("Sec-WebSocket-Protocol")}, []string{want, want})
	}
}

func TestAnOfferOfCompressionIsMetOrDeclined(t *testing.T) {
	const name = "permessage-deflate"
	const agreed = name + "; server_no_context_takeover; client_no_context_takeover"
	s := serveWS(t, wsEcho, reactor.WithCompression())
	for offer, want := range map[string]string{
		name:                                     agreed,
		name + "; client_max_window_bits":        agreed,
		name + ` ; client_max_window_bits = "9"`: agreed,
		name + "; server_no_context_takeover; client_no_context_takeover": agreed,
		name + "; server_max_window_bits=15":                              agreed + "; server_max_window_bits=15",
		"x-other, " + name + "; server_max_window_bits=9, " + name:        agreed,
		name + "; server_max_window_bits=14":                              "",
		name + "; server_max_window_bits":                                 "",
		name + "; client_max_window_bits=7":                               "",
		name + "; client_max_window_bits=015":                             "",
		name + "; client_max_window_bits; client_max_window_bits":         "",
		name + "; server_no_context_takeover=1":                           "",
		name + "; unknown":                                                "",
		`other; note="a, ` + name + `, b"`:                                "",
		`other; note="a\", ` + name + `, b"`:                              "",
		`other; note="a,b", ` + name:                                      agreed,
		"x-webkit-deflate-frame":                                          "",
	} {
		c, _ := s.open("Sec-WebSocket-Extensions: " + offer)
		equal(t, offer+": "+c.response.Header.Get("Sec-WebSocket-Extensions"), offer+": "+want)
		c.sendText(prose(KiB))
		equal(t, c.expectFrame(wsText, prose(KiB)).Deflated, want != "")
	}
	c, _ := serveWS(t, wsEcho).open(wsOffer)
	equal(t, c.response.Header.Get("Sec-WebSocket-Extensions"), "")
}

func TestABadOptionOfUpgradeIsNamedAndTheClientGets500(t *testing.T) {
	for name, opts := range map[string][]reactor.SocketOption{
		"WithOrigins":       {reactor.WithOrigins("app.test"), reactor.WithOrigins("https://a*.test"), reactor.WithOrigins("https://*"), reactor.WithOrigins("https://*.*.test"), reactor.WithOrigins("https://app.test/path")},
		"WithSubprotocols":  {reactor.WithSubprotocols(""), reactor.WithSubprotocols("a, b"), reactor.WithSubprotocols("a\r\nb")},
		"WithPublishRate":   {reactor.WithPublishRate(-1)},
		"WithHeartbeat":     {reactor.WithHeartbeat(-1)},
		"WithMessageLimit":  {reactor.WithMessageLimit(0), reactor.WithMessageLimit(1<<30 + 1)},
		"WithOutputLimit":   {reactor.WithOutputLimit(0)},
		"WithMaxConns":      {reactor.WithMaxConns(1)},
		"WithTLS":           {reactor.WithTLS(serverTLS())},
		"WithProxyProtocol": {reactor.WithProxyProtocol(netip.MustParsePrefix("127.0.0.0/8"))},
	} {
		for _, opt := range opts {
			s := newWSServer(t, newReactor(t, onLog(func() {})), wsEcho, []reactor.SocketOption{opt}).listen(false)
			equal(t, s.ask(wsRequest()).response.StatusCode, 500)
			wantErrText(t, await(t, s.refused), name)
		}
	}
	wantErrText(t, errOf(newReactor(t).Listen("tcp", loopback, use(echoHandler), reactor.WithCompression())), "WithCompression")
}

func TestARefusalIsAnsweredAndCountedAndA500IsLogged(t *testing.T) {
	var logged logBuffer
	s := newWSServer(t, newReactor(t, logged.option()), wsEcho, nil).listen(false)
	s.answers(400, "Upgrade")
	s.answers(403, "Origin: https://other.test")
	equal(t, logged.String(), "")

	request := must(http.ReadRequest(bufio.NewReader(strings.NewReader(wsRequest()))))
	for range 10 {
		cannotHijack := httptest.NewRecorder()
		s.ServeHTTP(cannotHijack, request)
		wantErr(t, await(t, s.refused), http.ErrNotSupported)
		equal(t, cannotHijack.Code, 500)
	}
	wantErrText(t, errOf(s.r.NextLoop().Upgrade(httptest.NewRecorder(), request, nil)), "nil setup")
	ok(t, shutdown(s.r))
	s.answers(503)

	equal(t, s.r.Stats().Refused, 14)
	equal(t, strings.Count(logged.String(), "level=ERROR"), 1)
	contains(t, logged.String(), http.ErrNotSupported.Error())
	equal(t, len(s.closed), 0)
}

// A statusHolder is middleware that passes a status on only when the handler has returned, as
// compressing middleware does.
type statusHolder struct {
	http.ResponseWriter
	status int
}

func (w *statusHolder) WriteHeader(status int)      { w.status = status }
func (w *statusHolder) Unwrap() http.ResponseWriter { return w.ResponseWriter }

// A statusRecorder only notes a status, as gin's writer does.
type statusRecorder struct{ statusHolder }

func (*statusRecorder) WriteHeaderNow() {}

func TestMiddlewareNeitherHoldsThe101BackNorMakesNetHTTPLog(t *testing.T) {
	var logged logBuffer
	s, ln, recorded := newWSServer(t, newReactor(t), wsEcho, nil), listen(t, "tcp"), make(chan int, 1)
	s.connect = func() peer { return dial(t, ln.Addr()) }
	srv := &http.Server{ErrorLog: log.New(&logged, "", 0), Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		recorder := &statusRecorder{statusHolder{ResponseWriter: w}}
		if r.URL.Path == "/recorded" {
			s.ServeHTTP(recorder, r)
		} else if s.ServeHTTP(&recorder.statusHolder, r); recorder.status != 0 {
			w.WriteHeader(recorder.status)
		}
		recorded <- recorder.status
	})}
	go srv.Serve(ln)
	defer srv.Close()
	s.answers(101)
	await(t, recorded)
	s.answers(101, "GET /recorded HTTP/1.1")
	equal(t, await(t, recorded), 101)
	equal(t, logged.String(), "")
}

func TestTheResponseLeavesAfterSetupAndAheadOfAllThatWasWritten(t *testing.T) {
	eachScheme(t, func(t *testing.T, secure bool) {
		s := newWSServer(t, newReactor(t), wsEcho, nil)
		s.setup = func(ws *reactor.WebSocket) reactor.WebSocketHandler {
			ws.Write(textMessage(prose(MiB))) // A write of this size normally leaves at once.
			equal(t, ws.Conn().Stats().BytesOut, 0)
			return wsEcho
		}
		s.listen(secure)
		p := s.connect()
		p.send(wsRequest() + masked(wsFin|wsText, "with the request"))

		c := &wsClient{peer: p, in: bufio.NewReader(p)}
		equal(t, must(http.ReadResponse(c.in, nil)).StatusCode, 101)
		for _, want := range []string{prose(MiB), "with the request"} {
			c.expectFrame(wsText, want)
		}
	})
}

// A framework reuses its context for another request as soon as the handler has returned.
func TestSetupHasReturnedWhenUpgradeReturns(t *testing.T) {
	r, ln := newReactor(t), listen(t, "tcp")
	srv := &http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		user := req.Header.Get("User")
		r.NextLoop().Upgrade(w, req, func(ws *reactor.WebSocket) reactor.WebSocketHandler {
			ws.Write(textMessage(user))
			return wsEcho
		})
		user = "the next user"
	})}
	go srv.Serve(ln)
	defer srv.Close()
	s := &wsServer{t: t, connect: func() peer { return dial(t, ln.Addr()) }}
	for i := range 100 {
		s.ask(wsRequest(fmt.Sprint("User: ", i))).expectFrame(wsText, fmt.Sprint(i))
	}

	request := must(http.ReadRequest(bufio.NewReader(strings.NewReader(wsRequest()))))
	var err error
	onLoop(t, r.BaseLoop(), func() {
		_, err = r.BaseLoop().Upgrade(httptest.NewRecorder(), request, func(*reactor.WebSocket) reactor.WebSocketHandler { return wsEcho })
	})
	wantErrText(t, err, "on a loop")
}

func TestSetupMayCloseOrPanic(t *testing.T) {
	s := newWSServer(t, newReactor(t, onLog(func() {})), wsEcho, []reactor.SocketOption{reactor.WithSubprotocols("panic")})
	s.setup = func(ws *reactor.WebSocket) reactor.WebSocketHandler {
		if ws.Subprotocol() != "" {
			panic(errBoom)
		}
		ws.Close(4001, "log in first")
		return wsEcho
	}
	p := s.listen(false).connect()
	p.send(wsRequest("Sec-WebSocket-Protocol: panic"))
	p.expectReset()
	c, _ := s.open()
	equal(t, c.expectClose(4001), "log in first")
}

func TestUpgradeTakesTheOptionsOfAdopt(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := serveWSInBubble(t, wsEcho, reactor.WithInput([]byte(masked(wsFin|wsText, "first"))), reactor.WithReadTimeout(50*time.Millisecond))
		c := s.ask(wsRequest() + masked(wsFin|wsText, "second"))
		c.expectFrame(wsText, "first")
		c.expectFrame(wsText, "second")
		wantErr(t, s.closeErr(), reactor.ErrReadTimeout)
	})
}

const notSentLowWater = 25 // Linux's TCP_NOTSENT_LOWAT

// needUnsentLimit skips the test unless c, which has an unsent limit, shows it.
func needUnsentLimit(t *testing.T, c *reactor.Conn) {
	if n, err := unix.GetsockoptInt(descriptor(t, c), unix.IPPROTO_TCP, notSentLowWater); runtime.GOOS != "linux" || err != nil || n == 0 {
		t.Skip("the kernel does not keep Linux's TCP_NOTSENT_LOWAT:", err)
	}
}

func TestAWebSocketLimitsWhatWaitsInItsSocket(t *testing.T) {
	_, ws := serveWS(t, wsEcho, reactor.WithUnsentLimit(MiB)).open()
	needUnsentLimit(t, ws.Conn())
	equal(t, option(t, ws.Conn(), unix.IPPROTO_TCP, notSentLowWater), MiB)
	_, ws = serveWS(t, wsEcho).open()
	equal(t, option(t, ws.Conn(), unix.IPPROTO_TCP, notSentLowWater), 64*KiB)
}

func TestAWebSocketThroughListenerKeepsTheProxysAddresses(t *testing.T) {
	s := newWSServer(t, newReactor(t), wsEcho, nil)
	ln := must(s.r.Listener(listen(t, "tcp"), reactor.WithTLS(serverTLS()), reactor.WithProxyProtocol(netip.MustParsePrefix("127.0.0.0/8"))))
	s.serve(ln).connect = func() peer {
		p := dial(t, ln.Addr())
		p.send("PROXY TCP4 192.0.2.1 192.0.2.2 5000 443\r\n")
		return p.secure(clientTLS())
	}
	c, ws := s.open()
	c.echoes()
	equal(t, ws.Conn().RemoteAddr().(*net.TCPAddr).String(), "192.0.2.1:5000")
	s.answers(403, "Origin: http://app.test")
}
