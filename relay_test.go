//go:build unix

package reactor_test

import (
	"crypto/tls"
	"fmt"
	"io"
	"os"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/reactor/reactor"
	"golang.org/x/sys/unix"
)

// A link is two peers with a relay between them.
type link struct {
	r       *reactor.Reactor
	peers   [2]peer
	sockets [2]peer // beneath any TLS
	ends    [2]*reactor.Conn
	closed  [2]chan error
	copied  atomic.Int64 // bytes that went through OnData
}

func newLink(t *testing.T, loops int, kinds [2]string) *link {
	return newLinkOn(t, newReactor(t, reactor.WithLoops(loops)), kinds)
}

func newLinkOn(t *testing.T, r *reactor.Reactor, kinds [2]string) *link {
	k := &link{r: r}
	for i, kind := range kinds {
		if kind == "TLS" {
			s := serveOn(t, k.r, "tcp", reactor.Handler{}, reactor.WithTLS(serverTLS()), reactor.WithLoopPicker(reactor.FewestConns))
			k.sockets[i] = dial(t, s.Addr())
			k.peers[i], k.ends[i] = k.sockets[i].secure(clientTLS()), s.conn()
		} else {
			k.peers[i], k.ends[i] = serveOn(t, k.r, kind, reactor.Handler{}, reactor.WithLoopPicker(reactor.FewestConns)).connect()
			k.sockets[i] = k.peers[i]
		}
	}
	for i, src := range k.ends {
		relay := reactor.Relay(src, k.ends[1-i])
		h := relay
		k.closed[i] = make(chan error, 1)
		h.OnData = func(c *reactor.Conn, in *reactor.Buffer) error {
			k.copied.Add(int64(in.Len()))
			return relay.OnData(c, in)
		}
		h.OnClose = func(c *reactor.Conn, err error) { relay.OnClose(c, err); k.closed[i] <- err }
		src.SetHandler(h)
	}
	return k
}

func eachLink(t *testing.T, f func(*testing.T, *link)) {
	for i, kinds := range [][2]string{{"tcp", "tcp"}, {"tcp", "tcp"}, {"tcp", "unix"}, {"tcp", "TLS"}, {"TLS", "tcp"}} {
		t.Run(fmt.Sprint(kinds, "/loops=", 1+i%2), func(t *testing.T) { f(t, newLink(t, 1+i%2, kinds)) })
	}
}

func checkRelayPassesEverything(t *testing.T, k *link) {
	const size = 6 * MiB
	a, b := k.peers[0], k.peers[1]
	sent := a.sendAll(noise(size))
	b.expectRest(noise(size))
	ok(t, await(t, sent))
	sent = b.sendAll(noise(size)) // The other direction is still open.
	a.expectRestSlowly(noise(size))
	ok(t, await(t, sent))
	for i := range 2 {
		k.sockets[i].Close()
		ok(t, await(t, k.closed[i]))
	}
	atLeast(t, min(k.r.Stats().BytesIn, k.r.Stats().BytesOut), 2*size)
}

func TestARelayPassesEverythingAndHalfCloses(t *testing.T) { eachLink(t, checkRelayPassesEverything) }

func TestARelaySplicesBulkDataWithOnePipeForItsLoop(t *testing.T) {
	if !epoll {
		t.Skip("only Linux has splice")
	}
	k := newLink(t, 1, [2]string{"tcp", "tcp"})
	before := countResources().descriptors
	for i := range 32 {
		must(k.peers[i%2].Write(noise(256 * KiB)))
		sameBytes(t, k.peers[1-i%2].read(256*KiB), noise(256*KiB))
	}
	atMost(t, k.copied.Load(), 32*256*KiB*3/4)
	equal(t, countResources().descriptors, before+2)

	// A new handler gets all that follows.
	k.ends[0].SetHandler(echoHandler)
	must(k.peers[0].Write(noise(64 * KiB)))
	sameBytes(t, k.peers[0].read(64*KiB), noise(64*KiB))
}

func TestUrgentDataNeitherEndsNorStallsARelay(t *testing.T) {
	k := newLink(t, 1, [2]string{"tcp", "tcp"})
	must(k.peers[0].Write(noise(64 * KiB)))
	sameBytes(t, k.peers[1].read(64*KiB), noise(64*KiB))
	release := hold(t, k.ends[0].Loop())
	rawConn(k.peers[0].Conn).Control(func(fd uintptr) { ok(t, unix.Sendto(int(fd), []byte("!"), unix.MSG_OOB, nil)) })
	ok(t, await(t, k.peers[0].sendAll([]byte("the rest"))))
	release()
	contains(t, string(must(io.ReadAll(k.peers[1]))), "the rest")
}

func TestARelayPassesOnAResetAfterWhatCameBefore(t *testing.T) {
	eachLink(t, func(t *testing.T, k *link) {
		release := hold(t, k.ends[0].Loop())
		must(k.peers[0].Write(noise(20 * KiB)))
		k.sockets[0].reset()
		release()
		sameBytes(t, k.peers[1].read(20*KiB), noise(20*KiB))
		if k.ends[1].LocalAddr().Network() == "tcp" {
			k.peers[1].expectReset()
		}
		wantErr(t, await(t, k.closed[0]), unix.ECONNRESET)
		wantErr(t, await(t, k.closed[1]), unix.ECONNRESET)
	})
}

func TestAStalledRelayHoldsItsWatermarksAndStillHearsOfAFailure(t *testing.T) {
	eachLink(t, func(t *testing.T, k *link) {
		flood(k.peers[0])
		eventually(t, "congestion", k.ends[1].Congested)
		fallsAsleep(t, k.ends[0].Loop())
		atMost(t, k.ends[1].Buffered(), (256+65)*KiB)
		atMost(t, k.r.Stats().Memory, 512*KiB)
		k.ends[0].Abort(errBoom)
		wantErr(t, await(t, k.closed[1]), errBoom)
	})
}

func TestRelayAfterInspectingInput(t *testing.T) {
	r := newReactor(t, reactor.WithLoops(2))
	backend := must(r.Listen("tcp", loopback, use(echoHandler), reactor.WithTLS(serverTLS())))
	s := serveOn(t, r, "tcp", reactor.Handler{OnData: reactor.Frames(reactor.Lines, func(client *reactor.Conn, line []byte) error {
		server, err := r.NextLoop().Dial("tcp", backend.Addr().String(), func(server *reactor.Conn) reactor.Handler {
			return reactor.Relay(server, client)
		}, reactor.WithTLS(&tls.Config{RootCAs: roots(), ServerName: string(line)}))
		if err == nil {
			client.SetHandler(reactor.Relay(client, server))
		}
		return err
	})})
	p, _ := s.connect()
	p.sendAll(append([]byte("localhost\n"), noise(MiB)...))
	p.expectRest(noise(MiB))

	p, _ = s.connect()
	p.send("other.test\n")
	p.expectReset()
}

func TestADestinationThatHasClosedEndsTheSource(t *testing.T) {
	for _, when := range []string{"before", "after"} {
		s := serve(t, reactor.Handler{})
		_, dst := s.connect()
		p, src := s.connect()
		if when == "after" {
			src.SetHandler(reactor.Relay(src, dst))
			fallsAsleep(t, src.Loop())
		}
		dst.Abort(errBoom)
		wantErr(t, s.closeErr(), errBoom)
		if when == "before" {
			src.SetHandler(reactor.Relay(src, dst))
		} else {
			p.send("for nobody")
		}
		p.expectReset()
	}
}

func TestARelayCarriesOnAtShutdown(t *testing.T) {
	k := newLink(t, 2, [2]string{"tcp", "tcp"})
	done := async(func() error { return shutdown(k.r) })
	awaitRefusal(t, k.ends[0].LocalAddr())
	checkRelayPassesEverything(t, k)
	ok(t, await(t, done))
}

func TestPaceHearsOfEveryByteThatARelayMoves(t *testing.T) {
	eachLink(t, func(t *testing.T, k *link) {
		const size = 4 * MiB
		heard, largest, tooSoon, next := 0, 0, 0, time.Now()
		k.ends[0].PaceReads(func(n int) time.Duration {
			if time.Now().Before(next) {
				tooSoon++
			}
			heard, largest, next = heard+n, max(largest, n), time.Now().Add(time.Millisecond)
			return time.Millisecond
		})
		k.peers[0].sendAll(noise(size))
		k.peers[1].expectRest(noise(size))
		onLoop(t, k.ends[0].Loop(), func() {})
		equal(t, []int{heard, tooSoon}, []int{size, 0})
		atMost(t, largest, 64*KiB)
	})
}

func TestARelayReadsASourceWhoseOwnOutputIsCongested(t *testing.T) {
	k := newLink(t, 1, [2]string{"tcp", "tcp"})
	flood(k.peers[1])
	eventually(t, "congestion", k.ends[0].Congested)
	fallsAsleep(t, k.ends[0].Loop())
	k.peers[0].send("the other way")
	k.peers[1].expect("the other way")
}

func TestClosingARelaysSourceEndsTheDestinationsOutput(t *testing.T) {
	k := newLink(t, 1, [2]string{"tcp", "tcp"})
	fallsAsleep(t, k.ends[0].Loop())
	ok(t, k.ends[0].Close())
	k.peers[0].expectRest(nil)
	k.peers[0].Close()
	k.peers[1].expectRest(nil)
}

func TestARelayWaitsOnlyBrieflyForTheLastInputOfAFailedDestination(t *testing.T) {
	for _, delay := range []time.Duration{100 * time.Millisecond, 2 * time.Second} {
		runInBubble(t, delay.String(), func(t *testing.T) {
			s := serveOn(t, newReactor(t, reactor.WithSynctest(), reactor.WithLoops(2)), "pipe", reactor.Handler{})
			client, src := s.connect()
			backend, dst := s.connect()
			src.SetHandler(reactor.Relay(src, dst))
			dst.SetHandler(reactor.Relay(dst, src))
			synctest.Wait()

			release := hold(t, dst.Loop()) // The source's write finds the failure before dst is read.
			backend.send("last words")
			backend.Close()
			must(client.Write(noise(32 * KiB)))
			pass(delay)
			inTime := delay < time.Second
			if inTime {
				release()
				client.expect("last words")
			}
			n, err := client.Read(make([]byte, 1))
			if n > 0 || os.IsTimeout(err) {
				t.Fatalf("got %d bytes and %v, want the end of the connection", n, err)
			}
		})
	}
}

func TestSplicingNeverOvertakesInputThatAHandlerLeft(t *testing.T) {
	k := newLink(t, 1, [2]string{"tcp", "tcp"})
	relay := reactor.Relay(k.ends[0], k.ends[1])
	h := relay
	h.OnData = func(c *reactor.Conn, in *reactor.Buffer) error {
		var allButOne reactor.Buffer
		p, _ := in.Next(in.Len() - 1)
		allButOne.Write(p)
		return relay.OnData(c, &allButOne)
	}
	h.OnEOF = func(c *reactor.Conn, in *reactor.Buffer) error { relay.OnData(c, in); return relay.OnEOF(c, in) }
	k.ends[0].SetHandler(h)
	k.peers[0].sendAll(noise(4 * MiB))
	k.peers[1].expectRest(noise(4 * MiB))
}

func TestAHandlerThatIsReplacedInOnDataStartsNoSplicing(t *testing.T) {
	k := newLink(t, 1, [2]string{"tcp", "tcp"})
	relay := reactor.Relay(k.ends[0], k.ends[1])
	release := hold(t, k.ends[0].Loop())
	k.ends[0].SetHandler(reactor.Handler{OnData: func(c *reactor.Conn, in *reactor.Buffer) error {
		c.SetHandler(echoHandler)
		return relay.OnData(c, in)
	}})
	must(k.peers[0].Write(noise(20 * KiB)))
	release()
	sameBytes(t, k.peers[1].read(20*KiB), noise(20*KiB))
	k.peers[0].ping()
}
