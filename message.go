package reactor

import (
	"errors"
	"sync"
	"unicode/utf8"
)

// A Message is what a program sends without regard to the protocol that carries it. A WebSocket
// sends it as one message, and a connection with no protocol sends Data as it is.
type Message struct {
	_    struct{} // Fields may be added.
	Data []byte
	Text bool // Data is UTF-8 text, which a browser gets as a string. Otherwise it is binary.
}

// AppendFrame appends m to b as one uncompressed WebSocket frame, which any client accepts. The
// frame can be kept in a history and passed to [Conn.Write] or [Conn.WriteShared], or be the
// reply of [Conn.Go]. Those calls, and not AppendFrame, check that text is UTF-8.
func (m Message) AppendFrame(b []byte) []byte { return appendFrame(b, m.opcode(), m.Data) }

func (m Message) opcode() opcode {
	if m.Text {
		return opText
	}
	return opBinary
}

var errNotUTF8 = errors.New("the text is not UTF-8")

func (m Message) check() error {
	if m.Text && !utf8.Valid(m.Data) {
		return errNotUTF8
	}
	return nil
}

// A form is one way to put a Message on the wire. Connections with the same form can share the bytes.
type form uint8

const (
	rawForm      form = iota // The connection has no protocol.
	frameForm                // It is a WebSocket.
	deflatedForm             // It is a WebSocket that has agreed to compression.
	forms
)

// A formSet has a bit for each form.
type formSet uint32

func (s formSet) has(f form) bool { return s&(1<<f) != 0 }

// encode appends the start of m's encoding to b. The rest is a part of m.Data, which a caller may
// not need to copy.
func (f form) encode(b []byte, m Message) (start, rest []byte) {
	switch {
	case f == rawForm:
		return b, m.Data
	case f == deflatedForm && len(m.Data) >= smallestCompressed:
		if frame, shrank := appendDeflated(b, m); shrank {
			return frame, nil
		}
	}
	return appendHeader(b, finalBit|byte(m.opcode()), len(m.Data)), m.Data
}

// checkRaw returns an error unless bufs, taken together, are whole units of the form. Anything
// less would corrupt the stream, because other writers' output can come between two writes.
func (f form) checkRaw(bufs ...[]byte) error {
	if f == rawForm {
		return nil
	}
	return checkFrames(bufs)
}

// A scratch is pooled space in which to encode messages.
type scratch struct{ buf []byte }

var scratches = sync.Pool{New: func() any { return new(scratch) }}

// largestPooled keeps one huge message from leaving a huge buffer in a pool.
const largestPooled = 2 << 20

func newScratch() *scratch { return scratches.Get().(*scratch) }

func (s *scratch) recycle() {
	if s != nil && cap(s.buf) <= largestPooled {
		s.buf = s.buf[:0]
		scratches.Put(s)
	}
}
