//go:build unix

package websockets

import (
	"bytes"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/reactor/reactor"
	"github.com/reactor/reactor/interop/internal/rig"
)

// A dialled is reactor's client, with what its callbacks get.
type dialled struct {
	*reactor.WebSocket
	t        *testing.T
	messages chan reactor.Message
	closed   chan error
}

// dial returns a client that has had a peer's welcome. It always offers compression.
func dial(t *testing.T, loops *reactor.Reactor, url string, opts ...reactor.SocketOption) *dialled {
	t.Helper()
	d := &dialled{t: t, messages: make(chan reactor.Message, 100), closed: make(chan error, 1)}
	_, config := rig.Certificates()
	config.ServerName, config.NextProtos = "127.0.0.1", []string{"h2", "http/1.1"}
	opts = append(opts, reactor.WithTLS(config), reactor.WithSubprotocols(offered...), reactor.WithCompression())
	request := rig.Must(http.NewRequestWithContext(t.Context(), http.MethodGet, url, nil))
	var err error
	d.WebSocket, err = loops.NextLoop().DialWebSocket(request, func(*reactor.WebSocket) reactor.WebSocketHandler {
		return reactor.WebSocketHandler{
			OnMessage: func(_ *reactor.WebSocket, m reactor.Message) error {
				d.messages <- reactor.Message{Data: bytes.Clone(m.Data), Text: m.Text}
				return nil
			},
			OnClose: func(_ *reactor.WebSocket, err error) { d.closed <- err; close(d.messages) },
		}
	}, opts...)
	rig.Check(t, err)
	if got := d.Subprotocol(); got != "second" {
		t.Errorf("the subprotocol is %q, want second", got)
	}
	d.expect(textMessage("welcome"))
	return d
}

func textMessage(s string) reactor.Message { return reactor.Message{Data: []byte(s), Text: true} }

func (d *dialled) expect(want reactor.Message) {
	d.t.Helper()
	select {
	case got, open := <-d.messages:
		if !open {
			d.t.Fatalf("closed with %v, want %.40q", <-d.closed, want.Data)
		} else if got.Text != want.Text || !bytes.Equal(got.Data, want.Data) {
			d.t.Fatalf("got %.40q (%d bytes, text %v), want %.40q (%d, %v)", got.Data, len(got.Data), got.Text, want.Data, len(want.Data), want.Text)
		}
	case <-time.After(rig.Patience):
		d.t.Fatalf("got nothing, want %.40q", want.Data)
	}
}

// expectClose checks what OnClose gets, which is nil for 1000 and 1001.
func (d *dialled) expectClose(code int, reason string) {
	d.t.Helper()
	err := rig.Receive(d.t, d.closed)
	if e, found := errors.AsType[*reactor.CloseError](err); code <= 1001 && err != nil || code > 1001 && (!found || e.Code != code || e.Reason != reason) {
		d.t.Errorf("OnClose got %v after a close with %d %q", err, code, reason)
	}
}

// echoMixedSizes sends all its messages before it looks at any answer.
func (d *dialled) echoMixedSizes(compressed bool) {
	noise := make([]byte, 70_000)
	rand.NewChaCha8([32]byte{}).Read(noise)
	var messages []reactor.Message
	for i, repeats := range []int{0, 1, 20, 200, 200, 10_000, 65_000} {
		size := []int{70_000, 0, 125, 126, 65535, 65536, 1}[i]
		messages = append(messages, textMessage(strings.Repeat("größe 世🙂", repeats)), reactor.Message{Data: noise[:size]})
	}
	for _, m := range messages {
		rig.Check(d.t, d.Write(m))
	}
	for _, m := range messages {
		d.expect(m)
	}
	// About 1.1 MB of text goes each way, and 0.2 MB of bytes that do not shrink.
	const between = 700_000
	if s := d.Conn().Stats(); s.BytesIn < between != compressed || s.BytesOut < between != compressed {
		d.t.Errorf("%d bytes came and %d left, with compression %v", s.BytesIn, s.BytesOut, compressed)
	}
}

func TestTheClientTalksToOtherServers(t *testing.T) {
	for name, start := range peers {
		for _, secure := range []bool{false, true} {
			for _, compress := range []bool{false, true} {
				t.Run(fmt.Sprintf("%s,TLS=%v,compression=%v", name, secure, compress), func(t *testing.T) {
					t.Parallel()
					url, log := start(t, secure, compress)
					loops := rig.Reactor(t)
					quiet := dial(t, loops, url, reactor.WithHeartbeat(time.Second))

					d := dial(t, loops, url)
					d.echoMixedSizes(compress)
					rig.Check(t, d.Write(textMessage("ping")))
					log.Await(t, "pong größe\n")
					if n := loops.Stats().Bridged; n > 0 {
						t.Errorf("%d connections are bridged, want none", n)
					}

					for _, code := range []int{1000, 1008, 4001} {
						d := dial(t, loops, url)
						rig.Check(t, d.Close(code, "adiós"))
						d.expectClose(code, "adiós")
						log.Await(t, fmt.Sprintf("closed %d adiós\n", code))
					}
					for _, code := range []int{1001, 1011, 4999} {
						d := dial(t, loops, url)
						rig.Check(t, d.Write(textMessage(fmt.Sprintf("close %d refusé", code))))
						d.expectClose(code, "refusé")
						log.Await(t, fmt.Sprintf("closed %d ", code))
					}

					// The client sends a second ping only if it has heard the answer to the first.
					log.Await(t, "(?s)pinged.*pinged")
					rig.Check(t, quiet.Write(textMessage("still here")))
					quiet.expect(textMessage("still here"))
				})
			}
		}
	}
}
