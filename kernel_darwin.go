package reactor

import (
	"time"

	"golang.org/x/sys/unix"
)

var tcpOptionNames = [...]optionName{
	{unix.IPPROTO_TCP, unix.TCP_NODELAY}, {unix.IPPROTO_TCP, unix.TCP_KEEPALIVE}, {unix.IPPROTO_TCP, unix.TCP_KEEPINTVL},
	{unix.IPPROTO_TCP, unix.TCP_KEEPCNT}, {unix.SOL_SOCKET, unix.SO_KEEPALIVE},
}

func (s socket) unacked() (n int, known bool) {
	n, err := s.option(unix.SOL_SOCKET, unix.SO_NWRITE)
	return n, err == nil
}

func (s socket) finIsAcknowledged() bool { return true }
func (s socket) discardNotices() bool    { return false }

// setUnsentLimit ignores a failure, which means that the peer has gone or the kernel lacks the option.
func (s socket) setUnsentLimit(n int) { s.setOption(unix.IPPROTO_TCP, unix.TCP_NOTSENT_LOWAT, n) }

func threadID() int { return 0 }

func (s socket) silence() (sent, received time.Duration, known bool) { return 0, 0, false }
