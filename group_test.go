//go:build unix

package reactor_test

import (
	"bufio"
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"
	"weak"

	"github.com/reactor/reactor"
	"golang.org/x/sys/unix"
)

func everyone(*reactor.Conn) bool { return true }

// stall fills c's socket, so that what follows has to be queued. It returns how
// much the peer must read first.
func stall(t *testing.T, c *reactor.Conn) (filler int) {
	t.Helper()
	setOption(t, c, unix.SOL_SOCKET, unix.SO_SNDBUF, 4*KiB)
	for c.Buffered() == 0 {
		filler += must(c.Write(noise(KiB)))
		onLoop(t, c.Loop(), func() {})
		onLoop(t, c.Loop(), func() {})
	}
	return filler
}

func TestAGroupsMessagesKeepTheirPlacesAmongAMembersOwn(t *testing.T) {
	eachTransport(t, func(t *testing.T, connect connectFunc) {
		s, p, c := connect(reactor.Handler{})
		var g, other reactor.Group
		gate, file, message := make(chan struct{}), noiseFile(t, 4), []byte("a")
		g.Write([]byte("before joining"))
		g.Add(c)
		g.Add(c)
		other.Add(c)
		equal(t, g.Len(), 1)
		equal(t, must(g.Write(message)), 1)
		message[0] = 'x' // The group has its own copy.
		c.WriteString("b")
		g.Write([]byte("c"))
		c.Go(nil, gated(gate, reply("d")))
		other.Write([]byte("e"))
		g.WriteIf([]byte("f"), everyone)
		g.WriteIf([]byte("unwanted"), func(*reactor.Conn) bool { return false })
		c.SendFile(file, 0, 4)
		g.Write(noise(MiB))
		g.Remove(c)
		g.Write([]byte("after leaving"))
		c.Close()
		ok(t, errOf(other.Write([]byte("after Close"))))
		close(gate)
		p.expectRest(slices.Concat([]byte("abcdef"), noise(4), noise(MiB)))
		p.Close()
		ok(t, s.closeErr())
		g.Add(c)
		equal(t, []int{g.Len(), other.Len()}, []int{0, 0})
		wantErrText(t, errOf(g.WriteIf(message, nil)), "nil")
	})
}

func TestThePublisherOnlyQueuesAndEachLoopSendsForItself(t *testing.T) {
	s := serveOn(t, newReactor(t, reactor.WithLoops(2)), "tcp", reactor.Handler{})
	var g reactor.Group
	p0, c0 := s.connect()
	p1, c1 := s.connect()
	g.Add(c0)
	g.Add(c1)
	release := hold(t, c0.Loop())
	g.Write(noise(100 * KiB))
	sameBytes(t, p1.read(100*KiB), noise(100*KiB))
	equal(t, c0.Buffered(), 100*KiB)
	release()
	sameBytes(t, p0.read(100*KiB), noise(100*KiB))
}

func TestWriteIfIsForThoseWhoWereMembersWhenItBegan(t *testing.T) {
	s := serve(t, reactor.Handler{})
	var g reactor.Group
	stays, c0 := s.connect()
	leaves, c1 := s.connect()
	joins, c2 := s.connect()
	g.Add(c0)
	g.Add(c1)
	g.WriteIf([]byte("2"), func(c *reactor.Conn) bool {
		if c == c0 {
			g.Remove(c1)
			g.Add(c2) // It takes the other's slot.
			g.Write([]byte("1"))
		}
		return true
	})
	g.Add(c1)
	g.Write([]byte("3"))
	stays.expect("123")
	leaves.expect("3")
	joins.expect("13")
}

func TestAMemberThatLagsIsAbortedAlone(t *testing.T) {
	s := serveOn(t, newReactor(t, reactor.WithLoops(2)), "tcp", reactor.Handler{}, reactor.WithOutputLimit(256*KiB))
	var g reactor.Group
	stalled, c0 := s.connect()
	p, c1 := s.connect()
	g.Add(c0)
	g.Add(c1)
	for burst := range slices.Chunk(noise(16*MiB), 512*KiB) { // A burst is over the limit, but the kernel takes it.
		onLoop(t, c1.Loop(), func() {
			for message := range slices.Chunk(burst, 1000) {
				g.Write(message)
			}
		})
		sameBytes(t, p.read(len(burst)), burst)
	}
	wantErr(t, s.closeErr(), reactor.ErrOutputLimit)
	stalled.expectReset()
	equal(t, g.Len(), 1)
}

func TestABurstIsOfferedToTheKernelBeforeAMemberIsBlamed(t *testing.T) {
	for name, opts := range map[string]struct {
		loop   reactor.Option
		socket reactor.SocketOption
	}{
		"by its watermark":    {reactor.WithMemoryLimit(0), reactor.WithWatermarks(0, 16*KiB)},
		"by the memory limit": {reactor.WithMemoryLimit(64 * KiB), reactor.WithWatermarks(0, MiB)},
	} {
		t.Run(name, func(t *testing.T) {
			s := serveOn(t, newReactor(t, reactor.WithLoops(1), opts.loop), "tcp", reactor.Handler{}, opts.socket)
			var g reactor.Group
			var peers []peer
			for range 4 {
				p, c := s.connect()
				setOption(t, c, unix.SOL_SOCKET, unix.SO_SNDBUF, 200*KiB) // The kernel can take the whole burst.
				g.Add(c)
				peers = append(peers, p)
			}
			burst := noise(100 * KiB)
			onLoop(t, s.r.Loops()[0], func() {
				for message := range slices.Chunk(burst, 1000) {
					g.WriteIf(message, func(c *reactor.Conn) bool { return !c.Congested() })
				}
			})
			for _, p := range peers {
				sameBytes(t, p.read(len(burst)), burst)
			}
		})
	}
}

func TestTheMemoryLimitSparesAMemberWhoseLongBurstTheKernelTakes(t *testing.T) {
	s := serveOn(t, newReactor(t, reactor.WithLoops(1), reactor.WithMemoryLimit(2560*KiB)), "tcp", reactor.Handler{}, reactor.WithWatermarks(0, 8*MiB))
	p, c := s.connect()
	if setOption(t, c, unix.SOL_SOCKET, unix.SO_SNDBUF, 4*MiB); option(t, c, unix.SOL_SOCKET, unix.SO_SNDBUF) < 4*MiB {
		t.Skip("needs a send buffer of 4 MiB")
	}
	var g reactor.Group
	g.Add(c)
	burst := noise(3 * MiB)
	onLoop(t, c.Loop(), func() {
		for message := range slices.Chunk(burst, KiB) {
			g.Write(message)
		}
	})
	sameBytes(t, p.read(len(burst)), burst)
}

func TestAClosedMemberKeepsNothingAlive(t *testing.T) {
	r, closed := newReactor(t), make(chan weak.Pointer[reactor.Conn], 1)
	var groups [3]reactor.Group
	a := must(r.Listen("unix", freeAddress(t, "unix"), func(c *reactor.Conn) reactor.Handler {
		for i := range groups {
			groups[i].Add(c)
			groups[i].Write(noise(4 * MiB))
			groups[i].WriteIf(noise(10), everyone)
		}
		return reactor.Handler{OnClose: func(c *reactor.Conn, _ error) { closed <- weak.Make(c) }}
	}))
	before := heapInUse()
	p := dial(t, a.Addr())
	p.read(1)
	p.Close()
	c := await(t, closed)
	eventually(t, "the Conn is collected", func() bool { runtime.GC(); return c.Value() == nil })
	atMost(t, heapInUse()-before, 256*KiB)
	equal(t, r.Stats().Memory, 0)
	runtime.KeepAlive(&groups)
}

// A run is the messages that one member got, each as its publisher and number.
type run [][2]uint32

func readRun(p peer, stalls bool) (got run, err error) {
	for in := bufio.NewReader(p); ; {
		var header [3]uint32
		if err := binary.Read(in, binary.BigEndian, &header); err != nil {
			return got, err
		}
		body := make([]byte, header[2]%(64*KiB))
		if _, err := io.ReadFull(in, body); err != nil {
			return got, err
		}
		if !bytes.Equal(body, allNoise()[header[1]:][:len(body)]) {
			return nil, errBoom
		}
		if got = append(got, [2]uint32{header[0], header[1]}); stalls && len(got)%16 == 0 {
			time.Sleep(20 * time.Millisecond)
		}
	}
}

func TestEveryMemberGetsAnUnbrokenRunOfTheOneOrder(t *testing.T) {
	const publishers, members = 4, 60
	r := newReactor(t, reactor.WithLoops(3))
	var g reactor.Group
	witness, c := serveOn(t, r, "tcp", reactor.Handler{}).connect()
	g.Add(c)
	var order run
	witnessed := async(func() (err error) { order, err = readRun(witness, false); return err })

	var published [publishers]atomic.Uint32
	var stop atomic.Bool
	var publishing, reading sync.WaitGroup
	for id := range uint32(publishers) {
		rng := rand.New(rand.NewPCG(1, uint64(id)))
		publish := func() {
			size, n := rng.IntN(2<<rng.IntN(14)), published[id].Load()
			message := append(must(binary.Append(nil, binary.BigEndian, []uint32{id, n, uint32(size)})), allNoise()[n:][:size]...)
			if id%2 == 0 {
				g.Write(message)
			} else {
				g.WriteIf(message, everyone)
			}
			published[id].Add(1)
		}
		publishing.Go(func() {
			for ; !stop.Load() && published[id].Load() < 5000; time.Sleep(100 * time.Microsecond) {
				if id < 2 {
					publish()
				} else {
					onLoop(t, r.Loops()[id-2], publish)
				}
			}
		})
	}

	type outcome struct {
		got      run
		readErr  error
		closeErr chan error
		owedFrom [publishers]uint32 // A message may be under way, so the one after these is owed,
		owedTo   [publishers]uint32 // up to these.
	}
	outcomes, rng := make([]outcome, members), rand.New(rand.NewPCG(2, 2))
	for i := range outcomes {
		o, fate := &outcomes[i], rng.IntN(4)
		s := serveOn(t, r, "tcp", reactor.Handler{}, reactor.WithOutputLimit(32*KiB))
		p, c := s.connect()
		setOption(t, c, unix.SOL_SOCKET, unix.SO_SNDBUF, 16*KiB)
		o.closeErr = s.closed
		g.Add(c)
		for id := range published {
			o.owedFrom[id] = published[id].Load() + 1
		}
		reading.Go(func() { o.got, o.readErr = readRun(p, fate == 0); p.Close() })
		life := time.Duration(rng.IntN(200)) * time.Millisecond
		reading.Go(func() {
			time.Sleep(life)
			for id := range published {
				o.owedTo[id] = published[id].Load()
			}
			switch fate {
			case 1:
				p.closeWrite()
			case 2:
				p.reset()
			default:
				g.Remove(c)
				c.Close()
			}
		})
	}
	reading.Wait()
	stop.Store(true)
	publishing.Wait()
	c.Close()
	wantErr(t, await(t, witnessed), io.EOF)

	for i, o := range outcomes {
		closeErr := await(t, o.closeErr)
		if o.readErr == errBoom {
			t.Fatalf("member %d got a damaged message", i)
		}
		if len(o.got) > 0 {
			start := slices.Index(order, o.got[0])
			equal(t, o.got, order[start:min(start+len(o.got), len(order))])
		}
		for id := range uint32(publishers) {
			first, last := [2]uint32{id, o.owedFrom[id]}, [2]uint32{id, o.owedTo[id] - 1}
			owed := closeErr == nil && o.readErr == io.EOF && o.owedFrom[id] < o.owedTo[id]
			if owed && !(slices.Contains(o.got, first) && slices.Contains(o.got, last)) {
				t.Errorf("member %d closed cleanly without messages %v to %v", i, first, last)
			}
		}
		if closeErr != nil && o.readErr == io.EOF && errors.Is(closeErr, reactor.ErrOutputLimit) {
			t.Errorf("member %d saw a clean EOF, after %v", i, closeErr)
		}
	}
	ok(t, shutdown(r))
	equal(t, []int64{int64(g.Len()), r.Stats().Memory}, []int64{0, 0})
}

func TestAPublisherThatNeverRestsStarvesNobody(t *testing.T) {
	s := serve(t, echoHandler, reactor.WithOutputLimit(1<<30))
	var g reactor.Group
	for range 20 {
		p, c := s.connect()
		g.Add(c)
		go io.Copy(io.Discard, p)
	}
	var publish func()
	publish = func() { g.Write(noise(256)); s.r.Loops()[0].QueueInLoop(publish) }
	publish()
	for i := range 20 {
		p, _ := s.connect()
		p.send(fmt.Sprint(i))
		p.expect(fmt.Sprint(i))
	}
}
