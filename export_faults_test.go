//go:build unix && reactor_faults

package reactor

const ErrNoNetwork = errNoNetwork

var ErrorHook, LengthHook = &errorHook, &lengthHook
