//go:build dragonfly || netbsd || openbsd

package reactor

import (
	"time"

	"golang.org/x/sys/unix"
)

var tcpOptionNames = [...]optionName{{unix.IPPROTO_TCP, unix.TCP_NODELAY}, {unix.SOL_SOCKET, unix.SO_KEEPALIVE}}

// unacked cannot ask here, so Close lingers only until the peer falls silent.
func (s socket) unacked() (n int, known bool) { return 0, false }

func (s socket) finIsAcknowledged() bool { return true }
func (s socket) discardNotices() bool    { return false }
func (s socket) setUnsentLimit(int)      {}

func threadID() int { return 0 }

func (s socket) silence() (sent, received time.Duration, known bool) { return 0, 0, false }
