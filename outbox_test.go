//go:build unix

package reactor_test

import (
	"crypto/tls"
	"io"
	"net"
	"slices"
	"sync"
	"testing"

	"github.com/reactor/reactor"
	"golang.org/x/sys/unix"
)

func TestStalledMembersHoldAMessageOnce(t *testing.T) {
	const members, messages, size = 40, 8, 64 * KiB
	for name, client := range map[string]*tls.Config{"plain": nil, "TLS": clientTLS()} {
		t.Run(name, func(t *testing.T) {
			var opts []reactor.SocketOption
			each := messages * 128
			if client != nil {
				opts, each = append(opts, reactor.WithTLS(serverTLS())), each+32*KiB+128
			}
			s := serveOn(t, newReactor(t, reactor.WithLoops(2)), "unix", reactor.Handler{}, opts...)
			var g reactor.Group
			var peers []peer
			for range members {
				p := dial(t, s.Addr())
				if client != nil {
					p = p.secure(client)
				}
				c := s.conn()
				setOption(t, c, unix.SOL_SOCKET, unix.SO_SNDBUF, 4*KiB)
				g.Add(c)
				peers = append(peers, p)
			}
			before := heapInUse()
			for message := range slices.Chunk(noise(messages*size), size) {
				g.Write(message)
			}
			for _, l := range s.r.Loops() {
				fallsAsleep(t, l)
			}
			held := int(s.r.Stats().Memory)
			atLeast(t, held, messages*size/2)
			atMost(t, held, messages*size+members*each)
			atMost(t, heapInUse()-before, held+256*KiB)
			for _, p := range peers {
				sameBytes(t, p.read(messages*size), noise(messages*size))
			}
			eventually(t, "nothing is held", func() bool { return s.r.Stats().Memory == 0 })
		})
	}
}

func TestAStalledMemberThatIsMostlySkippedKeepsLittleAlive(t *testing.T) {
	s := serve(t, reactor.Handler{})
	var g reactor.Group
	p, slow := s.connect()
	p.Conn.(*net.TCPConn).SetReadBuffer(4 * KiB)
	filler := stall(t, slow)
	g.Add(slow)
	var others sync.WaitGroup
	for range 16 {
		other, c := s.connect()
		g.Add(c)
		others.Go(func() { io.CopyN(io.Discard, other, 2*MiB) })
	}
	var want []byte
	for i, message := range slices.Collect(slices.Chunk(noise(2*MiB), 512)) {
		if i%16 == 0 {
			want = append(want, message...)
		}
		g.WriteIf(message, func(c *reactor.Conn) bool { return c != slow || i%16 == 0 })
	}
	others.Wait()
	fallsAsleep(t, slow.Loop())
	atMost(t, int(s.r.Stats().Memory), 3*len(want)+256*KiB) // Sharing every pack would keep 2 MiB.
	p.Conn.(*net.TCPConn).SetReadBuffer(MiB)
	p.read(filler)
	sameBytes(t, p.read(len(want)), want)
}

func TestMembersThatAreBehindOnALargeMessageStillShareTheNext(t *testing.T) {
	s := serve(t, reactor.Handler{})
	var g reactor.Group
	var peers []peer
	var sender *reactor.Conn
	for range 16 {
		p, c := s.connect()
		setOption(t, c, unix.SOL_SOCKET, unix.SO_SNDBUF, 64*KiB)
		p.Conn.(*net.TCPConn).SetReadBuffer(64 * KiB)
		g.Add(c)
		peers, sender = append(peers, p), c
	}
	g.WriteIf([]byte("x"), func(c *reactor.Conn) bool { return c != sender })
	g.Write(noise(4 * MiB))
	for _, p := range peers {
		p.read(3 * MiB)
	}
	for message := range slices.Chunk(noise(2*MiB), KiB) {
		g.Write(message)
	}
	atMost(t, s.r.Stats().Memory, 7*MiB)
}

func TestTinyMessagesFromTwoGroupsCannotOutgrowTheOutputLimit(t *testing.T) {
	s := serveOn(t, newReactor(t), "unix", reactor.Handler{}, reactor.WithOutputLimit(128*KiB))
	var groups [2]reactor.Group
	_, c := s.connect()
	stall(t, c)
	groups[0].Add(c)
	groups[1].Add(c)
	for i := 0; errOf(c.Write(nil)) == nil; i++ {
		groups[i%2].Write([]byte("x"))
		atMost(t, s.r.Stats().Memory, 256*KiB)
	}
	wantErr(t, s.closeErr(), reactor.ErrOutputLimit)
}

func TestWritevAndWriteSharedAreOneWrite(t *testing.T) {
	eachTransport(t, func(t *testing.T, connect connectFunc) {
		for _, write := range []func(*reactor.Conn, ...[]byte) (int, error){(*reactor.Conn).Writev, (*reactor.Conn).WriteShared} {
			s, p, c := connect(reactor.Handler{}, reactor.WithOutputLimit(KiB))
			equal(t, must(write(c)), 0)
			equal(t, must(write(c, nil, []byte("he"), nil, []byte("llo"))), 5)
			p.expect("hello")
			equal(t, must(write(c, slices.Collect(slices.Chunk(noise(16*MiB), 100*KiB))...)), 16*MiB)
			ok(t, errOf(c.WriteString("!"))) // The limit spares the whole of the largest.
			c.Close()
			wantErrText(t, errOf(write(c, noise(1))), "closed")
			p.expectRest(append(noise(16*MiB), '!'))
			p.Close()
			ok(t, s.closeErr())
		}
	})
}

func TestWritevCopiesAndWriteSharedHoldsASliceOnce(t *testing.T) {
	const conns, size = 10, 8 * MiB
	s := serveOn(t, newReactor(t, reactor.WithLoops(2)), "unix", reactor.Handler{})
	var peers []peer
	value := noise(size)
	atMost(t, allocated(func() {
		for range conns {
			p, c := s.connect()
			header := []byte("header")
			c.WriteShared(value)
			c.Writev(header[:3], header[3:])
			clear(header)
			peers = append(peers, p)
		}
	}), size/4)
	atLeast(t, s.r.Stats().Memory, size)
	atMost(t, s.r.Stats().Memory, size+conns*KiB)
	for _, p := range peers {
		sameBytes(t, p.read(size), value)
		p.expect("header")
	}
	eventually(t, "nothing is held", func() bool { return s.r.Stats().Memory == 0 })
}

func TestStalledMembersShareThePagesOfSmallMessages(t *testing.T) {
	const members, messages, size = 50, 5000, 100
	s := serveOn(t, newReactor(t), "unix", reactor.Handler{})
	var g reactor.Group
	peers, conns := s.fill(&g, members)
	var filler int
	for _, c := range conns {
		filler = stall(t, c)
	}
	before := s.r.Stats().Memory
	for message := range slices.Chunk(noise(messages*size), size) {
		g.Write(message)
	}
	ok(t, g.Wait(t.Context()))
	atMost(t, s.r.Stats().Memory-before, 2*messages*size)
	sameBytes(t, peers[members-1].read(filler + messages*size)[filler:], noise(messages*size))
}
