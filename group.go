package reactor

import (
	"bytes"
	"slices"
	"sync"
	"weak"
)

// A Group sends each message to all its members, and holds it once however many
// of them are behind. Members may be on any loops, and in many groups. The zero
// value is an empty Group, which must not be copied after first use. Its methods
// are safe from any goroutine.
//
// All members get a group's messages in one order. Each message also keeps its
// place among a member's own Writes, files, replies and Close, as if Write had
// been called on that member.
//
// A member's failure is not the publisher's error. One that lags past its
// [WithOutputLimit] is aborted alone, so none ever misses a message in silence.
// A member whose writing has ended, by Close say, is skipped: so stop the
// publishers before a Shutdown that is to deliver all their messages.
//
// A Group never slows its publishers. Members usually call [Conn.ThrottleBy] with
// no sinks.
type Group struct {
	// publishing is held while a message is queued for the members, and so makes the
	// one order. Its holder may take mu, or a Conn's lock.
	publishing sync.Mutex
	latest     weak.Pointer[pack] // An idle group keeps no memory.
	skips      bool               // WriteIf has left a member out.

	// mu guards what follows. Its holder may take a Conn's lock. Joining and leaving
	// need only this one, and so never wait for a publisher.
	mu       sync.Mutex
	members  []*member
	snapshot []*member // a copy of members that is never changed, or nil
	joins    uint64
}

// A member is one connection's place in one Group.
type member struct {
	// Fixed.
	c      *Conn
	g      *Group
	joined uint64 // g.joins, when it did

	index int32 // in g.members; guarded by g.mu
	left  bool  // guarded by c.mu
}

// Add makes c a member, in constant time. It does nothing if c is one already, or
// has closed. To confirm a subscription, Write a small reply and then Add, in one
// callback: no message overtakes the reply, which leaves when the callback returns.
func (g *Group) Add(c *Conn) {
	g.mu.Lock()
	defer g.mu.Unlock()
	m := &member{c: c, g: g, joined: g.joins + 1, index: int32(len(g.members))}
	if c.join(m) {
		g.members, g.snapshot, g.joins = append(g.members, m), nil, m.joined
	}
}

// Remove ends c's membership, in constant time. Messages that are already queued
// for c are still sent. A connection that closes leaves by itself, before OnClose.
func (g *Group) Remove(c *Conn) {
	g.mu.Lock()
	defer g.mu.Unlock()
	m := c.leave(g)
	if m == nil {
		return
	}
	last := len(g.members) - 1
	moved := g.members[last]
	g.members[m.index], moved.index = moved, m.index
	g.members[last], g.members, g.snapshot = nil, g.members[:last], nil
	if last < cap(g.members)/4 {
		g.members = append([]*member(nil), g.members...)
	}
}

// Len returns the number of members.
func (g *Group) Len() int {
	g.mu.Lock()
	defer g.mu.Unlock()
	return len(g.members)
}

// current returns the members, and how many have ever joined.
func (g *Group) current() (members []*member, joins uint64) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.snapshot == nil {
		g.snapshot = slices.Clone(g.members)
	}
	return g.snapshot, g.joins
}

// Write queues p for every member, and returns len(p) and nil. It never blocks and
// never keeps p. Each loop then sends to its own members, with one system call
// for all that a member has waiting.
//
// If the loops fall behind, Write does some of their sending: for a few of the
// members that p would congest, and for all that are past their output limit. In a
// large group that takes long, so limit the rate at which you publish.
func (g *Group) Write(p []byte) (int, error) {
	if len(p) > 0 {
		g.publishing.Lock()
		defer g.publishing.Unlock()
		members, _ := g.current()
		g.deliver(p, members, true)
	}
	return len(p), nil
}

// WriteIf is Write for the members for which want returns true: all but the
// sender, say, or those that are not Congested. want runs on the caller's
// goroutine, before WriteIf returns, with no lock held. A nil want is an error.
//
// After a burst that passes the high watermark, even a member whose peer keeps up
// can be Congested until its loop has sent it.
func (g *Group) WriteIf(p []byte, want func(*Conn) bool) (int, error) {
	if want == nil {
		return 0, errNoFunc
	}
	if len(p) == 0 {
		return 0, nil
	}
	asked, joins := g.current()
	chosen := chosenPool.Get().(*[]*member)
	for _, m := range asked {
		if want(m.c) {
			*chosen = append(*chosen, m)
		}
	}

	g.publishing.Lock()
	g.skips = g.skips || len(*chosen) < len(asked)
	g.deliver(p, *chosen, 2*len(*chosen) >= len(asked)) // A message for a few would only fill the others' pack.
	newcomers := g.holdPlaces(joins)
	g.publishing.Unlock()
	clear(*chosen)
	*chosen = (*chosen)[:0]
	chosenPool.Put(chosen)

	defer func() { // If want panics, the places must not hold up their outboxes for ever.
		for _, place := range newcomers {
			place.fill(nil)
		}
	}()
	for ; len(newcomers) > 0; newcomers = newcomers[1:] {
		var message []byte
		if want(newcomers[0].c) {
			message = bytes.Clone(p)
		}
		newcomers[0].fill(message)
	}
	return len(p), nil
}

var chosenPool = sync.Pool{New: func() any { return new([]*member) }}

// holdPlaces keeps a message's place for those who joined while want was running.
// They may have had a message that comes before it, and would see a gap.
func (g *Group) holdPlaces(since uint64) (places []heldPlace) {
	members, joins := g.current()
	if joins == since {
		return nil
	}
	for _, m := range members {
		if m.joined > since {
			if place, ok := m.c.holdPlace(m); ok {
				places = append(places, place)
			}
		}
	}
	return places
}

// publisherSends is for how many members one message's publisher sends what is waiting,
// rather than congest them. In a large group, doing so for all would stop its loop.
const publisherSends = 8

// publish is Write, or WriteIf if want is not nil. Members that prefer a variant of the
// message may get what variant returns instead of p. variant may be nil, or return nil.
func (g *Group) publish(p []byte, variant func() []byte, want func(*Conn) bool) (err error) {
	if want == nil {
		_, err = g.Write(p)
	} else {
		_, err = g.WriteIf(p, want)
	}
	return err
}

// preferVariant comes before c joins any group. It takes mu.
func (c *Conn) preferVariant() {}

// deliver needs g.publishing.
func (g *Group) deliver(p []byte, members []*member, mayPack bool) {
	if len(members) == 0 {
		return
	}
	in := g.latest.Value()
	switch {
	case !mayPack || len(p) > largeWrite || len(members) == 1:
		in = &pack{buf: make([]byte, 0, len(p))}
	case in == nil || cap(in.buf)-len(in.buf) < len(p):
		// A pack is never larger than a copy for each member would be.
		in = &pack{buf: make([]byte, 0, min(len(p)*min(len(members), maxChunk), maxChunk))}
		in.skipped = g.skips
		g.latest = weak.Make(in)
	}
	in.buf = append(in.buf, p...)
	message := in.buf[len(in.buf)-len(p):]

	asleep, sendsLeft := make([]*Loop, 0, 16), publisherSends
	for _, m := range members {
		if m.c.enqueueBroadcast(m, in, message, &sendsLeft) && !slices.Contains(asleep, m.c.ch.loop) {
			asleep = append(asleep, m.c.ch.loop)
		}
	}
	wakeForSends(asleep, len(members))
	for _, block := range in.blocks {
		block.payer.budget.enforce()
	}
}
