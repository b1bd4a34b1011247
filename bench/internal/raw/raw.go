// Package raw makes the hot system calls of the load and the floor without
// entering the scheduler and without allocating.
package raw

import (
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Recv is recvfrom(2) with no address.
func Recv(fd int, p []byte) (int, unix.Errno) {
	n, _, errno := unix.RawSyscall6(unix.SYS_RECVFROM, uintptr(fd), uintptr(unsafe.Pointer(&p[0])), uintptr(len(p)), 0, 0, 0)
	return max(int(n), 0), errno
}

// Send is sendto(2) with no address.
func Send(fd int, p []byte) (int, unix.Errno) {
	n, _, errno := unix.RawSyscall6(unix.SYS_SENDTO, uintptr(fd), uintptr(unsafe.Pointer(&p[0])), uintptr(len(p)), unix.MSG_NOSIGNAL, 0, 0)
	return max(int(n), 0), errno
}

// Poll waits up to msec milliseconds and returns the filled part of events.
// An interrupted wait returns none.
func Poll(epfd int, events []unix.EpollEvent, msec int) []unix.EpollEvent {
	n, _, _ := unix.RawSyscall6(unix.SYS_EPOLL_PWAIT, uintptr(epfd), uintptr(unsafe.Pointer(&events[0])), uintptr(len(events)), uintptr(msec), 0, 0)
	return events[:max(int(n), 0)]
}

// Watch adds fd to epfd for reading. Its events carry tag in their Fd field.
func Watch(epfd, fd, tag int) error {
	return unix.EpollCtl(epfd, unix.EPOLL_CTL_ADD, fd, &unix.EpollEvent{Events: unix.EPOLLIN, Fd: int32(tag)})
}

// Mmsghdr is the kernel's struct mmsghdr.
type Mmsghdr struct {
	Hdr unix.Msghdr
	Len uint32
}

// RecvMany is recvmmsg(2).
func RecvMany(fd int, msgs []Mmsghdr) (int, unix.Errno) {
	n, _, errno := unix.RawSyscall6(unix.SYS_RECVMMSG, uintptr(fd), uintptr(unsafe.Pointer(&msgs[0])), uintptr(len(msgs)), 0, 0, 0)
	return max(int(n), 0), errno
}

// Monotonic reads a clock that, unlike package time's, processes can compare.
func Monotonic() time.Duration {
	var ts unix.Timespec
	unix.ClockGettime(unix.CLOCK_MONOTONIC, &ts)
	return time.Duration(ts.Nano())
}
