package reactor

import (
	"bytes"
	"cmp"
	"context"
	"encoding/base64"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"os"
	"runtime"
	"strings"
	"sync"
	"time"
	"unicode/utf8"
	"weak"
)

// This file is Server-Sent Events, from section 9.2 of the HTML standard.

// ServeEvents answers a request with a stream of Server-Sent Events, which a browser reads with
// EventSource. The Conn can join the same groups as WebSockets, so that one [Group.WriteMessage]
// reaches both. Call ServeEvents from an http.Handler, and then return without using w.
//
// On HTTP/1.1 the connection moves to the loop as with [Loop.Upgrade], and ServeEvents returns when
// setup has. On HTTP/2 the stream is bridged, and ServeEvents returns at its end. The Shutdown of
// the http.Server then asks the stream to finish, as the Reactor's does, and its WriteTimeout does
// not apply. That Shutdown can miss a stream that opens after it has begun; the order of stopping
// that [Reactor.Drain] shows does not.
//
// On HTTP/2 the connection stays with net/http, as for any handler. Set [http.HTTP2Config.WriteByteTimeout],
// or a client that stalls its whole connection keeps that, and its handler, after its stream has been
// dropped. Middleware with no Unwrap method has the same effect. Output counts as delivered once net/http
// has taken it, so the server's Shutdown can cut short a client that is still far behind.
//
// The headers are sent when setup has returned: those that were set on w before the call of
// ServeEvents, Cache-Control: no-cache and X-Accel-Buffering: no. Send events with [Conn.WriteMessage].
// Raw bytes must be UTF-8 and end with a blank line, and the calls that a WebSocket refuses are refused
// here too. OnData and OnEOF are never called. OnClose gets nil when the client leaves.
//
// ServeEvents takes [WithHeartbeat], and the options of [Loop.Adopt] that Upgrade takes. It checks
// no Origin, since another site's page can read the stream only if you set CORS headers. On an
// error the client has been answered, and no callback follows. The status is 405 for HEAD, 503 once
// Shutdown has begun, and 500 for a bad option or a w that can neither be hijacked nor flushed.
func (l *Loop) ServeEvents(w http.ResponseWriter, r *http.Request, setup func(*Conn) Handler, opts ...SocketOption) error {
	return opError("ServeEvents", l.serveEvents(w, r, setup, opts))
}

func (l *Loop) serveEvents(w http.ResponseWriter, r *http.Request, setup func(*Conn) Handler, opts []SocketOption) error {
	cfg, err := newProtocolConfig(byServeEvents, setup != nil, opts)
	if err != nil {
		return l.refuse(w, r, 0, err)
	}
	if r.Method == http.MethodHead {
		w.Header().Set("Allow", http.MethodGet)
		return l.refuse(w, r, http.StatusMethodNotAllowed, errors.New("an event stream needs a body"))
	}
	cfg.protocol = new(eventStream)
	start := func(c *Conn) Handler {
		h := setup(c)
		h.OnData, h.OnEOF = nil, func(*Conn, *Buffer) error { return errClientLeft }
		return h
	}
	if r.ProtoMajor > 1 { // Some middleware panics if it is asked to hijack here.
		return l.serveResponse(w, r, cfg, start)
	}
	nc, rw, err := http.NewResponseController(w).Hijack()
	if err != nil {
		return l.serveResponse(w, r, cfg, start)
	}
	// The end of the connection ends the body. Chunks would make each client's bytes differ.
	header, response := eventHeaders(w.Header().Clone()), bytes.NewBufferString("HTTP/1.1 200 OK\r\n")
	header.Del("Content-Encoding") // Middleware that would compress never sees the events.
	header.Set("Connection", "close")
	header.Write(response)
	response.WriteString("\r\n")
	return l.openHijacked(r, nc, rw, cfg, response.Bytes(), start)
}

func eventHeaders(h http.Header) http.Header {
	h.Del("Content-Length")
	h.Del("Transfer-Encoding")
	h.Set("Content-Type", "text/event-stream")
	h.Set("X-Accel-Buffering", "no")
	if own := h.Values("Cache-Control"); !listHas(own, "no-cache") && !listHas(own, "no-store") {
		h.Set("Cache-Control", "no-cache")
	}
	return h
}

// An eventStream is the protocol of a connection from ServeEvents. The Conn's mu guards it.
type eventStream struct{ closedFirst bool }

var errClientLeft = fmt.Errorf("reactor: the client has left the event stream: %w", io.EOF)

var emptyComment = []byte(":\n\n")

func (*eventStream) form() form                                { return eventForm }
func (*eventStream) keepAlive() (output []byte, answered bool) { return emptyComment, false }
func (*eventStream) roomAhead(int) int                         { return readSize }
func (*eventStream) skim(in *Buffer, _ bool)                   { in.Reset() }
func (*eventStream) midMessage(*Buffer) bool                   { return false }
func (*eventStream) heldInput() int64                          { return 0 }

func (s *eventStream) farewell(cause error, _ bool) ([]byte, change, error) {
	s.closedFirst = s.closedFirst || cause != errClientLeft
	return nil, closeCalled, cause
}

// end forgives a failure of the socket, since a client has no other way to leave than to hang up.
func (s *eventStream) end(err error) error {
	_, hungUp := errors.AsType[*os.SyscallError](err)
	if !s.closedFirst && (hungUp || errors.Is(err, errClientLeft)) {
		return nil
	}
	return err
}

// checkFields returns an error if m's ID or Event could not stand in a line of the stream.
func (m Message) checkFields() error {
	for _, field := range [...]string{m.ID, m.Event} {
		if field != "" && (strings.ContainsAny(field, "\r\n\x00") || !utf8.ValidString(field)) {
			return errors.New("ID and Event must be UTF-8, with no CR, LF or NUL")
		}
	}
	return nil
}

// appendEvent appends m to b as one event. A client drops one space after each colon, so writing
// that space keeps any of m's own.
func appendEvent(b []byte, m Message) []byte {
	if !m.Text {
		m.Event = cmp.Or(m.Event, "binary")
	}
	if m.ID != "" {
		b = append(append(append(b, "id: "...), m.ID...), '\n')
	}
	if m.Event != "" {
		b = append(append(append(b, "event: "...), m.Event...), '\n')
	}
	b = append(b, "data: "...)
	if !m.Text {
		return append(base64.StdEncoding.AppendEncode(b, m.Data), "\n\n"...)
	}
	for text := m.Data; ; {
		end := bytes.IndexAny(text, "\r\n")
		if end < 0 {
			return append(append(b, text...), "\n\n"...)
		}
		b = append(append(b, text[:end]...), "\ndata: "...)
		if text = text[end:]; bytes.HasPrefix(text, []byte("\r\n")) {
			text = text[1:]
		}
		text = text[1:]
	}
}

var errNotEvents = errors.New("an event stream takes only whole events, which end with a blank line: use WriteMessage")

// checkEvents returns an error unless bufs, taken together, are text that ends with a blank line.
func checkEvents(bufs [][]byte) error {
	text, last := textWhole, [3]byte{'\n', '\n', '\n'} // The output before them ends a line.
	for _, p := range bufs {
		text = text.after(p)
		for _, b := range p[max(0, len(p)-len(last)):] {
			last = [3]byte{last[1], last[2], b}
		}
	}
	before := last[1]
	if before == '\r' && last[2] == '\n' {
		before = last[0]
	}
	switch {
	case text != textWhole:
		return errNotUTF8
	case last[2] != '\n' && last[2] != '\r', before != '\n' && before != '\r':
		return errNotEvents
	}
	return nil
}

// serveResponse bridges a stream that cannot be hijacked, and returns at its end.
func (l *Loop) serveResponse(w http.ResponseWriter, r *http.Request, cfg *socketConfig, setup func(*Conn) Handler) error {
	flushing, passedBy := flushingWriter(w)
	if flushing == nil {
		return l.refuse(w, r, 0, fmt.Errorf("%T can be neither hijacked nor flushed: %w", w, http.ErrNotSupported))
	}
	body := &responseBody{w: flushing, r: r, passedBy: passedBy, closed: make(chan struct{})}
	body.open, body.end = context.WithCancel(r.Context())
	defer body.end()
	cfg.session = r.TLS
	c, err := l.open(body, cfg, nil, setup)
	if err != nil {
		return l.refuse(w, r, 0, err)
	}
	defer context.AfterFunc(serverStopping(r), c.shutdown)()
	b := c.transport.(*bridge)
	if _, err := b.call(body.Write, nil); isPanic(err) { // This sends the headers.
		c.Abort(err)
	}
	b.read()
	<-body.closed
	return nil
}

// flushingWriter returns the outermost writer from which a flush passes through all the middleware
// beneath, or nil. Any that is passed by could hold events back.
func flushingWriter(w http.ResponseWriter) (flushing http.ResponseWriter, passedBy bool) {
	for {
		switch w.(type) {
		case http.Flusher, interface{ FlushError() error }:
			if flushing == nil {
				flushing = w
			}
		default:
			flushing, passedBy = nil, true
		}
		wrapper, wraps := w.(interface{ Unwrap() http.ResponseWriter })
		if !wraps {
			return flushing, passedBy
		}
		w = wrapper.Unwrap()
	}
}

// serversStopping maps a weak pointer to each http.Server to the result of serverStopping.
var serversStopping sync.Map

// serverStopping returns a context that ends when the Shutdown of r's server begins. That Shutdown
// waits for every handler, so a stream that did not hear of it would hold it up for ever.
func serverStopping(r *http.Request) context.Context {
	srv, _ := r.Context().Value(http.ServerContextKey).(*http.Server)
	if srv == nil {
		return context.Background()
	}
	key := weak.Make(srv)
	ctx, stop := context.WithCancel(context.Background())
	if known, found := serversStopping.LoadOrStore(key, ctx); found {
		stop()
		return known.(context.Context)
	}
	srv.RegisterOnShutdown(stop)
	runtime.AddCleanup(srv, serversStopping.Delete, any(key))
	return ctx
}

// A responseBody is the net.Conn by which a bridge reaches a ResponseWriter. It has no input.
type responseBody struct {
	// Fixed.
	w        http.ResponseWriter
	r        *http.Request
	passedBy bool            // Some middleware does not see the body.
	open     context.Context // ends when the client leaves, or the body is complete
	end      context.CancelFunc
	closed   chan struct{} // The handler may return once this is closed.

	mu      sync.Mutex // held while w is written
	started bool
	ended   bool
}

func (b *responseBody) Read([]byte) (int, error) {
	<-b.open.Done()
	return 0, io.EOF
}

func (b *responseBody) Write(p []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.ended {
		return 0, net.ErrClosed
	}
	control := http.NewResponseController(b.w)
	if !b.started {
		b.started = true
		control.SetWriteDeadline(time.Time{})
		if h := eventHeaders(b.w.Header()); b.passedBy {
			h.Del("Content-Encoding")
		} else if h.Get("Content-Encoding") == "" {
			h.Set("Content-Encoding", "identity") // Most middleware then does not compress.
		}
		b.w.WriteHeader(http.StatusOK)
		if b.w.Header().Get("Content-Encoding") == "gzip" {
			// Some middleware ignores a flush until the body is long enough to compress.
			fmt.Fprintf(b.w, ":%4096s\n\n", "")
		}
	}
	n, err := b.w.Write(p)
	if err = cmp.Or(err, control.Flush()); err != nil {
		return n, &laterCause{errClientLeft, err}
	}
	return n, nil
}

func (b *responseBody) CloseWrite() error { b.end(); return nil }

func (b *responseBody) Close() error {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.ended = true
	b.end()
	close(b.closed)
	return nil
}

func (b *responseBody) SetWriteDeadline(t time.Time) error {
	return http.NewResponseController(b.w).SetWriteDeadline(t)
}

func (b *responseBody) SetDeadline(t time.Time) error   { return b.SetWriteDeadline(t) }
func (b *responseBody) SetReadDeadline(time.Time) error { return nil }

func (b *responseBody) LocalAddr() net.Addr {
	addr, _ := b.r.Context().Value(http.LocalAddrContextKey).(net.Addr)
	return cmp.Or[net.Addr](addr, textAddr{"tcp", ""})
}

func (b *responseBody) RemoteAddr() net.Addr {
	if addr, err := netip.ParseAddrPort(b.r.RemoteAddr); err == nil {
		return net.TCPAddrFromAddrPort(addr)
	}
	return textAddr{"tcp", b.r.RemoteAddr}
}
