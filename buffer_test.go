package reactor_test

import (
	"bytes"
	"errors"
	"io"
	"math"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"testing/iotest"

	"github.com/google/go-cmp/cmp"
	"github.com/reactor/reactor"
)

const (
	opWrite = iota
	opWriteString
	opWriteByte
	opAppend
	opReadFrom
	opPrepend
	opGrow
	opReset
	opRead
	opReadByte
	opWriteTo
	opPeek
	opNext
	opDiscard
	opPeekLine
	opLine
	opCount
)

// FuzzBuffer reads its input as pairs of an operation and an argument, and does
// each to a Buffer and to a plain slice.
func FuzzBuffer(f *testing.F) {
	f.Add([]byte{opWrite, 40, opLine, 0, opLine, 0, opPrepend, 4, opPeekLine, 0, opNext, 9, opLine, 0})
	f.Add([]byte{opPrepend, 0, opPrepend, 8, opPrepend, 9, opReset, 0, opPrepend, 200, opWriteTo, 50})
	f.Add([]byte{opWrite, 100, opDiscard, 90, opPeekLine, 0, opGrow, 60, opAppend, 30, opLine, 0, opRead, 255})
	f.Add([]byte{opPeek, 255, opNext, 254, opDiscard, 253, opReadByte, 0, opRead, 0, opReadFrom, 240, opNext, 255})
	for seed := range byte(8) {
		script := make([]byte, 2000)
		rand.NewChaCha8([32]byte{seed}).Read(script)
		f.Add(script)
	}
	f.Fuzz(func(t *testing.T, script []byte) {
		m := &bufferModel{t: t, rng: rand.New(rand.NewPCG(1, 2))}
		for ; len(script) >= 2; script = script[2:] {
			m.op = script[0] % opCount
			storage := m.b.Cap()
			m.step(script[1])
			m.same(m.b.Len(), len(m.want))
			m.same(m.b.String(), string(m.want))
			m.same(string(m.b.Bytes()), string(m.want))
			m.same(m.b.Cap(), max(m.b.Cap(), storage, m.b.Len()+m.b.Available()))
		}
	})
}

type bufferModel struct {
	t    *testing.T
	rng  *rand.Rand
	op   byte
	b    reactor.Buffer
	want []byte
}

func (m *bufferModel) same(got, want any) {
	if got != want {
		m.t.Fatalf("operation %d: got %#v, want %#v", m.op, got, want)
	}
}

// text has line ends often enough to find, and seldom enough to wait for.
func (m *bufferModel) text(n int) []byte {
	const letters = "abcdefghijklmnopqrstuvwxyz\r\r\r\n"
	p := make([]byte, n)
	for i := range p {
		p[i] = letters[m.rng.IntN(len(letters))]
	}
	return p
}

func (m *bufferModel) take(n int) string {
	taken := m.want[:n]
	m.want = m.want[n:]
	return string(taken)
}

func (m *bufferModel) step(arg byte) {
	b, size := &m.b, int(arg)
	if m.op <= opPrepend {
		m.add(m.text(size))
		return
	}
	claimed := size // as from the wire
	if hostile := [...]int{math.MinInt, -1, math.MaxInt}; arg >= 253 {
		claimed = hostile[arg-253]
	}
	switch m.op {
	case opGrow:
		b.Grow(size)
		m.same(min(b.Available(), size), size)
	case opReset:
		b.Reset()
		m.want = nil
	case opRead:
		p := make([]byte, size)
		n, err := b.Read(p)
		m.same(err == io.EOF, len(m.want) == 0 && size > 0)
		m.same(string(p[:n]), m.take(min(size, len(m.want))))
	case opReadByte:
		c, err := b.ReadByte()
		if m.same(err == io.EOF, len(m.want) == 0); err == nil {
			m.same(c, m.take(1)[0])
		}
	case opWriteTo:
		w := &shortWriter{room: size}
		n, err := b.WriteTo(w)
		m.same(err == io.ErrShortWrite, size < len(m.want))
		m.same(int(n), len(w.got))
		m.same(w.got, m.take(min(size, len(m.want))))
	case opPeek, opNext:
		p, ok := b.Peek(claimed)
		if m.op == opNext {
			p, ok = b.Next(claimed)
		}
		m.view(p, ok, claimed >= 0 && claimed <= len(m.want), claimed)
		if ok && m.op == opNext {
			m.take(claimed)
		}
	case opDiscard:
		m.same(b.Discard(claimed), len(m.take(max(0, min(claimed, len(m.want))))))
	case opPeekLine, opLine:
		line, _, found := bytes.Cut(m.want, []byte("\n"))
		next := b.PeekLine
		if m.op == opLine {
			next = b.Line
		}
		p, ok := next()
		m.view(p, ok, found, len(bytes.TrimSuffix(line, []byte("\r"))))
		if ok && m.op == opLine {
			m.take(len(line) + 1)
		}
	}
}

func (m *bufferModel) add(p []byte) {
	switch b := &m.b; m.op {
	case opWrite:
		n, _ := b.Write(p)
		m.same(n, len(p))
	case opWriteString:
		n, _ := b.WriteString(string(p))
		m.same(n, len(p))
	case opWriteByte:
		for _, c := range p {
			b.WriteByte(c)
		}
	case opAppend:
		b.Write(append(b.AvailableBuffer(), p...))
	case opReadFrom:
		n, err := b.ReadFrom(iotest.HalfReader(bytes.NewReader(p)))
		m.same(int(n), len(p))
		m.same(err, nil)
	case opPrepend:
		b.Prepend(p)
		m.want = slices.Concat(p, m.want)
		return
	}
	m.want = append(m.want, p...)
}

// view checks an all-or-nothing result of n bytes.
func (m *bufferModel) view(p []byte, ok, wantOK bool, n int) {
	if m.same(ok, wantOK); !ok {
		n = 0
	}
	m.same(string(p), string(m.want[:n]))
	m.same(cap(p), n) // or an append to it would overwrite unread bytes
}

type shortWriter struct {
	room int
	got  string
}

func (w *shortWriter) Write(p []byte) (int, error) {
	w.got = string(p[:min(len(p), w.room)])
	return len(w.got), nil
}

func TestBufferAllocatesNothingInSteadyState(t *testing.T) {
	var b reactor.Buffer
	b.WriteString(strings.Repeat("backlog\n", 100))
	cycle := func() {
		for range 1000 {
			b.WriteString("message\n")
			b.Line()
			b.Prepend([]byte{1, 2, 3, 4})
			b.Discard(4)
		}
	}
	if n := testing.AllocsPerRun(10, cycle); n != 0 || b.Cap() > 4096 {
		t.Errorf("%v allocations, and %d bytes of storage for %d", n, b.Cap(), b.Len())
	}
}

func TestAnEmptiedBufferReusesItsStorage(t *testing.T) {
	var b reactor.Buffer
	b.Write(make([]byte, 5000))
	storage := b.Cap()
	b.Discard(5000)
	if b.Write(make([]byte, 5000)); b.Cap() != storage {
		t.Errorf("it grew from %d to %d", storage, b.Cap())
	}
}

func TestBufferPrependOfEightBytesMovesNothing(t *testing.T) {
	var b reactor.Buffer
	for range 2 {
		b.WriteString("body")
		body := &b.Bytes()[0]
		b.Prepend([]byte("12345678"))
		if &b.Bytes()[8] != body {
			t.Error("the body moved")
		}
		b.Reset()
	}
}

func TestBufferLineDoesNotSearchTheSameBytesTwice(t *testing.T) {
	var b reactor.Buffer
	b.WriteString("abc")
	b.Line()
	b.Bytes()[1] = '\n' // only a second search could find it
	b.WriteString(strings.Repeat("d", 1000))
	if line, ok := b.Line(); ok {
		t.Errorf("found %q", line)
	}
}

func TestBufferReadFromKeepsWhatCameBeforeAnError(t *testing.T) {
	var b reactor.Buffer
	n, err := b.ReadFrom(io.MultiReader(strings.NewReader("some"), iotest.ErrReader(io.ErrClosedPipe)))
	if diff := cmp.Diff([]any{int64(4), "some", true}, []any{n, b.String(), errors.Is(err, io.ErrClosedPipe)}); diff != "" {
		t.Error(diff)
	}
}
