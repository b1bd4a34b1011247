package reactor

import (
	"errors"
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

// A PacketConn is a UDP socket, served by one loop. Its methods are safe from
// any goroutine.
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
