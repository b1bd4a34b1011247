//go:build unix

package reactor_test

import (
	"bufio"
	"cmp"
	"compress/flate"
	"context"
	"crypto/sha1"
	"crypto/tls"
	"encoding/base64"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"net/url"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/reactor/reactor"
)

// testingClient turns the helpers round: a wsServer's open dials, and its wsClient plays the server.
var testingClient bool

func testClient(t *testing.T) {
	testingClient = true
	t.Cleanup(func() { testingClient = false })
}

func newRequest(url string) *http.Request { return must(http.NewRequest("GET", url, nil)) }

// answerDial dials, and answers with a good 101 that has more headers, and then with what follows.
func (s *wsServer) answerDial(headers, follows string) (*wsClient, *reactor.WebSocket, error) {
	ln := listen(s.t, "tcp")
	defer ln.Close()
	var ws *reactor.WebSocket
	dialled := async(func() (err error) {
		ws, err = s.r.NextLoop().DialWebSocket(newRequest("ws://"+ln.Addr().String()), s.watchedSetup, s.opts...)
		return err
	})
	p := accept(s.t, ln)
	c := &wsClient{peer: p, in: bufio.NewReader(p)}
	sum := sha1.Sum([]byte(must(http.ReadRequest(c.in)).Header.Get("Sec-WebSocket-Key") + "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"))
	c.send("HTTP/1.1 101 OK\r\nUpgrade: WebSocket\r\nConnection: upgrade\r\nSec-WebSocket-Accept: " +
		base64.StdEncoding.EncodeToString(sum[:]) + "\r\n" + headers + "\r\n" + follows)
	err := await(s.t, dialled)
	return c, ws, err
}

func (s *wsServer) openAsClient(offer string) (*wsClient, *reactor.WebSocket) {
	if offer != "" {
		offer += "; server_no_context_takeover\r\n"
	}
	c, ws, err := s.answerDial(offer, "")
	ok(s.t, err)
	return c, ws
}

func TestAClientBehavesAsAServerDoes(t *testing.T) {
	testClient(t)
	runAll(t, TestWebSocketConformance, TestTextThatIsNotUTF8IsAnErrorToWrite, TestACallbacksErrorBecomesACloseFrame,
		TestOnCloseTellsHowTheClientLeft, TestShutdownClosesAWebSocketWith1001UnlessItsHandlerChooses,
		TestPingsAreAnsweredDuringAPauseAndMessagesFollowInOrder, TestTheMessageLimitIsOneMiBAndMayPassTheInputLimit,
		TestCallsThatWouldBreakAWebSocketAreRefused, TestEachConnectionGetsAMessageInItsOwnProtocol)
}

func TestEachFrameOfAClientHasItsOwnMaskAndRawWritesAreRefused(t *testing.T) {
	testClient(t)
	var g, latest reactor.Group
	s, keys := serveWS(t, wsEcho, reactor.WithCompression()), make(map[string]bool)
	one, ws := s.open()
	other, otherWS := s.open(wsOffer)
	g.Add(ws.Conn())
	g.Add(otherWS.Conn())
	latest.AddLatest(ws.Conn())
	for name, write := range rawWrites(ws.Conn(), &g) {
		if _, err := write(textMessage("raw").AppendFrame(nil)); err == nil {
			t.Errorf("%s took a raw frame", name)
		}
	}
	for _, text := range []string{"", "short", prose(KiB), prose(100 * KiB)} {
		ok(t, cmp.Or(g.WriteMessage(textMessage(text)), ws.Write(textMessage(text)), latest.WriteMessage(textMessage(text))))
		for _, c := range []*wsClient{one, one, one, other} {
			equal(t, c.expectFrame(wsText, text).Deflated, c == other && len(text) >= KiB)
			keys[string(c.key)] = true
		}
	}
	equal(t, len(keys), 16)
}

func TestAClientThatIsItsOwnSinkIsReadThoughItIsBehindOnAGroup(t *testing.T) {
	testClient(t)
	heard := make(chan string, 1)
	c, ws := serveWS(t, reactor.WebSocketHandler{OnMessage: func(_ *reactor.WebSocket, m reactor.Message) error {
		heard <- string(m.Data)
		return nil
	}}).open()
	ws.Conn().ThrottleBy(ws.Conn())
	var g reactor.Group
	g.Add(ws.Conn())
	for range 100 {
		ok(t, cmp.Or(g.WriteMessage(reactor.Message{Data: noise(8 * KiB)}), g.WriteMessage(reactor.Message{Data: noise(100 * KiB)})))
	}
	eventually(t, "it is congested", ws.Conn().Congested)
	c.sendText("hello")
	equal(t, await(t, heard), "hello")
}

func TestAClientPingsASilentServerAndDropsIt(t *testing.T) {
	testClient(t)
	s := serveWS(t, wsEcho, reactor.WithHeartbeat(50*time.Millisecond))
	c, _ := s.open()
	c.expectFrame(wsPing, "")
	wantErr(t, s.closeErr(), reactor.ErrHeartbeat)
}

func TestFramesThatComeWithThe101OrBeforeAHangUpArrive(t *testing.T) {
	for _, secure := range []bool{false, true} {
		srv := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			nc, _, _ := http.NewResponseController(w).Hijack()
			defer nc.Close()
			sum := sha1.Sum([]byte(r.Header.Get("Sec-WebSocket-Key") + "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"))
			fmt.Fprintf(nc, "HTTP/1.1 101 OK\r\nUpgrade: websocket\r\nConnection: Upgrade\r\nSec-WebSocket-Accept: %s\r\n\r\n%s",
				base64.StdEncoding.EncodeToString(sum[:]), textMessage(prose(40*KiB)).AppendFrame(textMessage("first").AppendFrame(nil)))
		}))
		if srv.TLS = serverTLS(); secure {
			srv.StartTLS()
		} else {
			srv.Start()
		}
		heard := make(chan string, 2)
		s := newWSServer(t, newReactor(t), reactor.WebSocketHandler{OnMessage: func(_ *reactor.WebSocket, m reactor.Message) error {
			heard <- string(m.Data)
			return nil
		}}, nil)
		must(s.r.NextLoop().DialWebSocket(newRequest(srv.URL), s.watchedSetup, reactor.WithTLS(clientTLS())))
		equal(t, []string{await(t, heard), await(t, heard)}, []string{"first", prose(40 * KiB)})
		wantErr(t, s.closeErr(), io.ErrUnexpectedEOF)
		srv.Close()
	}
}

func TestAPingThatComesWithThe101IsAnsweredThoughSetupPauses(t *testing.T) {
	testClient(t)
	s := newWSServer(t, newReactor(t), wsEcho, nil)
	s.setup = func(ws *reactor.WebSocket) reactor.WebSocketHandler { ws.Conn().PauseRead(); return wsEcho }
	c, ws, err := s.answerDial("", masked(wsFin|wsText, "first")+masked(wsFin|wsPing, "early"))
	ok(t, err)
	c.expectFrame(wsPong, "early")
	ws.Conn().ResumeRead()
	c.expectFrame(wsText, "first")
}

func TestAClientMovesToItsLoopWithItsTLSSessionThoughItsConfigOffersHTTP2(t *testing.T) {
	s := newWSServer(t, newReactor(t), wsEcho, []reactor.SocketOption{reactor.WithCompression(), reactor.WithSubprotocols("v1", "v2")})
	seen := make(chan *http.Request, 1)
	srv := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { seen <- r; s.ServeHTTP(w, r) }))
	srv.Listener, srv.TLS = reactor.Adoptable(srv.Listener), serverTLS()
	srv.TLS.NextProtos = []string{"h2", "http/1.1"}
	srv.StartTLS()
	defer srv.Close()
	cfg, heard := clientTLS(), make(chan string, 1)
	cfg.NextProtos = []string{"h2", "http/1.1"}
	ctx, cancel := context.WithCancel(t.Context())
	req := newRequest("WSS://user:pass@" + srv.Listener.Addr().String() + "/path?q=1").WithContext(ctx)
	req.Header["x-own"] = []string{"header"}
	ws := must(s.r.NextLoop().DialWebSocket(req, func(*reactor.WebSocket) reactor.WebSocketHandler {
		return reactor.WebSocketHandler{OnMessage: func(_ *reactor.WebSocket, m reactor.Message) error { heard <- string(m.Data); return nil }}
	}, reactor.WithTLS(cfg), reactor.WithCompression(), reactor.WithSubprotocols("v3", "v2")))
	cancel()
	ok(t, ws.Write(textMessage(prose(MiB))))
	equal(t, await(t, heard), prose(MiB))
	atMost(t, ws.Conn().Stats().BytesOut, 100*KiB)

	got := await(t, seen)
	user, password, _ := got.BasicAuth()
	state, _ := ws.Conn().TLS()
	equal(t, []any{got.RequestURI, got.Header.Get("X-Own"), user, password, ws.Subprotocol(), state.Version, s.r.Stats().Bridged, len(req.Header)},
		[]any{"/path?q=1", "header", "user", "pass", "v2", uint16(tls.VersionTLS13), int64(0), 1})
	ok(t, ws.Close(4000, "done"))
	wantCloseCode(t, s.closeErr(), 4000)
}

func TestAClientTakesAnyValidAnswerAndRefusesTheRest(t *testing.T) {
	testClient(t)
	const extension = "Sec-WebSocket-Extensions: permessage-deflate"
	s := serveWS(t, wsEcho, reactor.WithCompression(), reactor.WithSubprotocols("chat"))
	for headers, refusal := range map[string]string{
		extension + "; server_no_context_takeover; client_no_context_takeover": "",
		extension + `; server_no_context_takeover; server_max_window_bits="9"`: "",
		extension:                                "",
		"Sec-WebSocket-Protocol: chat":           "",
		extension + "; client_max_window_bits=9": "extension",
		extension + "; unknown":                  "extension",
		extension + ", permessage-deflate":       "extension",
		"Sec-WebSocket-Extensions: other":        "extension",
		"Sec-WebSocket-Protocol: other":          "subprotocol",
		"Sec-WebSocket-Protocol: chat, chat":     "subprotocol",
		"Sec-WebSocket-Accept: again":            "Sec-WebSocket-Accept",
	} {
		if c, _, err := s.answerDial(headers+"\r\n", ""); refusal == "" {
			ok(t, err)
			c.echoes()
		} else {
			wantErrText(t, err, refusal)
			wantErr(t, errOf(c.in.ReadByte()), io.EOF)
		}
	}
	_, _, err := serveWS(t, wsEcho).answerDial(extension+"\r\n", "")
	wantErrText(t, err, "not offered")
	equal(t, len(s.closed), 0)
}

func TestAClientFollowsAServerThatKeepsItsContext(t *testing.T) {
	testClient(t)
	c, _, err := serveWS(t, wsEcho, reactor.WithCompression()).answerDial(wsOffer+"\r\n", "")
	ok(t, err)
	var stream strings.Builder
	w := must(flate.NewWriter(&stream, flate.BestCompression))
	for _, size := range []int{KiB, KiB, 20 * KiB, 20 * KiB, 100, 50 * KiB, 40 * KiB} {
		stream.Reset()
		w.Write(noise(size))
		w.Flush()
		c.send(masked(wsFin|wsDeflated|wsBinary, strings.TrimSuffix(stream.String(), wsTail)))
		c.expectFrame(wsBinary, string(noise(size)))
	}
}

func TestAFailedDialSaysWhyAndShowsNoSecret(t *testing.T) {
	l, setup := newLoop(t), func(*reactor.WebSocket) reactor.WebSocketHandler { t.Error("setup ran"); return wsEcho }
	secret := func(addr net.Addr) *http.Request {
		return newRequest("ws://user:hunter2@" + addr.String() + "/?token=hunter3")
	}
	srv := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Location", "/elsewhere")
		http.Error(w, r.RequestURI+prose(2*KiB), http.StatusFound)
	}))
	defer srv.Close()
	_, refused := l.DialWebSocket(secret(srv.Listener.Addr()), setup)
	answer := wantErrType[*reactor.HandshakeError](t, refused)
	equal(t, []any{answer.StatusCode, answer.Header.Get("Location"), len(answer.Body)}, []any{302, "/elsewhere", KiB})

	_, echoed := l.DialWebSocket(secret(serve(t, echoHandler).Addr()), setup)
	wantErrText(t, echoed, "malformed HTTP")
	silent := listen(t, "tcp")
	_, late := l.DialWebSocket(secret(silent.Addr()), setup, reactor.WithOpenTimeout(20*time.Millisecond))
	wantErr(t, late, reactor.ErrOpenTimeout)
	_, _, repeated := serveWS(t, wsEcho, reactor.WithSubprotocols("chat", "hunter4")).answerDial("Sec-WebSocket-Protocol: chat, hunter4\r\n", "")
	wantErrText(t, errOf(l.DialWebSocket(newRequest("ws://"+freeAddress(t, "tcp")+"/?1"), setup)), "127.0.0.1")
	for _, err := range []error{refused, echoed, late, repeated} {
		if strings.Contains(err.Error(), "hunter") {
			t.Errorf("%q shows a secret", err)
		}
	}

	ended, cancel := context.WithCancel(t.Context())
	cancel()
	wantErr(t, errOf(l.DialWebSocket(secret(silent.Addr()).WithContext(ended), setup)), context.Canceled)
	wantErrText(t, errOf(l.DialWebSocket(newRequest("ftp://127.0.0.1/"), setup)), "scheme")
	wantErrText(t, errOf(l.DialWebSocket(nil, setup)), "nil")
	wantErrText(t, errOf(l.DialWebSocket(secret(silent.Addr()), setup, reactor.WithOrigins("*"))), "WithOrigins")
	onLoop(t, l, func() { wantErrText(t, errOf(l.DialWebSocket(secret(silent.Addr()), setup)), "on a loop") })

	silent = listen(t, "tcp")
	cut := async(func() error { return errOf(l.DialWebSocket(secret(silent.Addr()), setup)) })
	accept(t, silent)
	l.Quit()
	wantErr(t, await(t, cut), net.ErrClosed)
}

func TestConnectWebSocketAsksForAFreshRequestEachTime(t *testing.T) {
	var logged logBuffer
	var attempts atomic.Int64
	s := newWSServer(t, newReactor(t, logged.option()), wsEcho, nil)
	srv := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.FormValue("token") == "hunter2" {
			w.WriteHeader(http.StatusUnauthorized)
		} else {
			s.ServeHTTP(w, r)
		}
	}))
	defer srv.Close()
	heard := make(chan string, 1)
	k := must(s.r.NextLoop().ConnectWebSocket(func(ctx context.Context) (*http.Request, error) {
		if attempts.Add(1) == 1 {
			return http.NewRequestWithContext(ctx, "GET", "ws://user:hunter/@127.0.0.1/?token=hunter", nil)
		}
		return http.NewRequestWithContext(ctx, "GET", fmt.Sprint(srv.URL, "/?token=hunter", attempts.Load()), nil)
	}, func(ws *reactor.WebSocket) reactor.WebSocketHandler {
		ws.Write(textMessage(fmt.Sprint("attempt ", attempts.Load())))
		return reactor.WebSocketHandler{OnMessage: func(_ *reactor.WebSocket, m reactor.Message) error { heard <- string(m.Data); return nil }}
	}, reactor.WithReconnectDelay(time.Millisecond, time.Millisecond)))
	equal(t, await(t, heard), "attempt 3")
	ok(t, await(t, s.opened).Close(1012, ""))
	wantCloseCode(t, s.closeErr(), 1012)
	equal(t, await(t, heard), "attempt 4")
	ok(t, must(k.Wait(t.Context())).WriteMessage(textMessage("through the Connector")))
	equal(t, await(t, heard), "through the Connector")
	ok(t, cmp.Or(k.Close(), s.closeErr()))

	contains(t, logged.String(), "401")
	equal(t, []int{strings.Count(logged.String(), "level=WARN"), strings.Count(logged.String(), "hunter")}, []int{3, 0})
}

func TestConnectWebSocketLogsTheErrorsThatNoCallbackGets(t *testing.T) {
	var logged logBuffer
	var attempts atomic.Int64
	s := newWSServer(t, newReactor(t, logged.option()), wsEcho, nil)
	srv := httptest.NewServer(s)
	defer srv.Close()
	k := must(s.r.NextLoop().ConnectWebSocket(func(context.Context) (*http.Request, error) {
		if attempts.Add(1) == 1 { // This is what a client gives whose transport first fetches a token.
			return nil, &url.Error{Op: "Get", URL: "/ticket", Err: &url.Error{Op: "Post", URL: "/token?secret=hunter2", Err: io.ErrNoProgress}}
		}
		return newRequest(srv.URL), nil
	}, func(*reactor.WebSocket) reactor.WebSocketHandler { return reactor.WebSocketHandler{} }, reactor.WithReconnectDelay(time.Millisecond, time.Millisecond)))
	defer k.Close()
	ok(t, await(t, s.opened).Write(reactor.Message{Data: noise(MiB + 1)}))
	await(t, s.opened)
	eventually(t, "the close is logged", func() bool { return strings.Contains(logged.String(), "code 1009") })
	contains(t, logged.String(), io.ErrNoProgress.Error())
	equal(t, strings.Count(logged.String(), "hunter"), 0)
}

func TestClosingAConnectorEndsItsHandshake(t *testing.T) {
	silent := listen(t, "tcp")
	k := must(newLoop(t).ConnectWebSocket(func(context.Context) (*http.Request, error) { return newRequest("ws://" + silent.Addr().String()), nil },
		func(*reactor.WebSocket) reactor.WebSocketHandler { return wsEcho }, reactor.WithOpenTimeout(0)))
	p := accept(t, silent)
	must(http.ReadRequest(bufio.NewReader(p)))
	ok(t, k.Close())
	p.expectRest(nil)
}
