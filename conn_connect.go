package reactor

import (
	"net"
	"net/netip"
)

// This file completes a dial that the loop makes itself.

// useConnectingSocket gives the connection a socket whose connect is under way.
func (c *Conn) useConnectingSocket(s socket) {
	c.ch.fd = int32(s)
	c.pending |= pendingRead // To a peer on this machine, it has succeeded already.
}

// finishConnecting gives the addresses and errors that package net would.
func (c *Conn) finishConnecting() {
	local, remote, err := c.sock().connected()
	if err == errWouldBlock && !c.hungUp {
		return
	}
	if err == errWouldBlock || err == nil && isSelf(local, remote) {
		err = errRefused
	}
	if err != nil {
		remote = net.TCPAddrFromAddrPort(netip.MustParseAddrPort(c.remote.String()))
	}
	if local == nil || err == errRefused || err != nil && !c.transport.isOpen() {
		c.abortWith(&net.OpError{Op: "dial", Net: c.remote.Network(), Addr: remote, Err: err})
		return
	}
	c.local, c.remote, c.hungUp = local, remote, false
	c.beginHandshake(socketConnected)
	if err != nil {
		c.failSocket(err) // What the peer sent before its reset is still delivered.
	}
}

// isSelf reports whether a socket has connected to itself. That happens when nobody
// listens on a local port, and the kernel picks it as the source.
func isSelf(local, remote net.Addr) bool {
	from, isTCP := local.(*net.TCPAddr)
	to, _ := remote.(*net.TCPAddr)
	return isTCP && from.Port == to.Port && from.IP.Equal(to.IP)
}
