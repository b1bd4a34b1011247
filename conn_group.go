package reactor

import (
	"cmp"
	"iter"
	"slices"
)

// This file is a connection's side of its groups. A message waits in a feed until the
// connection catches up, which moves the message to the outbox. The loop makes each member
// catch up soon. Any call that adds to the output or ends it also catches up first, which keeps
// group messages in order with the connection's own output.

// memberships are a connection's places in groups. Most connections have one at the most.
type memberships struct {
	first  *member
	others *otherMemberships // or nil
}

type otherMemberships struct {
	members []*member
	feedIDs []int32 // the IDs of those members' feeds, in one slice so that they are quick to scan
	index   map[*Group]int
	scanned uint64 // the feedSet's sequence when these members were last checked for messages
}

func connOf(m *member) *Conn { return m.ch.owner.(*Conn) }
func groupOf(f *feed) *Group { return f.group.(*Group) }

func (ms *memberships) len() int {
	switch {
	case ms == nil:
		return 0
	case ms.others == nil:
		return 1
	}
	return 1 + len(ms.others.members)
}

func (ms *memberships) find(g *Group) *member {
	if ms != nil && groupOf(ms.first.feed) == g {
		return ms.first
	}
	if ms.len() > 1 {
		if i, ok := ms.others.index[g]; ok {
			return ms.others.members[i]
		}
	}
	return nil
}

// with returns the memberships with m added.
func (ms *memberships) with(m *member) *memberships {
	if ms == nil {
		return &memberships{first: m}
	}
	if ms.others == nil {
		ms.others = &otherMemberships{index: make(map[*Group]int)}
	}
	o := ms.others
	o.index[groupOf(m.feed)] = len(o.members)
	o.members, o.feedIDs = append(o.members, m), append(o.feedIDs, m.feed.id)
	return ms
}

// without returns the memberships with m removed. The last membership takes m's place.
func (ms *memberships) without(m *member) *memberships {
	o := ms.others
	if o == nil {
		return nil
	}
	last := len(o.members) - 1
	if moved := o.members[last]; m == ms.first {
		ms.first = moved
		delete(o.index, groupOf(moved.feed))
	} else {
		i := o.index[groupOf(m.feed)]
		o.members[i], o.feedIDs[i], o.index[groupOf(moved.feed)] = moved, moved.feed.id, i
		delete(o.index, groupOf(m.feed))
	}
	if o.members[last], o.members, o.feedIDs = nil, o.members[:last], o.feedIDs[:last]; last == 0 {
		ms.others = nil
	}
	return ms
}

// preferVariant makes c receive a message's variant, when the message has one. Call it before c
// joins any group. It takes mu.
func (c *Conn) preferVariant() {
	c.mu.Lock()
	defer c.mu.Unlock()
	cfg := *c.cfg
	cfg.form = variantForm
	c.cfg = c.ch.loop.configs.share(&cfg)
}

// join adds c to g. latest is not nil for AddLatest. It takes mu.
func (c *Conn) join(g *Group, latest *[]place) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.stage == closed || c.groups.find(g) != nil {
		return
	}
	m := &member{ch: &c.ch, latest: latest}
	g.enrol(m)
	c.groups = c.groups.with(m)
}

// leave removes c from g, after queuing its unread messages. It takes mu.
func (c *Conn) leave(g *Group) {
	c.mu.Lock()
	defer c.unlock()
	m := c.groups.find(g)
	if m == nil {
		return
	}
	c.catchUp()
	g.dismiss(m)
	c.groups = c.groups.without(m)
	if m.latest != nil && len(*m.latest) > 0 { // Nothing can replace its last message now.
		last := (*m.latest)[0]
		c.outboxOf(last).makeFinal(last.segment)
		c.enforceOutputLimit(0)
	}
}

// leaveGroups removes a closed connection from all its groups.
func (c *Conn) leaveGroups() {
	for c.groups != nil {
		m := c.groups.first
		groupOf(m.feed).dismiss(m)
		c.groups = c.groups.without(m)
	}
}

// mayHaveUnread is false if there is certainly no message for c in any feed.
func (c *Conn) mayHaveUnread() bool { return c.groups != nil && !c.ch.loop.feeds.idle() }

// lookupCost is about how many feed IDs can be scanned in the time of one lookup in a map.
const lookupCost = 16

// unread appends a span for each group in which c has unread messages. The caller must then
// read those spans. unread scans either c's groups or the loop's non-empty feeds, whichever is
// quicker. It needs the feedSet's mu too.
func (c *Conn) unread(spans []span) []span {
	add := func(m *member) {
		if m != nil && m.position != m.feed.tail {
			spans = append(spans, m.unread())
		}
	}
	ms, feeds := c.groups, &c.ch.loop.feeds
	if ms.others != nil {
		if ms.others.scanned == feeds.sequence {
			return spans
		}
		ms.others.scanned = feeds.sequence
	}
	if waiting := int(feeds.waiting.Load()); waiting*lookupCost < ms.len() {
		for f := feeds.turn; waiting > 0; f, waiting = f.next, waiting-1 {
			add(ms.find(groupOf(f)))
		}
	} else if add(ms.first); ms.others != nil {
		for i, id := range ms.others.feedIDs {
			if feeds.inRing[id] {
				add(ms.others.members[i])
			}
		}
	}
	return spans
}

// catchUp moves c's unread messages to its outbox. Doing so can abort c, so check whether c is
// writable afterwards.
func (c *Conn) catchUp() {
	if c.mayHaveUnread() {
		c.takeMessages(false)
	}
}

// sendMessages is how the loop serves a member. It takes mu.
func (c *Conn) sendMessages() {
	c.mu.Lock()
	defer c.unlock()
	if c.mayHaveUnread() {
		c.takeMessages(true)
	}
}

func (c *Conn) takeMessages(sendNow bool) {
	feeds := &c.ch.loop.feeds
	feeds.mu.Lock()
	spans := c.unread(make([]span, 0, 4))
	for _, s := range spans {
		s.advance()
	}
	feeds.mu.Unlock()
	if len(spans) == 0 || !c.writable() {
		return
	}

	lastSize, hasLatest := 0, false
	for m, message := range inOrder(spans) {
		lastSize = cmp.Or(c.queueMessage(m, message), lastSize)
		hasLatest = hasLatest || m.latest != nil
	}

	// Try to send first, so that only output that the kernel refuses counts towards the limits.
	if sendNow {
		c.sendSome()
	}
	c.sendWhile(func() bool { return hasLatest || c.weight() > int64(c.cfg.highMark) })
	if hasLatest {
		for _, s := range spans {
			c.keepOnlyNewest(s.member)
		}
	}
	c.out.pinShared()
	if lastSize > 0 {
		c.enforceOutputLimit(lastSize)
	}
	c.recount()
}

// inOrder yields the messages of all the spans in the order in which they were appended. It
// merges the spans with a binary heap, and modifies them as it goes.
func inOrder(spans []span) iter.Seq2[*member, *message] {
	return func(yield func(*member, *message) bool) {
		slices.SortFunc(spans, func(a, b span) int { return cmp.Compare(a.first.sequence, b.first.sequence) })
		for heap := spans; len(heap) > 0 && yield(heap[0].member, heap[0].first.message); {
			if heap[0].first = heap[0].first.next; heap[0].first == heap[0].end {
				last := len(heap) - 1
				heap[0], heap[last] = heap[last], heap[0]
				heap = heap[:last]
			}
			siftDown(heap)
		}
	}
}

// siftDown restores a heap whose first span has changed.
func siftDown(heap []span) {
	for parent, child := 0, 1; child < len(heap); parent, child = child, 2*child+1 {
		if child+1 < len(heap) && heap[child+1].first.sequence < heap[child].first.sequence {
			child++
		}
		if heap[parent].first.sequence < heap[child].first.sequence {
			return
		}
		heap[parent], heap[child] = heap[child], heap[parent]
	}
}

// queueMessage adds a message to the outbox, if it is for m. It returns how many bytes it has
// added that count towards the output limit.
func (c *Conn) queueMessage(m *member, message *message) int {
	p, block := message.in(c.cfg.form)
	switch to := message.to; {
	case to != nil && to.held[m] != nil:
		*to.held[m] = c.placeOf(c.outbox().reserveForMessage())
	case to != nil && !to.has(m):
	case m.latest != nil:
		*m.latest = append(*m.latest, c.placeOf(c.outbox().shareReplaceable(p, block)))
	default:
		c.outbox().share(p, block)
		return len(p)
	}
	return 0
}

func (c *Conn) placeOf(s *segment) place { return place{s, c.transport.direct()} }

// outboxOf returns the outbox that a place is in. StartTLS moves all queued output to the wire.
func (c *Conn) outboxOf(p place) *outbox {
	if p.plain && !c.transport.direct() {
		return c.transport.wire()
	}
	return c.out
}

// keepOnlyNewest withdraws the messages of an AddLatest member that a newer one replaces.
func (c *Conn) keepOnlyNewest(m *member) {
	if m.latest == nil || len(*m.latest) == 0 {
		return
	}
	queued := *m.latest
	last := len(queued) - 1
	for _, p := range queued[:last] {
		c.outboxOf(p).withdraw(p.segment)
	}
	if *m.latest = append(queued[:0], queued[last]); cap(queued) > 8 {
		*m.latest = slices.Clone(*m.latest)
	}
}

// fillHeld fills the place that WriteIf reserved for a member that had just joined. An empty
// message cancels the place. It takes mu.
func (c *Conn) fillHeld(p *place, message []byte) {
	c.mu.Lock()
	defer c.unlock()
	if c.catchUp(); p.segment != nil { // Otherwise c has left, or its writing has ended.
		c.fillPlace(c.outboxOf(*p), p.segment, message)
		c.recount()
	}
}

// toleratedWaste returns how many bytes of pages c may keep alive without needing them. Even a
// member that gets every message of a group shares its first and last page with messages that
// it does not need.
func (c *Conn) toleratedWaste() int64 { return int64(min(max(c.groups.len(), 1), 16)) * 2 * pageSize }
