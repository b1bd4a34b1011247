//go:build unix

package reactor_test

import (
	"context"
	"io"
	"slices"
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
	defer reactor.LockConns(crowd[2:]...)() // The loop cannot get past the third of these.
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
