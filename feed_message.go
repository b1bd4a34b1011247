package reactor

import (
	"bytes"
	"weak"
)

// This file defines what a feed holds: a Group's messages, the pages that store their bytes,
// and their audiences.

// A form selects one of the two encodings that a message can have. For a WebSocket, the variant
// is the compressed frame.
type form uint8

const (
	plainForm form = iota
	variantForm
	forms
)

// A message is one Write to a Group. It never changes.
type message struct {
	bytes  [forms][]byte // nil for a variant that it lacks
	blocks [forms]*sharedBlock
	to     *audience // nil if it is for every member
}

// entrySize is about the memory that a message takes in a feed, apart from its bytes.
const entrySize = 128

// newMessage returns a message whose memory is charged to a's budget. It needs the Group's mu.
func newMessage(contents *[forms]content, to *audience, a *account) *message {
	m := &message{to: to}
	for form, c := range contents {
		if c.page != nil {
			m.bytes[form], m.blocks[form] = c.bytes, c.page.blockFor(a)
		}
	}
	return m
}

// paidBy reports whether the message is charged to a's budget, and so can be used on a's loop
// too. A Group's members may belong to several Reactors, each of which counts its own memory.
func (m *message) paidBy(a *account) bool { return m.blocks[plainForm].payer.budget == a.budget }

// in returns the message in that form, or else in the plain one.
func (m *message) in(f form) ([]byte, *sharedBlock) {
	if m.blocks[f] == nil {
		f = plainForm
	}
	return m.bytes[f], m.blocks[f]
}

// weight is what the message adds to a backlog. Even a tiny one takes memory and time.
func (m *message) weight() int64 { return max(int64(len(m.bytes[plainForm])), 64, m.to.memory()) }

// retain counts the message as held by one of a's feeds, until release.
func (m *message) retain(a *account) {
	a.chargeLog(entrySize + m.to.memory())
	for _, block := range m.blocks {
		if block != nil {
			block.enterLog()
		}
	}
}

func (m *message) release(a *account) {
	for _, block := range m.blocks {
		if block != nil {
			block.leaveLog()
		}
	}
	a.chargeLog(-entrySize - m.to.memory())
}

// An audience is the members that a message of WriteIf is for.
type audience struct {
	askedAt uint64   // the group's count of joins when want was called for its members
	slots   []uint64 // a bit for each member's slot, set if the member gets the message
	size    int
	held    map[*member]*place // for members that joined later, for which want is called after the append
}

func newAudience(slots int, joins uint64) *audience {
	return &audience{askedAt: joins, slots: make([]uint64, slots/64+1)}
}

func (a *audience) add(m *member) {
	a.slots[m.slot/64] |= 1 << (m.slot % 64)
	a.size++
}

// has reports whether m gets the message. m must have joined before want was called.
func (a *audience) has(m *member) bool { return a.slots[m.slot/64]&(1<<(m.slot%64)) != 0 }

func (a *audience) memory() int64 {
	if a == nil {
		return 0
	}
	return int64(8 * len(a.slots))
}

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

// newContent copies a large message now, so that the Group's lock is not held for that.
func newContent(p []byte) content {
	c := content{bytes: p}
	if len(p) > largestPaged {
		c.storeAlone()
	}
	return c
}

func (c *content) storeAlone() {
	c.bytes = bytes.Clone(c.bytes)
	c.page = newPage(c.bytes[:len(c.bytes):len(c.bytes)], blockOfOneMessage)
}

// A pager fills one page after another. The Group's mu guards it.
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
