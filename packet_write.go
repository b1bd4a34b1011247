package reactor

import (
	"cmp"
	"encoding/binary"
	"fmt"
	"math"
	"net"
	"net/netip"
)

// maxStaged is the largest datagram that is worth copying to batch it.
const maxStaged = 2 << 10

// WriteTo sends p as one datagram. It never blocks and never keeps p. If the socket is full,
// the datagram is not queued, and the error is syscall.EAGAIN. On a connected socket, the zero
// address stands for the peer.
//
// During a packet's callback, a datagram to that packet's sender is sent from the address that
// the packet came to. If the packet was a broadcast, the reply is sent from the interface's
// address. For a later reply, use [PacketConn.WriteFrom].
//
// When datagrams arrive in a batch, small replies to them are also sent as a batch, after the
// last callback. If the kernel then refuses a reply, the error is logged.
func (pc *PacketConn) WriteTo(p []byte, to netip.AddrPort) (int, error) {
	pc.mu.Lock()
	defer pc.mu.Unlock()
	d := datagram{data: p, peer: to}
	if asked := pc.serving; asked != nil && asked.from.IsValid() && asked.peer == unmapped(to) {
		d.from = asked.from
	}
	return pc.write("WriteTo", d)
}

// WriteFrom is like WriteTo, but sends from the given address of this host. For a reply, pass
// the address in the packet's To. This matters for a socket on a wildcard address, where the
// kernel would otherwise choose the source by its routes.
//
// The kernel still chooses if from is the zero value, a wildcard, a multicast address or
// 255.255.255.255. A subnet's broadcast address is replaced by the address of its interface.
// For a socket on a wildcard address, Linux does not check that an IPv6 source belongs to this
// host. On macOS and the BSDs, choosing any source other than the socket's own address returns
// errors.ErrUnsupported.
func (pc *PacketConn) WriteFrom(p []byte, from netip.Addr, to netip.AddrPort) (int, error) {
	pc.mu.Lock()
	defer pc.mu.Unlock()
	return pc.write("WriteFrom", datagram{data: p, peer: to, from: from.Unmap()})
}

var limitedBroadcast = netip.AddrFrom4([4]byte{255, 255, 255, 255})

// subnetBroadcasts returns this host's address for each subnet's broadcast address. The
// kernel does not give that with a datagram that came before its socket was adopted.
func subnetBroadcasts() map[netip.Addr]netip.Addr {
	own := make(map[netip.Addr]netip.Addr)
	addrs, _ := net.InterfaceAddrs() // Without them, only such a datagram cannot be answered.
	for _, a := range addrs {
		if subnet, _ := netip.ParsePrefix(a.String()); subnet.Addr().Is4() && subnet.Bits() < 31 {
			ip := subnet.Addr().As4()
			binary.BigEndian.PutUint32(ip[:], binary.BigEndian.Uint32(ip[:])|math.MaxUint32>>subnet.Bits())
			own[netip.AddrFrom4(ip)] = subnet.Addr()
		}
	}
	return own
}

func (pc *PacketConn) write(op string, d datagram) (int, error) {
	to := unmapped(cmp.Or(d.peer, pc.peer))
	if from := d.from; from == pc.local.Addr() || from.IsUnspecified() || from.IsMulticast() || from == limitedBroadcast {
		d.from = netip.Addr{}
	} else if own, isBroadcast := pc.broadcasts[from]; isBroadcast {
		d.from = own
	}
	switch {
	case !to.IsValid() || !pc.ipv6() && !to.Addr().Is4():
		return 0, fmt.Errorf("reactor: %s: %v cannot be reached from %v", op, d.peer, pc.addr)
	case d.from.IsValid() && d.from.Is4() != to.Addr().Is4():
		return 0, fmt.Errorf("reactor: %s: %v cannot be reached from %v", op, to, d.from)
	case pc.sock == noSocket:
		return 0, net.ErrClosed
	case to == pc.peer:
		d.peer = netip.AddrPort{} // The BSDs refuse an address on a connected socket.
	}
	stage := pc.batching && len(d.data) <= maxStaged
	if (!stage || len(pc.staged) == maxBatch) && !pc.flush() {
		return 0, opError(op, errWouldBlock)
	}
	if stage {
		pc.storage = append(pc.storage, d.data...)
		pc.staged = append(pc.staged, datagram{data: pc.storage[len(pc.storage)-len(d.data):], peer: d.peer, from: d.from})
	} else if _, err := pc.send([]datagram{d}); err != nil {
		return 0, opError(op, err)
	}
	return len(d.data), nil
}

// send tries twice, because the kernel can fail one send only to report an error about an
// earlier datagram.
func (pc *PacketConn) send(batch []datagram) (int, error) {
	n, err := pc.sock.sendBatch(batch, pc.ipv6())
	if earlier := err; err != nil && err != errWouldBlock {
		if n, err = pc.sock.sendBatch(batch, pc.ipv6()); err == nil && pc.peer.IsValid() {
			pc.peerErr = earlier
			pc.ch.schedule()
		}
	}
	pc.ch.loop.counters.bytesOut.Add(totalSize(batch[:n]))
	return n, err
}

func totalSize(batch []datagram) (size int64) {
	for i := range batch {
		size += int64(len(batch[i].data))
	}
	return size
}

// flush sends the staged datagrams, or returns false if the socket is full.
func (pc *PacketConn) flush() bool {
	for pc.sent < len(pc.staged) {
		n, err := pc.send(pc.staged[pc.sent:])
		if err == errWouldBlock {
			return false
		}
		if err != nil {
			n, pc.sendErr = 1, err
		}
		pc.sent += n
	}
	pc.staged, pc.sent, pc.storage = pc.staged[:0], 0, pc.storage[:0]
	return true
}
