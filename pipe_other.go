//go:build !linux || reactor_poll

package reactor

import "errors"

// Without splice(2) a pipe is never filled, and a relay copies.
type pipe struct{}

const pipeSize = 0

func (socket) takesSplices() bool { return false }

func (*pipe) fill(socket, int, bool) (int, error)      { return 0, nil }
func (*pipe) emptyInto(socket, int, bool) (int, error) { return 0, errors.ErrUnsupported }
func (*pipe) read([]byte) ([]byte, error)              { return nil, errors.ErrUnsupported }
func (*pipe) close()                                   {}
