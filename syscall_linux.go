//go:build !reactor_poll

package reactor

import "golang.org/x/sys/unix"

// The calls made for every message or connection. None can block, so they skip
// the scheduler's bookkeeping, which would also wake its monitor thread. Every
// Linux port has these numbers; epoll_wait, for one, it does not.

//sys rawRecv(fd int, p []byte, flags int) = SYS_RECVFROM
//sys rawSend(fd int, p []byte, flags int) = SYS_SENDTO
//sys rawSendmsg(fd int, msg *unix.Msghdr, flags int) = SYS_SENDMSG
//sys rawRecvmmsg(fd int, msgs []mmsghdr, flags int) = SYS_RECVMMSG
//sys rawSendmmsg(fd int, msgs []mmsghdr, flags int) = SYS_SENDMMSG
//sys rawAccept4(fd int, addr *unix.RawSockaddrAny, size *uint32, flags int) = SYS_ACCEPT4
//sys rawEpollCtl(epfd int, op int, fd int, event *unix.EpollEvent) = SYS_EPOLL_CTL
//sys rawEpollPoll(epfd int, events []unix.EpollEvent) = SYS_EPOLL_PWAIT
//sys rawTimerfdSettime(fd int, flags int, value *unix.ItimerSpec) = SYS_TIMERFD_SETTIME
//sys rawWrite(fd int, p []byte) = SYS_WRITE

type mmsghdr struct {
	unix.Msghdr
	n uint32
}
