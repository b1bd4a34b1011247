package reactor_test

import (
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"testing"
	"time"

	"github.com/reactor/reactor"
	"golang.org/x/sys/unix"
)

// These tests use Linux's several loopback addresses. They send to no other, except inside
// a network namespace of their own.

// onWildcard returns a socket on a wildcard address that only loopback can reach.
func onWildcard(t *testing.T, network string) *net.UDPConn {
	guard(t)
	if network != "udp4" {
		freeAddress(t, "udp6")
	}
	uc := must(net.ListenUDP(network, nil))
	t.Cleanup(func() { uc.Close() })
	rawConn(uc).Control(func(fd uintptr) { unix.BindToDevice(int(fd), "lo") })
	return uc
}

func udpClient(t *testing.T, ip netip.Addr) *net.UDPConn {
	uc := must(net.ListenUDP("udp", net.UDPAddrFromAddrPort(netip.AddrPortFrom(ip, 0))))
	newPeer(t, uc)
	return uc
}

func expectFrom(t *testing.T, uc *net.UDPConn, text string, from netip.AddrPort) {
	t.Helper()
	buf := make([]byte, 128)
	n, source, err := uc.ReadFromUDPAddrPort(buf)
	ok(t, err)
	equal(t, fmt.Sprint(string(buf[:n]), " from ", source), fmt.Sprint(text, " from ", from))
}

func TestRepliesLeaveFromTheAddressThatWasAsked(t *testing.T) {
	if !epoll {
		t.Skip("the portable back end cannot learn the address")
	}
	v4 := [][2]string{{"127.0.0.1", "127.0.0.1"}, {"127.0.0.2", "127.0.0.2"}, {"127.255.255.255", "127.0.0.1"}, {"127.9.9.9", "127.9.9.9"}}
	v6 := [][2]string{{"::1", "::1"}}
	for network, cases := range map[string][][2]string{"udp4": v4, "udp6": v6, "udp": append(v6, v4...)} {
		t.Run(network, func(t *testing.T) {
			l, packets := newLoop(t), make(chan reactor.Packet, 16)
			pc := must(l.AdoptPacket(onWildcard(t, network), func(pc *reactor.PacketConn, p reactor.Packet) {
				pc.WriteTo([]byte(p.To.String()), p.From)
				packets <- p
			}))
			at := func(ip string) netip.AddrPort {
				return netip.AddrPortFrom(netip.MustParseAddr(ip), pc.LocalAddr().(*net.UDPAddr).AddrPort().Port())
			}
			clients := map[bool]*net.UDPConn{true: udpClient(t, at("127.0.0.1").Addr())}
			if network != "udp4" {
				clients[false] = udpClient(t, netip.IPv6Loopback())
			}
			release := hold(t, l) // They make one batch.
			for _, c := range cases {
				must(clients[at(c[0]).Addr().Is4()].WriteToUDPAddrPort(nil, at(c[0])))
			}
			release()
			for _, c := range cases {
				expectFrom(t, clients[at(c[0]).Addr().Is4()], at(c[0]).String(), at(c[1]))
			}
			for _, c := range cases {
				if p := await(t, packets); c[0] == c[1] {
					must(pc.WriteFrom([]byte("later"), p.To.Addr(), p.From))
					expectFrom(t, clients[p.From.Addr().Is4()], "later", p.To)
				}
			}
			wantErrText(t, errOf(pc.WriteFrom(nil, netip.IPv6Loopback(), at("127.0.0.1"))), "cannot be reached")
		})
	}
}

// addLocalRoute does what "ip -6 route add local PREFIX dev lo" does.
func addLocalRoute(prefix netip.Prefix) error {
	const loopbackIndex = 1
	request := struct {
		unix.NlMsghdr
		unix.RtMsg
		destinationHeader unix.RtAttr
		destination       [16]byte
		deviceHeader      unix.RtAttr
		device            uint32
	}{
		unix.NlMsghdr{Type: unix.RTM_NEWROUTE, Flags: unix.NLM_F_REQUEST | unix.NLM_F_CREATE | unix.NLM_F_ACK},
		unix.RtMsg{Family: unix.AF_INET6, Dst_len: uint8(prefix.Bits()), Table: unix.RT_TABLE_LOCAL, Type: unix.RTN_LOCAL},
		unix.RtAttr{Len: unix.SizeofRtAttr + 16, Type: unix.RTA_DST}, prefix.Addr().As16(),
		unix.RtAttr{Len: unix.SizeofRtAttr + 4, Type: unix.RTA_OIF}, loopbackIndex,
	}
	request.NlMsghdr.Len = uint32(binary.Size(request))
	fd, answer := must(unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW, unix.NETLINK_ROUTE)), make([]byte, KiB)
	defer unix.Close(fd)
	must(unix.Write(fd, must(binary.Append(nil, binary.NativeEndian, request))))
	must(unix.Read(fd, answer))
	if code := int32(binary.NativeEndian.Uint32(answer[unix.SizeofNlMsghdr:])); code != 0 {
		return unix.Errno(-code)
	}
	return nil
}

func init() {
	children["UDP server with a local route"] = func() {
		if err := cmp.Or(raiseLoopback(), addLocalRoute(netip.MustParsePrefix("fd00:1::/64"))); err != nil {
			fmt.Println("skip:", err)
			return
		}
		pc := must(must(reactor.New()).ListenPacket("udp", ":4000", func(pc *reactor.PacketConn, p reactor.Packet) {
			if _, err := pc.WriteTo([]byte("reply"), p.From); err != nil {
				fmt.Println(err)
				os.Exit(0)
			}
		}))
		defer pc.Close()
		client, buf := must(net.ListenUDP("udp6", &net.UDPAddr{IP: net.IPv6loopback})), make([]byte, 16)
		client.SetDeadline(time.Now().Add(patience))
		must(client.WriteToUDPAddrPort(nil, netip.MustParseAddrPort("[fd00:1::7]:4000")))
		n, source, err := client.ReadFromUDPAddrPort(buf)
		fmt.Println(string(buf[:n]), source, err)
	}
}

func TestAReplyLeavesFromAnIPv6AddressThatIsLocalByARoute(t *testing.T) {
	if !epoll {
		t.Skip("the portable back end cannot learn the address")
	}
	equal(t, inNetworkNamespace(t, "UDP server with a local route"), "reply [fd00:1::7]:4000 <nil>\n")
}

func TestALaterReplyToASubnetsBroadcastLeavesFromTheInterface(t *testing.T) {
	if !epoll {
		t.Skip("needs epoll")
	}
	packets, uc := make(chan reactor.Packet, 1), onWildcard(t, "udp4")
	own := netip.AddrPortFrom(netip.MustParseAddr("127.0.0.1"), uc.LocalAddr().(*net.UDPAddr).AddrPort().Port())
	broadcast := netip.AddrPortFrom(netip.MustParseAddr("127.255.255.255"), own.Port())
	pc := must(newLoop(t).AdoptPacket(uc, func(_ *reactor.PacketConn, p reactor.Packet) { packets <- p }))
	client := udpClient(t, own.Addr())
	must(client.WriteToUDPAddrPort([]byte("anyone?"), broadcast))
	p := await(t, packets)
	same(t, p.To, broadcast)
	must(pc.WriteFrom([]byte("here"), p.To.Addr(), p.From))
	expectFrom(t, client, "here", own)
}

func TestABroadcastThatCameBeforeAdoptionCanBeAnswered(t *testing.T) {
	if !epoll {
		t.Skip("needs epoll")
	}
	uc := onWildcard(t, "udp4")
	own := netip.AddrPortFrom(netip.MustParseAddr("127.0.0.1"), uc.LocalAddr().(*net.UDPAddr).AddrPort().Port())
	client := udpClient(t, own.Addr())
	must(client.WriteToUDPAddrPort([]byte("anyone?"), netip.AddrPortFrom(netip.MustParseAddr("127.255.255.255"), own.Port())))
	replied := make(chan error, 1)
	must(newLoop(t).AdoptPacket(uc, func(pc *reactor.PacketConn, p reactor.Packet) { replied <- errOf(pc.WriteTo([]byte("here"), p.From)) }))
	ok(t, await(t, replied))
	expectFrom(t, client, "here", own)
}

func TestThePortableBackEndSaysThatItCannotChooseASource(t *testing.T) {
	if epoll {
		t.Skip("needs the tag reactor_poll")
	}
	packets := make(chan reactor.Packet, 1)
	pc := must(newLoop(t).AdoptPacket(onWildcard(t, "udp4"), func(_ *reactor.PacketConn, p reactor.Packet) { packets <- p }))
	client := dial(t, &net.UDPAddr{IP: net.IPv4(127, 0, 0, 1), Port: pc.LocalAddr().(*net.UDPAddr).Port})
	client.send("x")
	p := await(t, packets)
	equal(t, p.To.String(), pc.LocalAddr().String())
	wantErr(t, errOf(pc.WriteFrom(nil, netip.MustParseAddr("127.0.0.2"), p.From)), errors.ErrUnsupported)
	must(pc.WriteFrom([]byte("reply"), p.To.Addr(), p.From))
	client.expect("reply")
}

func TestAnAdoptedPacketSocketKeepsItsOptionsAndMemberships(t *testing.T) {
	uc := onWildcard(t, "udp4")
	group := &unix.IPMreq{Multiaddr: [4]byte{239, 255, 0, 1}, Interface: [4]byte{127, 0, 0, 1}}
	join := func(fd uintptr) error {
		return unix.SetsockoptIPMreq(int(fd), unix.IPPROTO_IP, unix.IP_ADD_MEMBERSHIP, group)
	}
	rawConn(uc).Control(func(fd uintptr) { ok(t, join(fd)) })
	setOption(t, rawConn(uc), unix.IPPROTO_IP, unix.IP_TTL, 7)
	setOption(t, rawConn(uc), unix.SOL_SOCKET, unix.SO_TIMESTAMP, 1)
	second := &net.UDPAddr{IP: net.IPv4(127, 0, 0, 1), Port: uc.LocalAddr().(*net.UDPAddr).Port}
	if epoll {
		second.IP = net.IPv4(127, 0, 0, 2)
	}
	client := dial(t, second)
	client.send("it waited")

	pc := must(newLoop(t).AdoptPacket(uc, echoPacket))
	wantErr(t, uc.SetDeadline(time.Time{}), net.ErrClosed)
	client.expect("it waited")
	client.ping()
	equal(t, option(t, pc, unix.IPPROTO_IP, unix.IP_TTL), 7)
	pc.Control(func(fd uintptr) { wantErr(t, join(fd), unix.EADDRINUSE) })
}
