//go:build unix && !aix && !solaris

package reactor

import (
	"os"

	"golang.org/x/sys/unix"
)

// errWouldBlock says: try again when the poller says so. To crypto/tls it is a
// temporary net.Error.
var errWouldBlock error = unix.EAGAIN

// sys makes the system call f, again if a signal interrupts it, and names the
// call in any error but errWouldBlock. Tests inject faults here.
func sys(call string, f func() (int, error)) (int, error) {
	for {
		n, err := 0, injectedError(call)
		if err == nil {
			n, err = f()
		}
		switch err {
		case nil:
			return n, nil
		case unix.EINTR:
		case unix.EAGAIN:
			return 0, errWouldBlock
		default:
			return 0, os.NewSyscallError(call, err)
		}
	}
}

// sysDo is sys for a call without a result.
func sysDo(call string, f func() error) error {
	_, err := sys(call, func() (int, error) { return 0, f() })
	return err
}

func dup(fd int) (int, error) {
	return sys("dup", func() (int, error) { return unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 0) })
}

// closeFD never retries: the number is free even after EINTR.
func closeFD(fd int) { unix.Close(fd) }

func pread(fd int, p []byte, offset int64) (int, error) {
	return sys("pread", func() (int, error) { return unix.Pread(fd, p, offset) })
}
