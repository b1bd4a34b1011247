package reactor

import (
	"cmp"
	"context"
	"iter"
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

// A Group sends each message to all its members, and stores one copy of the message however
// many members have it queued. Members may be on any loops, and in many groups. The zero value
// is an empty Group, which must not be copied after first use. Its methods are safe from any
// goroutine.
//
// All members get a group's messages in the same order. Each message also keeps its place among
// a member's own Writes, files, replies and Close, and among the messages of its other groups,
// as if Write had been called on that member.
//
// A member's failure is not the publisher's error. A member whose backlog passes its
// [WithOutputLimit] is aborted, and the others carry on. So no member misses a message without
// getting an error. Messages that a member's loop has not yet tried to send do not count
// towards that limit, and do not make the member congested. A member whose writing has ended,
// for example by Close, is skipped. So if a Shutdown must deliver every message, stop the
// publishers first.
//
// A member that is behind on a group is still read, and no member ever slows a goroutine that
// publishes.
//
// # Publishers that outrun the group
//
// A connection whose callback publishes while the group is [Group.Behind] is not read until the
// loops have passed that message on. A WebSocket client whose callbacks or work publish while the
// other members cannot keep up is read at [WithPublishRate].
//
// A goroutine that gets more than 1 MiB ahead of a loop waits in its Write while that loop sends. When
// the loop is busy with something else, the goroutine does part of the sending itself. So it waits for
// no peer and no callback, and may hold a lock that callbacks take.
type Group struct {
	// Written under mu, and read without it.
	size    atomic.Int32
	present atomic.Uint32 // a formSet of the forms that members have

	census [standings]atomic.Int32 // how many members have each standing; they write it themselves

	longWrites atomic.Int32 // how many calls are publishing a long message
	turn       sync.Mutex   // held by a goroutine that does so while those calls are many

	// mu is held while a message is appended to the feeds, so every feed has the same order.
	// Its holder takes no other lock except a feedSet's.
	mu         sync.Mutex
	feeds      []*feed // one for each loop that has members
	pages      [forms]pager
	snapshot   []*member    // a list of the members that is never changed, or nil
	counts     [forms]int32 // how many members have each form
	departures uint64
	freeSlots  []int32
	paidAt     int64 // when its publishers together will have been within their shared rate
}

// Add makes c a member, in constant time. It does nothing if c is one already, or has closed.
// To confirm a subscription, Write a small reply and then Add, in one callback. The reply is
// sent when the callback returns, ahead of any message of the group.
func (g *Group) Add(c *Conn) { g.join(c, nil) }

// AddLatest is Add for a group in which each message replaces the one before, as prices and positions
// do. While c's socket is full, only the group's newest message stays queued for c, behind a message
// or a burst of up to 16 KiB that is partly sent. c gets whole messages, in order, and always gets the
// last one, even if it is closed with Close. These messages do not count towards its output limit.
//
// So that the kernel does not take megabytes of stale messages, AddLatest gives c an unsent limit
// of 16 KiB, unless [WithUnsentLimit] has chosen one.
func (g *Group) AddLatest(c *Conn) { g.join(c, new([]place)) }

// join adds c to g. latest is not nil for AddLatest.
func (g *Group) join(c *Conn, latest *[]place) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.stage == closed || c.out.memberOf(g) != nil {
		return
	}
	if before := c.unsentLimit(); latest != nil && c.stage < aborted {
		c.traits |= takesLatest
		c.limitUnsent(before)
	}
	m := &member{c: c, latest: latest, form: c.form()}
	if m.standing = c.out.standing(); c.out.member != nil {
		m.standing = c.out.member.standing // All its places agree.
	}
	if g.enrol(m); c.out.member == nil {
		c.out.member = m
		return
	}
	if c.out.otherGroups() == nil {
		c.ensureExtras().groups = &otherGroups{index: make(map[*Group]int)}
	}
	c.extras.groups.add(m)
}

// Remove ends c's membership, in constant time. Messages that were written before
// the call are still sent to c. A connection that closes leaves by itself, before OnClose.
func (g *Group) Remove(c *Conn) {
	c.mu.Lock()
	defer c.unlock()
	m := c.out.memberOf(g)
	if m == nil {
		return
	}
	c.out.admit()
	c.out.dropMembership(m)
	if m.latest != nil && len(*m.latest) > 0 { // Nothing can replace its last message now.
		last := (*m.latest)[0]
		c.out.outboxOf(last).makeFinal(last.segment)
		c.out.enforceLimit(0)
	}
}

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
			if !yield(m.c) {
				return
			}
		}
	}
}

// Write appends a copy of p to the group's log. Its cost does not grow with the number of
// members. Each loop then sends to its own members, and the messages that wait for one member
// leave together. Groups take turns on a loop. If a member would refuse p, as a WebSocket refuses
// all but whole frames, Write returns an error and sends to nobody.
func (g *Group) Write(p []byte) (int, error) { return g.writeRaw("Write", p, nil) }

// WriteIf is Write for the members for which want returns true, such as all but the sender, or
// the members that are not Congested. want runs on the caller's goroutine, with no lock
// held, once for each connection that was a member when WriteIf began. A nil want is an error.
func (g *Group) WriteIf(p []byte, want func(*Conn) bool) (int, error) {
	if want == nil {
		return 0, errNoFunc
	}
	return g.writeRaw("WriteIf", p, want)
}

func (g *Group) writeRaw(op string, p []byte, want func(*Conn) bool) (int, error) {
	if len(p) == 0 {
		return 0, nil
	}
	if err := g.publish(&draft{message: Message{Data: p}, raw: true}, want); err != nil {
		return 0, opError(op, err)
	}
	return len(p), nil
}

// WriteMessage is [Group.Write] for a message that each member gets in its own protocol, as from
// [Conn.WriteMessage]. It encodes and compresses m once, on the caller's goroutine, however many
// members there are. Text that is not UTF-8 is an error.
func (g *Group) WriteMessage(m Message) error {
	return opError("WriteMessage", g.publish(&draft{message: m}, nil))
}

// WriteMessageIf is [Group.WriteMessage] for the members for which want returns true, as
// with [Group.WriteIf].
func (g *Group) WriteMessageIf(m Message, want func(*Conn) bool) error {
	if want == nil {
		return errNoFunc
	}
	return opError("WriteMessageIf", g.publish(&draft{message: m}, want))
}

// Behind reports whether any loop has over 256 KiB of the group's messages that it has not yet
// passed to its members. Each message counts as at least 64 bytes. While the logs of all groups
// take over an eighth of [WithMemoryLimit], a single such message makes Behind true.
//
// Behind measures the loops, not the peers. A slow peer does not make it true, and can still
// reach its output limit. A goroutine can use it to skip or postpone what it would publish.
func (g *Group) Behind() bool {
	g.mu.Lock()
	defer g.mu.Unlock()
	return slices.ContainsFunc(g.feeds, (*feed).behind)
}

// Wait blocks until every loop has passed to its members all the messages that were written
// before the call, or returns ctx's error if ctx ends first. It does not wait for any peer to
// read. Call it from your own goroutines: on a loop it returns an error, as [Conn.WaitSent]
// does.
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

// Copying a long message takes long enough that hundreds of goroutines at it would crowd out the loops.
// Beyond this many, they take turns (benchmark: ws-publishers).
const longWritesAtOnce = 4

// publish appends a message to every feed. If want is not nil, it chooses the recipients.
func (g *Group) publish(d *draft, want func(*Conn) bool) error {
	if err := cmp.Or(d.message.check(), d.message.checkFields()); err != nil {
		return err
	}
	defer func() { d.scratch.recycle() }()
	var chosen choice
	if want != nil {
		chosen = g.ask(want)
	}
	if len(d.message.Data) > firstPage {
		defer g.longWrites.Add(-1)
		if g.longWrites.Add(1) > longWritesAtOnce && currentLoop() == nil {
			g.turn.Lock()
			defer g.turn.Unlock()
		}
	}
	wanted := func() formSet {
		if want != nil {
			return chosen.forms
		}
		return formSet(g.present.Load())
	}
	for { // A member with a new form may join while the message is being encoded.
		if err := d.prepare(wanted()); err != nil {
			return err
		}
		if g.mu.Lock(); wanted()&^d.prepared == 0 {
			break
		}
		g.mu.Unlock()
	}
	recipients := &g.counts
	if want != nil {
		recipients = &chosen.counts
		chosen.dropThoseWhoLeft(g)
	}
	for f := range forms {
		g.pages[f].store(&d.contents[f], int(recipients[f]))
	}
	var m *message
	written := make([]appended, 0, 8)
	for _, f := range g.feeds {
		if m == nil || !m.paidBy(&f.loop.account) {
			m = newMessage(&d.contents, chosen.audience, &f.loop.account)
		}
		if m != nil {
			written = append(written, f.append(m))
		}
	}
	g.mu.Unlock()

	for _, w := range written {
		w.wakeLoop()
	}
	g.slowPublisher(written, d.size())
	return nil
}

// A choice is the members that want a message.
type choice struct {
	audience
	forms      formSet
	counts     [forms]int32
	asked      []*member
	departures uint64 // the group's count, when they were asked
}

func (g *Group) ask(want func(*Conn) bool) choice {
	g.mu.Lock()
	chosen := choice{audience: make(audience, (g.Len()+len(g.freeSlots))/64+1), asked: g.members(), departures: g.departures}
	g.mu.Unlock()
	for _, m := range chosen.asked {
		if want(m.c) {
			chosen.flip(m)
			chosen.forms |= 1 << m.form
			chosen.counts[m.form]++
		}
	}
	return chosen
}

// dropThoseWhoLeft keeps a newcomer that has taken a chosen member's slot from getting its
// message. It needs the Group's mu.
func (chosen *choice) dropThoseWhoLeft(g *Group) {
	if g.departures == chosen.departures {
		return
	}
	for _, m := range chosen.asked {
		if m.left && chosen.has(m) {
			chosen.flip(m)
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

// enrol puts a new member at the end of its loop's feed. Like dismiss, it takes g.mu, and needs
// the mu of the member's Conn.
func (g *Group) enrol(m *member) {
	g.mu.Lock()
	defer g.mu.Unlock()
	i := slices.IndexFunc(g.feeds, func(f *feed) bool { return f.loop == m.c.ch.loop })
	if i < 0 {
		i, g.feeds = len(g.feeds), append(g.feeds, newFeed(m.c.ch.loop, g))
	}
	m.slot = g.size.Load()
	if last := len(g.freeSlots) - 1; last >= 0 {
		m.slot, g.freeSlots = g.freeSlots[last], g.freeSlots[:last]
	}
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
	g.freeSlots, m.left = append(g.freeSlots, m.slot), true
	g.departures++
	if g.count(m, -1); g.Len() == 0 {
		g.freeSlots = nil
	}
}

func (g *Group) count(m *member, delta int32) {
	g.size.Add(delta)
	g.census[m.standing].Add(delta)
	if g.counts[m.form] += delta; g.counts[m.form] == 0 {
		g.present.And(^(1 << m.form))
	} else {
		g.present.Or(1 << m.form)
	}
	g.snapshot = nil
}

// A publisher that outruns its group is slowed. A connection that publishes is paused, and a
// goroutine does some of the sending itself. A loop does that sending for its timers and tasks,
// once they have returned.

// slowPublisher is called after a message of that size has been appended to g's feeds.
func (g *Group) slowPublisher(written []appended, size int) {
	behind := false
	for _, w := range written {
		w.feed.loop.account.budget.enforce()
		behind = behind || w.feed.behind()
	}
	jammed := g.jammed(keepingUp)
	if !behind && !jammed {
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
		g.pause(l.visiting, behind, size)
	} else if l == nil && jammed {
		if c := workingFor(); c != nil {
			g.pause(c, false, size) // Its work has waited for the loops already.
		}
	}
}

// assist serves members of the feed: the publisher's share of them, and more while the logs do not
// fit the memory limit. A patient caller waits instead for as long as the loop itself is sending.
func (a appended) assist(patient bool) {
	l := a.feed.loop
	for served := 0; served < a.members; {
		switch owed := served < a.assists && a.feed.backlog.Load() > assistBacklog; {
		case !owed && !l.account.budget.logsAreTooLarge(), a.feed.backlog.Load() == 0:
			return
		case patient && l.sending.Load() && !l.inCallback.Load():
			time.Sleep(time.Millisecond) // Helping would only take a processor from the loop.
		default:
			next := l.feeds.pick(make([]*Conn, 0, 1), a.feed)
			if len(next) == 0 {
				return
			}
			next[0].out.serveMessages()
			next[0].out.flush()
			served++
		}
	}
}

// assistInTurn is assist for a goroutine. Those that wait for their turn leave the processors to
// the loops. They wait only for sends, and never for a callback, so they may hold any lock.
func (a appended) assistInTurn() {
	if l := a.feed.loop; a.assists > 0 || l.account.budget.logsAreTooLarge() {
		l.feeds.assisting.Lock()
		defer l.feeds.assisting.Unlock()
		a.assist(l.alarm == nil) // Fake time stands still while others wait for a mutex, so a sleep would never end.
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
		a.assist(false)
	}
}

// A standing is how well a member keeps up with its output.
type standing uint8

const (
	keepingUp  standing = iota
	lagging             // It is congested.
	endangered          // It is reading, but has a quarter of its output limit queued.
	finishing           // It gets no more messages.
	standings
)

// jammed reports whether more than half of the members that get messages are congested, apart from
// a publisher with that standing. One endangered member is enough too. Otherwise a flood could drop
// the slower half of a group, and then the slower half of the rest.
func (g *Group) jammed(publisher standing) bool {
	var count [standings]int32
	for s := range standings {
		count[s] = g.census[s].Load()
	}
	count[publisher]--
	return count[endangered] > 0 || count[lagging] > max(count[keepingUp], 0)
}

const (
	// publishBurst is how much a connection may publish to jammed groups before its rate applies.
	publishBurst = 1 << 20

	// A rate for each connection does not hold back a client that opens many. So while a member is
	// endangered, all that is more than talk shares one rate. Talk is a sixteenth of a connection's
	// rate, in bursts of this size.
	talkBurst = 16 << 10
)

// A groupPause belongs to a connection that has published too much. It is also the job that waits
// for the end of the pause.
type groupPause struct {
	// Fixed.
	c    *Conn
	ctx  context.Context // Unlike that of Go, it outlasts a reset, which must not lift the pause.
	stop context.CancelFunc

	// Guarded by c.mu.
	behind     []*Group // whose loops have yet to pass on the connection's messages
	paidAt     int64    // when all that it has published will have been within its rate
	talkPaidAt int64    // likewise for the rate of talk
}

// pause pauses a connection whose callback or work has published to a group that is behind or
// jammed. It takes c.mu.
func (g *Group) pause(c *Conn, behind bool, size int) {
	c.mu.Lock()
	defer c.unlock()
	own := finishing
	if m := c.out.memberOf(g); m != nil {
		own = m.standing
	}
	rate := c.cfg.publishRate
	limited := rate > 0 && g.jammed(own)
	if c.closing() || !behind && !limited {
		return
	}
	w := c.ensureWork()
	if w.published == nil {
		w.published = &groupPause{c: c, paidAt: -never, talkPaidAt: -never}
		w.published.ctx, w.published.stop = context.WithCancel(context.Background())
	}
	p, now := w.published, c.clock()
	if behind && !slices.Contains(p.behind[max(0, len(p.behind)-8):], g) {
		p.behind = append(p.behind, g)
	}
	if limited {
		timeFor := func(size int) int64 { return int64(size) * int64(time.Second) / int64(rate) }
		cost := timeFor(max(size, leastWeight))
		p.paidAt = max(p.paidAt, now-timeFor(publishBurst)) + cost
		if g.census[endangered].Load() > 0 {
			if p.talkPaidAt = max(p.talkPaidAt, now-16*timeFor(talkBurst)) + 16*cost; p.talkPaidAt > now {
				p.talkPaidAt, p.paidAt = now, max(p.paidAt, g.chargeSharedRate(now, cost))
			}
		}
	}
	if (behind || p.paidAt > now) && c.pauses&pausedForGroup == 0 {
		c.setPause(pausedForGroup, true)
		c.ch.loop.workers.start(p)
	}
}

// chargeSharedRate returns when the charge will have been paid.
func (g *Group) chargeSharedRate(now, cost int64) int64 {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.paidAt = max(g.paidAt, now) + cost
	return g.paidAt
}

// isFull reports whether a large message from a member must wait before it is even delivered. A pause
// after it has been published would come too late if many connections each sent one.
func (g *Group) isFull(now int64) bool {
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.census[endangered].Load() > 0 && g.paidAt > now ||
		slices.ContainsFunc(g.feeds, func(f *feed) bool { return f.backlog.Load() > fullBacklog })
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
