package reactor

import (
	"math/bits"
	"sync"
)

const (
	readSize = 64 << 10 // the most that one connection reads in one turn
	carry    = 16 << 10 // leftovers up to this size are copied in front of a read
)

// A readArea is the memory that all connections of a loop read into. A
// connection keeps only what its handler leaves, so an idle one holds nothing.
type readArea struct {
	mem     []byte  // carry bytes, then readSize bytes
	view    *Buffer // of mem, during a callback
	encoded []byte
}

// space returns where to read to.
func (a *readArea) space() []byte {
	if a.mem == nil {
		a.mem, a.view = newStorage(carry + readSize)[:carry+readSize], new(Buffer)
	}
	return a.mem[carry:]
}

// encodedSpace returns where to read input that has to be decoded into space. It is smaller
// than space by one TLS record, because the start of a record may have been read earlier, and
// the decoded text must still fit.
func (a *readArea) encodedSpace() []byte {
	if a.encoded == nil {
		a.encoded = make([]byte, readSize-16<<10)
	}
	return a.encoded
}

// join returns a Buffer of leftover, which may be nil, followed by the n bytes
// just read. Storage that has to grow doubles, or grows by maxGrowth if that is
// less and not 0.
func (a *readArea) join(leftover *Buffer, n int, maxGrowth int64) *Buffer {
	fresh := a.space()[:n]
	switch {
	case leftover == nil:
		*a.view = Buffer{buf: a.mem[:carry+n], r: carry}
	case n > 0 && leftover.Len() <= carry && leftover.room() == 0:
		*a.view = *leftover
		a.view.moveTo(a.mem, carry-leftover.Len())
		a.view.buf = a.mem[:carry+n]
	default:
		switch size, old := headroom+leftover.Len()+n, leftover.buf; {
		case n <= leftover.Available():
		case maxGrowth > 0 && int64(size) > maxGrowth:
			leftover.moveTo(make([]byte, 0, size+int(maxGrowth)), headroom)
		case size > cap(old) && isPooledSize(size):
			leftover.moveTo(newStorage(size), headroom)
			recycleStorage(old)
		}
		leftover.Write(fresh)
		return leftover
	}
	return a.view
}

// keep returns the unconsumed part of in, which is the result of join, or nil if nothing
// remains. The returned storage belongs to the connection, and is not much larger than needed.
// Room that Grow asked for is kept too, up to limit.
func (a *readArea) keep(leftover, in *Buffer, limit int) *Buffer {
	size := max(in.Len(), min(in.Len()+in.room(), limit))
	if in == a.view {
		if size > carry && storageClass(headroom+size) == storageClass(in.Cap()) && in.Cap() == cap(a.mem) {
			a.mem, a.view = nil, nil // A copy would take as much memory, so the connection gets the area itself.
			return in
		}
		defer func() { *in = Buffer{} }() // It may have grown into storage of its own.
	}
	if size == 0 {
		return nil
	}
	fits := func(b *Buffer) bool { return b != nil && b.Cap() >= headroom+size && b.Cap()/4 <= size+minChunk }
	switch {
	case in == leftover && fits(in):
		return in
	case in != leftover && fits(in) && &in.buf[0] != &a.mem[0]:
		return new(*in)
	case in == leftover || !fits(leftover):
		leftover = &Buffer{buf: newStorage(headroom + size)}
	}
	storage := leftover.buf
	*leftover = *in
	leftover.moveTo(storage, headroom)
	return leftover
}

// Storage for a large unfinished message is pooled. Without that, allocating and collecting it
// costs several times as much as receiving the message: see the benchmark row ws-text. The sizes
// double from 24 KiB, so a message whose payload is a power of two has room for its header too.
const smallestPooledStorage = 24 << 10

var storagePools [7]sync.Pool

func isPooledSize(size int) bool { return size > carry && storageClass(size) < len(storagePools) }

func storageClass(size int) int { return bits.Len(uint(size-1) / smallestPooledStorage) }

// newStorage returns an empty slice with room for at least size bytes.
func newStorage(size int) []byte {
	if !isPooledSize(size) {
		return make([]byte, 0, size)
	}
	class := storageClass(size)
	if p, ok := storagePools[class].Get().(*[]byte); ok {
		return *p
	}
	return make([]byte, 0, smallestPooledStorage<<class)
}

// recycleStorage takes storage that nothing uses any more, whether or not it is from a pool.
func recycleStorage(p []byte) {
	if size := cap(p); isPooledSize(size) && size == smallestPooledStorage<<storageClass(size) {
		storagePools[storageClass(size)].Put(new(p[:0]))
	}
}

// poison overwrites the input that a callback was given, except for the bytes that remain in
// kept. A slice that the callback held for too long then shows garbage at once.
func poison(lent []byte, in, kept *Buffer) {
	if in == kept {
		consumed := max(0, len(lent)-in.Len())
		lent = in.buf[max(0, in.r-consumed):in.r]
	}
	scribble(lent)
}

func scribble(p []byte) {
	for i := range p {
		p[i] = 0xDD
	}
}
