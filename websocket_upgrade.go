package reactor

import (
	"bytes"
	"cmp"
	"crypto/sha1"
	"encoding/base64"
	"errors"
	"fmt"
	"iter"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"time"
	"unique"
)

// This file has the server's opening handshake, from section 4.2 of RFC 6455, and the options that
// only connections with a protocol take.

// Upgrade answers a WebSocket request, and moves its connection from net/http to the
// loop, after which the connection has no goroutine. Call it from an http.Handler, and
// then return without using w. Any listener works. But a connection that cannot move, as under TLS
// without [Adoptable] or [Reactor.Listener], is bridged: it behaves the same, and keeps a goroutine.
//
// setup runs on the loop, and Upgrade waits for it, so setup may use r and a framework's pooled
// context. On a loop, Upgrade is therefore an error. The 101 response is sent after
// setup has returned, and before anything that was written to the WebSocket. So by the time a
// client sees the response, it is in the groups that setup added it to. The response includes
// the headers that were set on w, such as cookies. Since nothing is sent during setup, all that
// setup writes must fit [WithOutputLimit].
//
// By default a request is accepted only if it has no Origin, or its Origin matches its Host; see
// [WithOrigins]. Upgrade takes [WithSubprotocols], [WithCompression], [WithHeartbeat],
// [WithMessageLimit] and [WithPublishRate], and all the options of [Loop.Adopt] except WithTLS and
// WithProxyProtocol. The default for [WithUnsentLimit] is 64 KiB here, so that a slow client's
// backlog waits in its groups, where it is shared, and not in its socket.
//
// On an error the client has been answered, and no callback follows. The status is 400, 405 or
// 426 for a bad request, 403 for an Origin that is not allowed, 503 once Shutdown has begun,
// and 500, which is also logged, for a bad option or a w that cannot be hijacked.
func (l *Loop) Upgrade(w http.ResponseWriter, r *http.Request, setup func(*WebSocket) WebSocketHandler, opts ...SocketOption) (*WebSocket, error) {
	ws, err := l.upgrade(w, r, setup, opts)
	return ws, opError("Upgrade", err)
}

func (l *Loop) upgrade(w http.ResponseWriter, r *http.Request, setup func(*WebSocket) WebSocketHandler, opts []SocketOption) (*WebSocket, error) {
	cfg, err := newProtocolConfig(byUpgrade, setup != nil, opts)
	if err != nil {
		return nil, l.refuse(w, r, 0, err)
	}
	if status, reason := cfg.checkRequest(r, w.Header()); reason != "" {
		return nil, l.refuse(w, r, status, errors.New(reason))
	}
	// WriteHeader would make net/http send the 101 before setup, and after Hijack it would make
	// net/http log an error. Only a writer like gin's, which merely records the status, can be told.
	if _, records := w.(interface{ WriteHeaderNow() }); records {
		w.WriteHeader(http.StatusSwitchingProtocols)
	}
	nc, rw, err := http.NewResponseController(w).Hijack()
	if err != nil {
		return nil, l.refuse(w, r, 0, err)
	}
	terms, response := cfg.negotiate(r, w.Header())
	ws := &WebSocket{terms: unique.Make(terms)}
	cfg.protocol = ws
	if err := l.openHijacked(r, nc, rw, cfg, response, func(c *Conn) Handler { return ws.start(c, setup) }); err != nil {
		return nil, err
	}
	return ws, nil
}

// checkRequest returns the status and reason with which to refuse r, or an empty reason.
// It adds the headers that go with that status to answer.
func (cfg *webSocketConfig) checkRequest(r *http.Request, answer http.Header) (status int, reason string) {
	switch {
	case r.ProtoMajor != 1 || r.ProtoMinor < 1:
		return http.StatusBadRequest, "a WebSocket needs HTTP/1.1"
	case r.Method != http.MethodGet:
		answer.Set("Allow", http.MethodGet)
		return http.StatusMethodNotAllowed, "a WebSocket needs the method GET"
	case !listHas(r.Header.Values("Upgrade"), "websocket") || !listHas(r.Header.Values("Connection"), "upgrade"):
		return http.StatusBadRequest, "the request does not ask to upgrade to a WebSocket"
	case r.ContentLength != 0:
		return http.StatusBadRequest, "a WebSocket request cannot have a body"
	case !slices.Equal(r.Header.Values("Sec-Websocket-Version"), []string{"13"}):
		answer.Set("Upgrade", "websocket")
		answer.Set("Connection", "Upgrade")
		answer.Set("Sec-Websocket-Version", "13")
		return http.StatusUpgradeRequired, "Sec-WebSocket-Version must be 13"
	case !isKey(r.Header.Values("Sec-Websocket-Key")):
		return http.StatusBadRequest, "Sec-WebSocket-Key must be 16 bytes in base64"
	case !cfg.allowsOrigin(r):
		return http.StatusForbidden, "the Origin is not allowed"
	}
	return 0, ""
}

func isKey(lines []string) bool {
	if len(lines) != 1 {
		return false
	}
	key, err := base64.StdEncoding.DecodeString(lines[0])
	return err == nil && len(key) == 16
}

// acceptKey returns the server's proof that it has read r as a request for a WebSocket.
func acceptKey(r *http.Request) string {
	const guid = "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"
	sum := sha1.Sum([]byte(r.Header.Get("Sec-Websocket-Key") + guid))
	return base64.StdEncoding.EncodeToString(sum[:])
}

// ownHeaders are not taken from the user, since the handshake decides them or a 101 cannot have them.
var ownHeaders = map[string]bool{
	"Upgrade": true, "Connection": true, "Content-Length": true, "Transfer-Encoding": true,
	"Sec-Websocket-Accept": true, "Sec-Websocket-Protocol": true, "Sec-Websocket-Extensions": true,
}

// negotiate chooses the subprotocol and compression, and returns the 101 response.
func (cfg *webSocketConfig) negotiate(r *http.Request, extra http.Header) (webSocketTerms, []byte) {
	terms := webSocketTerms{form: frameForm, messageLimit: cfg.messageLimit}
	response := bytes.NewBuffer(make([]byte, 0, 256))
	response.WriteString("HTTP/1.1 101 Switching Protocols\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n")
	fmt.Fprintf(response, "Sec-WebSocket-Accept: %s\r\n", acceptKey(r))

	ours := slices.Concat(cfg.subprotocols, extra.Values("Sec-Websocket-Protocol"))
	if terms.subprotocol = firstOffered(ours, r.Header.Values("Sec-Websocket-Protocol")); terms.subprotocol != "" {
		fmt.Fprintf(response, "Sec-WebSocket-Protocol: %s\r\n", terms.subprotocol)
	}
	if answer := acceptDeflate(r.Header.Values("Sec-Websocket-Extensions")); cfg.compress && answer != "" {
		terms.compress, terms.form = true, deflatedForm
		fmt.Fprintf(response, "Sec-WebSocket-Extensions: %s\r\n", answer)
	}
	extra.WriteSubset(response, ownHeaders)
	response.WriteString("\r\n")
	return terms, response.Bytes()
}

// firstOffered returns the first of names that a header's lines list, or "".
func firstOffered(names, lines []string) string {
	for _, name := range names {
		for offered := range listItems(lines) {
			if offered == name {
				return name
			}
		}
	}
	return ""
}

// listItems yields the items of a header that is a list with commas, on one line or several.
func listItems(lines []string) iter.Seq[string] {
	return func(yield func(string) bool) {
		for _, line := range lines {
			for item := range splitOutsideQuotes(line, ',') {
				if item != "" && !yield(item) {
					return
				}
			}
		}
	}
}

// splitOutsideQuotes yields the parts of s, trimmed. A separator in a quoted string does not count.
func splitOutsideQuotes(s string, separator byte) iter.Seq[string] {
	return func(yield func(string) bool) {
		start, quoted := 0, false
		for i := 0; i < len(s); i++ {
			switch {
			case s[i] == '"':
				quoted = !quoted
			case s[i] == '\\' && quoted:
				i++
			case s[i] == separator && !quoted:
				if !yield(trimSpace(s[start:i])) {
					return
				}
				start = i + 1
			}
		}
		yield(trimSpace(s[start:]))
	}
}

func listHas(lines []string, token string) bool {
	for item := range listItems(lines) {
		if len(item) == len(token) && strings.EqualFold(item, token) { // Equal lengths rule out non-ASCII letters that fold to ASCII.
			return true
		}
	}
	return false
}

// trimSpace removes what HTTP counts as white space.
func trimSpace(s string) string { return strings.Trim(s, " \t") }

// A webSocketConfig is what the options of WebSockets were given. A WebSocket does not keep it.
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

// WithCompression makes Upgrade agree to permessage-deflate (RFC 7692) if the client offers it, and
// makes a client offer it. Each message is compressed on its own, so an idle connection holds
// nothing for it. A message that is under 256 bytes, or does not shrink, is sent as it is. An offer
// that needs a window below 32 KiB is declined, and the WebSocket opens without compression.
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

// WithPublishRate keeps one connection from pushing a room past its output limit. While a group
// cannot keep up, a client that publishes to it is read at bytesPerSecond, after a burst of 1 MiB.
// That is while more than half of the other members are congested, or one that is still reading has
// a quarter of its [WithOutputLimit] queued, from any source. A client publishes through its
// callbacks, and the work of its [Conn.Go] and [Conn.Await]. Bytes count after inflating, and a
// message counts as at least 64.
//
// While a member has that much queued, all the clients that send more than talk also share one such
// rate, so that many connections gain a flood nothing. Talk is a sixteenth of the rate, in messages of
// up to 16 KiB. A member's larger messages wait for that shared rate before they reach OnMessage. They
// also wait while the group's loops are 4 MiB behind.
//
// Only WebSockets take this option, and 0 turns it off. The default is 256 KiB a second for
// Upgrade, and 0 for a dialled WebSocket, whose server is a feed that the program has chosen.
func WithPublishRate(bytesPerSecond int) SocketOption {
	return SocketOption{"WithPublishRate", anyWebSocket, func(cfg *socketConfig) error { return setAtLeast(&cfg.publishRate, bytesPerSecond, 0) }}
}

// WithOrigins makes Upgrade accept pages from these origins, such as "https://app.example", or from
// any origin with "*". "https://*.example.com" stands for the subdomains at any depth, and not for
// example.com itself. A request is always accepted if it has no Origin header, or if its Origin
// matches its Host header. Any other request gets 403.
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
