package reactor

import (
	"cmp"
	"context"
	"crypto/rand"
	"crypto/tls"
	"encoding/base64"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptrace"
	"net/url"
	"slices"
	"strings"
	"time"
	"unique"
)

// This file is the client's opening handshake, from section 4.1 of RFC 6455. After it, a client
// differs from a server only in which side masks.

// DialWebSocket opens a WebSocket to a server, and returns when setup has run on the loop. On a
// loop it is therefore an error. req gives the URL, whose scheme is ws, wss, http or https, and the
// headers. Its context applies to the handshake alone. Package net/http does that handshake, through
// the proxy that the environment names, and follows no redirect. If the server answers with another
// status than 101, errors.As finds a [*HandshakeError] in the error. No error shows the URL's
// password or query, and no callback follows one.
//
// The WebSocket then has no goroutine, and behaves as one from [Loop.Upgrade] does, with the server
// as its peer. Each frame needs a mask of its own, so raw writes are an error, and a [Group] copies
// each message for a client. Like any dialled connection, it is read however much output it has.
//
// DialWebSocket takes the options of [Loop.Dial], and [WithSubprotocols], [WithCompression],
// [WithHeartbeat], [WithMessageLimit] and [WithPublishRate]. [WithTLS] configures the TLS of a wss
// URL, and [WithOpenTimeout] limits the whole handshake.
func (l *Loop) DialWebSocket(req *http.Request, setup func(*WebSocket) WebSocketHandler, opts ...SocketOption) (*WebSocket, error) {
	cfg, err := newProtocolConfig(byDialWebSocket, setup != nil, opts)
	if err != nil {
		return nil, opError("DialWebSocket", err)
	}
	ctx, cancel := l.openingContext(cfg)
	defer cancel()
	ws, err := l.dialWebSocket(ctx, req, *cfg, setup)
	return ws, opError("DialWebSocket", err)
}

// ConnectWebSocket is [Loop.DialWebSocket] with the reconnection of [Loop.Connect], and returns at
// once. It calls request before each attempt, off the loop, so that a token can be fresh. The
// context ends at the open timeout, or when the Connector does. An attempt that fails has no
// callback, and is logged. If OnClose is nil, so is a WebSocket that ends with an error, such as a message
// over [WithMessageLimit]. It also takes [WithReconnectDelay]. Like a feed from a goroutine, its
// server is not slowed for a group's slow members unless you give [WithPublishRate].
func (l *Loop) ConnectWebSocket(request func(context.Context) (*http.Request, error), setup func(*WebSocket) WebSocketHandler, opts ...SocketOption) (*Connector, error) {
	cfg, err := newProtocolConfig(byConnectWebSocket, setup != nil, opts)
	if err != nil || request == nil {
		return nil, opError("ConnectWebSocket", cmp.Or(err, errNoFunc))
	}
	k := &Connector{loop: l, cfg: cfg}
	cfg.source = k
	attempt := func(ctx context.Context) error {
		req, err := request(ctx)
		if err != nil {
			return withoutURL(err)
		}
		_, err = l.dialWebSocket(ctx, req, *cfg, func(ws *WebSocket) WebSocketHandler {
			defer k.use(ws.c)
			h := setup(ws)
			if h.OnClose == nil { // Otherwise nobody would learn of the gap in a feed.
				h.OnClose = func(_ *WebSocket, err error) {
					if err != nil && !errors.Is(err, net.ErrClosed) {
						l.log.slog().Warn("reactor: a Connector's WebSocket failed", "err", withoutSecrets(err, req.URL))
					}
				}
			}
			return h
		})
		return err
	}
	k.attempts = &attempts{start: func() error { return k.attemptOffLoop(attempt) }}
	if err := k.dial(); err != nil {
		return nil, opError("ConnectWebSocket", err)
	}
	return k, nil
}

// A HandshakeError is a server's refusal to open a WebSocket. Use it as a pointer.
type HandshakeError struct {
	StatusCode int
	Header     http.Header
	Body       []byte   // its first KiB
	_          struct{} // Fields may be added.
}

// Error gives the status alone, since a server may repeat a secret in the rest.
func (e *HandshakeError) Error() string {
	return fmt.Sprintf("the server answered with status %d %s", e.StatusCode, http.StatusText(e.StatusCode))
}

// openingContext returns a context that ends at the open timeout, and at Shutdown or Quit.
func (l *Loop) openingContext(cfg *socketConfig) (context.Context, context.CancelFunc) {
	return context.WithTimeoutCause(l.dialling, cmp.Or(cfg.openTimeout, never/2), ErrOpenTimeout)
}

// dialWebSocket gives up when either ctx or req's own context ends.
func (l *Loop) dialWebSocket(ctx context.Context, req *http.Request, cfg socketConfig, setup func(*WebSocket) WebSocketHandler) (*WebSocket, error) {
	switch {
	case req == nil || req.URL == nil:
		return nil, errors.New("nil request or URL")
	case l.alarm != nil:
		return nil, errOnlyPipes
	case l.dialling.Err() != nil:
		return nil, net.ErrClosed
	}
	opening, cancel := context.WithCancelCause(req.Context())
	defer cancel(nil)
	defer context.AfterFunc(ctx, func() { cancel(context.Cause(ctx)) })()

	nc, terms, err := cfg.shakeHands(opening, req)
	if _, refused := err.(*HandshakeError); refused {
		return nil, err
	} else if err != nil {
		return nil, withoutSecrets(cmp.Or(context.Cause(opening), err), req.URL)
	}
	ws := &WebSocket{terms: unique.Make(terms)}
	cfg.protocol, cfg.tls, cfg.secure = ws, nil, false // Any TLS session is open already.
	if _, err := l.open(nc, &cfg, nil, func(c *Conn) Handler { return ws.start(c, setup) }); err != nil {
		nc.Close()
		return nil, err
	}
	return ws, nil
}

// shakeHands returns a connection on which the server has agreed to the terms. It puts what came
// behind the response in cfg.input.
func (cfg *socketConfig) shakeHands(ctx context.Context, req *http.Request) (nc net.Conn, _ webSocketTerms, err error) {
	req = req.Clone(httptrace.WithClientTrace(ctx, &httptrace.ClientTrace{GotConn: func(got httptrace.GotConnInfo) { nc = got.Conn }}))
	if err := cfg.makeOffer(req); err != nil {
		return nil, webSocketTerms{}, err
	}
	transport := &http.Transport{
		Proxy: http.ProxyFromEnvironment, TLSClientConfig: cmp.Or(cfg.tls, new(tls.Config)).Clone(),
		DisableKeepAlives: true, DisableCompression: true,
		DialContext: func(_ context.Context, network, address string) (net.Conn, error) {
			return movable(cmp.Or(cfg.dialer, new(net.Dialer)).DialContext(ctx, network, address))
		},
	}
	transport.TLSClientConfig.NextProtos = []string{"http/1.1"} // HTTP/2 has no upgrade.
	defer transport.CloseIdleConnections()                      // This ends a TLS handshake that is under way.
	response, err := transport.RoundTrip(req)
	if err != nil {
		return nil, webSocketTerms{}, err
	}
	terms, err := cfg.checkAnswer(req, response)
	if err != nil {
		response.Body.Close()
		return nil, webSocketTerms{}, err
	}
	nc.SetReadDeadline(time.Unix(1, 0)) // The body now gives only what net/http has read ahead.
	cfg.input, _ = io.ReadAll(response.Body)
	cfg.session = response.TLS
	return nc, terms, nc.SetReadDeadline(time.Time{})
}

// makeOffer turns req into the request for a WebSocket.
func (cfg *webSocketConfig) makeOffer(req *http.Request) error {
	scheme, known := map[string]string{"ws": "http", "http": "http", "wss": "https", "https": "https"}[strings.ToLower(req.URL.Scheme)]
	switch {
	case !known:
		return errors.New("the URL's scheme must be ws, wss, http or https")
	case cmp.Or(req.Method, http.MethodGet) != http.MethodGet || req.Body != nil && req.Body != http.NoBody:
		return errors.New("a WebSocket needs the method GET, and no body")
	}
	h := make(http.Header)
	for name, values := range req.Header {
		if name = http.CanonicalHeaderKey(name); !ownHeaders[name] || name == "Sec-Websocket-Protocol" {
			h[name] = append(h[name], values...)
		}
	}
	req.URL.Scheme, req.Header, req.Close = scheme, h, false
	if user := req.URL.User; user != nil && h.Get("Authorization") == "" {
		password, _ := user.Password()
		req.SetBasicAuth(user.Username(), password)
	}
	var key [16]byte
	rand.Read(key[:])
	h.Set("Upgrade", "websocket")
	h.Set("Connection", "Upgrade")
	h.Set("Sec-Websocket-Version", "13")
	h.Set("Sec-Websocket-Key", base64.StdEncoding.EncodeToString(key[:]))
	if names := slices.Concat(cfg.subprotocols, h.Values("Sec-Websocket-Protocol")); len(names) > 0 {
		h.Set("Sec-Websocket-Protocol", strings.Join(names, ", "))
	}
	if cfg.compress {
		h.Set("Sec-Websocket-Extensions", withoutContext)
	}
	return nil
}

// checkAnswer returns the terms that the server has chosen from the offer in req.
func (cfg *webSocketConfig) checkAnswer(req *http.Request, response *http.Response) (webSocketTerms, error) {
	terms, h := webSocketTerms{form: maskedForm, messageLimit: cfg.messageLimit}, response.Header
	if response.StatusCode != http.StatusSwitchingProtocols {
		body, _ := io.ReadAll(io.LimitReader(response.Body, 1<<10))
		return terms, &HandshakeError{StatusCode: response.StatusCode, Header: h, Body: body}
	}
	chosen := slices.Collect(listItems(h.Values("Sec-Websocket-Protocol")))
	terms.subprotocol = firstOffered(chosen, req.Header.Values("Sec-Websocket-Protocol"))
	extensions := slices.Collect(listItems(h.Values("Sec-Websocket-Extensions")))
	if len(extensions) == 1 && cfg.compress {
		terms.compress, terms.keepsWindow = readDeflateAnswer(extensions[0])
	}
	switch {
	case !listHas(h.Values("Upgrade"), "websocket") || !listHas(h.Values("Connection"), "upgrade"):
		return terms, errors.New("the server did not upgrade to a WebSocket")
	case !slices.Equal(h.Values("Sec-Websocket-Accept"), []string{acceptKey(req)}):
		return terms, errors.New("the server's Sec-WebSocket-Accept does not match the key")
	case len(chosen) > 1: // It may be repeating the offer, in which some clients put a token.
		return terms, errors.New("the server chose more than one subprotocol")
	case len(chosen) == 1 && terms.subprotocol == "":
		return terms, fmt.Errorf("the server chose the subprotocol %.100q, which was not offered", chosen[0])
	case len(extensions) > 0 && !terms.compress:
		return terms, fmt.Errorf("the server chose the extension %.100q, which was not offered", strings.Join(extensions, ", "))
	case terms.compress:
		terms.form = maskedDeflatedForm
	}
	return terms, nil
}

// withoutURL hides the URL that package url or net/http has put in an error.
func withoutURL(err error) error {
	switch inner, has := errors.AsType[*url.Error](err); {
	case !has:
		return err
	case inner.Op == "parse": // Even its reason can quote a part of the password.
		return errors.New("the URL is not valid")
	default:
		return opError(inner.Op, withoutURL(inner.Err))
	}
}

// withoutSecrets hides u's query and password in an error, which may quote a server that repeats them.
func withoutSecrets(err error, u *url.URL) error {
	password, _ := u.User.Password()
	text := err.Error()
	hide := func(mark, secret string) {
		if len(secret) >= 6 {
			text = strings.ReplaceAll(text, secret, "…")
		} else if secret != "" { // By itself it would match chance text, and the gaps would give it away.
			text = strings.ReplaceAll(text, mark+secret, mark+"…")
		}
	}
	hide("?", u.RawQuery)
	hide(u.User.Username()+":", password)
	return &rewordedError{text, err}
}

type rewordedError struct {
	text string
	err  error
}

func (e *rewordedError) Error() string { return e.text }
func (e *rewordedError) Unwrap() error { return e.err }
