//go:build unix

package reactor_test

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/reactor/reactor"
	"golang.org/x/sys/unix"
)

// flood writes up to 256 MiB to p, until p is closed.
func flood(p peer) {
	go func() {
		for i := 0; i < 256 && errOf(p.Write(noise(MiB))) == nil; i++ {
		}
	}()
}

func TestAClientThatNeverReadsCostsItsHighWatermarkAndOneRead(t *testing.T) {
	s := serve(t, echoHandler)
	other, _ := s.connect()
	before := heapInUse()
	p, c := s.connect()
	flood(p)
	eventually(t, "congestion", c.Congested)
	fallsAsleep(t, c.Loop())
	if queued, grown := c.Buffered(), heapInUse()-before; queued > (256+64)*KiB || grown > 600*KiB {
		t.Errorf("%d bytes queued, and the heap grew by %d", queued, grown)
	}
	other.ping()
	sameBytes(t, p.read(MiB), noise(MiB))
}

func TestPipelinedRequestsWithLargeRepliesAreAnsweredAsFastAsTheyAreRead(t *testing.T) {
	const requests, size = 200, 200 * KiB
	most := 0
	s := serve(t, reactor.Handler{OnData: reactor.Frames(reactor.Lines, func(c *reactor.Conn, line []byte) error {
		_, err := c.Write(allNoise()[must(strconv.Atoi(string(line)))*size:][:size])
		most = max(most, c.Buffered())
		return err
	})}, reactor.WithOutputLimit(MiB))
	p, c := s.connect()
	var lines []byte
	for i := range requests {
		lines = fmt.Appendln(lines, i)
	}
	p.sendAll(lines)
	eventually(t, "congestion", c.Congested)
	p.expectRest(noise(requests * size))
	ok(t, s.closeErr())
	atMost(t, most, 256*KiB+size)
}

func TestBroadcastDropsOnlyTheStalledSubscriber(t *testing.T) {
	s := serveOn(t, newReactor(t, reactor.WithLoops(2)), "tcp", reactor.Handler{}, reactor.WithOutputLimit(MiB))
	stalled, c0 := s.connect()
	p1, c1 := s.connect()
	p2, c2 := s.connect()
	for message := range slices.Chunk(noise(16*MiB), 64*KiB) {
		onLoop(t, c0.Loop(), func() {
			for _, c := range []*reactor.Conn{c0, c1, c2} {
				c.Write(message)
			}
		})
		sameBytes(t, p1.read(len(message)), message)
		sameBytes(t, p2.read(len(message)), message)
	}
	wantErr(t, s.closeErr(), reactor.ErrOutputLimit)
	stalled.expectReset()
	equal(t, len(s.closed), 0)
}

func TestOutputLimitSparesTheLargestWrite(t *testing.T) {
	s := serve(t, reactor.Handler{}, reactor.WithOutputLimit(1000))
	_, c := s.connect()
	ok(t, errOf(c.Write(noise(32*MiB))))
	ok(t, errOf(c.Write(noise(1000))))
	ok(t, errOf(c.Write(noise(1))))
	n, err := c.Write(noise(1))
	equal(t, n, 0)
	wantErr(t, err, reactor.ErrOutputLimit)
	wantErr(t, s.closeErr(), reactor.ErrOutputLimit)
}

func TestAProducerPacedByOnDrain(t *testing.T) {
	rest, drains := noise(32*MiB), 0
	produce := func(c *reactor.Conn) error {
		if drains++; c.Buffered() > 2*KiB {
			t.Errorf("OnDrain with %d bytes queued", c.Buffered())
		}
		for ; len(rest) > 0; rest = rest[4*KiB:] {
			if c.Congested() {
				return nil
			}
			c.Write(rest[:4*KiB])
		}
		return c.Close()
	}
	s := serve(t, reactor.Handler{OnOpen: produce, OnDrain: produce}, reactor.WithWatermarks(2*KiB, 32*KiB), reactor.WithOutputLimit(40*KiB))
	p, _ := s.connect()
	p.expectRestSlowly(noise(32 * MiB))
	p.Close()
	ok(t, s.closeErr())
	atLeast(t, drains, 2)
}

func TestThrottleByPausesASourceOnAnotherLoop(t *testing.T) {
	var sink atomic.Pointer[reactor.Conn]
	atEOF := make(chan bool, 1)
	s := serveOn(t, newReactor(t, reactor.WithLoops(2)), "tcp", reactor.Handler{
		OnData: func(_ *reactor.Conn, in *reactor.Buffer) error {
			sink.Load().Write(in.Bytes())
			in.Reset()
			return nil
		},
		OnEOF: func(*reactor.Conn, *reactor.Buffer) error { atEOF <- true; return nil },
	})
	from, source := s.connect()
	to, c := s.connect()
	sink.Store(c)
	source.ThrottleBy(c, c, nil)
	sent := from.sendAll(noise(64 * MiB))
	stall := func() {
		eventually(t, "congestion", c.Congested)
		fallsAsleep(t, source.Loop())
		atMost(t, c.Buffered(), (256+64)*KiB)
	}
	stall()
	sameBytes(t, to.read(8*MiB), noise(8*MiB))
	stall()
	c.Abort(nil) // a sink that closes is let go
	ok(t, await(t, sent))
	await(t, atEOF)
}

func TestThrottleByNothingKeepsReading(t *testing.T) {
	s := serve(t, echoHandler)
	p, c := s.connect()
	sent := p.sendAll(noise(48 * MiB))
	eventually(t, "congestion", c.Congested)
	c.ThrottleBy()
	ok(t, await(t, sent))
	p.expectRest(noise(48 * MiB))
}

func TestMemoryComesBackAfterALargeMessage(t *testing.T) {
	const size = 64*MiB - 4
	s := serve(t, reactor.Handler{OnData: reactor.Frames(reactor.LengthPrefixed(size), func(c *reactor.Conn, frame []byte) error {
		return errOf(c.Write(frame))
	})}, reactor.WithInputLimit(64*MiB))
	p, c := s.connect()
	before := heapInUse()
	// The start of a next frame must not pin the storage of this one.
	must((&net.Buffers{binary.BigEndian.AppendUint32(nil, size), noise(size), {0}}).WriteTo(p.Conn))
	sameBytes(t, p.read(size), noise(size))
	fallsAsleep(t, c.Loop())
	if grown := heapInUse() - before; grown > 256*KiB {
		t.Errorf("an idle connection holds %d bytes", grown)
	}
}

func TestIdleConnectionsCostTheSameHoweverMany(t *testing.T) {
	var limit unix.Rlimit
	if unix.Getrlimit(unix.RLIMIT_NOFILE, &limit); limit.Cur < 10_100 {
		t.Skip("needs 10,100 descriptors")
	}
	each := func(n int) int {
		r := newReactor(t)
		a := must(r.Listen("tcp", loopback, use(echoHandler)))
		dial(t, a.Addr()).ping()
		before := heapInUse()
		clients := startChild(t, "idle clients", a.Addr().String(), strconv.Itoa(n))
		for i := 500; i <= n; i += 500 {
			clients.expect(fmt.Sprint(i, " connected"))
		}
		cost := (heapInUse() - before) / n
		r.Close()
		await(t, r.Done())
		return cost
	}
	few, many := each(1000), each(10_000)
	if many > few*11/10 || epoll && many > 360 {
		t.Errorf("each of 1,000 connections costs %d bytes, and each of 10,000 costs %d", few, many)
	}
}

func produce(c *reactor.Conn) error {
	for !c.Congested() {
		if _, err := c.Write(noise(8 * KiB)); err != nil {
			return err
		}
	}
	return nil
}

// sip reads slowly until the connection ends.
func (p peer) sip() {
	for buf := make([]byte, 256*KiB); errOf(p.Read(buf)) == nil; {
		time.Sleep(time.Millisecond)
	}
}

func TestAProducerThatAlwaysCongestsStillHearsItsPeer(t *testing.T) {
	offered := make(chan string, 1)
	s := serve(t, reactor.Handler{OnOpen: produce, OnDrain: produce, OnData: func(c *reactor.Conn, in *reactor.Buffer) error {
		if line, ok := in.Line(); ok {
			return errors.New(string(line))
		}
		select {
		case offered <- in.String():
		default:
		}
		return nil
	}})
	p, _ := s.connect()
	go p.sip()
	p.send("ST")
	equal(t, await(t, offered), "ST")
	p.send("OP\n")
	ok(t, p.closeWrite())
	wantErrText(t, s.closeErr(), "STOP")
}

func TestOutputOfFewBytesButManyPiecesCongests(t *testing.T) {
	file := noiseFile(t, 1)
	for name, answer := range map[string]func(*reactor.Conn, []byte) error{
		"files":         func(c *reactor.Conn, _ []byte) error { return c.SendFile(file, 0, 1) },
		"empty replies": func(c *reactor.Conn, _ []byte) error { return c.Go(nil, reply("")) },
	} {
		t.Run(name, func(t *testing.T) {
			s, before := serve(t, reactor.Handler{OnData: reactor.Frames(reactor.Lines, answer)}, reactor.WithMaxInFlight(16)), countResources()
			p, c := s.connect()
			gate := make(chan struct{})
			c.Go(nil, gated(gate, reply("")))
			ok(t, await(t, p.sendAll(bytes.Repeat([]byte("\n"), 3000))))
			eventually(t, "congestion", c.Congested)
			atMost(t, countResources().descriptors, before.descriptors+40-1)
			close(gate)
			ok(t, errOf(io.Copy(io.Discard, p)))
			ok(t, s.closeErr())
		})
	}
}

func TestRequestsThatAlwaysCongestDoNotStarveOnDrain(t *testing.T) {
	const requests = 100
	answered := 0
	s := serve(t, reactor.Handler{
		OnData: reactor.Frames(reactor.Lines, func(c *reactor.Conn, _ []byte) error { answered++; return produce(c) }),
		OnDrain: func(*reactor.Conn) error {
			if answered > requests/2 && answered < requests {
				return errBoom
			}
			return nil
		},
	})
	p, _ := s.connect()
	ok(t, await(t, p.sendAll(bytes.Repeat([]byte("\n"), requests))))
	go p.sip()
	wantErr(t, s.closeErr(), errBoom)
}

// forwardTo makes a connection a source of sink.
func forwardTo(sink *reactor.Conn, offers *atomic.Int64) reactor.Handler {
	return reactor.Handler{
		OnOpen: func(c *reactor.Conn) error { c.ThrottleBy(sink); return nil },
		OnData: func(_ *reactor.Conn, in *reactor.Buffer) error {
			if offers.Add(1); in.Bytes()[0] != '?' { // which stands for half a frame
				in.WriteTo(sink)
			}
			return nil
		},
	}
}

func TestProducersForOneSinkTakeTurns(t *testing.T) {
	for _, loops := range []int{1, 3} {
		for _, producers := range []string{"ab", "aD", "abcD"} { // D is the sink's own OnDrain.
			t.Run(fmt.Sprint(producers, "/loops=", loops), func(t *testing.T) {
				r, h := newReactor(t, reactor.WithLoops(loops)), reactor.Handler{}
				if strings.Contains(producers, "D") {
					h.OnDrain = func(c *reactor.Conn) error {
						for p := bytes.Repeat([]byte("D"), 8*KiB); !c.Congested() && errOf(c.Write(p)) == nil; {
						}
						return nil
					}
				}
				to, sink := serveOn(t, r, "unix", h).connect()
				sink.Write(make([]byte, 4*MiB))
				sources := serveOn(t, r, "tcp", forwardTo(sink, new(atomic.Int64)))
				for _, letter := range []byte(strings.TrimSuffix(producers, "D")) {
					p, _ := sources.connect()
					go func() {
						for data := bytes.Repeat([]byte{letter}, MiB); errOf(p.Write(data)) == nil; {
						}
					}()
				}
				to.read(4 * MiB)
				var got []byte
				for range 100 {
					got = append(got, to.read(128*KiB)...)
					time.Sleep(time.Millisecond) // The sink is the slow one.
				}
				for _, letter := range []byte(producers) {
					if share := 100 * bytes.Count(got, []byte{letter}) / len(got); share < 5 {
						t.Errorf("%c got %d%%", letter, share)
					}
				}
			})
		}
	}
}

func TestADrainDisturbsNoSourceThatHasNothingToDo(t *testing.T) {
	const idle = 200
	r := newReactor(t)
	to, sink := serveOn(t, r, "unix", reactor.Handler{}, reactor.WithWatermarks(0, 1)).connect()
	var offers atomic.Int64
	sources := serveOn(t, r, "tcp", forwardTo(sink, &offers))
	for range idle {
		p, _ := sources.connect()
		p.send("?")
	}
	eventually(t, "each holds half a frame", func() bool { return offers.Load() == idle })
	for range 20 {
		sink.Write(noise(2 * MiB))
		sameBytes(t, to.read(2*MiB), noise(2*MiB))
	}
	fallsAsleep(t, sink.Loop())
	equal(t, offers.Load(), idle)
}

// This reports the process's CPU time for 50 MiB from one source among many.
func BenchmarkOneBusySourceOfMany(b *testing.B) {
	for _, others := range []string{"0 idle", "5000 idle", "5000 waiting"} {
		b.Run(others, func(b *testing.B) {
			r, sinks := must(reactor.New(reactor.WithLoops(1))), make(chan *reactor.Conn, 1)
			defer r.Close()
			a := must(r.Listen("tcp", loopback, func(c *reactor.Conn) reactor.Handler { sinks <- c; return reactor.Handler{} }))
			to := must(net.Dial("tcp", a.Addr().String()))
			defer to.Close()
			sink, count := <-sinks, must(strconv.Atoi(strings.Fields(others)[0]))
			sink.Control(func(fd uintptr) { unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_SNDBUF, 64*KiB) })
			a = must(r.Listen("tcp", loopback, use(forwardTo(sink, new(atomic.Int64)))))
			sources := make([]net.Conn, 1+count)
			for i := range sources {
				sources[i] = must(net.Dial("tcp", a.Addr().String()))
				defer sources[i].Close()
			}
			var used time.Duration
			for data := make([]byte, 50*MiB); b.Loop(); {
				want := int64(len(data))
				go sources[0].Write(data)
				settles(sink.Congested)
				for _, nc := range sources[1:] {
					if strings.HasSuffix(others, "waiting") {
						want += int64(must(nc.Write(data[:1])))
					}
				}
				used -= cpuTime()
				io.CopyN(io.Discard, to, want)
				used += cpuTime()
			}
			b.ReportMetric(used.Seconds()*1000/float64(b.N), "ms-CPU/op")
		})
	}
}

func cpuTime() time.Duration {
	var usage unix.Rusage
	unix.Getrusage(unix.RUSAGE_SELF, &usage)
	return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
}

// Short messages are copied into chunks, and TLS holds some output itself. Neither makes a group's
// messages the member's own.
func TestAMemberIsHeardWhereverItsGroupsMessagesWait(t *testing.T) {
	for name, load := range map[string]struct{ size, backlog int }{"in chunks": {250, 2 * MiB}, "on the wire": {12 * KiB, 1}} {
		t.Run(name, func(t *testing.T) {
			eachTransport(t, func(t *testing.T, connect connectFunc) {
				heard := make(chan string, 1)
				_, p, c := connect(reactor.Handler{OnData: func(_ *reactor.Conn, in *reactor.Buffer) error {
					heard <- string(in.Bytes())
					return nil
				}}, reactor.WithWatermarks(0, 0), reactor.WithUnsentLimit(4*KiB))
				var g reactor.Group
				g.Add(c)
				for c.Buffered() < load.backlog {
					g.Write(noise(load.size))
					ok(t, g.Wait(t.Context()))
					onLoop(t, c.Loop(), func() {})
				}
				p.send("x")
				equal(t, await(t, heard), "x")
			})
		})
	}
}
