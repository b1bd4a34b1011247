package reactor

import (
	"bytes"
	"math/rand/v2"
	"slices"
	"testing"
)

// FuzzOutbox reads its input as pairs of an operation and an argument, and does
// each to an outbox and to a plain list of writes.
func FuzzOutbox(f *testing.F) {
	for seed := range byte(8) {
		script := make([]byte, 300)
		rand.NewChaCha8([32]byte{seed}).Read(script)
		f.Add(script)
	}
	source := make([]byte, 3*maxChunk)
	rand.NewChaCha8([32]byte{}).Read(source)

	f.Fuzz(func(t *testing.T, script []byte) {
		type item struct {
			p        []byte
			reserved *segment // nil once filled
		}
		var memory account
		new(budget).open(&memory)
		o, packed := outbox{account: &memory}, newPage(make([]byte, 0, 4<<10), blockOfMessages)
		var want []item
		for script = script[:min(len(script), 600)]; len(script) >= 2; script = script[2:] {
			arg := int(script[1])
			p := source[len(script):][:1+2*arg*arg]
			place := slices.IndexFunc(want, func(it item) bool { return it.reserved != nil })
			switch op := script[0] % 14; {
			case op == 10:
				block := memory.borrow(p)
				o.share(p, block)
				o.pinShared()
				block.release()
				want = append(want, item{p: p})
			case op > 10: // A message for a group, which this member sometimes skips.
				if p = p[:1+arg]; len(packed.buf)+len(p) > cap(packed.buf) {
					packed = newPage(make([]byte, 0, 4<<10), blockOfMessages)
				}
				if packed.buf = append(packed.buf, p...); op < 13 {
					o.share(packed.buf[len(packed.buf)-len(p):], packed.blockFor(&memory))
					want = append(want, item{p: p})
				}
			case op < 4:
				o.write(p)
				want = append(want, item{p: p})
			case op == 4:
				want = append(want, item{reserved: o.reserve()})
			case op == 5 && place >= 0 && arg < 32:
				lostWrite := slices.ContainsFunc(want[place:], func(it item) bool { return it.p != nil })
				if lost := o.truncate(want[place].reserved); lost != lostWrite {
					t.Fatalf("truncate = %v, want %v", lost, lostWrite)
				}
				want = want[:place]
			case op <= 6 && place >= 0:
				p = p[:len(p)*min(arg%8, 1)] // some replies are empty
				o.fill(want[place].reserved, p)
				want[place] = item{p: p}
			default:
				o.passMarks()
				vec, size := o.gather(make([][]byte, 0, 4))
				sent := bytes.Join(vec, nil)[:min(size, 2*len(p))]
				o.consume(len(sent))
				for len(sent) > 0 {
					n := min(len(sent), len(want[0].p))
					if want[0].reserved != nil || !bytes.Equal(sent[:n], want[0].p[:n]) {
						t.Fatal("the wrong bytes left")
					}
					if sent, want[0].p = sent[n:], want[0].p[n:]; len(want[0].p) == 0 {
						want = want[1:]
					}
				}
			}

			total, largest := 0, 0
			o.pinShared()
			o.copySparse(0)
			if got, want := memory.memory.Load(), memoryOf(&o); got != want || o.kept != want {
				t.Fatalf("the account has %d bytes and the outbox %d, want %d", got, o.kept, want)
			}
			for _, it := range want {
				total, largest = total+len(it.p), max(largest, len(it.p))
			}
			// A write that has partly left may still be spared in full, up to a chunk.
			if o.size() != int64(total) || o.exceeds(int64(total-largest)) || total-largest > maxChunk && !o.exceeds(int64(total-largest-maxChunk-1)) {
				t.Fatalf("size %d, or the limit, is wrong for %d bytes of which %d are one write", o.size(), total, largest)
			}
		}
		if o.clear(); !o.empty() || o.size() != 0 || o.upkeep != 0 || o.kept != 0 || o.waste != 0 || len(o.pins) != 0 || memory.memory.Load() != 0 || memory.budget.lent != nil {
			t.Fatalf("clear left %+v, and %d bytes in the account", o, memory.memory.Load())
		}
	})
}

// memoryOf counts each shared block once.
func memoryOf(o *outbox) (total int64) {
	seen := make(map[*sharedBlock]bool)
	for s := o.head; s != nil; s = s.next {
		if total += s.memory(); s.block != nil && !seen[s.block] {
			total, seen[s.block] = total+s.block.size, true
		}
	}
	return total
}
