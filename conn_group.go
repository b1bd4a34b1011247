package reactor

import (
	"maps"
	"slices"
)

// This file is a connection's side of its groups. Its functions take mu.

// memberships are a connection's places in groups. Most have one at the most.
type memberships struct {
	first  *member
	others map[*Group]*member
}

func (ms *memberships) find(g *Group) *member {
	if ms == nil {
		return nil
	}
	if ms.first != nil && ms.first.g == g {
		return ms.first
	}
	return ms.others[g]
}

// join reports whether m is a new membership of a connection that has not closed.
func (c *Conn) join(m *member) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	switch ms := c.groups; {
	case c.stage == closed || ms.find(m.g) != nil:
		return false
	case ms == nil:
		c.groups = &memberships{first: m}
	case ms.first == nil:
		ms.first = m
	case ms.others == nil:
		ms.others = map[*Group]*member{m.g: m}
	default:
		ms.others[m.g] = m
	}
	return true
}

// leave returns the membership that it has ended, or nil.
func (c *Conn) leave(g *Group) *member {
	c.mu.Lock()
	defer c.mu.Unlock()
	ms := c.groups
	m := ms.find(g)
	if m == nil {
		return nil
	}
	m.left = true
	if ms.first == m {
		ms.first = nil
	}
	delete(ms.others, g)
	if ms.first == nil && len(ms.others) == 0 {
		c.groups = nil
	}
	return m
}

// leaveGroups is for a connection that has closed, and so can join no more.
func (c *Conn) leaveGroups() {
	var groups []*Group
	c.mu.Lock()
	if ms := c.groups; ms != nil {
		groups = slices.Collect(maps.Keys(ms.others))
		if ms.first != nil {
			groups = append(groups, ms.first.g)
		}
	}
	c.mu.Unlock()
	for _, g := range groups {
		g.Remove(c)
	}
}

// enqueueBroadcast queues a message that lies in a pack, and may use up one of the
// publisher's sends. If it returns true, the caller must wake the loop.
func (c *Conn) enqueueBroadcast(m *member, in *pack, message []byte, sendsLeft *int) (asleep bool) {
	c.mu.Lock()
	if c.has(pendingBroadcast) && !m.left && c.writable() && int64(len(message)) <= c.room() && c.out.extends(message) {
		c.mu.Unlock() // The rest of a burst changes no state.
		return false
	}
	defer c.settleAndUnlock()
	if m.left || !c.writable() {
		return false
	}
	// The member is not to blame for output that its loop has yet to offer the kernel.
	switch {
	case c.out.exceeds(c.cfg.outputLimit):
		c.makeWay(true)
	case int64(len(message)) > c.room() && *sendsLeft > 0 && c.hasOutput():
		*sendsLeft--
		c.makeWay(true)
	}
	block := in.blockFor(&c.ch.loop.account) // Even for a copy, publish must enforce this budget.
	switch {
	case !c.writable():
		return false
	case in.skipped && c.out.keepsMoreThanItUses():
		c.outbox().write(message)
	default:
		c.outbox().share(message, block)
	}
	if !c.has(pendingBroadcast) && !c.scheduled && c.hasOutput() {
		c.pending |= pendingBroadcast
		asleep = c.ch.loop.queueSend(c)
	}
	c.enqueued()
	return asleep
}

func (c *Conn) sendBroadcast() {
	c.mu.Lock()
	defer c.unlock()
	c.take(pendingBroadcast)
	c.send()
}

// A heldPlace is where a message will go in a connection's output, if it is wanted.
type heldPlace struct {
	c       *Conn
	segment *segment
	plain   bool // It came before any StartTLS.
}

func (c *Conn) holdPlace(m *member) (_ heldPlace, ok bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if m.left || !c.writable() {
		return heldPlace{}, false
	}
	return heldPlace{c, c.outbox().reserve(), c.transport.direct()}, true
}

func (place heldPlace) fill(message []byte) {
	c := place.c
	c.mu.Lock()
	defer c.unlock()
	box := c.out
	if place.plain && !c.transport.direct() {
		box = c.transport.wire()
	}
	c.fillPlace(box, place.segment, message)
	c.recount()
}
