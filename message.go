package reactor

import (
	"bytes"
	"errors"
	"slices"
	"sync"
	"unicode/utf8"
	"weak"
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

// A Group encodes a Message once for each form, as a draft, and stores the bytes in pages. Its
// feeds then hold a message, which refers to those bytes and names its audience.

// A message is one Write to a Group. It never changes.
type message struct {
	encoding          // the first of a list
	to       audience // nil if it is for every member
	weight   int64    // what it adds to a backlog
}

// An encoding is a message in one form.
type encoding struct {
	form  form
	bytes []byte
	block *sharedBlock
	next  *encoding
}

// entrySize is about the memory that a message takes in a feed, apart from its bytes.
const entrySize = 128

// leastWeight is the least that a message counts for, since even a tiny one takes memory and time.
const leastWeight = 64

// newMessage returns a message whose memory is charged to a's budget, or nil if it is empty in
// every form. It needs the Group's mu.
func newMessage(contents *[forms]content, to audience, a *account) (m *message) {
	for f := range forms {
		c := &contents[f]
		if c.page == nil {
			continue
		}
		if e := (encoding{form: f, bytes: c.bytes, block: c.page.blockFor(a)}); m == nil {
			m = &message{encoding: e, to: to, weight: max(leastWeight, to.memory())}
		} else {
			e.next = m.next
			m.next = new(e)
		}
		m.weight = max(m.weight, int64(len(c.bytes)))
	}
	return m
}

// paidBy reports whether the message is charged to a's budget, and so can be used on a's loop
// too. A Group's members may belong to several Reactors, each of which counts its own memory.
func (m *message) paidBy(a *account) bool { return m.block.payer.budget == a.budget }

// encodingFor returns what a member is to be sent, or nil.
func (m *message) encodingFor(member *member) *encoding {
	if m.to != nil && !m.to.has(member) {
		return nil
	}
	e := &m.encoding
	for e != nil && e.form != member.form {
		e = e.next
	}
	return e
}

// retain counts the message as held by one of a's feeds, until release.
func (m *message) retain(a *account) {
	a.chargeLog(entrySize + m.to.memory())
	for e := &m.encoding; e != nil; e = e.next {
		e.block.enterLog()
	}
}

func (m *message) release(a *account) {
	for e := &m.encoding; e != nil; e = e.next {
		e.block.leaveLog()
	}
	a.chargeLog(-entrySize - m.to.memory())
}

// An audience is the members that a message of WriteIf is for.
type audience []uint64 // a bit for each member's slot, set if the member gets the message

func (a audience) has(m *member) bool {
	return int(m.slot/64) < len(a) && a[m.slot/64]&(1<<(m.slot%64)) != 0
}

func (a audience) flip(m *member) { a[m.slot/64] ^= 1 << (m.slot % 64) }

func (a audience) memory() int64 { return int64(8 * len(a)) }

// A page holds the bytes of one message, or of many end to end, so that one segment of an
// outbox can refer to a whole burst.
type page struct {
	buf    []byte
	block  sharedBlock    // for the first budget that has members
	others []*sharedBlock // for any other budgets
}

func newPage(buf []byte, kind blockKind) *page {
	return &page{buf: buf, block: sharedBlock{size: int64(cap(buf)) + pageOverhead, kind: kind}}
}

func (p *page) blockFor(a *account) *sharedBlock {
	if p.block.payer == nil {
		p.block.payer = a
	}
	if p.block.payer.budget == a.budget {
		return &p.block
	}
	for _, block := range p.others {
		if block.payer.budget == a.budget {
			return block
		}
	}
	p.others = append(p.others, &sharedBlock{size: p.block.size, kind: p.block.kind, payer: a})
	return p.others[len(p.others)-1]
}

// A content is one form of a message on its way into the log. Until it has a page, its bytes
// are still the publisher's slice.
type content struct {
	bytes []byte
	page  *page
}

const (
	pageSize     = 64 << 10
	firstPage    = 4 << 10
	pageOverhead = 96 // the memory of the page itself
	largestPaged = pageSize / 4
	fewestPaged  = 4 // For fewer recipients, making pages costs more than it saves.
)

// A draft is a message on its way into the log, in each of the forms that have been prepared.
type draft struct {
	message  Message
	raw      bool // The message's Data is to be sent as it is, in every form.
	prepared formSet
	contents [forms]content
	scratch  *scratch // nil until it is needed
}

// prepare encodes the message in the forms that it lacks, or returns the error of a form that
// refuses it. It also copies a large message, so that the Group's lock is not held for that.
func (d *draft) prepare(wanted formSet) error {
	var large content
	for f := range forms {
		if !wanted.has(f) || d.prepared.has(f) {
			continue
		}
		c := &d.contents[f]
		if c.bytes = d.message.Data; d.raw {
			if err := f.checkRaw(c.bytes); err != nil {
				return err
			}
		} else if f != rawForm {
			c.bytes = d.encode(f)
		}
		if len(c.bytes) > largestPaged {
			if !bytes.Equal(c.bytes, large.bytes) {
				large = content{bytes: c.bytes}
				large.storeAlone()
			}
			*c = large
		}
	}
	d.prepared |= wanted
	return nil
}

func (d *draft) encode(f form) []byte {
	if d.scratch == nil {
		d.scratch = newScratch()
	}
	before := len(d.scratch.buf)
	start, rest := f.encode(d.scratch.buf, d.message)
	d.scratch.buf = append(start, rest...)
	return d.scratch.buf[before:]
}

// size is what the message costs the members that pay most for it, or the publisher.
func (d *draft) size() int {
	size := len(d.message.Data)
	if d.prepared.has(eventForm) { // Each line of text takes seven more bytes.
		size = max(size, len(d.contents[eventForm].bytes))
	}
	return size
}

func (c *content) storeAlone() {
	c.bytes = bytes.Clone(c.bytes)
	c.page = newPage(c.bytes[:len(c.bytes):len(c.bytes)], blockOfOneMessage)
}

// A pager fills one page after another with one form of a group's messages, so that a member's
// backlog is a few long runs of bytes. The Group's mu guards it.
type pager struct {
	current weak.Pointer[page] // The pointer is weak, so that an idle group keeps no memory.
}

// store gives c a page, unless it is empty or has one.
func (pg *pager) store(c *content, recipients int) {
	size := len(c.bytes)
	if size == 0 || c.page != nil {
		return
	}
	if recipients < fewestPaged {
		c.storeAlone()
		return
	}
	p := pg.current.Value()
	if p == nil || cap(p.buf)-len(p.buf) < size {
		// Each page is larger than the last only while the last is still in use. So many groups
		// with one message each take little memory. A page is never larger than a copy for each
		// recipient would be.
		room := firstPage
		if p != nil && p.block.holders.Load() > 0 {
			room = min(4*cap(p.buf), pageSize)
		}
		p = newPage(make([]byte, 0, max(size, min(room, size*min(recipients, pageSize)))), blockOfMessages)
		pg.current = weak.Make(p)
	}
	p.buf = append(p.buf, c.bytes...)
	c.bytes, c.page = p.buf[len(p.buf)-size:], p
}
