package reactor

import "golang.org/x/sys/unix"

func (s socket) unacked() int {
	n, _ := s.option(unix.SOL_SOCKET, unix.SO_NWRITE)
	return n
}
