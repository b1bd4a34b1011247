//go:build unix

package reactor_test

import (
	"bufio"
	"cmp"
	"compress/gzip"
	"context"
	"encoding/base64"
	"io"
	"math/rand/v2"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"strings"
	"sync"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/reactor/reactor"
)

// An eventServer is net/http with a handler that answers every request with an event stream.
type eventServer struct {
	*spy
	*httptest.Server
	r        *reactor.Reactor
	opts     []reactor.SocketOption
	returned chan error
	pipes    pipeListener // nil over TCP
}

var httpVersions = []string{"HTTP 1.1", "HTTP 1.1 under TLS", "HTTP 2"}

// eachHTTPVersion runs f with servers that it must start.
func eachHTTPVersion(t *testing.T, f func(t *testing.T, s *eventServer)) {
	for _, version := range httpVersions {
		runOverTCP(t, version, f)
	}
}

func runOverTCP(t *testing.T, version string, f func(t *testing.T, s *eventServer)) {
	t.Run(version, func(t *testing.T) { f(t, newEventServer(t, newReactor(t), listen(t, "tcp"), version)) })
}

// runOverPipes is runOverTCP in a bubble, for a timeout that a busy machine must not run into.
func runOverPipes(t *testing.T, version string, f func(t *testing.T, s *eventServer)) {
	runInBubble(t, version, func(t *testing.T) {
		ln := make(pipeListener)
		s := newEventServer(t, newReactor(t, reactor.WithSynctest()), closesOnce{ln, sync.OnceValue(ln.Close)}, version)
		s.pipes = ln
		f(t, s)
	})
}

// closesOnce is for httptest, which closes its listener twice.
type closesOnce struct {
	net.Listener
	close func() error
}

func (ln closesOnce) Close() error { return ln.close() }

func newEventServer(t *testing.T, r *reactor.Reactor, ln net.Listener, version string) *eventServer {
	s := &eventServer{spy: newSpy(t, reactor.Handler{}), r: r, returned: make(chan error, KiB)}
	s.Server = &httptest.Server{Listener: reactor.Adoptable(ln), Config: &http.Server{Handler: s}, EnableHTTP2: version == "HTTP 2"}
	if version != "HTTP 1.1" {
		s.TLS = serverTLS()
	}
	t.Cleanup(s.Close)
	t.Cleanup(func() { s.r.Close() })
	return s
}

func (s *eventServer) start() *eventServer {
	if s.TLS != nil {
		s.StartTLS()
	} else {
		s.Start()
	}
	if s.pipes != nil {
		transport := s.Client().Transport.(*http.Transport)
		transport.DialContext = func(context.Context, string, string) (net.Conn, error) {
			p, nc := pipeEnds(s.t)
			s.pipes <- nc
			return p.Conn, nil
		}
		if transport.TLSClientConfig != nil {
			transport.TLSClientConfig.ServerName = "localhost"
		}
	}
	return s
}

func (s *eventServer) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	s.returned <- s.r.NextLoop().ServeEvents(w, r, s.setup, s.opts...)
}

// An eventSource reads a stream by the rules of section 9.2.6 of the HTML standard.
type eventSource struct {
	t *testing.T
	*http.Response
	in       *bufio.Reader
	lastID   string
	afterCR  bool
	comments int
}

type event struct{ ID, Type, Data string }

func (s *eventServer) open() (*eventSource, *reactor.Conn) {
	s.t.Helper()
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	s.t.Cleanup(cancel)
	response, err := s.Client().Do(newRequest(s.URL).WithContext(ctx))
	ok(s.t, err)
	equal(s.t, []any{response.StatusCode, response.ProtoMajor == 2}, []any{200, s.EnableHTTP2})
	return &eventSource{t: s.t, Response: response, in: bufio.NewReader(response.Body)}, s.conn()
}

func (e *eventSource) line() string {
	e.t.Helper()
	for line := []byte(nil); ; {
		b, err := e.in.ReadByte()
		ok(e.t, err)
		skipped := e.afterCR && b == '\n'
		if e.afterCR = b == '\r'; b != '\r' && b != '\n' {
			line = append(line, b)
		} else if !skipped {
			return string(line)
		}
	}
}

func (e *eventSource) next() event {
	e.t.Helper()
	for kind, data := "", ""; ; {
		line := e.line()
		field, value, _ := strings.Cut(line, ":")
		switch value = strings.TrimPrefix(value, " "); {
		case line == "" && data != "":
			return event{e.lastID, cmp.Or(kind, "message"), strings.TrimSuffix(data, "\n")}
		case line == "":
			kind = ""
		case field == "":
			e.comments++
		case field == "event":
			kind = value
		case field == "data":
			data += value + "\n"
		case field == "id" && !strings.Contains(value, "\x00"):
			e.lastID = value
		}
	}
}

func TestAnyMessageComesOutOfAnEventStreamAsItWentIn(t *testing.T) {
	eachHTTPVersion(t, func(t *testing.T, s *eventServer) {
		var g reactor.Group
		source, c := s.start().open()
		browser, ws := newWSServer(t, s.r, wsEcho, nil).listen(false).open()
		g.Add(c)
		g.Add(ws.Conn())
		rng := rand.New(rand.NewPCG(3, 4))
		random := func(parts ...string) (s string) {
			for range rng.IntN(6) {
				s += parts[rng.IntN(len(parts))]
			}
			return s
		}
		lastID := ""
		for i := range 2000 {
			m := reactor.Message{
				Data: []byte(random(" ", "\n", "\r", "\r\n", ":", "data: x", "id: 7", "\x00", "\ufeff", "é", prose(i%50*20))),
				Text: i%5 != 0, ID: random(" ", ":", "é"), Event: random(" ", ":", "tick"),
			}
			lastID = cmp.Or(m.ID, lastID)
			want, op := event{lastID, cmp.Or(m.Event, "message"), strings.NewReplacer("\r\n", "\n", "\r", "\n").Replace(string(m.Data))}, byte(wsText)
			if !m.Text {
				want.Type, want.Data, op = cmp.Or(m.Event, "binary"), base64.StdEncoding.EncodeToString(m.Data), wsBinary
			}
			if i%2 == 0 {
				ok(t, c.WriteMessage(m))
			} else {
				ok(t, g.WriteMessage(m))
				browser.expectFrame(op, string(m.Data))
			}
			same(t, source.next(), want)
		}
	})
}

func TestAnEventStreamTakesOnlyWholeEvents(t *testing.T) {
	eachHTTPVersion(t, func(t *testing.T, s *eventServer) {
		var g reactor.Group
		source, c := s.start().open()
		g.Add(c)
		for _, m := range []reactor.Message{{ID: "a\nb"}, {ID: "a\x00"}, {Event: "a\rb"}, {Event: "\xff"}, textMessage("\xff")} {
			wantErrText(t, c.WriteMessage(m), "UTF-8")
			wantErrText(t, g.WriteMessage(m), "UTF-8")
		}
		for name, write := range rawWrites(c, &g) {
			for _, bad := range []string{"data: x", "data: x\n", "data: x\r\n", "data: \xff\n\n", "data: x\n\ndata"} {
				if n, err := write([]byte(bad)); n != 0 || err == nil {
					t.Fatalf("%s of %q gave %d and %v, want an error", name, bad, n, err)
				}
			}
			for _, end := range []string{"\n\n", "\r\n\r\n", "\r\r", "\n\r\n"} {
				ok(t, errOf(write([]byte("retry: 5\ndata: "+name+end))))
				equal(t, source.next().Data, name)
			}
		}
		wantErrText(t, c.Detach(func(net.Conn, []byte) {}), "protocol")
		ok(t, c.WriteMessage(textMessage(prose(MiB))))
		ok(t, c.CloseWrite())
		equal(t, source.next().Data, prose(MiB))
		wantErr(t, errOf(source.in.ReadByte()), io.EOF)
		ok(t, cmp.Or(s.closeErr(), await(t, s.returned)))
	})
}

func TestAnEventStreamHasItsHeadersAtOnceAndEndsCleanlyWhenItsClientLeaves(t *testing.T) {
	eachHTTPVersion(t, func(t *testing.T, s *eventServer) {
		s.h.OnData = func(*reactor.Conn, *reactor.Buffer) error { t.Error("OnData was called"); return nil }
		s.Config.Handler = http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			w.Header().Set("Set-Cookie", "a=1")
			w.Header().Set("Content-Length", "1")
			s.ServeHTTP(w, r)
		})
		s.start()
		for _, unread := range []int{0, 4 * MiB} {
			source, c := s.open()
			for name, want := range map[string]string{
				"Set-Cookie": "a=1", "Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Accel-Buffering": "no", "Content-Length": "",
			} {
				equal(t, source.Header.Get(name), want)
			}
			_, secure := c.TLS()
			equal(t, []any{secure, s.r.Stats().Bridged == 1, c.LocalAddr().String()}, []any{s.TLS != nil, s.EnableHTTP2, s.Listener.Addr().String()})
			ctx := c.Context()
			ok(t, c.WriteMessage(textMessage(prose(unread))))
			source.Body.Close()
			await(t, ctx.Done())
			ok(t, cmp.Or(s.closeErr(), await(t, s.returned)))
		}
		_, c := s.open()
		backends := os.NewSyscallError("read", syscall.ECONNRESET)
		c.Abort(backends)
		wantErr(t, s.closeErr(), backends)
		equal(t, s.r.Stats().ClosedClean, 2)
	})
}

func TestNeitherAWriteTimeoutNorCompressionSpoilsAnEventStream(t *testing.T) {
	for _, flushes := range []bool{true, false} {
		for _, version := range httpVersions {
			runOverPipes(t, version, func(t *testing.T, s *eventServer) {
				s.Config.WriteTimeout = 300 * time.Millisecond
				s.Config.Handler = http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
					w.Header().Set("Content-Encoding", "gzip")
					if compressing := (gzipWriter{w, gzip.NewWriter(w)}); flushes {
						s.ServeHTTP(&flushingGzipWriter{gzipWriter: compressing}, r)
					} else {
						s.ServeHTTP(compressing, r)
					}
				})
				source, c := s.start().open()
				c.AfterFunc(s.Config.WriteTimeout*5/4, func() { c.WriteMessage(textMessage("late")) })
				equal(t, source.next().Data, "late")
			})
		}
	}
}

type gzipWriter struct {
	http.ResponseWriter
	gzip *gzip.Writer
}

func (w gzipWriter) Write(p []byte) (int, error) { return w.gzip.Write(p) }
func (w gzipWriter) Unwrap() http.ResponseWriter { return w.ResponseWriter }

// A flushingGzipWriter flushes once it has had a KiB, as gin's does with a minimum length.
type flushingGzipWriter struct {
	gzipWriter
	size int
}

func (w *flushingGzipWriter) Write(p []byte) (int, error) {
	w.size += len(p)
	return w.gzipWriter.Write(p)
}

func (w *flushingGzipWriter) Flush() {
	if w.size >= KiB {
		w.gzip.Flush()
	}
	http.NewResponseController(w.ResponseWriter).Flush()
}

func TestOpenEventStreamsHoldUpNoShutdownInEitherOrder(t *testing.T) {
	for _, serverFirst := range []bool{true, false} {
		eachHTTPVersion(t, func(t *testing.T, s *eventServer) {
			s.h.OnShutdown = func(c *reactor.Conn) error { return cmp.Or(c.WriteMessage(textMessage("bye")), c.Close()) }
			source, _ := s.start().open()
			stopped := async(func() error {
				if serverFirst {
					return cmp.Or(s.Config.Shutdown(t.Context()), shutdown(s.r))
				}
				return cmp.Or(shutdown(s.r), s.Config.Shutdown(t.Context()))
			})
			equal(t, source.next().Data, "bye")
			wantErr(t, errOf(source.in.ReadByte()), io.EOF)
			ok(t, cmp.Or(await(t, stopped), s.closeErr()))
		})
	}
}

// The server's first stream registers with its Shutdown, which here has begun already.
func TestTheDocumentedOrderOfStoppingEndsAnHTTP2StreamThatOpensLate(t *testing.T) {
	runOverTCP(t, "HTTP 2", func(t *testing.T, s *eventServer) {
		drained, stopped := make(chan error, 1), make(chan error, 1)
		s.h.OnShutdown = func(c *reactor.Conn) error { return cmp.Or(c.WriteMessage(textMessage("bye")), c.Close()) }
		s.Config.RegisterOnShutdown(func() { drained <- s.r.Drain(t.Context()) })
		s.Config.Handler = http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			go func() { stopped <- cmp.Or(s.Config.Shutdown(t.Context()), s.r.Drain(t.Context()), shutdown(s.r)) }()
			if err := <-drained; err != nil {
				t.Error(err)
			}
			s.ServeHTTP(w, r)
		})
		source, _ := s.start().open()
		equal(t, source.next().Data, "bye")
		wantErr(t, errOf(source.in.ReadByte()), io.EOF)
		ok(t, cmp.Or(await(t, stopped), s.closeErr()))
	})
}

func TestAnEventStreamWhoseClientStopsReadingIsDropped(t *testing.T) {
	isDropped := func(t *testing.T, s *eventServer) {
		s.opts = []reactor.SocketOption{reactor.WithHeartbeat(100 * time.Millisecond)}
		source, c := s.start().open()
		ok(t, c.WriteMessage(textMessage(prose(16*MiB))))
		wantErr(t, s.closeErr(), reactor.ErrHeartbeat)
		ok(t, await(t, s.returned))
		if _, err := io.Copy(io.Discard, source.in); err == nil {
			t.Error("the stream ended cleanly, want an error")
		}
	}
	runOverTCP(t, "HTTP 1.1", isDropped)
	runOverTCP(t, "HTTP 1.1 under TLS", isDropped)
	runOverPipes(t, "HTTP 2", isDropped) // Here a goroutine takes each comment, and may be later than the heartbeat.
}

func TestAQuietEventStreamGetsCommentsAndStaysOpen(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		_, source, c := openEventsInBubble(t)
		c.AfterFunc(10*wsBeat+time.Second, func() { c.WriteMessage(textMessage("at last")) })
		equal(t, source.next().Data, "at last")
		equal(t, source.comments, 10)
	})
}

func openEventsInBubble(t *testing.T) (*eventServer, *eventSource, *reactor.Conn) {
	s, ln := &eventServer{spy: newSpy(t, reactor.Handler{}), r: newReactor(t, reactor.WithSynctest()), returned: make(chan error, 1)}, make(pipeListener)
	srv := &http.Server{Handler: s}
	go srv.Serve(ln)
	t.Cleanup(func() { srv.Close() })
	p, nc := pipeEnds(t)
	p.SetDeadline(time.Now().Add(time.Hour))
	ln <- nc
	p.send("GET / HTTP/1.0\r\n\r\n")
	return s, &eventSource{t: t, in: bufio.NewReader(must(http.ReadResponse(bufio.NewReader(p), nil)).Body)}, s.conn()
}

func TestAStreamOutlivesAHeartbeatThatWaitedBehindAWithdrawnMessage(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var latest reactor.Group
		s, source, c := openEventsInBubble(t)
		latest.AddLatest(c)
		ok(t, cmp.Or(c.WriteMessage(textMessage(prose(MiB))), latest.WriteMessage(textMessage(prose(100*KiB)))))
		pass(wsBeat + time.Second)
		ok(t, latest.WriteMessage(textMessage("newer")))
		synctest.Wait()
		equal(t, []string{source.next().Data, source.next().Data}, []string{prose(MiB), "newer"})
		c.AfterFunc(5*wsBeat, func() { c.WriteMessage(textMessage("later")) })
		equal(t, source.next().Data, "later")
		equal(t, len(s.closed), 0)
	})
}

// openToReset opens a stream on ln by HTTP/1.1, with a client that has its own socket.
func openToReset(t *testing.T, ln net.Listener) (*eventServer, peer, *reactor.Conn) {
	s := newEventServer(t, newReactor(t, new(logBuffer).option()), ln, "HTTP 1.1").start()
	p := dial(t, ln.Addr())
	p.send("GET / HTTP/1.1\r\nHost: app.test\r\n\r\n")
	p.expect("HTTP/1.1 200")
	return s, p, s.conn()
}

func TestAnEventStreamStartsNoWorkAfterAReset(t *testing.T) {
	s, p, c := openToReset(t, listen(t, "tcp"))
	release := hold(t, c.Loop())
	p.reset()
	eventually(t, "a Write finds the reset", func() bool { return c.WriteMessage(reactor.Message{Data: noise(32 * KiB)}) != nil })
	wantErr(t, c.Await(func(context.Context) error { return nil }, func(error) error { return nil }), net.ErrClosed)
	release()
	ok(t, s.closeErr())
}

func TestABridgedEventStreamEndsCleanlyThoughAResetCancelsItsWork(t *testing.T) {
	s, p, c := openToReset(t, hidingListener{listen(t, "tcp"), nil})
	equal(t, s.r.Stats().Bridged, 1)
	cancelled := make(chan struct{})
	release := hold(t, c.Loop())
	ok(t, c.Go(nil, func(ctx context.Context, _ []byte, _ *reactor.Buffer) error {
		<-ctx.Done()
		close(cancelled)
		return ctx.Err()
	}))
	p.reset()
	await(t, cancelled)
	time.Sleep(10 * time.Millisecond) // The end of the work has no event. If the loop comes first, the result is the same.
	release()
	ok(t, s.closeErr())
}

// A faultyWriter is middleware that panics at the headers.
type faultyWriter struct{ *httptest.ResponseRecorder }

func (faultyWriter) WriteHeader(int) { panic(errBoom) }

func TestAPanicOfMiddlewareEndsAnEventStream(t *testing.T) {
	s, r := newSpy(t, reactor.Handler{}), newReactor(t, new(logBuffer).option())
	ok(t, r.NextLoop().ServeEvents(faultyWriter{httptest.NewRecorder()}, httptest.NewRequest("GET", "/", nil), s.setup))
	wantErrType[*reactor.PanicError](t, s.closeErr())
}

func TestServeEventsAnswersWhatItRefuses(t *testing.T) {
	eachHTTPVersion(t, func(t *testing.T, s *eventServer) {
		refuses := func(method string, status int, reason string) {
			t.Helper()
			response := must(s.Client().Do(must(http.NewRequest(method, s.URL, nil))))
			response.Body.Close()
			equal(t, response.StatusCode, status)
			wantErrText(t, await(t, s.returned), reason)
		}
		s.start()
		refuses("HEAD", 405, "body")
		ok(t, shutdown(s.r))
		refuses("GET", 503, "closed")
		s.opts = []reactor.SocketOption{reactor.WithCompression()}
		refuses("GET", 500, "WithCompression")
		wantErr(t, s.r.NextLoop().ServeEvents(struct{ http.ResponseWriter }{httptest.NewRecorder()}, newRequest("/"), s.setup), http.ErrNotSupported)
		equal(t, []int{int(s.r.Stats().Refused), len(s.opened)}, []int{4, 0})
	})
}
