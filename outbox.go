package reactor

import (
	"math"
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
	o.copyIn(p)
}

func (o *outbox) copyIn(p []byte) {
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
		s, o.nextChunk = newChunk(max(len(rest), grown, o.nextChunk)), 0
		s.buf = append(s.buf, rest...)
		o.push(s)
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
	o.copyIn(p)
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

// exceeds reports whether more than limit bytes are in memory, not counting
// the largest write or replaceable messages.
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
