package reactor

import (
	"fmt"
	"strings"
	"testing"
)

// proxyCases has headers, and the addresses in them or "bad".
var proxyCases = func() map[string]string {
	v2 := func(command, family byte, body string) string {
		return proxyStart2 + string([]byte{command, family, byte(len(body) >> 8), byte(len(body))}) + body
	}
	const ipv4, none = "\xc0\x00\x02\x01\xc0\x00\x02\x02\x13\x88\x01\xbb", "<nil> <nil>"
	zeros := func(n int) string { return strings.Repeat("\x00", n) }
	return map[string]string{
		"PROXY TCP4 192.0.2.1 192.0.2.2 5000 443\r\n":                     "192.0.2.1:5000 192.0.2.2:443",
		"PROXY TCP6 2001:db8::1 ::ffff:192.0.2.2 0 65535\r\n":             "[2001:db8::1]:0 192.0.2.2:65535",
		"PROXY TCP6 ::1 127.0.0.2 5000 443\r\n":                           "[::1]:5000 127.0.0.2:443",
		"PROXY TCP4 127.0.0.2 ::1 5000 443\r\n":                           "127.0.0.2:5000 [::1]:443",
		"PROXY UNKNOWN\r\n":                                               none,
		"PROXY UNKNOWN " + strings.Repeat("x", 91) + "\r\n":               none,
		v2(0x21, 0x11, ipv4):                                              "192.0.2.1:5000 192.0.2.2:443",
		v2(0x21, 0x11, ipv4+"\x04\x01\x00"+zeros(256)):                    "192.0.2.1:5000 192.0.2.2:443",
		v2(0x21, 0x21, zeros(15)+"\x01"+zeros(15)+"\x02\x00\x03\x00\x04"): "[::1]:3 [::2]:4",
		v2(0x21, 0x31, "/a"+zeros(106)+"/b"+zeros(106)):                   "/a /b",
		v2(0x21, 0x12, ipv4):                                              none, v2(0x21, 0x00, ""): none, v2(0x20, 0x11, ipv4): none, v2(0x20, 0xff, ""): none,

		"G": "bad", "PROXY \r\n": "bad", "PROXY UNKNOWN\n": "bad", "PROXY UNKNOWN " + strings.Repeat("x", 92) + "\r\n": "bad",
		"PROXY TCP4 192.0.2.1 192.0.2.2 5000\r\n": "bad", "PROXY TCP4 192.0.2.1  192.0.2.2 1 2\r\n": "bad",
		"PROXY TCP5 ::1 ::1 1 2\r\n": "bad", "PROXY TCP4 localhost ::1 1 2\r\n": "bad", "PROXY TCP6 ::1%a ::1 1 2\r\n": "bad",
		"PROXY TCP6 ::1 ::1 01 2\r\n": "bad", "PROXY TCP6 ::1 ::1 1 65536\r\n": "bad", "PROXY TCP6 ::1 ::1 1 \r\n": "bad",
		v2(0x11, 0x11, ipv4): "bad", v2(0x22, 0x11, ipv4): "bad", v2(0x21, 0x41, ipv4): "bad", v2(0x21, 0x13, ipv4): "bad",
		v2(0x21, 0x11, ipv4[:11]): "bad", v2(0x21, 0x21, ipv4): "bad",
	}
}()

func TestProxyHeadersAreParsedOrRefused(t *testing.T) {
	for header, want := range proxyCases {
		h, err := parseProxyHeader([]byte(header + "what follows\r\n"))
		got := fmt.Sprint(h.remote, h.local)
		if err != nil {
			got = "bad"
		}
		if got != want || err == nil && h.size != len(header) {
			t.Errorf("%q: got %s in %d bytes, want %s", header, got, h.size, want)
		}
	}
}

// FuzzProxyHeader holds that the verdict does not depend on how much has arrived.
func FuzzProxyHeader(f *testing.F) {
	for header := range proxyCases {
		f.Add([]byte(header + "more"))
	}
	f.Fuzz(func(t *testing.T, input []byte) {
		whole, wholeErr := parseProxyHeader(input)
		if whole.size > len(input) || (whole.remote == nil) != (whole.local == nil) {
			t.Fatalf("got %+v from %d bytes", whole, len(input))
		}
		for n := range min(len(input), 400) {
			part, err := parseProxyHeader(input[:n:n])
			undecided := err == nil && part.size == 0 && (whole.size == 0 || n < whole.size)
			if !undecided && (err != wholeErr || fmt.Sprint(part.size, part.remote, part.local) != fmt.Sprint(whole.size, whole.remote, whole.local)) {
				t.Fatalf("%d bytes gave %v, %v; all of them gave %v, %v", n, part, err, whole, wholeErr)
			}
		}
	})
}
