package reactor

import (
	"time"

	"golang.org/x/sys/unix"
)

var tcpOptionNames = [...]optionName{
	{unix.IPPROTO_TCP, unix.TCP_NODELAY}, {unix.IPPROTO_TCP, unix.TCP_KEEPIDLE}, {unix.IPPROTO_TCP, unix.TCP_KEEPINTVL},
	{unix.IPPROTO_TCP, unix.TCP_KEEPCNT}, {unix.SOL_SOCKET, unix.SO_KEEPALIVE},
}

func (s socket) unacked() (n int, known bool) {
	const fionwrite = 0x40046677 // _IOR('f', 119, int) in sys/filio.h, which package unix lacks
	n, err := unix.IoctlGetInt(int(s), fionwrite)
	return n, err == nil
}

func (s socket) finIsAcknowledged() bool { return true }
func (s socket) discardNotices() bool    { return false }
func (s socket) setUnsentLimit(int)      {}

func threadID() int { return 0 }

func (s socket) silence() (sent, received time.Duration, known bool) { return 0, 0, false }
