//go:build unix

package reactor_test

import (
	"bytes"
	"fmt"
	"net"
	"net/netip"
	"os"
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

func TestAConnectedSocketHearsOfARefusalAndLivesOn(t *testing.T) {
	l, packets := newLoop(t), make(chan reactor.Packet, 4)
	gone := must(net.ListenPacket("udp", loopback))
	gone.Close()
	to := gone.LocalAddr().(*net.UDPAddr)
	pc := must(l.AdoptPacket(must(net.DialUDP("udp", nil, to)), func(_ *reactor.PacketConn, p reactor.Packet) {
		p.Data = bytes.Clone(p.Data)
		packets <- p
	}))
	must(pc.WriteTo([]byte("refused"), netip.AddrPort{}))
	wantErr(t, await(t, packets).Err, unix.ECONNREFUSED)

	// This time the next send finds the error, before the loop can.
	release := hold(t, l)
	must(pc.WriteTo([]byte("refused"), to.AddrPort()))
	server := newPeer(t, must(net.ListenUDP("udp", to)))
	must(pc.WriteTo([]byte("taken"), to.AddrPort()))
	release()
	server.expect("taken")
	wantErr(t, await(t, packets).Err, unix.ECONNREFUSED)

	must(server.Conn.(*net.UDPConn).WriteTo([]byte("reply"), pc.LocalAddr()))
	p := await(t, packets)
	equal(t, fmt.Sprint(string(p.Data), p.From, p.To, p.Err), fmt.Sprint("reply", to, pc.LocalAddr(), nil))
}

func TestAFailedAdoptPacketLeavesTheSocketWithTheCaller(t *testing.T) {
	l, uc := newLoop(t), must(net.ListenPacket("udp", loopback)).(*net.UDPConn)
	wantErrText(t, errOf(l.AdoptPacket(nil, echoPacket)), "nil")
	wantErrText(t, errOf(l.AdoptPacket(uc, nil)), "nil")
	l.Quit()
	wantErr(t, errOf(l.AdoptPacket(uc, echoPacket)), net.ErrClosed)
	ok(t, uc.Close())
}

func TestHandingOnAPacketSocketLosesNoDatagram(t *testing.T) {
	const count = 100
	r, files := newReactor(t), make(chan *os.File, 1)
	old := must(r.ListenPacket("udp", loopback, func(pc *reactor.PacketConn, p reactor.Packet) {
		if echoPacket(pc, p); string(p.Data) == "3" { // The loop has taken more than these.
			files <- must(pc.File())
			pc.Close()
		}
	}))
	p, release := dial(t, old.LocalAddr()), hold(t, old.Loop())
	for i := range count {
		p.send(fmt.Sprint(i))
	}
	release()
	f := await(t, files)
	defer f.Close()
	ok(t, shutdown(r))
	wantErr(t, errOf(old.File()), net.ErrClosed)
	must(newLoop(t).AdoptPacket(must(net.FilePacketConn(f)).(*net.UDPConn), echoPacket))
	for i := range count {
		equal(t, string(p.readDatagram()), fmt.Sprint(i))
	}
}
