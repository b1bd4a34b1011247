package reactor

import (
	"bytes"
	"sync/atomic"
)

// This file is how an outbox refers to bytes that other outboxes refer to as well: a
// Group's messages, and the slices of WriteShared.

// A sharedBlock tracks the memory of such bytes. One account is charged for them, for as long
// as any outbox or feed keeps them alive. The garbage collector frees them.
type sharedBlock struct {
	// Fixed.
	size  int64
	payer *account
	start *byte // the first byte of a user's slice; otherwise nil
	kind  blockKind

	holders atomic.Int32 // the outboxes that keep it alive, and one more if any feed does
	logged  atomic.Int32 // how many entries of feeds refer to it
}

type blockKind uint8

const (
	blockOfOneMessage blockKind = iota // An outbox has it at most once.
	blockOfMessages                    // An outbox may need only some parts of it.
	blockOfUser                        // An outbox may have it many times.
)

// A blockKey identifies a slice that was passed to WriteShared.
type blockKey struct {
	start *byte
	size  int64
}

func (s *sharedBlock) retain() {
	if s.holders.Add(1) == 1 {
		s.payer.charge(s.size)
	}
}

func (s *sharedBlock) release() {
	if s.holders.Add(-1) > 0 {
		return
	}
	s.payer.charge(-s.size)
	if b, key := s.payer.budget, (blockKey{s.start, s.size}); s.kind == blockOfUser {
		b.mu.Lock()
		defer b.mu.Unlock()
		if s.holders.Load() == 0 && b.lent[key] == s {
			delete(b.lent, key)
			if len(b.lent) == 0 {
				b.lent = nil // A map never shrinks.
			}
		}
	}
}

// enterLog and leaveLog are retain and release for an entry of a feed.

func (s *sharedBlock) enterLog() {
	if s.logged.Add(1) == 1 {
		s.payer.inLogs.Add(s.size)
		s.retain()
	}
}

func (s *sharedBlock) leaveLog() {
	if s.logged.Add(-1) == 0 {
		s.release()
		s.payer.inLogs.Add(-s.size)
	}
}

// borrow returns the block for a user's slice, which the caller must release.
func (a *account) borrow(p []byte) *sharedBlock {
	b, key := a.budget, blockKey{&p[0], int64(len(p))}
	b.mu.Lock()
	defer b.mu.Unlock()
	s := b.lent[key]
	if s == nil {
		if b.lent == nil {
			b.lent = make(map[blockKey]*sharedBlock)
		}
		s = &sharedBlock{size: key.size, payer: a, start: key.start, kind: blockOfUser}
		b.lent[key] = s
	}
	s.retain()
	return s
}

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
	return s.block.kind == blockOfMessages && cap(s.buf) > len(s.buf) && &s.buf[:len(s.buf)+1][len(s.buf)] == &p[0]
}

// copyShortTail replaces a short shared segment at the end with a copy, which takes less
// memory. It is called before other bytes are appended, since that segment can then no longer
// grow.
func (o *outbox) copyShortTail() {
	if s := o.tail; s != nil && s.kind == segmentShared && len(s.bytes()) < smallestShared {
		p, grouped := s.bytes(), int(s.grouped)
		o.remove(s, false)
		o.copyIn(p)
		o.setGrouped(o.tail, int(o.tail.grouped)+grouped)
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

// pinShared counts the blocks of all that has been shared since the last call. It must be
// called before the connection's lock is released.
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
