package reactor

import (
	"encoding/binary"
	"fmt"
)

// A Handler holds a connection's callbacks. Any of them may be nil. They run one at a time on
// the connection's loop, never from inside a method that you call, and they must not block.
//
// A callback's error closes the connection as [Conn.CloseWithError] does. So return only errors
// about c: a failed Write to a subscriber is no reason to close the publisher. A panic is logged
// and aborts this connection alone.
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

// A SplitFunc consumes the next frame from in and returns it, or returns false if in does not hold
// a whole one yet. An error closes the connection.
type SplitFunc func(in *Buffer) (frame []byte, ok bool, err error)

// Frames returns an OnData that calls f for each frame, however the bytes were cut up on the
// way. A frame is valid only until f returns.
//
// Between frames, the OnData stops if reading has paused for any reason or the connection is
// closing. So a burst of small requests with large replies is answered only as fast as the peer
// reads. It also stops after at most 2 ms, and goes on when the loop's other connections have had
// a turn.
func Frames(split SplitFunc, f func(c *Conn, frame []byte) error) func(*Conn, *Buffer) error {
	return func(c *Conn, in *Buffer) error {
		for count := 1; ; count++ {
			frame, ok, err := split(in)
			if err != nil || !ok {
				return err
			}
			if err := f(c, frame); err != nil || in.Len() == 0 || !c.in.nextFrame(in, count) {
				return err
			}
		}
	}
}

// Lines is a SplitFunc for lines that end in "\n" or "\r\n", which it strips.
// [WithInputLimit] bounds an unfinished line.
func Lines(in *Buffer) (frame []byte, ok bool, err error) {
	frame, ok = in.Line()
	return frame, ok, nil
}

// LengthPrefixed returns a SplitFunc for frames that follow their length, a 4-byte big-endian
// number that does not count itself. A length above limit is [ErrInputLimit] at once. The
// length alone causes no allocation: memory grows only as the frame's bytes arrive. Frames of
// 16 MiB or more also need a higher [WithInputLimit].
func LengthPrefixed(limit int) SplitFunc {
	const prefix = 4
	return func(in *Buffer) ([]byte, bool, error) {
		header, ok := in.Peek(prefix)
		if !ok {
			return nil, false, nil
		}
		n := int64(binary.BigEndian.Uint32(header))
		if n > int64(limit) {
			return nil, false, fmt.Errorf("%w: a frame of %d bytes, over %d", ErrInputLimit, n, limit)
		}
		if n > int64(in.Len()-prefix) {
			return nil, false, nil
		}
		in.Discard(prefix)
		frame, _ := in.Next(int(n))
		return frame, true, nil
	}
}
