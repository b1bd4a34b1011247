//go:build unix

package main

import (
	"bytes"
	"fmt"
	"io"
	"net"
	"strings"
	"testing"
	"time"

	"github.com/gobwas/ws"
	gorilla "github.com/gorilla/websocket"
)

// masked returns a frame as a client sends it.
func masked(op ws.OpCode, fin bool, payload string) string {
	return string(ws.MustCompileFrame(ws.MaskFrame(ws.NewFrame(op, fin, []byte(payload)))))
}

func headerOnly(h ws.Header) string {
	var b strings.Builder
	h.Masked = true
	ws.WriteHeader(&b, h)
	return b.String()
}

func TestEachBreachOfTheProtocolGetsItsCloseCode(t *testing.T) {
	s, half := start(t), strings.Repeat("x", maxMessage/2)
	for name, tc := range map[string]struct {
		sent string
		code int
	}{
		"an empty close":             {masked(ws.OpClose, true, ""), 1000},
		"a normal close":             {masked(ws.OpClose, true, "\x03\xe8bye"), 1000},
		"a private close code":       {masked(ws.OpClose, true, "\x0f\xa0"), 4000},
		"a newer close code":         {masked(ws.OpClose, true, "\x03\xf5"), 1013},
		"half a close code":          {masked(ws.OpClose, true, "\x03"), 1002},
		"a reserved close code":      {masked(ws.OpClose, true, "\x03\xed"), 1002},
		"a close code out of range":  {masked(ws.OpClose, true, "\x13\x88"), 1002},
		"no mask":                    {"\x81\x01x", 1002},
		"a reserved bit":             {headerOnly(ws.Header{Fin: true, Rsv: 4, OpCode: ws.OpText}), 1002},
		"a reserved opcode":          {masked(3, true, ""), 1002},
		"a fragmented ping":          {masked(ws.OpPing, false, ""), 1002},
		"a long ping":                {headerOnly(ws.Header{Fin: true, OpCode: ws.OpPing, Length: 126}), 1002},
		"a stray continuation":       {masked(ws.OpContinuation, true, "x"), 1002},
		"a message within another":   {masked(ws.OpText, false, "") + masked(ws.OpText, true, "x"), 1002},
		"a negative length":          {"\x82\xff" + strings.Repeat("\xff", 12), 1002},
		"bad text":                   {masked(ws.OpText, true, "\xff"), 1007},
		"bad text, before its end":   {masked(ws.OpText, false, "a\xed") + masked(ws.OpContinuation, false, "\xa0"), 1007},
		"text that ends in mid-rune": {masked(ws.OpText, false, "\xe4") + masked(ws.OpContinuation, true, "\xb8"), 1007},
		"a bad reason":               {masked(ws.OpClose, true, "\x03\xe8\xff"), 1007},
		"a large header":             {headerOnly(ws.Header{Fin: true, OpCode: ws.OpBinary, Length: maxMessage + 1}), 1009},
		"a huge header":              {masked(ws.OpBinary, false, "x") + headerOnly(ws.Header{Length: 1<<63 - 1}), 1009},
		"large fragments":            {masked(ws.OpBinary, false, half) + headerOnly(ws.Header{Length: maxMessage/2 + 1}), 1009},
	} {
		t.Run(name, func(t *testing.T) {
			c := subscriber{t, s.subscribe("a").Conn}
			must(io.WriteString(c.NetConn(), tc.sent+masked(ws.OpText, true, "too late")[:3]))
			c.expectClose(tc.code)
			rest, err := io.ReadAll(c.NetConn())
			equal(t, fmt.Sprint(len(rest), err), "0 <nil>")
			c.Close()
		})
	}
}

func TestFragmentsMayBeCutAnywhereWithControlFramesBetween(t *testing.T) {
	const text = "aé世🙂z"
	c, pongs := start(t).subscribe("a"), ""
	c.SetPongHandler(func(payload string) error { pongs += payload; return nil })
	for cut := range len(text) + 1 {
		sent := masked(ws.OpText, false, text[:cut]) + masked(ws.OpPing, true, "p") + masked(ws.OpContinuation, false, "") +
			masked(ws.OpPong, true, "unasked") + masked(ws.OpContinuation, true, text[cut:])
		for i := range len(sent) {
			must(io.WriteString(c.NetConn(), sent[i:i+1]))
		}
		c.expect(gorilla.TextMessage, text)
	}
	equal(t, pongs, strings.Repeat("p", len(text)+1))
}

func TestTheLargestMessageMayComeAByteAtATimeAndCountsAsMemory(t *testing.T) {
	s := start(t)
	c, message := s.subscribe("a"), strings.Repeat("世x", maxMessage/4)
	var frames [256]string
	for b := range frames {
		frames[b] = masked(ws.OpContinuation, false, string([]byte{byte(b)}))
	}
	sent := bytes.NewBufferString(masked(ws.OpText, false, ""))
	for _, b := range []byte(message) {
		sent.WriteString(frames[b])
	}
	must(sent.WriteTo(c.NetConn()))
	becomes(t, func() int64 { return min(s.figures().Reactor.Memory, maxMessage) }, maxMessage)
	must(io.WriteString(c.NetConn(), masked(ws.OpContinuation, true, "")))
	c.expect(gorilla.TextMessage, message)
	becomes(t, func() int64 { return s.figures().Reactor.Memory }, 0)
}

func TestFramesBehindTheRequestAreNotLost(t *testing.T) {
	s := start(t)
	listener, nc := s.subscribe("a"), must(net.Dial("tcp", s.addr))
	defer nc.Close()
	fmt.Fprintf(nc, "GET /ws?topic=a HTTP/1.1\r\nHost: x\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n"+
		"Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n\r\n%s", masked(ws.OpText, true, "early"))
	listener.expect(gorilla.TextMessage, "early")
}

func TestHeartbeatsFindADeadPeerAndSpareALiveOne(t *testing.T) {
	old := heartbeat
	t.Cleanup(func() { heartbeat = old })
	heartbeat = 300 * time.Millisecond
	s := start(t)
	live := s.subscribe("live")
	s.subscribe("dead") // A client answers pings only while it is reading.
	done := make(chan struct{})
	go func() {
		defer close(done)
		if _, got, err := live.ReadMessage(); string(got) != "still here" {
			t.Errorf("got %q, %v", got, err)
		}
	}()
	becomes(t, func() int { return s.figures().Topics }, 1)
	time.Sleep(2 * heartbeat)
	s.publish("live", "still here")
	<-done
}
