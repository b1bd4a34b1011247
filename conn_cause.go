package reactor

import (
	"errors"
	"fmt"
)

// This file keeps the error that OnClose will get.

// maxCauses bounds that error, however many calls of Go fail.
const maxCauses = 4

func (c *Conn) cause() error {
	if c.extras == nil {
		return nil
	}
	return c.extras.err
}

// ending tells others how the connection stands. One that has failed may still be
// delivering input. It takes mu.
func (c *Conn) ending() (closing, failed bool, cause error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.closing(), c.stage == broken, c.cause()
}

// addCause notes a reason to close, unless there are plenty. The first panic always counts.
func (c *Conn) addCause(err error) {
	if c.extras == nil || c.extras.causes < maxCauses || isPanic(err) && !isPanic(c.extras.err) {
		c.joinCause(err)
	}
}

// joinCause puts err behind the earlier causes.
func (c *Conn) joinCause(err error) {
	switch first := c.cause(); {
	case err == nil || errors.Is(first, err):
		return
	case first == nil:
		c.ensureExtras().err = err
	default:
		c.extras.err = &laterCause{first, err}
	}
	c.extras.causes++
}

// A laterCause is two errors. Unlike fmt.Errorf, making one does not call their Error
// methods, which are a user's code and may want the lock.
type laterCause struct{ first, then error }

func (e *laterCause) Error() string   { return fmt.Sprintf("%v; then %v", e.first, e.then) }
func (e *laterCause) Unwrap() []error { return []error{e.first, e.then} }
