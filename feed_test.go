//go:build unix

package reactor_test

import (
	"bufio"
	"context"
	"encoding/binary"
	"fmt"
	"io"
	"net"
	"slices"
	"strings"
	"testing"

	"github.com/reactor/reactor"
	"golang.org/x/sys/unix"
)

// fill adds n new connections to g.
func (s *server) fill(g *reactor.Group, n int) (peers []peer, conns []*reactor.Conn) {
	for range n {
		p, c := s.connect()
		g.Add(c)
		peers, conns = append(peers, p), append(conns, c)
	}
	return peers, conns
}

// widen gives c a send buffer that takes n bytes at once.
func widen(t *testing.T, c *reactor.Conn, n int) {
	t.Helper()
	if setOption(t, c, unix.SOL_SOCKET, unix.SO_SNDBUF, n); option(t, c, unix.SOL_SOCKET, unix.SO_SNDBUF) < n {
		t.Skipf("needs a send buffer of %d bytes", n)
	}
}

func TestAPublisherTakesNoMembersLock(t *testing.T) {
	s := serveOn(t, newReactor(t, reactor.WithLoops(2)), "tcp", reactor.Handler{})
	var g reactor.Group
	peers, conns := s.fill(&g, 10)
	unlock := reactor.LockConns(conns...)
	ok(t, await(t, async(func() error { return errOf(g.Write([]byte("news"))) })))
	unlock()
	for _, p := range peers {
		p.expect("news")
	}
}

func TestLoopsThatServeOneGroupShareNoLock(t *testing.T) {
	s := serveOn(t, newReactor(t, reactor.WithLoops(3), reactor.WithMemoryLimit(64*MiB)), "tcp", reactor.Handler{})
	var g reactor.Group
	peers, conns := s.fill(&g, 30)
	l := s.r.Loops()[0]
	release := hold(t, l)
	g.Write(noise(100))
	g.Write(noise(20 * KiB))
	unlockGroup := reactor.LockBroadcastBut(l, s.r, &g)
	defer unlockGroup()
	defer reactor.LockAllBut(l, s.r, s.Acceptor)()
	release()
	for i, p := range peers {
		if conns[i].Loop() == l {
			sameBytes(t, p.read(100+20*KiB), slices.Concat(noise(100), noise(20*KiB)))
		}
	}
}

func TestALoopNeverWaitsForAnotherPublishersSending(t *testing.T) {
	s := serveOn(t, newReactor(t, reactor.WithLoops(2)), "tcp", reactor.Handler{})
	var g reactor.Group
	peers, conns := s.fill(&g, 2)
	g.Remove(conns[1])
	p, c := s.connect() // It is on the first one's loop.
	g.Add(c)
	release := hold(t, c.Loop())
	g.Write(noise(2 * MiB))
	unlock := reactor.LockConns(conns[0])
	stuck := async(func() error { return errOf(g.Write([]byte("a"))) }) // This one must serve the locked member.
	eventually(t, "it has appended, and chosen a member", func() bool { return reactor.HasServed(&g) })
	onLoop(t, conns[1].Loop(), func() { g.Write([]byte("b")) })
	unlock()
	release()
	ok(t, await(t, stuck))
	for _, p := range []peer{p, peers[0]} {
		sameBytes(t, p.read(2*MiB+2), append(noise(2*MiB), "ab"...))
	}
}

func TestGroupsTakeTurnsOnALoop(t *testing.T) {
	s := serve(t, reactor.Handler{})
	var large, small reactor.Group
	_, crowd := s.fill(&large, 50)
	peers, _ := s.fill(&small, 1)
	release := hold(t, s.r.Loops()[0])
	large.Write(noise(KiB))
	small.Write([]byte("x"))
	defer reactor.LockConns(crowd[32:]...)() // The loop cannot get past its first run of members.
	release()
	peers[0].expect("x")
}

func TestAPublisherThatOutrunsALoopKeepsTheLogShort(t *testing.T) {
	for _, size := range []int{8, KiB, 100 * KiB} {
		s := serve(t, reactor.Handler{})
		var g reactor.Group
		peers, conns := s.fill(&g, 5)
		total := min(size*100_000, 16*MiB)
		var reads []<-chan error
		for _, p := range peers {
			reads = append(reads, async(func() error { sameBytes(t, p.read(total), noise(total)); return nil }))
		}
		release := hold(t, conns[0].Loop())
		for message := range slices.Chunk(noise(total), size) {
			g.Write(message)
			atMost(t, reactor.Backlog(&g), 3*MiB)
		}
		release()
		for _, read := range reads {
			await(t, read)
		}
	}
}

func TestBehindAndWaitFollowTheLoopsAndNotThePeers(t *testing.T) {
	s := serveOn(t, newReactor(t, reactor.WithLoops(2)), "tcp", reactor.Handler{})
	var g reactor.Group
	ok(t, g.Wait(t.Context()))
	_, conns := s.fill(&g, 2)
	stall(t, conns[0])
	release := hold(t, conns[1].Loop())
	g.Write(noise(256 * KiB))
	equal(t, g.Behind(), false)
	g.Write(noise(1))
	equal(t, g.Behind(), true)
	g.Write(noise(8 * MiB))
	equal(t, conns[1].Stats().BytesOut, 0) // However large the message, the publisher was not far ahead yet.

	ended, cancel := context.WithCancel(t.Context())
	cancel()
	wantErr(t, g.Wait(ended), context.Canceled)
	onLoop(t, conns[0].Loop(), func() { wantErrText(t, g.Wait(t.Context()), "loop") })
	waited := async(func() error { return g.Wait(t.Context()) })
	release()
	ok(t, await(t, waited))
	equal(t, g.Behind(), false)
	atLeast(t, conns[1].Stats().BytesOut, 1)
	atLeast(t, conns[0].Buffered(), 8*MiB)
}

func TestWaitReturnsWhenTheMembersThatWereBehindHaveGone(t *testing.T) {
	s := serve(t, reactor.Handler{})
	var g reactor.Group
	_, conns := s.fill(&g, 2)
	release := hold(t, conns[0].Loop())
	g.Write(noise(MiB))
	waited := async(func() error { return g.Wait(t.Context()) })
	conns[0].Abort(nil)
	s.r.Loops()[0].Quit()
	release()
	ok(t, await(t, waited))
}

func TestABurstThatTheKernelTakesCongestsNoMember(t *testing.T) {
	s := serve(t, reactor.Handler{}, reactor.WithWatermarks(0, 16*KiB))
	var g reactor.Group
	peers, conns := s.fill(&g, 100)
	for _, c := range conns {
		widen(t, c, 200*KiB)
	}
	onLoop(t, conns[0].Loop(), func() {
		for message := range slices.Chunk(noise(64*KiB), KiB) {
			g.Write(message)
		}
		for _, c := range conns[:50] {
			c.WriteString("") // These catch up before their loop serves them.
		}
		g.WriteIf([]byte("!"), func(c *reactor.Conn) bool { return !c.Congested() })
	})
	for _, p := range peers {
		sameBytes(t, p.read(64*KiB+1), append(noise(64*KiB), '!'))
	}
}

func TestOnlyOutputThatTheKernelRefusesCountsAgainstATLSMember(t *testing.T) {
	s := serve(t, reactor.Handler{}, reactor.WithTLS(serverTLS()), reactor.WithOutputLimit(128*KiB))
	var g reactor.Group
	var peers []peer
	for range 12 {
		peers = append(peers, dial(t, s.Addr()).secure(clientTLS()))
		c := s.conn()
		widen(t, c, 4*MiB)
		g.Add(c)
	}
	onLoop(t, s.r.Loops()[0], func() {
		for message := range slices.Chunk(noise(3600*KiB), 1200*KiB) {
			g.Write(message)
		}
	})
	for _, p := range peers {
		sameBytes(t, p.read(3600*KiB), noise(3600*KiB))
	}
}

func TestAGroupMaySpanReactors(t *testing.T) {
	var g reactor.Group
	var servers []*server
	var peers []peer
	for range 3 {
		s := serveOn(t, newReactor(t), "unix", reactor.Handler{})
		more, _ := s.fill(&g, 2)
		servers, peers = append(servers, s), append(peers, more...)
	}
	for message := range slices.Chunk(noise(4*MiB), 4*KiB) {
		g.Write(message)
	}
	ok(t, g.Wait(t.Context()))
	for _, s := range servers {
		fallsAsleep(t, s.r.Loops()[0])
		atLeast(t, s.r.Stats().Memory, 3*MiB)
		atMost(t, s.r.Stats().Memory, 5*MiB)
	}
	for _, p := range peers {
		sameBytes(t, p.read(4*MiB), noise(4*MiB))
	}
	for _, s := range servers {
		eventually(t, "nothing is held", func() bool { return s.r.Stats().Memory == 0 })
	}
}

func TestAMemberOfManyGroupsGetsTheirMessagesInTheOrderOfTheWrites(t *testing.T) {
	s := serve(t, reactor.Handler{})
	groups := make([]reactor.Group, 1000)
	p, c := s.connect()
	other, bystander := s.connect()
	go io.Copy(io.Discard, other)
	for i := range groups {
		groups[i].Add(c)
		groups[i].Add(bystander)
	}
	for _, busy := range []int{3, len(groups)} { // It looks through the busy feeds, or through its own groups.
		release, want := hold(t, c.Loop()), noise(3*5000)
		for i := 0; i < len(want); i += 3 {
			groups[(int(want[i])<<8|int(want[i+1]))%busy].Write(want[i : i+3])
		}
		equal(t, c.Buffered(), len(want))
		release()
		sameBytes(t, p.read(len(want)), want)
	}
}

func TestManyLargeGroupsWithAMessageEachTakeLittleMemory(t *testing.T) {
	s := serveOn(t, newReactor(t, reactor.WithMemoryLimit(8*MiB)), "tcp", reactor.Handler{})
	groups := make([]reactor.Group, 300)
	peers, conns := s.fill(&groups[0], 100)
	release := hold(t, conns[0].Loop())
	for i := range groups {
		for _, c := range conns {
			groups[i].Add(c)
		}
		groups[i].Write(noise(300 * KiB)[i*KiB:][:KiB])
	}
	equal(t, s.r.Stats().BytesOut, 0) // The publisher has not had to send.
	equal(t, groups[0].Behind(), true)
	release()
	sameBytes(t, peers[99].read(300*KiB), noise(300*KiB))
}

func TestEveryCallThatAddsOutputOrEndsItComesAfterUnreadMessages(t *testing.T) {
	x := noise(1)
	for name, call := range map[string]func(*testing.T, *reactor.Group, *reactor.Conn){
		"Write":       func(_ *testing.T, _ *reactor.Group, c *reactor.Conn) { c.Write(x) },
		"Writev":      func(_ *testing.T, _ *reactor.Group, c *reactor.Conn) { c.Writev(x) },
		"WriteShared": func(_ *testing.T, _ *reactor.Group, c *reactor.Conn) { c.WriteShared(x) },
		"SendFile":    func(t *testing.T, _ *reactor.Group, c *reactor.Conn) { c.SendFile(noiseFile(t, 1), 0, 1) },
		"Go":          func(_ *testing.T, _ *reactor.Group, c *reactor.Conn) { c.Go(x, echoWork) },
		"Remove":      func(_ *testing.T, g *reactor.Group, c *reactor.Conn) { g.Write(x); g.Remove(c); g.Write(x) },
		"Close":       func(_ *testing.T, g *reactor.Group, c *reactor.Conn) { g.Write(x); c.Close(); g.Write(x) },
		"CloseWrite":  func(_ *testing.T, g *reactor.Group, c *reactor.Conn) { g.Write(x); c.CloseWrite(); g.Write(x) },
		"Detach": func(_ *testing.T, g *reactor.Group, c *reactor.Conn) {
			c.Detach(func(nc net.Conn, _ []byte) { nc.Write(x); nc.Close() })
			g.Write(x)
		},
	} {
		t.Run(name, func(t *testing.T) {
			s := serve(t, reactor.Handler{})
			var g reactor.Group
			peers, conns := s.fill(&g, 2) // The second keeps the messages in the feed.
			c := conns[0]
			onLoop(t, c.Loop(), func() {
				c.WriteString("own, ")
				g.Write([]byte("unread, "))
				call(t, &g, c)
				c.CloseWrite()
			})
			peers[0].expectRest(append([]byte("own, unread, "), x...))
		})
	}
}

func TestWaitSentWaitsForUnreadMessages(t *testing.T) {
	s := serve(t, reactor.Handler{})
	var g reactor.Group
	_, conns := s.fill(&g, 1)
	release := hold(t, conns[0].Loop())
	g.Write([]byte("news"))
	ended, cancel := context.WithCancel(t.Context())
	cancel()
	wantErr(t, conns[0].WaitSent(ended), context.Canceled)
	release()
	ok(t, conns[0].WaitSent(t.Context()))
	equal(t, conns[0].Stats().BytesOut, 4)
}

func TestAMemberThatIsRemovedWhileWantRunsDoesNotGetTheMessage(t *testing.T) {
	s := serve(t, reactor.Handler{})
	var g reactor.Group
	peers, conns := s.fill(&g, 2)
	p, newcomer := s.connect()
	g.WriteIf([]byte("x"), func(c *reactor.Conn) bool {
		if c == conns[0] {
			g.Remove(c)
			g.Add(newcomer) // It takes the place in the group that c had, but not c's answer.
		}
		return c != newcomer
	})
	for _, c := range append(conns, newcomer) {
		c.Close()
	}
	peers[0].expectRest(nil)
	peers[1].expectRest([]byte("x"))
	p.expectRest(nil)
}

func TestAStalledMemberThatJoinsAndLeavesKeepsLittleAlive(t *testing.T) {
	s := serve(t, reactor.Handler{})
	var g reactor.Group
	readers, _ := s.fill(&g, 64)
	for _, p := range readers {
		go io.Copy(io.Discard, p)
	}
	p, c := serveOn(t, s.r, "unix", reactor.Handler{}).connect() // TCP would go on taking a little.
	filler := stall(t, c)
	var want []byte
	for page := range slices.Chunk(noise(4*MiB), 64*KiB) {
		onLoop(t, c.Loop(), func() { // Within a burst, the group's pages grow to their full size.
			for message := range slices.Chunk(page[KiB:], KiB) {
				g.Write(message)
			}
			g.Add(c)
			g.Write(page[:KiB])
			g.Remove(c)
		})
		want = append(want, page[:KiB]...)
		ok(t, g.Wait(t.Context()))
	}
	eventually(t, "only the stalled member holds anything", func() bool { return s.r.Stats().Queued == int64(c.Buffered()) })
	fallsAsleep(t, c.Loop())
	atMost(t, int(s.r.Stats().Memory), 4*len(want)+256*KiB)
	p.read(filler)
	sameBytes(t, p.read(len(want)), want)
}

func TestTinyMessagesForAStalledMemberTakeLittleMoreThanTheirBytes(t *testing.T) {
	const size = 400 * KiB
	s := serveOn(t, newReactor(t), "unix", reactor.Handler{})
	var groups [2]reactor.Group
	p, c := s.connect()
	filler := stall(t, c)
	groups[0].Add(c)
	groups[1].Add(c)
	before := heapInUse()
	for i := 0; i < size; i += 2 {
		if message := noise(size)[i:][:2]; i%14 == 0 {
			c.Write(message)
		} else {
			groups[i/2%2].Write(message)
		}
	}
	fallsAsleep(t, c.Loop())
	atMost(t, s.r.Stats().Memory, 2*size)
	atMost(t, heapInUse()-before, int(s.r.Stats().Memory)+64*KiB)
	p.read(filler)
	sameBytes(t, p.read(size), noise(size))
}

func TestSendingHasABudgetInPiecesToo(t *testing.T) {
	s := serve(t, reactor.Handler{})
	p, c := s.connect()
	file, left := noiseFile(t, 200), make(chan int, 1)
	onLoop(t, c.Loop(), func() {
		for i := range int64(200) {
			c.SendFile(file, i, 1)
		}
		c.Loop().QueueInLoop(func() { left <- c.Buffered() }) // This runs after one visit.
	})
	atLeast(t, await(t, left), 100)
	sameBytes(t, p.read(200), noise(200))
}

// quote is a message of that size which starts with its number.
func quote(number, size int) []byte {
	return append(binary.BigEndian.AppendUint32(nil, uint32(number)), allNoise()[number:][:size-4]...)
}

func TestAStalledMemberOfAddLatestIsOwedOnlyTheNewestMessage(t *testing.T) {
	eachTransport(t, func(t *testing.T, connect connectFunc) {
		for _, size := range []int{100, 40 * KiB} {
			s, p, c := connect(reactor.Handler{}, reactor.WithOutputLimit(KiB), reactor.WithUnsentLimit(16*KiB))
			setOption(t, c, unix.SOL_SOCKET, unix.SO_SNDBUF, 16*KiB)
			var g reactor.Group
			g.AddLatest(c)
			count := 4 * MiB / size
			for i := range count {
				g.Write(quote(i, size))
			}
			ok(t, g.Wait(t.Context()))
			atMost(t, c.Buffered(), 2*size+64*KiB) // One may have partly left, and TLS has encrypted some.
			atMost(t, int(s.r.Stats().Memory), 2*size+128*KiB)
			ok(t, errOf(c.WriteString("end")))
			c.Close()

			in, got, last := bufio.NewReader(p), 0, -1
			for message := make([]byte, size); last < count-1; got++ {
				must(io.ReadFull(in, message))
				number := int(binary.BigEndian.Uint32(message))
				atLeast(t, number, last+1)
				sameBytes(t, message, quote(number, size))
				last = number
			}
			atMost(t, got, count/2)
			equal(t, string(must(io.ReadAll(in))), "end")
			p.Close()
			ok(t, s.closeErr())
		}
	})
}

func TestAddLatestSkipsNothingThatTheKernelTakesAndKeepsGroupsApart(t *testing.T) {
	s := serve(t, reactor.Handler{})
	var prices, positions, news reactor.Group
	p, c := s.connect()
	prices.AddLatest(c)
	positions.AddLatest(c)
	news.Add(c)
	publish := func() {
		for _, round := range []string{"1", "2", "3"} {
			prices.Write([]byte("p" + round))
			news.Write([]byte("n" + round))
			positions.Write([]byte("x" + round))
			c.WriteString("-")
		}
		prices.WriteIf([]byte("unwanted"), func(*reactor.Conn) bool { return false })
	}
	onLoop(t, c.Loop(), publish)
	p.expect("p1n1x1-p2n2x2-p3n3x3-")
	c.Write(noise(16 * MiB))
	onLoop(t, c.Loop(), publish)
	c.Close()
	p.expectRest(append(noise(16*MiB), "n1-n2-p3n3x3-"...))
}

func TestMembersIsASnapshotAndValueLeadsBackToTheUser(t *testing.T) {
	s := serveOn(t, newReactor(t, reactor.WithLoops(2)), "tcp", reactor.Handler{})
	var g reactor.Group
	_, conns := s.fill(&g, 5)
	same(t, conns[0].Value(), nil)
	for i, c := range conns {
		c.SetValue(i)
	}
	var seen []int
	for c := range g.Members() {
		seen = append(seen, c.Value().(int))
		g.Remove(conns[4-c.Value().(int)])
	}
	slices.Sort(seen)
	equal(t, seen, []int{0, 1, 2, 3, 4})
	equal(t, len(slices.Collect(g.Members())), 0)
	conns[3].Abort(nil)
	s.closeErr()
	same[any](t, conns[3].Value(), 3)
}

func TestRejoiningByAddLatestDoesNotEscapeTheOutputLimit(t *testing.T) {
	s := serve(t, reactor.Handler{}, reactor.WithOutputLimit(MiB))
	_, c := s.connect()
	stall(t, c)
	var g reactor.Group
	for range 1000 {
		g.AddLatest(c)
		g.Write(noise(4 * KiB))
		g.Remove(c)
	}
	wantErr(t, s.closeErr(), reactor.ErrOutputLimit)
}

func TestOutputBetweenWithdrawnMessagesTakesLittleMoreThanItsBytes(t *testing.T) {
	const size = 50_000
	for _, viaGroup := range []bool{false, true} {
		s := serveOn(t, newReactor(t), "unix", reactor.Handler{})
		p, c := s.connect()
		filler := stall(t, c)
		var prices, chat reactor.Group
		prices.AddLatest(c)
		chat.Add(c)
		for line := range slices.Chunk(noise(size), 5) {
			if viaGroup {
				chat.Write(line)
			} else {
				c.Write(line)
			}
			prices.Write([]byte("price"))
		}
		c.Close()
		atMost(t, s.r.Stats().Memory, 2*size)
		p.read(filler)
		p.expectRest(append(noise(size), "price"...))
	}
}

func TestAddLatestLimitsWhatTheKernelTakesUnlessALimitWasChosen(t *testing.T) {
	var g reactor.Group
	p, c := serve(t, reactor.Handler{}).connect()
	_, chosen := serve(t, reactor.Handler{}, reactor.WithUnsentLimit(MiB)).connect()
	needUnsentLimit(t, chosen)
	g.AddLatest(c)
	g.AddLatest(chosen)
	equal(t, option(t, chosen, unix.IPPROTO_TCP, notSentLowWater), MiB)
	for i := range 8000 {
		fmt.Fprintf(&g, "%1023d\n", i)
		if i%16 == 0 {
			ok(t, g.Wait(t.Context()))
		}
	}
	ok(t, c.Close())
	got := strings.Fields(string(must(io.ReadAll(p))))
	atMost(t, len(got), 400)
	equal(t, got[len(got)-1], "7999")
}

func TestASlowWebSocketOfAddLatestGetsFewStaleMessages(t *testing.T) {
	eachScheme(t, func(t *testing.T, secure bool) {
		var g reactor.Group
		s := newWSServer(t, newReactor(t), wsEcho, []reactor.SocketOption{reactor.WithCompression()}).listen(secure)
		var clients []*wsClient
		for i := range 2 {
			c, ws := s.open(offerIf(i == 0)...)
			needUnsentLimit(t, ws.Conn())
			g.AddLatest(ws.Conn())
			equal(t, option(t, ws.Conn(), unix.IPPROTO_TCP, notSentLowWater), 16*KiB)
			clients = append(clients, c)
		}
		price := func(i int) string { return fmt.Sprintf("%x", noise(16 * MiB)[i*100:][:KiB]) }
		count := sized(2000, 80_000)
		for i := range count {
			if ok(t, g.WriteMessage(textMessage(price(i)))); i%16 == 0 {
				ok(t, g.Wait(t.Context()))
			}
		}
		for _, c := range clients {
			stale := 0
			for c.frame().Payload != price(count-1) {
				stale++
			}
			atMost(t, stale, 400)
		}
	})
}
