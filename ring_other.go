//go:build !linux || reactor_poll

package reactor

import "errors"

// Only Linux has io_uring.
type ring struct{}

func newRing() (*ring, error)                 { return nil, errors.ErrUnsupported }
func (*ring) send([]batchedSend) (int, error) { return 0, errors.ErrUnsupported }
func (*ring) close()                          {}
