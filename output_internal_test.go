package reactor

import (
	"testing"
)

func TestWritesWaitForTheLoopOnlyWhileThatPays(t *testing.T) {
	var b batcher
	// backToBack makes a Write that follows the last with no gap.
	backToBack := func() bool { b.lastSend = uint16(realTime.clock() / 1000); return b.waits() }
	for i := range 1000 {
		if backToBack() {
			t.Fatalf("request %d of a lone writer waited", i)
		}
		b.noteInput()
	}
	for i := 0; !backToBack(); i++ {
		if i > 1000 {
			t.Fatal("a crowd's Writes never wait")
		}
	}
	for round := range 1000 {
		for range worthwhile {
			if !backToBack() {
				t.Fatalf("batching ended in round %d, while it paid", round)
			}
		}
		b.noteInput()
		b.noteVisit()
	}
	for lone := 0; backToBack(); lone++ {
		if b.noteVisit(); lone > maxScore/scoreStep {
			t.Fatalf("%d lone Writes have waited", lone)
		}
	}
}
