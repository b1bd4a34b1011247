package reactor

import (
	"io"
	"math"
	"math/bits"
	"sync"
	"time"
	"unsafe"
)

// A connInput takes a connection's input from the socket to OnData, and holds it back during a
// pause or to keep the pace that PaceReads sets. In the comments on its methods, c is that
// connection and mu is c.mu.
type connInput struct {
	buf      *Buffer     // what OnData left, or nil; during a callback, its argument
	reader   *connReader // nil until Blocking has had input
	received int64
}

// conn returns the Conn of which i is a field, as connOutput.conn does.
func (i *connInput) conn() *Conn {
	return (*Conn)(unsafe.Add(unsafe.Pointer(i), -int(unsafe.Offsetof(Conn{}.in))))
}

// isReady reports whether there is something to give a handler that is ready for it.
func (i *connInput) isReady() bool {
	c := i.conn()
	return c.has(pendingOffer|pendingEOF) || c.input == inputOpen && (i.transportIsReady() || c.stage == broken && !i.awaitsLast())
}

// awaitsLast reports whether a broken connection's transport has yet to say if there is more input.
func (i *connInput) awaitsLast() bool {
	c := i.conn()
	return c.stage == broken && c.transport.status() == transportBusy
}

func (i *connInput) transportIsReady() bool {
	c := i.conn()
	status := c.transport.status()
	return status == transportHasWork || status == transportNeedsInput && c.has(pendingRead)
}

// offerLeftover gives OnData the input that it left when reading paused. The socket is not
// read again until OnData has seen that input and not paused, so leftovers cannot pile up.
func (i *connInput) offerLeftover() {
	c := i.conn()
	if c.admitInput() {
		i.offer(0)
		i.keepPace(0)
	} else if early := i.received == 0 && i.buf != nil; c.input == inputSkimmed && c.stage <= broken || early && i.roomToSkim() > 0 {
		i.skim(0) // Early input came with the handshake, so no read has skimmed it.
	}
}

// roomToSkim returns how much may be read now for the protocol, although the handler cannot get it.
func (i *connInput) roomToSkim() int {
	c := i.conn()
	switch {
	case c.protocol == nil || c.stage != established && c.stage != broken || c.has(pendingSetup):
		return 0
	case c.input == inputSkimmed:
		return readSize
	case c.input != inputOpen || !c.has(pendingFarewell) && (c.pauses == 0 || c.stage == broken):
		return 0
	case i.buf == nil, c.finishesWork() && i.buf.Len() < c.cfg.inputLimit: // After a reset, no more can come.
		return i.readLimit(c.protocol.roomAhead(0))
	}
	return i.readLimit(c.protocol.roomAhead(i.buf.Len()))
}

// seekFarewell has the protocol skim the waiting input. After a reset the search stays pending while
// receive can read ahead, since a farewell that came first means that the reset is to cancel no work.
func (i *connInput) seekFarewell() {
	c := i.conn()
	if c.stage != broken {
		c.take(pendingFarewell) // Work that ends while skim has released mu asks again.
	}
	if i.canOfferAgain() && c.open() {
		i.skim(0)
	}
	if c.stage == broken && i.roomToSkim() == 0 {
		c.settleReset()
	}
}

func (i *connInput) canSkim() bool {
	c := i.conn()
	return c.input == inputSkimmed && c.has(pendingOffer) && c.stage == established || i.roomToSkim() > 0 && i.transportIsReady()
}

// skim is offer for input that only the protocol may see for now.
func (i *connInput) skim(n int) {
	c := i.conn()
	closing := c.closing()
	i.lend(n, func(_ *Conn, in *Buffer) error { c.protocol.skim(in, closing); return nil })
	if closing {
		c.take(pendingOffer)
	} else {
		i.offerAgain()
	}
}

// receive reads the socket at most once, or splices up to a budget, so that no connection can
// monopolise the loop. It passes on what it finds.
func (i *connInput) receive() {
	c := i.conn()
	switch admitted := c.admitInput(); {
	case admitted && c.has(pendingOffer), c.owesOpen(): // Leftover input or OnOpen comes first, in the next visit.
	case admitted && c.input == inputOpen && i.canSplice() && i.splice():
	case admitted && c.input == inputOpen:
		if n := i.read(i.readLimit(readSize)); n > 0 {
			i.offer(n)
			i.keepPace(n)
		}
	case i.roomToSkim() > 0:
		if n := i.read(i.roomToSkim()); n > 0 {
			i.skim(n)
			i.readPace().noteUnpaced(n)
		}
	case i.keepsLast():
	case c.outwaitsPause() && c.input == inputOpen: // It waits only if there is something to wait for.
		if n := i.read(i.readLimit(readSize)); n > 0 {
			i.lend(n, func(*Conn, *Buffer) error { return nil })
			i.readPace().noteUnpaced(n)
		}
	case c.discarding(), c.stage == broken: // A broken connection does not wait for PauseRead or a sink.
		i.discard()
	}
	if store := c.transport.takeCallback(); store != nil {
		c.call(store)
	}
	if c.has(pendingEOF) && !c.has(pendingOffer) && c.delivering() {
		i.announceEOF()
	}
}

// keepsLast reports whether a broken connection has input that is waiting for a pause to end, that
// has yet to come from its transport or be skimmed, or whose work or then callback has yet to finish.
func (i *connInput) keepsLast() bool {
	c := i.conn()
	return c.outwaitsPause() && (i.buf != nil || c.pauses&pausesWithInput != 0 || c.awaiting() && c.takesLastMessages()) ||
		i.awaitsLast() || c.has(pendingFarewell) && c.stage == broken || c.finishesWork()
}

// read puts up to limit bytes of decoded input in the loop's read area, and returns how many. It
// acts on an error or the end of the stream.
func (i *connInput) read(limit int) int {
	c := i.conn()
	var input []byte
	var readErr error
	text := c.ch.loop.area.space()[:limit]
	if c.transport.status() == transportNeedsInput {
		space := c.transport.readSpace(&c.ch.loop.area)
		input, readErr = i.readSocket(space[:min(len(space), limit)])
	}
	n, err := c.transport.decode(text, input, readErr)
	c.noteReadSize(n)
	switch {
	case err == nil, err == errWouldBlock && readErr == nil: // Part of a record may have come, so more may follow.
	case c.stage == broken && c.has(pendingFarewell):
		c.settleReset() // What was read ahead has yet to be delivered.
	case c.finishesWork():
		c.apply(finReceived)
	case err != errWouldBlock && err != io.EOF && c.pauses != 0 && c.stage == established:
		c.failSocket(err) // What was read ahead of the failure is still delivered.
	case err != errWouldBlock && err != io.EOF:
		c.failTransport(err)
	case c.stage == broken:
		c.abortWith(nil) // All that came before the failure has been delivered.
	case err == io.EOF:
		c.apply(peerEnded)
		c.pending |= pendingEOF
	}
	return n
}

// giveUp ends the input of a peer that has fallen silent. It returns an error if the transport holds
// part of a TLS record, which crypto/tls reveals only at an EOF.
func (i *connInput) giveUp() error {
	if _, err := i.conn().transport.decode(make([]byte, 1), nil, io.EOF); err != io.EOF {
		return errHalfARecord
	}
	return nil
}

// readSocket returns the part of space that it filled.
func (i *connInput) readSocket(space []byte) ([]byte, error) {
	c := i.conn()
	if !c.take(pendingRead) && c.stage != broken {
		return nil, errWouldBlock
	}
	n, err := c.transport.recv(c.sock(), space)
	if err == io.EOF && c.stage != broken {
		c.apply(finReceived)
	}
	i.noteReceived(n)
	return space[:n], err
}

func (i *connInput) noteReceived(n int) {
	c := i.conn()
	if n > 0 {
		i.received += int64(n)
		c.ch.loop.counters.bytesIn.Add(int64(n))
		c.noteHeard()
		c.out.batcher.noteInput()
	}
}

// discard reads and drops input that no handler will get. A broken connection is aborted
// instead of being read further.
func (i *connInput) discard() {
	c := i.conn()
	i.buf = nil
	input, err := i.readSocket(c.transport.readSpace(&c.ch.loop.area))
	if refusal := c.transport.discard(c.ch.loop.area.space(), input); refusal != nil {
		c.abortWith(refusal)
	} else if c.stage == broken {
		c.abortWith(nil)
	} else if err != nil && err != io.EOF && err != errWouldBlock {
		c.failSocket(err)
	}
}

// offer calls OnData with the leftover input and the n bytes just received.
func (i *connInput) offer(n int) {
	c := i.conn()
	c.take(pendingOffer)
	if c.handler.OnData == nil {
		i.buf = nil
	}
	if c.handler.OnData == nil || n == 0 && (i.buf == nil || i.buf.Len() == 0) && c.protocol == nil { // A protocol may hold a message elsewhere.
		return
	}
	c.noteDelivery()
	changes := c.sinkChanges()
	i.lend(n, c.handler.OnData)
	switch {
	case i.buf == nil && c.protocol != nil && c.protocol.heldInput() > 0:
	case i.buf == nil:
		c.take(pendingOffer)
	case !c.delivering() || c.sinkIsFull() || c.sinkChanges() != changes:
		c.pending |= pendingOffer // OnData may have stopped for a sink, even one that has recovered since.
	case !c.has(pendingOffer) && i.buf.Len() > c.cfg.inputLimit:
		c.abortWith(ErrInputLimit)
	}
}

// lend calls f with the input, and keeps what f leaves.
func (i *connInput) lend(n int, f func(*Conn, *Buffer) error) {
	c := i.conn()
	area, leftover := &c.ch.loop.area, i.buf
	in := area.join(leftover, n, c.ch.loop.cfg.memoryLimit/8)
	lent, storage := in.Bytes(), []byte(nil)
	if leftover != nil {
		storage = leftover.buf
	}
	i.buf = in
	c.call(func() error { return f(c, in) })
	i.buf = area.keep(leftover, in, c.cfg.inputLimit)
	if raceEnabled {
		poison(lent, in, i.buf)
	}
	if cap(storage) > carry && (i.buf == nil || &i.buf.buf[:1][0] != &storage[:1][0]) {
		recycleStorage(storage)
	}
}

// framesBetweenClocks spares quick frames the cost of reading the clock.
const framesBetweenClocks = 8

// nextFrame reports whether Frames should go on to the next frame of in. If the visit has used
// up its time, the remaining input waits for the next visit. It takes mu.
func (i *connInput) nextFrame(in *Buffer, count int) (wanted bool) {
	c := i.conn()
	c.mu.Lock()
	defer c.mu.Unlock()
	if in != i.buf { // Only OnData's own Buffer is offered again, so no time limit applies to this one.
		replaced := c.has(pendingHandler) && c.has(pendingOpen)
		return c.stage != handshaking && !c.closing() && !replaced && c.pauses == 0 && !c.sinkIsFull()
	}
	if c.sinkIsFull() || count%framesBetweenClocks == 0 && i.canOfferAgain() && c.ch.loop.visitIsOver() {
		i.offerAgain()
		return false
	}
	return c.delivering()
}

// receiveFirst gives a new connection the input that was read before it came to the loop.
func (i *connInput) receiveFirst(input []byte) {
	if len(input) > 0 {
		i.buf = new(Buffer)
		i.buf.Write(input)
		i.offerAgain()
	}
}

func (i *connInput) announceEOF() {
	c := i.conn()
	if j := i.serveJob(); j != nil { // The handler hears of it when serve has returned.
		j.noteEOF()
		return
	}
	c.take(pendingEOF)
	switch {
	case c.handler.OnEOF != nil:
		i.lend(0, c.handler.OnEOF)
	case i.buf != nil && i.buf.Len() > 0:
		c.close(io.ErrUnexpectedEOF)
	default:
		c.close(nil)
	}
}

// PauseRead stops OnData and OnEOF until ResumeRead. Meanwhile input waits in the kernel, which
// slows the peer. This pause is independent of the pauses for congestion and for Go. Calls do
// not nest, so one ResumeRead undoes them all. When called from another goroutine, PauseRead
// does not wait for a callback that is under way. If the peer resets the connection meanwhile,
// OnClose gets that error at once, and the input that was waiting is dropped. A paused WebSocket
// still reads up to 64 KiB ahead, and answers the pings that it finds there.
func (c *Conn) PauseRead() {
	c.mu.Lock()
	defer c.unlock()
	c.setPause(pausedByUser, true)
}

// ResumeRead undoes PauseRead. Input that OnData left is offered again before any more is read.
// So an OnData that waits for the rest of a message must not pause and resume: each resume
// would offer it the same incomplete bytes again.
func (c *Conn) ResumeRead() {
	c.mu.Lock()
	defer c.unlock()
	c.setPause(pausedByUser, false)
}

// PaceReads limits how fast c is read. pace runs as a callback of c after every read, with the
// number of bytes read. It is called once OnData has returned, and also for reads that a
// [Relay] splices. If pace returns a positive duration, reading pauses for that long. This
// pause is independent of PauseRead's, and SetHandler does not end it. A nil pace ends the
// pacing and its pause at once.
//
// Under TLS, n counts decrypted bytes. n is at most 64 KiB, or [WithInputLimit] if that is
// less. Lower that limit to make a low rate smoother. Pauses end a little late, so returning
// n/rate would give too low a rate. Use a token bucket instead, with a burst size of at least
// the largest n. With golang.org/x/time/rate, pace is:
//
//	func(n int) time.Duration { return limiter.ReserveN(time.Now(), n).Delay() }
//
// Like any pause, this one stops the read timeout but not the idle timeout, and delays OnEOF.
func (c *Conn) PaceReads(pace func(n int) time.Duration) {
	c.mu.Lock()
	defer c.unlock()
	switch p := c.in.readPace(); {
	case pace == nil || c.stage == closed:
		c.in.stopPacing()
	case p != nil:
		p.delay = pace
	default:
		p = &readPace{delay: pace}
		p.timer = c.ch.loop.plainTimers.idle(func() { c.in.endPacePause(p) })
		c.ensureExtras().pace = p
	}
}

// A readPace belongs to a connection whose reads are paced.
type readPace struct {
	delay   func(n int) time.Duration // the argument of PaceReads
	timer   Timer                     // ends the pause
	unpaced int                       // what was read ahead during a pause, of which delay hears when it is offered
}

func (p *readPace) noteUnpaced(n int) {
	if p != nil {
		p.unpaced += n
	}
}

// readPace returns the connection's readPace, or nil.
func (i *connInput) readPace() *readPace {
	c := i.conn()
	if c.extras == nil {
		return nil
	}
	return c.extras.pace
}

// readLimit returns how many bytes the next read may take, given room for that many.
func (i *connInput) readLimit(room int) int {
	if i.readPace() == nil {
		return room
	}
	return min(room, readSize, i.conn().cfg.inputLimit)
}

// keepPace is called after a read of n bytes, and pauses reading for as long as the user's
// function says.
func (i *connInput) keepPace(n int) {
	c := i.conn()
	p := i.readPace()
	if p == nil || c.closing() || n+p.unpaced == 0 {
		return
	}
	all := n + p.unpaced
	n = min(all, i.readLimit(readSize))
	p.unpaced = all - n
	delay, pause := p.delay, time.Duration(0)
	c.call(func() error { pause = delay(n); return nil })
	if pause > 0 && i.readPace() == p {
		c.setPause(pausedForPace, true)
		p.timer.Reset(pause)
	}
}

// endPacePause is the function of p's timer. It takes mu.
func (i *connInput) endPacePause(p *readPace) {
	c := i.conn()
	c.mu.Lock()
	defer c.unlock()
	if i.readPace() == p {
		c.setPause(pausedForPace, false)
	}
}

func (i *connInput) stopPacing() {
	c := i.conn()
	if p := i.readPace(); p != nil {
		p.timer.Stop()
		c.extras.pace = nil
		c.setPause(pausedForPace, false)
	}
}

// setPause adds or removes a reason to pause. It is the one place that notices when a pause begins
// or ends.
func (c *Conn) setPause(reason pause, on bool) {
	pauses := c.pauses &^ reason
	if on {
		pauses |= reason
	}
	if (pauses == 0) != (c.pauses == 0) {
		c.advanceReadClock()
		if pauses == 0 {
			c.in.offerAgain()
		}
	}
	if c.pauses = pauses; !on && reason&(pausedForWork|pausedForAwait) != 0 && pauses != 0 && c.traits&peerClosed != 0 {
		c.pending |= pendingFarewell // The farewell may have waited for work that has now ended.
	}
}

// canOfferAgain reports whether there is leftover input for OnData. Once OnEOF has been
// called, input is never offered again.
func (i *connInput) canOfferAgain() bool { return i.buf != nil && i.conn().takesInput() }

// offerAgain asks for a visit in which OnData gets its leftover input again.
func (i *connInput) offerAgain() {
	if i.canOfferAgain() {
		i.conn().pending |= pendingOffer
	}
}

// charge updates the account with the memory that c's input takes. While a callback may be using
// the input, call charge only if c is aborted.
func (i *connInput) charge() {
	c := i.conn()
	var size int64
	if c.stage < aborted {
		size = int64(c.transport.heldInput()) + i.heldByReader()
		if c.protocol != nil {
			size += c.protocol.heldInput()
		}
		if i.buf != nil {
			size += int64(i.buf.Cap())
		}
	}
	if size = min(size, math.MaxUint32); size != int64(c.inputCharged) {
		c.ch.loop.account.charge(size - int64(c.inputCharged))
		c.inputCharged = uint32(size)
	}
}

const (
	readSize = 64 << 10 // the most that a connection reads in one visit, unless it splices
	carry    = 16 << 10 // leftovers up to this size are copied in front of a read
)

// A readArea is the memory that all connections of a loop read into. A connection keeps only what
// its handler leaves, so an idle one holds nothing.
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

// join returns a Buffer of leftover, which may be nil, followed by the n bytes just read. Storage
// that has to grow doubles, or grows by maxGrowth if that is less and not 0.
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
