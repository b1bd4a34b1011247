package reactor

import (
	"cmp"
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

// This file counts the memory that connections hold, and enforces WithMemoryLimit.

// An account counts the memory that the connections of one loop hold.
type account struct {
	budget  *budget // fixed
	queued  atomic.Int64
	memory  atomic.Int64
	inLogs  atomic.Int64 // the part of memory that the feeds of groups keep alive
	claimed atomic.Int64 // reserved from the budget; a little more than memory
}

// A budget is the memory limit that all the loops of a Reactor share. Each loop reserves its
// part in steps, so that the loops do not contend for one counter with every message.
type budget struct {
	// Fixed before any loop runs.
	limit, step int64 // 0 if there is no limit
	accounts    []*account
	evict       func() // aborts connections until the limit is met

	claimed atomic.Int64

	mu   sync.Mutex // guards lent
	lent map[blockKey]*sharedBlock
}

func (b *budget) open(a *account) {
	a.budget, b.accounts = b, append(b.accounts, a)
	b.step = b.limit / int64(32*len(b.accounts))
}

// charge adds n, which may be negative, to the memory held.
func (a *account) charge(n int64) {
	a.memory.Add(n)
	for b := a.budget; b.limit > 0; {
		claimed, held := a.claimed.Load(), a.memory.Load()
		if held <= claimed && claimed <= held+2*b.step {
			return
		}
		if a.claimed.CompareAndSwap(claimed, held+b.step) {
			b.claimed.Add(held + b.step - claimed)
		}
	}
}

// chargeLog is charge for memory that belongs to a feed.
func (a *account) chargeLog(n int64) {
	a.inLogs.Add(n)
	a.charge(n)
}

// enforce aborts connections if the limit is exceeded. Call it after anything that may have
// added memory. The caller must hold no Conn's lock.
func (b *budget) enforce() {
	if b.exceeded() {
		b.evict()
	}
}

// exceeded reports whether the limit is exceeded. It adds up the accounts only when their
// reservations are over the limit.
func (b *budget) exceeded() bool {
	if b.claimed.Load() <= b.limit {
		return false
	}
	all, _ := b.held()
	return all > b.limit
}

// logsAreLarge reports whether feeds take so much memory that publishers should wait. It
// becomes true before logsAreTooLarge does.
func (b *budget) logsAreLarge() bool {
	if b.claimed.Load() <= b.limit/8 {
		return false
	}
	_, inLogs := b.held()
	return inLogs > b.limit/8
}

// logsAreTooLarge reports whether publishers must empty their feeds. Call it after enforce,
// which aborts connections but does not empty feeds.
func (b *budget) logsAreTooLarge() bool {
	if b.claimed.Load() <= b.limit/4 {
		return false
	}
	all, inLogs := b.held()
	return all > b.limit && inLogs > b.limit/8 || inLogs > b.limit/4
}

func (b *budget) held() (all, inLogs int64) {
	for _, a := range b.accounts {
		all, inLogs = all+a.memory.Load(), inLogs+a.inLogs.Load()
	}
	return all, inLogs
}

// A sharedBlock tracks the memory of bytes that several outboxes refer to. One account is charged
// for them, for as long as any outbox or feed keeps them alive. The garbage collector frees them.
type sharedBlock struct {
	// Fixed.
	size  int64
	payer *account
	start *byte // the first byte of a user's slice; otherwise nil
	kind  blockKind

	holders atomic.Int32 // the outboxes that keep it alive, and one more if any feed does
	logged  atomic.Int32 // how many entries of feeds refer to it
}

type blockKind uint8

const (
	blockOfOneMessage blockKind = iota // An outbox has it at most once.
	blockOfMessages                    // An outbox may need only some parts of it.
	blockOfUser                        // An outbox may have it many times.
)

// A blockKey identifies a slice that was passed to WriteShared.
type blockKey struct {
	start *byte
	size  int64
}

func (s *sharedBlock) retain() {
	if s.holders.Add(1) == 1 {
		s.payer.charge(s.size)
	}
}

func (s *sharedBlock) release() {
	if s.holders.Add(-1) > 0 {
		return
	}
	s.payer.charge(-s.size)
	if b, key := s.payer.budget, (blockKey{s.start, s.size}); s.kind == blockOfUser {
		b.mu.Lock()
		defer b.mu.Unlock()
		if s.holders.Load() == 0 && b.lent[key] == s {
			delete(b.lent, key)
			if len(b.lent) == 0 {
				b.lent = nil // A map never shrinks.
			}
		}
	}
}

// enterLog and leaveLog are retain and release for an entry of a feed.

func (s *sharedBlock) enterLog() {
	if s.logged.Add(1) == 1 {
		s.payer.inLogs.Add(s.size)
		s.retain()
	}
}

func (s *sharedBlock) leaveLog() {
	if s.logged.Add(-1) == 0 {
		s.release()
		s.payer.inLogs.Add(-s.size)
	}
}

// borrow returns the block for a user's slice, which the caller must release.
func (a *account) borrow(p []byte) *sharedBlock {
	b, key := a.budget, blockKey{&p[0], int64(len(p))}
	b.mu.Lock()
	defer b.mu.Unlock()
	s := b.lent[key]
	if s == nil {
		if b.lent == nil {
			b.lent = make(map[blockKey]*sharedBlock)
		}
		s = &sharedBlock{size: key.size, payer: a, start: key.start, kind: blockOfUser}
		b.lent[key] = s
	}
	s.retain()
	return s
}

// A memoryGuard enforces WithMemoryLimit for all the loops of a Reactor. The goroutine that
// finds the limit exceeded evicts connections, before its own call returns.
type memoryGuard struct {
	budget
	loops []*Loop // fixed before any of them runs

	// mu guards the ranking. Its holder takes no other lock, and makes no system call.
	mu          sync.Mutex
	ranking     []suspect // the next to be evicted is last
	rankedUntil int64
}

// A suspect is a candidate for eviction. It has a token rather than a pointer, so that the
// ranking keeps no connection alive.
type suspect struct {
	loop  *Loop
	token token
	kept  int64 // all the memory that it keeps alive
	share int64 // the same, with shared memory divided among those who keep it
	input int64 // the part of share that is input
	since int64 // when it last made progress, by its loop's clock

	inGroup bool
}

func newMemoryGuard(limit int64) *memoryGuard {
	g := new(memoryGuard)
	g.limit, g.evict = limit, g.freeMemory
	return g
}

func (g *memoryGuard) watch(l *Loop) {
	g.open(&l.account)
	g.loops = append(g.loops, l)
}

// holdersHaveTooMuch reports whether eviction should continue. Eviction goes down to seven
// eighths of the limit, so that a server near the limit does not pass it with every reply. The
// logs of groups are not counted: aborting a connection does not free them, and their
// publishers empty them when necessary.
func (g *memoryGuard) holdersHaveTooMuch() bool {
	all, inLogs := g.held()
	return all-inLogs > g.limit-g.limit/8
}

// mostRankings bounds an eviction once memory is back under the limit. Otherwise it could go on
// for ever, with connections that are spared and then fill up again.
const mostRankings = 16

// freeMemory evicts holders, and may run on several goroutines at once. A suspect stays in the
// ranking until it has been dealt with. Otherwise another goroutine would go on to the next
// suspect, and might evict more than necessary.
func (g *memoryGuard) freeMemory() {
	for rankings := 0; g.holdersHaveTooMuch(); {
		next, ok := g.nextSuspect()
		if !ok {
			if rankings++; rankings > mostRankings && !g.exceeded() {
				return
			}
			if next, ok = g.rank(); !ok {
				return
			}
		}
		c := next.conn()
		aborted := c != nil && evict(c, next.kept, g.holdersHaveTooMuch)
		if g.dismiss(next); aborted {
			next.loop.QueueInLoop(g.warn) // The caller may be in the middle of a Write, which a logger could call.
		}
	}
}

func (g *memoryGuard) warn() {
	g.loops[0].log.once("reactor: aborting connections to stay within WithMemoryLimit", "limit", g.limit)
}

func (g *memoryGuard) nextSuspect() (_ suspect, ok bool) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if len(g.ranking) == 0 || realTime.clock() > g.rankedUntil {
		return suspect{}, false
	}
	return g.ranking[len(g.ranking)-1], true
}

func (g *memoryGuard) dismiss(s suspect) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if last := len(g.ranking) - 1; last >= 0 && g.ranking[last] == s {
		g.ranking = g.ranking[:last]
	}
}

// rank makes a new ranking, and returns its first suspect. Looking at every connection is slow,
// and peers decide how often the limit is passed, so a ranking is reused for twenty times as
// long as it took to make.
func (g *memoryGuard) rank() (first suspect, ok bool) {
	began := realTime.clock()
	var holders []suspect
	for _, l := range g.loops {
		for _, t := range l.tokens() {
			s := suspect{loop: l, token: t}
			if s.weigh(); s.kept > 0 {
				holders = append(holders, s)
			}
		}
	}
	if len(holders) == 0 {
		return suspect{}, false
	}
	ranking := largest(g.stalled(g.pardonReaders(holders)))
	g.mu.Lock()
	defer g.mu.Unlock()
	g.ranking, g.rankedUntil = ranking, began+20*(realTime.clock()-began)
	return ranking[len(ranking)-1], true
}

// longStall is the time without progress after which a holder always counts as stalled.
const longStall = time.Second

// pardonReaders weighs the holders that are reading their output by their input alone, if input takes
// more memory than that output does. Each keeps all of a shared backlog alive, and would otherwise seem
// the largest. A group's members always count as reading. A slow one can spend many seconds on what its
// kernel already has, which looks like a stall, and aborting it frees nothing that another member needs.
func (g *memoryGuard) pardonReaders(holders []suspect) []suspect {
	lately := g.loops[0].clock() - int64(readingLately)
	isReader := func(s suspect) bool { return (s.since > lately || s.inGroup) && s.share <= g.limit/4 }
	var input, read int64
	for _, s := range holders {
		if input += s.input; isReader(s) {
			read += s.share - s.input
		}
	}
	if input <= read {
		return holders
	}
	for i, s := range holders {
		if isReader(s) {
			holders[i].kept, holders[i].share = s.input, s.input
		}
	}
	return slices.DeleteFunc(holders, func(s suspect) bool { return s.kept == 0 })
}

// stalled returns the holders to evict first. It takes those that have gone longest without
// progress, until they account for half of the memory. It also takes every holder that has made
// no progress for longStall, or that alone has a quarter of the limit.
func (g *memoryGuard) stalled(holders []suspect) []suspect {
	slices.SortFunc(holders, func(a, b suspect) int { return cmp.Compare(a.since, b.since) })
	var total, older int64
	for _, s := range holders {
		total += s.share
	}
	threshold := g.loops[0].clock() - int64(longStall)
	for _, s := range holders {
		if older += s.share; 2*older >= total {
			threshold = max(threshold, s.since)
			break
		}
	}
	return slices.DeleteFunc(holders, func(s suspect) bool { return s.since > threshold && s.share <= g.limit/4 })
}

// largest returns the holders that keep at least half as much alive as the largest does, sorted
// with the largest last.
func largest(holders []suspect) []suspect {
	slices.SortFunc(holders, func(a, b suspect) int {
		return cmp.Or(cmp.Compare(a.kept, b.kept), cmp.Compare(b.since, a.since))
	})
	most := holders[len(holders)-1].kept
	return slices.Clone(holders[slices.IndexFunc(holders, func(s suspect) bool { return 2*s.kept >= most }):])
}

// conn returns nil if the suspect has gone, or is no connection.
func (s *suspect) conn() (c *Conn) {
	s.loop.mu.Lock()
	defer s.loop.mu.Unlock()
	if ch := s.loop.channels.lookup(s.token); ch != nil {
		c, _ = ch.owner.(*Conn)
	}
	return c
}

func (l *Loop) tokens() (all []token) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for slot := range l.channels.slots {
		all = append(all, l.channels.token(int32(slot)))
	}
	return all
}

// weigh finds what the suspect holds, which is nothing if it has gone. It takes the Conn's mu.
func (s *suspect) weigh() {
	c := s.conn()
	if c == nil {
		return
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if s.kept = c.keptAlive(); s.kept > 0 {
		s.share = int64(c.inputCharged) + c.out.box.fairShare() + c.transport.wire().fairShare()
		s.input, s.since, s.inGroup = int64(c.inputCharged), c.lastProgress(), c.out.member != nil
	}
}

// evict aborts c. It spares a connection that now keeps alive at most half of weighed, or that gets
// down to half by sending. It also spares c if needed returns false. It takes c.mu.
func evict(c *Conn, weighed int64, needed func() bool) (aborted bool) {
	c.mu.Lock()
	defer c.settleAndUnlock()
	tooMuch := func() bool { return c.keptAlive() > weighed/2 }
	if aborted = c.out.stillHasAfterSending(tooMuch) && needed(); aborted {
		c.abortWith(ErrMemoryLimit)
	}
	return aborted
}
