//go:build unix

package reactor_test

import (
	"bufio"
	"bytes"
	"context"
	"crypto/sha256"
	"crypto/tls"
	"encoding/gob"
	"fmt"
	"io"
	"net"
	"net/http"
	"runtime"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/reactor/reactor"
)

type serveFunc = func(context.Context, *reactor.Conn, *bufio.Reader) error

func blocking(serve serveFunc) reactor.Handler {
	return reactor.Handler{OnData: reactor.Blocking(serve)}
}

// eachLine returns a serve function that reads one line and passes it to f.
func eachLine(f func(c *reactor.Conn, line string) error) serveFunc {
	return func(_ context.Context, c *reactor.Conn, r *bufio.Reader) error {
		line, err := r.ReadString('\n')
		if err != nil {
			return err
		}
		return f(c, line)
	}
}

var serveLine = eachLine(func(c *reactor.Conn, line string) error { return errOf(c.WriteString(line)) })

const smallInputLimit = 4 * KiB

// eachDelivery sends a stream of messages to a decoder in every way that could trouble it.
// The decoder is to answer each with a line that holds the SHA-256 of its body.
func eachDelivery(t *testing.T, newDecoder func() serveFunc, newClient func() (message func(body []byte) []byte)) {
	reply := func(body []byte) string { return fmt.Sprintf("%x\n", sha256.Sum256(body)) }
	run := func(name string, f func(t *testing.T, s *server, p peer, message func([]byte) []byte)) {
		t.Run(name, func(t *testing.T) {
			eachTransport(t, func(t *testing.T, connect connectFunc) {
				s, p, _ := connect(blocking(newDecoder()), reactor.WithInputLimit(smallInputLimit))
				f(t, s, p, newClient())
			})
		})
	}
	run("trickling", func(t *testing.T, s *server, p peer, message func([]byte) []byte) {
		for size := range 3 {
			for _, b := range message(noise(size)) {
				before := s.r.Stats().BytesIn
				p.send(string([]byte{b}))
				for s.r.Stats().BytesIn == before && len(s.closed) == 0 {
					runtime.Gosched()
				}
			}
			p.expect(reply(noise(size)))
		}
	})
	run("pipelined", func(t *testing.T, s *server, p peer, message func([]byte) []byte) {
		var requests, replies []byte
		for size := range 1000 {
			requests, replies = append(requests, message(noise(size))...), append(replies, reply(noise(size))...)
		}
		sent := p.sendAll(requests)
		p.expectRest(replies)
		ok(t, await(t, sent))
		p.Close()
		ok(t, s.closeErr())
	})
	run("large", func(t *testing.T, s *server, p peer, message func([]byte) []byte) {
		for c := range s.r.Conns() {
			ok(t, c.SetOptions(reactor.WithInputLimit(3*MiB)))
		}
		sent := p.sendAll(append(message(noise(2*MiB)), message(nil)...))
		p.expectRest([]byte(reply(noise(2*MiB)) + reply(nil)))
		ok(t, await(t, sent))
		p.Close()
		ok(t, s.closeErr())
	})
	run("stopping half way", func(t *testing.T, s *server, p peer, message func([]byte) []byte) {
		sent := p.sendAll(append(message(noise(10)), message(noise(1000))[:500]...))
		p.expectRest([]byte(reply(noise(10))))
		ok(t, await(t, sent))
		p.Close()
		wantErr(t, s.closeErr(), io.ErrUnexpectedEOF)
	})
}

func TestBlockingDecodesGob(t *testing.T) {
	type upload struct{ Body []byte }
	eachDelivery(t, func() serveFunc {
		var decoder *gob.Decoder // It remembers the types that came with the first message.
		return func(_ context.Context, c *reactor.Conn, r *bufio.Reader) error {
			if decoder == nil {
				decoder = gob.NewDecoder(r)
			}
			var u upload
			if err := decoder.Decode(&u); err != nil {
				return err
			}
			return errOf(fmt.Fprintf(c, "%x\n", sha256.Sum256(u.Body)))
		}
	}, func() func([]byte) []byte {
		var stream bytes.Buffer
		encoder := gob.NewEncoder(&stream)
		return func(body []byte) []byte {
			encoder.Encode(upload{body})
			return bytes.Clone(stream.Next(stream.Len()))
		}
	})
}

func TestBlockingDecodesHTTPRequests(t *testing.T) {
	serve := func(ctx context.Context, c *reactor.Conn, r *bufio.Reader) error {
		request, err := http.ReadRequest(r)
		if err != nil {
			return err
		}
		sum := sha256.New()
		if _, err := io.Copy(sum, request.Body); err != nil {
			return err
		}
		return errOf(fmt.Fprintf(c.BlockingWriter(ctx), "%x\n", sum.Sum(nil)))
	}
	message := func(body []byte) []byte {
		request := must(http.NewRequest("POST", "http://localhost/", bytes.NewReader(body)))
		if len(body)%2 == 1 {
			request.TransferEncoding = []string{"chunked"}
		}
		var text bytes.Buffer
		request.Write(&text)
		return text.Bytes()
	}
	eachDelivery(t, func() serveFunc { return serve }, func() func([]byte) []byte { return message })
}

func TestBlockingReadsNothingWhileServeIsBehind(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := servePipes(t, blocking(func(ctx context.Context, c *reactor.Conn, r *bufio.Reader) error {
			time.Sleep(time.Second)
			return errOf(r.WriteTo(c.BlockingWriter(ctx)))
		}))
		p, c := s.connect()
		sent := p.sendAll(noise(4 * MiB))
		synctest.Wait()
		atMost(t, c.Stats().BytesIn, 64*KiB)
		atLeast(t, s.r.Stats().Memory, c.Stats().BytesIn)
		p.expectRest(noise(4 * MiB))
		ok(t, await(t, sent))
		ok(t, s.closeErr())
		equal(t, s.r.Stats().Memory, 0)
	})
}

func TestBlockingAnswersOnlyAsFastAsThePeerReads(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const requests = 200
		s := servePipes(t, blocking(eachLine(func(c *reactor.Conn, line string) error {
			return errOf(c.Writev([]byte(line), noise(64*KiB)))
		})))
		p, c := s.connect()
		var all []byte
		for i := range requests {
			all = fmt.Appendln(all, i)
		}
		p.sendAll(all)
		for i := range requests {
			synctest.Wait()
			atMost(t, c.Buffered(), (256+65)*KiB)
			p.expect(fmt.Sprintln(i))
			sameBytes(t, p.read(64*KiB), noise(64*KiB))
		}
		ok(t, s.closeErr())
	})
}

func TestServeHeedsEveryPauseBetweenMessages(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		start := time.Now()
		p, _ := servePipes(t, blocking(eachLine(func(c *reactor.Conn, line string) error {
			c.PauseRead()
			c.AfterFunc(time.Second, c.ResumeRead)
			return errOf(fmt.Fprint(c, time.Since(start), line))
		})), reactor.WithInput([]byte("a\nb\n"+strings.Repeat("c", 100*KiB)+"\nd\n"))).connect()
		p.expect("0sa\n1sb\n2s" + strings.Repeat("c", 100*KiB) + "\n3sd\n")
	})
}

func TestAnIdleBlockingConnectionKeepsNoGoroutineOrBuffer(t *testing.T) {
	const conns = 300
	cost := func(h reactor.Handler) (each int) {
		synctest.Test(t, func(t *testing.T) {
			s := servePipes(t, h)
			peers := make([]peer, conns)
			for i := range peers {
				peers[i], _ = s.connect()
			}
			peers[0].ping()
			pass(time.Second)
			before, goroutines := heapInUse(), runtime.NumGoroutine()
			for _, p := range peers {
				p.send("pi")
				synctest.Wait()
				p.send("ng\n")
				p.expect("ping\n")
			}
			pass(time.Second)
			atMost(t, runtime.NumGoroutine(), goroutines)
			equal(t, s.r.Stats().Memory, 0)
			each = (heapInUse() - before) / conns
		})
		return each
	}
	viaWriter := func(ctx context.Context, c *reactor.Conn, r *bufio.Reader) error {
		return errOf(c.BlockingWriter(ctx).Write(must(r.ReadSlice('\n'))))
	}
	const noise = 30 // The runtime's own caches grow a little.
	atMost(t, cost(blocking(viaWriter))-cost(echoHandler), 96+noise)
}

func TestBlockingGivesAnErrorToAServeThatWaits(t *testing.T) {
	for name, test := range map[string]struct {
		end              func(*server, peer, *reactor.Conn)
		inServe, atClose error
	}{
		"EOF":            {func(_ *server, p peer, _ *reactor.Conn) { p.Close() }, io.EOF, io.EOF},
		"Close":          {func(_ *server, _ peer, c *reactor.Conn) { c.Close() }, net.ErrClosed, nil},
		"CloseWithError": {func(_ *server, _ peer, c *reactor.Conn) { c.CloseWithError(errBoom) }, errBoom, errBoom},
		"Abort":          {func(_ *server, _ peer, c *reactor.Conn) { c.Abort(errBoom) }, errBoom, errBoom},
		"Quit":           {func(s *server, _ peer, _ *reactor.Conn) { s.r.Close() }, net.ErrClosed, net.ErrClosed},
		"Detach": {func(_ *server, _ peer, c *reactor.Conn) {
			c.Detach(func(net.Conn, []byte) { t.Error("detached without half a message") })
		}, net.ErrClosed, net.ErrClosed},
	} {
		runInBubble(t, name, func(t *testing.T) {
			got, contexts := make(chan error, 1), make(chan context.Context, 1)
			s := servePipes(t, blocking(func(ctx context.Context, c *reactor.Conn, r *bufio.Reader) error {
				contexts <- ctx
				err := serveLine(ctx, c, r)
				got <- err
				return err
			}))
			p, c := s.connect()
			p.send("half")
			ctx := await(t, contexts)
			synctest.Wait()
			ok(t, ctx.Err())
			test.end(s, p, c)
			wantErr(t, await(t, got), test.inServe)
			wantErr(t, s.closeErr(), test.atClose)
			wantErr(t, ctx.Err(), context.Canceled)
			await(t, ctx.Done())
		})
	}
}

func TestServesContextOutlivesTheCallAndEndsWithTheConnection(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ended := make(chan struct{})
		p, c := servePipes(t, blocking(func(ctx context.Context, c *reactor.Conn, r *bufio.Reader) error {
			context.AfterFunc(ctx, func() { close(ended) })
			return serveLine(ctx, c, r)
		})).connect()
		p.ping()
		pass(time.Second)
		select {
		case <-ended:
			t.Fatal("ctx ended with the call")
		default:
		}
		c.Abort(nil)
		await(t, ended)
	})
}

func TestHowServeFailsIsWhyTheConnectionCloses(t *testing.T) {
	for name, test := range map[string]struct {
		fail func(*bufio.Reader) error
		text string
	}{
		"error":       {func(*bufio.Reader) error { return errBoom }, "boom"},
		"panic":       {func(*bufio.Reader) error { panic("bang") }, "panic: bang"},
		"Goexit":      {func(*bufio.Reader) error { runtime.Goexit(); return nil }, "Goexit"},
		"no read":     {func(*bufio.Reader) error { return nil }, io.ErrNoProgress.Error()},
		"only a Peek": {func(r *bufio.Reader) error { return errOf(r.Peek(1)) }, io.ErrNoProgress.Error()},
	} {
		runInBubble(t, name, func(t *testing.T) {
			r := newReactor(t, reactor.WithSynctest(), new(logBuffer).option())
			s := serveOn(t, r, "pipe", blocking(func(_ context.Context, c *reactor.Conn, r *bufio.Reader) error {
				c.WriteString("once")
				return test.fail(r)
			}))
			p, _ := s.connect()
			p.send("x")
			p.expectRest([]byte("once"))
			wantErrText(t, s.closeErr(), test.text)
		})
	}
}

func TestTheReaderWorksOnlyWhileServeRuns(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		readers := make(chan *bufio.Reader, 1)
		p, _ := servePipes(t, blocking(func(ctx context.Context, c *reactor.Conn, r *bufio.Reader) error {
			readers <- r
			return serveLine(ctx, c, r)
		})).connect()
		p.ping()
		synctest.Wait()
		r := <-readers
		wantErrText(t, errOf(r.ReadByte()), "after serve returned")
		p.ping()
		same(t, <-readers, r)
	})
}

func TestAGoroutineThatServeLeavesReadingGetsAnError(t *testing.T) {
	if reactor.RaceEnabled {
		t.Skip("the race detector rightly reports this mistake")
	}
	synctest.Test(t, func(t *testing.T) {
		var stray <-chan error
		p, _ := servePipes(t, blocking(func(ctx context.Context, c *reactor.Conn, r *bufio.Reader) error {
			err := serveLine(ctx, c, r)
			if stray == nil {
				stray = async(func() error { return errOf(r.ReadByte()) })
				time.Sleep(time.Second)
			}
			return err
		})).connect()
		p.ping()
		pass(time.Second)
		wantErrText(t, await(t, stray), "after serve returned")
		p.ping()
	})
}

func TestTheReadTimeoutRunsWhileServeWaitsForInput(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := servePipes(t, blocking(func(ctx context.Context, c *reactor.Conn, r *bufio.Reader) error {
			time.Sleep(time.Hour)
			return serveLine(ctx, c, r)
		}), reactor.WithReadTimeout(time.Minute))
		p, _ := s.connect()
		p.send("half")
		s.closesAfter(time.Hour+time.Minute, reactor.ErrReadTimeout)
	})
}

func TestOnEOFAndShutdownWaitForServe(t *testing.T) {
	slowly := eachLine(func(c *reactor.Conn, line string) error {
		time.Sleep(time.Second)
		return errOf(c.WriteString(line))
	})
	runInBubble(t, "OnEOF", func(t *testing.T) {
		h := blocking(slowly)
		h.OnEOF = func(c *reactor.Conn, _ *reactor.Buffer) error { c.WriteString("eof"); return c.Close() }
		p, _ := servePipes(t, h).connect()
		p.sendAll([]byte("a\nb\n"))
		p.expectRest([]byte("a\nb\neof"))
	})
	runInBubble(t, "Shutdown", func(t *testing.T) {
		s := servePipes(t, blocking(slowly))
		p, _ := s.connect()
		p.send("fir")
		synctest.Wait()
		stopped := async(func() error { return shutdown(s.r) })
		pass(10 * time.Second)
		p.send("st\nsecond\n")
		p.expectRest([]byte("first\n"))
		ok(t, await(t, stopped))
		ok(t, s.closeErr())
	})
	runInBubble(t, "Shutdown in serve", func(t *testing.T) {
		var s *server
		s = servePipes(t, blocking(eachLine(func(*reactor.Conn, string) error { return shutdown(s.r) })))
		s.dial().send("\n")
		wantErrText(t, s.closeErr(), "cannot wait")
	})
}

func TestSetHandlerInServeLosesNothing(t *testing.T) {
	eachTransport(t, func(t *testing.T, connect connectFunc) {
		var serving atomic.Bool
		next := newSpy(t, reactor.Handler{OnData: echo, OnOpen: func(c *reactor.Conn) error {
			return errOf(fmt.Fprintln(c, "open while serving:", serving.Load()))
		}})
		_, p, _ := connect(blocking(func(ctx context.Context, c *reactor.Conn, r *bufio.Reader) error {
			serving.Store(true)
			defer serving.Store(false)
			c.SetHandler(next.setup(c))
			c.WriteString("set\n")
			return errOf(r.ReadString('\n')) // The rest of this line is still serve's.
		}))
		p.send("swi")
		p.expect("set\n")
		sent := p.sendAll(append([]byte("tch\n"), noise(MiB)...))
		p.expect("open while serving: false\n")
		p.expectRest(noise(MiB))
		ok(t, await(t, sent))
		p.Close()
		ok(t, next.closeErr())
	})
}

func TestServeMayPeekAndThenChooseAHandler(t *testing.T) {
	p, _ := serve(t, blocking(func(_ context.Context, c *reactor.Conn, r *bufio.Reader) error {
		c.SetHandler(echoHandler)
		return errOf(r.Peek(2))
	})).connect()
	p.ping()
}

func TestDetachInServeLosesNothing(t *testing.T) {
	eachTransport(t, func(t *testing.T, connect connectFunc) {
		s, p, _ := connect(blocking(eachLine(func(c *reactor.Conn, line string) error {
			c.WriteString(line)
			err := c.Detach(func(nc net.Conn, unread []byte) {
				defer nc.Close()
				nc.Write(unread)
				nc.Write(must(io.ReadAll(nc)))
			})
			time.Sleep(time.Millisecond) // The loop has time to go ahead too early.
			return err
		})))
		all := append([]byte("detach\n"), noise(MiB)...)
		sent := p.sendAll(all)
		p.expectRest(all)
		ok(t, await(t, sent))
		ok(t, s.closeErr())
	})
}

// An eagerClient sends a command in the same write as its first bytes.
type eagerClient struct {
	net.Conn
	command string
}

func (c *eagerClient) Write(p []byte) (int, error) {
	_, err := c.Conn.Write(append([]byte(c.command), p...))
	c.command = ""
	return len(p), err
}

func TestStartTLSInServe(t *testing.T) {
	// The first line starts TLS, and later ones are echoed.
	startTLS := func(goAhead string, readOn bool) reactor.Handler {
		return blocking(func(ctx context.Context, c *reactor.Conn, r *bufio.Reader) error {
			if _, secure := c.TLS(); secure {
				return serveLine(ctx, c, r)
			}
			r.ReadString('\n')
			c.WriteString(goAhead)
			if err := c.StartTLS(serverTLS(), reactor.TLSServer); err != nil || !readOn {
				return err
			}
			return serveLine(ctx, c, r)
		})
	}
	for name, readOn := range map[string]bool{"serve returns": false, "serve reads on": true} {
		runInBubble(t, name, func(t *testing.T) {
			p, _ := servePipes(t, startTLS("go\n", readOn)).connect()
			p.send("STARTTLS\n")
			p.expect("go\n")
			p = p.secure(clientTLS())
			p.ping()
			p.ping()
		})
		runInBubble(t, name+" with the hello read ahead", func(t *testing.T) {
			p, _ := servePipes(t, startTLS("", readOn)).connect()
			peer{t, &eagerClient{p, "STARTTLS\n"}}.secure(clientTLS()).ping()
		})
		runInBubble(t, name+" with a command injected", func(t *testing.T) {
			s := servePipes(t, startTLS("go\n", readOn))
			p, _ := s.connect()
			p.send("STARTTLS\ninjected\n")
			wantErrType[tls.RecordHeaderError](t, s.closeErr())
			rest, _ := io.ReadAll(p)
			equal(t, bytes.Contains(rest, []byte("injected")), false)
		})
	}
	runInBubble(t, "another caller", func(t *testing.T) {
		p, c := servePipes(t, blocking(serveLine)).connect()
		p.send("pi")
		synctest.Wait()
		wantErrText(t, c.StartTLS(serverTLS(), reactor.TLSServer), "only it may")
		p.send("ng\n")
		p.expect("ping\n")
	})
}

func TestBlockingServesWhatCameBeforeAReset(t *testing.T) {
	lines, gate := make(chan string, 3), make(chan struct{})
	s := serve(t, reactor.Handler{OnData: reactor.Blocking(func(_ context.Context, _ *reactor.Conn, r *bufio.Reader) error {
		line, err := r.ReadString('\n')
		lines <- line
		<-gate
		return err
	})})
	p, c := s.connect()
	p.send("one\n")
	equal(t, await(t, lines), "one\n")
	p.send("two\nthree\n")
	p.reset()
	eventually(t, "the reset has come", func() bool { return errOf(c.Write(nil)) != nil })
	fallsAsleep(t, c.Loop())
	close(gate)
	wantErr(t, s.closeErr(), syscall.ECONNRESET)
	equal(t, len(lines), 2)
	equal(t, <-lines+<-lines, "two\nthree\n")
}

func TestOneCallOfServeMayReadAsMuchAsTheInputLimit(t *testing.T) {
	eachTransport(t, func(t *testing.T, connect connectFunc) {
		s, p, _ := connect(reactor.Handler{OnData: reactor.Blocking(func(_ context.Context, c *reactor.Conn, r *bufio.Reader) error {
			line, err := r.ReadString('\n')
			if err == nil {
				_, err = fmt.Fprintln(c, len(line))
			}
			return err
		})}, reactor.WithInputLimit(100_000))
		p.send(strings.Repeat(strings.Repeat("a", 99_999)+"\n", 3))
		p.expect("100000\n100000\n100000\n")
		p.send(strings.Repeat("a", 100_000) + "\n")
		wantErr(t, s.closeErr(), reactor.ErrInputLimit)

		s, p, _ = connect(reactor.Handler{OnData: reactor.Blocking(func(_ context.Context, _ *reactor.Conn, r *bufio.Reader) error {
			return errOf(http.ReadRequest(r))
		})})
		p.send("GET / HTTP/1.1\r\nHeader: ")
		for range sized(17, 1280) {
			p.Write(bytes.Repeat([]byte("a"), MiB))
		}
		wantErr(t, s.closeErr(), reactor.ErrInputLimit)
	})
}
