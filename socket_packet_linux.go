//go:build !reactor_poll

package reactor

import (
	"encoding/binary"
	"errors"
	"net/netip"
	"unsafe"

	"golang.org/x/sys/unix"
)

// askDestinations has the kernel say which address each datagram came to. Only the
// IPv4 option tells a dual-stack socket where to answer a broadcast from.
func (s socket) askDestinations(ipv6 bool) error {
	err := s.setOption(unix.IPPROTO_IP, unix.IP_PKTINFO, 1)
	if ipv6 {
		err = errors.Join(err, s.setOption(unix.IPPROTO_IPV6, unix.IPV6_RECVPKTINFO, 1))
		// Without this, a reply cannot leave from an address that is local only by a route.
		s.setOption(unix.IPPROTO_IPV6, unix.IPV6_FREEBIND, 1) // Linux before 4.15 and gVisor lack it.
	}
	return err
}

// A batchSpace is what the kernel needs, beside the data, to receive a batch.
type batchSpace struct {
	msgs  [maxBatch]mmsghdr
	iov   [maxBatch]unix.Iovec
	addrs [maxBatch]rawAddr

	// There is room for what else a socket's owner may have asked for, timestamps say.
	controls [maxBatch][256 / 8]uint64
}

// recvBatch fills the first n of up to maxBatch datagrams.
func (s socket) recvBatch(batch []datagram, space *batchSpace) (n int, err error) {
	for i := range batch {
		iov, msg := &space.iov[i], &space.msgs[i].Msghdr
		iov.Base = unsafe.SliceData(batch[i].data)
		iov.SetLen(cap(batch[i].data))
		msg.Name, msg.Namelen = (*byte)(unsafe.Pointer(&space.addrs[i])), unix.SizeofSockaddrInet6
		msg.Iov, msg.Iovlen, msg.Control = iov, 1, (*byte)(unsafe.Pointer(&space.controls[i]))
		msg.SetControllen(int(unsafe.Sizeof(space.controls[i])))
	}
	n, err = sys("recvmmsg", func() (int, error) { return rawRecvmmsg(int(s), space.msgs[:len(batch)], recvFlags) })
	raceAcquire()
	for i := range n {
		msg := &space.msgs[i]
		batch[i] = datagram{data: batch[i].data[:msg.n], peer: space.addrs[i].decode()}
		batch[i].readControls(unsafe.Slice(msg.Control, msg.Controllen))
	}
	return n, err
}

func (d *datagram) readControls(controls []byte) {
	for len(controls) >= unix.SizeofCmsghdr {
		header, data, rest, err := unix.ParseOneSocketControlMessage(controls)
		controls = rest
		switch {
		case err != nil:
			return
		case header.Level == unix.IPPROTO_IP && header.Type == unix.IP_PKTINFO && len(data) >= unix.SizeofInet4Pktinfo:
			info := (*unix.Inet4Pktinfo)(unsafe.Pointer(&data[0]))
			d.to, d.from = netip.AddrFrom4(info.Addr), netip.AddrFrom4(info.Spec_dst)
			if d.from.IsUnspecified() {
				d.from = d.to // It came before the kernel was asked.
			}
			return
		case header.Level == unix.IPPROTO_IPV6 && header.Type == unix.IPV6_PKTINFO && len(data) >= unix.SizeofInet6Pktinfo:
			info := (*unix.Inet6Pktinfo)(unsafe.Pointer(&data[0]))
			d.to = addr6(info.Addr, 0)
			if d.to.Is6() && (d.to.IsLinkLocalUnicast() || d.to.IsLinkLocalMulticast()) {
				d.to = addr6(info.Addr, info.Ifindex)
			}
			d.from = d.to
		}
	}
}

// A sourceControl is a control message that sets the source of a datagram.
type sourceControl struct {
	header unix.Cmsghdr
	info   unix.Inet6Pktinfo // or, overlaid on it, an Inet4Pktinfo
}

func (c *sourceControl) encode(from netip.Addr) (size int) {
	size = unix.CmsgLen(unix.SizeofInet6Pktinfo)
	if from.Is4() {
		c.header.Level, c.header.Type, size = unix.IPPROTO_IP, unix.IP_PKTINFO, unix.CmsgLen(unix.SizeofInet4Pktinfo)
		(*unix.Inet4Pktinfo)(unsafe.Pointer(&c.info)).Spec_dst = from.As4()
	} else {
		c.header.Level, c.header.Type = unix.IPPROTO_IPV6, unix.IPV6_PKTINFO
		c.info = unix.Inet6Pktinfo{Addr: from.As16(), Ifindex: zoneIndex(from.Zone())}
	}
	c.header.SetLen(size)
	return size
}

// sendBatch sends the first n of up to maxBatch datagrams. An error is about
// the first.
func (s socket) sendBatch(batch []datagram, ipv6 bool) (n int, err error) {
	var (
		msgs     [maxBatch]mmsghdr
		iov      [maxBatch]unix.Iovec
		addrs    [maxBatch]rawAddr
		controls [maxBatch]sourceControl
	)
	for i := range batch {
		d, msg := &batch[i], &msgs[i].Msghdr
		iov[i].Base = unsafe.SliceData(d.data)
		iov[i].SetLen(len(d.data))
		msgs[i].Iov, msgs[i].Iovlen = &iov[i], 1
		if d.peer.IsValid() {
			msgs[i].Name, msg.Namelen = (*byte)(unsafe.Pointer(&addrs[i])), addrs[i].encode(d.peer, ipv6)
		}
		if d.from.IsValid() {
			msgs[i].Control = (*byte)(unsafe.Pointer(&controls[i]))
			msg.SetControllen(controls[i].encode(d.from))
		}
	}
	raceRelease()
	return sys("sendmmsg", func() (int, error) {
		return rawSendmmsg(int(s), msgs[:injectedLength("sendmmsg", len(batch))], sendFlags)
	})
}

// A rawAddr is a sockaddr_in6 or, overlaid on it, a sockaddr_in.
type rawAddr unix.RawSockaddrInet6

func (a *rawAddr) port() []byte { return (*[2]byte)(unsafe.Pointer(&a.Port))[:] }
func (a *rawAddr) ip4() *[4]byte {
	return &(*unix.RawSockaddrInet4)(unsafe.Pointer(a)).Addr
}

func (a *rawAddr) decode() netip.AddrPort {
	port := binary.BigEndian.Uint16(a.port())
	if a.Family == unix.AF_INET {
		return netip.AddrPortFrom(netip.AddrFrom4(*a.ip4()), port)
	}
	return netip.AddrPortFrom(addr6(a.Addr, a.Scope_id), port)
}

func (a *rawAddr) encode(to netip.AddrPort, ipv6 bool) (size uint32) {
	binary.BigEndian.PutUint16(a.port(), to.Port())
	if !ipv6 {
		a.Family, *a.ip4() = unix.AF_INET, to.Addr().As4()
		return unix.SizeofSockaddrInet4
	}
	a.Family, a.Addr, a.Scope_id = unix.AF_INET6, to.Addr().As16(), zoneIndex(to.Addr().Zone())
	return unix.SizeofSockaddrInet6
}
