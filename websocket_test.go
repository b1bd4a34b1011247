//go:build unix

package reactor_test

import (
	"bytes"
	"compress/flate"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/reactor/reactor"
)

func TestTextThatIsNotUTF8IsAnErrorToWrite(t *testing.T) {
	var g reactor.Group
	c, ws := serveWS(t, wsEcho).open()
	g.Add(ws.Conn())
	bad := textMessage("caf\xe9")
	wantErrText(t, ws.Write(bad), "not UTF-8")
	wantErrText(t, g.WriteMessage(bad), "not UTF-8")
	wantErrText(t, g.WriteMessageIf(bad, func(*reactor.Conn) bool { return true }), "not UTF-8")
	wantErrText(t, g.WriteMessageIf(textMessage("good"), nil), "nil function")
	c.echoes()
}

func TestAFrameOfAppendFrameCanBeTheReplyOfGo(t *testing.T) {
	equal(t, string(textMessage("Hello").AppendFrame([]byte("kept"))), "kept\x81\x05Hello")
	c, _ := serveWS(t, reactor.WebSocketHandler{OnMessage: func(ws *reactor.WebSocket, m reactor.Message) error {
		return ws.Conn().Go(m.Data, func(_ context.Context, request []byte, reply *reactor.Buffer) error {
			return errOf(reply.Write(reactor.Message{Data: request}.AppendFrame(nil)))
		})
	}}).open()
	c.send(masked(wsFin|wsText, "one") + fragmented(wsText, prose(70000), 999) + masked(wsFin|wsText, ""))
	for _, want := range []string{"one", prose(70000), ""} {
		c.expectFrame(wsBinary, want)
	}
}

func TestOnlyAMessageThatGainsIsCompressedAndOnlyForThoseWhoAgreed(t *testing.T) {
	eachScheme(t, func(t *testing.T, secure bool) {
		var g reactor.Group
		s := newWSServer(t, newReactor(t, reactor.WithLoops(2)), wsEcho, []reactor.SocketOption{reactor.WithCompression()})
		s.setup = func(ws *reactor.WebSocket) reactor.WebSocketHandler { g.Add(ws.Conn()); return wsEcho }
		plain, plainWS := s.listen(secure).open()
		agreed, agreedWS := s.open(wsOffer)
		for _, tc := range []struct {
			data    string
			shrinks bool
		}{{"", false}, {prose(255), false}, {prose(256), true}, {string(noise(4 * KiB)), false}, {prose(200 * KiB), true}, {prose(KiB), true}} {
			m := reactor.Message{Data: []byte(tc.data)}
			ok(t, g.WriteMessage(m))
			ok(t, plainWS.Write(m))
			ok(t, agreedWS.Write(m))
			ok(t, g.WriteMessageIf(m, func(c *reactor.Conn) bool { return c == agreedWS.Conn() }))
			for range 2 {
				equal(t, plain.expectFrame(wsBinary, tc.data).Deflated, false)
			}
			for range 3 {
				equal(t, agreed.expectFrame(wsBinary, tc.data).Deflated, tc.shrinks)
			}
		}
		plain.echoes()
	})
}

func TestStalledWebSocketsHoldACompressedBroadcastOnce(t *testing.T) {
	var g reactor.Group
	s := serveWS(t, wsEcho, reactor.WithCompression())
	for range 20 {
		_, ws := s.open(wsOffer)
		g.Add(ws.Conn())
	}
	ok(t, g.WriteMessage(textMessage(fmt.Sprintf("%x", noise(2*MiB))))) // It shrinks from 4 MiB to just over 2.
	ok(t, g.Wait(t.Context()))
	atLeast(t, s.r.Stats().Memory, MiB)
	atMost(t, s.r.Stats().Memory, 7*MiB)
}

func TestAWebSocketIsNotReadWhileItsRepliesAreNotAndOnDrainFollows(t *testing.T) {
	var answered atomic.Int64
	drained := make(chan struct{}, 100)
	c, ws := serveWS(t, reactor.WebSocketHandler{
		OnMessage: func(ws *reactor.WebSocket, _ reactor.Message) error {
			answered.Add(1)
			return ws.Write(reactor.Message{Data: noise(MiB)})
		},
		OnDrain: func(*reactor.WebSocket) error { drained <- struct{}{}; return nil },
	}).open()
	c.send(strings.Repeat(fragmented(wsText, "more", 3), 40))
	eventually(t, "it is congested", ws.Conn().Congested)
	fallsAsleep(t, ws.Conn().Loop())
	atMost(t, answered.Load(), 10)
	for range 40 {
		c.expectFrame(wsBinary, string(noise(MiB)))
	}
	await(t, drained)
}

func TestAFloodOfPingsCannotFillTheOutputAndTheLastIsAnswered(t *testing.T) {
	c, ws := serveWS(t, wsEcho).open()
	ws.Conn().ThrottleBy()
	flood := strings.Repeat(masked(wsFin|wsPing, prose(125)), 100_000) + masked(wsFin|wsPing, "last")
	c.send(flood)
	eventually(t, "the flood is read", func() bool { return ws.Conn().Stats().BytesIn == int64(len(flood)) })
	atMost(t, ws.Conn().Buffered(), 300*KiB)
	for f := c.frame(); f.Payload != "last"; f = c.frame() {
		same(t, f, frameOf(wsPong, prose(125)))
	}
	c.echoes()
}

func TestAClientThatStaysCongestedStillGetsPongs(t *testing.T) {
	c, ws := serveWS(t, wsEcho).open()
	ws.Conn().ThrottleBy()
	block := reactor.Message{Data: noise(16 * MiB)}
	ok(t, ws.Write(block))
	for _, payload := range []string{"one", "two"} {
		before := ws.Conn().Stats().BytesIn
		c.send(masked(wsFin|wsPing, payload))
		eventually(t, "the ping is read", func() bool { return ws.Conn().Stats().BytesIn > before })
		onLoop(t, ws.Conn().Loop(), func() {})
		ok(t, ws.Write(block))
		c.expectFrame(wsBinary, string(block.Data))
		c.expectFrame(wsPong, payload)
	}
}

func TestEndlessEmptyFragmentsTakeNoMemory(t *testing.T) {
	s := serveWS(t, wsEcho)
	c, ws := s.open()
	input := masked(wsText, "a") + strings.Repeat(masked(wsContinue, "")+masked(wsFin|wsPong, "unasked"), 300_000)
	c.send(input)
	eventually(t, "all is read", func() bool { return ws.Conn().Stats().BytesIn == int64(len(input)) })
	fallsAsleep(t, ws.Conn().Loop())
	atMost(t, s.r.Stats().Memory, 4*KiB)
	c.send(masked(wsFin|wsContinue, "b"))
	c.expectFrame(wsText, "ab")
}

func TestAHeaderAloneTakesNoMemoryAndHalfAMessageIsSeenByTheLimit(t *testing.T) {
	s := newWSServer(t, newReactor(t, reactor.WithMemoryLimit(4*MiB)), wsEcho, []reactor.SocketOption{reactor.WithMessageLimit(64 * MiB)}).listen(false)
	polite, ws := s.open()
	polite.send(maskedHeader(wsFin|wsBinary, 60*MiB) + "x")
	eventually(t, "the header is read", func() bool { return ws.Conn().Stats().BytesIn > 0 })
	fallsAsleep(t, ws.Conn().Loop())
	atMost(t, s.r.Stats().Memory, 4*KiB)

	for _, half := range []string{
		maskedHeader(wsFin|wsBinary, 60*MiB) + string(noise(8*MiB)),
		masked(wsText, "") + strings.Repeat(masked(wsContinue, prose(KiB)), 8*KiB),
	} {
		hog, _ := s.open()
		io.WriteString(hog, half) // The reset may come first.
		wantErr(t, s.closeErr(), reactor.ErrMemoryLimit)
	}
	ok(t, ws.Write(textMessage("still open")))
	polite.expectFrame(wsText, "still open")
}

func TestTheMessageLimitIsOneMiBAndMayPassTheInputLimit(t *testing.T) {
	s := serveWS(t, wsEcho)
	c, _ := s.open()
	c.sendText(prose(MiB))
	c.expectFrame(wsText, prose(MiB))
	c.send(maskedHeader(wsFin|wsText, MiB+1))
	equal(t, c.expectClose(1009), "the message is over 1048576 bytes")

	c, _ = serveWS(t, wsEcho, reactor.WithMessageLimit(17*MiB)).open()
	c.send(masked(wsFin|wsBinary, string(noise(17*MiB))))
	c.expectFrame(wsBinary, string(noise(17*MiB)))
}

func TestInflatingStopsAtTheMessageLimit(t *testing.T) {
	s := serveWS(t, wsEcho, reactor.WithCompression(), reactor.WithMessageLimit(64*KiB))
	c, _ := s.open(wsOffer)
	bomb := []byte(masked(wsFin|wsDeflated|wsText, deflated(string(make([]byte, 8*MiB)), flate.DefaultCompression)))
	atMost(t, len(bomb), 9*KiB)
	atMost(t, allocated(func() {
		must(c.Write(bomb))
		c.expectClose(1009)
	}), MiB)
}

// emptyBlocks returns about n bytes of DEFLATE blocks that hold nothing but Huffman tables,
// which is the input that takes longest to inflate.
func emptyBlocks(n int) string {
	var p []byte
	bits := 0
	put := func(value, width int) {
		for i := range width {
			if bits%8 == 0 {
				p = append(p, 0)
			}
			p[bits/8] |= byte(value>>i&1) << (bits % 8)
			bits++
		}
	}
	for bits == 0 || bits%8 != 0 {
		put(2<<1, 3)    // A block that is not final, and has its own codes:
		put(14<<10, 14) // 257 for literals, 1 for distances, and 18 for their lengths,
		put(1<<6, 27)   // of which only "many zeros"
		put(1<<24, 27)  // and "1" are used.
		put(0xff, 8)    // 138 zeros,
		put(0xd7, 8)    // 118 zeros,
		put(0, 3)       // two ones, and the end of the block.
	}
	return strings.Repeat(string(p), n/len(p))
}

func TestAMessageThatIsSlowToInflateLetsOtherConnectionsIn(t *testing.T) {
	var inflated atomic.Bool
	s := serveWS(t, reactor.WebSocketHandler{OnMessage: func(ws *reactor.WebSocket, m reactor.Message) error {
		inflated.Store(true)
		return ws.Write(m)
	}}, reactor.WithCompression())
	slow := masked(wsFin|wsDeflated|wsText, emptyBlocks(256*KiB)+deflated("at last", 1))
	c, ws := s.open(wsOffer)

	// A task that queues itself runs once in each turn of the loop. The worker waits for those turns,
	// since it could otherwise finish while the loop has lost its core.
	const enough = 4
	turns, counted, release := 0, make(chan int), reactor.HoldInflating(ws.Conn().Loop())
	defer release()
	var count func()
	count = func() {
		if ws.Conn().Stats().BytesIn >= int64(len(slow)) {
			if turns++; turns == enough {
				release()
			}
		}
		if inflated.Load() {
			go func() { counted <- turns }()
		} else {
			ws.Conn().Loop().QueueInLoop(count)
		}
	}
	ok(t, ws.Conn().Loop().QueueInLoop(count))
	c.send(slow + masked(wsFin|wsText, "next"))
	c.expectFrame(wsText, "at last")
	c.expectFrame(wsText, "next")
	atLeast(t, await(t, counted), enough)
}

func TestTheMemoryLimitSeesAMessageThatIsHalfInflated(t *testing.T) {
	opts := []reactor.SocketOption{reactor.WithCompression(), reactor.WithMessageLimit(16 * MiB)}
	s := newWSServer(t, newReactor(t, reactor.WithMemoryLimit(2*MiB)), reactor.WebSocketHandler{}, opts).listen(false)
	c, _ := s.open(wsOffer)
	c.send(masked(wsFin|wsDeflated|wsBinary, deflated(string(make([]byte, 4*MiB)), 1)+wsTail+emptyBlocks(256*KiB)+"\x00"))
	wantErr(t, s.closeErr(), reactor.ErrMemoryLimit)
}

func TestAnEchoedWebSocketMessageAllocatesNothing(t *testing.T) {
	if reactor.RaceEnabled {
		t.Skip("the race detector makes pools drop things")
	}
	for _, size := range []int{16, 512, 20 * KiB} {
		c, _ := serveWS(t, wsEcho).open()
		request, answer := []byte(masked(wsFin|wsText, prose(size))), textMessage(prose(size)).AppendFrame(nil)
		got := make([]byte, len(answer))
		atMost(t, int(testing.AllocsPerRun(500, func() {
			c.Write(request)
			io.ReadFull(c.in, got)
		})), 0)
		sameBytes(t, got, answer)
	}
}

func TestReceivingALargeMessageAllocatesNoRoomForIt(t *testing.T) {
	if reactor.RaceEnabled {
		t.Skip("the race detector makes pools drop things")
	}
	c, _ := serveWS(t, reactor.WebSocketHandler{OnMessage: func(ws *reactor.WebSocket, m reactor.Message) error {
		return ws.Write(textMessage(fmt.Sprint(bytes.Equal(m.Data, noise(len(m.Data))))))
	}}).open()
	for _, size := range []int{64 * KiB, MiB} {
		request := []byte(masked(wsFin|wsBinary, string(noise(size))))
		atMost(t, allocated(func() {
			for range 100 {
				must(c.Write(request))
				c.expectFrame(wsText, "true")
			}
		})/100, size/2)
	}
}

func TestAnIdleWebSocketIsSmallWithOrWithoutCompression(t *testing.T) {
	const count = 300
	s := serveWS(t, wsEcho, reactor.WithCompression())
	// The clients are closed only after the count, so both ends are in it.
	each := func(offer ...string) int {
		before := heapInUse()
		for range count {
			c, _ := s.open(offer...)
			c.send(masked(wsFin|wsText, prose(KiB)))
			c.expectFrame(wsText, prose(KiB))
		}
		return (heapInUse() - before) / count
	}
	each()
	plain, compressed := each(), each(wsOffer)
	t.Logf("%d bytes for both ends, and %d with compression", plain, compressed)
	atMost(t, plain, 2*KiB)
	atMost(t, compressed, plain+256)
}

func TestACallbacksErrorBecomesACloseFrame(t *testing.T) {
	callbacks := map[string]func(*reactor.WebSocket, error) error{
		"OnMessage": func(_ *reactor.WebSocket, err error) error { return err },
		"then": func(ws *reactor.WebSocket, err error) error {
			return ws.Conn().Await(func(context.Context) error { return err }, func(err error) error { return err })
		},
		"Go": func(ws *reactor.WebSocket, err error) error {
			return ws.Conn().Go(nil, func(context.Context, []byte, *reactor.Buffer) error { return err })
		},
		"CloseWithError": func(ws *reactor.WebSocket, err error) error { return ws.Conn().CloseWithError(err) },
	}
	for _, tc := range []struct {
		err    error
		code   int
		reason string
	}{
		{errors.New("a secret"), 1011, ""},
		{&reactor.CloseError{Code: 4000, Reason: "why"}, 4000, "why"},
		{fmt.Errorf("a secret: %w", &reactor.CloseError{Code: 1008, Reason: "why"}), 1008, "why"},
		{&reactor.CloseError{Code: 1006, Reason: "why"}, 1011, ""},
		{&reactor.CloseError{Code: 4000, Reason: strings.Repeat("é", 100)}, 4000, strings.Repeat("é", 61)},
		{&reactor.CloseError{Code: 1000, Reason: "done"}, 1000, "done"},
	} {
		for name, fail := range callbacks {
			t.Run(fmt.Sprint(name, " ", tc.code), func(t *testing.T) {
				s := serveWS(t, reactor.WebSocketHandler{OnMessage: func(ws *reactor.WebSocket, m reactor.Message) error {
					ws.Write(m)
					return fail(ws, tc.err)
				}})
				c, _ := s.open()
				c.echoes()
				equal(t, c.expectClose(tc.code), tc.reason)
				if err := s.closeErr(); tc.code == 1000 && name != "Go" { // Its reply is lost, which is always an error.
					ok(t, err)
				} else {
					wantCloseCode(t, err, tc.code)
					wantErr(t, err, tc.err)
				}
			})
		}
	}
}

func TestCloseSendsItsCodeBehindAllThatWasWritten(t *testing.T) {
	eachScheme(t, func(t *testing.T, secure bool) {
		s := newWSServer(t, newReactor(t), wsEcho, nil).listen(secure)
		c, ws := s.open()
		for _, code := range []int{-1, 0, 999, 1005, 1006, 1015, 2999, 5000, 1000 + 1<<16} {
			wantErrText(t, ws.Close(code, ""), fmt.Sprint(code))
		}
		wantErrText(t, ws.Close(1000, prose(124)), "123 bytes")
		wantErrText(t, ws.Close(1000, "\xff"), "UTF-8")

		ok(t, ws.Write(textMessage(prose(4*MiB))))
		ok(t, ws.Close(4000, prose(123)))
		wantErr(t, ws.Close(1000, ""), net.ErrClosed)
		wantErr(t, ws.Write(textMessage("late")), net.ErrClosed)
		c.sendText("unheard")
		c.expectFrame(wsText, prose(4*MiB))
		equal(t, c.expectClose(4000), prose(123))
		equal(t, wantCloseCode(t, s.closeErr(), 4000).Reason, prose(123))

		c, ws = s.open()
		ok(t, ws.Conn().Close())
		c.expectClose(1000)
		ok(t, s.closeErr())
	})
}

func TestOnCloseTellsHowTheClientLeft(t *testing.T) {
	s := serveWS(t, wsEcho)
	c, _ := s.open()
	c.sendClose(closePayload(4321, "bye\n"))
	equal(t, c.expectClose(4321), "bye\n")
	equal(t, wantCloseCode(t, s.closeErr(), 4321).Error(), `reactor: WebSocket closed with code 4321: "bye\n"`)

	c, _ = s.open() // This one does not wait for the answer, which then meets a reset.
	c.sendClose(closePayload(1001, ""))
	c.Close()
	ok(t, s.closeErr())

	for _, input := range []string{"", masked(wsText, "half"), maskedHeader(wsFin|wsText, 10)} {
		c, _ = s.open()
		ok(t, await(t, c.sendAll([]byte(input))))
		wantErr(t, errOf(c.in.ReadByte()), io.EOF)
		err := s.closeErr()
		wantErr(t, err, io.ErrUnexpectedEOF)
		_, hadFrame := errors.AsType[*reactor.CloseError](err)
		equal(t, hadFrame, false)
	}
}

func TestShutdownClosesAWebSocketWith1001UnlessItsHandlerChooses(t *testing.T) {
	for code, onShutdown := range map[int]func(*reactor.WebSocket) error{
		1001: nil,
		1012: func(ws *reactor.WebSocket) error { return ws.Close(1012, "restarting") },
	} {
		s := serveWS(t, reactor.WebSocketHandler{OnShutdown: onShutdown})
		c, ws := s.open()
		ok(t, ws.Write(textMessage(prose(MiB))))
		done := async(func() error { return shutdown(s.r) })
		c.expectFrame(wsText, prose(MiB))
		c.expectClose(code)
		ok(t, await(t, done))
		equal(t, s.closeErr() == nil, code == 1001)
	}
}

func TestNoMessageFollowsACloseFrame(t *testing.T) {
	s := newWSServer(t, newReactor(t, reactor.WithLoops(2)), wsEcho, nil).listen(false)
	for round := range 60 {
		var g reactor.Group
		var writers sync.WaitGroup
		c, ws := s.open()
		g.Add(ws.Conn())
		for _, write := range []func(reactor.Message) error{ws.Write, g.WriteMessage} {
			writers.Go(func() {
				for range 2000 {
					write(textMessage("m"))
				}
			})
		}
		c.expectFrame(wsText, "m")
		if round%2 == 0 {
			ok(t, ws.Close(1000, ""))
		} else {
			c.sendClose("")
		}
		for must(c.in.Peek(1))[0] == wsFin|wsText {
			equal(t, must(c.in.Discard(3)), 3)
		}
		c.expectClose(1000)
		writers.Wait()
	}
}

func TestACloseFrameIsSentThoughTwoCallsOfGoFail(t *testing.T) {
	release := make(chan struct{})
	s := serveWS(t, reactor.WebSocketHandler{OnMessage: func(ws *reactor.WebSocket, m reactor.Message) error {
		return ws.Conn().Go(m.Data, func(_ context.Context, request []byte, _ *reactor.Buffer) error {
			if string(request) == "first" {
				<-release
			}
			return errBoom
		})
	}}, reactor.WithMaxInFlight(2))
	c, ws := s.open()
	c.send(masked(wsFin|wsText, "first") + masked(wsFin|wsText, "second"))
	eventually(t, "the second has failed", func() bool { return errOf(ws.Conn().Write(nil)) != nil })
	close(release)
	equal(t, string(must(io.ReadAll(io.LimitReader(c.in, 4)))), "\x88\x02"+closePayload(1011, ""))
}

func TestMessagesThatAreInflatedOffTheLoopKeepTheirPlaces(t *testing.T) {
	c, _ := serveWS(t, wsEcho, reactor.WithCompression()).open(wsOffer)
	message := func(i int) string { return string(noise(MiB)[i:][:10+i%3/2*9*KiB]) }
	var input strings.Builder
	for i := range 600 {
		input.WriteString(masked(wsFin|wsDeflated|wsBinary, "\x00"+string(binary.LittleEndian.AppendUint32(nil, uint32(len(message(i)))|^uint32(len(message(i)))<<16))+message(i)+"\x00"))
	}
	sent := async(func() error { return errOf(io.WriteString(c, input.String())) })
	for i := range 600 {
		c.expectFrame(wsBinary, message(i))
	}
	ok(t, await(t, sent))
}

func TestOnCloseHearsOfWorkThatFailsAfterThePeersCloseFrame(t *testing.T) {
	s := serveWS(t, reactor.WebSocketHandler{OnMessage: func(ws *reactor.WebSocket, _ reactor.Message) error {
		left := ws.Conn().Context().Done()
		return ws.Conn().Go(nil, func(context.Context, []byte, *reactor.Buffer) error { <-left; return errBoom })
	}}, reactor.WithMaxInFlight(2))
	c, _ := s.open()
	c.sendText("save this")
	c.sendClose("")
	c.expectClose(1011)
	wantErr(t, s.closeErr(), errBoom)
}

func TestAPausedWebSocketDoesNotHoldUpShutdownAndSaysWhatItDropped(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := serveWSInBubble(t, wsEcho)
		c, ws := s.open()
		ws.Conn().PauseRead()
		c.sendText("unheard")
		start, done := time.Now(), async(func() error { return shutdown(s.r) })
		c.expectClose(1001)
		ok(t, await(t, done))
		atMost(t, time.Since(start), 2*time.Second)
		wantErrText(t, s.closeErr(), "paused")
	})
}
