package reactor

import (
	"sync"
)

// An outbox is a connection's output, in order. The methods that only read or
// remove take a nil outbox for an empty one.
type outbox struct {
	head, tail *segment
	largest    *segment // where exceeds last found the largest write
	inMemory   int64
	inFiles    int64
	upkeep     int64 // of all the segments
	kept       int64 // the memory that it keeps alive, shared or not
	sparse     int64 // how much of that is in packs whose group skips members
	shared     int   // how many segments are
	nextChunk  int   // the least size of the next chunk
	account    *account
	reported   int64 // its share of account.queued
}

// An idle connection has no outbox.
var outboxPool = sync.Pool{New: func() any { return new(outbox) }}

func newOutbox(a *account) *outbox {
	o := outboxPool.Get().(*outbox)
	o.account = a
	return o
}

// recycle needs an outbox that is empty, and has reported so.
func (o *outbox) recycle() {
	o.account = nil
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

// ready reports whether there is something at the front that may leave.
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

func (o *outbox) keptAlive() int64 {
	if o == nil {
		return 0
	}
	return o.kept
}

// keepsMoreThanItUses reports whether most of that memory holds others' messages.
func (o *outbox) keepsMoreThanItUses() bool { return o != nil && o.sparse > 2*(o.inMemory+maxChunk) }

// expect says that writes of size bytes in all are coming, so that they take one chunk.
func (o *outbox) expect(size int) { o.nextChunk = size }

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

// share appends p, which is not empty and lies in block, without copying it.
func (o *outbox) share(p []byte, block *sharedBlock) {
	if o.extends(p) {
		return
	}
	s := sharedSegments.Get().(*segment)
	*s = segment{kind: segmentShared, buf: p, largest: len(p), block: block, keepsBlock: true}
	block.retain()
	if earlier := o.latelyIn(block); earlier != nil && earlier.keepsBlock {
		earlier.keepsBlock = false // The block lives until the last of them has left.
	} else {
		o.keep(block, block.size)
	}
	o.shared++
	o.push(s)
}

// keep counts n more bytes of block as kept alive, or fewer if n is negative.
func (o *outbox) keep(block *sharedBlock, n int64) {
	o.kept += n
	if block.pack != nil && block.pack.skipped {
		o.sparse += n
	}
}

// extends adds p to the last segment if it follows that in a pack, and reports
// whether it did.
func (o *outbox) extends(p []byte) bool {
	if o.empty() {
		return false
	}
	s := o.tail
	if s.kind != segmentShared || s.block.pack == nil || cap(s.buf) == len(s.buf) || &s.buf[:len(s.buf)+1][len(s.buf)] != &p[0] {
		return false
	}
	s.buf, s.largest = s.buf[:len(s.buf)+len(p)], max(s.largest, len(p))
	o.inMemory += int64(len(p))
	return true
}

// latelyIn returns the latest of the last few segments that lies in block, or nil.
func (o *outbox) latelyIn(block *sharedBlock) *segment {
	for s, n := o.tail, 0; s != nil && n < 4; s, n = s.prev, n+1 {
		if s.block == block {
			return s
		}
	}
	return nil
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

// passMarks lets go of the marks that have been reached.
func (o *outbox) passMarks() {
	for !o.empty() && o.head.kind == segmentMark {
		o.pop()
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
			n, finished = n-part, s.sent == len(s.buf)
		}
		if finished {
			o.pop()
		}
	}
}

func (o *outbox) pop() {
	s := o.head
	o.head = s.next
	if o.head == nil {
		o.tail = nil
	} else {
		o.head.prev = nil
	}
	o.release(s, true)
}

// truncate drops from and all behind it. It reports whether that lost anything
// other than replies.
func (o *outbox) truncate(from *segment) (lost bool) {
	o.tail = from.prev
	if o.tail == nil {
		o.head = nil
	} else {
		o.tail.next = nil
	}
	for from != nil {
		s := from
		from = s.next
		lost = lost || s.kind < segmentReply || s.kind == segmentFile
		if earlier := o.latelyIn(s.block); s.keepsBlock && earlier != nil && !earlier.keepsBlock {
			earlier.keepsBlock, s.keepsBlock = true, false // That one is now the last in the block.
		}
		o.release(s, false)
	}
	return lost
}

func (o *outbox) clear() {
	if !o.empty() {
		o.truncate(o.head)
	}
}

func (o *outbox) release(s *segment, sent bool) {
	s.next, s.prev = nil, nil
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
	o.charge(-s.memory())
	switch s.kind {
	case segmentShared:
		o.shared--
		if s.keepsBlock {
			o.keep(s.block, -s.block.size)
		}
		s.block.release()
		*s = segment{}
		sharedSegments.Put(s)
	case segmentChunk:
		s.recycle()
	case segmentReserved:
		s.kind = segmentDropped
	}
}

// exceeds reports whether more than limit bytes are in memory, not counting
// the largest write. So many small shared pieces that they take more count too.
func (o *outbox) exceeds(limit int) bool {
	if o == nil {
		return false
	}
	if o.shared > max(limit/64, 4096) {
		return true
	}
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
