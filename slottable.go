package reactor

// A token identifies a value to the kernel, which must not hold Go pointers. The generation
// tells a slot's present value from its earlier ones.
type token struct{ slot, generation int32 }

// A slotTable finds a value by its token. A loop's channels are not indexed by descriptor,
// because every loop's table would then need a slot for every descriptor of the process.
type slotTable[T any] struct {
	slots []tableSlot[T]
	free  int32 // the first free slot, or len(slots) if there is none
}

type tableSlot[T any] struct {
	value      *T
	generation int32
	nextFree   int32
}

func (t *slotTable[T]) add(value *T) (slot int32) {
	if int(t.free) == len(t.slots) {
		t.slots = append(t.slots, tableSlot[T]{nextFree: t.free + 1})
	}
	slot = t.free
	t.slots[slot].value, t.free = value, t.slots[slot].nextFree
	return slot
}

func (t *slotTable[T]) remove(slot int32) {
	s := &t.slots[slot]
	s.generation++
	s.value, s.nextFree, t.free = nil, t.free, slot
}

func (t *slotTable[T]) token(slot int32) token { return token{slot, t.slots[slot].generation} }

// lookup returns nil for the token of a value that has been removed.
func (t *slotTable[T]) lookup(tok token) *T {
	if s := &t.slots[tok.slot]; s.generation == tok.generation {
		return s.value
	}
	return nil
}
