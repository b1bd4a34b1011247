//go:build !linux && !darwin

package reactor

// unacked cannot ask here, so Close lingers only until the peer falls silent.
func (s socket) unacked() int { return 0 }
