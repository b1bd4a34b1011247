package reactor

import (
	"bytes"
	"math"
	"math/bits"
	"sync"
)

// An outbox is a connection's queued output, in order. The methods that only read or remove
// treat a nil outbox as empty.
type outbox struct {
	head, tail  *segment
	largest     *segment // where exceeds last found the largest write
	inMemory    int64
	inFiles     int64
	upkeep      int64 // the sum of the segments' upkeep
	kept        int64 // the memory that it keeps alive, shared or not
	replaceable int64 // how much of inMemory is in replaceable messages
	grouped     int64 // how much of inMemory is from groups
	nextChunk   int   // the least size of the next chunk
	account     *account
	reported    int64 // its share of account.queued

	// These are about shared bytes.
	pins     map[*sharedBlock]int // the sum of segment.pinned, for each block that several segments may use
	waste    int64                // the bytes that it keeps alive in blocks of messages, but does not need
	unpinned *segment             // the first segment that pinShared has not counted, or nil
}

// Outboxes are pooled, so that an idle connection need not keep one.
var outboxPool = sync.Pool{New: func() any { return new(outbox) }}

func newOutbox(a *account) *outbox {
	o := outboxPool.Get().(*outbox)
	o.account = a
	return o
}

// recycle returns o to the pool. o must be empty, and report must have been called since it
// emptied.
func (o *outbox) recycle() {
	o.account, o.pins = nil, nil
	outboxPool.Put(o)
}

// report brings the account up to date.
func (o *outbox) report() {
	if o != nil && o.reported != o.size() {
		o.account.queued.Add(o.size() - o.reported)
		o.reported = o.size()
	}
}

func (o *outbox) empty() bool { return o == nil || o.head == nil }

// ready reports whether the first segment can be sent.
func (o *outbox) ready() bool { return !o.empty() && !o.head.reserved() }

func (o *outbox) size() int64 {
	if o == nil {
		return 0
	}
	return o.inMemory + o.inFiles
}

// weight is what the watermarks are compared with.
func (o *outbox) weight() int64 {
	if o == nil {
		return 0
	}
	return o.size() + o.upkeep
}

// ownWeight is weight without the messages of groups.
func (o *outbox) ownWeight() int64 {
	if o == nil {
		return 0
	}
	return o.weight() - o.grouped
}

// setGrouped says that n of s's bytes are from groups, or all of them if there are fewer.
func (o *outbox) setGrouped(s *segment, n int) {
	n = min(n, len(s.bytes()), math.MaxInt32)
	o.grouped, s.grouped = o.grouped+int64(n)-int64(s.grouped), int32(n)
}

func (o *outbox) keptAlive() int64 {
	if o == nil {
		return 0
	}
	return o.kept
}

// expect says that writes of size bytes in all are coming, so that they take one chunk.
func (o *outbox) expect(size int) { o.nextChunk = size }

// write appends a copy of p, which is not empty.
func (o *outbox) write(p []byte) {
	o.copyShortTail()
	o.copyIn(p, false)
}

// copyIn appends a copy of p. grouped says that p is a message of a group.
func (o *outbox) copyIn(p []byte, grouped bool) {
	if len(p) > maxChunk {
		o.push(&segment{kind: segmentLarge, buf: append([]byte(nil), p...), largest: len(p)})
		if grouped {
			o.setGrouped(o.tail, len(p))
		}
		return
	}
	s, rest, grown := o.tail, p, 0
	if s != nil && s.kind == segmentChunk {
		n := min(len(p), cap(s.buf)-len(s.buf))
		s.buf, rest, grown = append(s.buf, p[:n]...), p[n:], min(2*cap(s.buf), maxChunk)
		if o.inMemory += int64(n); grouped {
			o.setGrouped(s, int(s.grouped)+n)
		}
	}
	if len(rest) > 0 {
		s, o.nextChunk = newChunk(max(len(rest), grown, o.nextChunk)), 0
		s.buf = append(s.buf, rest...)
		if o.push(s); grouped {
			o.setGrouped(s, len(rest))
		}
	}
	s.largest = max(s.largest, len(p))
}

// topUp copies p into the last chunk if it fits there, and reports whether it did.
func (o *outbox) topUp(p []byte) bool {
	if o.empty() || o.tail.kind != segmentChunk || cap(o.tail.buf)-len(o.tail.buf) < len(p) {
		return false
	}
	s := o.tail
	s.buf, s.largest = append(s.buf, p...), max(s.largest, len(p))
	o.inMemory += int64(len(p))
	return true
}

// writeAhead is write, but puts p before the first reserved place, if there is one. It returns how
// many bytes are ahead of p.
func (o *outbox) writeAhead(p []byte) (ahead int64) {
	place := o.head
	for ; place != nil && !place.reserved(); place = place.next {
		ahead += int64(len(place.bytes()))
	}
	if place == nil {
		o.write(p)
		return ahead
	}
	tail := o.tail // The list is cut before the place, and joined again afterwards.
	if o.tail = place.prev; o.tail == nil {
		o.head = nil
	}
	o.copyIn(p, false)
	o.tail.next, place.prev, o.tail = place, o.tail, tail
	return ahead
}

// endWrite says that the last size bytes were one write.
func (o *outbox) endWrite(size int) { o.tail.largest = max(o.tail.largest, size) }

func (o *outbox) charge(n int64) {
	if n != 0 {
		o.kept += n
		o.account.charge(n)
	}
}

func (o *outbox) push(s *segment) {
	if o.tail == nil {
		o.head = s
	} else {
		o.tail.next = s
	}
	s.prev, o.tail = o.tail, s
	o.inMemory += int64(len(s.buf))
	o.charge(s.memory())
	if s.file != nil {
		s.upkeep = fileUpkeep
		o.inFiles, o.upkeep = o.inFiles+s.file.n, o.upkeep+fileUpkeep
	}
}

// reserve appends a place for a reply.
func (o *outbox) reserve() *segment {
	s := &segment{kind: segmentReserved}
	o.push(s)
	return s
}

// moveTo gives all the segments to an empty outbox of the same account.
func (o *outbox) moveTo(to *outbox) {
	if o != nil {
		o.pinShared()
		*to, *o = *o, *to
	}
}

// fill puts p, which the outbox keeps, in a reserved place.
func (o *outbox) fill(s *segment, p []byte) {
	s.kind, s.buf, s.largest, s.upkeep = segmentReply, p, len(p), replyUpkeep
	if len(p) == 0 {
		s.kind, s.buf = segmentMark, nil
	}
	o.charge(s.memory())
	o.inMemory, o.upkeep = o.inMemory+int64(len(p)), o.upkeep+replyUpkeep
}

// passMarks removes the marks at the front, which wakes the goroutines that wait for them.
func (o *outbox) passMarks() {
	for !o.empty() && o.head.kind == segmentMark {
		o.remove(o.head, true)
	}
}

// copyFront appends the leading run of bytes to p, as far as p's capacity.
func (o *outbox) copyFront(p []byte) []byte {
	for s := o.head; s.holdsBytes() && len(p) < cap(p); s = s.next {
		p = append(p, s.bytes()[:min(len(s.bytes()), cap(p)-len(p))]...)
	}
	return p
}

// gather appends the leading run of bytes to vec, as far as vec's capacity. It also stops when one
// system call would take a large part of a turn.
func (o *outbox) gather(vec [][]byte) (_ [][]byte, size int) {
	for s := o.head; s.holdsBytes() && len(vec) < cap(vec) && size < sendBudget/2; s = s.next {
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
			o.setGrouped(s, int(s.grouped))
			if s.kind == segmentReplaceable {
				o.replaceable -= int64(part)
			}
			n, finished = n-part, s.sent == len(s.buf)
		}
		if finished {
			o.remove(s, true)
		}
	}
}

// truncate drops the segment from, and all later segments. It reports whether that lost
// anything other than replies.
func (o *outbox) truncate(from *segment) (lost bool) {
	for from != nil {
		s := from
		from = s.next
		lost = lost || s.kind < segmentReply || s.kind == segmentFile
		o.remove(s, false)
	}
	return lost
}

func (o *outbox) clear() {
	if !o.empty() {
		o.truncate(o.head)
	}
}

func (o *outbox) unlink(s *segment) {
	if s.prev == nil {
		o.head = s.next
	} else {
		s.prev.next = s.next
	}
	if s.next == nil {
		o.tail = s.prev
	} else {
		s.next.prev = s.prev
	}
	if o.unpinned == s {
		o.unpinned = s.next
	}
	if o.largest == s {
		o.largest = nil
	}
	s.next, s.prev = nil, nil
}

// remove takes out a segment that has been sent, or never will be.
func (o *outbox) remove(s *segment, sent bool) {
	o.unlink(s)
	o.inMemory, o.upkeep = o.inMemory-int64(len(s.bytes())), o.upkeep-int64(s.upkeep)
	if s.file != nil {
		o.inFiles -= s.file.n
	}
	if s.left != nil {
		s.left(sent)
	}
	o.charge(-s.memory())
	o.setPinned(s, 0)
	o.setGrouped(s, 0)
	switch s.kind {
	case segmentReplaceable:
		o.replaceable -= int64(len(s.bytes()))
		*s = segment{kind: segmentDropped}
	case segmentShared:
		*s = segment{}
		sharedSegments.Put(s)
	case segmentChunk:
		s.recycle()
	case segmentReserved:
		s.kind = segmentDropped
	}
}

// exceeds reports whether more than limit bytes are in memory, not counting the largest write or
// replaceable messages.
func (o *outbox) exceeds(limit int64) bool {
	if o == nil {
		return false
	}
	over := o.inMemory - o.replaceable - limit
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

// Chunks come in powers of two, so that a short broadcast to many connections takes little memory
// and a long backlog takes few segments.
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

// Several outboxes can refer to the same bytes: a Group's messages, and the slices of WriteShared.
// Each outbox counts the blocks that it keeps alive.

// smallestShared is about the overhead of a shared segment, so a smaller piece is cheaper to
// copy.
const smallestShared = 256

// share appends p, which is not empty and lies in block, without copying it. The block
// is not counted until pinShared, so bytes that are sent at once touch no counter that
// other loops use.
func (o *outbox) share(p []byte, block *sharedBlock) {
	if s := o.tail; s != nil && s.kind == segmentShared && s.block == block && s.adjoins(p) {
		s.buf, s.largest = s.buf[:len(s.buf)+len(p)], max(s.largest, len(p))
		o.inMemory += int64(len(p))
	} else {
		o.copyShortTail()
		s = sharedSegments.Get().(*segment)
		*s = segment{kind: segmentShared, buf: p, largest: len(p), block: block}
		o.push(s)
	}
	if block.kind != blockOfUser {
		o.setGrouped(o.tail, len(o.tail.buf))
	}
	if o.unpinned == nil {
		o.unpinned = o.tail
	}
}

// adjoins reports whether p comes right after s in a block of messages.
func (s *segment) adjoins(p []byte) bool {
	return s.block.kind == blockOfMessages && follows(p, s.buf)
}

// follows reports whether p, which is not empty, begins where run ends in the same array.
func follows(p, run []byte) bool { return cap(run) > len(run) && &run[:len(run)+1][len(run)] == &p[0] }

// copyShortTail replaces a short shared segment at the end with a copy, which takes less
// memory. It is called before other bytes are appended, since that segment can then no longer
// grow.
func (o *outbox) copyShortTail() {
	if s := o.tail; s != nil && s.kind == segmentShared && len(s.bytes()) < smallestShared {
		p, grouped := s.bytes(), s.grouped > 0
		o.remove(s, false)
		o.copyIn(p, grouped)
	}
}

// shareReplaceable is share for a message that may be withdrawn.
func (o *outbox) shareReplaceable(p []byte, block *sharedBlock) *segment {
	o.copyShortTail()
	s := &segment{kind: segmentReplaceable, buf: p, block: block}
	o.push(s)
	o.replaceable += int64(len(p))
	o.setGrouped(s, len(p))
	if o.unpinned == nil {
		o.unpinned = s
	}
	return s
}

// latestBurst is how much of a burst may be sent as one piece to a member of AddLatest. A piece
// that has been begun must be finished, so this also bounds how stale the member's messages are.
const latestBurst = 16 << 10

// extendReplaceable adds p to s, and reports whether it could.
func (o *outbox) extendReplaceable(s *segment, p []byte, block *sharedBlock) bool {
	if o == nil || s != o.tail || s.pinned != 0 || s.block != block || len(s.buf)+len(p) > latestBurst || !s.adjoins(p) {
		return false
	}
	s.buf = s.buf[:len(s.buf)+len(p)]
	o.inMemory, o.replaceable = o.inMemory+int64(len(p)), o.replaceable+int64(len(p))
	o.setGrouped(s, len(s.buf))
	return true
}

// keepEnd withdraws all but the last n bytes of a replaceable segment, unless some have been sent.
func (o *outbox) keepEnd(s *segment, n int) {
	if stale := len(s.buf) - n; s.kind == segmentReplaceable && s.sent == 0 && stale > 0 {
		s.buf = s.buf[stale:]
		o.inMemory, o.replaceable = o.inMemory-int64(stale), o.replaceable-int64(stale)
		o.setGrouped(s, n)
	}
}

// withdraw removes a replaceable message, unless some of it has been sent.
func (o *outbox) withdraw(s *segment) {
	if s.kind != segmentReplaceable || s.sent > 0 {
		return
	}
	before, after := s.prev, s.next
	o.remove(s, false)
	// Without this, each small write between two such messages would keep a chunk of its own.
	if before != nil && after != nil && before.kind == segmentChunk && after.kind == segmentChunk && len(after.buf) <= cap(before.buf)-len(before.buf) {
		before.buf, before.largest = append(before.buf, after.buf...), max(before.largest, after.largest)
		o.inMemory += int64(len(after.buf))
		o.setGrouped(before, int(before.grouped+after.grouped))
		o.remove(after, false)
	}
}

// makeFinal turns a replaceable message into an ordinary one, which counts towards the limit.
func (o *outbox) makeFinal(s *segment) {
	if s.kind == segmentReplaceable {
		s.kind, s.largest = segmentShared, len(s.bytes())
		o.replaceable -= int64(len(s.bytes()))
	}
}

// pinShared counts the blocks of all that has been shared since the last call. Until then
// the memory limit does not see them.
func (o *outbox) pinShared() {
	if o == nil {
		return
	}
	for ; o.unpinned != nil; o.unpinned = o.unpinned.next {
		if s := o.unpinned; s.block != nil && s.block.kind == blockOfMessages {
			o.setPinned(s, len(s.buf))
		} else if s.block != nil {
			o.setPinned(s, 1)
		}
	}
}

// setPinned changes s.pinned. The outbox holds a block while the sum of that field over
// its segments in the block is not zero.
func (o *outbox) setPinned(s *segment, pinned int) {
	block, change := s.block, pinned-int(s.pinned)
	if change == 0 {
		return
	}
	before := int(s.pinned)
	s.pinned = int32(pinned)
	if block.kind != blockOfOneMessage {
		if o.pins == nil {
			o.pins = make(map[*sharedBlock]int)
		}
		before = o.pins[block]
		if o.pins[block] = before + change; before+change == 0 {
			delete(o.pins, block)
		}
	}
	var keptMore int64
	if before == 0 {
		keptMore = block.size
		block.retain()
	} else if before+change == 0 {
		keptMore = -block.size
		block.release()
	}
	o.kept += keptMore
	if block.kind == blockOfMessages {
		o.waste += keptMore - int64(change)
	}
}

// copySparse releases the blocks of which the outbox uses less than half, by copying the parts
// that it uses. It does so only when the unused bytes far exceed the queued bytes.
func (o *outbox) copySparse(tolerated int64) {
	if o.waste <= 2*o.inMemory+tolerated {
		return
	}
	for s := o.tail; s != nil && o.waste > o.inMemory; s = s.prev {
		if block := s.block; block != nil && block.kind == blockOfMessages && 2*int64(o.pins[block]) < block.size {
			o.setPinned(s, 0)
			s.block, s.buf = nil, bytes.Clone(s.buf)
			o.charge(int64(cap(s.buf)))
		}
	}
}

// fairShare returns about how much memory the outbox accounts for, if each shared byte
// is divided among all that keep it alive.
func (o *outbox) fairShare() (share int64) {
	if o == nil {
		return 0
	}
	for s := o.head; s != nil; s = s.next {
		if share += s.memory(); s.block != nil {
			share += int64(len(s.buf)) / int64(max(s.block.holders.Load(), 1))
		}
	}
	return share
}
