package reactor

import (
	"cmp"
	"fmt"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"time"
)

// This file is the options of WebSockets, and the rule for origins that one of them extends.

// A webSocketConfig is what those options were given. A WebSocket does not keep it.
type webSocketConfig struct {
	origins      []webOrigin
	anyOrigin    bool
	subprotocols []string
	compress     bool
	messageLimit int
}

// WithSubprotocols makes Upgrade choose the first of these names that the client offers. If the
// client offers none of them, the WebSocket opens with no subprotocol, and a browser that asked
// for one fails the connection. A Sec-WebSocket-Protocol header that was set on the
// ResponseWriter is treated as one more name, at the end of the list. A client offers the names,
// and those of that header in its request.
func WithSubprotocols(names ...string) SocketOption {
	names = slices.Clone(names)
	return SocketOption{"WithSubprotocols", anyWebSocket, func(cfg *socketConfig) error {
		for _, name := range names {
			if name == "" || strings.ContainsFunc(name, isNotInToken) {
				return fmt.Errorf("%q is not an HTTP token", name)
			}
		}
		cfg.subprotocols = names
		return nil
	}}
}

func isNotInToken(r rune) bool {
	return r <= ' ' || r > '~' || strings.ContainsRune(`"(),/:;<=>?@[\]{}`, r)
}

// WithCompression makes Upgrade agree to permessage-deflate (RFC 7692) if the client offers
// it, and makes a client offer it. Each message is compressed on its own, so an idle connection holds nothing for it. A
// message that is under 256 bytes, or does not shrink, is sent as it is. An offer that needs
// a window below 32 KiB is declined, and the WebSocket opens without compression.
//
// The size of a compressed message tells an eavesdropper about its content. Do not
// compress messages that mix a secret with text that others can choose.
func WithCompression() SocketOption {
	return SocketOption{"WithCompression", anyWebSocket, func(cfg *socketConfig) error {
		cfg.compress = true
		return nil
	}}
}

// WithHeartbeat makes a WebSocket ping its client when either direction has been silent for d, which
// also keeps proxies from timing it out. Any input from the client counts as an answer. Without an
// answer, the connection is aborted with [ErrHeartbeat] once the client has acknowledged no output
// for d, or d after it has acknowledged the ping. So a slow reader stays connected while it works
// through a backlog. Pings and pongs do not wait for [Conn.Go], [Conn.Await] or any other pause.
//
// The client's kernel acknowledges output before the client reads it, so d must be long enough
// for the client to read its whole receive buffer. The default is 20s, and 0 turns the
// heartbeat off. A dialled WebSocket treats its server in the same way. An event stream sends a
// comment every d, which the client must only acknowledge. No other connection takes this option.
func WithHeartbeat(d time.Duration) SocketOption {
	return SocketOption{"WithHeartbeat", anyWebSocket | byServeEvents, func(cfg *socketConfig) error { return setAtLeast(&cfg.heartbeat, d, 0) }}
}

// WithMessageLimit closes a WebSocket with code 1009 if its peer sends a message of more than
// n bytes, counted after inflating. A frame that is too long is refused as soon as its header
// arrives, and inflating stops at the limit. The default of [WithInputLimit] rises to make room
// for n. Only WebSockets take this option. The default is 1 MiB, and the maximum is 1 GiB.
func WithMessageLimit(n int) SocketOption {
	return SocketOption{"WithMessageLimit", anyWebSocket, func(cfg *socketConfig) error {
		return setBetween(&cfg.messageLimit, n, 1, 1<<30)
	}}
}

// WithPublishRate keeps one client from pushing a whole room past its output limit. While more than
// half of a group's other members are congested, a client whose callbacks publish to that group is
// read at bytesPerSecond, after a burst of 1 MiB. The same holds if more than half, and at least
// two, of the members with or without compression are congested. Bytes count after inflating.
// Only WebSockets take this option, and 0 turns it off. The default is 256 KiB for Upgrade, and 0 for
// a dialled WebSocket, whose server is a feed that the program has chosen.
func WithPublishRate(bytesPerSecond int) SocketOption {
	return SocketOption{"WithPublishRate", anyWebSocket, func(cfg *socketConfig) error { return setAtLeast(&cfg.publishRate, bytesPerSecond, 0) }}
}

// WithOrigins makes Upgrade accept pages from these origins, such as "https://app.example", or
// from any origin with "*". "https://*.example.com" stands for the subdomains at any depth, and not
// for example.com itself. A request is always accepted if it
// has no Origin header, or if its Origin matches its Host header. Any other request gets 403.
//
// The comparison ignores case and default ports, and treats ws as http and wss as https. For a
// request under TLS, an http Origin does not match the Host. A browser sends the user's cookies
// whichever site opens the WebSocket, so do not use "*" if users log in by cookie.
func WithOrigins(origins ...string) SocketOption {
	var parsed []webOrigin
	var err error
	for _, text := range origins {
		if o, ok := parseOrigin(text); ok && !strings.Contains(strings.TrimPrefix(o.host, "*."), "*") && o.host != "*." {
			parsed = append(parsed, o)
		} else if text != "*" {
			err = fmt.Errorf(`%q is neither "*" nor of the form "https://app.example" or "https://*.example.com"`, text)
		}
	}
	anyOrigin := slices.Contains(origins, "*")
	return SocketOption{"WithOrigins", byUpgrade, func(cfg *socketConfig) error {
		cfg.origins, cfg.anyOrigin = parsed, anyOrigin
		return err
	}}
}

// A webOrigin is a site, in a form that can be compared.
type webOrigin struct{ scheme, host, port string }

func parseOrigin(text string) (_ webOrigin, ok bool) {
	u, err := url.Parse(text)
	if err != nil || u.Scheme == "" || u.Hostname() == "" || u.User != nil || u.RequestURI() != "/" || u.Fragment != "" {
		return webOrigin{}, false
	}
	o := webOrigin{u.Scheme, strings.ToLower(u.Hostname()), u.Port()}
	switch o.scheme {
	case "http", "ws":
		o.scheme, o.port = "http", cmp.Or(o.port, "80")
	case "https", "wss":
		o.scheme, o.port = "https", cmp.Or(o.port, "443")
	}
	return o, true
}

func (o webOrigin) matches(pattern webOrigin) bool {
	if domain, anySubdomain := strings.CutPrefix(pattern.host, "*"); anySubdomain && len(o.host) > len(domain) && strings.HasSuffix(o.host, domain) {
		pattern.host = o.host
	}
	return o == pattern
}

func (cfg *webSocketConfig) allowsOrigin(r *http.Request) bool {
	lines := r.Header.Values("Origin")
	if len(lines) == 0 || cfg.anyOrigin {
		return true // Only a browser sends an Origin, and only a browser needs the protection.
	}
	page, ok := parseOrigin(lines[0])
	if !ok || len(lines) > 1 {
		return false
	}
	// A plain request may be from an https page, through a proxy that has ended its TLS.
	scheme := "https"
	if r.TLS == nil && page.scheme == "http" {
		scheme = "http"
	}
	own, _ := parseOrigin(scheme + "://" + r.Host)
	return page == own || slices.ContainsFunc(cfg.origins, page.matches)
}
