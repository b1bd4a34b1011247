package main

// This file is the server's side of RFC 6455 on a reactor loop. It knows nothing of
// topics, and can be copied as it is.

import (
	"bufio"
	"bytes"
	"cmp"
	"encoding/base64"
	"errors"
	"fmt"
	"io"
	"maps"
	"net"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"
	"unicode/utf8"

	"github.com/gobwas/ws"
	"github.com/reactor/reactor"
)

const (
	maxMessage = 1 << 20
	maxLag     = 8 << 20 // bytes by which a client may fall behind, beyond what the kernel holds

	// maxInput is a message in fragments, as much again in their headers, and a frame.
	maxInput = 4 * maxMessage
)

// heartbeat is how often clients are pinged. One that says nothing from one ping to
// the next is dropped, as is one so far behind that it has not reached the ping.
// It is a variable so that tests need not wait this long.
var heartbeat = 20 * time.Second

var errNoHeartbeat = errors.New("no answer to a ping")

// An endpoint is the application's side of WebSockets. Its methods run on their loops.
type endpoint interface {
	// joined comes before the client can know that the upgrade has succeeded.
	joined(c *reactor.Conn)

	// received gets a whole message, which expires when it returns.
	received(c *reactor.Conn, op ws.OpCode, message []byte) error

	// left comes once, and before any close frame, which no message may follow.
	left(c *reactor.Conn, err error)
}

// frame returns a message in the form that any number of clients can be sent.
func frame(op ws.OpCode, message []byte) []byte {
	var b bytes.Buffer
	b.Grow(ws.MaxHeaderSize + len(message))
	ws.WriteFrame(&b, ws.NewFrame(op, true, message))
	return b.Bytes()
}

// sameOrigin keeps the pages of other sites out. Only browsers send an Origin. A plain
// request may be from an https page, through a proxy that has ended its TLS.
func sameOrigin(r *http.Request) bool {
	origin := r.Header.Get("Origin")
	u, err := url.Parse(origin)
	return origin == "" || err == nil && strings.EqualFold(u.Host, r.Host) && (r.TLS == nil || u.Scheme == "https")
}

// An upgrader puts WebSockets on a Reactor's loops, and finds those that have died.
type upgrader struct {
	loops *reactor.Reactor

	mu      sync.Mutex
	sockets map[*webSocket]struct{}
}

func newUpgrader(loops *reactor.Reactor) *upgrader {
	u := &upgrader{loops: loops, sockets: map[*webSocket]struct{}{}}
	go u.pingAll(heartbeat)
	return u
}

// pingAll takes much less memory than a timer for each client would.
func (u *upgrader) pingAll(period time.Duration) {
	for {
		select {
		case <-time.After(period):
		case <-u.loops.Done():
			return
		}
		u.mu.Lock()
		all := slices.Collect(maps.Keys(u.sockets))
		u.mu.Unlock()
		for _, s := range all {
			// One that is closing cannot be pinged or heard, and has its close timeout.
			silent := s.silent.Swap(true)
			if _, err := s.c.Write(ws.CompiledPing); err == nil && silent {
				s.c.Abort(errNoHeartbeat)
			}
		}
	}
}

// upgrade moves the request's connection to a loop. If it returns false, the client
// has been told why not, and app hears nothing. Under TLS, the server's listener must
// be reactor.Adoptable.
func (u *upgrader) upgrade(w http.ResponseWriter, r *http.Request, app endpoint) bool {
	if !sameOrigin(r) {
		http.Error(w, "the Origin is another site", http.StatusForbidden)
		return false
	}
	if r.Proto != "HTTP/1.1" {
		http.Error(w, "a WebSocket needs HTTP/1.1", http.StatusBadRequest)
		return false
	}
	if _, err := base64.StdEncoding.DecodeString(r.Header.Get("Sec-WebSocket-Key")); err != nil {
		http.Error(w, "the Sec-WebSocket-Key is not base64", http.StatusBadRequest)
		return false
	}
	r.Header.Set("Connection", strings.Join(r.Header.Values("Connection"), ",")) // Package ws reads only one line.
	held := &heldResponse{ResponseWriter: w}
	nc, rw, _, err := ws.UpgradeHTTP(r, held)
	if nc == nil {
		return false
	}
	if err == nil {
		early, _ := rw.Peek(rw.Reader.Buffered()) // net/http may have read past the request.
		_, err = u.loops.NextLoop().Adopt(nc, func(c *reactor.Conn) reactor.Handler {
			c.Write(held.response.Bytes()) // It leaves when this callback has returned.
			return u.serve(c, app)
		}, reactor.WithInput(early), reactor.WithInputLimit(maxInput), reactor.WithOutputLimit(maxLag))
		if err == nil {
			return true // Closing nc now would end the TLS session that has moved.
		}
		held.response.Reset()
		held.response.WriteString("HTTP/1.1 503 Service Unavailable\r\nContent-Length: 0\r\n\r\n")
	}
	nc.SetDeadline(time.Now().Add(heartbeat))
	held.response.WriteTo(nc)
	nc.Close()
	return false
}

// A heldResponse keeps what is written after Hijack, for the loop to send.
type heldResponse struct {
	http.ResponseWriter
	response bytes.Buffer
}

func (h *heldResponse) Hijack() (net.Conn, *bufio.ReadWriter, error) {
	nc, rw, err := http.NewResponseController(h.ResponseWriter).Hijack()
	if err == nil {
		rw.Writer.Reset(&h.response)
	}
	return nc, rw, err
}

// A webSocket is one connection's state, which but for silent only its loop uses.
//
// A fragmented message is put together within the connection's input, where the
// memory limit sees it:
//
//	| the message so far | headers and control frames | frames to come
//	0     checked      size                          next
type webSocket struct {
	c      *reactor.Conn
	app    endpoint    // nil once it has left
	silent atomic.Bool // Nothing has come since the last ping.

	checked, size, next int32
	fragmented          ws.OpCode // of the message under way, or 0
	op                  ws.OpCode // of what split last returned
}

func (u *upgrader) serve(c *reactor.Conn, app endpoint) reactor.Handler {
	s := &webSocket{c: c, app: app}
	c.ThrottleBy() // A client that is behind must still be heard.
	u.mu.Lock()
	u.sockets[s] = struct{}{}
	u.mu.Unlock()
	app.joined(c)
	return reactor.Handler{
		OnData:     reactor.Frames(s.split, s.handle),
		OnShutdown: func(*reactor.Conn) error { return s.close(ws.StatusGoingAway, nil) },
		OnClose: func(_ *reactor.Conn, err error) {
			s.leave(err)
			u.mu.Lock()
			defer u.mu.Unlock()
			delete(u.sockets, s)
		},
	}
}

// split takes the next frame. It gives a control frame's payload, a whole message,
// or nothing for a fragment that is not the last.
func (s *webSocket) split(in *reactor.Buffer) (payload []byte, ok bool, err error) {
	s.silent.Store(false)
	if gap := s.next - s.size; gap > s.size { // Closing the gap only now keeps the copying linear.
		copy(in.Bytes()[gap:], in.Bytes()[:s.size])
		in.Discard(int(gap))
		s.next = s.size
	}
	input := in.Bytes()
	rest := bytes.NewReader(input[s.next:])
	h, err := ws.ReadHeader(rest)
	if err == io.EOF || err == io.ErrUnexpectedEOF {
		return nil, false, nil
	}
	state := ws.StateServerSide
	if s.fragmented != 0 {
		state = state.Set(ws.StateFragmented)
	}
	if err == nil {
		err = ws.CheckHeader(h, state)
	}
	switch {
	case err != nil:
		return nil, false, s.close(ws.StatusProtocolError, err)
	case h.OpCode.IsData() && h.Length > maxMessage-int64(s.size):
		return nil, false, s.close(ws.StatusMessageTooBig, fmt.Errorf("a message of over %d bytes", maxMessage))
	case h.Length > int64(rest.Len()):
		return nil, false, nil
	}
	start := len(input) - rest.Len()
	payload = input[start : start+int(h.Length)]
	ws.Cipher(payload, h.Mask, 0)
	s.op, s.next = h.OpCode, int32(start+len(payload))

	if h.OpCode.IsData() {
		if s.fragmented != 0 || !h.Fin {
			s.size += int32(copy(input[s.size:], payload))
			s.fragmented = cmp.Or(s.fragmented, h.OpCode) // The first fragment has the message's.
			payload, s.op = input[:s.size], s.fragmented
		}
		if s.op == ws.OpText && !s.checkText(payload, h.Fin) {
			return nil, false, s.close(ws.StatusInvalidFramePayloadData, errors.New("text that is not UTF-8"))
		}
		if !h.Fin {
			s.op = ws.OpContinuation
			return nil, true, nil
		}
		s.checked, s.size, s.fragmented = 0, 0, 0
	}
	if s.fragmented == 0 {
		in.Discard(int(s.next))
		s.next = 0
	}
	return payload, true, nil
}

// checkText checks what is new in a message. Until that is whole, it may end within
// a character.
func (s *webSocket) checkText(message []byte, whole bool) bool {
	end := len(message)
	for i := end - 1; !whole && i >= max(int(s.checked), end-utf8.UTFMax+1); i-- {
		if utf8.RuneStart(message[i]) {
			if !utf8.FullRune(message[i:]) {
				end = i
			}
			break
		}
	}
	unchecked := message[s.checked:end]
	s.checked = int32(end)
	return utf8.Valid(unchecked)
}

func (s *webSocket) handle(c *reactor.Conn, payload []byte) error {
	switch s.op {
	case ws.OpText, ws.OpBinary:
		return s.app.received(c, s.op, payload)
	case ws.OpPing:
		c.Write(frame(ws.OpPong, payload))
	case ws.OpClose:
		if len(payload) == 0 {
			return s.close(ws.StatusNormalClosure, nil)
		}
		code, reason := ws.ParseCloseFrameData(payload)
		switch newer := code >= 1012 && code <= 1014; { // These were registered after package ws's list.
		case !newer && ws.CheckCloseFrameData(code, "") != nil, code > ws.StatusRangePrivate.Max:
			return s.close(ws.StatusProtocolError, errors.New("a bad close code"))
		case !utf8.ValidString(reason):
			return s.close(ws.StatusInvalidFramePayloadData, ws.ErrProtocolInvalidUTF8)
		}
		return s.close(code, nil)
	}
	return nil
}

// close sends a close frame behind all that is queued, and closes the connection.
// It returns why, for the callback to return.
func (s *webSocket) close(code ws.StatusCode, why error) error {
	s.leave(why)
	reason := ""
	if why != nil {
		reason = why.Error()
	}
	s.c.Write(frame(ws.OpClose, ws.NewCloseFrameBody(code, reason)))
	s.c.CloseWithError(why)
	return why
}

func (s *webSocket) leave(err error) {
	if s.app != nil {
		s.app.left(s.c, err)
		s.app = nil
	}
}
