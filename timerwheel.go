package reactor

import (
	"math"
	"math/bits"
)

// never is the deadline that does not come.
const never = math.MaxInt64

// A wheel is a hierarchical timing wheel. It has no clock: times are nanoseconds that the caller
// supplies.
//
// Think of a tick number as digits in base 1<<shift, with one level for each digit. An entry's
// level is the highest digit in which its tick differs from the current tick, and the value of
// that digit selects its slot. When time reaches a slot, its entries are filed again, either at
// a lower level or in the due list.
type wheel[T any] struct {
	tick     int64 // nanoseconds
	shift    int
	current  int64 // in ticks
	earliest int64 // no slot starts before this
	count    int
	levels   []wheelLevel[T] // each made on first use
	due      wheelSlot[T]
	refiling *wheelSlot[T] // the slot that advance has begun to empty, or nil
}

// refileBudget is the most entries that one call of advance moves. A slot can hold millions of
// entries.
const refileBudget = 4096

type wheelLevel[T any] struct {
	slots    []wheelSlot[T]
	occupied []uint64 // one bit for each slot; may stay set after the slot empties
}

type wheelSlot[T any] struct {
	head, tail *wheelEntry[T]
	start      int64
}

type wheelEntry[T any] struct {
	next, prev *wheelEntry[T]
	slot       *wheelSlot[T] // nil unless pending
	when       int64
	job        T
}

// newWheel rounds slots up to a power of two.
func newWheel[T any](slots int, tick int64) *wheel[T] {
	w := &wheel[T]{tick: tick, shift: bits.Len(uint(slots - 1)), earliest: never}
	w.levels = make([]wheelLevel[T], 62/w.shift+1)
	w.due.start = never
	return w
}

// set schedules e for when, whether or not it is pending.
func (w *wheel[T]) set(e *wheelEntry[T], when, now int64) {
	e.when = when
	if e.slot != nil && when > now && when > e.slot.start {
		return // The entry's present slot comes up before when, and it is filed again then.
	}
	w.remove(e)
	w.count++
	if when <= now && w.advance(now) { // Advancing first keeps overdue entries ahead of e.
		w.due.push(e)
	} else {
		w.file(e)
	}
}

// repeat schedules the next run of a periodic entry that was due, and skips the runs that were
// missed. A run that falls within the present tick does not count as missed, because deadlines
// are rounded up to a tick.
func (w *wheel[T]) repeat(e *wheelEntry[T], period, now int64) {
	now = max(now-now%w.tick, e.when)
	w.set(e, now+min(period-(now-e.when)%period, never-now), now)
}

func (w *wheel[T]) file(e *wheelEntry[T]) {
	tick := (e.when-1)/w.tick + 1 // rounded up: never early
	if tick <= w.current {
		w.due.push(e)
		return
	}
	depth := (bits.Len64(uint64(tick^w.current)) - 1) / w.shift
	level := &w.levels[depth]
	if level.slots == nil {
		level.slots = make([]wheelSlot[T], 1<<w.shift)
		level.occupied = make([]uint64, (len(level.slots)+63)/64)
	}
	low := depth * w.shift
	i := uint(tick>>low) & uint(len(level.slots)-1)
	slot := &level.slots[i]
	if slot.head == nil {
		level.occupied[i/64] |= 1 << (i % 64)
		slot.start = never
		if first := tick >> low << low; first <= never/w.tick {
			slot.start = first * w.tick
		}
		w.earliest = min(w.earliest, slot.start)
	}
	slot.push(e)
}

// remove reports whether e was pending.
func (w *wheel[T]) remove(e *wheelEntry[T]) bool {
	if e.slot == nil {
		return false
	}
	e.slot.unlink(e)
	w.count--
	return true
}

// next returns a time before which advance and popDue have nothing to do.
func (w *wheel[T]) next() int64 {
	switch {
	case w.count == 0:
		return never
	case w.due.head != nil:
		return 0
	}
	return w.earliest
}

// advance moves what is due at now to w.due, in order of tick. It returns false if it uses up
// its budget first. The method next then reports that work remains.
func (w *wheel[T]) advance(now int64) (caughtUp bool) {
	for budget := refileBudget; w.refiling != nil || w.beginSlot(now); w.refiling = nil {
		for slot := w.refiling; slot.head != nil; budget-- {
			if budget == 0 {
				return false
			}
			e := slot.head
			slot.unlink(e)
			w.file(e)
		}
	}
	w.current = max(w.current, now/w.tick) // Callers read their clocks at different moments.
	return true
}

// beginSlot moves the present to the earliest slot, if its time has come.
func (w *wheel[T]) beginSlot(now int64) bool {
	if w.earliest > now {
		return false
	}
	slot := w.firstSlot()
	if slot == nil {
		w.earliest = never
		return false
	}
	w.earliest = slot.start
	if slot.start > now {
		return false
	}
	w.current, w.refiling = slot.start/w.tick, slot
	return true
}

// popDue removes and returns the first due entry. It leaves an entry whose deadline is after
// now, so that a timer that keeps resetting itself cannot keep the caller busy for ever.
func (w *wheel[T]) popDue(now int64) *wheelEntry[T] {
	e := w.due.head
	if e == nil || e.when > now {
		return nil
	}
	w.remove(e)
	return e
}

// clear removes every entry.
func (w *wheel[T]) clear() {
	for slot := &w.due; slot != nil; slot = w.firstSlot() {
		for slot.head != nil {
			w.remove(slot.head)
		}
	}
}

// firstSlot returns the earliest slot with entries. Every slot of a level comes before all those of
// the level above.
func (w *wheel[T]) firstSlot() *wheelSlot[T] {
	for _, level := range w.levels {
		for i := range level.occupied {
			for word := &level.occupied[i]; *word != 0; *word &= *word - 1 {
				if slot := &level.slots[i*64+bits.TrailingZeros64(*word)]; slot.head != nil {
					return slot
				}
			}
		}
	}
	return nil
}

func (s *wheelSlot[T]) push(e *wheelEntry[T]) {
	e.slot, e.prev = s, s.tail
	if s.tail == nil {
		s.head = e
	} else {
		s.tail.next = e
	}
	s.tail = e
}

func (s *wheelSlot[T]) unlink(e *wheelEntry[T]) {
	if e.prev == nil {
		s.head = e.next
	} else {
		e.prev.next = e.next
	}
	if e.next == nil {
		s.tail = e.prev
	} else {
		e.next.prev = e.prev
	}
	e.next, e.prev, e.slot = nil, nil, nil
}
