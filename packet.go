package reactor

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"sync"
)

// A Packet is one UDP datagram, whole. It may be empty.
type Packet struct {
	Data []byte         // expires when the callback returns
	From netip.AddrPort // an IPv4 sender has an IPv4 address, also on a dual-stack socket
	_    struct{}       // fields may be added
}

// A PacketConn is a UDP socket, served by one loop. Its methods are safe from
// any goroutine.
type PacketConn struct {
	// Fixed.
	ch   Channel
	f    func(*PacketConn, Packet)
	addr *net.UDPAddr

	// mu guards what follows. It is held across system calls, so that Close can
	// close sock from any goroutine. Its holder may take the loop's lock.
	mu       sync.Mutex
	sock     socket // noSocket once closed
	batching bool   // more callbacks follow in this turn
	staged   []datagram
	sent     int    // how many of them have left; their places are reused when all have
	storage  []byte // of the staged datagrams
	sendErr  error  // about one of them, to be logged

	// Loop only.
	log quietLog
}

const (
	maxDatagram = 64 << 10 // no UDP payload is larger, so none is cut short
	maxStaged   = 2 << 10  // a larger datagram is not worth copying to batch it

	datagramLost = "reactor: datagram lost"
)

// packetBatches lends receive buffers to a loop for the length of one event.
var packetBatches = sync.Pool{New: func() any {
	batch, storage := new([maxBatch]datagram), make([]byte, maxBatch*maxDatagram)
	for i := range batch {
		batch[i].data = storage[i*maxDatagram:][:0:maxDatagram]
	}
	return batch
}}

func listenPacket(l *Loop, network, address string, f func(*PacketConn, Packet), cfg *socketConfig) (*PacketConn, error) {
	npc, err := listenConfig(cfg.beforeBind).ListenPacket(context.Background(), network, address)
	if err != nil {
		return nil, err
	}
	defer npc.Close()
	fd, err := dupOf(npc.(*net.UDPConn))
	if err != nil {
		return nil, err
	}
	pc := &PacketConn{f: f, addr: npc.LocalAddr().(*net.UDPAddr), sock: socket(fd)}
	if err := l.attach(&pc.ch, pc, roleOther, fd, Readable); err != nil {
		closeFD(fd)
		return nil, err
	}
	return pc, nil
}

// LocalAddr returns the socket's address, with the real port if 0 was asked for.
func (pc *PacketConn) LocalAddr() net.Addr { return pc.addr }

// Loop returns the loop that runs the socket's callback.
func (pc *PacketConn) Loop() *Loop { return pc.ch.loop }

// Control calls f with a descriptor of the socket, to set SO_RCVBUF or join a
// multicast group, say. f must not keep or close it; it holds the port until f
// returns. After Close the error is net.ErrClosed.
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

func (pc *PacketConn) ipv6() bool { return len(pc.addr.IP) == net.IPv6len }

// WriteTo sends p as one datagram. It never blocks and never keeps p. A full
// socket is an error, syscall.EAGAIN, not a queue.
//
// When datagrams arrive in a batch, the small replies to them leave in one too,
// after the last callback. If the kernel then refuses one, that is logged.
func (pc *PacketConn) WriteTo(p []byte, to netip.AddrPort) (int, error) {
	if !to.IsValid() || !pc.ipv6() && !to.Addr().Unmap().Is4() {
		return 0, fmt.Errorf("reactor: WriteTo: %v cannot be reached from %v", to, pc.addr)
	}
	pc.mu.Lock()
	defer pc.mu.Unlock()
	if pc.sock == noSocket {
		return 0, net.ErrClosed
	}
	stage := pc.batching && len(p) <= maxStaged
	if (!stage || len(pc.staged) == maxBatch) && !pc.flush() {
		return 0, opError("WriteTo", errWouldBlock)
	}
	if stage {
		pc.storage = append(pc.storage, p...)
		pc.staged = append(pc.staged, datagram{pc.storage[len(pc.storage)-len(p):], to})
	} else if _, err := pc.send([]datagram{{p, to}}); err != nil {
		return 0, opError("WriteTo", err)
	}
	return len(p), nil
}

func (pc *PacketConn) send(batch []datagram) (int, error) {
	n, err := pc.sock.sendBatch(batch, pc.ipv6())
	if err != nil && err != errWouldBlock { // The error may have been about an earlier datagram.
		n, err = pc.sock.sendBatch(batch, pc.ipv6())
	}
	pc.ch.loop.counters.bytesOut.Add(totalSize(batch[:n]))
	return n, err
}

func totalSize(batch []datagram) (size int64) {
	for _, d := range batch {
		size += int64(len(d.data))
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

// Close closes the socket; the port is free when it returns. Called off the
// loop, it does not wait for a callback that is under way. An error says that a
// batched reply could not be sent. A second Close returns net.ErrClosed.
func (pc *PacketConn) Close() error {
	pc.mu.Lock()
	defer pc.mu.Unlock()
	if pc.sock == noSocket {
		return net.ErrClosed
	}
	if !pc.flush() {
		pc.sendErr = errWouldBlock
	}
	pc.ch.Close()
	pc.sock.close()
	pc.sock = noSocket
	return opError("Close", pc.sendErr)
}

func (pc *PacketConn) abort(error) { pc.Close() }

func (pc *PacketConn) shutdown() {
	if err := pc.Close(); err != nil && err != net.ErrClosed {
		new(quietLog).error(pc.ch.loop.cfg, datagramLost, pc.addr, err) // pc.log is its loop's
	}
}

func (pc *PacketConn) handle(ready Events) {
	batch := packetBatches.Get().(*[maxBatch]datagram)
	defer packetBatches.Put(batch)
	if err := pc.serve(ready, batch[:]); err != nil {
		pc.log.error(pc.ch.loop.cfg, datagramLost, pc.addr, err)
	}
}

func (pc *PacketConn) serve(ready Events, batch []datagram) error {
	pc.mu.Lock()
	defer pc.mu.Unlock()
	if pc.sock == noSocket {
		return nil
	}
	if ready&Failed != 0 {
		pc.sock.discardNotices()
	}
	n, err := pc.sock.recvBatch(batch)
	if err == errWouldBlock {
		err = nil
	}
	pc.ch.loop.counters.bytesIn.Add(totalSize(batch[:n]))
	pc.batching = n > 1
	for _, d := range batch[:n] {
		pc.deliver(d)
		if pc.sock == noSocket {
			return nil
		}
	}
	pc.batching = false
	interest := Readable
	if !pc.flush() {
		interest |= Writable // what WriteTo accepted is still owed
	}
	err, pc.sendErr = errors.Join(err, pc.sendErr, pc.ch.SetInterest(interest)), nil
	return err
}

// deliver runs the callback, with mu released.
func (pc *PacketConn) deliver(d datagram) {
	pc.mu.Unlock()
	defer pc.mu.Lock()
	l, data := pc.ch.loop, d.data[:len(d.data):len(d.data)]
	l.callback(func() {
		l.cfg.contain(func() any { return d.peer }, func() { pc.f(pc, Packet{Data: data, From: d.peer}) })
	})
	if raceEnabled {
		scribble(data)
	}
}
