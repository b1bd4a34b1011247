package reactor

import (
	"cmp"
	"iter"
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

// This file takes a broadcast from a Group to its members. A publisher appends a message to one feed
// on each loop. Each loop then serves its own members, which take the message into their outboxes.

// A feed is the log of one Group's messages for the members on one loop:
//
//	head                              tail
//	[message] -> [message] -> [message] -> [empty]
//	    ^                         ^           ^
//	 member                    member      members that have read everything
//
// Each entry counts the members that will read it next. The head is dropped when its count is
// zero. A filled entry never changes, so members read the log with no lock held.
type feed struct {
	// Fixed.
	loop  *Loop
	group *Group
	id    int32 // a small number that no other feed of the loop has now

	backlog atomic.Int64 // the weight of the messages; written under the feedSet's mu

	// Guarded by the feedSet's mu. The Group's mu is also held to change members.
	head, tail *entry
	members    []*member
	cursor     int   // the index of the next member to serve
	prev, next *feed // in the feedSet's ring, while there are messages
}

// An entry is a place in a feed.
type entry struct {
	// Set once, when a message is appended.
	message  *message
	next     *entry
	sequence uint64 // the message's place among those of all the loop's feeds

	// Guarded by the feedSet's mu.
	readers int
	reached chan struct{} // if not nil, closed when this entry becomes the head
}

// A member is one connection's place in one Group.
type member struct {
	// Fixed.
	c      *Conn
	feed   *feed
	latest *[]place // for AddLatest, its messages in the outbox, which the Conn's mu guards; or nil
	slot   int32    // a small number that no other member of the group has now
	form   form

	standing standing // Guarded by the Conn's mu.
	left     bool     // Guarded by the Group's mu.

	// Guarded by the feedSet's mu.
	index    int32  // in feed.members
	position *entry // the first entry that the member has not read
}

// A feedSet is the feeds of one loop that have messages. They take turns in a ring.
type feedSet struct {
	waiting atomic.Int32 // how many feeds are in the ring; written under mu

	assisting sync.Mutex // held by the one goroutine that helps the loop to send

	// The holder of mu takes no other lock, and makes no system call.
	mu       sync.Mutex
	turn     *feed // the next to be served, or nil
	sequence uint64
	inRing   []bool // for each feed's id
	freeIDs  []int32
}

const (
	behindBacklog = 256 << 10 // Past this, Group.Behind is true.
	assistBacklog = 1 << 20   // Past this, publishers do some of the loop's sending.
	fullBacklog   = 4 << 20   // Past this, which no goroutine reaches alone, the members' large messages wait.
)

func newFeed(l *Loop, group *Group) *feed {
	s, empty := &l.feeds, new(entry)
	f := &feed{loop: l, group: group, head: empty, tail: empty}
	s.mu.Lock()
	defer s.mu.Unlock()
	if last := len(s.freeIDs) - 1; last >= 0 {
		f.id, s.freeIDs = s.freeIDs[last], s.freeIDs[:last]
	} else {
		f.id, s.inRing = int32(len(s.inRing)), append(s.inRing, false)
	}
	return f
}

// behind is Group.Behind for one feed. It becomes true before a publisher has to assist the
// loop, whether for the backlog or for the memory limit.
func (f *feed) behind() bool {
	backlog := f.backlog.Load()
	return backlog > behindBacklog || backlog > 0 && f.loop.account.budget.logsAreLarge()
}

// add gives m a position after the last message.
func (f *feed) add(m *member) {
	f.loop.feeds.mu.Lock()
	defer f.loop.feeds.mu.Unlock()
	m.feed, m.index, m.position = f, int32(len(f.members)), f.tail
	f.members = append(f.members, m)
	f.tail.readers++
}

// remove ends m's membership. A feed that has lost its last member is not used again.
func (f *feed) remove(m *member) {
	f.loop.feeds.mu.Lock()
	defer f.loop.feeds.mu.Unlock()
	last := len(f.members) - 1
	moved := f.members[last]
	f.members[m.index], moved.index = moved, m.index
	f.members[last], f.members = nil, f.members[:last]
	if last < cap(f.members)/4 {
		f.members = append([]*member(nil), f.members...)
	}
	m.position.readers--
	m.position = nil // An entry keeps all later ones alive.
	f.trim()
	if last == 0 {
		f.loop.feeds.freeIDs = append(f.loop.feeds.freeIDs, f.id)
	}
}

// An appended describes the work that a publisher must do for a feed after it has released its
// locks.
type appended struct {
	feed    *feed
	wake    bool // The loop had nothing to send.
	members int
	assists int // how many of the members the publisher is to serve
}

func (f *feed) append(m *message) appended {
	s, empty := &f.loop.feeds, new(entry)
	m.retain(&f.loop.account)
	s.mu.Lock()
	defer s.mu.Unlock()
	done := appended{feed: f, wake: s.turn == nil, members: len(f.members)}
	if f.head == f.tail {
		s.insert(f)
	}
	s.sequence++
	f.tail.message, f.tail.sequence, f.tail.next, f.tail = m, s.sequence, empty, empty
	// This number of assists has two properties. Publishers serve every member before they have
	// written another two thirds of the backlog, so the backlog shrinks. And no publisher does
	// much more than twice the sending that its own message causes.
	weight := m.weight
	if backlog := f.backlog.Add(weight); backlog-weight > assistBacklog {
		done.assists = 1 + int(2*int64(done.members)*weight/backlog)
	}
	return done
}

func (a appended) wakeLoop() {
	if l := a.feed.loop; a.wake {
		l.mu.Lock()
		l.wake()
		l.mu.Unlock()
	}
}

// whenServed returns a channel that is closed when every member has read the present
// messages, or nil if there are none.
func (f *feed) whenServed() <-chan struct{} {
	f.loop.feeds.mu.Lock()
	defer f.loop.feeds.mu.Unlock()
	if f.head == f.tail {
		return nil
	}
	if f.tail.reached == nil {
		f.tail.reached = make(chan struct{})
	}
	return f.tail.reached
}

// A span is the entries that a member has yet to read: from first, up to but not including end.
type span struct {
	member     *member
	first, end *entry
}

// unread returns the entries that m has yet to read. It needs the feedSet's mu.
func (m *member) unread() span { return span{m, m.position, m.feed.tail} }

// advance moves a member's position past a span. It needs the feedSet's mu.
func (s span) advance() {
	s.first.readers--
	s.end.readers++
	s.member.position = s.end
	s.member.feed.trim()
}

// trim drops the messages that every member has read. It needs the feedSet's mu.
func (f *feed) trim() {
	for f.head != f.tail && f.head.readers == 0 {
		f.backlog.Add(-f.head.message.weight)
		f.head.message.release(&f.loop.account)
		if f.head = f.head.next; f.head.reached != nil {
			close(f.head.reached)
		}
		if f.head == f.tail {
			f.loop.feeds.delete(f)
		}
	}
}

// insert adds f to the ring, behind all the other feeds. It needs mu, as delete does.
func (s *feedSet) insert(f *feed) {
	if s.turn == nil {
		s.turn, f.prev = f, f
	}
	f.next, f.prev = s.turn, s.turn.prev
	f.prev.next, f.next.prev = f, f
	s.inRing[f.id] = true
	s.waiting.Add(1)
}

func (s *feedSet) delete(f *feed) {
	f.prev.next, f.next.prev = f.next, f.prev
	if s.waiting.Add(-1) == 0 {
		s.turn = nil
	} else if s.turn == f {
		s.turn = f.next
	}
	f.prev, f.next, s.inRing[f.id] = nil, nil, false
}

// idle reports whether every member on the loop has read all its messages.
func (s *feedSet) idle() bool { return s.waiting.Load() == 0 }

// pick fills conns with the next members of one feed that have unread messages. If that is nil, the feeds take
// turns, so that a small group does not wait for a large one.
func (s *feedSet) pick(conns []*Conn, only *feed) []*Conn {
	s.mu.Lock()
	defer s.mu.Unlock()
	for looks, size := 0, int64(0); len(conns) < cap(conns) && size < bytesAtOnce && s.turn != nil; looks++ {
		f := only
		if f == nil {
			f, s.turn = s.turn, s.turn.next
		}
		if f.head == f.tail || len(conns) > 0 && looks >= 4*cap(conns) {
			break
		}
		if f.cursor >= len(f.members) {
			f.cursor = 0
		}
		m := f.members[f.cursor]
		if slices.Contains(conns, m.c) {
			break
		}
		if f.cursor++; m.position != f.tail { // One is found in the end, because the head has a reader.
			conns, size = append(conns, m.c), size+f.backlog.Load()
		}
	}
	return conns
}

// A system call evicts the loop's own code and data from the processor's caches. So a loop picks this
// many members at once, and encrypts for them all before it sends to any (benchmark: wss).
const membersAtOnce, bytesAtOnce = 32, 256 << 10

// serveMembers sends to the next few members of the loop's feeds.
func (l *Loop) serveMembers() {
	picked := l.feeds.pick(make([]*Conn, 0, membersAtOnce), nil)
	for _, c := range picked { // These loads miss the cache together, and not one after another.
		l.warmth += c.created
		c.Congested()
	}
	unsent := picked[:0]
	for _, c := range picked {
		if !c.out.serveMessages() {
			unsent = append(unsent, c)
		}
	}
	for _, c := range unsent {
		c.out.flush()
	}
}

// A message waits in a feed until a member's connection takes it into its outbox. The loop makes
// each member do that soon. So does any call that adds to the output or ends it, which keeps group
// messages in order with the connection's own.

// otherGroups are a connection's places in groups, apart from connOutput.member. Most connections
// are in one group at the most.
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

// inFullGroup reports whether any of c's groups is full.
func (o *connOutput) inFullGroup() bool {
	full := func(m *member) bool { return m.feed.group.isFull(m.c.clock()) }
	return o.member != nil && (full(o.member) || slices.ContainsFunc(o.otherGroups().all(), full))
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

// readingLately is how recently the kernel must have taken output for a member to count as reading.
const readingLately = 2 * time.Second

func (o *connOutput) standing() standing {
	switch c := o.conn(); {
	case !c.writable():
		return finishing
	case !c.Congested():
		return keepingUp
	case o.weight() > int64(c.cfg.outputLimit)/4 && (c.watchdog == nil || c.clock() < after(c.watchdog.lastSent, readingLately)):
		return endangered
	}
	return lagging
}

// tellGroups brings the census of c's groups up to date.
func (o *connOutput) tellGroups() {
	before, now := o.member.standing, o.standing()
	if now == before {
		return
	}
	tell := func(m *member) {
		m.standing = now
		m.feed.group.census[now].Add(+1)
		m.feed.group.census[before].Add(-1)
	}
	tell(o.member)
	for _, m := range o.otherGroups().all() {
		tell(m)
	}
}

// mayHaveUnread is false if there is certainly no message for c in any feed.
func (o *connOutput) mayHaveUnread() bool { return o.member != nil && !o.conn().ch.loop.feeds.idle() }

// lookupCost is about how many feed IDs can be scanned in the time of one lookup in a map.
const lookupCost = 16

// unread appends a span for each group in which c has unread messages. It scans either c's groups
// or the loop's non-empty feeds, whichever is quicker. It needs the feedSet's mu too.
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

// serveMessages takes in c's unread messages. Unless it has sent them all, flush must follow.
// It takes mu.
func (o *connOutput) serveMessages() (done bool) {
	c := o.conn()
	c.mu.Lock()
	defer c.mu.Unlock()
	spans := o.takeUnread(make([]span, 0, 4))
	if len(spans) == 1 && o.box == nil && c.stage == established && c.canSend() && c.pipe() == nil {
		if run, block := spans[0].asOneRun(); run != nil {
			return o.bypass(run, block)
		}
	}
	o.queueSpans(spans)
	o.prepareSend()
	return false
}

// asOneRun returns a span's messages if they lie end to end and are not many, and otherwise nil.
func (s span) asOneRun() (run []byte, block *sharedBlock) {
	if s.member.latest != nil || s.member.form.masks() {
		return nil, nil
	}
	for at := s.first; at != s.end; at = at.next {
		switch e := at.message.encodingFor(s.member); {
		case e == nil:
		case len(run)+len(e.bytes) > largestPaged:
			return nil, nil
		case run == nil:
			run, block = e.bytes, e.block
		case e.block == block && follows(e.bytes, run):
			run = run[:len(run)+len(e.bytes)]
		default:
			return nil, nil
		}
	}
	return run, block
}

// takeUnread moves c's positions past its unread messages, and appends their spans, unless c's writing
// has ended.
func (o *connOutput) takeUnread(spans []span) []span {
	if !o.mayHaveUnread() {
		return nil
	}
	c := o.conn()
	feeds := &c.ch.loop.feeds
	feeds.mu.Lock()
	spans = o.unread(spans)
	for _, s := range spans {
		s.advance()
	}
	if others := o.otherGroups(); others != nil {
		others.scanned = feeds.sequence
	}
	feeds.mu.Unlock()
	if !c.writable() {
		return nil
	}
	return spans
}

func (o *connOutput) queueSpans(spans []span) {
	if len(spans) == 0 {
		return
	}
	c := o.conn()
	lastSize, hasLatest := 0, false
	for m, message := range inOrder(spans) {
		lastSize = cmp.Or(o.queueMessage(m, message), lastSize)
		hasLatest = hasLatest || m.latest != nil
	}

	// Try to send first, so that only output that the kernel refuses counts towards the limits.
	o.sendWhile(func() bool { return hasLatest || !c.Congested() && o.weight() > int64(c.cfg.highMark) })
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
		o.outbox().copyIn(own, true)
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
