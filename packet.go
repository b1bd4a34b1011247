package reactor

import (
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"net"
	"net/netip"
	"os"
	"slices"
	"sync"
)

// A Packet is one UDP datagram, whole. It may be empty.
type Packet struct {
	Data []byte         // valid only until the callback returns
	From netip.AddrPort // an IPv4 sender has an IPv4 address, also on a dual-stack socket

	// To is the local address that the datagram came to. The poller for macOS and the
	// BSDs cannot learn that for a socket on a wildcard address, and gives the wildcard.
	To netip.AddrPort

	// Err is set, and Data is empty, if the network has reported a failure such as
	// syscall.ECONNREFUSED. Only a connected socket gets such packets, and the socket stays
	// open.
	Err error

	_ struct{} // fields may be added
}

// A PacketConn is a UDP socket, served by one loop. Its methods are safe from any goroutine.
type PacketConn struct {
	// Fixed.
	ch    Channel
	f     func(*PacketConn, Packet)
	addr  *net.UDPAddr
	local netip.AddrPort // addr, in the form of Packet.To
	peer  netip.AddrPort // valid if the socket is connected

	// mu guards what follows. It is held across system calls, so that Close can
	// close sock from any goroutine. Its holder may take the loop's lock.
	mu        sync.Mutex
	sock      socket    // noSocket once closed
	serving   *datagram // whose callback is running, or nil
	batching  bool      // More callbacks follow in this turn.
	handedOn  bool      // File has been called.
	closeSoon bool      // Close has been called, and waits for the end of the batch.
	staged    []datagram
	sent      int    // how many staged datagrams have been sent; staged is reused when all have
	storage   []byte // the bytes of the staged datagrams
	sendErr   error  // from sending a staged datagram, to be logged
	peerErr   error  // an error that a send found on a connected socket, to be delivered

	// broadcasts maps each subnet's broadcast address, which cannot be a datagram's source, to
	// the interface's address. Subnets that appear later are learnt from incoming datagrams.
	broadcasts map[netip.Addr]netip.Addr
}

const (
	maxDatagram = 64 << 10 // no UDP payload is larger, so none is cut short

	datagramLost = "reactor: datagram lost"
)

// A packetBatch is lent to a loop for the length of one event.
type packetBatch struct {
	datagrams [maxBatch]datagram
	space     batchSpace
}

var packetBatches = sync.Pool{New: func() any {
	batch, storage := new(packetBatch), make([]byte, maxBatch*maxDatagram)
	for i := range batch.datagrams {
		batch.datagrams[i].data = storage[i*maxDatagram:][:0:maxDatagram]
	}
	return batch
}}

// AdoptPacket is [Reactor.ListenPacket] on this loop, for a socket that exists already, such as
// a connected, multicast or inherited one. The socket keeps its options, its memberships and
// the datagrams that wait in it. On success uc is closed and the socket lives on in the
// PacketConn; on an error the caller still owns uc.
func (l *Loop) AdoptPacket(uc *net.UDPConn, f func(*PacketConn, Packet)) (*PacketConn, error) {
	if f == nil {
		return nil, errNoFunc
	}
	if uc == nil {
		return nil, opError("AdoptPacket", errors.New("nil *net.UDPConn"))
	}
	pc, err := l.newPacketConn(uc, f)
	if err == nil {
		uc.Close()
	}
	return pc, opError("AdoptPacket", err)
}

// newPacketConn serves a duplicate of uc's socket.
func (l *Loop) newPacketConn(uc *net.UDPConn, f func(*PacketConn, Packet)) (*PacketConn, error) {
	fd, err := dupOf(uc)
	if err != nil {
		return nil, err
	}
	pc := &PacketConn{f: f, addr: uc.LocalAddr().(*net.UDPAddr), sock: socket(fd)}
	pc.local = unmapped(pc.addr.AddrPort())
	if peer, connected := uc.RemoteAddr().(*net.UDPAddr); connected {
		pc.peer = unmapped(peer.AddrPort())
	}
	if pc.addr.IP.IsUnspecified() {
		pc.broadcasts = subnetBroadcasts()
		err = pc.sock.askDestinations(pc.ipv6())
	}
	if err == nil {
		err = l.attach(&pc.ch, pc, roleOther, fd, Readable)
	}
	if err != nil {
		closeFD(fd)
		return nil, err
	}
	return pc, nil
}

func unmapped(a netip.AddrPort) netip.AddrPort { return netip.AddrPortFrom(a.Addr().Unmap(), a.Port()) }

func (pc *PacketConn) ipv6() bool { return len(pc.addr.IP) == net.IPv6len }

// LocalAddr returns the socket's address, with the real port if 0 was asked for.
func (pc *PacketConn) LocalAddr() net.Addr { return pc.addr }

// Loop returns the loop that runs the socket's callback.
func (pc *PacketConn) Loop() *Loop { return pc.ch.loop }

// Control calls f with a descriptor of the socket, to set SO_RCVBUF or join a multicast group,
// say. f must not keep or close the descriptor, which keeps the port bound until f returns. The
// loop empties the socket's error queue, and does not split what UDP_GRO has joined. After
// Close the error is net.ErrClosed.
func (pc *PacketConn) Control(f func(fd uintptr)) error {
	pc.mu.Lock()
	fd, err := 0, net.ErrClosed
	if pc.sock != noSocket {
		fd, err = dup(int(pc.sock)) // so that Close need not wait for f
	}
	pc.mu.Unlock()
	if err != nil {
		return opError("Control", err)
	}
	defer closeFD(fd)
	f(uintptr(fd))
	return nil
}

// File returns a duplicate of the socket, which the caller must close. A process that inherits
// it can pass it to net.FilePacketConn and then to [Loop.AdoptPacket]. No datagram is lost on
// the way: after File and Close, the socket stays open until the callback has handled, and
// could answer, every datagram that the loop has already read.
func (pc *PacketConn) File() (*os.File, error) {
	pc.mu.Lock()
	defer pc.mu.Unlock()
	if pc.sock == noSocket || pc.closeSoon {
		return nil, net.ErrClosed
	}
	f, err := pc.sock.file()
	pc.handedOn = pc.handedOn || err == nil
	return f, opError("File", err)
}

// Close closes the socket; unless File was called, the port is free when it returns. When
// called from another goroutine, it does not wait for a callback that is under way. An error
// says that a batched reply could not be sent. A second Close returns net.ErrClosed.
func (pc *PacketConn) Close() error {
	pc.mu.Lock()
	defer pc.mu.Unlock()
	if pc.sock == noSocket || pc.closeSoon {
		return net.ErrClosed
	}
	pc.closeSoon = pc.handedOn && pc.serving != nil
	if pc.closeSoon {
		return nil
	}
	return opError("Close", pc.close())
}

func (pc *PacketConn) close() error {
	if !pc.flush() {
		pc.sendErr = errWouldBlock
	}
	pc.ch.Close()
	pc.sock.close()
	pc.sock = noSocket
	return pc.sendErr
}

func (pc *PacketConn) abort(error) { pc.Close() }

func (pc *PacketConn) shutdown() {
	if err := pc.Close(); err != nil && err != net.ErrClosed {
		pc.ch.loop.log.limited(datagramLost, pc.addr.String(), err)
	}
}

func (pc *PacketConn) handle(ready Events) {
	batch := packetBatches.Get().(*packetBatch)
	defer packetBatches.Put(batch)
	if err := pc.serve(ready, batch); err != nil {
		pc.ch.loop.log.limited(datagramLost, pc.addr.String(), err)
	}
}

// serve returns the errors that no caller can be given.
func (pc *PacketConn) serve(ready Events, batch *packetBatch) error {
	pc.mu.Lock()
	defer pc.mu.Unlock()
	if pc.sock == noSocket {
		return nil
	}
	n, err := pc.sock.recvBatch(batch.datagrams[:], &batch.space)
	if ready&Failed != 0 {
		pc.sock.discardNotices() // This also clears the socket's error, so it comes second.
	}
	if err == errWouldBlock {
		err = nil
	} else if err != nil && pc.peer.IsValid() {
		pc.peerErr, err = err, nil
	}
	received := batch.datagrams[:n]
	pc.ch.loop.counters.bytesIn.Add(totalSize(received))
	pc.batching = n > 1
	for i := 0; i < n && pc.sock != noSocket; i++ {
		pc.deliver(&received[i], nil)
	}
	pc.batching = false
	if pc.peerErr != nil && pc.sock != noSocket {
		failure := pc.peerErr
		pc.peerErr = nil
		pc.deliver(&datagram{peer: pc.peer}, failure)
	}
	switch {
	case pc.sock == noSocket:
		return nil
	case pc.closeSoon:
		return pc.close()
	}
	interest := Readable
	if !pc.flush() {
		interest |= Writable // Datagrams that WriteTo accepted must still be sent.
	}
	err, pc.sendErr = errors.Join(err, pc.sendErr, pc.ch.SetInterest(interest)), nil
	return err
}

// deliver runs the callback, with mu released.
func (pc *PacketConn) deliver(d *datagram, failure error) {
	l := pc.ch.loop
	p := Packet{Data: slices.Clip(d.data), From: d.peer, To: pc.local, Err: failure}
	if d.to.IsValid() {
		p.To = netip.AddrPortFrom(d.to, pc.local.Port())
	}
	if pc.broadcasts != nil && d.to != d.from && d.to.IsValid() && !d.to.IsMulticast() {
		pc.broadcasts[d.to] = d.from
	}
	var peer net.Addr
	if l.stalls != nil {
		peer = net.UDPAddrFromAddrPort(d.peer)
	}
	pc.serving = d
	pc.mu.Unlock()
	l.callback(peer, func() { l.log.contain(func() any { return p.From }, func() { pc.f(pc, p) }) })
	if raceEnabled {
		scribble(p.Data)
	}
	pc.mu.Lock()
	pc.serving = nil
}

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
