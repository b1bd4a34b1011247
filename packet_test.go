//go:build unix

package reactor_test

import (
	"net"
	"net/netip"
	"strings"
	"testing"

	"github.com/reactor/reactor"
	"golang.org/x/sys/unix"
)

func echoPacket(pc *reactor.PacketConn, p reactor.Packet) { pc.WriteTo(p.Data, p.From) }

func (p peer) readDatagram() []byte {
	p.t.Helper()
	buf := make([]byte, 64*KiB)
	n, err := p.Read(buf)
	ok(p.t, err)
	return buf[:n]
}

func TestDatagramsComeBackWholeAndInOrder(t *testing.T) {
	for _, network := range []string{"udp4", "udp6"} {
		t.Run(network, func(t *testing.T) {
			r := newReactor(t)
			pc := must(r.ListenPacket(network, freeAddress(t, network), echoPacket))
			p := dial(t, pc.LocalAddr())
			sizes := []int{0, 1, 2 * KiB, 9000, 5}
			for i := range 70 {
				sizes = append(sizes, i)
			}
			for _, batch := range [][]int{{0}, {65507}, sizes} {
				release := hold(t, r.NextLoop())
				for _, n := range batch {
					must(p.Write(noise(n)))
				}
				release()
				for _, n := range batch {
					sameBytes(t, p.readDatagram(), noise(n))
				}
			}
		})
	}
}

func TestPacketConnWriteToAndClose(t *testing.T) {
	r, from := newReactor(t), make(chan netip.AddrPort, 1)
	pc := must(r.ListenPacket("udp", loopback, func(_ *reactor.PacketConn, p reactor.Packet) { from <- p.From }))
	p := dial(t, pc.LocalAddr())
	p.send("hello")
	to := await(t, from)
	equal(t, to.String(), p.LocalAddr().String())
	equal(t, must(pc.WriteTo([]byte("reply"), to)), 5)
	equal(t, string(p.readDatagram()), "reply")
	equal(t, []int64{r.Stats().BytesIn, r.Stats().BytesOut}, []int64{5, 5})

	wantErr(t, errOf(pc.WriteTo(noise(70_000), to)), unix.EMSGSIZE)
	wantErrText(t, errOf(pc.WriteTo(nil, netip.AddrPort{})), "cannot be reached")
	wantErrText(t, errOf(pc.WriteTo(nil, netip.MustParseAddrPort("[::1]:1"))), "cannot be reached")
	wantErr(t, errOf(r.ListenPacket("udp", pc.LocalAddr().String(), echoPacket)), unix.EADDRINUSE)
	ok(t, pc.Close())
	wantErr(t, pc.Close(), net.ErrClosed)
	wantErr(t, errOf(pc.WriteTo(nil, to)), net.ErrClosed)
	for range 2 {
		must(r.ListenPacket("udp", pc.LocalAddr().String(), echoPacket, reactor.WithReusePort()))
	}
	ok(t, shutdown(r))
}

func TestPanicCostsOneDatagramAndCloseEndsTheBatch(t *testing.T) {
	var log logBuffer
	r := newReactor(t, log.option())
	pc := must(r.ListenPacket("udp", loopback, func(pc *reactor.PacketConn, p reactor.Packet) {
		if string(p.Data) != "last" {
			panic(string(p.Data))
		}
		echoPacket(pc, p)
		pc.Close()
	}))
	p, release := dial(t, pc.LocalAddr()), hold(t, r.NextLoop())
	p.send("boom")
	p.send("last")
	p.send("too late")
	release()
	equal(t, string(p.readDatagram()), "last")
	onLoop(t, r.NextLoop(), func() {})
	equal(t, strings.Count(log.String(), "panic="), 1)
}

func TestPacketConnLoopAndControl(t *testing.T) {
	onOwnLoop := make(chan bool, 1)
	pc := must(newReactor(t).ListenPacket("udp", loopback, func(pc *reactor.PacketConn, _ reactor.Packet) { onOwnLoop <- pc.Loop().InLoop() }))
	dial(t, pc.LocalAddr()).send("x")
	equal(t, await(t, onOwnLoop), true)

	var bound unix.Sockaddr
	ok(t, pc.Control(func(fd uintptr) {
		ok(t, pc.Close())
		bound = must(unix.Getsockname(int(fd)))
	}))
	equal(t, bound.(*unix.SockaddrInet4).Port, pc.LocalAddr().(*net.UDPAddr).Port)
	wantErr(t, pc.Control(func(uintptr) {}), net.ErrClosed)
}
