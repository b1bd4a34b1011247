package reactor

import (
	"cmp"
	"iter"
	"slices"
)

// The rest of this file is a connection's side of its feeds. A message waits in a feed until the
// connection takes it into its outbox. The loop makes each member do that soon. So does any call that
// adds to the output or ends it, which keeps group messages in order with the connection's own.

// otherGroups are a connection's places in groups, apart from connOutput.member. Most connections are in
// one group at the most.
type otherGroups struct {
	members []*member
	feedIDs []int32 // the IDs of those members' feeds, in one slice so that they are quick to scan
	index   map[*Group]int
	scanned uint64 // the feedSet's sequence when these members were last checked for messages
}

func (o *otherGroups) all() []*member {
	if o == nil {
		return nil
	}
	return o.members
}

func (o *otherGroups) add(m *member) {
	o.index[m.feed.group] = len(o.members)
	o.members, o.feedIDs = append(o.members, m), append(o.feedIDs, m.feed.id)
}

// remove puts the last member in m's place.
func (o *otherGroups) remove(m *member) {
	i, last := o.index[m.feed.group], len(o.members)-1
	moved := o.members[last]
	o.members[i], o.feedIDs[i], o.index[moved.feed.group] = moved, moved.feed.id, i
	delete(o.index, m.feed.group)
	o.members[last], o.members, o.feedIDs = nil, o.members[:last], o.feedIDs[:last]
}

// otherGroups returns nil unless c is in several groups.
func (o *connOutput) otherGroups() *otherGroups {
	c := o.conn()
	if c.extras == nil {
		return nil
	}
	return c.extras.groups
}

// memberOf returns c's place in g, or nil.
func (o *connOutput) memberOf(g *Group) *member {
	if o.member != nil && o.member.feed.group == g {
		return o.member
	}
	if others := o.otherGroups(); others != nil {
		if i, ok := others.index[g]; ok {
			return others.members[i]
		}
	}
	return nil
}

// dropMembership takes c out of a group.
func (o *connOutput) dropMembership(m *member) {
	m.feed.group.dismiss(m)
	others := o.otherGroups()
	if others == nil {
		o.member = nil
		return
	}
	if m == o.member {
		o.member = others.members[len(others.members)-1]
		m = o.member
	}
	if others.remove(m); len(others.members) == 0 {
		o.conn().extras.groups = nil
	}
}

// tellGroups counts c among its groups' congested members, or takes it off that count.
func (o *connOutput) tellGroups(delta int32) {
	if o.member != nil {
		o.member.feed.group.congested[o.member.form].Add(delta)
	}
	for _, m := range o.otherGroups().all() {
		m.feed.group.congested[m.form].Add(delta)
	}
}

// mayHaveUnread is false if there is certainly no message for c in any feed.
func (o *connOutput) mayHaveUnread() bool { return o.member != nil && !o.conn().ch.loop.feeds.idle() }

// lookupCost is about how many feed IDs can be scanned in the time of one lookup in a map.
const lookupCost = 16

// unread appends a span for each group in which c has unread messages. It scans either c's groups or the loop's non-empty feeds, whichever is
// quicker. It needs the feedSet's mu too.
func (o *connOutput) unread(spans []span) []span {
	add := func(m *member) {
		if m != nil && m.position != m.feed.tail {
			spans = append(spans, m.unread())
		}
	}
	others, feeds := o.otherGroups(), &o.conn().ch.loop.feeds
	if others == nil {
		add(o.member)
		return spans
	}
	if others.scanned == feeds.sequence {
		return spans
	}
	if waiting := int(feeds.waiting.Load()); waiting*lookupCost <= len(others.members) {
		for f := feeds.turn; waiting > 0; f, waiting = f.next, waiting-1 {
			add(o.memberOf(f.group))
		}
		return spans
	}
	add(o.member)
	for i, id := range others.feedIDs {
		if feeds.inRing[id] {
			add(others.members[i])
		}
	}
	return spans
}

// unreadSize returns how many bytes of its groups' messages c has yet to take.
func (o *connOutput) unreadSize() (size int64) {
	c := o.conn()
	if !o.mayHaveUnread() || !c.writable() {
		return 0
	}
	feeds := &c.ch.loop.feeds
	feeds.mu.Lock()
	spans := o.unread(nil)
	feeds.mu.Unlock()
	for m, message := range inOrder(spans) {
		if e := message.encodingFor(m); e != nil {
			size += int64(len(e.bytes))
		}
	}
	return size
}

// sendMessages is how the loop serves a member. It takes mu.
func (o *connOutput) sendMessages() {
	c := o.conn()
	c.mu.Lock()
	defer c.unlock()
	if o.mayHaveUnread() {
		o.takeMessages(true)
	}
}

func (o *connOutput) takeMessages(sendNow bool) {
	c := o.conn()
	feeds := &c.ch.loop.feeds
	feeds.mu.Lock()
	spans := o.unread(make([]span, 0, 4))
	for _, s := range spans {
		s.advance()
	}
	if others := o.otherGroups(); others != nil {
		others.scanned = feeds.sequence
	}
	feeds.mu.Unlock()
	if len(spans) == 0 || !c.writable() {
		return
	}

	lastSize, hasLatest := 0, false
	for m, message := range inOrder(spans) {
		lastSize = cmp.Or(o.queueMessage(m, message), lastSize)
		hasLatest = hasLatest || m.latest != nil
	}

	// Try to send first, so that only output that the kernel refuses counts towards the limits.
	if sendNow {
		o.send()
	}
	o.sendWhile(func() bool { return hasLatest || o.weight() > int64(c.cfg.highMark) })
	if hasLatest {
		for _, s := range spans {
			o.keepOnlyNewest(s.member)
		}
	}
	if lastSize > 0 {
		o.enforceLimit(lastSize)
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
func (o *connOutput) queueMessage(m *member, message *message) int {
	c := o.conn()
	switch e := message.encodingFor(m); {
	case e == nil:
	case m.form.masks() && m.latest != nil:
		own := m.form.seal(e.bytes)
		*m.latest = append(*m.latest, place{o.outbox().shareReplaceable(own, nil), len(own), c.transport.direct()})
	case m.form.masks():
		own := m.form.seal(e.bytes)
		o.outbox().write(own)
		return len(own)
	case m.latest != nil:
		queued := *m.latest
		if last := len(queued) - 1; last >= 0 && o.box.extendReplaceable(queued[last].segment, e.bytes, e.block) {
			queued[last].newest = len(e.bytes)
		} else {
			*m.latest = append(queued, place{o.outbox().shareReplaceable(e.bytes, e.block), len(e.bytes), c.transport.direct()})
		}
	default:
		o.outbox().share(e.bytes, e.block)
		return len(e.bytes)
	}
	return 0
}

// outboxOf returns the outbox that a place is in. StartTLS moves all queued output to the wire.
func (o *connOutput) outboxOf(p place) *outbox {
	c := o.conn()
	if p.plain && !c.transport.direct() {
		return c.transport.wire()
	}
	return o.box
}

// keepOnlyNewest withdraws the messages of an AddLatest member that a newer one replaces.
func (o *connOutput) keepOnlyNewest(m *member) {
	if m.latest == nil || len(*m.latest) == 0 {
		return
	}
	queued := *m.latest
	last := len(queued) - 1
	for _, p := range queued[:last] {
		o.outboxOf(p).withdraw(p.segment)
	}
	o.outboxOf(queued[last]).keepEnd(queued[last].segment, queued[last].newest)
	if *m.latest = append(queued[:0], queued[last]); cap(queued) > 8 {
		*m.latest = slices.Clone(*m.latest)
	}
}

// toleratedWaste returns how many bytes of pages c may keep alive without needing them. Even a
// member that gets every message of a group shares its first and last page with messages that
// it does not need.
func (o *connOutput) toleratedWaste() int64 {
	return int64(min(1+len(o.otherGroups().all()), 16)) * 2 * pageSize
}
