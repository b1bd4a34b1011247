package reactor_test

import (
	"cmp"
	"fmt"
	"net"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/reactor/reactor"
	"golang.org/x/sys/unix"
)

// These tests use options and files that only Linux has.

const sendTimestamps = unix.SOF_TIMESTAMPING_TX_SOFTWARE | unix.SOF_TIMESTAMPING_SOFTWARE

func needTimestamps(t *testing.T) {
	if os.Getenv(emulator) != "" {
		t.Skip("qemu does not pass SO_TIMESTAMPING on")
	}
}

func TestTimestampsOnTCPAreNoError(t *testing.T) {
	needTimestamps(t)
	eachTransport(t, func(t *testing.T, connect connectFunc) {
		s, p, c := connect(echoHandler)
		setOption(t, c, unix.SOL_SOCKET, unix.SO_TIMESTAMPING, sendTimestamps)
		for range 10 {
			p.ping()
		}
		c.PauseRead()
		c.WriteString("paused")
		p.expect("paused")
		sent := p.sendAll(noise(MiB))
		fallsAsleep(t, c.Loop())
		c.ResumeRead()
		p.expectRest(noise(MiB))
		ok(t, await(t, sent))
		ok(t, s.closeErr())
	})
}

func TestAPacketSocketsErrorQueueCostsNoCPUAndNoDatagram(t *testing.T) {
	for name, o := range map[string][3]int{
		"IP_RECVERR": {unix.IPPROTO_IP, unix.IP_RECVERR, 1},
		"timestamps": {unix.SOL_SOCKET, unix.SO_TIMESTAMPING, sendTimestamps},
	} {
		t.Run(name, func(t *testing.T) {
			if o[1] == unix.SO_TIMESTAMPING {
				needTimestamps(t)
			}
			pc := must(newReactor(t, new(logBuffer).option()).ListenPacket("udp", loopback, echoPacket))
			setOption(t, pc, o[0], o[1], o[2])
			p, gone := dial(t, pc.LocalAddr()), dial(t, pc.LocalAddr())
			gone.Close()
			release := hold(t, pc.Loop())
			must(pc.WriteTo([]byte("refused"), gone.LocalAddr().(*net.UDPAddr).AddrPort()))
			ok(t, errOf(pc.WriteTo([]byte("next"), p.LocalAddr().(*net.UDPAddr).AddrPort())))
			release()
			p.expect("next")
			p.ping()
			fallsAsleep(t, pc.Loop())
			p.ping()
		})
	}
}

func TestIdleTimeoutEndsAVanishedPeerThatWeKeepWritingTo(t *testing.T) {
	s := serve(t, reactor.Handler{}, reactor.WithIdleTimeout(timeout))
	p, c := s.connect()
	dropAll := unix.SockFprog{Len: 1, Filter: &unix.SockFilter{Code: unix.BPF_RET}}
	rawConn(p.Conn).Control(func(fd uintptr) {
		if err := unix.SetsockoptSockFprog(int(fd), unix.SOL_SOCKET, unix.SO_ATTACH_FILTER, &dropAll); err != nil {
			t.Skip("no socket filters:", err)
		}
	})
	keepWriting(t, c)
	wantErr(t, s.closeErr(), reactor.ErrIdleTimeout)
}

func TestAFileThatSendfileRefusesIsCopied(t *testing.T) {
	want := must(os.ReadFile("/proc/self/cmdline"))
	p, c := serve(t, reactor.Handler{}).connect()
	f := must(os.Open("/proc/self/cmdline"))
	defer f.Close()
	ok(t, c.SendFile(f, 1, int64(len(want)-1)))
	c.Close()
	p.expectRest(want[1:])
}

func TestAcceptedAndDetachedSocketsHaveTheListenersOptions(t *testing.T) {
	for _, tc := range []struct {
		opts []reactor.SocketOption
		want []int
	}{
		{[]reactor.SocketOption{reactor.WithKeepAlive(time.Minute)}, []int{1, 1, 60, 60}},
		{[]reactor.SocketOption{reactor.WithNagle(), reactor.WithKeepAlive(0)}, []int{0, 0}},
	} {
		options := func(c interface{ Control(func(uintptr)) error }) []int {
			return []int{
				option(t, c, unix.IPPROTO_TCP, unix.TCP_NODELAY), option(t, c, unix.SOL_SOCKET, unix.SO_KEEPALIVE),
				option(t, c, unix.IPPROTO_TCP, unix.TCP_KEEPIDLE), option(t, c, unix.IPPROTO_TCP, unix.TCP_KEEPINTVL),
			}[:len(tc.want)]
		}
		s, detached := serve(t, reactor.Handler{}, tc.opts...), make(chan net.Conn, 1)
		for range 2 {
			_, c := s.connect()
			equal(t, options(c), tc.want)
			ok(t, c.Detach(func(nc net.Conn, _ []byte) { detached <- nc }))
			equal(t, options(rawConn(newPeer(t, await(t, detached)).Conn)), tc.want)
		}
	}
}

func init() {
	// In a network namespace of its own, the kernel has only one port to dial from.
	children["dialler with one port"] = func() {
		const ports = "/proc/sys/net/ipv4/ip_local_port_range"
		if now, _ := os.ReadFile(ports); string(now) != "32768\t60999\n" { // Under gVisor, the file is the whole sandbox's.
			fmt.Printf("skip: %q is not the range of a new namespace\n", now)
			return
		}
		if err := cmp.Or(raiseLoopback(), os.WriteFile(ports, []byte("40000 40000"), 0)); err != nil {
			fmt.Println("skip:", err)
			return
		}
		l := must(reactor.NewLoop())
		must(l.Dial("tcp", "127.0.0.1:40000", use(reactor.Handler{
			OnOpen:  func(*reactor.Conn) error { return errBoom },
			OnClose: func(_ *reactor.Conn, err error) { fmt.Println(err); l.Quit() },
		})))
		l.Run()
	}
}

func TestADialOnTheLoopNeverOpensOnItself(t *testing.T) {
	equal(t, inNetworkNamespace(t, "dialler with one port"), "dial tcp 127.0.0.1:40000: connect: connection refused\n")
}

// raiseLoopback brings up the one interface of a new network namespace.
func raiseLoopback() error {
	lo := must(unix.NewIfreq("lo"))
	lo.SetUint16(unix.IFF_UP)
	return unix.IoctlIfreq(must(unix.Socket(unix.AF_INET, unix.SOCK_DGRAM, 0)), unix.SIOCSIFFLAGS, lo)
}

// inNetworkNamespace runs a child in a network namespace of its own, and returns what it prints.
func inNetworkNamespace(t *testing.T, role string) string {
	cmd := childCommand(role)
	// It maps no user, since package syscall leaks a pipe when a clone that does so is refused.
	cmd.SysProcAttr = &syscall.SysProcAttr{Cloneflags: unix.CLONE_NEWUSER | unix.CLONE_NEWNET, AmbientCaps: []uintptr{unix.CAP_NET_ADMIN}}
	out, err := cmd.Output()
	if err != nil && cmd.Process == nil || strings.HasPrefix(string(out), "skip:") {
		t.Skipf("needs a network namespace: %v %s", err, out)
	}
	return string(out)
}

func TestSignalsToTheLoopsThreadLoseNothing(t *testing.T) {
	s := serveOn(t, newReactor(t, reactor.WithLockOSThread()), "tcp", echoHandler)
	p, c := s.connect()
	var thread, threadAfter int
	onLoop(t, c.Loop(), func() { thread = unix.Gettid() })
	sent := p.sendAll(noise(16 * MiB))
	for piece := range slices.Chunk(noise(16*MiB), 16*KiB) {
		ok(t, unix.Tgkill(os.Getpid(), thread, unix.SIGURG))
		sameBytes(t, p.read(len(piece)), piece)
	}
	ok(t, await(t, sent))
	ok(t, s.closeErr())
	onLoop(t, c.Loop(), func() { threadAfter = unix.Gettid() })
	equal(t, threadAfter, thread)
}
