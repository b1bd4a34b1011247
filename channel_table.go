package reactor

// A channelTable finds a Channel by its token. It is not indexed by descriptor,
// or every loop's table would span the descriptors of all.
type channelTable struct {
	slots []channelSlot
	free  int32 // the first free slot; len(slots) if there is none
}

type channelSlot struct {
	ch         *Channel
	generation int32
	nextFree   int32
}

func (t *channelTable) add(ch *Channel) {
	if int(t.free) == len(t.slots) {
		t.slots = append(t.slots, channelSlot{nextFree: t.free + 1})
	}
	s := &t.slots[t.free]
	s.ch, ch.slot, t.free = ch, t.free, s.nextFree
}

func (t *channelTable) remove(ch *Channel) {
	s := &t.slots[ch.slot]
	s.generation++
	s.ch, s.nextFree, t.free = nil, t.free, ch.slot
}

func (t *channelTable) tokenOf(ch *Channel) token {
	return token{ch.slot, t.slots[ch.slot].generation}
}

// lookup returns nil for the token of a Channel that has been removed.
func (t *channelTable) lookup(tok token) *Channel {
	if s := &t.slots[tok.slot]; s.generation == tok.generation {
		return s.ch
	}
	return nil
}
