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

// These say which timeout ended a connection. Each is also os.ErrDeadlineExceeded.
var (
	// ErrOpenTimeout ends a connection that did not open within [WithOpenTimeout].
	ErrOpenTimeout = timeoutError("open")

	// ErrIdleTimeout ends a connection on which nothing moved for [WithIdleTimeout].
	ErrIdleTimeout = timeoutError("idle")

	// ErrReadTimeout ends a connection that received nothing for [WithReadTimeout].
	ErrReadTimeout = timeoutError("read")

	// ErrCloseTimeout ends a close that made no progress for [WithCloseTimeout].
	ErrCloseTimeout = timeoutError("close")
)

// A PanicError ends a connection whose callback or work has panicked. OnClose gets
// a *PanicError, which errors.As finds even among other causes.
type PanicError struct {
	Value any      // what was passed to panic
	Stack []byte   // of the goroutine, where it panicked
	_     struct{} // fields may be added
}

// Error returns "reactor: panic: " and the value.
func (e *PanicError) Error() string { return fmt.Sprint("reactor: panic: ", e.Value) }

func isPanic(err error) bool {
	_, found := errors.AsType[*PanicError](err)
	return found
}

var (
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
	return &failedOp{op, err}
}

// A failedOp is an error and the call that it came from. Unlike fmt.Errorf, making one
// does not call err's Error method, which may be a user's code and want a lock.
type failedOp struct {
	op  string
	err error
}

func (e *failedOp) Error() string { return fmt.Sprintf("reactor: %s: %v", e.op, e.err) }
func (e *failedOp) Unwrap() error { return e.err }

// vetted returns a user's error, having unwrapped it once. One that panics then, as a
// nil pointer does, panics in the user's own call and not later on the loop.
func vetted(err error) error {
	_ = errors.Is(err, errNoFunc)
	return err
}
