//go:build unix

package reactor_test

import (
	"io"
	"net"
	"os"
	"testing"
	"testing/synctest"
	"time"

	"github.com/reactor/reactor"
)

func TestAnOrdinaryLoopServesAPipe(t *testing.T) {
	s := serveOn(t, newReactor(t), "pipe", echoHandler, reactor.WithKeepAlive(time.Minute), reactor.WithNagle())
	p, c := s.connect()
	equal(t, c.RemoteAddr().String(), "pipe")
	sent := p.sendAll(noise(4 * MiB))
	p.expectRest(noise(4 * MiB))
	ok(t, await(t, sent))
	ok(t, s.closeErr())
}

func TestAPipeHasBuffersAndHalfClose(t *testing.T) {
	a, end := pipeEnds(t)
	b := newPeer(t, end)
	a.send("request")
	ok(t, a.closeWrite())
	b.expectRest([]byte("request"))
	b.send("reply")
	ok(t, b.Close())
	a.expectRest([]byte("reply"))
	wantErr(t, errOf(b.Read(make([]byte, 1))), net.ErrClosed)
}

func TestAPipesDeadlinesKeepTheBubblesTime(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p, _ := pipeEnds(t)
		start := time.Now()
		p.SetReadDeadline(start.Add(time.Hour))
		p.SetWriteDeadline(start.Add(2 * time.Hour))
		wantErr(t, errOf(p.Read(make([]byte, 1))), os.ErrDeadlineExceeded)
		equal(t, time.Since(start), time.Hour)
		n, err := p.Write(noise(16 * MiB))
		wantErr(t, err, os.ErrDeadlineExceeded)
		atLeast(t, n, 1)
		equal(t, time.Since(start), 2*time.Hour)
	})
}

func TestAnAdoptedEndIsClosedButItsPipeIsNot(t *testing.T) {
	p, end := pipeEnds(t)
	l := newLoop(t)
	c := must(l.Adopt(end, use(echoHandler)))
	wantErr(t, end.Close(), net.ErrClosed)
	wantErr(t, errOf(l.Adopt(end, use(echoHandler))), net.ErrClosed)
	p.ping()
	c.Abort(nil)
	wantErr(t, errOf(p.Read(make([]byte, 1))), io.EOF)
}
