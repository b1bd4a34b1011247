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
