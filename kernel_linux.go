package reactor

import (
	"time"

	"golang.org/x/sys/unix"
)

// This file has the socket queries that differ from one kernel to another.

// tcpOptionNames are the options that we and package net set.
var tcpOptionNames = [...]optionName{
	{unix.IPPROTO_TCP, unix.TCP_NODELAY}, {unix.IPPROTO_TCP, unix.TCP_KEEPIDLE}, {unix.IPPROTO_TCP, unix.TCP_KEEPINTVL},
	{unix.IPPROTO_TCP, unix.TCP_KEEPCNT}, {unix.SOL_SOCKET, unix.SO_KEEPALIVE},
}

// unacked returns how much output the peer has yet to acknowledge or, on a Unix
// socket, the memory taken by what it has yet to read. gVisor does not say.
func (s socket) unacked() (n int, known bool) {
	n, err := sys("unacked", func() (int, error) {
		n, err := unix.IoctlGetUint32(int(s), unix.SIOCOUTQ)
		return int(n), err
	})
	return n, err == nil
}

// finIsAcknowledged tells, where unacked cannot, whether the peer has all that came before our FIN.
// It is true if there is no telling.
func (s socket) finIsAcknowledged() bool {
	info, err := unix.GetsockoptTCPInfo(int(s), unix.IPPROTO_TCP, unix.TCP_INFO)
	return err != nil || info.State == unix.BPF_TCP_FIN_WAIT2 || info.State == unix.BPF_TCP_TIME_WAIT || info.State == unix.BPF_TCP_CLOSE
}

// discardNotices reads some of the socket's error queue, and reports whether that
// held anything. Until it is empty, the poller says Failed in every turn.
func (s socket) discardNotices() (found bool) {
	for range 64 {
		_, _, flags, _, err := unix.Recvmsg(int(s), nil, nil, unix.MSG_ERRQUEUE|unix.MSG_DONTWAIT)
		if err != nil || flags&unix.MSG_ERRQUEUE == 0 {
			break
		}
		found = true
	}
	return found
}

// setUnsentLimit ignores a failure, which means that the peer has gone or the kernel lacks the option.
func (s socket) setUnsentLimit(n int) { s.setOption(unix.IPPROTO_TCP, unix.TCP_NOTSENT_LOWAT, n) }

// threadID returns the number of the caller's thread, or 0 where the kernel does not say.
func threadID() int { return unix.Gettid() }

// silence returns how long ago a TCP socket last sent data, and last received some. The poller
// cannot tell when data was last sent, since it reports room only when much of the buffer is
// free.
func (s socket) silence() (sent, received time.Duration, known bool) {
	info, err := unix.GetsockoptTCPInfo(int(s), unix.IPPROTO_TCP, unix.TCP_INFO)
	if err != nil {
		return 0, 0, false
	}
	const tick = 10 // milliseconds, at the longest
	return time.Duration(info.Last_data_sent+tick) * time.Millisecond, time.Duration(info.Last_data_recv+tick) * time.Millisecond, true
}
