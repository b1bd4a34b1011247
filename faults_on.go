//go:build reactor_faults && unix && !aix && !solaris

package reactor

import "sync/atomic"

const faultsEnabled = true

// Tests set these to make a system call fail or move fewer bytes.
var (
	errorHook  atomic.Pointer[func(call string) error]
	lengthHook atomic.Pointer[func(call string, n int) int]
)

func injectedError(call string) error {
	if hook := errorHook.Load(); hook != nil {
		return (*hook)(call)
	}
	return nil
}

func injectedLength(call string, n int) int {
	if hook := lengthHook.Load(); hook != nil {
		return (*hook)(call, n)
	}
	return n
}
