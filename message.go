package reactor

import (
	"errors"
	"slices"
	"sync"
	"unicode/utf8"
)

// A Message is what a program sends without regard to the protocol that carries it. A WebSocket
// sends it as one message, and a connection with no protocol sends Data as it is.
//
// An event stream sends it as one event. Text comes out of a browser's EventSource as it went in,
// except that CR and CRLF become LF. Binary data is sent in base64, as the type "binary" unless Event
// names another.
type Message struct {
	_    struct{} // Fields may be added.
	Data []byte
	Text bool // Data is UTF-8 text, which a browser gets as a string. Otherwise it is binary.

	// These are for event streams, and a WebSocket ignores them. A CR, LF or NUL in either is an
	// error for an event stream, and for any Group.
	ID    string // A browser that reconnects sends the last one back, in the header Last-Event-ID.
	Event string // the event's type, if it is not "message"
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
	rawForm            form = iota // The connection has no protocol.
	frameForm                      // It is a WebSocket.
	deflatedForm                   // It is a WebSocket that has agreed to compression.
	maskedForm                     // It is the client's end of a WebSocket.
	maskedDeflatedForm             // It is such a client, and has agreed to compression.
	eventForm                      // It is an event stream.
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
	case f == eventForm:
		return appendEvent(b, m), nil
	case (f == deflatedForm || f == maskedDeflatedForm) && len(m.Data) >= smallestCompressed:
		if frame, shrank := appendDeflated(b, m); shrank {
			return frame, nil
		}
	}
	return appendHeader(b, finalBit|byte(m.opcode()), len(m.Data)), m.Data
}

// checkRaw returns an error unless bufs, taken together, are whole units of the form. Anything
// less would corrupt the stream, because other writers' output can come between two writes.
func (f form) checkRaw(bufs ...[]byte) error {
	switch {
	case f == rawForm:
		return nil
	case f == eventForm:
		return checkEvents(bufs)
	case f.masks() && slices.ContainsFunc(bufs, func(p []byte) bool { return len(p) > 0 }):
		return errors.New("a WebSocket client masks each frame, and so takes only WriteMessage")
	}
	return checkFrames(bufs)
}

// masks reports whether each connection of the form needs its own copy of an encoding.
func (f form) masks() bool { return f == maskedForm || f == maskedDeflatedForm }

// seal returns the bytes that one connection sends for an encoding.
func (f form) seal(encoded []byte) []byte {
	if f.masks() {
		return appendMasked(nil, encoded)
	}
	return encoded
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
