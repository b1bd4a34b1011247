package reactor

import "golang.org/x/sys/unix"

// unacked returns how much output the peer has yet to acknowledge or, on a Unix
// socket, to read.
func (s socket) unacked() int {
	n, _ := unix.IoctlGetUint32(int(s), unix.SIOCOUTQ)
	return int(n)
}
