package reactor

import (
	"context"
	"slices"
	"time"
)

// This file makes whoever publishes too much pay for it. A connection is paused. A goroutine does
// some of the sending itself. A loop does that for its timers and tasks, once they have returned.

// slowPublisher is called after a message of that size has been appended to g's feeds.
func (g *Group) slowPublisher(written []appended, size int, members *census) {
	behind := false
	for _, w := range written {
		w.feed.loop.account.budget.enforce()
		behind = behind || w.feed.behind()
	}
	if !behind && !members.jammed(1) {
		return // Finding the publisher is slow, so the usual case does without.
	}
	l := currentLoop()
	for _, w := range written {
		if l == nil {
			w.assistInTurn()
		} else {
			l.assistLater(w)
		}
	}
	if l != nil && l.visiting != nil {
		g.pause(l.visiting, behind, size, *members)
	}
}

// assist serves members of the feed: the publisher's share of them, and more while the logs do
// not fit the memory limit.
func (a appended) assist() {
	budget := a.feed.loop.account.budget
	for served := 0; served < a.members; served++ {
		owed := served < a.assists && a.feed.backlog.Load() > assistBacklog
		if !owed && !budget.logsAreTooLarge() || !a.feed.loop.feeds.serveOne(a.feed) {
			return
		}
	}
}

// assistInTurn is assist for a goroutine. Those that wait for their turn leave the processors to
// the loops. They wait only for sends, and never for a callback, so they may hold any lock.
func (a appended) assistInTurn() {
	if l := a.feed.loop; a.assists > 0 || l.account.budget.logsAreTooLarge() {
		l.feeds.assisting.Lock()
		defer l.feeds.assisting.Unlock()
		a.assist()
	}
}

// assistLater makes the loop assist when the present callback has returned.
func (l *Loop) assistLater(a appended) {
	if l.visiting != nil {
		a.assists = 0 // A pause slows this publisher.
	}
	if last := len(l.owed) - 1; last >= 0 && l.owed[last].feed == a.feed {
		l.owed[last].assists += a.assists
	} else if a.assists > 0 || a.feed.loop.account.budget.logsAreTooLarge() {
		l.owed = append(l.owed, a)
	}
}

func (l *Loop) assistNow() {
	owed := l.owed
	l.owed = nil
	for _, a := range owed {
		a.assist()
	}
}

// A census counts a group's members of each form.
type census [forms]struct{ members, congested int32 }

// jammed reports whether more than half of the members are congested, given that so many of those
// that are not may be left out. Each form also counts by itself, since a message that compresses
// well costs the members with compression nothing.
func (k *census) jammed(leftOut int32) bool {
	var members, congested int32
	for _, f := range k {
		if f.congested > 1 && 2*f.congested > f.members-leftOut {
			return true
		}
		members, congested = members+f.members, congested+f.congested
	}
	return congested > 0 && 2*congested > members-leftOut
}

// publishBurst is how much a connection may publish to jammed groups before its rate applies.
const publishBurst = 1 << 20

// A groupPause belongs to a connection that has published too much. It is also the job that waits
// for the end of the pause.
type groupPause struct {
	// Fixed.
	c    *Conn
	ctx  context.Context // Unlike that of Go, it outlasts a reset, which must not lift the pause.
	stop context.CancelFunc

	// Guarded by c.mu.
	behind []*Group // whose loops have yet to pass on the connection's messages
	paidAt int64    // when all that it has published will have been within its rate
}

// pause pauses a connection whose callback has published to a group that is behind or
// jammed. It takes c.mu.
func (g *Group) pause(c *Conn, behind bool, size int, others census) {
	c.mu.Lock()
	defer c.unlock()
	if c.out.memberOf(g) != nil {
		own := &others[c.form()]
		if own.members--; c.Congested() {
			own.congested--
		}
	}
	rate := c.cfg.publishRate
	limited := rate > 0 && !c.parting() && others.jammed(0)
	if c.closing() || !behind && !limited {
		return
	}
	w := c.ensureWork()
	if w.published == nil {
		w.published = &groupPause{c: c, paidAt: -never}
		w.published.ctx, w.published.stop = context.WithCancel(context.Background())
	}
	p, now := w.published, c.clock()
	if behind && !slices.Contains(p.behind[max(0, len(p.behind)-8):], g) {
		p.behind = append(p.behind, g)
	}
	if limited {
		timeFor := func(size int) int64 { return int64(size) * int64(time.Second) / int64(rate) }
		p.paidAt = max(p.paidAt, now-timeFor(publishBurst)) + timeFor(size)
	}
	if (behind || p.paidAt > now) && c.pauses&pausedForGroup == 0 {
		c.setPause(pausedForGroup, true)
		c.ch.loop.workers.start(p)
	}
}

// run waits only for the messages that were written by then. Waiting until a group is no longer
// behind would let a busy feed silence the connection for ever.
func (p *groupPause) run(*worker) {
	c := p.c
	c.mu.Lock()
	defer c.unlock()
	for p.ctx.Err() == nil && (len(p.behind) > 0 || p.paidAt > c.clock()) {
		groups, paidAt := p.behind, p.paidAt
		p.behind = nil
		c.mu.Unlock()
		for _, g := range groups {
			g.Wait(p.ctx)
		}
		if now := c.clock(); paidAt > now {
			select {
			case <-time.After(time.Duration(paidAt - now)):
			case <-p.ctx.Done():
			}
		}
		c.mu.Lock()
	}
	c.setPause(pausedForGroup, false)
}
