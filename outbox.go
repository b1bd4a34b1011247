package reactor

import (
	"math/bits"
	"sync"
)

// An outbox is a connection's output, in order. An empty one holds no memory.
type outbox struct {
	head, tail *segment
	largest    *segment // where exceeds last found the largest write
	inMemory   int64
	inFiles    int64
	upkeep     int64 // of all the segments
}

type segmentKind uint8

const (
	segmentChunk    segmentKind = iota // copied writes, in pooled storage
	segmentLarge                       // one write too large for a chunk
	segmentReply                       // what Go work produced
	segmentReserved                    // a reply's place; nothing behind it may leave
	segmentFile                        // a span of a file
	segmentMark                        // no bytes: someone waits for all before it
)

type segment struct {
	next    *segment
	kind    segmentKind
	upkeep  int32  // what it costs to hold, beyond its bytes
	buf     []byte // buf[sent:] is still to go
	sent    int
	largest int // the largest write that ends here
	file    *fileSpan
	left    func(sent bool) // if not nil, called as the segment leaves the outbox
}

// Upkeep counts towards congestion, or requests for empty replies or tiny files
// could pile up memory and descriptors.
const (
	replyUpkeep = 256
	fileUpkeep  = 8 << 10
)

type fileSpan struct {
	fd        int
	offset, n int64
}

func (s *segment) bytes() []byte { return s.buf[s.sent:] }

// holdsBytes reports whether s is one of the kinds that are sent from memory.
func (s *segment) holdsBytes() bool { return s != nil && s.kind <= segmentReply }

// Chunks come in powers of two, so that a short broadcast to many connections
// takes little memory and a long backlog takes few segments.
const (
	minChunk = 512
	maxChunk = 64 << 10
)

var chunkPools [8]sync.Pool

func chunkClass(size int) int { return bits.Len(uint(max(size, 1)-1) / minChunk) }

func newChunk(size int) *segment {
	class := chunkClass(size)
	if s, ok := chunkPools[class].Get().(*segment); ok {
		return s
	}
	return &segment{buf: make([]byte, 0, minChunk<<class)}
}

func (s *segment) recycle() {
	s.buf, s.sent, s.largest = s.buf[:0], 0, 0
	chunkPools[chunkClass(cap(s.buf))].Put(s)
}

func (o *outbox) empty() bool { return o.head == nil }
func (o *outbox) size() int64 { return o.inMemory + o.inFiles }

// write appends a copy of p, which is not empty.
func (o *outbox) write(p []byte) {
	if len(p) > maxChunk {
		o.push(&segment{kind: segmentLarge, buf: append([]byte(nil), p...), largest: len(p)})
		return
	}
	s, rest, grown := o.tail, p, 0
	if s != nil && s.kind == segmentChunk {
		n := min(len(p), cap(s.buf)-len(s.buf))
		s.buf, rest, grown = append(s.buf, p[:n]...), p[n:], min(2*cap(s.buf), maxChunk)
		o.inMemory += int64(n)
	}
	if len(rest) > 0 {
		s = newChunk(max(len(rest), grown))
		s.buf = append(s.buf, rest...)
		o.push(s)
	}
	s.largest = max(s.largest, len(p))
}

func (o *outbox) push(s *segment) {
	if o.tail == nil {
		o.head = s
	} else {
		o.tail.next = s
	}
	o.tail = s
	o.inMemory += int64(len(s.buf))
	if s.file != nil {
		s.upkeep = fileUpkeep
		o.inFiles, o.upkeep = o.inFiles+s.file.n, o.upkeep+fileUpkeep
	}
}

// fill puts p, which the outbox keeps, in a reserved place.
func (o *outbox) fill(s *segment, p []byte) {
	s.kind, s.buf, s.largest, s.upkeep = segmentReply, p, len(p), replyUpkeep
	if len(p) == 0 {
		s.kind = segmentMark
	}
	o.inMemory, o.upkeep = o.inMemory+int64(len(p)), o.upkeep+replyUpkeep
}

// front lets go of the marks that have been reached and returns the first
// segment, or nil if nothing can be sent now.
func (o *outbox) front() *segment {
	for o.head != nil && o.head.kind == segmentMark {
		o.pop()
	}
	if o.head == nil || o.head.kind == segmentReserved {
		return nil
	}
	return o.head
}

// gather appends the leading run of bytes to vec, as far as vec's capacity.
func (o *outbox) gather(vec [][]byte) (_ [][]byte, size int) {
	for s := o.head; s.holdsBytes() && len(vec) < cap(vec); s = s.next {
		vec = append(vec, s.bytes())
		size += len(s.bytes())
	}
	return vec, size
}

// consume drops n bytes that were sent from the front.
func (o *outbox) consume(n int) {
	for n > 0 {
		s, finished := o.head, false
		if f := s.file; f != nil {
			f.offset, f.n, o.inFiles = f.offset+int64(n), f.n-int64(n), o.inFiles-int64(n)
			n, finished = 0, f.n == 0
		} else {
			part := min(n, len(s.bytes()))
			s.sent, o.inMemory = s.sent+part, o.inMemory-int64(part)
			s.largest = min(s.largest, len(s.bytes()))
			n, finished = n-part, s.sent == len(s.buf)
		}
		if finished {
			o.pop()
		}
	}
}

func (o *outbox) pop() {
	s := o.head
	if o.head = s.next; o.head == nil {
		o.tail = nil
	}
	o.release(s, true)
}

// truncate drops from and all behind it. It reports whether that lost anything
// other than replies.
func (o *outbox) truncate(from *segment) (lost bool) {
	link := &o.head
	for o.tail = nil; *link != from; link = &o.tail.next {
		o.tail = *link
	}
	*link = nil
	for from != nil {
		s := from
		from = s.next
		lost = lost || s.kind == segmentChunk || s.kind == segmentLarge || s.kind == segmentFile
		o.release(s, false)
	}
	return lost
}

func (o *outbox) clear() { o.truncate(o.head) }

func (o *outbox) release(s *segment, sent bool) {
	s.next = nil
	o.inMemory, o.upkeep = o.inMemory-int64(len(s.bytes())), o.upkeep-int64(s.upkeep)
	if s.file != nil {
		o.inFiles -= s.file.n
	}
	if o.largest == s {
		o.largest = nil
	}
	if s.left != nil {
		s.left(sent)
	}
	if s.kind == segmentChunk {
		s.recycle()
	}
}

// exceeds reports whether more than limit bytes are in memory, not counting
// the largest write.
func (o *outbox) exceeds(limit int) bool {
	over := o.inMemory - int64(limit)
	if over <= 0 || o.largest != nil && int64(o.largest.largest) >= over {
		return false
	}
	o.largest = o.head
	for s := o.head; s != nil; s = s.next {
		if s.largest >= o.largest.largest {
			o.largest = s
		}
	}
	return int64(o.largest.largest) < over
}
