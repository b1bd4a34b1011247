package reactor

import (
	"bufio"
	"errors"
	"fmt"
	"net"
	"net/http"
	"slices"
	"time"
)

// A protocol gives a connection's bytes a structure, which the connection then keeps whole:
//
//	socket <-> transport <-> protocol <-> callbacks
//
// Input reaches a protocol as it reaches any Handler. The interface has the questions that only the
// connection knows when to ask. They are asked under its lock, except for skim and form.
type protocol interface {
	// form says how the protocol takes a Message, and which raw bytes it takes. It never changes.
	form() form

	// keepAlive returns what the watchdog is to send when the connection has been silent, and
	// whether the peer must answer it. Otherwise the peer must only acknowledge it.
	keepAlive() (output []byte, answered bool)

	// farewell gets the reason for a graceful close, and whether Shutdown or Drain has asked the
	// connection to finish. It returns the last output, and the error for OnClose. next is
	// closeCalled to send the FIN straight after that output, answerAwaited to hold the FIN while
	// skim looks for the peer's answer, or partingBegun to hold it while messages are still
	// delivered. The connection may ask again, or after its socket has failed.
	farewell(cause error, stopping bool) (output []byte, next change, forOnClose error)

	// roomAhead returns how much more input skim wants during a pause, given how much is waiting.
	roomAhead(waiting int) int

	// skim is called in place of OnData while messages cannot be delivered, so that the protocol
	// can deal with its own traffic. If the connection is closing, skim also drops the messages.
	skim(in *Buffer, closing bool)

	// midMessage reports whether a message has begun and not ended, given what OnData has left, or nil.
	// It is asked only on the loop.
	midMessage(in *Buffer) bool

	// heldInput returns the memory that the protocol takes for input, outside the Buffer. It is never 0
	// while the protocol holds a message.
	heldInput() int64

	// end lets go of that memory, at an abort and again at the close. It returns the error for
	// OnClose, given the connection's own.
	end(err error) error
}

var errHasProtocol = errors.New("the connection carries a protocol, which that would break")

// open is Adopt for a connection that speaks cfg.protocol, and returns when setup has. The greeting
// is sent after that, ahead of all other output. A connection that cannot move is bridged.
func (l *Loop) open(nc net.Conn, cfg *socketConfig, greeting []byte, setup func(*Conn) Handler) (*Conn, error) {
	returned := make(chan struct{})
	cfg.setup = new(func(c *Conn) Handler {
		defer close(returned)
		h := setup(c)
		c.mu.Lock()
		defer c.unlock()
		if !c.out.box.empty() { // newConn has reserved the first place.
			c.out.fillPlace(c.out.box, c.out.box.head, greeting)
		}
		return h
	})
	c, err := l.takeIn(nc, cfg)
	if _, immovable := errors.AsType[immovableError](err); immovable {
		c, err = l.bridge(nc, cfg, err)
	}
	if err == nil {
		<-returned
	}
	return c, err
}

// newProtocolConfig checks the arguments of a call that opens a connection with a protocol.
func newProtocolConfig(by origin, hasSetup bool, opts []SocketOption) (*socketConfig, error) {
	cfg := defaultSocketConfig(by)
	cfg.heartbeat, cfg.unsentLimit, cfg.messageLimit = 20*time.Second, 64<<10, 1<<20
	if by == byUpgrade {
		cfg.publishRate = 256 << 10
	}
	cfg.inputLimit = 0 // Its default depends on the message limit.
	fits := by
	if by&dialled == 0 {
		fits |= byAdopt
	}
	switch err := cfg.applyAll(fits, opts); {
	case err != nil:
		return nil, err
	case !hasSetup:
		return nil, errNoSetup
	case by&dialled == 0 && (cfg.tls != nil || cfg.proxies != nil):
		return nil, errors.New("WithTLS and WithProxyProtocol do not fit this call: give them to Reactor.Listener")
	case by != byConnectWebSocket && currentLoop() != nil:
		return nil, errOnLoop
	}
	if cfg.inputLimit == 0 { // The input holds an unfinished message, and perhaps an unfinished control frame.
		cfg.inputLimit = max(defaultInputLimit, deflatedLimit(cfg.messageLimit)+maxClientHeader+maxShortLength)
	}
	return cfg, nil
}

// openHijacked is open for a connection that net/http has given up. On an error it answers
// the client.
func (l *Loop) openHijacked(r *http.Request, nc net.Conn, rw *bufio.ReadWriter, cfg *socketConfig, response []byte, setup func(*Conn) Handler) error {
	early, _ := rw.Peek(rw.Reader.Buffered()) // net/http may have read past the request.
	cfg.input, cfg.session = slices.Concat(cfg.input, early), r.TLS
	_, err := l.open(nc, cfg, response, setup)
	if err != nil {
		status, reason := l.countRefusal(r, 0, err)
		nc.SetWriteDeadline(time.Now().Add(5 * time.Second))
		fmt.Fprintf(nc, "HTTP/1.1 %d %s\r\nConnection: close\r\nContent-Type: text/plain\r\nContent-Length: %d\r\n\r\n%s\n",
			status, http.StatusText(status), len(reason)+1, reason)
		nc.Close()
	}
	return err
}

// refuse answers a request with an error, which it returns. The status is 0 unless the client
// is at fault.
func (l *Loop) refuse(w http.ResponseWriter, r *http.Request, status int, err error) error {
	status, reason := l.countRefusal(r, status, err)
	http.Error(w, reason, status)
	return err
}

// countRefusal counts and logs a refusal, and returns what the client is to be told.
func (l *Loop) countRefusal(r *http.Request, status int, err error) (_ int, reason string) {
	l.counters.refused.Add(1)
	switch {
	case status != 0:
		l.log.slog().Debug("reactor: refused a request", "addr", r.RemoteAddr, "status", status, "err", err)
		return status, err.Error()
	case errors.Is(err, net.ErrClosed):
		return http.StatusServiceUnavailable, "the server is shutting down"
	}
	l.log.limited("reactor: answered a request with status 500", r.RemoteAddr, err)
	return http.StatusInternalServerError, "the server cannot open the connection"
}
