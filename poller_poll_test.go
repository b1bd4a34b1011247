//go:build unix && (!linux || reactor_poll)

package reactor_test

const epoll = false
