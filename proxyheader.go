package reactor

import (
	"bytes"
	"encoding/binary"
	"errors"
	"net"
	"net/netip"
	"strconv"
	"strings"
)

// This file parses the header of haproxy's PROXY protocol, versions 1 and 2.

// A proxyHeader gives the addresses of the connection that a proxy accepted. They
// are nil if it does not say.
type proxyHeader struct {
	remote, local net.Addr
	size          int // 0 while the header is incomplete
}

const (
	proxyStart1 = "PROXY "
	proxyStart2 = "\r\n\r\n\x00\r\nQUIT\n"
	maxProxy1   = 107
)

var errBadProxyHeader = errors.New("reactor: bad PROXY header")

// parseProxyHeader parses the start of p. It refuses what cannot become a header
// without waiting for more.
func parseProxyHeader(p []byte) (proxyHeader, error) {
	mayStart := func(start string) bool {
		n := min(len(p), len(start))
		return string(p[:n]) == start[:n]
	}
	switch {
	case mayStart(proxyStart1):
		return parseProxy1(p[:min(len(p), maxProxy1)])
	case mayStart(proxyStart2):
		return parseProxy2(p)
	}
	return proxyHeader{}, errBadProxyHeader
}

// parseProxy1 parses a line such as "PROXY TCP4 192.0.2.1 192.0.2.2 5000 443\r\n".
func parseProxy1(p []byte) (h proxyHeader, err error) {
	size := bytes.IndexByte(p, '\n') + 1
	if size == 0 && len(p) < maxProxy1 {
		return h, nil
	}
	line, whole := strings.CutSuffix(string(p[:size]), "\r\n")
	switch words := strings.Split(line, " "); {
	case !whole:
	case words[1] == "UNKNOWN":
		return proxyHeader{size: size}, nil
	case len(words) == 6 && (words[1] == "TCP4" || words[1] == "TCP6"):
		remote, local := textAddress(words[2], words[4]), textAddress(words[3], words[5])
		if remote != nil && local != nil {
			return proxyHeader{remote, local, size}, nil
		}
	}
	return h, errBadProxyHeader
}

// textAddress returns nil for anything but the plain form of an IP address and a port. It does
// not ask for the family that the line names: a proxy behind another proxy pairs the first
// one's client with an address of its own, which may be of the other family.
func textAddress(host, port string) net.Addr {
	ip, err := netip.ParseAddr(host)
	number, _ := strconv.ParseUint(port, 10, 16)
	if err != nil || ip.Zone() != "" || strconv.FormatUint(number, 10) != port {
		return nil
	}
	return net.TCPAddrFromAddrPort(netip.AddrPortFrom(ip.Unmap(), uint16(number)))
}

// parseProxy2 parses the signature, a byte of version and command, a byte of family
// and protocol, and a length. That many bytes follow: addresses, and then TLVs.
func parseProxy2(p []byte) (h proxyHeader, err error) {
	const (
		fixedSize        = len(proxyStart2) + 4
		local, proxied   = 0x20, 0x21
		ipv4, ipv6, unix = 1, 2, 3
		stream, datagram = 1, 2
		pathSize         = 108
	)
	if len(p) < fixedSize {
		return h, nil
	}
	command, family, protocol := p[12], p[13]>>4, p[13]&15
	size := fixedSize + int(binary.BigEndian.Uint16(p[14:]))
	if command == local {
		family, protocol = 0, 0
	}
	if command != local && command != proxied || family > unix || protocol > datagram ||
		size < fixedSize+[...]int{ipv4: 12, ipv6: 36, unix: 2 * pathSize}[family] {
		return h, errBadProxyHeader
	}
	if len(p) < size {
		return h, nil
	}
	switch body := p[fixedSize:size]; {
	case protocol != stream:
	case family == ipv4:
		h.remote, h.local = binaryAddress(body[0:4], body[8:]), binaryAddress(body[4:8], body[10:])
	case family == ipv6:
		h.remote, h.local = binaryAddress(body[0:16], body[32:]), binaryAddress(body[16:32], body[34:])
	case family == unix:
		h.remote, h.local = pathAddress(body[:pathSize]), pathAddress(body[pathSize:2*pathSize])
	}
	h.size = size
	return h, nil
}

func binaryAddress(host, port []byte) net.Addr {
	ip, _ := netip.AddrFromSlice(host)
	return net.TCPAddrFromAddrPort(netip.AddrPortFrom(ip.Unmap(), binary.BigEndian.Uint16(port)))
}

func pathAddress(padded []byte) net.Addr {
	path, _, _ := bytes.Cut(padded, []byte{0})
	return &net.UnixAddr{Net: "unix", Name: string(path)}
}
