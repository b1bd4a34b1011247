package reactor

// A Handler is a connection's callbacks. Any may be nil. They run one at a time
// on the connection's loop, never from inside one of your own calls, and must
// not block.
//
// A callback's error closes the connection as [Conn.CloseWithError] does. So
// return only errors about c: a failed Write to a subscriber is no reason to
// close the publisher. A panic is logged and aborts this connection alone.
//
// After such an error, OnClose waits for the peer, and can come a whole close timeout
// later. So release a user's presence or slot before you return the error.
//
// Once a connection has been closed, aborted or detached, only OnClose follows.
// Its timers run on while it is closing, so that one can Abort it.
type Handler struct {
	_ struct{} // Fields may be added. As the last, this would take up a word.

	// OnOpen says that c is connected and its TLS handshake, if any, is done.
	OnOpen func(c *Conn) error

	// OnData offers input. What it leaves in `in` comes again with the next
	// bytes, or by itself when reading resumes after a pause. in, and every slice
	// from it, expires when OnData returns: copy what you keep. Builds with -race
	// overwrite the bytes then. If OnData is nil, input is discarded.
	OnData func(c *Conn, in *Buffer) error

	// OnEOF says that the peer has finished sending; in is what OnData left.
	// Writing stays open until Close or CloseWrite. If OnEOF is nil the
	// connection is closed, with io.ErrUnexpectedEOF if input was left.
	OnEOF func(c *Conn, in *Buffer) error

	// OnDrain says that c is no longer congested; see [Conn.Congested].
	OnDrain func(c *Conn) error

	// OnShutdown says that [Reactor.Shutdown] or [Reactor.Drain] has begun and is
	// waiting for c: say goodbye, or finish first. If it is nil the connection is
	// closed, which discards further input; so a proxy must set it, as [Relay] does.
	// It comes before OnOpen if c is still connecting. Connections hear it one by
	// one, while others are still getting input.
	OnShutdown func(c *Conn) error

	// OnClose comes exactly once and last, also where OnOpen never came. A nil err
	// means that the kernel took every byte written. If output was lost, err says
	// why, and a TCP peer sees a reset rather than a clean EOF.
	OnClose func(c *Conn, err error)
}
