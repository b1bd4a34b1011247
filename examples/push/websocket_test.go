//go:build unix

package main

import (
	"bufio"
	"encoding/binary"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"testing"
	"time"

	gorilla "github.com/gorilla/websocket"
)

// masked returns a message as a client sends it, with a mask of zero.
func masked(kind int, payload string) string {
	header := []byte{0x80 | byte(kind), 0x80 | byte(len(payload))}
	if len(payload) > 125 { // This form is right only for 64 KiB or more.
		header = binary.BigEndian.AppendUint64([]byte{header[0], 0x80 | 127}, uint64(len(payload)))
	}
	return string(header) + "\x00\x00\x00\x00" + payload
}

func TestAMessageOverTheLimitGets1009(t *testing.T) {
	c := start(t).subscribe("a")
	must(io.WriteString(c.NetConn(), masked(gorilla.BinaryMessage, strings.Repeat("x", maxMessage+1))))
	c.expectClose(gorilla.CloseMessageTooBig)
}

func TestOriginsAndSubprotocolsAreLists(t *testing.T) {
	s := start(t, "-origins", "https://a.test, https://b.test", "-subprotocols", "v2,v1")
	for origin, want := range map[string]string{"https://b.test": "101 v2 204", s.url: "101 v2 204", "https://c.test": "403  403"} {
		dialer := gorilla.Dialer{Subprotocols: []string{"v0", "v1", "v2"}}
		c, response, err := dialer.Dial("ws://"+s.addr+"/ws?topic=a", http.Header{"Origin": {origin}})
		if err == nil {
			c.Close()
		}
		published := s.status("POST", "/publish?topic=a", "", "Origin", origin)
		equal(t, fmt.Sprintf("%d %s %d", response.StatusCode, response.Header.Get("Sec-WebSocket-Protocol"), published), want)
	}
}

func TestCompressionNeedsItsFlagAndTheClientsOffer(t *testing.T) {
	message := strings.Repeat("compress me ", 1000)
	for _, compress := range []bool{false, true} {
		s := start(t, fmt.Sprint("-compress=", compress))
		plain, nc := s.subscribe("a"), must(net.Dial("tcp", s.addr))
		defer nc.Close()
		nc.SetDeadline(time.Now().Add(patience))
		fmt.Fprint(nc, "GET /ws?topic=a HTTP/1.1\r\nHost: x\r\nConnection: Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Version: 13\r\n"+
			"Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\nSec-WebSocket-Extensions: permessage-deflate\r\n\r\n")
		in := bufio.NewReader(nc)
		equal(t, must(http.ReadResponse(in, nil)).StatusCode, http.StatusSwitchingProtocols)
		c, _, err := (&gorilla.Dialer{EnableCompression: true}).Dial("ws://"+s.addr+"/ws?topic=a", nil)
		equal(t, err, nil)
		defer c.Close()
		equal(t, c.WriteMessage(gorilla.TextMessage, []byte(message)), nil)
		subscriber{t, c}.expect(gorilla.TextMessage, message)
		plain.expect(gorilla.TextMessage, message)
		const compressedBit = 0x40
		equal(t, must(in.ReadByte())&compressedBit != 0, compress)
	}
}

func TestABurstThatPausesItsPublisherArrivesWhole(t *testing.T) {
	const burst = 20_000 // which counts for far more than puts a Group behind
	s := start(t, "-loops", "2")
	all := []subscriber{s.subscribe("a"), s.subscribe("a"), s.subscribe("a")}
	var frames strings.Builder
	for i := range burst {
		frames.WriteString(masked(gorilla.TextMessage, fmt.Sprint(i)))
	}
	must(io.WriteString(all[0].NetConn(), frames.String()))
	for _, c := range all {
		for i := range burst {
			c.expect(gorilla.TextMessage, fmt.Sprint(i))
		}
	}
}
