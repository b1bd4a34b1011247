//go:build unix

package reactor_test

import (
	"context"
	"encoding/binary"
	"fmt"
	"io"
	"net"
	"runtime"
	"runtime/debug"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/reactor/reactor"
	"golang.org/x/sys/unix"
)

func TestMemoryCountsWhatIsHeldWithNoLimit(t *testing.T) {
	eachTransport(t, func(t *testing.T, connect connectFunc) {
		s, p, c := connect(reactor.Handler{OnData: reactor.Frames(reactor.Lines, echoLine)})
		memory := func() int64 {
			onLoop(t, c.Loop(), func() {}) // A loop that has lost its core in a callback also seems to sleep.
			fallsAsleep(t, c.Loop())
			return s.r.Stats().Memory
		}
		p.ping()
		equal(t, memory(), 0)
		must(p.Write(make([]byte, MiB)))
		eventually(t, "half a line is held", func() bool { return memory() >= MiB })
		atMost(t, memory(), 3*MiB)
		p.send("\n")
		p.read(MiB + 1)
		equal(t, memory(), 0)
		c.Write(noise(32 * MiB))
		atLeast(t, memory(), int64(c.Buffered()))
		c.Abort(nil)
		equal(t, s.r.Stats().Memory, 0)
	})
}

func TestHogsAreAbortedAndAPoliteClientNoticesNothing(t *testing.T) {
	const limit, hogs = 8 * MiB, 300
	r := newReactor(t, reactor.WithLoops(2), reactor.WithMemoryLimit(limit))
	var most atomic.Int64
	h := reactor.Handler{OnData: reactor.Frames(reactor.LengthPrefixed(16*MiB), func(c *reactor.Conn, frame []byte) error {
		if string(frame) == "much" {
			frame = noise(512 * KiB)
		}
		c.Write(frame)
		most.Store(max(most.Load(), r.Stats().Memory))
		return nil
	})}
	calm, greedy := serveOn(t, r, "unix", h), serveOn(t, r, "unix", h)
	idle, _ := calm.connect()
	polite, _ := calm.connect()
	ask := func(p peer) { p.send("\x00\x00\x00\x04ping"); p.expect("ping") }
	before := heapInUse()

	var sending sync.WaitGroup
	for i := range hogs {
		p, _ := greedy.connect()
		sending.Go(func() {
			if i%2 == 0 { // This one sends half a huge frame, and the other never reads.
				p.Write(binary.BigEndian.AppendUint32(nil, 15*MiB))
				p.Write(noise(MiB / 2))
			} else {
				p.Write([]byte("\x00\x00\x00\x04much\x00\x00\x00\x04much\x00\x00\x00\x04much"))
			}
		})
		ask(polite)
	}
	sending.Wait()
	for _, l := range r.Loops() {
		fallsAsleep(t, l)
	}
	atMost(t, most.Load(), limit*5/4)
	atMost(t, r.Stats().Memory, limit)
	atLeast(t, r.Stats().Memory, limit/2)           // No more were aborted than had to be.
	atMost(t, heapInUse()-before, limit+hogs*3*KiB) // The test's own ends of the connections count too.
	evicted := len(greedy.closed)
	atLeast(t, evicted, hogs*3/4)
	for range evicted {
		wantErr(t, greedy.closeErr(), reactor.ErrMemoryLimit)
	}
	equal(t, r.Stats().ClosedLimit, int64(evicted))
	ask(polite)
	ask(idle)
}

func TestTheMemoryLimitTakesTheLargestFirstAndHoldsWithinACallback(t *testing.T) {
	s := serveOn(t, newReactor(t, reactor.WithMemoryLimit(10*MiB)), "unix", reactor.Handler{})
	var conns []*reactor.Conn
	for range 4 {
		_, c := s.connect()
		stall(t, c)
		conns = append(conns, c)
	}
	var held []int64
	var open []bool
	onLoop(t, conns[0].Loop(), func() {
		for i, size := range []int{MiB, 5 * MiB, 3 * MiB, 2 * MiB} {
			conns[i].Write(noise(size))
			held = append(held, s.r.Stats().Memory/MiB)
		}
		for _, c := range conns {
			open = append(open, errOf(c.Write(nil)) == nil)
		}
	})
	equal(t, held, []int64{1, 6, 9, 6})
	equal(t, open, []bool{true, false, true, true})
	wantErr(t, s.closeErr(), reactor.ErrMemoryLimit)
}

func TestTheMemoryLimitEndsAllWhoKeepASharedBacklogAlive(t *testing.T) {
	s := serveOn(t, newReactor(t, reactor.WithLoops(2), reactor.WithMemoryLimit(2*MiB)), "unix", reactor.Handler{})
	var g reactor.Group
	reader, c := s.connect()
	g.Add(c)
	for range 20 {
		_, c := s.connect()
		g.Add(c)
	}
	for range 400 {
		g.Write(noise(10 * KiB))
		atMost(t, s.r.Stats().Memory, 2*MiB*5/4) // Another loop may have passed the limit, and be about to evict.
		eventually(t, "it is within the limit", func() bool { return s.r.Stats().Memory <= 2*MiB })
		sameBytes(t, reader.read(10*KiB), noise(10*KiB))
	}
	for g.Len() > 1 {
		wantErr(t, s.closeErr(), reactor.ErrMemoryLimit)
	}
}

func TestASliceStillCountsAgainstItsHolderAfterWorkHasFailed(t *testing.T) {
	s := serveOn(t, newReactor(t, reactor.WithMemoryLimit(4*MiB)), "tcp", reactor.Handler{})
	_, hog := s.connect()
	_, modest := s.connect()
	stall(t, hog)
	stall(t, modest)
	large, gate := noise(3*MiB+512*KiB), make(chan struct{})
	hog.WriteShared(large)
	hog.Go(nil, func(context.Context, []byte, *reactor.Buffer) error { <-gate; return errBoom })
	hog.WriteShared(large)
	close(gate)
	eventually(t, "the work has failed", func() bool { return errOf(hog.Write(nil)) != nil })
	modest.Write(noise(MiB))
	wantErr(t, s.closeErr(), reactor.ErrMemoryLimit)
	ok(t, errOf(modest.Write(nil)))
}

func TestASliceThatIsQueuedTwiceCountsAgainstItsHolderToTheEnd(t *testing.T) {
	s := serveOn(t, newReactor(t, reactor.WithMemoryLimit(4*MiB)), "tcp", reactor.Handler{})
	p, hog := s.connect()
	_, modest := s.connect()
	stall(t, modest)
	setOption(t, hog, unix.SOL_SOCKET, unix.SO_SNDBUF, 64*KiB)
	p.Conn.(*net.TCPConn).SetReadBuffer(64 * KiB)
	large := noise(3*MiB + 512*KiB)
	hog.WriteShared(large)
	hog.WriteShared(large)
	p.read(len(large) + 1)
	modest.Write(noise(MiB))
	wantErr(t, s.closeErr(), reactor.ErrMemoryLimit)
	wantErr(t, errOf(hog.Write(nil)), net.ErrClosed)
	ok(t, errOf(modest.Write(nil)))
}

// stalledOn returns n connections whose peers do not read, each with size bytes queued.
func stalledOn(s *server, n, size int) (conns []*reactor.Conn) {
	for range n {
		_, c := s.connect()
		c.Write(noise(size + 256*KiB)) // A Unix socket takes about that much.
		conns = append(conns, c)
	}
	return conns
}

func survivors(conns []*reactor.Conn) (n int) {
	for _, c := range conns {
		if errOf(c.Write(nil)) == nil {
			n++
		}
	}
	return n
}

func TestTheMemoryLimitTakesAHogAndNotTheMembersOfInterleavedGroups(t *testing.T) {
	s := serveOn(t, newReactor(t, reactor.WithLoops(2), reactor.WithMemoryLimit(32*MiB)), "unix", reactor.Handler{})
	var groups [5]reactor.Group
	members := stalledOn(s, 64, 0)
	for i := range 5 * len(members) {
		groups[i%5].Add(members[i/5])
	}
	for i := range 400 {
		groups[i%5].Write(noise(12 * KiB))
	}
	for i := range groups {
		ok(t, groups[i].Wait(t.Context()))
	}
	_, hog := s.connect()
	for errOf(hog.Write(noise(MiB))) == nil {
	}
	wantErr(t, s.closeErr(), reactor.ErrMemoryLimit)
	equal(t, survivors(members), 64)
}

// restNearTheLimit has peers leave lines unfinished, until one more would pass the limit.
func restNearTheLimit(t *testing.T, s *server, limit int64) {
	for held, each := int64(0), int64(0); held+each <= limit; {
		p, _ := s.connect()
		p.send(string(make([]byte, 1000)))
		eventually(t, "the line is held", func() bool { return s.r.Stats().Memory > held })
		each = s.r.Stats().Memory - held
		held += each
	}
}

func TestAServerThatRestsNearTheMemoryLimitPaysNothingForEachReply(t *testing.T) {
	r := newReactor(t, reactor.WithMemoryLimit(128*KiB))
	evictions := reactor.Evictions(r.Loops()[0])
	s := serveOn(t, r, "unix", reactor.Handler{OnData: reactor.Frames(reactor.Lines, echoLine)})
	polite, _ := s.connect()
	restNearTheLimit(t, s, 128*KiB)
	line := strings.Repeat("x", 3000) + "\n"
	for range 100 {
		polite.send(line)
		polite.expect(line)
	}
	equal(t, evictions.Load(), 1)
	atMost(t, r.Stats().Memory, 112*KiB)
	atLeast(t, r.Stats().Memory, 100*KiB)
}

func TestABroadcastAtTheMemoryLimitIsLeftToTheMembersLoop(t *testing.T) {
	r := newReactor(t, reactor.WithLoops(2), reactor.WithMemoryLimit(256*KiB))
	s := serveOn(t, r, "unix", reactor.Handler{OnData: reactor.Frames(reactor.Lines, echoLine)})
	var g reactor.Group
	peers, conns := s.fill(&g, 20)
	for i := 1; i < len(conns); i += 2 {
		g.Remove(conns[i])
	}
	restNearTheLimit(t, s, 256*KiB)
	release := hold(t, conns[0].Loop())
	g.Write(noise(20 * KiB))
	peers[1].ping() // The other loop goes on, and sends for no member.
	for i := 0; i < len(conns); i += 2 {
		equal(t, conns[i].Stats().BytesOut, 0)
	}
	release()
	for i := 0; i < len(conns); i += 2 {
		sameBytes(t, peers[i].read(20*KiB), noise(20*KiB))
	}
}

func TestTheMemoryLimitTakesTheStalledBeforeMembersThatRead(t *testing.T) {
	for holders, size := range map[int]int{28: 4 * MiB, 25: 7 * MiB} {
		s := serveOn(t, newReactor(t, reactor.WithLoops(2), reactor.WithMemoryLimit(32*MiB)), "unix", reactor.Handler{})
		stalled := stalledOn(s, holders, MiB)
		var g reactor.Group
		peers, _ := s.fill(&g, 10)
		g.Write(noise(size))
		wantErr(t, s.closeErr(), reactor.ErrMemoryLimit)
		for _, p := range peers {
			sameBytes(t, p.read(size), noise(size))
		}
		atLeast(t, survivors(stalled), 18)
	}
}

func TestTheMemoryLimitSparesAConnectionWhoseSocketHasEmptied(t *testing.T) {
	s := serveOn(t, newReactor(t, reactor.WithMemoryLimit(160*KiB)), "unix", reactor.Handler{})
	p, c := s.connect()
	_, other := s.connect()
	filler := stall(t, c)
	stall(t, other)
	release := hold(t, c.Loop()) // The loop does not see that there is room again.
	c.Write(noise(100 * KiB))
	p.read(filler - KiB)
	widen(t, c, 200*KiB)
	other.Write(noise(70 * KiB))
	release()
	p.read(KiB)
	sameBytes(t, p.read(100*KiB), noise(100*KiB))
	equal(t, survivors([]*reactor.Conn{c, other}), 2)
}

func TestASuspectIsWeighedAgainBeforeItIsEvicted(t *testing.T) {
	s := serveOn(t, newReactor(t), "unix", reactor.Handler{})
	conns := stalledOn(s, 1, MiB)
	reactor.EvictAsRanked(conns[0], 4*MiB)
	equal(t, survivors(conns), 1)
	reactor.EvictAsRanked(conns[0], MiB)
	wantErr(t, s.closeErr(), reactor.ErrMemoryLimit)
}

func TestAMemberThatWaitsForItsOwnWorkIsNotTakenForStalled(t *testing.T) {
	s := serveOn(t, newReactor(t, reactor.WithMemoryLimit(16*MiB)), "unix", reactor.Handler{})
	stalledOn(s, 14, MiB)
	var g reactor.Group
	peers, conns := s.fill(&g, 5)
	gate := make(chan struct{})
	for _, c := range conns {
		c.Go(nil, gated(gate, reply("")))
	}
	g.Write(noise(3 * MiB))
	wantErr(t, s.closeErr(), reactor.ErrMemoryLimit)
	close(gate)
	for _, p := range peers {
		sameBytes(t, p.read(3*MiB), noise(3*MiB))
	}
}

func TestTheKernelTellsOfProgressThatThePollerHasNotReported(t *testing.T) {
	if runtime.GOOS != "linux" {
		t.Skip("needs TCP_INFO")
	}
	for _, direction := range []string{"reads", "uploads"} {
		t.Run(direction, func(t *testing.T) {
			r := newReactor(t, reactor.WithMemoryLimit(32*MiB))
			s, hogs := serveOn(t, r, "tcp", reactor.Handler{OnData: keepOpen}), serveOn(t, r, "unix", reactor.Handler{})
			p, c := s.connect()
			move := func() { p.send("more"); onLoop(t, c.Loop(), func() {}) }
			if direction == "reads" {
				widen(t, c, 2*MiB)
				p.Conn.(*net.TCPConn).SetReadBuffer(64 * KiB)
				c.Write(noise(8 * MiB))
				move = func() { p.read(512 * KiB) }
			} else {
				must(p.Write(noise(2 * MiB)))
			}
			fallsAsleep(t, c.Loop())
			stalled := stalledOn(hogs, 22, MiB)
			fallsAsleep(t, c.Loop()) // This takes longer than a tick of the kernel's clock.
			move()
			for survivors(stalled) == len(stalled) && survivors([]*reactor.Conn{c}) == 1 {
				stalled = append(stalled, stalledOn(hogs, 1, MiB)...)
			}
			equal(t, survivors([]*reactor.Conn{c}), 1)
		})
	}
}

func TestTheDefaultMemoryLimitIsAQuarterOfGOMEMLIMITAndWarnsOnce(t *testing.T) {
	eachScheme(t, func(t *testing.T, secure bool) {
		var logged logBuffer
		limit := int64(sized(16, 64) * MiB)
		before := debug.SetMemoryLimit(4 * limit)
		r := newReactor(t, logged.option())
		debug.SetMemoryLimit(before)
		s := newWSServer(t, r, wsEcho, []reactor.SocketOption{reactor.WithCompression()}).listen(secure)
		polite, _ := s.open()
		for i := range crowd(40, 4000) {
			hog, _ := s.open(wsOffer)
			io.WriteString(hog, maskedHeader(wsFin|wsBinary|byte(i%2)*wsDeflated, MiB)+string(noise(MiB-1)))
			atMost(t, r.Stats().Memory, limit+4*MiB)
		}
		wantErr(t, s.closeErr(), reactor.ErrMemoryLimit)
		polite.echoes()
		equal(t, strings.Count(logged.String(), "WithMemoryLimit"), 1)
	})
	equal(t, reactor.MemoryLimit(newLoop(t)), min(1<<30, debug.SetMemoryLimit(-1)/4))
	equal(t, reactor.MemoryLimit(newLoop(t, reactor.WithMemoryLimit(0))), 0)
}

func TestMessagesThatInflateSlowlyTakeNoMoreMemoryThanTheirPayloads(t *testing.T) {
	const clients = 100
	var heap atomic.Int64
	s := serveWS(t, reactor.WebSocketHandler{OnMessage: func(ws *reactor.WebSocket, m reactor.Message) error {
		heap.CompareAndSwap(0, int64(heapInUse()))
		return ws.Write(textMessage(fmt.Sprint(len(m.Data))))
	}}, reactor.WithCompression())
	slow := masked(wsFin|wsDeflated|wsBinary, deflated(string(make([]byte, MiB)), 9)+wsTail+emptyBlocks(30*KiB)+"\x00")
	var all []*wsClient
	for range clients {
		c, _ := s.open(wsOffer)
		all = append(all, c)
	}
	before, release := heapInUse(), hold(t, s.r.Loops()[0])
	for _, c := range all {
		c.send(slow)
	}
	release()
	for _, c := range all[:3] {
		c.expectFrame(wsText, fmt.Sprint(MiB))
	}
	atMost(t, int(heap.Load())-before, clients*64*KiB+16*MiB)
}

func TestMessagesThatInflateSlowlyKeepTheHeapNearTheMemoryLimit(t *testing.T) {
	eachScheme(t, func(t *testing.T, secure bool) {
		const limit, samples = 32 * MiB, 3
		heap := make(chan int, samples)
		count, clients := 0, crowd(100, 10_000)
		s := newWSServer(t, newReactor(t, reactor.WithMemoryLimit(limit)), reactor.WebSocketHandler{OnMessage: func(_ *reactor.WebSocket, m reactor.Message) error {
			if count++; count <= samples && len(m.Data) == MiB {
				heap <- heapInUse()
			}
			return nil
		}}, []reactor.SocketOption{reactor.WithCompression()}).listen(secure)
		slow := masked(wsFin|wsDeflated|wsBinary, deflated(string(make([]byte, MiB)), 9)+wsTail+emptyBlocks(sized(30, 59)*KiB)+"\x00")
		var all []*wsClient
		for range clients {
			c, _ := s.open(wsOffer)
			all = append(all, c)
		}
		before, release := heapInUse(), hold(t, s.r.Loops()[0])
		for _, c := range all {
			c.send(slow)
		}
		release()
		allowed := limit + 16*MiB
		if secure {
			allowed += clients * 32 * KiB // crypto/tls keeps room for the longest record that it has read.
		}
		for range samples {
			atMost(t, await(t, heap)-before, allowed)
		}
	})
}

func TestMembersAreNotEvictedForTheInputOfOthers(t *testing.T) {
	// A slow reader with a large receive buffer shows no progress for seconds.
	for _, silence := range []time.Duration{0, 10 * time.Second} {
		runInBubble(t, "after "+silence.String(), func(t *testing.T) {
			var g reactor.Group
			s := serveOn(t, newReactor(t, reactor.WithSynctest(), reactor.WithMemoryLimit(8*MiB)), "pipe", reactor.Handler{OnData: keepOpen})
			peers, members := s.fill(&g, 100)
			for _, p := range peers[1:] {
				p.Write(noise(12 * KiB)) // That is more than a member's share of the backlog.
			}
			g.Write(noise(MiB))
			pass(silence)
			for range 100 {
				s.dial().Write(noise(150 * KiB))
				pass(time.Millisecond)
			}
			wantErr(t, s.closeErr(), reactor.ErrMemoryLimit)
			for _, c := range members {
				ok(t, c.Context().Err())
			}
		})
	}
}

func TestAGroupsMessagesStillCountAfterStartTLS(t *testing.T) {
	s := serve(t, reactor.Handler{})
	var g reactor.Group
	_, conns := s.fill(&g, 1)
	release := hold(t, conns[0].Loop())
	g.Write(noise(32 * MiB))
	ok(t, conns[0].StartTLS(serverTLS(), reactor.TLSServer))
	release()
	fallsAsleep(t, conns[0].Loop())
	atLeast(t, s.r.Stats().Memory, 32*MiB)
}
