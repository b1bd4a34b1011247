package reactor

import (
	"errors"
	"fmt"
	"io"
	"net"
	"os"
)

// Errors are often wrapped, so use errors.Is to test for these. Do the same for net.ErrClosed,
// os.ErrDeadlineExceeded, io.ErrUnexpectedEOF and errnos.
var (
	// ErrInputLimit ends a connection whose handler left more input unconsumed than
	// [WithInputLimit] allows, or whose peer announced a frame that is too long.
	ErrInputLimit = errors.New("reactor: input limit exceeded")

	// ErrOutputLimit ends a connection when a write finds more output queued than
	// [WithOutputLimit] allows.
	ErrOutputLimit = errors.New("reactor: output limit exceeded")

	// ErrMemoryLimit ends a connection that is aborted to bring memory use back under
	// [WithMemoryLimit].
	ErrMemoryLimit = errors.New("reactor: memory limit exceeded")
)

// These say which timeout ended a connection. Each also matches os.ErrDeadlineExceeded.
var (
	// ErrOpenTimeout ends a connection that did not open within [WithOpenTimeout].
	ErrOpenTimeout = timeoutError("open")

	// ErrIdleTimeout ends a connection on which nothing moved for [WithIdleTimeout].
	ErrIdleTimeout = timeoutError("idle")

	// ErrReadTimeout ends a connection that received nothing for [WithReadTimeout].
	ErrReadTimeout = timeoutError("read")

	// ErrCloseTimeout ends a close that made no progress for [WithCloseTimeout].
	ErrCloseTimeout = timeoutError("close")

	// ErrHeartbeat ends a WebSocket whose peer did not answer a ping, or an event stream whose
	// client did not acknowledge its output; see [WithHeartbeat].
	ErrHeartbeat = timeoutError("heartbeat")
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

// cameTooLate reports whether err may be from a call on a Conn that was already closing. Any Conn
// counts, since at Shutdown a message's recipients are closing too. A socket of package net, such
// as a database's, puts its net.ErrClosed in a *net.OpError; a *tls.Conn's Write does not.
func cameTooLate(err error) bool {
	_, foreign := errors.AsType[*net.OpError](err)
	return !foreign && errors.Is(err, net.ErrClosed)
}

var (
	errOnLoop  = errors.New("reactor: a call that waits was made on a loop")
	errInWork  = errors.New("reactor: Go work cannot wait for its own connection")
	errNoFunc  = errors.New("reactor: nil function")
	errNoSetup = errors.New("nil setup function")

	errLeftPaused  = errors.New("reactor: the peer's last messages were dropped, since reading was paused")
	errHalfARecord = fmt.Errorf("reactor: the peer fell silent in the middle of a TLS record: %w", io.ErrUnexpectedEOF)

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

// vetted unwraps a user's error once, and returns it unchanged. If unwrapping panics, as it can
// for a nil pointer, the panic then happens in the user's own call and not later on the loop.
func vetted(err error) error {
	_ = errors.Is(err, errNoFunc)
	return err
}
