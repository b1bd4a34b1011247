package reactor

// A batcher decides whether a small Write from a goroutine goes straight to the kernel, or is
// queued for the loop. Sending at once is best for a lone writer. When many goroutines write to
// one connection, queuing lets the loop send all their Writes in one system call. Batching then
// takes a seventh of the CPU that separate sends do (benchmark: writers).
type batcher struct {
	lastSend uint16 // in microseconds, which wrap around
	score    uint8  // Writes wait for the loop while this is batchFrom or more.
	gathered uint8  // how many Writes have waited since the loop last sent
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

// noteInput lowers the score, so that a quick exchange of requests and replies does not start
// batching.
func (b *batcher) noteInput() {
	if b.score > 0 && b.score < batchFrom {
		b.score--
	}
}

// noteVisit keeps batching on while the batches are large enough to be worthwhile.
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
