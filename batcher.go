package reactor

// A batcher decides whether a small Write from a goroutine goes straight to the
// kernel, or waits for the loop. A lone writer is best served by the first. When
// many goroutines write to one connection, the loop can send for them all at once.
type batcher struct {
	lastSend uint16 // in microseconds, which wrap around
	score    uint8  // Writes wait for the loop while this is batchFrom or more.
	gathered uint8  // how many have waited since the loop last sent
}

const (
	batchFrom  = 16
	maxScore   = 48
	crowdedGap = 50 // microseconds between sends that count as back to back
	worthwhile = 3  // Writes in a batch
	scoreStep  = 8  // what a batch adds to the score if it was worthwhile, and takes off if not
)

// waits notes a Write, and reports whether it should wait for the loop.
func (b *batcher) waits() bool {
	if b.score >= batchFrom {
		b.gathered = min(b.gathered+1, worthwhile)
		return true
	}
	now := uint16(realTime.clock() / 1000)
	b.score++
	if now-b.lastSend > crowdedGap {
		b.score = 0
	}
	b.lastSend = now
	return false
}

// noteInput keeps requests that each wait for their reply from adding up.
func (b *batcher) noteInput() {
	if b.score > 0 && b.score < batchFrom {
		b.score--
	}
}

// noteVisit goes on batching for as long as that pays.
func (b *batcher) noteVisit() {
	switch {
	case b.gathered == 0:
	case b.gathered >= worthwhile:
		b.score = min(b.score+scoreStep, maxScore)
	case b.score < batchFrom+scoreStep:
		b.score = 0
	default:
		b.score -= scoreStep
	}
	b.gathered = 0
}
