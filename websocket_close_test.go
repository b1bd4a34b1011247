//go:build unix

package reactor_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"strings"
	"sync"
	"testing"

	"github.com/reactor/reactor"
)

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
