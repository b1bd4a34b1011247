//go:build !reactor_faults && unix && !aix && !solaris

package reactor

// Without the tag reactor_faults, fault injection compiles to nothing.

const faultsEnabled = false

func injectedError(call string) error       { return nil }
func injectedLength(call string, n int) int { return n }
