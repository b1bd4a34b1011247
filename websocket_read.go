package reactor

import (
	"bytes"
	"math"
	"math/rand/v2"
	"time"
)

// This file turns a peer's frames into messages, and answers its pings.

// A messageReader puts a message together inside the connection's input, where it counts
// towards the memory limit. Payload is unmasked and checked as it arrives, and stays in place
// unless it has to join an earlier fragment. So a message in one frame is never copied.
//
//	| the message so far | used headers and control frames | bytes not yet parsed |
//	0                   size                               next                in.Len()
//
// The gap in the middle is cut out before OnData returns, so it cannot grow.
type messageReader struct {
	skimmed    int64 // the offset of the first header that skim has not seen, unless next has passed that
	size, next int32 // The largest message limit leaves room to spare.

	// The frame under way.
	key   maskKey
	owed  int32 // bytes of payload that have yet to arrive
	final bool

	// The message under way.
	op         opcode // opContinuation if there is none
	compressed bool
	text       textState // always textWhole unless it is uncompressed text

	holding  bool // The last message is held, and has yet to be delivered.
	sawClose bool // The header at skimmed is a close frame's.
}

func (ws *WebSocket) handleData(in *Buffer) (err error) {
	r, terms, before := &ws.reader, ws.terms.Value(), in.Len()
	goOn := true
	if r.holding {
		err = ws.deliverHeld()
		goOn = !r.holding && ws.c.in.nextFrame(in, 0)
	}
	for count := 1; goOn && err == nil; count++ {
		var op opcode
		var payload []byte
		if op, payload, err = r.readFrame(in, &terms); err == nil {
			err = ws.handleFrame(op, payload, in)
		}
		if r.compressed {
			count = 0 // Inflating is slow, so make nextFrame check the time now.
		}
		goOn = err == nil && !r.holding && int(r.next) < in.Len() && ws.c.in.nextFrame(in, count)
	}
	r.cutGap(in)
	r.skimmed = max(0, r.skimmed-int64(before-in.Len()))
	if err == errWouldBlock {
		return nil
	} else if err == nil && int(r.next) < in.Len() { // The messages that are left must wait, but pings need not.
		ws.skim(in, false)
	}
	return err
}

// handleFrame acts on the result of readFrame.
func (ws *WebSocket) handleFrame(op opcode, payload []byte, in *Buffer) (err error) {
	switch op {
	case opText, opBinary:
		if m := (Message{Data: payload, Text: op == opText}); !ws.reader.compressed {
			err = ws.deliver(m)
		} else {
			err = ws.inflate(m)
		}
		ws.reader.endMessage(in)
	case opPing:
		ws.sendPongs(ws.appendPong(nil, payload))
	case opClose:
		ws.handleCloseFrame(payload)
		in.Discard(in.Len()) // Nothing may follow it.
		ws.reader = messageReader{}
	}
	return err
}

func (ws *WebSocket) deliver(m Message) error {
	if ws.onMessage == nil || len(m.Data) > talkBurst && ws.holdBack(m) {
		return nil
	}
	err := ws.onMessage(ws, m)
	if err != nil {
		ws.c.mu.Lock()
		defer ws.c.mu.Unlock()
		if ws.c.overlooks(err) {
			return nil
		}
	}
	return err
}

// holdBack keeps a copy of a large message for as long as one of the connection's groups is full, and
// reports whether it does. It takes c.mu.
func (ws *WebSocket) holdBack(m Message) bool {
	c := ws.c
	c.mu.Lock()
	defer c.unlock()
	if c.cfg.publishRate == 0 || c.closing() || !c.out.inFullGroup() {
		return false
	}
	m.Data = bytes.Clone(m.Data)
	held := ws.hold(m)
	var look *Timer
	look = c.afterFunc(25*time.Millisecond+rand.N(50*time.Millisecond), true, func() {
		c.mu.Lock()
		defer c.unlock()
		if !c.out.inFullGroup() {
			look.Stop()
			held.release()
		}
	})
	return true
}

// A heldMessage is a message that is being inflated off the loop, or is held back. Its WebSocket is
// paused meanwhile.
type heldMessage struct {
	ws *WebSocket // fixed

	// Guarded by the Conn's mu.
	message  Message
	err      error     // of inflating
	inflater *inflater // holds the message once that has been inflated; or nil
	size     int64     // the memory that it takes
	dropped  bool
}

// hold needs c.mu, as do release and drop.
func (ws *WebSocket) hold(m Message) *heldMessage {
	h := &heldMessage{ws: ws, message: m, size: int64(len(m.Data))}
	ws.ensureExtras().held, ws.reader.holding = h, true
	ws.c.setPause(pausedForProtocol, true)
	return h
}

// release asks for a visit that delivers the message.
func (h *heldMessage) release() {
	h.ws.c.setPause(pausedForProtocol, false)
	h.ws.c.pending |= pendingOffer
}

// drop frees the message at once, or stops the worker that has it.
func (h *heldMessage) drop() {
	if h != nil {
		h.message, h.inflater, h.dropped = Message{}, nil, true
	}
}

// takeHeld ends the holding of a message, and returns that. It takes c.mu.
func (ws *WebSocket) takeHeld() heldMessage {
	ws.c.mu.Lock()
	defer ws.c.mu.Unlock()
	h := ws.extras.held
	ws.extras.held, ws.reader.holding = nil, false
	if h == nil { // The connection has been aborted.
		return heldMessage{dropped: true}
	}
	defer h.drop()
	return *h
}

func (ws *WebSocket) deliverHeld() error {
	h := ws.takeHeld()
	if h.inflater != nil {
		defer h.inflater.recycle()
	}
	if h.err != nil || h.dropped {
		return h.err
	}
	return ws.deliver(h.message)
}

// readAhead is how much input a paused WebSocket reads to find control frames. It stops a little
// short of that, since tiny reads would each take a visit.
const readAhead, smallestReadAhead = 64 << 10, 512

func (ws *WebSocket) roomAhead(waiting int) int {
	if room := readAhead - (waiting - int(ws.reader.next)); room >= smallestReadAhead && !ws.reader.sawClose {
		return min(room, readAhead)
	}
	return 0
}

// skim goes from header to header through the frames that readFrame has not reached. It answers
// pings, cuts them and pongs out of the input, and stops at a close frame.
func (ws *WebSocket) skim(in *Buffer, closing bool) {
	r, input, size := &ws.reader, in.Bytes(), int64(in.Len())
	at, removed := max(r.skimmed, int64(r.next)+int64(r.owed)), int64(0)
	var pongs, closePayload []byte
	var bad error
	masked := !ws.form().masks()
	for r.sawClose = false; at < size && !r.sawClose; {
		h, headerSize, err := parseHeader(input[at:], masked)
		end := at + int64(headerSize) + min(h.length, math.MaxInt64/2)
		if bad = err; headerSize == 0 || h.op.isControl() && end > size {
			break
		}
		switch payload := input[at+int64(headerSize) : min(end, size)]; h.op {
		case opClose:
			r.sawClose, closePayload, end = true, bytes.Clone(payload), at
			h.key.unmask(closePayload)
		case opPing, opPong:
			if removed += end - at; h.op == opPing && !closing {
				h.key.unmask(payload)
				pongs = ws.appendPong(pongs, payload)
			}
		default:
			if removed > 0 {
				copy(input[at-removed:], input[at:min(end, size)])
			}
		}
		at = end
	}
	in.cut(int(min(at, size)-removed), int(min(at, size)))
	r.skimmed = at - removed
	ws.sendPongs(pongs)
	if closing {
		if r.holding {
			ws.takeHeld()
		}
		*r = messageReader{sawClose: r.sawClose, skimmed: r.skimmed - int64(in.Discard(int(min(r.skimmed, size))))}
	}
	if r.sawClose {
		ws.noteCloseAhead(closePayload, r.skimmed == 0)
	} else if bad != nil && closing {
		ws.c.mu.Lock()
		ws.c.apply(closeCalled) // No answer can be found in this stream.
		ws.c.unlock()
	}
}

// noteCloseAhead acts on a close frame that skim has found. The frame waits for the messages
// before it, and for their work.
func (ws *WebSocket) noteCloseAhead(payload []byte, isNext bool) {
	c := ws.c
	c.mu.Lock()
	waits := !c.closing() && (!isNext || c.inFlight() > 0 || c.awaiting() || ws.reader.holding)
	if frame, err := parseClose(payload); waits && err == nil {
		c.traits |= peerClosed
		c.cancelContext(frame)
	}
	c.unlock()
	if !waits {
		ws.handleCloseFrame(payload)
	}
}

// readFrame reads to the end of the next frame, or returns errWouldBlock if that has not
// arrived. It returns a control frame's payload, a whole message if the frame ends one,
// and otherwise opContinuation. The caller must then call endMessage.
func (r *messageReader) readFrame(in *Buffer, terms *webSocketTerms) (op opcode, payload []byte, err error) {
	if r.owed == 0 {
		rest := in.Bytes()[r.next:]
		h, headerSize, err := parseHeader(rest, !terms.form.masks())
		switch {
		case err != nil:
			return 0, nil, err
		case headerSize == 0, h.op.isControl() && len(rest) < headerSize+int(h.length):
			return 0, nil, errWouldBlock
		case h.op.isControl():
			payload = rest[headerSize:][:h.length]
			h.key.unmask(payload)
			r.skip(in, headerSize+len(payload))
			return h.op, payload, nil
		}
		if err := r.beginFrame(h, terms); err != nil {
			return 0, nil, err
		}
		r.skip(in, headerSize)
	}
	if err := r.readPayload(in.Bytes()); err != nil || !r.final {
		return opContinuation, nil, err
	}
	if r.text != textWhole {
		return 0, nil, badText()
	}
	return r.op, in.Bytes()[:r.size:r.size], nil
}

func (r *messageReader) cutGap(in *Buffer) {
	in.cut(int(r.size), int(r.next))
	r.next = r.size
}

func (r *messageReader) endMessage(in *Buffer) {
	in.Discard(int(r.next))
	r.op, r.final, r.size, r.next = opContinuation, false, 0, 0
}

// skip passes over n bytes that are no part of the message.
func (r *messageReader) skip(in *Buffer, n int) {
	if r.size == 0 {
		in.Discard(n)
	} else {
		r.next += int32(n)
	}
}

// beginFrame checks a data frame's header against the frames before it.
func (r *messageReader) beginFrame(h frameHeader, terms *webSocketTerms) error {
	switch {
	case h.compressed && !terms.compress:
		return protocolError("a reserved bit is set")
	case h.op == opContinuation && r.op == opContinuation:
		return protocolError("a continuation frame has no message to continue")
	case h.op != opContinuation && r.op != opContinuation:
		return protocolError("a message begins before the last has ended")
	case h.op != opContinuation:
		r.op, r.compressed, r.text = h.op, h.compressed, textWhole
	}
	limit := terms.messageLimit
	if r.compressed {
		limit = deflatedLimit(limit)
	}
	if h.length > int64(limit)-int64(r.size) {
		return tooBig(terms.messageLimit)
	}
	r.final, r.key, r.owed = h.final, h.key, int32(h.length)
	return nil
}

// readPayload adds what has arrived of the frame's payload to the message. It returns
// errWouldBlock if more is to come.
func (r *messageReader) readPayload(input []byte) error {
	n := min(r.owed, int32(len(input))-r.next)
	fresh := input[r.next:][:n]
	ascii := r.key.unmask(fresh)
	if r.op == opText && !r.compressed && (!ascii || r.text != textWhole) {
		if r.text = r.text.after(fresh); r.text == textBad {
			return badText()
		}
	}
	if r.next != r.size {
		copy(input[r.size:], fresh)
	}
	r.size, r.next, r.owed = r.size+n, r.next+n, r.owed-n
	if r.owed > 0 {
		return errWouldBlock
	}
	return nil
}

// A pongBacklog keeps pings from filling the output of a connection that goes on reading
// while it is congested. RFC 6455 allows answering only the latest of several pings.
type pongBacklog struct {
	nextAt  int64 // Another pong may be queued when the kernel has taken this many bytes.
	owed    bool
	payload []byte // of the latest ping, if its pong is owed
}

// bytesPerPong is how much output a congested peer must take to earn a pong. It is far more than a
// pong's size, so the backlog shrinks however fast the peer pings.
const bytesPerPong = 1 << 10

// appendPong appends the answer to a ping, unless the backlog makes that answer wait. It takes c.mu.
func (ws *WebSocket) appendPong(pongs, payload []byte) []byte {
	c := ws.c
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.Congested() && c.blocked {
		b := &ws.ensureExtras().pongs
		if b.owed = c.out.sent < b.nextAt; b.owed {
			b.payload = append(b.payload[:0], payload...)
			return pongs
		}
		b.nextAt = c.out.sent + bytesPerPong
	} else if ws.extras != nil {
		ws.extras.pongs = pongBacklog{}
	}
	return appendFrame(pongs, opPong, payload)
}

// sendPongs takes c.mu.
func (ws *WebSocket) sendPongs(pongs []byte) {
	if len(pongs) > 0 {
		ws.c.mu.Lock()
		defer ws.c.unlock()
		ws.c.out.writeControl(pongs)
	}
}

// sendOwedPong is called when congestion ends. It takes c.mu.
func (ws *WebSocket) sendOwedPong() {
	ws.c.mu.Lock()
	defer ws.c.unlock()
	if x := ws.extras; x != nil {
		if x.pongs.owed {
			ws.c.out.writeControl(appendFrame(nil, opPong, x.pongs.payload))
		}
		x.pongs = pongBacklog{}
	}
}
