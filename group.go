package reactor

import (
	"bytes"
	"context"
	"iter"
	"slices"
	"sync"
	"sync/atomic"
)

// A Group sends each message to all its members, and holds it once however many
// of them are behind. Members may be on any loops, and in many groups. The zero
// value is an empty Group, which must not be copied after first use. Its methods
// are safe from any goroutine.
//
// All members get a group's messages in one order. Each message also keeps its
// place among a member's own Writes, files, replies and Close, and among the messages
// of its other groups, as if Write had been called on that member.
//
// A member's failure is not the publisher's error. A member that lags past its
// [WithOutputLimit] is aborted alone, so none ever misses a message in silence. Messages
// that wait only for their loop do not count towards that limit, or make a member
// congested. A member whose writing has ended, by Close say, is skipped: so stop the
// publishers before a Shutdown that is to deliver all their messages.
//
// A slow member never slows a publisher. Members usually call [Conn.ThrottleBy] with
// no sinks.
type Group struct {
	// Written under mu, and read without it.
	size         atomic.Int32
	wantsVariant atomic.Int32 // how many members prefer a message's variant

	// mu is held while a message is appended to the feeds, and so makes the one order.
	// Its holder takes no lock but a feedSet's.
	mu        sync.Mutex
	feeds     []*feed // one for each loop that has members
	pages     [forms]pager
	snapshot  []*member // a list of the members that is never changed, or nil
	joins     uint64
	freeSlots []int32
}

// Add makes c a member, in constant time. It does nothing if c is one already, or
// has closed. To confirm a subscription, Write a small reply and then Add, in one
// callback: no message overtakes the reply, which leaves when the callback returns.
func (g *Group) Add(c *Conn) { c.join(g, nil) }

// AddLatest is Add for a group in which each message replaces the one before, as
// prices and positions do. While the kernel refuses c's output, c is owed only the
// group's newest message. It gets whole messages, in order, and always the last one,
// even at Close. They do not count towards its output limit.
//
// Give c [WithUnsentLimit] as well. Without that, the kernel takes megabytes of stale
// messages before it refuses any.
func (g *Group) AddLatest(c *Conn) { c.join(g, new([]place)) }

// Remove ends c's membership, in constant time. Messages that were written before
// the call are still sent to c. A connection that closes leaves by itself, before OnClose.
func (g *Group) Remove(c *Conn) { c.leave(g) }

// Len returns the number of members.
func (g *Group) Len() int { return int(g.size.Load()) }

// Members returns the connections that are members when the range begins, in no
// particular order. No lock is held during the range, so its body may use the Group.
func (g *Group) Members() iter.Seq[*Conn] {
	return func(yield func(*Conn) bool) {
		g.mu.Lock()
		members := g.members()
		g.mu.Unlock()
		for _, m := range members {
			if !yield(connOf(m)) {
				return
			}
		}
	}
}

// Write appends a copy of p to the group's log, and returns len(p) and nil. Its cost does
// not grow with the number of members. Each loop then sends to its own members, and
// the messages that wait for one member leave together. Groups take turns on a loop.
//
// Write never waits for a peer. But if a loop is more than 1 MiB behind, or the memory
// limit has no room for the log, Write does a share of that loop's sending, which in a
// large group takes long. A publisher avoids that by heeding [Group.Behind].
func (g *Group) Write(p []byte) (int, error) {
	g.publish(p, nil, nil)
	return len(p), nil
}

// WriteIf is Write for the members for which want returns true: all but the
// sender, say, or those that are not Congested. want runs on the caller's
// goroutine, once for each member, before WriteIf returns, with no lock held. A nil
// want is an error.
func (g *Group) WriteIf(p []byte, want func(*Conn) bool) (int, error) {
	if want == nil {
		return 0, errNoFunc
	}
	g.publish(p, nil, want)
	return len(p), nil
}

// Behind reports whether some loop has over 256 KiB of the group's messages still to
// offer to its members. A message counts for at least 64 bytes. While the logs of all groups
// take over an eighth of [WithMemoryLimit], any message still to offer is enough.
//
// A slow peer does not put a group behind, so heeding Behind does not save that peer from
// its output limit. A connection whose input is published is paced like this:
//
//	if g.Behind() {
//		return c.Await(g.Wait, func(err error) error { return err })
//	}
func (g *Group) Behind() bool {
	g.mu.Lock()
	defer g.mu.Unlock()
	return slices.ContainsFunc(g.feeds, (*feed).behind)
}

// Wait blocks until every loop has offered its members all that was written before the
// call, or returns ctx's error if ctx ends first. It does not wait for any peer to read.
// It is for goroutines: on a loop it returns an error, as [Conn.WaitSent] does.
//
// Others may have written meanwhile. Where many goroutines publish, each should call Wait
// for as long as Behind is true.
func (g *Group) Wait(ctx context.Context) error {
	if currentLoop() != nil {
		return errOnLoop
	}
	var ends []<-chan struct{}
	g.mu.Lock()
	for _, f := range g.feeds {
		if end := f.whenServed(); end != nil {
			ends = append(ends, end)
		}
	}
	g.mu.Unlock()
	for _, end := range ends {
		select {
		case <-end:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	return nil
}

// publish is Write, or WriteIf if want is not nil. Members that prefer a variant of the
// message get what variant returns instead of p. variant may be nil, or return nil. It is
// called at most once, with no lock held.
func (g *Group) publish(p []byte, variant func() []byte, want func(*Conn) bool) {
	if len(p) == 0 || g.Len() == 0 {
		return
	}
	var to *audience
	if want != nil {
		to = g.ask(want)
	}
	var contents [forms]content
	contents[plainForm] = newContent(p)
	if variant != nil && g.wantsVariant.Load() > 0 {
		contents[variantForm] = newContent(variant())
	}

	g.mu.Lock()
	recipients := g.Len()
	if to != nil {
		g.holdPlaces(to)
		recipients = to.size
	}
	for form := range contents {
		g.pages[form].store(&contents[form], recipients)
	}
	var m *message
	written := make([]appended, 0, 8)
	for _, f := range g.feeds {
		if m == nil || !m.paidBy(&f.loop.account) {
			m = newMessage(&contents, to, &f.loop.account)
		}
		written = append(written, f.append(m))
	}
	g.mu.Unlock()

	for _, w := range written {
		w.wakeLoop()
	}
	if to != nil {
		askNewcomers(to.held, p, want)
	}
	for _, w := range written {
		w.assistLoop()
	}
}

// ask returns the members that want a message.
func (g *Group) ask(want func(*Conn) bool) *audience {
	g.mu.Lock()
	members, to := g.members(), newAudience(g.Len()+len(g.freeSlots), g.joins)
	g.mu.Unlock()
	for _, m := range members {
		if want(connOf(m)) {
			to.add(m)
		}
	}
	return to
}

// holdPlaces keeps a message's place for those who joined while want was running.
// They may have had a message that comes before it, and would see a gap. It needs mu.
func (g *Group) holdPlaces(to *audience) {
	if g.joins == to.askedAt {
		return
	}
	to.held = make(map[*member]*place)
	for _, m := range g.members() {
		if m.joined > to.askedAt {
			to.held[m] = new(place)
		}
	}
}

// askNewcomers fills the places that were held.
func askNewcomers(held map[*member]*place, p []byte, want func(*Conn) bool) {
	defer func() { // If want panics, the places must not hold up their outboxes for ever.
		for m, place := range held {
			connOf(m).fillHeld(place, nil)
		}
	}()
	for m, place := range held {
		if c := connOf(m); want(c) {
			c.fillHeld(place, bytes.Clone(p))
		}
	}
}

// members returns a list that is never changed. It needs mu.
func (g *Group) members() []*member {
	if g.snapshot == nil {
		g.snapshot = make([]*member, 0, g.Len())
		for _, f := range g.feeds {
			g.snapshot = append(g.snapshot, f.members...)
		}
	}
	return g.snapshot
}

// enrol puts a new member at the end of its loop's feed. It takes mu, and needs the member's
// Conn's, as dismiss does.
func (g *Group) enrol(m *member) {
	g.mu.Lock()
	defer g.mu.Unlock()
	i := slices.IndexFunc(g.feeds, func(f *feed) bool { return f.loop == m.ch.loop })
	if i < 0 {
		i, g.feeds = len(g.feeds), append(g.feeds, newFeed(m.ch.loop, g))
	}
	m.slot = g.size.Load()
	if last := len(g.freeSlots) - 1; last >= 0 {
		m.slot, g.freeSlots = g.freeSlots[last], g.freeSlots[:last]
	}
	g.joins++
	m.joined = g.joins
	g.feeds[i].add(m)
	g.count(m, +1)
}

// dismiss undoes enrol.
func (g *Group) dismiss(m *member) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if m.feed.remove(m); len(m.feed.members) == 0 {
		g.feeds = slices.DeleteFunc(g.feeds, func(f *feed) bool { return f == m.feed })
	}
	g.freeSlots = append(g.freeSlots, m.slot)
	if g.count(m, -1); g.Len() == 0 {
		g.freeSlots = nil
	}
}

func (g *Group) count(m *member, delta int32) {
	g.size.Add(delta)
	if connOf(m).cfg.form == variantForm {
		g.wantsVariant.Add(delta)
	}
	g.snapshot = nil
}
