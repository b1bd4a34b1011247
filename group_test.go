//go:build unix

package reactor_test

import (
	"bufio"
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"runtime"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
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
		// A WriteIf that was under way when the member joined may have chosen its members already.
		undecided := func(m [2]uint32) bool { return m[0]%2 == 1 && m[1] < o.owedFrom[m[0]] }
		if got := slices.DeleteFunc(slices.Clone(o.got), undecided); len(got) > 0 {
			order := slices.DeleteFunc(slices.Clone(order), undecided)
			start := slices.Index(order, got[0])
			equal(t, got, order[start:min(start+len(got), len(order))])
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

// asRoom makes s the README's chat room, and returns how many bytes have been published.
func (s *wsServer) asRoom(room *reactor.Group) *atomic.Int64 {
	published := new(atomic.Int64)
	s.opts = append(s.opts, reactor.WithCompression())
	s.setup = func(ws *reactor.WebSocket) reactor.WebSocketHandler {
		room.Add(ws.Conn())
		return reactor.WebSocketHandler{OnMessage: func(_ *reactor.WebSocket, m reactor.Message) error {
			published.Add(int64(len(m.Data)))
			return room.WriteMessage(m)
		}}
	}
	return published
}

// offerIf returns the header that offers compression, or none.
func offerIf(compress bool) []string {
	if compress {
		return []string{wsOffer}
	}
	return nil
}

func TestARoomHoldsMessagesOfMixedSizesOnceForEachForm(t *testing.T) {
	eachScheme(t, func(t *testing.T, secure bool) {
		members, pairs := crowd(40, 3000), sized(10_000, 100_000)
		var room reactor.Group
		s := newWSServer(t, newReactor(t), wsEcho, nil)
		s.asRoom(&room)
		s.listen(secure)
		var clients []*wsClient
		for i := range members {
			c, _ := s.open(offerIf(i%4 != 0)...)
			clients = append(clients, c)
		}
		message := func(i int) string { return fmt.Sprintf("%x", noise(16 * MiB)[i*75:][:50+i%2*100]) }
		for i := range 2 * pairs {
			if i%100 == 0 {
				ok(t, errOf(room.Write(textMessage(message(i)).AppendFrame(nil))))
			} else {
				ok(t, room.WriteMessage(textMessage(message(i))))
			}
		}
		ok(t, room.Wait(t.Context()))
		atMost(t, int(s.r.Stats().Memory), 2*pairs*410+members*100*KiB) // Under TLS, each has a record too.
		for _, c := range clients[:2] {
			for i := range 2 * pairs {
				c.expectFrame(wsText, message(i))
			}
		}
	})
}

func TestAClientThatOutrunsTheRoomIsSlowedAndTheReadersStay(t *testing.T) {
	zeros := string(make([]byte, MiB))
	for name, tc := range map[string]struct {
		message    string
		compressed int // of the ten readers
		quick      int // likewise
	}{
		"plain":           {masked(wsFin|wsBinary, string(noise(MiB))), 0, 0},
		"deflated":        {masked(wsFin|wsDeflated|wsBinary, deflated(zeros, 9)), 0, 0},
		"mixed forms":     {masked(wsFin|wsDeflated|wsBinary, deflated(zeros, 9)), 7, 0},
		"one slow reader": {masked(wsFin|wsBinary, string(noise(MiB))), 0, 9},
	} {
		eachSchemeInBubble(t, name, func(t *testing.T, secure bool) {
			count := sized(20, 1000)
			var room reactor.Group
			s := serveSchemeInBubble(t, secure, wsEcho, reactor.WithOutputLimit(sized(6, 64)*MiB), reactor.WithHeartbeat(0))
			s.asRoom(&room)
			var readers sync.WaitGroup
			for i := range 10 {
				c, _ := s.open(offerIf(i < tc.compressed)...)
				if i >= tc.quick {
					c.in.Reset(&slowReader{Reader: c.peer, size: 100_000, period: time.Second / 10})
				}
				readers.Go(func() {
					for range count {
						equal(t, len(c.frame().Payload), MiB)
					}
				})
			}
			sender, _ := s.open(wsOffer)
			go io.Copy(io.Discard, sender)
			for range count {
				sender.send(tc.message)
			}
			readers.Wait()
			equal(t, len(s.closed), 0)
		})
	}
}

func TestManyConnectionsGainAFloodNothingAndTalkGoesOn(t *testing.T) {
	bomb := func(size int) string {
		return masked(wsFin|wsDeflated|wsBinary, deflated(string(make([]byte, size)), 9))
	}
	for name, flood := range map[string]func(open func() *wsClient){
		"one after another": func(open func() *wsClient) {
			for range 40 {
				c := open()
				c.send(bomb(MiB))
				pass(10 * time.Millisecond)
				c.Close()
			}
		},
		"all at once": func(open func() *wsClient) {
			var all []*wsClient
			for range 40 {
				all = append(all, open())
			}
			for _, c := range all {
				c.send(bomb(MiB))
			}
		},
		"small messages": func(open func() *wsClient) {
			for range 40 {
				open().send(strings.Repeat(bomb(8*KiB), 200))
				pass(10 * time.Millisecond)
			}
		},
	} {
		runInBubble(t, name, func(t *testing.T) {
			var room reactor.Group
			s := serveWSInBubble(t, wsEcho, reactor.WithOutputLimit(16*MiB), reactor.WithHeartbeat(0))
			published := s.asRoom(&room)
			reader, ws := s.open()
			go io.Copy(io.Discard, &slowReader{Reader: reader, size: 30_000, period: time.Second / 10})
			talker, _ := s.open(wsOffer)
			flood(func() *wsClient { c, _ := s.open(wsOffer); go io.Copy(io.Discard, c); return c })
			pass(10 * time.Second)
			ok(t, ws.Conn().Context().Err())
			atMost(t, published.Load(), 14*MiB)

			start := time.Now()
			for talker.sendText("hello"); talker.frame().Payload != "hello"; {
			}
			equal(t, time.Since(start), 0)
			reader.Close()
			pass(time.Second)
		})
	}
}

func TestThePublishRateAppliesOnlyToWhatIsPastTheBurstInAJammedRoom(t *testing.T) {
	for name, tc := range map[string]struct {
		stalled, reading int
		opts             []reactor.SocketOption
		inTenSeconds     int64
	}{
		"the default":    {3, 2, nil, MiB + 10*256*KiB},
		"another rate":   {1, 0, []reactor.SocketOption{reactor.WithPublishRate(64 * KiB)}, MiB + 10*64*KiB},
		"no rate":        {3, 2, []reactor.SocketOption{reactor.WithPublishRate(0)}, 8 * MiB},
		"half congested": {2, 2, nil, 8 * MiB},
	} {
		runInBubble(t, name, func(t *testing.T) {
			var room reactor.Group
			s := serveWSInBubble(t, wsEcho, tc.opts...)
			published := s.asRoom(&room)
			for i := range tc.stalled + tc.reading {
				if c, _ := s.open(); i >= tc.stalled {
					go io.Copy(io.Discard, c)
				}
			}
			ok(t, room.WriteMessage(reactor.Message{Data: noise(2 * MiB)})) // A goroutine has no rate.
			synctest.Wait()
			sender, _ := s.open()
			go io.Copy(io.Discard, sender)
			go func() {
				for range 8 * MiB / (32 * KiB) {
					io.WriteString(sender, masked(wsFin|wsBinary, string(noise(32*KiB))))
					time.Sleep(time.Millisecond) // The readers keep up.
				}
			}()
			pass(10 * time.Second)
			atLeast(t, published.Load(), tc.inTenSeconds-32*KiB)
			atMost(t, published.Load(), tc.inTenSeconds+32*KiB)
			sender.Close()
			pass(time.Second)
		})
	}
}

func TestThePublishRateCountsWhatAClientsWorkPublishes(t *testing.T) {
	for name, saver := range savers {
		runInBubble(t, name, func(t *testing.T) {
			var room reactor.Group
			var published atomic.Int64
			s := serveWSInBubble(t, reactor.WebSocketHandler{OnMessage: func(ws *reactor.WebSocket, m reactor.Message) error {
				m.Data = bytes.Clone(m.Data)
				return saver(ws.Conn(), func(context.Context) error {
					published.Add(int64(len(m.Data)))
					return room.WriteMessage(m)
				})
			}})
			_, stalled := s.open()
			room.Add(stalled.Conn())
			ok(t, room.WriteMessage(reactor.Message{Data: noise(2 * MiB)}))
			synctest.Wait()
			sender, _ := s.open()
			go io.WriteString(sender, strings.Repeat(masked(wsFin|wsBinary, string(noise(32*KiB))), 256))
			pass(10 * time.Second)
			atLeast(t, published.Load(), MiB+10*256*KiB-32*KiB)
			atMost(t, published.Load(), MiB+10*256*KiB+32*KiB)
		})
	}
}

func TestNeitherClosingMembersNorItsOwnCloseFrameFreeAPublisherOfItsRate(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var room reactor.Group
		s := serveWSInBubble(t, wsEcho)
		published := s.asRoom(&room)
		s.open()
		for range 3 {
			_, closing := s.open()
			ok(t, closing.Close(1000, ""))
		}
		sender, ws := s.open()
		ok(t, ws.Close(1012, ""))
		go io.WriteString(sender, strings.Repeat(masked(wsFin|wsBinary, string(noise(MiB))), 8))
		pass(time.Second)
		atMost(t, published.Load(), 3*MiB)
	})
}

func TestACallbackNeverServesMembersAndItsConnectionIsPaused(t *testing.T) {
	var g reactor.Group
	var published atomic.Int64
	s := serveOn(t, newReactor(t, reactor.WithLoops(2)), "tcp", reactor.Handler{
		OnData: reactor.Frames(reactor.Lines, func(c *reactor.Conn, line []byte) error {
			if string(line) == "ping" {
				return errOf(c.WriteString("ping\n"))
			}
			published.Add(1)
			g.Write(noise(2 * MiB))
			return errOf(g.Write(noise(2 * MiB)))
		}),
	})
	publisher, pc := s.connect()
	members, conns := s.fill(&g, 1)
	bystander, _ := s.connect()
	release := hold(t, conns[0].Loop())
	publisher.send("one\ntwo\nthree\n")
	eventually(t, "it has published", func() bool { return published.Load() > 0 })
	bystander.ping()
	fallsAsleep(t, pc.Loop())
	equal(t, []int64{published.Load(), conns[0].Stats().BytesOut}, []int64{1, 0})
	release()
	sameBytes(t, members[0].read(12*MiB), bytes.Repeat(noise(2*MiB), 6))
}

func TestMembersThatEachInflateAMegabyteHoldUpNoBystander(t *testing.T) {
	eachScheme(t, func(t *testing.T, secure bool) {
		var room reactor.Group
		s := newWSServer(t, newReactor(t, reactor.WithLoops(2)), wsEcho, nil)
		published := s.asRoom(&room)
		s.listen(secure)
		bystander, ws := s.open()
		room.Remove(ws.Conn())
		var senders, members []*wsClient
		var held []*reactor.Conn
		for i := range crowd(24, 50_000) {
			c, own := s.open(offerIf(i%4 != 0)...)
			if own.Conn().Loop() != ws.Conn().Loop() {
				members, held = append(members, c), append(held, own.Conn())
			} else if len(senders) < sized(10, 500) {
				senders = append(senders, c)
			}
		}
		sent := func() (n int64) {
			for _, c := range held {
				n += c.Stats().BytesOut
			}
			return n
		}
		release, before := hold(t, held[0].Loop()), sent()
		zeros := string(make([]byte, MiB))
		bombs := strings.Repeat(masked(wsFin|wsDeflated|wsBinary, deflated(zeros, 9)), 3)
		for _, c := range senders {
			c.send(bombs)
		}
		eventually(t, "every message has been inflated", func() bool { return s.r.Stats().Memory >= int64(len(senders))*MiB })
		bystander.send(masked(wsFin|wsPing, "here?"))
		bystander.expectFrame(wsPong, "here?")
		equal(t, sent(), before)
		atMost(t, published.Load(), 5*MiB)
		release()
		for _, c := range members[:2] {
			c.expectFrame(wsBinary, zeros)
		}
	})
}

func TestTasksThatOutrunALoopKeepTheLogShortToo(t *testing.T) {
	var g reactor.Group
	s := serveOn(t, newReactor(t, reactor.WithLoops(2)), "tcp", reactor.Handler{})
	_, conns := s.fill(&g, 1)
	hold(t, conns[0].Loop())
	for range 40 {
		onLoop(t, s.r.BaseLoop(), func() { g.Write(noise(512 * KiB)) })
		atMost(t, reactor.Backlog(&g), 3*MiB)
	}
}

func TestOneGoroutineAtATimeHelpsALoopToSend(t *testing.T) {
	eachScheme(t, func(t *testing.T, secure bool) {
		var room reactor.Group
		s := newWSServer(t, newReactor(t), wsEcho, nil)
		s.asRoom(&room)
		s.listen(secure)
		_, first := s.open()
		c, second := s.open(wsOffer)
		release, before := hold(t, first.Conn().Loop()), second.Conn().Stats().BytesOut
		ok(t, room.WriteMessage(reactor.Message{Data: noise(KiB)}))
		weight := reactor.Backlog(&room)
		ok(t, room.WriteMessage(reactor.Message{Data: noise(2 * MiB)}))
		unlock := sync.OnceFunc(reactor.LockConns(first.Conn())) // The first helper gets no further than this member.
		defer unlock()
		var publishers sync.WaitGroup
		count, backlog := sized(20, 5000), reactor.Backlog(&room)
		for range count {
			publishers.Go(func() { room.WriteMessage(reactor.Message{Data: noise(KiB)}) })
		}
		eventually(t, "all have appended", func() bool { return reactor.Backlog(&room) == backlog+int64(count)*weight })
		equal(t, second.Conn().Stats().BytesOut, before)
		unlock()
		publishers.Wait()
		release()
		c.expectFrame(wsBinary, string(noise(KiB)))
		c.expectFrame(wsBinary, string(noise(2*MiB)))
		for range count {
			c.expectFrame(wsBinary, string(noise(KiB)))
		}
	})
}

// This compares two parts of one stretch of time, so a slow or busy machine cannot fail it.
func TestABroadcastGetsItsShareOfALoopThatIsFlooded(t *testing.T) {
	eachScheme(t, func(t *testing.T, secure bool) {
		const cost = 200 * time.Microsecond
		var room reactor.Group
		var flooders, members []*wsClient
		var published time.Time
		var flood, elapsed time.Duration // while the broadcast is under way
		text := fmt.Sprintf("%x", noise(24*KiB))
		s := newWSServer(t, newReactor(t), reactor.WebSocketHandler{OnMessage: func(ws *reactor.WebSocket, m reactor.Message) error {
			if published.IsZero() {
				published = time.Now()
				return room.WriteMessage(textMessage(text))
			}
			if compute(cost); reactor.Backlog(&room) == 0 {
				return nil
			}
			flood, elapsed = flood+cost, time.Since(published)
			return errOf(io.WriteString(ws.Conn().Value().(*wsClient), masked(wsFin|wsText, "again")))
		}}, []reactor.SocketOption{reactor.WithCompression()}).listen(secure)
		for i := range crowd(450, 80_000) {
			c, ws := s.open(offerIf(i%2 == 0)...)
			if i < sized(50, 1000) {
				flooders = append(flooders, c)
				ws.Conn().SetValue(c)
			} else {
				members = append(members, c)
				room.Add(ws.Conn())
			}
		}
		l := s.r.Loops()[0]
		release := hold(t, l)
		for _, c := range flooders {
			c.sendText("first")
		}
		release()
		for _, c := range members {
			c.expectFrame(wsText, text)
		}
		onLoop(t, l, func() {})
		oneTurn := time.Duration(min(len(flooders), reactor.MaxReady)) * cost
		atLeast(t, flood, cost)
		atMost(t, flood, elapsed/2+oneTurn)
	})
}

// The input of each turn takes a long time here, and each member takes no time to serve.
func TestATurnsInputHasOneBudgetForAllItsConnections(t *testing.T) {
	var g reactor.Group
	var frames atomic.Int64
	s := serve(t, reactor.Handler{OnData: reactor.Frames(reactor.Lines, func(*reactor.Conn, []byte) error {
		frames.Add(1)
		compute(50 * time.Microsecond)
		return nil
	})})
	var flooders []peer
	for range 50 {
		p, _ := s.connect()
		flooders = append(flooders, p)
	}
	peers, conns := s.fill(&g, 1)
	release := hold(t, conns[0].Loop())
	for _, p := range flooders {
		p.send(strings.Repeat("\n", KiB))
	}
	var before int64
	ok(t, conns[0].Loop().QueueInLoop(func() { before = frames.Load(); g.Write([]byte("x")) }))
	release()
	peers[0].expect("x")
	onLoop(t, conns[0].Loop(), func() {})
	atMost(t, before, 50*16) // With 2 ms for each visit, it would be 40 frames each.
}

func TestAMemberThatIsBehindOnAGroupIsHeardUnlessItIgnoresItsOwnReplies(t *testing.T) {
	eachScheme(t, func(t *testing.T, secure bool) {
		behind, said := sized(16, 160), sized(10, 100)
		var g reactor.Group
		heard := make(chan string, 100)
		s := newWSServer(t, newReactor(t), reactor.WebSocketHandler{OnMessage: func(ws *reactor.WebSocket, m reactor.Message) error {
			if heard <- string(m.Data); string(m.Data) == "much" {
				return ws.Write(reactor.Message{Data: noise(MiB)})
			}
			return ws.Write(m)
		}}, []reactor.SocketOption{reactor.WithCompression(), reactor.WithOutputLimit(4 * behind * MiB)}).listen(secure)
		c, ws := s.open(wsOffer)
		_, plain := s.open()
		g.Add(ws.Conn())
		g.Add(plain.Conn())
		publish := func() {
			for range behind {
				ok(t, g.WriteMessage(textMessage(fmt.Sprintf("%x", noise(MiB/2)))))
			}
		}
		publish()
		eventually(t, "it is congested", ws.Conn().Congested)
		for i := range said {
			c.sendText(fmt.Sprint(i))
			equal(t, await(t, heard), fmt.Sprint(i))
		}
		c.send(masked(wsFin|wsText, "much") + masked(wsFin|wsText, "last"))
		equal(t, await(t, heard), "much")
		fallsAsleep(t, ws.Conn().Loop())
		equal(t, len(heard), 0)

		publish() // It stays congested, but is heard again once it has read its reply.
		for range behind + said + 1 {
			c.frame()
		}
		equal(t, await(t, heard), "last")
		equal(t, ws.Conn().Congested(), true)
	})
}
