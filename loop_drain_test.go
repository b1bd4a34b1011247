//go:build unix

package reactor_test

import (
	"context"
	"net"
	"testing"
	"time"

	"github.com/reactor/reactor"
)

// awaitRefusal waits until a listener has closed, which frees its port.
func awaitRefusal(t *testing.T, addr net.Addr) {
	t.Helper()
	eventually(t, "the listener closes", func() bool {
		ln, err := net.Listen("tcp", addr.String())
		return err == nil && ln.Close() == nil
	})
}

func TestDrainFinishesInboundConnectionsAndLeavesTheRest(t *testing.T) {
	r, backend, events := newReactor(t, reactor.WithLoops(2)), listen(t, "tcp"), make(chan string, 16)
	must(r.NextLoop().Dial("tcp", backend.Addr().String(), use(narrator("dialled", events, nil))))
	expectEvents(t, events, "dialled open")
	toBackend := accept(t, backend)
	a := must(r.Listen("tcp", loopback, use(narrator("accepted", events, func(c *reactor.Conn, _ string) error { return c.Close() }))))
	client := dial(t, a.Addr())
	expectEvents(t, events, "accepted open")
	pc := must(r.ListenPacket("udp", loopback, echoPacket))

	short, cancel := context.WithTimeout(t.Context(), 20*time.Millisecond)
	defer cancel()
	same(t, r.Drain(short), context.DeadlineExceeded)
	expectEvents(t, events, "accepted shutdown")
	awaitRefusal(t, a.Addr())
	wantErr(t, errOf(r.Listen("tcp", loopback, use(echoHandler))), net.ErrClosed)
	done := async(func() error { return r.Drain(t.Context()) })

	dial(t, pc.LocalAddr()).ping()
	must(r.NextLoop().Dial("tcp", backend.Addr().String(), use(echoHandler)))
	accept(t, backend).ping()
	ours, theirs := socketPair()
	late := must(r.NextLoop().Adopt(ours, use(narrator("adopted", events, nil)), reactor.WithInput([]byte("early\n"))))
	expectEvents(t, events, "adopted open", "adopted early", "adopted shutdown")

	client.sendAll([]byte("last\n"))
	expectEvents(t, events, "accepted last", "accepted close")
	fallsAsleep(t, late.Loop())
	equal(t, len(done), 0)
	late.Close()
	theirs.Close()
	ok(t, await(t, done))
	expectEvents(t, events, "adopted close")
	ok(t, r.Drain(t.Context()))
	toBackend.send("still there\n")
	expectEvents(t, events, "dialled still there")

	go shutdown(r)
	expectEvents(t, events, "dialled shutdown")
}

func TestShutdownAfterDrainDoesNotRepeatOnShutdownAndCloseCutsDrainShort(t *testing.T) {
	began := make(chan bool, 2)
	s := serve(t, reactor.Handler{OnShutdown: func(*reactor.Conn) error { began <- true; return nil }})
	_, c := s.connect()
	onLoop(t, c.Loop(), func() { s.closed <- s.r.Drain(t.Context()) })
	wantErrText(t, s.closeErr(), "on a loop")
	done := async(func() error { return s.r.Drain(t.Context()) })
	await(t, began)
	short, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
	defer cancel()
	same(t, s.r.Shutdown(short), context.DeadlineExceeded)
	wantErr(t, await(t, done), net.ErrClosed)
	equal(t, len(began), 0)
	ok(t, s.r.Drain(t.Context()))
}

func TestDrainWaitsForAConnectionThatIsBetweenAcceptAndItsLoop(t *testing.T) {
	picking, picked := make(chan struct{}), make(chan struct{})
	s := serve(t, reactor.Handler{OnShutdown: func(c *reactor.Conn) error { c.WriteString("goodbye"); return c.Close() }},
		reactor.WithLoopPicker(func([]*reactor.Loop, net.Addr) *reactor.Loop { close(picking); <-picked; return nil }))
	p := dial(t, s.Addr())
	await(t, picking)
	short, cancel := context.WithTimeout(t.Context(), 20*time.Millisecond)
	defer cancel()
	err := s.r.Drain(short)
	close(picked)
	same(t, err, context.DeadlineExceeded)
	p.expectRest([]byte("goodbye"))
}
