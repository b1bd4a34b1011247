// Command floor is an echo loop that leaves nothing but the kernel's work: no
// buffers, locks, timers or flow control. It shows how much a library could yet save.
package main

import (
	"net"

	"github.com/reactor/reactor/bench/internal/raw"
	"github.com/reactor/reactor/bench/internal/serve"
	"golang.org/x/sys/unix"
)

func main() {
	serve.Init(serve.Echo)
	ln := serve.Must(unix.Socket(unix.AF_INET, unix.SOCK_STREAM|unix.SOCK_NONBLOCK, 0))
	serve.Check(unix.SetsockoptInt(ln, unix.IPPROTO_TCP, unix.TCP_NODELAY, 1)) // connections inherit it
	serve.Check(unix.Bind(ln, &unix.SockaddrInet4{Addr: [4]byte{127, 0, 0, 1}}))
	serve.Check(unix.Listen(ln, unix.SOMAXCONN))
	epfd := serve.Must(unix.EpollCreate1(0))
	serve.Check(raw.Watch(epfd, ln, ln))
	sa := serve.Must(unix.Getsockname(ln)).(*unix.SockaddrInet4)
	go serve.Ready(&net.TCPAddr{IP: sa.Addr[:], Port: sa.Port})

	events, buf := make([]unix.EpollEvent, 1024), make([]byte, 64<<10)
	for {
		// Under load, wait as a C program would. Once idle, tell the scheduler,
		// or its preemption signals would disturb the other servers' turns.
		ready := raw.Poll(epfd, events, 5)
		if len(ready) == 0 {
			unix.EpollWait(epfd, events, -1)
		}
		for _, e := range ready {
			if fd := int(e.Fd); fd != ln {
				echo(fd, buf)
			} else if fd, _, err := unix.Accept4(ln, unix.SOCK_NONBLOCK); err == nil {
				serve.Check(raw.Watch(epfd, fd, fd))
			}
		}
	}
}

// echo drops a connection whose socket will not take the whole reply.
func echo(fd int, buf []byte) {
	n, errno := raw.Recv(fd, buf)
	if n > 0 {
		if sent, _ := raw.Send(fd, buf[:n]); sent == n {
			return
		}
	}
	if errno != unix.EAGAIN {
		unix.Close(fd)
	}
}
