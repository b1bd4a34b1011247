package reactor

import (
	"sync"
	"sync/atomic"
)

// This file is a loop's side of broadcast. A publisher appends a message to one feed on
// each loop, and each loop then serves its own members.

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

	left bool // Guarded by the Group's mu.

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

// serveOne sends to the next member of f that has unread messages, and reports whether there
// was such a member. If f is nil, it uses the feed whose turn it is.
func (s *feedSet) serveOne(f *feed) bool {
	s.mu.Lock()
	if f == nil && s.turn != nil {
		f, s.turn = s.turn, s.turn.next
	}
	if f == nil || f.head == f.tail {
		s.mu.Unlock()
		return false
	}
	var m *member
	for m == nil || m.position == f.tail { // This ends, because the head has a reader.
		if f.cursor >= len(f.members) {
			f.cursor = 0
		}
		m = f.members[f.cursor]
		f.cursor++
	}
	s.mu.Unlock()
	m.c.out.sendMessages()
	return true
}

// runSends serves one member of each feed in turn, so that a small group does not wait
// for a large one.
func (l *Loop) runSends(deadline int64) {
	for !l.feeds.idle() && l.now < deadline && l.feeds.serveOne(nil) {
		l.pace()
	}
}
