package reactor

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"testing"
	"unicode/utf8"
)

// readInPieces gives input to a messageReader as OnData would, step bytes at a time. It
// returns a line for each message and control frame, and for the error that ended them.
func readInPieces(t *testing.T, input []byte, step int, role form) (events []string) {
	const limit = 300
	r, in := new(messageReader), new(Buffer)
	for piece := range slices.Chunk(input, step) {
		in.Write(piece)
		for {
			op, payload, err := r.readFrame(in, &webSocketTerms{form: role, compress: true, messageLimit: limit})
			if err == errWouldBlock {
				break
			}
			switch isMessage := op == opText || op == opBinary; {
			case err == nil && isMessage && r.compressed:
				var m Message
				m, err = inflaters.New().(*inflater).message(Message{Data: payload}, limit, nil)
				payload = m.Data
			case op == opText && !utf8.Valid(payload):
				t.Fatalf("the text %q was let in", payload)
			case op == opClose:
				_, err = parseClose(payload)
			}
			if closeErr, ok := errors.AsType[*CloseError](err); err != nil && (!ok || !isCloseCode(closeErr.Code)) {
				t.Fatalf("%v has no close code", err)
			} else if err != nil {
				return append(events, err.Error())
			}
			if len(payload) > limit {
				t.Fatalf("a message of %d bytes was let in", len(payload))
			}
			events = append(events, fmt.Sprintf("%d %q", op, payload))
			if op == opText || op == opBinary {
				r.endMessage(in)
			}
		}
		r.cutGap(in)
		if most := deflatedLimit(limit) + maxClientHeader + maxShortLength; in.Len() > most {
			t.Fatalf("%d bytes are held, want at most %d", in.Len(), most)
		}
	}
	return events
}

func FuzzWebSocketFrames(f *testing.F) {
	const key = "\x00\x00\x00\x00"
	f.Add([]byte("\x81\x85\x37\xfa\x21\x3d\x7f\x9f\x4d\x51\x58\x88\x82"+key+"\x03\xe8"), uint8(1))
	f.Add([]byte("\x01\x82"+key+"a\xe4\x89\x81"+key+"p\x00\x80"+key+"\x80\x82"+key+"\xb8\x96"), uint8(3))
	f.Add([]byte("\xc1\x87"+key+"\xf2\x48\xcd\xc9\xc9\x07\x00\xc2\x88"+key+"\xf3\x48\xcd\xc9\xc9\x07\x00\x00"), uint8(5))
	f.Add([]byte("\x01\x02a\xe4\x89\x01p\x80\x02\xb8\x96\xc1\x07\xf2\x48\xcd\xc9\xc9\x07\x00\x88\x00"), uint8(2))
	f.Add([]byte("\x82\xfe\x00\x80abcd"+strings.Repeat("x", 128)), uint8(70))
	f.Fuzz(func(t *testing.T, input []byte, step uint8) {
		for _, role := range []form{deflatedForm, maskedDeflatedForm} {
			whole, cut := readInPieces(t, input, len(input)+1, role), readInPieces(t, input, int(step)+1, role)
			if !slices.Equal(whole, cut) {
				t.Fatalf("at once: %q\nin pieces: %q", whole, cut)
			}
		}
		if checkFrames([][]byte{input}) == nil { // What a server may write raw, a client must be able to read.
			for _, event := range readInPieces(t, input, len(input)+1, maskedForm) {
				if strings.HasPrefix(event, "reactor:") && !strings.Contains(event, "1009") {
					t.Fatalf("checkFrames let in %q, for which a client says %s", input, event)
				}
			}
		}
	})
}

func FuzzWebSocketUnmask(f *testing.F) {
	f.Add([]byte(strings.Repeat("plain text ", 20)), uint32(0x01020304), uint8(3))
	f.Add([]byte(strings.Repeat("a", 99)+"\x80"+strings.Repeat("a", 99)), uint32(0), uint8(77))
	f.Fuzz(func(t *testing.T, input []byte, key uint32, at uint8) {
		want, wantASCII := bytes.Clone(input), true
		for i := range want {
			want[i] ^= byte(key >> (i % 4 * 8))
			wantASCII = wantASCII && want[i] < utf8.RuneSelf
		}
		got, k, split := bytes.Clone(input), maskKey(key), min(int(at), len(input))
		if first, second := k.unmask(got[:split]), k.unmask(got[split:]); !bytes.Equal(got, want) || (first && second) != wantASCII {
			t.Fatalf("got %x (ASCII: %v, %v), want %x (%v)", got, first, second, want, wantASCII)
		}
	})
}

// wantTextState checks the automaton against package utf8, with the text cut in two.
func wantTextState(t *testing.T, text []byte, split int) {
	rest := text
	for r, size := utf8.DecodeRune(rest); r != utf8.RuneError || size > 1; r, size = utf8.DecodeRune(rest) {
		rest = rest[size:]
	}
	wantWhole, wantBad := len(rest) == 0, utf8.FullRune(rest)
	if got := textWhole.after(text[:split]).after(text[split:]); (got == textWhole) != wantWhole || (got == textBad) != wantBad {
		t.Fatalf("%x cut at %d: got state %d, want whole: %v, bad: %v", text, split, got, wantWhole, wantBad)
	}
}

func TestEveryByteAfterEveryStateOfTextAgreesWithPackageUTF8(t *testing.T) {
	for _, start := range []string{"", "\xc2", "\xe0", "\xe1", "\xed", "\xf0", "\xf1", "\xf4", "\xff"} {
		for b := range 256 {
			for _, end := range []string{"", "\x80", "\x9f", "\xbf", "\x8f\x80", "\x90\x80", "\x80\x80\x80", strings.Repeat("a", 32)} {
				text := append(append([]byte(start), byte(b)), end...)
				wantTextState(t, text, 0)
				wantTextState(t, text, len(start)+1)
			}
		}
	}
}

func FuzzWebSocketText(f *testing.F) {
	f.Add([]byte("sixteen of ASCII"+"größer, 日本語, 🙂 and on \xf4\x8f\xbf"), uint8(19))
	f.Fuzz(func(t *testing.T, text []byte, at uint8) { wantTextState(t, text, min(int(at), len(text))) })
}

// A request is refused, or gets a response that a client can parse and that has only what was offered.
func FuzzWebSocketHandshake(f *testing.F) {
	const good = "Upgrade: websocket\r\nConnection: Upgrade\r\nSec-WebSocket-Version: 13\r\nSec-WebSocket-Key: dGhlIHNhbXBsZSBub25jZQ==\r\n"
	f.Add(good + "Origin: https://app.test:443\r\nSec-WebSocket-Protocol: x, chat\r\n")
	f.Add(good + "Origin: wss://pages.test\r\nSec-WebSocket-Extensions: a, permessage-deflate; server_max_window_bits=\"15\"; client_max_window_bits\r\n")
	cfg, _ := newProtocolConfig(byUpgrade, true, []SocketOption{WithOrigins("https://pages.test"), WithSubprotocols("chat"), WithCompression()})
	f.Fuzz(func(t *testing.T, headers string) {
		r, err := http.ReadRequest(bufio.NewReader(strings.NewReader("GET / HTTP/1.1\r\nHost: app.test\r\n" + headers + "\r\n")))
		if err != nil {
			return
		}
		if status, reason := cfg.checkRequest(r, http.Header{}); reason != "" {
			if status/100 != 4 {
				t.Fatalf("refused with status %d", status)
			}
			return
		}
		if origin := strings.ToLower(r.Header.Get("Origin")); origin != "" && !strings.Contains(origin, "app.test") && !strings.Contains(origin, "pages.test") {
			t.Fatalf("the origin %q was let in", origin)
		}
		terms, answer := cfg.negotiate(r, nil)
		rest := bufio.NewReader(bytes.NewReader(answer))
		response, err := http.ReadResponse(rest, r)
		if err != nil || response.StatusCode != http.StatusSwitchingProtocols || rest.Buffered() > 0 {
			t.Fatalf("the response is %v with %d more bytes, and the error %v", response, rest.Buffered(), err)
		}
		for _, name := range []string{"Sec-WebSocket-Protocol", "Sec-WebSocket-Extensions"} {
			if chosen, _, _ := strings.Cut(response.Header.Get(name), ";"); !strings.Contains(strings.Join(r.Header.Values(name), ","), chosen) {
				t.Fatalf("%q was chosen, but not offered", chosen)
			}
		}
		if agreed := response.Header.Get("Sec-WebSocket-Extensions") != ""; agreed != terms.compress {
			t.Fatalf("the response says that compression is %v, and the WebSocket %v", agreed, terms.compress)
		}
	})
}
