package reactor

import (
	"bytes"
	"io"
	"math"
	"slices"
)

// headroom is the space a Buffer keeps in front of its bytes for Prepend. It is more than the 8
// bytes that Prepend promises, so that copies are aligned.
const headroom = 32

// A Buffer is a queue of bytes in one contiguous slice. The zero value is ready to use. It is the
// one type here that is not safe for concurrent use.
//
// A slice that a method returns is a view, not a copy. It is valid until bytes are next added
// to the Buffer. If the Buffer was passed to a callback, the slice also becomes invalid when
// that callback returns.
//
// Lengths often come from the wire, so no argument makes Peek, Next or Discard
// panic.
type Buffer struct {
	//	| consumed | unread | available |
	//	0          r     len(buf)    cap(buf)
	buf      []byte
	r        int
	scanned  int // buf[r:scanned] holds no newline
	promised int // Grow was asked for room up to this index.
}

// Len returns the number of unread bytes.
func (b *Buffer) Len() int { return len(b.buf) - b.r }

// Cap returns the size of the Buffer's storage, which never shrinks.
func (b *Buffer) Cap() int { return cap(b.buf) }

// Available returns how many bytes can be written without moving the unread bytes or growing
// the storage.
func (b *Buffer) Available() int { return cap(b.buf) - len(b.buf) }

// AvailableBuffer returns an empty slice of capacity Available, to append to and pass to the next
// Write.
func (b *Buffer) AvailableBuffer() []byte { return b.buf[len(b.buf):] }

// Bytes returns the unread bytes without consuming them.
func (b *Buffer) Bytes() []byte { return b.buf[b.r:len(b.buf):len(b.buf)] }

// String returns a copy of the unread bytes, or "<nil>" for a nil Buffer.
func (b *Buffer) String() string {
	if b == nil {
		return "<nil>"
	}
	return string(b.buf[b.r:])
}

// Reset empties the Buffer and keeps its storage.
func (b *Buffer) Reset() {
	b.r = min(headroom, cap(b.buf))
	b.buf = b.buf[:b.r]
	b.scanned, b.promised = 0, 0
}

// Grow makes room for n more bytes. It panics if n is negative or too large to allocate, so do
// not pass it a length from the wire. If OnData calls Grow on its input, the connection keeps
// that room for later input, up to the input limit.
func (b *Buffer) Grow(n int) {
	if n < 0 {
		panic("reactor.Buffer.Grow: negative count")
	}
	if n > b.Available() {
		b.makeRoom(n)
	}
	b.promised = max(b.promised, len(b.buf)+n)
}

// room returns how many more bytes Grow was asked to make room for.
func (b *Buffer) room() int { return max(0, b.promised-len(b.buf)) }

func (b *Buffer) makeRoom(n int) {
	unread := b.Len()
	if n > math.MaxInt-headroom-unread {
		panic(bytes.ErrTooLarge)
	}
	// The unread bytes move to the front only if at least as many were consumed, which keeps
	// the cost O(1) for each byte. They also move only if that frees plenty of room, which
	// keeps moves rare. Otherwise the storage grows.
	need, to := headroom+unread+n, b.buf
	if need > cap(to) || unread > 0 && (need > cap(to)/2 || unread > b.r-headroom) {
		to = slices.Grow([]byte(nil), max(need, 2*cap(to), 64))
	}
	b.moveTo(to, headroom)
}

// moveTo replaces the storage with the slice to, with the unread bytes at index at.
func (b *Buffer) moveTo(to []byte, at int) {
	room := b.room()
	to = append(to[:at], b.buf[b.r:]...)
	b.buf, b.r, b.scanned, b.promised = to, at, at+max(0, b.scanned-b.r), len(to)+room
}

// Write appends p. The error is always nil.
func (b *Buffer) Write(p []byte) (int, error) {
	if len(p) > b.Available() {
		b.makeRoom(len(p))
	}
	w := len(b.buf)
	b.buf = b.buf[:w+len(p)]
	return copy(b.buf[w:], p), nil
}

// WriteString appends s. The error is always nil.
func (b *Buffer) WriteString(s string) (int, error) {
	if len(s) > b.Available() {
		b.makeRoom(len(s))
	}
	w := len(b.buf)
	b.buf = b.buf[:w+len(s)]
	return copy(b.buf[w:], s), nil
}

// WriteByte appends c. The error is always nil.
func (b *Buffer) WriteByte(c byte) error {
	if len(b.buf) == cap(b.buf) {
		b.makeRoom(1)
	}
	b.buf = append(b.buf, c)
	return nil
}

// Prepend puts p in front of the unread bytes, for example a header that holds their length. Up
// to 8 bytes fit without moving anything.
func (b *Buffer) Prepend(p []byte) {
	if len(p) > b.r {
		at := headroom + len(p)
		b.moveTo(make([]byte, 0, max(at+b.Len(), cap(b.buf))), at)
	}
	b.r -= len(p)
	copy(b.buf[b.r:], p)
	b.scanned = 0
}

// Read consumes up to len(p) bytes into p. An empty Buffer gives io.EOF, unless p is empty too.
func (b *Buffer) Read(p []byte) (int, error) {
	if b.r == len(b.buf) && len(p) > 0 {
		return 0, io.EOF
	}
	n := copy(p, b.buf[b.r:])
	b.r += n
	return n, nil
}

// ReadByte consumes one byte. An empty Buffer gives io.EOF.
func (b *Buffer) ReadByte() (byte, error) {
	if b.r >= len(b.buf) {
		return 0, io.EOF
	}
	c := b.buf[b.r]
	b.r++
	return c, nil
}

// Peek returns the next n bytes without consuming them, or false if there are fewer or n is negative.
func (b *Buffer) Peek(n int) ([]byte, bool) {
	unread := b.buf[b.r:]
	if uint(n) > uint(len(unread)) {
		return nil, false
	}
	return unread[:n:n], true
}

// Next consumes and returns the next n bytes. If there are fewer, or n is negative, it consumes
// nothing and returns false.
func (b *Buffer) Next(n int) ([]byte, bool) {
	p, ok := b.Peek(n)
	b.r += len(p)
	return p, ok
}

// Discard consumes up to n bytes and returns how many that was.
func (b *Buffer) Discard(n int) int {
	n = max(0, min(n, b.Len()))
	b.r += n
	return n
}

// cut removes the unread bytes between two offsets, by moving those behind them.
func (b *Buffer) cut(from, to int) {
	if from < to {
		b.buf = append(b.buf[:b.r+from], b.buf[b.r+to:]...)
		b.scanned, b.promised = 0, b.promised-(to-from)
	}
}

// Line consumes the next whole line and returns it without its "\n" or "\r\n". If there is none yet
// it consumes nothing and returns false; the next call searches only the bytes added since.
func (b *Buffer) Line() ([]byte, bool) {
	line, ok := b.PeekLine()
	if ok {
		b.r = b.scanned + 1
	}
	return line, ok
}

// PeekLine is Line without consuming.
func (b *Buffer) PeekLine() ([]byte, bool) {
	from := max(b.r, b.scanned)
	i := bytes.IndexByte(b.buf[from:], '\n')
	if i < 0 {
		b.scanned = len(b.buf)
		return nil, false
	}
	end := from + i
	b.scanned = end
	if end > b.r && b.buf[end-1] == '\r' {
		end--
	}
	return b.buf[b.r:end:end], true
}

// ReadFrom appends everything up to r's EOF, which it does not report as an error, and returns the
// number of bytes read.
func (b *Buffer) ReadFrom(r io.Reader) (int64, error) {
	var total int64
	for {
		if b.Available() < bytes.MinRead {
			b.makeRoom(bytes.MinRead)
		}
		n, err := r.Read(b.buf[len(b.buf):cap(b.buf)])
		if n < 0 {
			panic("reactor.Buffer.ReadFrom: negative count from Read")
		}
		b.buf = b.buf[:len(b.buf)+n]
		total += int64(n)
		if err == io.EOF {
			return total, nil
		}
		if err != nil {
			return total, err
		}
	}
}

// WriteTo passes the unread bytes to w in one Write and consumes those that w took. in.WriteTo(c)
// is an echo.
func (b *Buffer) WriteTo(w io.Writer) (int64, error) {
	p := b.Bytes()
	if len(p) == 0 {
		return 0, nil
	}
	n, err := w.Write(p)
	if n < 0 || n > len(p) {
		panic("reactor.Buffer.WriteTo: invalid count from Write")
	}
	b.Discard(n)
	if err == nil && n < len(p) {
		err = io.ErrShortWrite
	}
	return int64(n), err
}
