//go:build unix

package reactor_test

import (
	"bytes"
	"cmp"
	"context"
	"crypto/tls"
	"encoding/binary"
	"net"
	"net/http"
	"os"
	"runtime"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/reactor/reactor"
	"golang.org/x/sys/unix"
)

func TestDialQueuesWhatIsWrittenBeforeOnOpen(t *testing.T) {
	eachNetwork(t, func(t *testing.T, network string) {
		ln, l, s := listen(t, network), newLoop(t), newSpy(t, echoHandler)
		c := must(l.Dial(network, ln.Addr().String(), s.setup))
		equal(t, c.RemoteAddr().String(), ln.Addr().String())
		c.WriteString("early")
		p := accept(t, ln)
		p.expect("early")
		p.ping()
		same(t, s.conn(), c)
		same(t, c.Loop(), l)

		c = must(l.Dial(network, ln.Addr().String(), s.setup))
		c.Write(noise(8 * MiB))
		ok(t, c.Close())
		p = accept(t, ln)
		p.expectRest(noise(8 * MiB))
		p.Close()
		ok(t, s.closeErr())
	})
}

// silentDialer's resolver fails with err, or waits until it is cancelled.
func silentDialer(err error) reactor.SocketOption {
	return reactor.WithDialer(&net.Dialer{Resolver: &net.Resolver{PreferGo: true,
		Dial: func(ctx context.Context, _, _ string) (net.Conn, error) {
			if err == nil {
				<-ctx.Done()
			}
			return nil, cmp.Or(err, ctx.Err())
		},
	}})
}

func TestDialFailuresArriveAtOnClose(t *testing.T) {
	l, s := newLoop(t), newSpy(t, echoHandler)
	closed := listen(t, "tcp")
	closed.Close()
	must(l.Dial("tcp", closed.Addr().String(), s.setup))
	wantErr(t, s.closeErr(), unix.ECONNREFUSED)

	must(l.Dial("unix", freeAddress(t, "unix"), s.setup))
	wantErr(t, s.closeErr(), unix.ENOENT)

	must(l.Dial("tcp", "nowhere.test:1", s.setup, silentDialer(errBoom)))
	wantErrType[*net.DNSError](t, s.closeErr())

	c := must(l.Dial("tcp", "nowhere.test:1", s.setup, silentDialer(nil), reactor.WithOpenTimeout(20*time.Millisecond)))
	c.WriteString("lost")
	wantErr(t, s.closeErr(), os.ErrDeadlineExceeded)
	equal(t, []string{c.LocalAddr().String(), c.RemoteAddr().String()}, []string{"", "nowhere.test:1"})
	equal(t, len(s.opened), 0)
}

func TestDialToAFullBacklogTimesOut(t *testing.T) {
	full := serve(t, echoHandler, reactor.WithBacklog(1))
	hold(t, full.r.BaseLoop())
	dial(t, full.Addr())
	dial(t, full.Addr())
	s := newSpy(t, echoHandler)
	must(full.r.NextLoop().Dial("tcp", full.Addr().String(), s.setup, reactor.WithOpenTimeout(30*time.Millisecond)))
	wantErr(t, s.closeErr(), os.ErrDeadlineExceeded)
}

func TestCloseAbortAndShutdownCancelADial(t *testing.T) {
	r, s := newReactor(t), newSpy(t, echoHandler)
	for _, cancel := range []func(*reactor.Conn){
		func(c *reactor.Conn) { ok(t, c.Close()) },
		func(c *reactor.Conn) { c.Abort(nil) },
		func(*reactor.Conn) { ok(t, shutdown(r)) },
	} {
		c := must(r.NextLoop().Dial("tcp", "nowhere.test:1", s.setup, silentDialer(nil), reactor.WithOpenTimeout(0)))
		onLoop(t, c.Loop(), func() {}) // the loop is not the one that waits
		wantErrText(t, c.Control(func(uintptr) {}), "not connected")
		cancel(c)
		wantErr(t, s.closeErr(), net.ErrClosed)
	}
}

func TestWithDialerSetsTheSource(t *testing.T) {
	source := listen(t, "tcp")
	source.Close()
	ln, s := listen(t, "tcp"), newSpy(t, echoHandler)
	must(newLoop(t).Dial("tcp", ln.Addr().String(), s.setup, reactor.WithDialer(&net.Dialer{LocalAddr: source.Addr()})))
	equal(t, s.conn().LocalAddr().String(), source.Addr().String())
}

func TestTwoPeersOnThisLibraryDoNotDeadlock(t *testing.T) {
	s := serve(t, echoHandler)
	var got reactor.Buffer
	client := newSpy(t, reactor.Handler{OnData: func(_ *reactor.Conn, in *reactor.Buffer) error { return errOf(in.WriteTo(&got)) }})
	c := must(s.r.NextLoop().Dial("tcp", s.Addr().String(), client.setup))
	c.Write(noise(32 * MiB))
	c.CloseWrite()
	ok(t, client.closeErr())
	sameBytes(t, got.Bytes(), noise(32*MiB))
}

func TestAdoptAConnectionHijackedFromNetHTTP(t *testing.T) {
	l, ln, s := newLoop(t), listen(t, "tcp"), newSpy(t, echoHandler)
	web := &http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		nc, rw, _ := http.NewResponseController(w).Hijack()
		must(l.Adopt(nc, s.setup, reactor.WithInput(must(rw.Peek(rw.Reader.Buffered())))))
	})}
	go web.Serve(ln)
	defer web.Close()
	p := dial(t, ln.Addr())
	p.send("GET / HTTP/1.1\r\nHost: x\r\n\r\nalready read")
	p.expect("already read")
	p.ping()
	p.closeWrite()
	p.expectRest(nil)
	ok(t, s.closeErr())
}

func TestAFailedAdoptLeavesTheSocketWithTheCaller(t *testing.T) {
	p, _ := serve(t, echoHandler).connect()
	l, s := newLoop(t), newSpy(t, echoHandler)
	wantErrText(t, errOf(l.Adopt(tls.Client(p.Conn, clientTLS()), s.setup)), "*tls.Conn")
	wantErrText(t, errOf(l.Adopt(p, s.setup)), "peer")
	wantErrText(t, errOf(l.Adopt(nil, s.setup)), "nil")
	datagrams := must(net.ListenUnixgram("unixgram", &net.UnixAddr{Name: freeAddress(t, "unix")}))
	defer datagrams.Close()
	wantErrText(t, errOf(l.Adopt(datagrams, s.setup)), "not a stream")
	l.Quit()
	wantErr(t, errOf(l.Adopt(p.Conn, s.setup)), net.ErrClosed)
	p.ping()
	equal(t, len(s.closed), 0)
}

func TestConnectorReconnectsUntilClosed(t *testing.T) {
	path, l, s := freeAddress(t, "unix"), newLoop(t), newSpy(t, echoHandler)
	k := must(l.Connect("unix", path, s.setup, reactor.WithReconnectDelay(time.Millisecond, 4*time.Millisecond)))
	wantErr(t, s.closeErr(), unix.ENOENT)
	same(t, k.Conn(), nil)

	ln := must(net.Listen("unix", path))
	defer ln.Close()
	accept(t, ln).Close()
	first := s.conn()
	p := accept(t, ln)
	second := s.conn()
	same(t, k.Conn(), second)
	if second == first {
		t.Fatalf("the Conn %p was used again", first)
	}
	k.Conn().WriteString("goodbye")
	ok(t, k.Close())
	wantErr(t, k.Close(), net.ErrClosed)
	p.expectRest([]byte("goodbye"))
	p.Close()
	eventually(t, "the connection closes", func() bool { return l.Stats().Conns == 0 })
	fallsAsleep(t, l)
	equal(t, l.Stats().Conns+l.Stats().Timers, 0)
}

func TestConnectorBacksOffAndDoesNotHoldUpShutdown(t *testing.T) {
	const first, limit = 4 * time.Millisecond, 16 * time.Millisecond
	r, attempts := newReactor(t), make(chan time.Time, 64)
	must(r.NextLoop().Connect("unix", freeAddress(t, "unix"), func(*reactor.Conn) reactor.Handler {
		attempts <- time.Now()
		return reactor.Handler{}
	}, reactor.WithReconnectDelay(first, limit)))
	last := await(t, attempts)
	for i := range 20 { // without the cap, the last wait would be over a quarter of an hour
		at := await(t, attempts)
		if least := min(first<<i, limit) / 2; at.Sub(last) < least {
			t.Errorf("wait %d was %v, want at least %v", i, at.Sub(last), least)
		}
		last = at
	}
	ok(t, shutdown(r))
}

// resolvingTo returns a dialler for which every name has these IPv4 addresses.
func resolvingTo(ips ...[4]byte) *net.Dialer {
	answer := func(server net.Conn) {
		defer server.Close()
		buf := make([]byte, 512)
		n, _ := server.Read(buf)
		if n < 14 {
			return
		}
		query := buf[2:n]                                    // On a stream, the length comes first.
		reply := query[:12+bytes.IndexByte(query[12:], 0)+5] // the header and the question
		reply[2], reply[3], reply[7], reply[11] = 0x81, 0x80, byte(len(ips)), 0
		for _, ip := range ips {
			reply = append(append(reply, 0xC0, 12, 0, 1, 0, 1, 0, 0, 0, 1, 0, 4), ip[:]...)
		}
		server.Write(append(binary.BigEndian.AppendUint16(nil, uint16(len(reply))), reply...))
	}
	return &net.Dialer{Resolver: &net.Resolver{PreferGo: true, Dial: func(context.Context, string, string) (net.Conn, error) {
		client, server := net.Pipe()
		go answer(server)
		return client, nil
	}}}
}

func TestDialSharesItsTimeAmongANamesAddresses(t *testing.T) {
	silent := serve(t, echoHandler, reactor.WithBacklog(1))
	hold(t, silent.r.BaseLoop())
	dial(t, silent.Addr())
	dial(t, silent.Addr())
	_, port, _ := net.SplitHostPort(silent.Addr().String())
	second, err := net.Listen("tcp", "127.0.0.2:"+port)
	if err != nil {
		t.Skip("no second loopback address:", err)
	}
	defer second.Close()
	s := newSpy(t, reactor.Handler{OnOpen: (*reactor.Conn).Close})
	c := must(newLoop(t).Dial("tcp4", "two.test.:"+port, s.setup, reactor.WithOpenTimeout(4*time.Second),
		reactor.WithDialer(resolvingTo([4]byte{127, 0, 0, 1}, [4]byte{127, 0, 0, 2}))))
	ok(t, s.closeErr())
	equal(t, c.RemoteAddr().String(), second.Addr().String())
}

func TestADialNeverOpensOnItself(t *testing.T) {
	closed := listen(t, "tcp")
	closed.Close()
	s := newSpy(t, reactor.Handler{OnOpen: func(*reactor.Conn) error { return errBoom }})
	must(newLoop(t).Dial("tcp", closed.Addr().String(), s.setup, reactor.WithDialer(&net.Dialer{LocalAddr: closed.Addr()})))
	wantErr(t, s.closeErr(), unix.ECONNREFUSED)
}

func TestConnectorWaitReturnsEachOpenConnection(t *testing.T) {
	path, l := freeAddress(t, "unix"), newLoop(t)
	k := must(l.Connect("unix", path, use(reactor.Handler{OnOpen: func(c *reactor.Conn) error {
		time.Sleep(10 * time.Millisecond)
		return errOf(c.WriteString("login;"))
	}}), reactor.WithReconnectDelay(time.Millisecond, 4*time.Millisecond)))
	short, cancel := context.WithTimeout(t.Context(), 10*time.Millisecond)
	defer cancel()
	wantErr(t, errOf(k.Wait(short)), context.DeadlineExceeded)
	var err error
	onLoop(t, l, func() { err = errOf(k.Wait(t.Context())) })
	wantErrText(t, err, "on a loop")

	ln := must(net.Listen("unix", path))
	defer ln.Close()
	for range 2 {
		c := must(k.Wait(t.Context()))
		same(t, must(k.Wait(short)), c)
		c.WriteString("request")
		accept(t, ln).expect("login;request")
		c.Abort(nil)
	}
}

func TestConnectorWaitEndsWithTheConnector(t *testing.T) {
	for _, end := range []func(*reactor.Reactor, *reactor.Connector){
		func(_ *reactor.Reactor, k *reactor.Connector) { k.Close() },
		func(r *reactor.Reactor, _ *reactor.Connector) { r.Close() },
		func(r *reactor.Reactor, _ *reactor.Connector) { shutdown(r) },
	} {
		r := newReactor(t)
		k := must(r.NextLoop().Connect("unix", freeAddress(t, "unix"), use(echoHandler), reactor.WithReconnectDelay(time.Hour, time.Hour)))
		waited := async(func() error { return errOf(k.Wait(t.Context())) })
		fallsAsleep(t, r.NextLoop())
		end(r, k)
		wantErr(t, await(t, waited), net.ErrClosed)
		wantErr(t, errOf(k.Wait(t.Context())), net.ErrClosed)
	}
}

func TestADialOnTheLoopHasTheAddressesOptionsAndErrorsOfPackageNet(t *testing.T) {
	l, s := newLoop(t), newSpy(t, reactor.Handler{})
	for _, network := range []string{"tcp", "tcp4", "tcp6"} {
		ln := listen(t, network)
		address, before := ln.Addr().String(), runtime.NumGoroutine()
		release := hold(t, l)
		c := must(l.Dial(network, address, s.setup))
		atMost(t, runtime.NumGoroutine(), before)
		release()
		s.conn()
		theirs, byNet := accept(t, ln), dial(t, ln.Addr())
		equal(t, []net.Addr{c.LocalAddr(), c.RemoteAddr()}, []net.Addr{theirs.RemoteAddr(), byNet.RemoteAddr()})
		for _, o := range [][2]int{{unix.IPPROTO_TCP, unix.TCP_NODELAY}, {unix.SOL_SOCKET, unix.SO_KEEPALIVE}} {
			equal(t, option(t, c, o[0], o[1]), option(t, rawConn(byNet.Conn), o[0], o[1]))
		}
		theirs.Close()
		ok(t, s.closeErr())

		ln.Close()
		for _, tried := range []string{network, "tcp4", "tcp6"} {
			must(l.Dial(tried, address, s.setup))
			got, want := s.closeErr(), errOf(net.Dial(tried, address))
			equal(t, got.Error(), want.Error())
			equal(t, wantErrType[*net.OpError](t, got).Addr, wantErrType[*net.OpError](t, want).Addr)
		}
	}
}

// resetUntilSeen resets p, and waits until its peer's socket, in this process, knows it.
// Control cannot give that socket while it is connecting, so this searches for it.
func resetUntilSeen(t *testing.T, p peer) {
	for fd := range 1 << 16 {
		own, _ := unix.Getsockname(fd)
		if own, isIP := own.(*unix.SockaddrInet4); isIP && own.Port == p.RemoteAddr().(*net.TCPAddr).Port {
			p.reset()
			eventually(t, "the reset arrives", func() bool {
				n, _ := unix.Poll([]unix.PollFd{{Fd: int32(fd)}}, 0)
				return n > 0
			})
			return
		}
	}
	t.Fatalf("no socket has the address %v", p.RemoteAddr())
}

func TestADialDeliversWhatCameBeforeAResetThatItsLoopSawLate(t *testing.T) {
	ln, l := listen(t, "tcp"), newLoop(t)
	var got strings.Builder
	s := newSpy(t, reactor.Handler{OnData: collect(&got)})
	release := hold(t, l)
	c := must(l.Dial("tcp", ln.Addr().String(), s.setup))
	p := accept(t, ln)
	from := p.RemoteAddr().String()
	p.send("421 busy\n")
	resetUntilSeen(t, p)
	release()
	wantErr(t, s.closeErr(), syscall.ECONNRESET)
	equal(t, []string{got.String(), c.LocalAddr().String(), c.RemoteAddr().String()}, []string{"421 busy\n", from, ln.Addr().String()})
}

func TestATLSDialWhoseResetIsSeenLateNamesItsAddress(t *testing.T) {
	ln, l, s := listen(t, "tcp"), newLoop(t), newSpy(t, reactor.Handler{})
	release := hold(t, l)
	must(l.Dial("tcp", ln.Addr().String(), s.setup, reactor.WithTLS(clientTLS())))
	resetUntilSeen(t, accept(t, ln))
	release()
	err := s.closeErr()
	wantErr(t, err, syscall.ECONNRESET)
	wantErrText(t, err, "dial tcp "+ln.Addr().String())
}
