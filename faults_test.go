//go:build unix && reactor_faults

package reactor_test

import (
	"fmt"
	"math/rand/v2"
	"net"
	"os"
	"runtime"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/reactor/reactor"
	"golang.org/x/sys/unix"
)

// These tests make the library's system calls fail. The peers, on package net,
// are not affected.

func inject(t *testing.T, fail func(call string) error) (stop func()) {
	guard(t)
	reactor.ErrorHook.Store(&fail)
	stop = func() { reactor.ErrorHook.Store(nil) }
	t.Cleanup(stop)
	return stop
}

// failNext makes the next n of the named calls fail.
func failNext(t *testing.T, n int64, errno unix.Errno, calls ...string) (stop func()) {
	var seen atomic.Int64
	return inject(t, func(call string) error {
		if slices.Contains(calls, call) && seen.Add(1) <= n {
			return errno
		}
		return nil
	})
}

// roughenIO makes calls move fewer bytes, be interrupted, and find the socket
// not ready after all. None of that may cost a byte.
func roughenIO(t *testing.T) {
	var mu sync.Mutex
	rng := rand.New(rand.NewPCG(1, 2))
	roll := func(n int) int {
		mu.Lock()
		defer mu.Unlock()
		return rng.IntN(n)
	}
	inject(t, func(call string) error {
		switch n := roll(8); {
		case n == 0:
			return unix.EINTR
		case n == 1 && slices.Contains([]string{"recv", "send", "sendfile", "splice", "accept"}, call):
			return unix.EAGAIN
		}
		return nil
	})
	shorten := func(_ string, n int) int { return min(n, 1+roll(1<<roll(19))) }
	reactor.LengthHook.Store(&shorten)
	t.Cleanup(func() { reactor.LengthHook.Store(nil) })
}

func TestShortInterruptedAndRefusedIOLosesNothing(t *testing.T) {
	roughenIO(t)
	eachTransport(t, func(t *testing.T, connect connectFunc) {
		file := noiseFile(t, MiB)
		s, p, _ := connect(reactor.Handler{
			OnData: echo,
			OnEOF: func(c *reactor.Conn, _ *reactor.Buffer) error {
				c.SendFile(file, 0, MiB)
				c.Write(noise(MiB))
				return c.Close()
			},
		})
		sent := p.sendAll(noise(4 * MiB))
		p.expectRest(slices.Concat(noise(4*MiB), noise(MiB), noise(MiB)))
		ok(t, await(t, sent))
		ok(t, s.closeErr())
	})
}

func TestRandomOperationsOnRoughIO(t *testing.T) {
	roughenIO(t)
	falseRefusals.Store(true)
	defer falseRefusals.Store(false)
	runScenarios(t)
}

func TestAFailedCallEndsThatConnectionWithAReset(t *testing.T) {
	for _, call := range []string{"recv", "send"} {
		for _, errno := range []unix.Errno{unix.ENOBUFS, unix.ECONNRESET, unix.ENOMEM, unix.ETIMEDOUT} {
			t.Run(call+" "+unix.ErrnoName(errno), func(t *testing.T) {
				s := serve(t, echoHandler)
				victim, _ := s.connect()
				bystander, _ := s.connect()
				failNext(t, 1, errno, call)
				victim.send("lost")
				wantErr(t, s.closeErr(), errno)
				victim.expectReset()
				bystander.ping()
				equal(t, s.r.Stats().ClosedNetwork, 1)
			})
		}
	}
}

func TestAFileThatCannotBeSentIsAnError(t *testing.T) {
	eachTransport(t, func(t *testing.T, connect connectFunc) {
		s, p, c := connect(echoHandler)
		file := noiseFile(t, KiB)
		failNext(t, 1, unix.EMFILE, "dup")
		wantErr(t, c.SendFile(file, 0, KiB), unix.EMFILE)
		p.ping()

		failNext(t, 1, unix.EIO, "sendfile", "pread")
		ok(t, c.SendFile(file, 0, KiB))
		wantErr(t, s.closeErr(), unix.EIO)
		p.expectReset()
	})
}

func TestAConnectionThatCannotBeWatchedIsReset(t *testing.T) {
	s := serve(t, echoHandler)
	release := hold(t, s.r.BaseLoop())
	p := dial(t, s.Addr())
	stop := failNext(t, 1<<30, unix.ENOSPC, "epoll_ctl", "fcntl")
	release()
	wantErr(t, s.closeErr(), unix.ENOSPC)
	p.expectReset()
	stop()
	dial(t, s.Addr()).ping()
}

func TestADialThatFailsAfterConnectingResets(t *testing.T) {
	l, ln, s := newLoop(t), listen(t, "tcp"), newSpy(t, reactor.Handler{})
	failNext(t, 1, unix.EMFILE, "dup")
	must(l.Dial("tcp", ln.Addr().String(), s.setup, reactor.WithDialer(new(net.Dialer)))).WriteString("lost")
	wantErr(t, s.closeErr(), unix.EMFILE)
	accept(t, ln).expectReset()
}

func TestAcceptSurvivesEveryErrno(t *testing.T) {
	for errno, logged := range map[unix.Errno]bool{
		unix.EINTR: false, unix.ECONNABORTED: false, unix.EPERM: false, unix.ENETDOWN: false,
		unix.EPROTO: false, unix.ENOPROTOOPT: false, unix.EHOSTDOWN: false, reactor.ErrNoNetwork: false,
		unix.EHOSTUNREACH: false, unix.EOPNOTSUPP: false, unix.ENETUNREACH: false,
		unix.EMFILE: true, unix.ENFILE: true, unix.ENOBUFS: true, unix.ENOMEM: true, unix.EINVAL: true,
	} {
		t.Run(unix.ErrnoName(errno), func(t *testing.T) {
			var log logBuffer
			s := serveOn(t, newReactor(t, log.option()), "tcp", echoHandler)
			failNext(t, 3, errno, "accept")
			dial(t, s.Addr()).ping()
			lines := 0
			if logged {
				lines = 1 // for all three
			}
			equal(t, strings.Count(log.String(), errno.Error()), lines)
		})
	}
}

func TestAcceptThatAlwaysFailsDoesNotSpin(t *testing.T) {
	for _, errno := range []unix.Errno{unix.EPERM, unix.EMFILE} {
		s := serveOn(t, newReactor(t, new(logBuffer).option()), "tcp", echoHandler)
		stop := failNext(t, 1<<62, errno, "accept")
		p := dial(t, s.Addr())
		fallsAsleep(t, s.r.BaseLoop())
		stop()
		p.ping()
	}
}

// failEachStep fails the first system call of open, then the second, and so on
// until open gets by. Each failure must be reported and leave nothing behind.
func failEachStep(t *testing.T, open func() (close func() error, err error)) {
	for step := int64(1); ; step++ {
		before := countResources()
		var calls atomic.Int64
		stop := inject(t, func(call string) error {
			inBackground := call == "epoll_pwait" || call == "poll" || call == "wake"
			if !inBackground && calls.Add(1) == step {
				return unix.ENOMEM
			}
			return nil
		})
		closeIt, err := open()
		stop()
		if calls.Load() < step {
			ok(t, err)
			ok(t, closeIt())
			atLeast(t, step, 2)
			return
		}
		wantErr(t, err, unix.ENOMEM)
		eventually(t, fmt.Sprint("all is freed after step ", step), before.cover)
	}
}

func TestAFailureAtAnyStepOfOpeningLeavesNothingOpen(t *testing.T) {
	t.Run("New", func(t *testing.T) {
		failEachStep(t, func() (func() error, error) {
			r, err := reactor.New(reactor.WithLoops(2))
			return func() error { return shutdown(r) }, err
		})
	})
	eachNetwork(t, func(t *testing.T, network string) {
		r, address := newReactor(t), freeAddress(t, network)
		failEachStep(t, func() (func() error, error) {
			a, err := r.Listen(network, address, use(echoHandler), reactor.WithBacklog(5))
			return a.Close, err
		})
		wantErr(t, errOf(os.Lstat(address)), os.ErrNotExist)
	})
	t.Run("Serve", func(t *testing.T) {
		r, ln := newReactor(t), listen(t, "tcp")
		failEachStep(t, func() (func() error, error) {
			a, err := r.Serve(ln, use(echoHandler))
			return a.Close, err
		})
	})
	t.Run("ListenPacket", func(t *testing.T) {
		r := newReactor(t)
		failEachStep(t, func() (func() error, error) {
			pc, err := r.ListenPacket("udp", loopback, func(*reactor.PacketConn, reactor.Packet) {}, reactor.WithReusePort())
			return pc.Close, err
		})
	})
}

func TestAPollerFailureEndsTheReactorWithItsError(t *testing.T) {
	s := serve(t, echoHandler)
	p, c := s.connect()
	failNext(t, 1, unix.EBADF, "epoll_pwait", "poll")
	c.Loop().QueueInLoop(func() {})
	await(t, s.r.Done())
	wantErr(t, s.r.Err(), unix.EBADF)
	wantErr(t, shutdown(s.r), unix.EBADF)
	wantErrText(t, s.closeErr(), "")
	p.expectReset()
}

func TestAFullPacketSocketIsAnErrorButAcceptedRepliesAreKept(t *testing.T) {
	r := newReactor(t)
	pc := must(r.ListenPacket("udp", loopback, func(pc *reactor.PacketConn, p reactor.Packet) { pc.WriteTo(p.Data, p.From) }))
	p := dial(t, pc.LocalAddr())
	failNext(t, 1, unix.EAGAIN, "sendmmsg", "sendto")
	wantErr(t, errOf(pc.WriteTo([]byte("x"), p.LocalAddr().(*net.UDPAddr).AddrPort())), unix.EAGAIN)

	release := hold(t, r.NextLoop())
	p.send("a")
	p.send("b")
	failNext(t, 3, unix.EAGAIN, "sendmmsg", "sendto")
	release()
	p.expect("ab")
}

func TestRepliesThatOutrunTheLinkDoNotPileUp(t *testing.T) {
	const replies = 5000
	var sends atomic.Int64
	inject(t, func(call string) error {
		if (call == "sendmmsg" || call == "sendto") && sends.Add(1)%2 == 0 {
			return unix.EAGAIN
		}
		return nil
	})
	oneAtATime := func(string, int) int { return 1 }
	reactor.LengthHook.Store(&oneAtATime)
	defer reactor.LengthHook.Store(nil)

	r, grown, closed := newReactor(t), make(chan int, 1), make(chan error, 1)
	pc := must(r.ListenPacket("udp", loopback, func(pc *reactor.PacketConn, p reactor.Packet) {
		before := heapInUse()
		for range replies {
			pc.WriteTo(noise(KiB), p.From)
		}
		grown <- heapInUse() - before
		failNext(t, 1, unix.EAGAIN, "sendmmsg", "sendto")
		closed <- pc.Close()
	}))
	p, release := dial(t, pc.LocalAddr()), hold(t, pc.Loop())
	p.send("a batch")
	p.send("of two")
	release()
	atMost(t, await(t, grown), 256*KiB-1)
	wantErr(t, await(t, closed), unix.EAGAIN)
}

// countCalls returns how many system calls the library makes during f.
func countCalls(t *testing.T, f func()) map[string]int {
	var mu sync.Mutex
	calls, counting := make(map[string]int), true
	defer inject(t, func(call string) error {
		mu.Lock()
		defer mu.Unlock()
		if counting {
			calls[call]++
		}
		return nil
	})()
	f()
	mu.Lock()
	defer mu.Unlock()
	counting = false
	return calls
}

func TestPipelinedRepliesCostOneSendAndAnIdleLoopNoCall(t *testing.T) {
	s := serve(t, reactor.Handler{OnData: reactor.Frames(reactor.Lines, func(c *reactor.Conn, line []byte) error {
		return errOf(c.Write(line))
	})})
	p, c := s.connect()
	calls := countCalls(t, func() {
		p.send(strings.Repeat("x\n", 16))
		p.expect(strings.Repeat("x", 16))
	})
	equal(t, calls["send"], 1)

	fallsAsleep(t, c.Loop())
	eventually(t, "a while without calls", func() bool { return len(countCalls(t, func() { fallsAsleep(t, c.Loop()) })) == 0 })
}

func TestClosingOnAStalledPeerAsksTheKernelLessAndLess(t *testing.T) {
	s := serve(t, echoHandler)
	_, c := s.connect()
	c.Write(noise(16 * MiB))
	c.Close()
	time.Sleep(700 * time.Millisecond)
	calls := countCalls(t, func() { time.Sleep(time.Second) })
	atMost(t, calls["unacked"]+calls["recv"], 3)
}

func TestCloseDeliversEverythingWhereTheKernelCannotCountUnacknowledgedOutput(t *testing.T) {
	if runtime.GOOS != "linux" {
		t.Skip("only Linux has another way to tell")
	}
	failNext(t, 1<<62, unix.ENOPROTOOPT, "unacked")
	checkCloseWaitsForALateReader(t)
}

// On macOS, shutdown gives ENOTCONN for a peer that has closed cleanly.
func TestAPeerThatHasGoneCleanlyIsNoError(t *testing.T) {
	s := serve(t, echoHandler)
	p, c := s.connect()
	failNext(t, 1, unix.ENOTCONN, "shutdown")
	c.Close()
	onLoop(t, c.Loop(), func() {})
	fallsAsleep(t, c.Loop())
	p.Close()
	ok(t, s.closeErr())
}

func TestABurstCostsOneSendForEachMember(t *testing.T) {
	const members, burst = 100, 16
	s := serveOn(t, newReactor(t, reactor.WithLoops(2)), "tcp", reactor.Handler{})
	var g reactor.Group
	var peers []peer
	for range members {
		p, c := s.connect()
		g.Add(c)
		peers = append(peers, p)
	}
	release := hold(t, s.r.Loops()[1]) // It would start on the first message.
	calls := countCalls(t, func() {
		onLoop(t, s.r.Loops()[0], func() {
			for message := range slices.Chunk(noise(burst*256), 256) {
				g.Write(message)
			}
		})
		release()
		for _, p := range peers {
			sameBytes(t, p.read(burst*256), noise(burst*256))
		}
	})
	equal(t, calls["send"], members)
}

func TestARelayLosesNothingWhenSplicingGoesBadly(t *testing.T) {
	for name, spoil := range map[string]func(*testing.T){
		"short and refused calls": roughenIO,
		"no pipe":                 func(t *testing.T) { failNext(t, 1<<62, unix.EMFILE, "pipe") },
		"no splice":               func(t *testing.T) { failNext(t, 1<<62, unix.ENOSYS, "splice") },
		"no splice to a socket": func(t *testing.T) {
			var calls atomic.Int64
			inject(t, func(call string) error {
				if call == "splice" && calls.Add(1) > 1 {
					return unix.EINVAL
				}
				return nil
			})
		},
	} {
		t.Run(name, func(t *testing.T) {
			l := newLink(t, 2, [2]string{"tcp", "tcp"}) // The portable poller needs a pipe of its own.
			spoil(t)
			checkRelayPassesEverything(t, l)
		})
	}
}

func TestGoChangesNoInterestAndALoneWriterWakesNoLoop(t *testing.T) {
	s := serve(t, reactor.Handler{OnData: reactor.Frames(reactor.Lines, func(c *reactor.Conn, _ []byte) error { return c.Go(nil, reply("ping\n")) })})
	p, c := s.connect()
	fallsAsleep(t, c.Loop())
	calls := countCalls(t, func() {
		for range 100 {
			p.ping()
			c.WaitSent(t.Context())
		}
	})
	equal(t, calls["epoll_ctl"], 0)

	fallsAsleep(t, c.Loop())
	calls = countCalls(t, func() {
		for range 40 {
			c.WriteString("x")
			p.expect("x")
			time.Sleep(time.Millisecond)
		}
	})
	equal(t, []int{calls["send"], calls["wake"]}, []int{40, 0})
}

func TestARelayFromTLSNeverAsksWhetherItsSinkTakesSplices(t *testing.T) {
	k := newLink(t, 1, [2]string{"TLS", "tcp"})
	calls := countCalls(t, func() {
		for range 64 {
			must(k.peers[0].Write(noise(64 * KiB)))
			sameBytes(t, k.peers[1].read(64*KiB), noise(64*KiB))
		}
	})
	equal(t, calls["unacked"], 0)
}
