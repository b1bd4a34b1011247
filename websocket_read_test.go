//go:build unix

package reactor_test

import (
	"compress/flate"
	"fmt"
	"io"
	"runtime"
	"strings"
	"testing"

	"github.com/reactor/reactor"
)

// A wsCase is what a client sends to an echo server, and what RFC 6455 or 7692 says must
// come back. The kinds of case are those of the Autobahn suite.
type wsCase struct {
	name    string
	input   string
	replies []wsFrame
	code    int // of the close frame that follows the replies; 0 if the WebSocket stays open
}

const conformanceLimit = MiB + KiB

type wsCases []wsCase

func (cases *wsCases) add(name, input string, code int, replies ...wsFrame) {
	*cases = append(*cases, wsCase{name, input, replies, code})
}

func frameOf(op byte, payload string) wsFrame { return wsFrame{Op: op, Payload: payload} }

// fragmented cuts a message into frames of that size.
func fragmented(first byte, payload string, size int) string {
	var frames strings.Builder
	for ; len(payload) > size; payload, first = payload[size:], wsContinue {
		frames.WriteString(masked(first, payload[:size]))
	}
	return frames.String() + masked(wsFin|first, payload)
}

// prose returns n bytes of UTF-8 with characters of every length.
func prose(n int) string {
	const phrase = "plain, größer, 日本語, 🙂; "
	return strings.Repeat(phrase, n/len(phrase)) + strings.Repeat(".", n%len(phrase))
}

func framingCases() (cases wsCases) {
	for _, n := range []int{0, 1, 7, 8, 63, 64, 65, 125, 126, 127, 128, 65535, 65536, 65537} {
		cases.add(fmt.Sprint("text of ", n), masked(wsFin|wsText, prose(n)), 0, frameOf(wsText, prose(n)))
		cases.add(fmt.Sprint("binary of ", n), masked(wsFin|wsBinary, string(noise(n))), 0, frameOf(wsBinary, string(noise(n))))
	}
	if testingClient {
		cases.add("the RFC's example", "\x81\x05Hello", 0, frameOf(wsText, "Hello"))
		cases.add("a mask", "\x81\x82key!hi", 1002)
		cases.add("125 in two bytes", "\x82\x7e\x00\x7d", 1002)
		cases.add("65535 in eight bytes", "\x82\x7f\x00\x00\x00\x00\x00\x00\xff\xff", 1002)
		cases.add("the top bit of a length", "\x82\x7f\x80\x00\x00\x00\x00\x01\x00\x00", 1002)
		return cases
	}
	cases.add("the RFC's example", "\x81\x85\x37\xfa\x21\x3d\x7f\x9f\x4d\x51\x58", 0, frameOf(wsText, "Hello"))
	cases.add("a key of zeros", "\x81\x82\x00\x00\x00\x00hi", 0, frameOf(wsText, "hi"))
	cases.add("no mask", "\x81\x02hi", 1002)
	cases.add("125 in two bytes", "\x82\xfe\x00\x7dkey!", 1002)
	cases.add("65535 in eight bytes", "\x82\xff\x00\x00\x00\x00\x00\x00\xff\xffkey!", 1002)
	cases.add("the top bit of a length", "\x82\xff\x80\x00\x00\x00\x00\x01\x00\x00key!", 1002)
	return cases
}

func pingCases() (cases wsCases) {
	for _, payload := range []string{"", "hello", "\x00\xff\xfe\xfd", string(noise(125))} {
		cases.add(fmt.Sprint("ping of ", len(payload)), masked(wsFin|wsPing, payload), 0, frameOf(wsPong, payload))
		cases.add(fmt.Sprint("unasked pong of ", len(payload)), masked(wsFin|wsPong, payload), 0)
	}
	for _, op := range []byte{wsPing, wsPong, wsClose} {
		cases.add(fmt.Sprint("126 bytes in opcode ", op), masked(wsFin|op, closePayload(1000, prose(124))), 1002)
		cases.add(fmt.Sprint("fragments of opcode ", op), fragmented(op, closePayload(1000, "ab"), 2), 1002)
	}
	ten := wsCase{name: "ten pings"}
	for i := range 10 {
		ten.input += masked(wsFin|wsPing, fmt.Sprint(i))
		ten.replies = append(ten.replies, frameOf(wsPong, fmt.Sprint(i)))
	}
	return append(cases, ten)
}

func reservedCases() (cases wsCases) {
	good, ping := masked(wsFin|wsText, "good"), masked(wsFin|wsPing, "")
	for rsv := byte(1); rsv < 8; rsv++ {
		for _, op := range []byte{wsText, wsBinary, wsPing, wsClose} {
			cases.add(fmt.Sprint("bits ", rsv, " in opcode ", op), good+masked(wsFin|rsv<<4|op, "")+ping, 1002, frameOf(wsText, "good"))
		}
	}
	for _, op := range []byte{3, 4, 5, 6, 7, 11, 12, 13, 14, 15} {
		cases.add(fmt.Sprint("opcode ", op), good+masked(wsFin|op, "x")+ping, 1002, frameOf(wsText, "good"))
	}
	return cases
}

func fragmentationCases() (cases wsCases) {
	first, middle, last := masked(wsText, "a"), masked(wsContinue, "b"), masked(wsFin|wsContinue, "c")
	ping, pong, empty := masked(wsFin|wsPing, "p"), frameOf(wsPong, "p"), masked(wsContinue, "")
	cases.add("three fragments", first+middle+last, 0, frameOf(wsText, "abc"))
	cases.add("pings between", first+ping+middle+ping+last, 0, pong, pong, frameOf(wsText, "abc"))
	cases.add("a pong between", first+masked(wsFin|wsPong, "p")+last, 0, frameOf(wsText, "ac"))
	cases.add("two messages", first+last+masked(wsBinary, "\xff")+middle+last, 0, frameOf(wsText, "ac"), frameOf(wsBinary, "\xffbc"))
	cases.add("all empty", masked(wsText, "")+empty+masked(wsFin|wsContinue, ""), 0, frameOf(wsText, ""))
	cases.add("empty ends", masked(wsText, "")+ping+middle+masked(wsFin|wsContinue, ""), 0, pong, frameOf(wsText, "b"))
	cases.add("a close between", first+masked(wsFin|wsClose, "")+last, 1000)
	cases.add("no first, final", last, 1002)
	cases.add("no first", middle+last, 1002)
	cases.add("one too many", first+last+last, 1002, frameOf(wsText, "ac"))
	cases.add("a second first", first+first+last, 1002)
	cases.add("a whole message between", first+masked(wsFin|wsBinary, "x")+last, 1002)
	return cases
}

func textCases() (cases wsCases) {
	for _, s := range []string{
		"\x00", "\x7f", "\u0080", "\u07ff", "\u0800", "\ud7ff", "\ue000", "\ufeff", "\ufffd", "\ufffe", "\uffff",
		"\U00010000", "\U0010ffff", "κόσμε", prose(100),
	} {
		cases.add(fmt.Sprintf("good %.8x", s), masked(wsFin|wsText, s), 0, frameOf(wsText, s))
		cases.add(fmt.Sprintf("good %.8x in fragments", s), fragmented(wsText, s, 1), 0, frameOf(wsText, s))
	}
	// The last byte of each is the first that is bad: a lone continuation, a form that is
	// too long, a surrogate, a value past U+10FFFF, or a character that is cut short.
	for _, s := range []string{
		"\x80", "\xbf", "é\x80", "\xc0", "\xc1", "\xe0\x9f", "\xf0\x8f", "\xed\xa0", "\xed\xbf", "\xf4\x90", "\xf5", "\xf8", "\xfc",
		"\xfe", "\xff", "\xc2 ", "\xe1\x80 ", "\xf1\x80\x80 ", "\xc2\xc2", "\xf1\x80\xf1", strings.Repeat("a", 200) + "\xff",
	} {
		name := fmt.Sprintf("bad %x", s[max(0, len(s)-4):])
		cases.add(name, masked(wsFin|wsText, "κό"+s+strings.Repeat("a", 100)), 1007)
		cases.add(name+" in fragments", fragmented(wsText, s+"a", 1), 1007)
		cases.add(name+" and no more fragments", masked(wsText, "a")+masked(wsContinue, s), 1007)
		unfinished := masked(wsFin|wsText, s+"never sent")
		cases.add(name+" and no more of the frame", unfinished[:len(unfinished)-len("never sent")], 1007)
	}
	for _, s := range []string{"\xc2", "\xe1", "\xe1\x80", "\xf1\x80\x80"} {
		cases.add(fmt.Sprintf("ends in %x", s), masked(wsFin|wsText, "a"+s), 1007)
		cases.add(fmt.Sprintf("ends in %x and an empty fragment", s), masked(wsText, s)+masked(wsFin|wsContinue, ""), 1007)
	}
	return cases
}

func closingCases() (cases wsCases) {
	closing := func(code int, reason string) string { return masked(wsFin|wsClose, closePayload(code, reason)) }
	for _, code := range []int{1000, 1001, 1002, 1003, 1007, 1008, 1009, 1010, 1011, 1012, 1013, 1014, 3000, 3999, 4000, 4999} {
		cases.add(fmt.Sprint("good code ", code), closing(code, ""), code)
	}
	for _, code := range []int{0, 999, 1004, 1005, 1006, 1015, 1016, 1100, 2000, 2999, 5000, 65535} {
		cases.add(fmt.Sprint("bad code ", code), closing(code, ""), 1002)
	}
	cases.add("no code", masked(wsFin|wsClose, ""), 1000)
	cases.add("half a code", masked(wsFin|wsClose, "\x03"), 1002)
	cases.add("the longest reason", closing(1000, prose(123)), 1000)
	cases.add("a reason that is not UTF-8", closing(1000, "κό\xed\xa0\x80"), 1007)
	cases.add("after a large message", masked(wsFin|wsText, prose(256*KiB))+closing(1000, ""), 1000, frameOf(wsText, prose(256*KiB)))
	cases.add("then a close", closing(1000, "")+closing(4000, ""), 1000)
	cases.add("then a ping", closing(1000, "")+masked(wsFin|wsPing, ""), 1000)
	cases.add("then a message", closing(1000, "")+masked(wsFin|wsText, "late"), 1000)
	return cases
}

func sizeCases() (cases wsCases) {
	text, data := prose(conformanceLimit), string(noise(conformanceLimit))
	cases.add("text at the limit", masked(wsFin|wsText, text), 0, frameOf(wsText, text))
	cases.add("binary at the limit", masked(wsFin|wsBinary, data), 0, frameOf(wsBinary, data))
	cases.add("text in fragments of 61", fragmented(wsText, prose(MiB), 61), 0, frameOf(wsText, prose(MiB)))
	cases.add("binary in fragments of 256 KiB", fragmented(wsBinary, data, 256*KiB), 0, frameOf(wsBinary, data))
	cases.add("a header over the limit", maskedHeader(wsFin|wsBinary, conformanceLimit+1), 1009)
	cases.add("fragments over the limit", masked(wsBinary, "a")+maskedHeader(wsContinue, conformanceLimit), 1009)
	cases.add("the largest length", maskedHeader(wsFin|wsBinary, 1<<16)[:2]+"\x7f\xff\xff\xff\xff\xff\xff\xffkey!", 1009)
	cases.add("a length that wraps 32 bits", maskedHeader(wsFin|wsBinary, 1<<16)[:2]+"\x00\x00\x00\x01\x00\x00\x00\x01key!", 1009)
	burst := wsCase{name: "a thousand messages"}
	for i := range 1000 {
		burst.input += masked(wsFin|wsText, fmt.Sprint(i))
		burst.replies = append(burst.replies, frameOf(wsText, fmt.Sprint(i)))
	}
	return append(cases, burst)
}

func compressionCases() (cases wsCases) {
	const first = wsDeflated | wsText
	hello := frameOf(wsText, "Hello")
	// These payloads are the examples in section 7.2.3 of RFC 7692.
	cases.add("one block", masked(wsFin|first, "\xf2\x48\xcd\xc9\xc9\x07\x00"), 0, hello)
	cases.add("fragments", fragmented(first, "\xf2\x48\xcd\xc9\xc9\x07\x00", 3), 0, hello)
	cases.add("a stored block", masked(wsFin|first, "\x00\x05\x00\xfa\xffHello\x00"), 0, hello)
	cases.add("a final block", masked(wsFin|first, "\xf3\x48\xcd\xc9\xc9\x07\x00\x00"), 0, hello)
	cases.add("two blocks", masked(wsFin|first, "\xf2\x48\x05\x00\x00\x00\xff\xff\xca\xc9\xc9\x07\x00"), 0, hello)
	cases.add("an empty block", masked(wsFin|first, "\x00"), 0, frameOf(wsText, ""))
	const refersBack = "\xf2\x00\x11\x00\x00" // "Hello", as a reference to an earlier "Hello"
	cases.add("a block after a final one", masked(wsFin|first, "\xf3\x48\xcd\xc9\xc9\x07\x00"+refersBack), 0, frameOf(wsText, "HelloHello"))
	cases.add("context that was not agreed", masked(wsFin|first, deflated("Hello", 1))+masked(wsFin|first, refersBack), 1007, hello)

	for _, n := range []int{16, 255, 256, 4 * KiB, 128 * KiB} {
		for _, level := range []int{flate.NoCompression, flate.HuffmanOnly, flate.BestCompression} {
			cases.add(fmt.Sprint(n, " at level ", level), fragmented(first, deflated(prose(n), level), 256), 0, frameOf(wsText, prose(n)))
		}
	}
	data, zeros := string(noise(conformanceLimit)), string(make([]byte, conformanceLimit))
	cases.add("noise at the limit", masked(wsFin|wsDeflated|wsBinary, deflated(data, 1)), 0, frameOf(wsBinary, data))
	cases.add("zeros at the limit", masked(wsFin|first, deflated(zeros, 1)), 0, frameOf(wsText, zeros))
	cases.add("zeros over the limit", masked(wsFin|first, deflated(zeros+"\x00", 1)), 1009)
	cases.add("a header far over the limit", maskedHeader(wsFin|first, 2*conformanceLimit), 1009)
	cases.add("endless final blocks", masked(wsFin|first, strings.Repeat("\x03\x00", 100)), 1009)
	cases.add("no payload", masked(wsFin|first, ""), 0, frameOf(wsText, ""))
	cases.add("a plain message after it", masked(wsFin|first, deflated("Hello", 1))+masked(wsFin|wsText, "Hello"), 0, hello, hello)
	cases.add("a ping between", masked(first, "\xf2\x48\xcd")+masked(wsFin|wsPing, "p")+masked(wsFin|wsContinue, "\xc9\xc9\x07\x00"), 0, frameOf(wsPong, "p"), hello)
	cases.add("text that is not UTF-8", masked(wsFin|first, deflated("a\xff", 1)), 1007)
	cases.add("a reserved type of block", masked(wsFin|first, "\x06\x00"), 1007)
	cases.add("a block that is cut short", masked(wsFin|first, "\x00\x40\x00\xbf\xffHello"), 1007)
	cases.add("the bit on a continuation", masked(first, "\xf2\x48\xcd")+masked(wsFin|wsDeflated|wsContinue, "\xc9\xc9\x07\x00"), 1002)
	cases.add("the bit on a ping", masked(wsFin|wsDeflated|wsPing, ""), 1002)
	cases.add("another bit", masked(wsFin|first|0x20, "\x00"), 1002)
	return cases
}

// trickle sends input a byte at a time, and waits until the server has read each. The
// middle of a long input goes in one piece.
func trickle(c *wsClient, conn *reactor.Conn, input string) error {
	const ends = 70
	for sent := 0; sent < len(input); {
		n := 1
		if sent == ends {
			n = max(1, len(input)-2*ends)
		}
		if _, err := io.WriteString(c, input[sent:sent+n]); err != nil {
			return err
		}
		for sent += n; conn.Stats().BytesIn < int64(sent); runtime.Gosched() {
			if _, err := conn.Write(nil); err != nil {
				return nil // The server has closed.
			}
		}
	}
	return nil
}

func TestWebSocketConformance(t *testing.T) {
	for kind, cases := range map[string]func() wsCases{
		"framing": framingCases, "pings": pingCases, "reserved": reservedCases, "fragmentation": fragmentationCases,
		"text": textCases, "closing": closingCases, "sizes": sizeCases, "compression": compressionCases,
	} {
		t.Run(kind, func(t *testing.T) {
			var offer []string
			if kind == "compression" {
				offer = []string{wsOffer}
			}
			for _, tc := range cases() {
				t.Run(tc.name+"/at once", func(t *testing.T) { tc.run(t, offer, false) })
				t.Run(tc.name+"/a byte at a time", func(t *testing.T) { tc.run(t, offer, true) })
			}
		})
	}
}

func (tc wsCase) run(t *testing.T, offer []string, slowly bool) {
	s := serveWS(t, wsEcho, reactor.WithMessageLimit(conformanceLimit), reactor.WithCompression())
	c, ws := s.open(offer...)
	sent := async(func() error {
		if slowly {
			return trickle(c, ws.Conn(), tc.input)
		}
		return errOf(io.WriteString(c, tc.input))
	})
	for _, want := range tc.replies {
		c.expectFrame(want.Op, want.Payload)
	}
	ok(t, await(t, sent))
	code := tc.code
	if code == 0 {
		c.echoes()
		c.sendClose(closePayload(1000, ""))
		code = 1000
	}
	c.expectClose(code)
	if code <= 1001 {
		ok(t, s.closeErr())
	} else {
		wantCloseCode(t, s.closeErr(), code)
	}
}
