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

// otherGroups are a connection's places in groups, apart from Conn.member. Most connections are in
// one group at the most.
type otherGroups struct {
	members []*member
	feedIDs []int32 // the IDs of those members' feeds, in one slice so that they are quick to scan
	index   map[*Group]int
	scanned uint64 // the feedSet's sequence when these members were last checked for messages
}

func connOf(m *member) *Conn { return m.ch.owner.(*Conn) }
func groupOf(f *feed) *Group { return f.group.(*Group) }

func (o *otherGroups) all() []*member {
	if o == nil {
		return nil
	}
	return o.members
}

func (o *otherGroups) add(m *member) {
	o.index[groupOf(m.feed)] = len(o.members)
	o.members, o.feedIDs = append(o.members, m), append(o.feedIDs, m.feed.id)
}

// remove puts the last member in m's place.
func (o *otherGroups) remove(m *member) {
	i, last := o.index[groupOf(m.feed)], len(o.members)-1
	moved := o.members[last]
	o.members[i], o.feedIDs[i], o.index[groupOf(moved.feed)] = moved, moved.feed.id, i
	delete(o.index, groupOf(m.feed))
	o.members[last], o.members, o.feedIDs = nil, o.members[:last], o.feedIDs[:last]
}

// otherGroups returns nil unless c is in several groups.
func (c *Conn) otherGroups() *otherGroups {
	if c.extras == nil {
		return nil
	}
	return c.extras.groups
}

// memberOf returns c's place in g, or nil.
func (c *Conn) memberOf(g *Group) *member {
	if c.member != nil && groupOf(c.member.feed) == g {
		return c.member
	}
	if o := c.otherGroups(); o != nil {
		if i, ok := o.index[g]; ok {
			return o.members[i]
		}
	}
	return nil
}

// join adds c to g. latest is not nil for AddLatest. It takes mu.
func (c *Conn) join(g *Group, latest *[]place) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.stage == closed || c.memberOf(g) != nil {
		return
	}
	if latest != nil && !c.cfg.unsentChosen && c.stage < aborted {
		cfg := *c.cfg
		cfg.unsentLimit = latestBurst
		c.configure(&cfg)
	}
	m := &member{ch: &c.ch, latest: latest, form: c.form()}
	if g.enrol(m); c.member == nil {
		c.member = m
		return
	}
	if c.otherGroups() == nil {
		c.ensureExtras().groups = &otherGroups{index: make(map[*Group]int)}
	}
	c.extras.groups.add(m)
}

// leave removes c from g, after queuing its unread messages. It takes mu.
func (c *Conn) leave(g *Group) {
	c.mu.Lock()
	defer c.unlock()
	m := c.memberOf(g)
	if m == nil {
		return
	}
	c.admit()
	c.dropMembership(m)
	if m.latest != nil && len(*m.latest) > 0 { // Nothing can replace its last message now.
		last := (*m.latest)[0]
		c.outboxOf(last).makeFinal(last.segment)
		c.enforceOutputLimit(0)
	}
}

// dropMembership takes c out of a group.
func (c *Conn) dropMembership(m *member) {
	groupOf(m.feed).dismiss(m)
	o := c.otherGroups()
	if o == nil {
		c.member = nil
		return
	}
	if m == c.member {
		c.member = o.members[len(o.members)-1]
		m = c.member
	}
	if o.remove(m); len(o.members) == 0 {
		c.extras.groups = nil
	}
}

// tellGroups counts c among its groups' congested members, or takes it off that count.
func (c *Conn) tellGroups(delta int32) {
	if c.member != nil {
		groupOf(c.member.feed).congested[c.member.form].Add(delta)
	}
	for _, m := range c.otherGroups().all() {
		groupOf(m.feed).congested[m.form].Add(delta)
	}
}

// mayHaveUnread is false if there is certainly no message for c in any feed.
func (c *Conn) mayHaveUnread() bool { return c.member != nil && !c.ch.loop.feeds.idle() }

// lookupCost is about how many feed IDs can be scanned in the time of one lookup in a map.
const lookupCost = 16

// unread appends a span for each group in which c has unread messages. It scans either c's groups or the loop's non-empty feeds, whichever is
// quicker. It needs the feedSet's mu too.
func (c *Conn) unread(spans []span) []span {
	add := func(m *member) {
		if m != nil && m.position != m.feed.tail {
			spans = append(spans, m.unread())
		}
	}
	o, feeds := c.otherGroups(), &c.ch.loop.feeds
	if o == nil {
		add(c.member)
		return spans
	}
	if o.scanned == feeds.sequence {
		return spans
	}
	if waiting := int(feeds.waiting.Load()); waiting*lookupCost <= len(o.members) {
		for f := feeds.turn; waiting > 0; f, waiting = f.next, waiting-1 {
			add(c.memberOf(groupOf(f)))
		}
		return spans
	}
	add(c.member)
	for i, id := range o.feedIDs {
		if feeds.inRing[id] {
			add(o.members[i])
		}
	}
	return spans
}

// unreadSize returns how many bytes of its groups' messages c has yet to take.
func (c *Conn) unreadSize() (size int64) {
	if !c.mayHaveUnread() || !c.writable() {
		return 0
	}
	feeds := &c.ch.loop.feeds
	feeds.mu.Lock()
	spans := c.unread(nil)
	feeds.mu.Unlock()
	for m, message := range inOrder(spans) {
		if e := message.encodingFor(m); e != nil {
			size += int64(len(e.bytes))
		}
	}
	return size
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
	if o := c.otherGroups(); o != nil {
		o.scanned = feeds.sequence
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
		c.send()
	}
	c.sendWhile(func() bool { return hasLatest || c.weight() > int64(c.cfg.highMark) })
	if hasLatest {
		for _, s := range spans {
			c.keepOnlyNewest(s.member)
		}
	}
	if lastSize > 0 {
		c.enforceOutputLimit(lastSize)
	}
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
	switch e := message.encodingFor(m); {
	case e == nil:
	case m.form.masks() && m.latest != nil:
		own := m.form.seal(e.bytes)
		*m.latest = append(*m.latest, place{c.outbox().shareReplaceable(own, nil), len(own), c.transport.direct()})
	case m.form.masks():
		own := m.form.seal(e.bytes)
		c.outbox().write(own)
		return len(own)
	case m.latest != nil:
		queued := *m.latest
		if last := len(queued) - 1; last >= 0 && c.out.extendReplaceable(queued[last].segment, e.bytes, e.block) {
			queued[last].newest = len(e.bytes)
		} else {
			*m.latest = append(queued, place{c.outbox().shareReplaceable(e.bytes, e.block), len(e.bytes), c.transport.direct()})
		}
	default:
		c.outbox().share(e.bytes, e.block)
		return len(e.bytes)
	}
	return 0
}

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
	c.outboxOf(queued[last]).keepEnd(queued[last].segment, queued[last].newest)
	if *m.latest = append(queued[:0], queued[last]); cap(queued) > 8 {
		*m.latest = slices.Clone(*m.latest)
	}
}

// toleratedWaste returns how many bytes of pages c may keep alive without needing them. Even a
// member that gets every message of a group shares its first and last page with messages that
// it does not need.
func (c *Conn) toleratedWaste() int64 {
	return int64(min(1+len(c.otherGroups().all()), 16)) * 2 * pageSize
}
