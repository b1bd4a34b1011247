package reactor

import (
	"encoding/binary"
	"fmt"
)

// A SplitFunc consumes the next frame from in and returns it, or returns false
// if in does not hold a whole one yet. An error closes the connection.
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
