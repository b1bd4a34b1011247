//go:build unix

package reactor_test

import (
	"bufio"
	"bytes"
	"compress/flate"
	"crypto/subtle"
	"crypto/tls"
	"encoding/binary"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/reactor/reactor"
)

// The first byte of a frame, from RFC 6455.
const (
	wsContinue, wsText, wsBinary = 0, 1, 2
	wsClose, wsPing, wsPong      = 8, 9, 10
	wsFin, wsDeflated            = 0x80, 0x40
)

const (
	wsOffer = "Sec-WebSocket-Extensions: permessage-deflate"
	wsTail  = "\x00\x00\xff\xff" // what RFC 7692 leaves off a compressed message
)

func textMessage(s string) reactor.Message { return reactor.Message{Data: []byte(s), Text: true} }

var wsEcho = reactor.WebSocketHandler{OnMessage: (*reactor.WebSocket).Write}

// A wsServer is net/http with a handler that upgrades every request.
type wsServer struct {
	t       *testing.T
	r       *reactor.Reactor
	connect func() peer
	before  func(http.ResponseWriter) // runs ahead of Upgrade
	setup   func(*reactor.WebSocket) reactor.WebSocketHandler
	opts    []reactor.SocketOption
	opened  chan *reactor.WebSocket
	refused chan error
	closed  chan error
}

// newWSServer puts the heartbeat off for an hour, so that a slow machine sees no stray ping.
func newWSServer(t *testing.T, r *reactor.Reactor, h reactor.WebSocketHandler, opts []reactor.SocketOption) *wsServer {
	return &wsServer{
		t: t, r: r, opts: append([]reactor.SocketOption{reactor.WithHeartbeat(time.Hour)}, opts...),
		before: func(http.ResponseWriter) {},
		setup:  func(*reactor.WebSocket) reactor.WebSocketHandler { return h },
		opened: make(chan *reactor.WebSocket, KiB), refused: make(chan error, KiB), closed: make(chan error, sized(KiB, MiB)),
	}
}

func serveWS(t *testing.T, h reactor.WebSocketHandler, opts ...reactor.SocketOption) *wsServer {
	return newWSServer(t, newReactor(t), h, opts).listen(false)
}

func (s *wsServer) listen(secure bool) *wsServer {
	ln := listen(s.t, "tcp")
	return s.serveScheme(ln, func() peer { return dial(s.t, ln.Addr()) }, secure)
}

// serveScheme serves ln, which connect reaches, with or without TLS.
func (s *wsServer) serveScheme(ln net.Listener, connect func() peer, secure bool) *wsServer {
	ln, s.connect = reactor.Adoptable(ln), connect
	if secure {
		s.connect = func() peer { return connect().secure(clientTLS()) }
		if overBridge {
			ln = hidingListener{ln, nil}
		}
		return s.serve(tls.NewListener(ln, serverTLS()))
	}
	return s.serve(ln)
}

func (s *wsServer) serve(ln net.Listener) *wsServer {
	if overBridge && reflect.TypeOf(ln) != reflect.TypeOf(tls.NewListener(nil, nil)) { // net/http must see a *tls.Conn.
		ln = hidingListener{ln, nil}
	}
	srv := &http.Server{Handler: s, ErrorLog: log.New(io.Discard, "", 0)}
	go srv.Serve(ln)
	s.t.Cleanup(func() { srv.Close() })
	return s
}

// eachScheme runs f for ws and for wss.
func eachScheme(t *testing.T, f func(t *testing.T, secure bool)) {
	t.Run("ws", func(t *testing.T) { f(t, false) })
	t.Run("wss", func(t *testing.T) { f(t, true) })
}

func eachSchemeInBubble(t *testing.T, name string, f func(t *testing.T, secure bool)) {
	runInBubble(t, name+"/ws", func(t *testing.T) { f(t, false) })
	runInBubble(t, name+"/wss", func(t *testing.T) { f(t, true) })
}

func (s *wsServer) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	s.before(w)
	ws, err := s.r.NextLoop().Upgrade(w, r, s.watchedSetup, s.opts...)
	if err != nil {
		s.refused <- err
	} else {
		s.opened <- ws
	}
}

func (s *wsServer) watchedSetup(ws *reactor.WebSocket) reactor.WebSocketHandler {
	h := s.setup(ws)
	h.OnClose = func(_ *reactor.WebSocket, err error) { s.closed <- err }
	return h
}

func (s *wsServer) closeErr() error { s.t.Helper(); return await(s.t, s.closed) }

// wsRequest returns a good request with some lines changed. A line replaces the usual one
// of its name, and a name alone removes that. A line that begins with a method is the first.
func wsRequest(changes ...string) string {
	lines := []string{
		"GET / HTTP/1.1", "Host: app.test", "Upgrade: websocket", "Connection: Upgrade",
		"Sec-WebSocket-Version: 13", "Sec-WebSocket-Key: dGhlIHNhbXBsZSBub25jZQ==",
	}
	var added []string
	for _, change := range changes {
		name, _, hasValue := strings.Cut(change, ":")
		lines = slices.DeleteFunc(lines, func(line string) bool { return strings.HasPrefix(line, name+":") })
		if strings.Contains(name, " HTTP/") {
			lines[0] = change
		} else if hasValue {
			added = append(added, change)
		}
	}
	return strings.Join(append(lines, added...), "\r\n") + "\r\n\r\n"
}

// A wsClient speaks frames, and knows nothing of what they should be.
type wsClient struct {
	peer
	in        *bufio.Reader
	response  *http.Response
	key       []byte // of the last frame, if it was masked
	sentClose bool   // A second close frame could meet a closed socket, and draw a reset.
}

func (c *wsClient) sendClose(payload string) {
	c.t.Helper()
	c.sentClose = true
	c.send(masked(wsFin|wsClose, payload))
}

// ask sends a request, and reads the response's headers.
func (s *wsServer) ask(request string) *wsClient {
	s.t.Helper()
	p := s.connect()
	p.send(request)
	c := &wsClient{peer: p, in: bufio.NewReader(p)}
	var err error
	c.response, err = http.ReadResponse(c.in, nil)
	ok(s.t, err)
	return c
}

// open returns both ends of a new WebSocket.
func (s *wsServer) open(changes ...string) (*wsClient, *reactor.WebSocket) {
	s.t.Helper()
	if testingClient {
		return s.openAsClient(strings.Join(changes, ""))
	}
	c := s.ask(wsRequest(changes...))
	equal(s.t, c.response.StatusCode, http.StatusSwitchingProtocols)
	return c, await(s.t, s.opened)
}

// maskedHeader is the start of a client's frame, whose key is "\x37\xfa\x21\x3d".
func maskedHeader(first byte, length int) string {
	b := []byte{first}
	switch {
	case length < 126:
		b = append(b, 0x80|byte(length))
	case length < 1<<16:
		b = binary.BigEndian.AppendUint16(append(b, 0x80|126), uint16(length))
	default:
		b = binary.BigEndian.AppendUint64(append(b, 0x80|127), uint64(length))
	}
	if testingClient {
		b[1] &^= 0x80
		return string(b)
	}
	return string(b) + "\x37\xfa\x21\x3d"
}

func masked(first byte, payload string) string {
	header, body := maskedHeader(first, len(payload)), []byte(payload)
	if !testingClient {
		applyMask(body, []byte(header[len(header)-4:]))
	}
	return header + string(body)
}

func applyMask(p, key []byte) { subtle.XORBytes(p, p, bytes.Repeat(key, len(p)/4+1)) }

func closePayload(code int, reason string) string {
	return string(binary.BigEndian.AppendUint16(nil, uint16(code))) + reason
}

func deflated(s string, level int) string {
	var b strings.Builder
	w := must(flate.NewWriter(&b, level))
	io.WriteString(w, s)
	w.Flush()
	return strings.TrimSuffix(b.String(), wsTail)
}

// A wsFrame is what the server sent. Its payload has been inflated if need be.
type wsFrame struct {
	Op       byte
	Deflated bool
	Payload  string
}

func (f wsFrame) String() string {
	return fmt.Sprintf("opcode %d with %d bytes: %.40q", f.Op, len(f.Payload), f.Payload)
}

// frame reads a frame, which must be final, masked only by a client, and have the shortest form of length.
func (c *wsClient) frame() wsFrame {
	c.t.Helper()
	take := func(n int) []byte {
		c.t.Helper()
		p := make([]byte, n)
		ok(c.t, errOf(io.ReadFull(c.in, p)))
		return p
	}
	header := take(2)
	same(c.t, header[0]&0xb0, wsFin)
	same(c.t, header[1]&0x80 != 0, testingClient)
	length := int(header[1] &^ 0x80)
	switch length {
	case 126:
		length = int(binary.BigEndian.Uint16(take(2)))
		atLeast(c.t, length, 126)
	case 127:
		length = int(binary.BigEndian.Uint64(take(8)))
		atLeast(c.t, length, 1<<16)
	}
	if testingClient {
		c.key = take(4)
	}
	payload, compressed := take(length), header[0]&wsDeflated != 0
	if testingClient {
		applyMask(payload, c.key)
	}
	if compressed {
		payload = must(io.ReadAll(flate.NewReader(bytes.NewReader(append(payload, wsTail+"\x01"+wsTail...)))))
	}
	return wsFrame{header[0] & 0x0f, compressed, string(payload)}
}

func (c *wsClient) expectFrame(op byte, payload string) wsFrame {
	c.t.Helper()
	got := c.frame()
	if got.Op != op || got.Payload != payload {
		c.t.Fatalf("got %v, want %v", got, wsFrame{Op: op, Payload: payload})
	}
	return got
}

// expectClose reads a close frame, answers it, reads a clean EOF, and returns the reason.
func (c *wsClient) expectClose(code int) string {
	c.t.Helper()
	got := c.frame()
	if got.Op != wsClose || !strings.HasPrefix(got.Payload, closePayload(code, "")) {
		c.t.Fatalf("got %v, want a close frame with code %d, %q", got, code, closePayload(code, ""))
	}
	if !c.sentClose {
		io.WriteString(c, masked(wsFin|wsClose, got.Payload))
	}
	wantErr(c.t, errOf(c.in.ReadByte()), io.EOF)
	c.Close()
	return got.Payload[2:]
}

func (c *wsClient) sendText(s string) { c.t.Helper(); c.send(masked(wsFin|wsText, s)) }

// echoes checks that the server has read all that was sent, and is still open.
func (c *wsClient) echoes() {
	c.t.Helper()
	c.sendText("still there?")
	c.expectFrame(wsText, "still there?")
}

func wantCloseCode(t *testing.T, err error, code int) *reactor.CloseError {
	t.Helper()
	closeErr := wantErrType[*reactor.CloseError](t, err)
	equal(t, closeErr.Code, code)
	return closeErr
}
