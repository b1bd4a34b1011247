//go:build linux && !reactor_poll

package reactor_test

const epoll = true
