package reactor

import (
	"cmp"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"time"
)

// A wheelModel keeps a sorted slice beside a wheel, on a fake clock.
type wheelModel struct {
	t       *testing.T
	w       *wheel[int64] // an entry's job is when the model wants it due
	now     int64
	pending []*wheelEntry[int64]
}

func (m *wheelModel) set(e *wheelEntry[int64], d time.Duration) {
	m.forget(e)
	when := after(m.now, d)
	switch ticks := (when-1)/m.w.tick + 1; {
	case when == m.now:
		e.job = when
	case ticks > never/m.w.tick:
		e.job = never
	default:
		e.job = ticks * m.w.tick
	}
	i, _ := slices.BinarySearchFunc(m.pending, e.job, func(e *wheelEntry[int64], due int64) int { return cmp.Compare(e.job, due) })
	m.pending = slices.Insert(m.pending, i, e)
	m.w.set(e, when, m.now)
}

func (m *wheelModel) forget(e *wheelEntry[int64]) bool {
	i := slices.Index(m.pending, e)
	if i >= 0 {
		m.pending = slices.Delete(m.pending, i, i+1)
	}
	return i >= 0
}

func (m *wheelModel) stop(e *wheelEntry[int64]) {
	if got, want := m.w.remove(e), m.forget(e); got != want {
		m.t.Fatalf("remove = %v, want %v", got, want)
	}
}

// advance checks that exactly the entries due at now come out, in order, and
// calls fired, if any, for each.
func (m *wheelModel) advance(now int64, fired func(*wheelEntry[int64])) {
	m.now = now
	m.w.advance(now)
	for e := m.w.popDue(now); e != nil; e = m.w.popDue(now) {
		if len(m.pending) == 0 || e.job > now || e.job != m.pending[0].job || !m.forget(e) {
			m.t.Fatalf("at %d: an entry due at %d came early, twice or out of order", now, e.job)
		}
		if fired != nil {
			fired(e)
		}
	}
	switch next := m.w.next(); {
	case m.w.count != len(m.pending):
		m.t.Fatalf("count = %d, want %d", m.w.count, len(m.pending))
	case next <= now:
		m.t.Fatalf("at %d: next = %d, so a loop would spin", now, next)
	case len(m.pending) > 0 && next > m.pending[0].job:
		m.t.Fatalf("at %d: next = %d, but an entry is due at %d", now, next, m.pending[0].job)
	}
}

// runOut wakes only when the wheel asks, as an idle loop does.
func (m *wheelModel) runOut() {
	for len(m.pending) > 0 && m.pending[0].job != never {
		m.advance(max(m.now, m.w.next()), nil)
	}
}

func eachWheel(t *testing.T, f func(m *wheelModel)) {
	for _, slots := range []int{2, 3, 8, 64, 100, 256, 65536} {
		for _, tick := range []int64{1, 7, int64(time.Millisecond)} {
			t.Run(fmt.Sprintf("%d slots of %dns", slots, tick), func(t *testing.T) {
				f(&wheelModel{t: t, w: newWheel[int64](slots, tick)})
			})
		}
	}
}

func TestWheelIsExactAcrossEveryLevelsBoundary(t *testing.T) {
	eachWheel(t, func(m *wheelModel) {
		tick := m.w.tick
		for span := int64(1); span < never/tick/256; span <<= 1 {
			for before := range int64(4) {
				// Start a few ticks short of a multiple of span, and partway through one.
				boundary := ((m.now/tick+before)/span + 1) * span
				m.advance((boundary-before)*tick+before%tick, nil)
				for offset := int64(-3); offset <= 3; offset++ {
					for _, d := range []int64{offset * tick, (span + offset) * tick, (span+before)*tick + offset} {
						m.set(new(wheelEntry[int64]), time.Duration(d))
					}
				}
				m.runOut()
			}
		}
	})
}

func TestWheelMatchesASortedSliceOverYears(t *testing.T) {
	eachWheel(t, func(m *wheelModel) {
		rng := rand.New(rand.NewPCG(uint64(m.w.shift), uint64(m.w.tick)))
		entries := make([]wheelEntry[int64], 100)
		pick := func() *wheelEntry[int64] { return &entries[rng.IntN(len(entries))] }
		delay := func() time.Duration { return 1 + time.Duration(rng.Int64()>>(1+rng.IntN(62))) }
		fired := func(e *wheelEntry[int64]) {
			switch rng.IntN(4) {
			case 0:
				m.set(e, delay())
			case 1:
				m.stop(e)
			case 2:
				m.stop(pick())
			}
		}
		for range 5000 {
			switch rng.IntN(8) {
			case 0, 1, 2:
				m.set(pick(), delay())
			case 3:
				m.set(pick(), []time.Duration{0, -1, -never - 1, never}[rng.IntN(4)])
			case 4:
				m.stop(pick())
			case 5: // the loop has stalled, and a timer is armed before it turns again
				m.now += int64(delay() >> 10)
				m.set(pick(), delay())
			case 6:
				m.advance(m.now+int64(delay()>>10), fired)
			case 7:
				m.advance(max(m.now, min(m.w.next(), m.now+int64(24*time.Hour))), fired)
			}
		}
		if m.now < int64(2*365*24*time.Hour) {
			m.t.Errorf("only %v passed", time.Duration(m.now))
		}
		m.w.clear()
		if m.w.count != 0 || slices.ContainsFunc(entries, func(e wheelEntry[int64]) bool { return e.slot != nil }) {
			m.t.Error("clear left an entry")
		}
	})
}

func TestARepeatingEntryKeepsItsBeatInEveryPhase(t *testing.T) {
	const tick, wakeUp = 1000, 50
	for _, period := range []int64{tick, tick + 10, 3 * tick} {
		for phase := int64(0); phase < tick; phase += 7 {
			w, e := newWheel[int64](8, tick), new(wheelEntry[int64])
			w.set(e, phase+period, phase)
			for beat := int64(1); beat < 200; {
				now := w.next() + wakeUp
				if w.advance(now); w.popDue(now) == nil {
					continue
				}
				if e.when != phase+beat*period {
					t.Fatalf("period %d, phase %d: beat %d was for %d", period, phase, beat, e.when)
				}
				w.repeat(e, period, now)
				beat++
			}
		}
	}
}

func TestWheelMovesACrowdedSlotInPieces(t *testing.T) {
	const tick, count = 1000, 10 * refileBudget
	w, entries := newWheel[int64](256, tick), make([]wheelEntry[int64], count)
	rng := rand.New(rand.NewPCG(1, 1))
	for i := range entries {
		w.set(&entries[i], (256+rng.Int64N(200))*tick, 0)
	}
	fired, last := 0, int64(0)
	for now := int64(256 * tick); fired < count; now = max(now, w.next()) + tick/4 {
		slots := make([]*wheelSlot[int64], count)
		for i := range entries {
			slots[i] = entries[i].slot
		}
		w.advance(now)
		moved := 0
		for i := range entries {
			if entries[i].slot != slots[i] {
				moved++
			}
		}
		if moved > refileBudget {
			t.Fatalf("one call moved %d entries, want at most %d", moved, refileBudget)
		}
		for e := w.popDue(now); e != nil; e = w.popDue(now) {
			if e.when < last || e.when > now {
				t.Fatalf("at %d: an entry for %d came after one for %d", now, e.when, last)
			}
			fired, last = fired+1, e.when
		}
	}
}
