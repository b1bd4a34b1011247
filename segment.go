package reactor

import (
	"math/bits"
	"sync"
)

type segmentKind uint8

const (
	segmentChunk       segmentKind = iota // copied writes, in pooled storage
	segmentLarge                          // one write too large for a chunk
	segmentShared                         // bytes that other outboxes refer to as well
	segmentReplaceable                    // messages that a newer one may replace
	segmentReply                          // what Go work produced
	segmentReserved                       // a reply's place; no later output is sent until it is filled
	segmentFile                           // a span of a file
	segmentMark                           // no bytes: a goroutine waits until all earlier output is sent
	segmentDropped                        // a place or a replaceable message that is no longer in the outbox
)

// A segment is one piece of an outbox.
type segment struct {
	next, prev *segment
	kind       segmentKind
	pinned     int32  // how many bytes of its block are counted as used; for a whole block, 1
	grouped    int32  // how many of the bytes still to go are from groups
	upkeep     int32  // what it costs to hold, beyond its bytes
	buf        []byte // buf[sent:] is still to go
	sent       int
	largest    int          // the largest write that ends here
	block      *sharedBlock // what buf lies in, or nil if buf is its own
	file       *fileSpan
	left       func(sent bool) // if not nil, called as the segment leaves the outbox
}

// A place refers to a replaceable segment, which the connection may later withdraw.
type place struct {
	segment *segment
	newest  int  // the size of its last message
	plain   bool // It came before any StartTLS.
}

// Upkeep is a fixed cost for each reply or file, which counts towards congestion. Without it,
// requests for empty replies or tiny files could pile up memory and descriptors.
const (
	replyUpkeep = 256
	fileUpkeep  = 8 << 10
)

// segmentSize is the memory that a segment itself takes.
const segmentSize = 96

// memory returns what s takes that is not shared.
func (s *segment) memory() int64 {
	switch {
	case s.block != nil:
		return segmentSize
	case s.holdsBytes():
		return segmentSize + int64(cap(s.buf))
	}
	return 0
}

var sharedSegments = sync.Pool{New: func() any { return new(segment) }}

type fileSpan struct {
	fd        int
	offset, n int64
	refused   bool // The kernel cannot send this file itself, so it is copied.
}

func (s *segment) bytes() []byte { return s.buf[s.sent:] }

func (s *segment) reserved() bool { return s.kind == segmentReserved }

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
