//go:build unix

package reactor_test

import (
	"bytes"
	"fmt"
	"io"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/reactor/reactor"
)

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
		const members, pairs = 40, 10_000
		var room reactor.Group
		s := newWSServer(t, newReactor(t), wsEcho, nil)
		s.asRoom(&room)
		s.listen(secure)
		var clients []*wsClient
		for i := range members {
			c, _ := s.open(offerIf(i%4 != 0)...)
			clients = append(clients, c)
		}
		message := func(i int) string { return fmt.Sprintf("%x", noise(2 * MiB)[i*75:][:50+i%2*100]) }
		for i := range 2 * pairs {
			if i%100 == 0 {
				ok(t, errOf(room.Write(textMessage(message(i)).AppendFrame(nil))))
			} else {
				ok(t, room.WriteMessage(textMessage(message(i))))
			}
		}
		ok(t, room.Wait(t.Context()))
		atMost(t, s.r.Stats().Memory, 2*pairs*410+members*100*KiB) // Under TLS, each has a record too.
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
	}{
		"plain":       {masked(wsFin|wsBinary, string(noise(MiB))), 0},
		"deflated":    {masked(wsFin|wsDeflated|wsBinary, deflated(zeros, 9)), 0},
		"mixed forms": {masked(wsFin|wsDeflated|wsBinary, deflated(zeros, 9)), 7},
	} {
		runInBubble(t, name, func(t *testing.T) {
			const count = 20
			var room reactor.Group
			s := serveWSInBubble(t, wsEcho, reactor.WithOutputLimit(6*MiB), reactor.WithHeartbeat(0))
			s.asRoom(&room)
			var readers sync.WaitGroup
			for i := range 10 {
				c, _ := s.open(offerIf(i < tc.compressed)...)
				c.in.Reset(&slowReader{Reader: c.peer, size: 100_000, period: time.Second / 10})
				readers.Go(func() {
					for range count {
						equal(t, len(c.frame().Payload), MiB)
					}
				})
			}
			sender, _ := s.open(wsOffer)
			go io.Copy(io.Discard, sender)
			sender.send(strings.Repeat(tc.message, count))
			readers.Wait()
			equal(t, len(s.closed), 0)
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
	var g reactor.Group
	s := serve(t, reactor.Handler{})
	_, conns := s.fill(&g, 2)
	hold(t, conns[0].Loop())
	g.Write(noise(2 * MiB))
	unlock := reactor.LockConns(conns[0]) // The first helper gets no further than this member.
	var publishers sync.WaitGroup
	for range 20 {
		publishers.Go(func() { g.Write(noise(KiB)) })
	}
	eventually(t, "all have appended", func() bool { return reactor.Backlog(&g) == 2*MiB+20*KiB })
	equal(t, conns[1].Stats().BytesOut, 0)
	unlock()
	publishers.Wait()
}

// The input of each turn takes a long time here, and each member takes no time to serve.
func TestSendsGetTheirShareOfASaturatedLoop(t *testing.T) {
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
		var g reactor.Group
		heard := make(chan string, 100)
		s := newWSServer(t, newReactor(t), reactor.WebSocketHandler{OnMessage: func(ws *reactor.WebSocket, m reactor.Message) error {
			if heard <- string(m.Data); string(m.Data) == "much" {
				return ws.Write(reactor.Message{Data: noise(MiB)})
			}
			return ws.Write(m)
		}}, nil).listen(secure)
		c, ws := s.open()
		g.Add(ws.Conn())
		for range 16 {
			ok(t, g.WriteMessage(reactor.Message{Data: noise(MiB)}))
		}
		eventually(t, "it is congested", ws.Conn().Congested)
		for i := range 10 {
			c.sendText(fmt.Sprint(i))
			equal(t, await(t, heard), fmt.Sprint(i))
		}
		c.send(masked(wsFin|wsText, "much") + masked(wsFin|wsText, "last"))
		equal(t, await(t, heard), "much")
		fallsAsleep(t, ws.Conn().Loop())
		equal(t, len(heard), 0)

		for range 16 { // It stays congested, but is heard again once it has read its reply.
			ok(t, g.WriteMessage(reactor.Message{Data: noise(MiB)}))
		}
		for range 16 + 10 + 1 {
			c.frame()
		}
		equal(t, await(t, heard), "last")
		equal(t, ws.Conn().Congested(), true)
	})
}
