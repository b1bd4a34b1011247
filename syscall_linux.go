//go:build !reactor_poll

package reactor

import "golang.org/x/sys/unix"

// The calls made for every message or connection. None can block, so they skip the scheduler's
// bookkeeping, which would also wake its monitor thread. Every Linux port has these calls,
// which is not true of epoll_wait, for example.

//sysnb rawRecv(fd int, p []byte, flags int) = SYS_RECVFROM
//sysnb rawSend(fd int, p []byte, flags int) = SYS_SENDTO
//sysnb rawSendmsg(fd int, msg *unix.Msghdr, flags int) = SYS_SENDMSG
//sysnb rawRecvmmsg(fd int, msgs []mmsghdr, flags int) = SYS_RECVMMSG
//sysnb rawSendmmsg(fd int, msgs []mmsghdr, flags int) = SYS_SENDMMSG
//sysnb rawEpollCtl(epfd int, op int, fd int, event *unix.EpollEvent) = SYS_EPOLL_CTL
//sysnb rawEpollPoll(epfd int, events []unix.EpollEvent) = SYS_EPOLL_PWAIT
//sysnb rawTimerfdSettime(fd int, flags int, value *unix.ItimerSpec) = SYS_TIMERFD_SETTIME
//sysnb rawWrite(fd int, p []byte) = SYS_WRITE

// These can block if someone else has had the socket: accept4 and splice if
// O_NONBLOCK was cleared, close if SO_LINGER was set. In a raw call that would stop the
// collector, and with it the whole process. Other sockets get the raw calls, which save 6%
// (benchmark: churn).

//sys accept4(fd int, addr *unix.RawSockaddrAny, size *uint32, flags int) = SYS_ACCEPT4
//sysnb rawAccept4(fd int, addr *unix.RawSockaddrAny, size *uint32, flags int) = SYS_ACCEPT4
//sys splice(from int, fromOffset *int64, to int, toOffset *int64, n int, flags int) = SYS_SPLICE
//sysnb rawSplice(from int, fromOffset *int64, to int, toOffset *int64, n int, flags int) = SYS_SPLICE
//sysnb rawClose(fd int) = SYS_CLOSE

type mmsghdr struct {
	unix.Msghdr
	n uint32
}
