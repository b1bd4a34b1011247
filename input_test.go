//go:build unix

package reactor_test

import (
	"bytes"
	"crypto/tls"
	"errors"
	"fmt"
	"math"
	"net"
	"os"
	"runtime"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/reactor/reactor"
	"golang.org/x/sys/unix"
)

func TestLeftoverInputComesAgainOnResume(t *testing.T) {
	lines := make(chan string, 8)
	s := serve(t, reactor.Handler{OnData: reactor.Frames(reactor.Lines, func(c *reactor.Conn, line []byte) error {
		c.PauseRead()
		lines <- string(line)
		return nil
	})}, reactor.WithInputLimit(1)) // which does not apply while paused
	p, c := s.connect()
	p.sendAll([]byte("a\nb\nc\n"))
	for _, want := range []string{"a", "b", "c"} {
		equal(t, await(t, lines), want)
		onLoop(t, c.Loop(), func() {})
		equal(t, len(lines)+len(s.closed), 0)
		c.ResumeRead()
	}
	ok(t, s.closeErr())
}

func TestEndlessInputHitsTheInputLimit(t *testing.T) {
	never := func(*reactor.Conn, []byte) error { t.Error("a frame"); return nil }
	t.Run("a line, a byte at a time", func(t *testing.T) {
		offered := make(chan int, 1)
		frames := reactor.Frames(reactor.Lines, never)
		s := serve(t, reactor.Handler{OnData: func(c *reactor.Conn, in *reactor.Buffer) error {
			offered <- in.Len()
			return frames(c, in)
		}}, reactor.WithInputLimit(500))
		p, _ := s.connect()
		for i := range 501 {
			p.send("x")
			equal(t, await(t, offered), i+1)
		}
		wantErr(t, s.closeErr(), reactor.ErrInputLimit)
	})
	t.Run("a line, at the default limit", func(t *testing.T) {
		s := serve(t, reactor.Handler{OnData: reactor.Frames(reactor.Lines, never)})
		p, _ := s.connect()
		p.Write(make([]byte, 16*MiB+1))
		wantErr(t, s.closeErr(), reactor.ErrInputLimit)
	})
	t.Run("a prefix of 4 GiB", func(t *testing.T) {
		s := serve(t, reactor.Handler{OnData: reactor.Frames(reactor.LengthPrefixed(math.MaxInt), never)}, reactor.WithInputLimit(KiB))
		p, _ := s.connect()
		var before, after runtime.MemStats
		runtime.ReadMemStats(&before)
		p.sendAll(bytes.Repeat([]byte{0xff}, 2*KiB))
		wantErr(t, s.closeErr(), reactor.ErrInputLimit)
		runtime.ReadMemStats(&after)
		atMost(t, after.TotalAlloc-before.TotalAlloc, MiB-1)
	})
}

func TestTheInputLimitHoldsAfterAWriteHasFailed(t *testing.T) {
	s := serveOn(t, newReactor(t), "unix", reactor.Handler{OnData: keepOpen}, reactor.WithInputLimit(KiB))
	p, c := s.connect()
	release := hold(t, c.Loop())
	ok(t, p.Conn.(*net.UnixConn).CloseRead())
	ok(t, errOf(p.Write(noise(2*KiB))))
	c.Write(noise(64 * KiB))
	release()
	wantErr(t, s.closeErr(), reactor.ErrInputLimit)
}

func TestRoomThatOnDataAsksForIsKept(t *testing.T) {
	const size = 2 * MiB
	for name, grows := range map[string]func(offers int) bool{
		"each time": func(int) bool { return true },
		"once":      func(offers int) bool { return offers == 0 },
	} {
		t.Run(name, func(t *testing.T) {
			held, offers := make(chan int, 1), 0
			s := serve(t, reactor.Handler{OnData: func(c *reactor.Conn, in *reactor.Buffer) error {
				if grows(offers) {
					in.Grow(size - in.Len())
				}
				offers++
				if held <- in.Len(); in.Len() == size && !bytes.Equal(in.Bytes(), noise(size)) {
					return errBoom
				}
				return nil
			}, OnEOF: func(c *reactor.Conn, _ *reactor.Buffer) error { return c.Close() }})
			p, _ := s.connect()
			frame := noise(size)
			atMost(t, allocated(func() {
				for sent := 4 * KiB; sent <= size; sent += 4 * KiB {
					p.Write(frame[sent-4*KiB : sent])
					for <-held < sent {
					}
				}
			}), size*5/2) // Under the race detector, growing a slice allocates twice.
			p.Close()
			ok(t, s.closeErr())
		})
	}
}

func TestRaceBuildsPoisonExpiredInput(t *testing.T) {
	if !reactor.RaceEnabled {
		t.Skip("needs -race")
	}
	var kept []byte
	s := serve(t, reactor.Handler{OnData: func(c *reactor.Conn, in *reactor.Buffer) error {
		kept = in.Bytes()
		return echo(c, in)
	}})
	p, c := s.connect()
	p.ping()
	onLoop(t, c.Loop(), func() { kept = bytes.Clone(kept) })
	equal(t, kept, bytes.Repeat([]byte{0xDD}, len(kept)))
}

func TestHandlerSeesEveryByteBeforeEOF(t *testing.T) {
	for _, paused := range []bool{false, true} {
		t.Run(fmt.Sprint("paused=", paused), func(t *testing.T) {
			eachNetwork(t, func(t *testing.T, network string) {
				var got []byte
				atEOF, pauses := make(chan []byte, 1), make(chan struct{}, KiB)
				s := serveOn(t, newReactor(t), network, reactor.Handler{
					OnData: func(c *reactor.Conn, in *reactor.Buffer) error {
						piece, _ := in.Next(min(in.Len(), 20*KiB))
						got = append(got, piece...)
						if !paused {
							got = append(got, in.Bytes()...)
							in.Reset()
						} else {
							c.PauseRead()
							pauses <- struct{}{}
						}
						return nil
					},
					OnEOF: func(c *reactor.Conn, _ *reactor.Buffer) error {
						atEOF <- got
						close(pauses)
						return c.Close()
					},
				})
				p, c := s.connect()
				sent := async(func() error { return errors.Join(errOf(p.Write(noise(MiB))), p.Close()) })
				for range pauses {
					c.ResumeRead()
				}
				sameBytes(t, await(t, atEOF), noise(MiB))
				ok(t, await(t, sent))
				ok(t, s.closeErr())
			})
		})
	}
}

func TestInputThatCameBeforeAResetIsDelivered(t *testing.T) {
	var got string
	s := serve(t, reactor.Handler{OnData: func(_ *reactor.Conn, in *reactor.Buffer) error { got = in.String(); return nil }})
	p, c := s.connect()
	release := hold(t, c.Loop())
	p.send("last words")
	p.reset()
	release()
	wantErr(t, s.closeErr(), unix.ECONNRESET)
	equal(t, got, "last words")
}

func TestInputThatCameBeforeAResetOutwaitsAPauseThatEndsByItself(t *testing.T) {
	for _, name := range []string{"Go", "Await", "PaceReads"} {
		t.Run(name, func(t *testing.T) {
			eachTransport(t, func(t *testing.T, connect connectFunc) {
				var got strings.Builder
				paused, resume := make(chan struct{}), make(chan struct{})
				s, p, c := connect(reactor.Handler{OnData: func(c *reactor.Conn, in *reactor.Buffer) error {
					if got.Len() == 0 {
						wsPauses[name](c, resume)
						close(paused)
					}
					return errOf(in.WriteTo(&got))
				}})
				p.send("first, ")
				await(t, paused)
				p.send(prose(20 * KiB))
				ctx := c.Context()
				if session, secure := p.Conn.(*tls.Conn); secure {
					p.Conn = session.NetConn()
				}
				p.reset()
				await(t, ctx.Done())
				fallsAsleep(t, c.Loop())
				equal(t, len(s.closed), 0)
				close(resume)
				wantErr(t, s.closeErr(), unix.ECONNRESET)
				equal(t, got.String(), "first, "+prose(20*KiB))
			})
		})
	}
}

func TestWorkThatNeverEndsHoldsAResetConnectionOnlyForTheCloseTimeout(t *testing.T) {
	s, never := serve(t, echoHandler, reactor.WithCloseTimeout(50*time.Millisecond)), make(chan struct{})
	defer close(never)
	p, c := s.connect()
	wsPauses["Go"](c, never)
	p.send("unheard")
	p.reset()
	wantErr(t, s.closeErr(), reactor.ErrCloseTimeout)
}

func TestInputSurvivesAFailureThatBothAWriteAndThePollerFind(t *testing.T) {
	var got strings.Builder
	s := serveOn(t, newReactor(t), "unix", reactor.Handler{OnData: collect(&got)})
	p, c := s.connect()
	publisher, _ := serveOn(t, s.r, "unix", reactor.Handler{OnData: func(own *reactor.Conn, in *reactor.Buffer) error {
		c.Write(noise(16 * KiB))
		return discard(own, in)
	}}).connect()
	c.WriteString("never read")
	fallsAsleep(t, c.Loop())
	release := hold(t, c.Loop()) // One poll then finds both.
	publisher.send("x")
	p.send("last words")
	p.Close()
	release()
	wantErrType[*os.SyscallError](t, s.closeErr())
	equal(t, got.String(), "last words")
}

// countInput returns a handler that discards its input, and a function that says how much has come.
func countInput() (reactor.Handler, func() int) {
	var total atomic.Int64
	return reactor.Handler{OnData: func(_ *reactor.Conn, in *reactor.Buffer) error {
		total.Add(int64(in.Discard(in.Len())))
		return nil
	}}, func() int { return int(total.Load()) }
}

func pauseFor(d time.Duration) func(int) time.Duration { return func(int) time.Duration { return d } }

func TestPacedReadsKeepTheirRateAndLoseNothing(t *testing.T) {
	for _, secure := range []bool{false, true} {
		runInBubble(t, fmt.Sprint("TLS=", secure), func(t *testing.T) {
			const size, limit = 30_000, 1000
			opts := []reactor.SocketOption{reactor.WithInputLimit(limit), reactor.WithReadTimeout(100 * time.Millisecond)}
			if secure {
				opts = append(opts, reactor.WithTLS(serverTLS()))
			}
			var got strings.Builder
			s := servePipes(t, reactor.Handler{OnData: collect(&got)}, opts...)
			p := s.dial()
			if secure {
				p = p.secure(clientTLS())
			}
			heard, largest, start := 0, 0, time.Now()
			s.conn().PaceReads(func(n int) time.Duration {
				heard, largest = heard+n, max(largest, n)
				return time.Duration(n) * time.Millisecond
			})
			p.sendAll(noise(size))
			p.expectRest(nil)
			equal(t, time.Since(start), size*time.Millisecond)
			ok(t, s.closeErr())
			sameBytes(t, []byte(got.String()), noise(size))
			equal(t, []int{heard, largest}, []int{size, limit})
		})
	}
}

func TestAPacedPauseIsApartFromPauseRead(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		h, received := countInput()
		p, c := servePipes(t, h).connect()
		after := func(d time.Duration, want int) {
			t.Helper()
			pass(d)
			equal(t, received(), want)
		}
		c.PaceReads(pauseFor(time.Second))
		p.send("a")
		after(0, 1)
		p.send("b")
		c.PauseRead()
		c.ResumeRead()                         // This does not end the pace's pause,
		c.SetHandler(h)                        // nor does a new handler,
		c.PaceReads(pauseFor(2 * time.Second)) // nor a new pace.
		after(time.Second-time.Millisecond, 1)
		after(time.Millisecond, 2)

		p.send("c")
		c.PauseRead()
		after(3*time.Second, 2) // The end of the pace's pause does not undo PauseRead.
		c.ResumeRead()
		after(0, 3)
	})
}

func TestANilPaceEndsThePauseAtOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := servePipes(t, echoHandler)
		p, c := s.connect()
		start := time.Now()
		c.PaceReads(pauseFor(never))
		p.ping()
		synctest.Wait()
		c.PaceReads(nil)
		p.ping()
		c.PaceReads(func(int) time.Duration { c.PaceReads(nil); return time.Hour })
		p.ping()
		p.ping()
		equal(t, time.Since(start), 0)
		equal(t, s.r.Stats().Timers, 0)
	})
}

func TestPaceIsACallbackOfItsConnection(t *testing.T) {
	runInBubble(t, "a panic aborts it", func(t *testing.T) {
		var log logBuffer
		s := serveOn(t, newReactor(t, reactor.WithSynctest(), log.option()), "pipe", echoHandler)
		p, c := s.connect()
		c.PaceReads(func(int) time.Duration { panic("boom") })
		p.send("x")
		wantErrType[*reactor.PanicError](t, s.closeErr())
	})
	runInBubble(t, "it does not follow Close", func(t *testing.T) {
		s := servePipes(t, reactor.Handler{OnData: func(*reactor.Conn, *reactor.Buffer) error { return errBoom }})
		p, c := s.connect()
		c.PaceReads(func(int) time.Duration { t.Error("pace ran after Close"); return 0 })
		p.send("x")
		wantErr(t, s.closeErr(), errBoom)
	})
	runInBubble(t, "its pause holds up no Close", func(t *testing.T) {
		s := servePipes(t, echoHandler)
		p, c := s.connect()
		c.PaceReads(pauseFor(time.Hour))
		p.ping()
		synctest.Wait()
		c.Close()
		p.sendAll([]byte("discarded"))
		ok(t, s.closeErr())
		c.PaceReads(pauseFor(time.Hour))
		equal(t, s.r.Stats().Timers, 0)
	})
}
