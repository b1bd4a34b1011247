//go:build unix

package reactor_test

import (
	"cmp"
	"context"
	"crypto/tls"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"runtime"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/reactor/reactor"
	"golang.org/x/sys/unix"
)

// rawWrites returns every call that takes bytes for c, which is a member of g.
func rawWrites(c *reactor.Conn, g *reactor.Group) map[string]func([]byte) (int, error) {
	inTwo := func(write func(...[]byte) (int, error)) func([]byte) (int, error) {
		return func(p []byte) (int, error) { return write(p[:1], nil, p[1:]) }
	}
	return map[string]func([]byte) (int, error){
		"Write": c.Write, "Writev": inTwo(c.Writev), "WriteShared": inTwo(c.WriteShared), "Group.Write": g.Write,
		"WriteString":    func(p []byte) (int, error) { return c.WriteString(string(p)) },
		"WriteIf":        func(p []byte) (int, error) { return g.WriteIf(p, func(*reactor.Conn) bool { return true }) },
		"BlockingWriter": c.BlockingWriter(context.Background()).Write,
	}
}

func TestAWebSocketTakesOnlyWholeFrames(t *testing.T) {
	var g reactor.Group
	s := serveWS(t, wsEcho)
	c, ws := s.open()
	plain, plainConn := serveOn(t, s.r, "tcp", echoHandler).connect()
	g.Add(ws.Conn())
	g.Add(plainConn)
	hello := string(textMessage("hello").AppendFrame(nil))
	for name, write := range rawWrites(ws.Conn(), &g) {
		for _, bad := range []string{
			"plain text\n", "é", hello[:1], hello[:4], hello + "\x81", "\x81\x01\xff", "\x81\x01\xc3", "\x01\x01a", "\x80\x01a",
			"\x01\x01a\x81\x01b", "\x88\x00", "\x83\x00", "\xc1\x00", "\x09\x00", "\x82\x7e\x00\x01a", "\x82\x7f" + strings.Repeat("\xff", 8),
			masked(wsFin|wsText, prose(124)),
		} {
			if n, err := write([]byte(bad)); n != 0 || err == nil {
				t.Fatalf("%s of %q gave %d and %v, want an error", name, bad, n, err)
			}
		}
		good := hello + string(textMessage(prose(70000)).AppendFrame(nil)) + "\x01\x01\xc3\x89\x01\xff\x80\x01\xa9"
		ok(t, errOf(write([]byte(good))))
		equal(t, string(must(io.ReadAll(io.LimitReader(c.in, int64(len(good)))))), good)
		if name == "Group.Write" || name == "WriteIf" {
			plain.expect(good)
		}
	}
	ok(t, errOf(g.WriteIf([]byte("not for the WebSocket"), func(c *reactor.Conn) bool { return c == plainConn })))
	plain.expect("not for the WebSocket")
	c.echoes()

	ok(t, ws.Conn().Go(nil, func(_ context.Context, _ []byte, reply *reactor.Buffer) error {
		return errOf(reply.WriteString("plain"))
	}))
	c.expectClose(1011)
	wantErrText(t, s.closeErr(), "whole")
}

func TestEachConnectionGetsAMessageInItsOwnProtocol(t *testing.T) {
	var g reactor.Group
	s := serveWS(t, wsEcho)
	c, ws := s.open()
	plain, plainConn := serveOn(t, s.r, "tcp", echoHandler).connect()
	g.Add(ws.Conn())
	g.Add(plainConn)
	for _, text := range []string{"", "short", prose(100 * KiB)} {
		m := textMessage(text)
		ok(t, cmp.Or(g.WriteMessage(m), ws.Conn().WriteMessage(m), plainConn.WriteMessage(m)))
		c.expectFrame(wsText, text)
		c.expectFrame(wsText, text)
		plain.expect(text + text)
	}
	wantErrText(t, plainConn.WriteMessage(textMessage("\xff")), "UTF-8")
}

func TestNothingLandsInsideAMessageOfABlockingWriter(t *testing.T) {
	var g reactor.Group
	c, ws := serveWS(t, wsEcho).open()
	g.Add(ws.Conn())
	written := async(func() error {
		return errOf(ws.Conn().BlockingWriter(t.Context()).Write(reactor.Message{Data: noise(16 * MiB)}.AppendFrame(nil)))
	})
	must(c.in.Peek(1))
	c.send(masked(wsFin|wsPing, "p"))
	eventually(t, "the ping is read", func() bool { return ws.Conn().Stats().BytesIn > 0 })
	onLoop(t, ws.Conn().Loop(), func() {})
	ok(t, g.WriteMessage(textMessage("news")))
	c.expectFrame(wsBinary, string(noise(16*MiB)))
	c.expectFrame(wsPong, "p")
	c.expectFrame(wsText, "news")
	ok(t, await(t, written))
}

func TestCallsThatWouldBreakAWebSocketAreRefused(t *testing.T) {
	s := serveWS(t, wsEcho)
	c, ws := s.open()
	wantErrText(t, ws.Conn().StartTLS(serverTLS(), reactor.TLSServer), "protocol")
	wantErrText(t, ws.Conn().Detach(func(net.Conn, []byte) { t.Error("detached") }), "protocol")
	wantErrText(t, ws.Conn().SendFile(noiseFile(t, KiB), 0, KiB), "protocol")
	c.echoes()
	ok(t, ws.Conn().CloseWrite())
	c.expectClose(1000)
	ok(t, s.closeErr())

	plain := serveOn(t, s.r, "tcp", echoHandler)
	for name, call := range map[string]func(ws, other *reactor.Conn){
		"SetHandler":    func(ws, _ *reactor.Conn) { ws.SetHandler(echoHandler) },
		"Relay from it": func(ws, other *reactor.Conn) { ws.SetHandler(reactor.Relay(ws, other)) },
		"Relay to it":   func(ws, other *reactor.Conn) { other.SetHandler(reactor.Relay(other, ws)) },
	} {
		c, ws := s.open()
		_, other := plain.connect()
		call(ws.Conn(), other)
		c.expectClose(1011)
		wantErrText(t, s.closeErr(), strings.Fields(name)[0])
	}
}

func TestNothingOvertakesThe101(t *testing.T) {
	s := serveWS(t, wsEcho)
	var writers sync.WaitGroup
	ctx, stop := context.WithCancel(t.Context())
	defer writers.Wait()
	defer stop()
	for range 4 {
		writers.Go(func() {
			for ; ctx.Err() == nil; runtime.Gosched() {
				for c := range s.r.Conns() {
					c.Write(textMessage("to all").AppendFrame(nil))
				}
			}
		})
	}
	for range 200 {
		c, ws := s.open()
		c.expectFrame(wsText, "to all")
		ws.Conn().Abort(nil)
		c.Close()
	}
}

// wsPauses are the ways to pause a WebSocket's input until resume is closed.
var wsPauses = map[string]func(c *reactor.Conn, resume <-chan struct{}){
	"Go": func(c *reactor.Conn, resume <-chan struct{}) {
		c.Go(nil, func(context.Context, []byte, *reactor.Buffer) error { <-resume; return nil })
	},
	"Await": func(c *reactor.Conn, resume <-chan struct{}) {
		c.Await(func(context.Context) error { <-resume; return nil }, func(error) error { return nil })
	},
	"PauseRead": func(c *reactor.Conn, resume <-chan struct{}) {
		c.PauseRead()
		go func() { <-resume; c.ResumeRead() }()
	},
	"PaceReads": func(c *reactor.Conn, resume <-chan struct{}) {
		c.PaceReads(func(int) time.Duration { return time.Hour })
		go func() { <-resume; c.PaceReads(nil) }()
	},
}

// servePausing echoes each message but the first, at which it pauses.
func servePausing(t *testing.T, pause func(*reactor.Conn, <-chan struct{}), secure bool) (s *wsServer, resume func()) {
	resumed := make(chan struct{})
	resume = sync.OnceFunc(func() { close(resumed) })
	s = newWSServer(t, newReactor(t), reactor.WebSocketHandler{OnMessage: func(ws *reactor.WebSocket, m reactor.Message) error {
		ws.Write(m)
		if string(m.Data) == "pause" {
			pause(ws.Conn(), resumed)
		}
		return nil
	}}, nil).listen(secure)
	t.Cleanup(resume)
	return s, resume
}

func TestPingsAreAnsweredDuringAPauseAndMessagesFollowInOrder(t *testing.T) {
	for name, pause := range wsPauses {
		t.Run(name, func(t *testing.T) {
			eachScheme(t, func(t *testing.T, secure bool) {
				s, resume := servePausing(t, pause, secure)
				c, _ := s.open()
				c.send(masked(wsFin|wsText, "pause") + masked(wsFin|wsPing, "with it"))
				c.expectFrame(wsText, "pause")
				c.expectFrame(wsPong, "with it")

				rng := rand.New(rand.NewPCG(1, 2))
				var input string
				var messages []string
				for i := range 40 {
					messages = append(messages, prose(rng.IntN(KiB))+fmt.Sprint(i))
					half := rng.IntN(len(messages[i]))
					input += masked(wsText, messages[i][:half]) + masked(wsFin|wsPing, fmt.Sprint(i)) + masked(wsFin|wsContinue, messages[i][half:])
				}
				for piece := range slices.Chunk([]byte(input), 333) {
					c.send(string(piece))
				}
				for i := range messages {
					c.expectFrame(wsPong, fmt.Sprint(i))
				}
				resume()
				for _, want := range messages {
					c.expectFrame(wsText, want)
				}
			})
		})
	}
}

func TestAPausedWebSocketReadsOnly64KiBAhead(t *testing.T) {
	s, resume := servePausing(t, wsPauses["PauseRead"], false)
	c, ws := s.open()
	c.sendText("pause")
	c.expectFrame(wsText, "pause")
	sent := async(func() error { return errOf(io.WriteString(c, masked(wsFin|wsBinary, string(noise(MiB))))) })
	eventually(t, "it has read ahead", func() bool { return ws.Conn().Stats().BytesIn > 60*KiB })
	fallsAsleep(t, ws.Conn().Loop())
	atMost(t, ws.Conn().Stats().BytesIn, 65*KiB)
	resume()
	c.expectFrame(wsBinary, string(noise(MiB)))
	ok(t, await(t, sent))
}

func TestContextEndsWhenNothingMoreCanReachThePeer(t *testing.T) {
	s := serve(t, reactor.Handler{OnEOF: keepOpen})
	for want, end := range map[error]func(peer, *reactor.Conn){
		net.ErrClosed:   func(_ peer, c *reactor.Conn) { c.Close() },
		errBoom:         func(_ peer, c *reactor.Conn) { c.Abort(errBoom) },
		unix.ECONNRESET: func(p peer, _ *reactor.Conn) { p.reset() },
	} {
		p, c := s.connect()
		ctx := c.Context()
		ok(t, ctx.Err())
		end(p, c)
		await(t, ctx.Done())
		wantErr(t, context.Cause(ctx), want)
		wantErr(t, context.Cause(c.Context()), want)
	}
	p, c := s.connect() // This peer may be waiting for a reply.
	ok(t, p.closeWrite())
	fallsAsleep(t, c.Loop())
	ok(t, c.Context().Err())
}

func TestAWebSocketsContextEndsAtTheCloseFrameButThatOfItsWorkDoesNot(t *testing.T) {
	for _, leaving := range []string{"close frame", "EOF"} {
		saved, release := make(chan error, 2), make(chan struct{})
		s := serveWS(t, reactor.WebSocketHandler{OnMessage: func(ws *reactor.WebSocket, _ reactor.Message) error {
			return ws.Conn().Await(func(ctx context.Context) error { <-release; return ctx.Err() }, func(err error) error { saved <- err; return nil })
		}})
		c, ws := s.open()
		ctx := ws.Conn().Context()
		c.send(masked(wsFin|wsText, "one") + masked(wsFin|wsText, "two"))
		if leaving == "EOF" {
			ok(t, c.closeWrite())
			await(t, ctx.Done())
			wantErr(t, context.Cause(ctx), io.ErrUnexpectedEOF)
		} else {
			c.sendClose(closePayload(4000, ""))
			await(t, ctx.Done())
			wantCloseCode(t, context.Cause(ctx), 4000)
		}
		close(release)
		ok(t, cmp.Or(await(t, saved), await(t, saved)))
	}
}

func TestMessagesThatCrossAShutdownsCloseFrameAreDelivered(t *testing.T) {
	for name, handle := range map[string]func(ws *reactor.WebSocket, got func()) error{
		"Write": func(ws *reactor.WebSocket, got func()) error { got(); return ws.Write(textMessage("ack")) },
		"Go": func(ws *reactor.WebSocket, got func()) error {
			return ws.Conn().Go(nil, func(ctx context.Context, _ []byte, _ *reactor.Buffer) error { got(); return ctx.Err() })
		},
		"Await": func(ws *reactor.WebSocket, got func()) error {
			return ws.Conn().Await(func(context.Context) error { return nil }, func(error) error { got(); return ws.Write(textMessage("ack")) })
		},
	} {
		t.Run(name, func(t *testing.T) {
			eachScheme(t, func(t *testing.T, secure bool) {
				heard := make(chan string, 200)
				s := newWSServer(t, newReactor(t), reactor.WebSocketHandler{OnMessage: func(ws *reactor.WebSocket, m reactor.Message) error {
					text := string(m.Data)
					return handle(ws, func() { heard <- text })
				}}, nil).listen(secure)
				c, ws := s.open()
				ws.Conn().PauseRead()
				for i := range 100 {
					c.sendText(fmt.Sprint(i))
				}
				done := async(func() error { return shutdown(s.r) })
				c.expectFrame(wsClose, closePayload(1001, ""))
				for i := 100; i < 200; i++ {
					c.sendText(fmt.Sprint(i))
				}
				c.sendClose(closePayload(1001, ""))
				ws.Conn().ResumeRead()
				wantErr(t, errOf(c.in.ReadByte()), io.EOF)
				c.Close()
				ok(t, cmp.Or(await(t, done), s.closeErr()))
				equal(t, len(heard), 200)
				for i := range 200 {
					equal(t, <-heard, fmt.Sprint(i))
				}
			})
		})
	}
}

func TestTheFINWaitsASecondForTheClientsCloseFrame(t *testing.T) {
	for _, code := range []int{1000, 1001, 1009, 4000} {
		for _, answerAfter := range []time.Duration{100 * time.Millisecond, 900 * time.Millisecond, time.Hour} {
			runInBubble(t, fmt.Sprint(code, " ", answerAfter), func(t *testing.T) {
				var heard atomic.Int64
				s := serveWSInBubble(t, reactor.WebSocketHandler{OnMessage: func(*reactor.WebSocket, reactor.Message) error { heard.Add(1); return nil }},
					reactor.WithMessageLimit(KiB))
				c, ws := s.open()
				if code == 1009 {
					c.sendText(prose(2 * KiB))
				} else {
					ok(t, ws.Close(code, ""))
				}
				equal(t, c.frame().Op, wsClose)
				c.sendText("crossing")
				start := time.Now()
				answer := time.AfterFunc(answerAfter, func() { c.sendClose("") })
				defer answer.Stop()
				wantErr(t, errOf(c.in.ReadByte()), io.EOF)
				equal(t, time.Since(start), min(answerAfter, time.Second))
				equal(t, s.closeErr() == nil, code <= 1001)
				equal(t, heard.Load() == 1, code == 1001)
			})
		}
	}
}

func TestAClientIsHeardForHalfASecondAfterTheFIN(t *testing.T) {
	eachSchemeInBubble(t, "", func(t *testing.T, secure bool) {
		var got string
		s := serveSchemeInBubble(t, secure, reactor.WebSocketHandler{OnMessage: func(_ *reactor.WebSocket, m reactor.Message) error {
			got += string(m.Data)
			return nil
		}})
		c, ws := s.open()
		ok(t, ws.Close(1001, ""))
		c.expectFrame(wsClose, closePayload(1001, ""))
		wantErr(t, errOf(c.in.ReadByte()), io.EOF)
		for _, text := range []string{"a", "b"} {
			time.Sleep(450 * time.Millisecond)
			c.sendText(text)
		}
		last := time.Now()
		ok(t, s.closeErr())
		equal(t, got, "ab")
		equal(t, time.Since(last), 500*time.Millisecond)
	})
}

func TestHalfAMessageAtShutdownIsWaitedForOrReported(t *testing.T) {
	text := prose(100 * KiB)
	frame := masked(wsFin|wsText, text)
	for client, want := range map[string]error{"goes on": nil, "hangs up": io.ErrUnexpectedEOF, "stalls": reactor.ErrCloseTimeout} {
		eachSchemeInBubble(t, client, func(t *testing.T, secure bool) {
			var got string
			s := serveSchemeInBubble(t, secure, reactor.WebSocketHandler{OnMessage: func(_ *reactor.WebSocket, m reactor.Message) error {
				got = string(m.Data)
				return nil
			}})
			c, _ := s.open()
			c.send(frame[:50*KiB])
			done := async(func() error { return s.r.Shutdown(t.Context()) })
			c.expectFrame(wsClose, closePayload(1001, ""))
			wantErr(t, errOf(c.in.ReadByte()), io.EOF)
			switch time.Sleep(5 * time.Second); client {
			case "goes on":
				c.send(frame[50*KiB:])
			case "hangs up":
				ok(t, c.socket().closeWrite())
			}
			wantErr(t, s.closeErr(), want)
			equal(t, got == text, want == nil)
			await(t, done)
		})
	}
}

// Pacing cuts each read to the input limit, so that under TLS most of the messages wait in the transport.
func TestASlowCallbackDoesNotMakeAClientWhoseMessagesWaitSeemSilent(t *testing.T) {
	text := masked(wsFin|wsText, prose(94))
	eachSchemeInBubble(t, "paced", func(t *testing.T, secure bool) {
		heard := 0
		s := serveSchemeInBubble(t, secure, reactor.WebSocketHandler{OnMessage: func(*reactor.WebSocket, reactor.Message) error {
			heard++
			time.Sleep(600 * time.Millisecond)
			return nil
		}}, reactor.WithMessageLimit(94), reactor.WithInputLimit(len(text)))
		c, ws := s.open()
		ws.Conn().PaceReads(func(int) time.Duration { return 0 })
		ok(t, ws.Close(1001, ""))
		c.expectFrame(wsClose, closePayload(1001, ""))
		wantErr(t, errOf(c.in.ReadByte()), io.EOF)
		time.Sleep(250 * time.Millisecond)
		c.send(strings.Repeat(text, 10) + masked(wsFin|wsClose, ""))
		ok(t, s.closeErr())
		equal(t, heard, 10)
	})
}

func TestHalfATLSRecordAtShutdownIsReported(t *testing.T) {
	for _, size := range []int{1, 5, 100} { // A record's header has five bytes.
		runInBubble(t, fmt.Sprint(size), func(t *testing.T) {
			s := serveSchemeInBubble(t, true, wsEcho)
			c, _ := s.open()
			c.socket().send(("\x17\x03\x03\x10\x00" + string(noise(100)))[:size])
			done := async(func() error { return s.r.Shutdown(t.Context()) })
			c.expectFrame(wsClose, closePayload(1001, ""))
			wantErr(t, errOf(c.in.ReadByte()), io.EOF)
			wantErr(t, s.closeErr(), io.ErrUnexpectedEOF)
			await(t, done)
		})
	}
}

func TestAClientThatStallsInAFrameIsWaitedForOnlyIfThatBeginsAMessage(t *testing.T) {
	for op, want := range map[byte]error{wsText: reactor.ErrCloseTimeout, wsPong: nil, wsClose: nil} {
		for _, size := range []int{1, 6, 7} { // The header has six bytes.
			runInBubble(t, fmt.Sprint(op, " ", size), func(t *testing.T) {
				s := serveWSInBubble(t, wsEcho)
				c, ws := s.open()
				ok(t, ws.Close(1001, ""))
				c.expectFrame(wsClose, closePayload(1001, ""))
				c.send(masked(wsFin|op, "ab")[:size])
				wantErr(t, s.closeErr(), want)
			})
		}
	}
}

// SetOptions resets the watchdog off the loop, so -race finds any use there of the loop's own state.
func TestSetOptionsIsSafeWhileTheLastMessagesArrive(t *testing.T) {
	runInBubble(t, "", func(t *testing.T) {
		var got string
		set := make(chan error, 1)
		s := serveWSInBubble(t, reactor.WebSocketHandler{OnMessage: func(ws *reactor.WebSocket, m reactor.Message) error {
			got = string(m.Data)
			go func() { set <- ws.Conn().SetOptions(reactor.WithCloseTimeout(time.Minute)) }()
			return nil
		}})
		c, ws := s.open()
		ok(t, ws.Close(1001, ""))
		c.expectFrame(wsClose, closePayload(1001, ""))
		wantErr(t, errOf(c.in.ReadByte()), io.EOF)
		c.sendText("last")
		ok(t, cmp.Or(await(t, set), s.closeErr()))
		equal(t, got, "last")
	})
}

func TestStatsAgreesWithOnCloseWhenAClientHangsUpAfterItsCloseFrame(t *testing.T) {
	const rounds = 150
	eachScheme(t, func(t *testing.T, secure bool) {
		s := newWSServer(t, newReactor(t), wsEcho, nil).listen(secure)
		for round := range rounds {
			c, ws := s.open()
			if round%2 == 0 {
				ok(t, ws.Close(1000, ""))
				c.expectFrame(wsClose, closePayload(1000, ""))
			}
			c.sendClose(closePayload(1000, ""))
			c.Close()
			ok(t, s.closeErr())
		}
		equal(t, []int64{s.r.Stats().ClosedClean, s.r.Stats().ClosedNetwork}, []int64{rounds, 0})
	})
}

func TestAConnectionFromListenerIsCountedOnce(t *testing.T) {
	s := newWSServer(t, newReactor(t), wsEcho, nil)
	ln := must(s.r.Listener(listen(t, "tcp")))
	s.serve(ln).connect = func() peer { return dial(t, ln.Addr()) }
	c, _ := s.open()
	equal(t, s.r.Stats().ClosedClean, 0)
	c.sendClose("")
	c.expectClose(1000)
	ok(t, s.closeErr())
	equal(t, s.r.Stats().ClosedClean, 1)
}

func TestACallbackMayKeepItsThreadWhileAMessageIsHalfInflated(t *testing.T) {
	s := serveWS(t, wsEcho, reactor.WithCompression())
	c, ws := s.open(wsOffer)
	slow := masked(wsFin|wsDeflated|wsText, emptyBlocks(256*KiB)+deflated("at last", 1))
	c.send(slow)
	eventually(t, "it has come", func() bool { return ws.Conn().Stats().BytesIn == int64(len(slow)) })
	onLoop(t, ws.Conn().Loop(), runtime.LockOSThread)
	c.expectFrame(wsText, "at last")
}

// savers are the ways to answer a message at once, and save it by slow work.
var savers = map[string]func(c *reactor.Conn, save func(context.Context) error) error{
	"Go": func(c *reactor.Conn, save func(context.Context) error) error {
		return c.Go(nil, func(ctx context.Context, _ []byte, _ *reactor.Buffer) error { return save(ctx) })
	},
	"Await": func(c *reactor.Conn, save func(context.Context) error) error {
		return c.Await(save, func(err error) error { return cmp.Or(err, c.WriteMessage(textMessage("saved"))) })
	},
}

func TestTheMessagesOfAClientThatClosesAndHangsUpAreAllSaved(t *testing.T) {
	for name, saver := range savers {
		for _, why := range []string{"it leaves", "Shutdown"} {
			t.Run(name+", "+why, func(t *testing.T) {
				saved, release := make(chan string, 10), make(chan struct{})
				s := newWSServer(t, newReactor(t), reactor.WebSocketHandler{OnMessage: func(ws *reactor.WebSocket, m reactor.Message) error {
					text := string(m.Data)
					return saver(ws.Conn(), func(ctx context.Context) error {
						if <-release; ctx.Err() == nil {
							saved <- text
						}
						return ctx.Err()
					})
				}}, nil).listen(true)
				c, ws := s.open()
				ctx := ws.Conn().Context()
				if why == "Shutdown" {
					ok(t, ws.Close(1001, ""))
					c.expectFrame(wsClose, closePayload(1001, ""))
				}
				for i := range cap(saved) {
					c.sendText(fmt.Sprint(i))
				}
				c.sendClose("")
				await(t, ctx.Done())
				socket := c.socket()
				if why == "Shutdown" {
					socket.Close()
					time.AfterFunc(1300*time.Millisecond, func() { close(release) }) // The FIN would be overdue by then.
				} else {
					socket.reset()
					eventually(t, "the reset is noticed", func() bool { return ws.Write(textMessage("hello?")) != nil })
					close(release)
				}
				ok(t, s.closeErr())
				equal(t, len(saved), cap(saved))
				for i := range cap(saved) {
					equal(t, <-saved, fmt.Sprint(i))
				}
			})
		}
	}
}

func TestWorkThatAResetCancelsIsNoCleanCloseAndLaterMessagesAreStillSaved(t *testing.T) {
	for name, saver := range savers {
		t.Run(name, func(t *testing.T) {
			started, saved := make(chan struct{}), make(chan string, 2)
			s := serveWS(t, reactor.WebSocketHandler{OnMessage: func(ws *reactor.WebSocket, m reactor.Message) error {
				text := string(m.Data)
				return saver(ws.Conn(), func(ctx context.Context) error {
					if text == "first" {
						close(started)
						<-ctx.Done()
					} else if ctx.Err() == nil {
						saved <- text
					}
					return ctx.Err()
				})
			}})
			c, ws := s.open()
			c.sendText("first")
			await(t, started)
			release := hold(t, ws.Conn().Loop())
			c.sendText("second")
			c.resetAndWait(ws)
			release()
			wantErr(t, s.closeErr(), unix.ECONNRESET)
			equal(t, await(t, saved), "second")
		})
	}
}

func TestAwaitsCallbackRunsAfterAResetWhetherOrNotAMessageFollows(t *testing.T) {
	for _, messages := range []string{"a", "ab"} {
		for _, before := range []string{"nothing", "a FIN", "our close frame"} {
			t.Run(messages+" and "+before, func(t *testing.T) {
				var saved, published string
				started := make(chan struct{})
				s := serveWS(t, reactor.WebSocketHandler{OnMessage: func(ws *reactor.WebSocket, m reactor.Message) error {
					text := string(m.Data)
					return ws.Conn().Await(func(ctx context.Context) error {
						if text == "a" {
							close(started)
							<-ctx.Done() // The save ends, and succeeds, only after the reset.
						}
						saved += text
						return nil
					}, func(err error) error { published += text; return err })
				}})
				c, ws := s.open()
				for _, text := range messages {
					c.sendText(string(text))
				}
				switch await(t, started); before {
				case "a FIN":
					ok(t, c.closeWrite())
					await(t, ws.Conn().Context().Done())
				case "our close frame":
					ok(t, ws.Close(1001, ""))
					c.expectFrame(wsClose, closePayload(1001, ""))
				}
				release := hold(t, ws.Conn().Loop())
				c.resetAndWait(ws)
				ws.Write(textMessage("hello?")) // A bridge that has read the FIN finds a reset only by writing.
				release()
				wantErrType[*os.SyscallError](t, s.closeErr())
				equal(t, published, messages)
				equal(t, saved, messages)
			})
		}
	}
}

func TestWorkThatStopsSinceItsPeerHasResetCostsNoLaterMessage(t *testing.T) {
	for name, saver := range savers {
		t.Run(name, func(t *testing.T) {
			var got string
			s := serveWS(t, reactor.WebSocketHandler{OnMessage: func(ws *reactor.WebSocket, m reactor.Message) error {
				got += string(m.Data)
				ctx := ws.Conn().Context()
				return saver(ws.Conn(), func(context.Context) error { return ctx.Err() })
			}})
			c, ws := s.open()
			release := hold(t, ws.Conn().Loop())
			c.send(masked(wsFin|wsText, "a") + masked(wsFin|wsText, "b") + masked(wsFin|wsText, "c") + masked(wsFin|wsClose, ""))
			c.resetAndWait(ws)
			release()
			wantErrType[*os.SyscallError](t, s.closeErr())
			equal(t, got, "abc")
		})
	}
}

func TestWorkThatIsCancelledSinceTheCloseFrameIsOutOfReachIsNoCleanClose(t *testing.T) {
	for _, moreWork := range []bool{false, true} {
		started := make(chan struct{})
		s := serveWS(t, reactor.WebSocketHandler{OnMessage: func(ws *reactor.WebSocket, m reactor.Message) error {
			if string(m.Data) != "save me" {
				return nil
			}
			return savers["Await"](ws.Conn(), func(ctx context.Context) error { close(started); <-ctx.Done(); return nil })
		}}, reactor.WithInputLimit(16*KiB), reactor.WithMessageLimit(8*KiB))
		c, ws := s.open()
		setOption(t, ws.Conn(), unix.SOL_SOCKET, unix.SO_RCVBUF, 200*KiB)
		c.sendText("save me")
		await(t, started)
		release := hold(t, ws.Conn().Loop())
		c.send(strings.Repeat(masked(wsFin|wsText, prose(1000)), 70) + masked(wsFin|wsClose, ""))
		c.resetAndWait(ws)
		eventually(t, "a Write fails", func() bool { return ws.Write(reactor.Message{Data: noise(32 * KiB)}) != nil })
		if moreWork {
			ok(t, savers["Go"](ws.Conn(), func(context.Context) error { return nil }))
		}
		release()
		wantErrType[*os.SyscallError](t, s.closeErr())
	}
}

func TestWorkThatFailsAfterAResetStopsTheMessagesThatFollow(t *testing.T) {
	for name, saver := range savers {
		for _, closer := range []string{"nobody", "the client", "the server"} {
			t.Run(name+", "+closer+" closes first", func(t *testing.T) {
				var got string
				s := serveWS(t, reactor.WebSocketHandler{OnMessage: func(ws *reactor.WebSocket, m reactor.Message) error {
					got += string(m.Data)
					result := map[string]error{"b": errBoom}[string(m.Data)]
					return saver(ws.Conn(), func(context.Context) error { return result })
				}})
				c, ws := s.open()
				if closer == "the server" {
					ok(t, ws.Close(1001, ""))
					c.expectFrame(wsClose, closePayload(1001, ""))
				}
				release := hold(t, ws.Conn().Loop())
				if c.send(masked(wsFin|wsText, "a") + masked(wsFin|wsText, "b") + masked(wsFin|wsText, "c")); closer != "nobody" {
					c.sendClose("")
				}
				c.resetAndWait(ws)
				release()
				wantErr(t, s.closeErr(), errBoom)
				equal(t, got, "ab")
			})
		}
	}
}

// socket returns what is beneath TLS, if there is that.
func (c *wsClient) socket() peer {
	if session, secure := c.Conn.(*tls.Conn); secure {
		return peer{c.t, session.NetConn()}
	}
	return c.peer
}

// resetAndWait returns when the reset has reached the socket of ws, whose loop must be held.
func (c *wsClient) resetAndWait(ws *reactor.WebSocket) {
	socket := []unix.PollFd{{Fd: int32(descriptor(c.t, ws.Conn()))}}
	c.socket().reset()
	eventually(c.t, "the reset has arrived", func() bool { unix.Poll(socket, 0); return socket[0].Revents&(unix.POLLERR|unix.POLLHUP) != 0 })
}

func TestAResetRightBehindACloseFrameCancelsNoWork(t *testing.T) {
	for name, tc := range map[string]struct {
		saver             string
		inFlight, between int
		writes            bool
	}{
		"while reading is paused":       {"Go", 1, 0, false},
		"below the limit on work":       {"Go", 2, 0, false},
		"found by a Write":              {"Await", 1, 0, true},
		"beyond what a pause reads for": {"Go", 1, 7, false},
	} {
		t.Run(name, func(t *testing.T) {
			eachScheme(t, func(t *testing.T, secure bool) {
				started, finish := make(chan context.Context, 8), make(chan struct{})
				s := newWSServer(t, newReactor(t), reactor.WebSocketHandler{OnMessage: func(ws *reactor.WebSocket, _ reactor.Message) error {
					return savers[tc.saver](ws.Conn(), func(ctx context.Context) error { started <- ctx; <-finish; return ctx.Err() })
				}}, []reactor.SocketOption{reactor.WithMaxInFlight(tc.inFlight)}).listen(secure)
				c, ws := s.open()
				setOption(t, ws.Conn(), unix.SOL_SOCKET, unix.SO_RCVBUF, 200*KiB)
				c.sendText("save me")
				ctx := await(t, started)
				release := hold(t, ws.Conn().Loop())
				for range tc.between {
					c.sendText(prose(10_000))
				}
				c.sendClose(closePayload(1001, ""))
				if c.resetAndWait(ws); tc.writes {
					eventually(t, "a Write fails", func() bool { return ws.Write(reactor.Message{Data: noise(32 * KiB)}) != nil })
				}
				release()
				fallsAsleep(t, ws.Conn().Loop())
				ok(t, ctx.Err())
				close(finish)
				ok(t, s.closeErr())
				equal(t, len(started), tc.between)
			})
		})
	}
}

func TestAResetBehindTheAnswerToOurCloseFrameCancelsNoWork(t *testing.T) {
	started, finish := make(chan context.Context, 1), make(chan struct{})
	s := serveWS(t, reactor.WebSocketHandler{OnMessage: func(ws *reactor.WebSocket, _ reactor.Message) error {
		return savers["Go"](ws.Conn(), func(ctx context.Context) error { started <- ctx; <-finish; return ctx.Err() })
	}})
	defer close(finish)
	c, ws := s.open()
	c.sendText("save me")
	ctx := await(t, started)
	ok(t, ws.Close(1000, ""))
	release := hold(t, ws.Conn().Loop())
	c.sendClose("")
	c.resetAndWait(ws)
	release()
	fallsAsleep(t, ws.Conn().Loop())
	ok(t, ctx.Err())
}

func TestWorkThatStartsAfterAResetCancelsNoneThatACloseFrameSpares(t *testing.T) {
	started, finish := make(chan context.Context, 2), make(chan struct{})
	save := func(ctx context.Context) error { started <- ctx; <-finish; return ctx.Err() }
	s := serveWS(t, reactor.WebSocketHandler{OnMessage: func(ws *reactor.WebSocket, _ reactor.Message) error {
		return savers["Await"](ws.Conn(), save)
	}})
	c, ws := s.open()
	c.sendText("save me")
	earlier := await(t, started)
	release := hold(t, ws.Conn().Loop())
	c.sendClose("")
	c.resetAndWait(ws)
	eventually(t, "a Write fails", func() bool { return ws.Write(reactor.Message{Data: noise(32 * KiB)}) != nil })
	ok(t, savers["Go"](ws.Conn(), save))
	release()
	fallsAsleep(t, ws.Conn().Loop())
	ok(t, cmp.Or(earlier.Err(), await(t, started).Err()))
	close(finish)
	ok(t, s.closeErr())
}

func TestACloseFrameAndAResetEndAPausedWebSocketCleanlyAndAtOnce(t *testing.T) {
	for name, pause := range map[string]func(*reactor.WebSocket){
		"PaceReads":               func(ws *reactor.WebSocket) { ws.Conn().PaceReads(func(int) time.Duration { return time.Hour }) },
		"PauseRead":               func(ws *reactor.WebSocket) { ws.Conn().PauseRead() },
		"PauseRead, then a Close": func(ws *reactor.WebSocket) { ws.Conn().PauseRead(); ws.Close(1001, "") },
	} {
		t.Run(name, func(t *testing.T) {
			s := serveWS(t, reactor.WebSocketHandler{OnMessage: func(ws *reactor.WebSocket, m reactor.Message) error {
				defer pause(ws)
				return ws.Write(m)
			}}, reactor.WithCloseTimeout(time.Hour))
			c, ws := s.open()
			c.echoes()
			release := hold(t, ws.Conn().Loop())
			c.sendClose(closePayload(1001, ""))
			c.resetAndWait(ws)
			release()
			ok(t, s.closeErr())
		})
	}
}

func TestAnAbortThatCostsAMessageIsNoCleanCloseThoughACloseFrameFollows(t *testing.T) {
	for name, tc := range map[string]struct {
		onMessage func(*reactor.WebSocket, reactor.Message) error
		want      error
	}{
		"before the frame is read": {func(ws *reactor.WebSocket, _ reactor.Message) error {
			for ws.Write(reactor.Message{Data: noise(MiB)}) == nil {
			}
			return nil
		}, reactor.ErrOutputLimit},
		"after it, during work": {func(ws *reactor.WebSocket, _ reactor.Message) error {
			return savers["Go"](ws.Conn(), func(ctx context.Context) error { <-ctx.Done(); return ctx.Err() })
		}, reactor.ErrCloseTimeout},
	} {
		runInBubble(t, name, func(t *testing.T) {
			s := serveWSInBubble(t, reactor.WebSocketHandler{OnMessage: tc.onMessage}, reactor.WithMaxInFlight(3), reactor.WithOutputLimit(MiB))
			c, _ := s.open()
			c.send(masked(wsFin|wsText, "a") + masked(wsFin|wsText, "b") + masked(wsFin|wsClose, ""))
			wantErr(t, s.closeErr(), tc.want)
		})
	}
}

func TestTheCloseTimeoutSparesLastMessagesThatAreBeingSaved(t *testing.T) {
	for _, leaving := range []string{"close frame", "EOF"} {
		runInBubble(t, leaving, func(t *testing.T) {
			var saved atomic.Int64
			s := serveWSInBubble(t, reactor.WebSocketHandler{OnMessage: func(ws *reactor.WebSocket, _ reactor.Message) error {
				return savers["Go"](ws.Conn(), func(context.Context) error { time.Sleep(time.Second); saved.Add(1); return nil })
			}})
			c, ws := s.open()
			ok(t, ws.Close(1001, ""))
			if c.send(strings.Repeat(masked(wsFin|wsText, "save me"), 50)); leaving == "EOF" {
				c.sentClose = true
				ok(t, c.closeWrite())
			}
			c.expectClose(1001)
			ok(t, s.closeErr())
			equal(t, saved.Load(), 50)
		})
	}
}

func TestOnlyACloseThatBlamesThePeerStopsItsLastMessages(t *testing.T) {
	for code, want := range map[int]string{1008: "a", 1000: "ab", 1012: "ab"} {
		var got string
		s := serveWS(t, reactor.WebSocketHandler{OnMessage: func(ws *reactor.WebSocket, m reactor.Message) error {
			got += string(m.Data)
			return ws.Close(code, "")
		}})
		c, ws := s.open()
		ok(t, ws.Close(1001, ""))
		c.send(masked(wsFin|wsText, "a") + masked(wsFin|wsText, "b"))
		c.expectClose(1001)
		if err := s.closeErr(); code == 1008 {
			wantCloseCode(t, err, code)
		}
		equal(t, got, want)
	}
}

func TestWorkThatFailsOnAnotherClosedSocketIsReported(t *testing.T) {
	database := listen(t, "tcp")
	database.Close()
	failure := errOf(database.Accept())
	wantErr(t, failure, net.ErrClosed)
	for _, parting := range []bool{false, true} {
		s := serveWS(t, reactor.WebSocketHandler{OnMessage: func(ws *reactor.WebSocket, _ reactor.Message) error {
			gone := ws.Conn().Context().Done()
			return savers["Go"](ws.Conn(), func(context.Context) error { <-gone; return failure })
		}}, reactor.WithMaxInFlight(2))
		c, ws := s.open()
		if parting {
			ok(t, ws.Close(1001, ""))
		}
		c.send(masked(wsFin|wsText, "save me") + masked(wsFin|wsClose, ""))
		wantErr(t, s.closeErr(), failure)
	}
}

func TestAPausedWebSocketAnswersACloseFrameOnceItsWorkHasEnded(t *testing.T) {
	for name, saver := range savers {
		t.Run(name, func(t *testing.T) {
			s := serveWS(t, reactor.WebSocketHandler{OnMessage: func(ws *reactor.WebSocket, _ reactor.Message) error {
				if name == "Go" {
					ws.Conn().PauseRead()
				} else {
					ws.Conn().PaceReads(func(int) time.Duration { return time.Hour })
				}
				gone := ws.Conn().Context().Done()
				return saver(ws.Conn(), func(context.Context) error { <-gone; return nil })
			}})
			c, _ := s.open()
			c.sendText("save me")
			if c.sendClose(closePayload(1000, "")); name == "Await" {
				c.expectFrame(wsText, "saved")
			}
			c.expectClose(1000)
			ok(t, s.closeErr())
		})
	}
}

// The last work ends at a random moment, which may be during the visit that the first has caused.
func TestAPausedWebSocketAnswersACloseFrameHoweverItsWorksEnd(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	s := newWSServer(t, newReactor(t, reactor.WithLoops(1)), reactor.WebSocketHandler{OnMessage: func(ws *reactor.WebSocket, _ reactor.Message) error {
		c, delay := ws.Conn(), random.IntN(3000)
		c.PauseRead()
		gone := c.Context().Done()
		var ended atomic.Int64
		work := func(context.Context) error {
			if <-gone; ended.Add(1) == 2 {
				for range delay {
					c.Buffered()
				}
			}
			return nil
		}
		return cmp.Or(savers["Go"](c, work), savers["Go"](c, work))
	}}, []reactor.SocketOption{reactor.WithMaxInFlight(3)})
	s.listen(false)
	for range 200 {
		c, _ := s.open()
		c.sentClose = true
		c.send(masked(wsFin|wsText, "save me") + masked(wsFin|wsClose, ""))
		ok(t, c.closeWrite())
		c.expectClose(1000)
		ok(t, s.closeErr())
	}
}

func TestReturning1001KeepsTheMessagesThatFollowAndIsACleanClose(t *testing.T) {
	for _, again := range []error{nil, &reactor.CloseError{Code: 1001}, &reactor.CloseError{Code: 1000}} {
		var got string
		s := serveWS(t, reactor.WebSocketHandler{OnMessage: func(_ *reactor.WebSocket, m reactor.Message) error {
			if got += string(m.Data); got == "a" {
				return &reactor.CloseError{Code: 1001}
			} else if got == "abc" {
				return again
			}
			return nil
		}})
		c, _ := s.open()
		c.sentClose = true
		c.send(masked(wsFin|wsText, "a") + masked(wsFin|wsText, "b") + masked(wsFin|wsText, "c") + masked(wsFin|wsClose, ""))
		c.expectClose(1001)
		ok(t, s.closeErr())
		equal(t, got, "abc")
	}
}

func TestAReplyThatFindsAResetDoesNotCostTheMessagesThatFollow(t *testing.T) {
	for _, size := range []int{100, 32 * KiB} { // A large reply goes straight to the kernel.
		var got string
		entered, gone := make(chan struct{}), make(chan struct{})
		s := serveWS(t, reactor.WebSocketHandler{OnMessage: func(ws *reactor.WebSocket, m reactor.Message) error {
			if got += string(m.Data); got == "a" {
				close(entered)
				<-gone
			}
			return ws.Write(reactor.Message{Data: noise(size)})
		}})
		c, ws := s.open()
		c.send(masked(wsFin|wsText, "a") + masked(wsFin|wsText, "b") + masked(wsFin|wsText, "c"))
		await(t, entered)
		c.resetAndWait(ws)
		close(gone)
		wantErrType[*os.SyscallError](t, s.closeErr())
		equal(t, got, "abc")
	}
}

func TestGoingAwayAfterAResetKeepsTheLastMessages(t *testing.T) {
	for _, how := range []string{"Drain", "Drain, after a FIN", "Close"} {
		var got string
		finish := make(chan struct{})
		s := serveWS(t, reactor.WebSocketHandler{OnMessage: func(ws *reactor.WebSocket, m reactor.Message) error {
			got += string(m.Data)
			return savers["Go"](ws.Conn(), func(context.Context) error { <-finish; return nil })
		}})
		c, ws := s.open()
		release := hold(t, ws.Conn().Loop())
		c.send(masked(wsFin|wsText, "a") + masked(wsFin|wsText, "b") + masked(wsFin|wsText, "c"))
		if how == "Drain, after a FIN" {
			ok(t, c.closeWrite())
			release()
			await(t, ws.Conn().Context().Done())
			release = hold(t, ws.Conn().Loop())
		}
		c.resetAndWait(ws)
		release()
		await(t, ws.Conn().Context().Done())
		fallsAsleep(t, ws.Conn().Loop())
		if how == "Close" {
			ok(t, ws.Close(1001, ""))
		} else {
			soon, cancel := context.WithTimeout(t.Context(), 20*time.Millisecond)
			wantErr(t, s.r.Drain(soon), context.DeadlineExceeded)
			cancel()
		}
		fallsAsleep(t, ws.Conn().Loop())
		close(finish)
		wantErrType[*os.SyscallError](t, s.closeErr())
		equal(t, got, "abc")
	}
}

func TestWorkWhoseWriteComesTooLateDoesNotCostTheMessagesThatFollow(t *testing.T) {
	for name, saver := range savers {
		t.Run(name, func(t *testing.T) {
			var got string
			s := serveWS(t, reactor.WebSocketHandler{OnMessage: func(ws *reactor.WebSocket, m reactor.Message) error {
				got += string(m.Data)
				gone := ws.Conn().Context().Done()
				err := saver(ws.Conn(), func(context.Context) error { <-gone; return ws.Write(textMessage("saved")) })
				ws.Close(1001, "") // So the first work begins before the close frame, and the rest after it.
				return err
			}})
			c, _ := s.open()
			c.send(masked(wsFin|wsText, "a") + masked(wsFin|wsText, "b") + masked(wsFin|wsText, "c"))
			c.expectClose(1001)
			ok(t, s.closeErr())
			equal(t, got, "abc")
		})
	}
}

func TestWorkWhoseWriteComesAfterThePeersCloseFrameIsNoFailure(t *testing.T) {
	s := serveWS(t, reactor.WebSocketHandler{OnMessage: func(ws *reactor.WebSocket, _ reactor.Message) error {
		gone := ws.Conn().Context().Done()
		return savers["Go"](ws.Conn(), func(context.Context) error { <-gone; return ws.Write(textMessage("saved")) })
	}}, reactor.WithMaxInFlight(2))
	c, _ := s.open()
	c.sendText("save me")
	c.sendClose(closePayload(1001, ""))
	c.expectClose(1001)
	ok(t, s.closeErr())
}

func TestWorkThatFailsWhileOurCloseWaitsForItIsReported(t *testing.T) {
	s := serveWS(t, wsEcho)
	c, ws := s.open()
	gone := ws.Conn().Context().Done()
	ok(t, savers["Go"](ws.Conn(), func(context.Context) error { <-gone; return net.ErrClosed }))
	ok(t, ws.Close(1000, ""))
	c.expectClose(1011)
	wantErr(t, s.closeErr(), net.ErrClosed)
}

func TestAPauseThatLeavesNoMessageDoesNotSpoilACloseWith1001(t *testing.T) {
	s := serveWS(t, reactor.WebSocketHandler{OnMessage: func(ws *reactor.WebSocket, _ reactor.Message) error {
		ws.Conn().PauseRead()
		return ws.Close(1001, "")
	}})
	c, _ := s.open()
	c.sendText("only")
	ok(t, s.closeErr())
}

// Each seed chooses a transport, a way to save messages, what the server does meanwhile, and how
// the client leaves.
func TestACleanCloseMeansThatEveryMessageWasSaved(t *testing.T) {
	eachSeed(t, func(t *testing.T, random *rand.Rand) {
		overBridge = random.IntN(3) == 0
		defer func() { overBridge = false }()
		choose := func(choices ...string) string { return choices[random.IntN(len(choices))] }
		saver, meanwhile := choose("Go", "Await"), choose("nothing", "writes", "goes away", "drains")
		leaving := choose("waits", "half-closes", "resets", "resets with no close frame")
		count, inFlight, secure, delay := 1+random.IntN(12), 1+random.IntN(3), random.IntN(2) == 0, random.IntN(1000)
		t.Log(saver, inFlight, meanwhile, leaving, count, "TLS:", secure, "bridged:", overBridge)

		var texts, sent []string
		for i := range count {
			text := fmt.Sprint(i, prose(random.IntN(1<<(4*random.IntN(5)))))
			frame := masked(wsFin|wsText, text)
			if random.IntN(3) == 0 {
				frame = masked(wsFin|wsDeflated|wsText, deflated(text, random.IntN(2)))
			}
			texts, sent = append(texts, text), append(sent, frame)
		}
		var delivered, saved atomic.Int64
		s := newWSServer(t, newReactor(t, new(logBuffer).option()), reactor.WebSocketHandler{OnMessage: func(ws *reactor.WebSocket, m reactor.Message) error {
			if i := delivered.Add(1) - 1; string(m.Data) != texts[i] {
				t.Errorf("message %d is %.20q", i, m.Data)
			}
			return savers[saver](ws.Conn(), func(ctx context.Context) error {
				if time.Sleep(time.Duration(delay) * time.Microsecond); ctx.Err() == nil {
					saved.Add(1)
				}
				return ctx.Err()
			})
		}}, []reactor.SocketOption{reactor.WithMaxInFlight(inFlight), reactor.WithCompression()}).listen(secure)
		c, ws := s.open(wsOffer)
		reading := async(func() error { return errOf(io.Copy(io.Discard, c.in)) })
		first := random.IntN(count + 1)
		c.send(strings.Join(sent[:first], ""))
		server := async(func() error {
			switch meanwhile {
			case "writes":
				for range 100 {
					ws.Write(textMessage("news"))
					runtime.Gosched()
				}
			case "goes away":
				ws.Close(1001, "")
			case "drains":
				return s.r.Drain(t.Context())
			}
			return nil
		})
		if c.send(strings.Join(sent[first:], "")); leaving != "resets with no close frame" {
			c.sendClose("")
		}
		switch leaving {
		case "waits":
			await(t, reading)
			c.Close()
		case "half-closes":
			c.socket().closeWrite()
		default:
			c.socket().reset()
		}
		err := s.closeErr()
		if ok(t, await(t, server)); !strings.HasPrefix(leaving, "resets") {
			ok(t, err)
		}
		readAll := !secure && ws.Conn().Stats().BytesIn == int64(len(strings.Join(sent, "")+masked(wsClose, "")))
		if err == nil || readAll {
			equal(t, saved.Load(), int64(count))
		}
	})
}
