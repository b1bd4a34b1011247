package reactor

// A Handler holds a connection's callbacks. Any of them may be nil. They run one at a time on
// the connection's loop, never from inside a method that you call, and they must not block.
//
// A callback's error closes the connection as [Conn.CloseWithError] does. So
// return only errors about c: a failed Write to a subscriber is no reason to
// close the publisher. A panic is logged and aborts this connection alone.
//
// After such an error, OnClose waits for the peer, and can come a whole close timeout
// later. So release a user's presence or slot before you return the error.
//
// Once a connection has been closed, aborted or detached, only OnClose follows. Its timers run
// on while it is closing, so that a timer can still call Abort.
type Handler struct {
	_ struct{} // Fields may be added. This comes first, because as the last field it would take a word.

	// OnOpen says that c is connected and its TLS handshake, if any, is done.
	OnOpen func(c *Conn) error

	// OnData is called with input. Bytes that it leaves in the Buffer are offered again when
	// more input arrives, or when reading resumes after a pause. The Buffer, and every slice
	// from it, is valid only until OnData returns, so copy what you keep. Builds with -race
	// overwrite the bytes at that point. If OnData is nil, input is discarded.
	OnData func(c *Conn, in *Buffer) error

	// OnEOF says that the peer has finished sending. The Buffer holds the input that OnData
	// left. Writing stays open until Close or CloseWrite. If OnEOF is nil the connection is
	// closed, with io.ErrUnexpectedEOF if input was left.
	OnEOF func(c *Conn, in *Buffer) error

	// OnDrain says that c is no longer congested; see [Conn.Congested].
	OnDrain func(c *Conn) error

	// OnShutdown says that [Reactor.Shutdown] or [Reactor.Drain] has begun and is waiting for c
	// to close. Use it to send a last message or to finish a request. If OnShutdown is nil, the
	// connection is closed, which discards further input. So a proxy must set it, as [Relay]
	// does. It comes before OnOpen if c is still connecting. Connections get OnShutdown one by
	// one, while others are still getting input.
	OnShutdown func(c *Conn) error

	// OnClose comes exactly once and last, even if OnOpen was never called. A nil err means
	// that the kernel took every byte written. If output was lost, err says why, and a TCP peer
	// sees a reset rather than a clean EOF. The peer gets no reset only when it can detect the
	// loss in another way: from a TLS alert, or from the missing replies of [Conn.Go].
	OnClose func(c *Conn, err error)
}
