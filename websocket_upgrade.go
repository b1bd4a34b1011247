package reactor

import (
	"bytes"
	"crypto/sha1"
	"encoding/base64"
	"errors"
	"fmt"
	"iter"
	"net/http"
	"slices"
	"strings"
	"unique"
)

// This file is the server's opening handshake, from section 4.2 of RFC 6455.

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
// By default a request is accepted only if it has no Origin, or its Origin matches its Host;
// see [WithOrigins]. Upgrade takes [WithSubprotocols], [WithCompression], [WithHeartbeat],
// [WithMessageLimit] and [WithPublishRate], and all the options of [Loop.Adopt] except WithTLS and WithProxyProtocol.
// The default for [WithUnsentLimit] is 64 KiB here, so that a slow client's backlog waits in
// its groups, where it is shared, and not in its socket.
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
