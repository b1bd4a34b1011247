//go:build unix

package reactor_test

import (
	"crypto/tls"
	"net"
	"os"
	"slices"
	"testing"

	"github.com/reactor/reactor"
	"golang.org/x/sys/unix"
)

func TestRestartOnTheSamePort(t *testing.T) {
	eachNetwork(t, func(t *testing.T, network string) {
		s := serveOn(t, newReactor(t), network, echoHandler)
		survivor, _ := s.connect()
		p, c := s.connect()
		c.Close() // closing first leaves the port in TIME_WAIT
		p.expectRest(nil)
		p.Close()

		address, a := s.Addr().String(), s.Acceptor
		for range 20 {
			wantErr(t, errOf(s.r.Listen(network, address, s.setup)), unix.EADDRINUSE)
			ok(t, a.Close())
			wantErr(t, a.Close(), net.ErrClosed)
			a = must(s.r.Listen(network, address, s.setup))
		}
		dial(t, a.Addr()).ping()
		survivor.ping()
	})
}

func TestPortReuseIsOptIn(t *testing.T) {
	s := serve(t, echoHandler, reactor.WithReusePort())
	wantErr(t, errOf(s.r.Listen("tcp", s.Addr().String(), s.setup)), unix.EADDRINUSE)
	second := must(s.r.Listen("tcp", s.Addr().String(), s.setup, reactor.WithReusePort()))
	s.Close()
	dial(t, second.Addr()).ping()
}

func TestListenNeverDeletesWhatIsAtAUnixPath(t *testing.T) {
	r := newReactor(t)
	file, folder, live := freeAddress(t, "unix"), freeAddress(t, "unix"), listen(t, "unix").Addr().String()
	ok(t, os.WriteFile(file, []byte("precious"), 0o600))
	ok(t, os.Mkdir(folder, 0o700))
	for _, path := range []string{file, folder, live} {
		before := must(os.Stat(path))
		wantErr(t, errOf(r.Listen("unix", path, use(echoHandler))), unix.EADDRINUSE)
		if now := must(os.Stat(path)); !os.SameFile(now, before) {
			t.Fatalf("the file is %+v, want %+v", now.Sys(), before.Sys())
		}
	}
}

func TestCloseUnlinksOnlyItsOwnUnixPath(t *testing.T) {
	r := newReactor(t)
	own, replaced, shared := serveOn(t, r, "unix", echoHandler), serveOn(t, r, "unix", echoHandler), serveOn(t, r, "unix", echoHandler)
	served := must(r.Serve(listen(t, "unix"), use(echoHandler)))
	ok(t, os.Remove(replaced.Addr().String()))
	ok(t, os.WriteFile(replaced.Addr().String(), nil, 0o600))
	must(shared.File()).Close()
	var remains []bool
	for _, a := range []*reactor.Acceptor{own.Acceptor, replaced.Acceptor, shared.Acceptor, served} {
		ok(t, a.Close())
		remains = append(remains, errOf(os.Stat(a.Addr().String())) == nil)
	}
	equal(t, remains, []bool{false, true, true, false})
}

func TestMaxConnsLeavesNewcomersInTheBacklog(t *testing.T) {
	s := serve(t, echoHandler, reactor.WithMaxConns(2))
	first, _ := s.connect()
	s.connect()
	waiting := dial(t, s.Addr())
	waiting.send("patient")
	fallsAsleep(t, s.r.BaseLoop())
	equal(t, s.r.Stats().Accepted, 2)
	first.Close()
	waiting.expect("patient")
}

func TestBacklog(t *testing.T) {
	s := serveOn(t, newReactor(t), "unix", echoHandler, reactor.WithBacklog(1))
	hold(t, s.r.BaseLoop())
	for range 5 {
		nc, err := net.Dial("unix", s.Addr().String())
		if err != nil {
			return
		}
		defer nc.Close()
	}
	t.Error("five clients fitted in a backlog of one")
}

func TestLoopPicker(t *testing.T) {
	r := newReactor(t, reactor.WithLoops(3))
	remotes := make(chan string, 2)
	last := serveOn(t, r, "tcp", echoHandler, reactor.WithLoopPicker(func(loops []*reactor.Loop, remote net.Addr) *reactor.Loop {
		remotes <- remote.String()
		return loops[2]
	}))
	fewest := serveOn(t, r, "tcp", echoHandler, reactor.WithLoopPicker(reactor.FewestConns))
	var got []int
	for _, s := range []*server{last, last, fewest, fewest, fewest, fewest} {
		p, c := s.connect()
		if got = append(got, slices.Index(r.Loops(), c.Loop())); s == last {
			equal(t, await(t, remotes), p.LocalAddr().String())
		}
	}
	equal(t, got, []int{2, 2, 0, 1, 0, 1})
}

func TestNoDelayAndKeepAliveHoweverTheConnectionCame(t *testing.T) {
	for want, opts := range map[bool][]reactor.SocketOption{true: nil, false: {reactor.WithNagle(), reactor.WithKeepAlive(0)}} {
		s := serve(t, echoHandler, opts...)
		s.connect()
		dial(t, s.Addr())
		ln, silent := listen(t, "tcp"), listen(t, "tcp")
		dial(t, ln.Addr()) // in the backlog before Serve
		must(s.r.Serve(ln, s.setup, opts...))
		must(s.r.NextLoop().Dial("tcp", silent.Addr().String(), s.setup, opts...))
		must(s.r.NextLoop().Adopt(dial(t, silent.Addr()).Conn, s.setup, opts...))
		for range 4 {
			fd := descriptor(t, s.conn())
			equal(t, must(unix.GetsockoptInt(fd, unix.IPPROTO_TCP, unix.TCP_NODELAY)) != 0, want)
			equal(t, must(unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_KEEPALIVE)) != 0, want)
		}
	}
}

func TestServeTakesOverAListenerAndRefusesAWrapper(t *testing.T) {
	eachNetwork(t, func(t *testing.T, network string) {
		r, ln := newReactor(t), listen(t, network)
		wantErrText(t, errOf(r.Serve(tls.NewListener(ln, serverTLS()), use(echoHandler))), "tls.listener")
		wantErrText(t, errOf(r.Serve(nil, use(echoHandler))), "nil")
		early := dial(t, ln.Addr())
		must(r.Serve(ln, use(echoHandler)))
		wantErr(t, errOf(ln.Accept()), net.ErrClosed)
		early.ping()

		ok(t, await(t, early.sendAll(nil)))
		ok(t, shutdown(r))
		ln = listen(t, network)
		wantErr(t, errOf(r.Serve(ln, use(echoHandler))), net.ErrClosed)
		dial(t, ln.Addr())
		accept(t, ln) // still the caller's
	})
}

func TestNextLoopAndAStrayPickLeaveTheDealEven(t *testing.T) {
	r, stray := newReactor(t, reactor.WithLoops(2)), newLoop(t)
	s := serveOn(t, r, "tcp", echoHandler, reactor.WithLoopPicker(func([]*reactor.Loop, net.Addr) *reactor.Loop { return stray }))
	for i := range 6 {
		_, c := s.connect()
		same(t, c.Loop(), r.Loops()[i%2])
		r.NextLoop()
	}
}

func TestAListenerThatAnotherHolderMakesBlockingDoesNotStallTheLoop(t *testing.T) {
	r, ln := newReactor(t, reactor.WithLoops(0)), listen(t, "tcp")
	f := must(ln.(*net.TCPListener).File())
	defer f.Close()
	a := must(r.Serve(ln, use(echoHandler)))
	ok(t, unix.SetNonblock(int(f.Fd()), false))
	dial(t, a.Addr()).ping()
}
