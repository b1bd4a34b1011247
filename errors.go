package reactor

import (
	"errors"
	"fmt"
	"os"
)

// Errors are often wrapped: test for these, and for net.ErrClosed,
// os.ErrDeadlineExceeded, io.ErrUnexpectedEOF and errnos, with errors.Is.
var (
	// ErrInputLimit ends a connection whose handler left more input unconsumed
	// than [WithInputLimit] allows, or that announced too long a frame.
	ErrInputLimit = errors.New("reactor: input limit exceeded")

	// ErrOutputLimit ends a connection that was written to with more output
	// queued than [WithOutputLimit] allows.
	ErrOutputLimit = errors.New("reactor: output limit exceeded")

	// ErrMemoryLimit ends a connection that kept the most memory alive when
	// [WithMemoryLimit] was passed.
	ErrMemoryLimit = errors.New("reactor: memory limit exceeded")
)

var (
	errOpenTimeout  = timeoutError("open")
	errIdleTimeout  = timeoutError("idle")
	errReadTimeout  = timeoutError("read")
	errCloseTimeout = timeoutError("close")

	errPanic  = errors.New("reactor: panic")
	errOnLoop = errors.New("reactor: a call that waits was made on a loop")
	errInWork = errors.New("reactor: Go work cannot wait for its own connection")
	errNoFunc = errors.New("reactor: nil function")

	errBadDescriptor = errors.New("not a descriptor")
	errBadEvents     = errors.New("unknown bits in Events")
)

func timeoutError(name string) error {
	return fmt.Errorf("reactor: %s timeout: %w", name, os.ErrDeadlineExceeded)
}

// opError says which of our calls failed.
func opError(op string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("reactor: %s: %w", op, err)
}
