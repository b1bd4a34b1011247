package reactor

// This file turns a client's frames into messages, and answers its pings.

// A messageReader puts a message together inside the connection's input, where it counts
// towards the memory limit. Payload is unmasked and checked as it arrives, and stays in place
// unless it has to join an earlier fragment. So a message in one frame is never copied.
//
//	| the message so far | used headers and control frames | bytes not yet parsed |
//	0                   size                               next                in.Len()
//
// The gap in the middle is cut out before OnData returns, so it cannot grow.
type messageReader struct {
	size, next int32 // The largest message limit leaves room to spare.

	// The message under way.
	op         opcode // opContinuation if there is none
	compressed bool
	text       textState // always textWhole unless it is uncompressed text

	// The frame under way.
	final bool
	key   maskKey
	owed  int32 // bytes of payload that have yet to arrive
}

func (ws *WebSocket) handleData(c *Conn, in *Buffer) error {
	ws.noteHeard()
	r, terms := &ws.reader, ws.terms.Value()
	for count := 1; ; count++ {
		op, payload, err := r.readFrame(in, &terms)
		if err == errWouldBlock {
			break
		}
		if err == nil {
			err = ws.handleFrame(op, payload, in)
		}
		if err != nil {
			return err
		}
		if r.compressed {
			count = 0 // Inflating is slow, so make nextFrame check the time now.
		}
		if int(r.next) == in.Len() && ws.inflater == nil || !c.nextFrame(in, count) {
			break
		}
	}
	r.cutGap(in)
	return nil
}

// handleFrame acts on the result of readFrame.
func (ws *WebSocket) handleFrame(op opcode, payload []byte, in *Buffer) (err error) {
	switch op {
	case opText, opBinary:
		if m := (Message{Data: payload, Text: op == opText}); !ws.reader.compressed {
			err = ws.deliver(m)
		} else {
			err = ws.inflateMessage(m)
		}
		if ws.inflater == nil {
			ws.reader.endMessage(in)
		}
	case opPing:
		ws.answerPing(payload)
	case opClose:
		frame, err := parseClose(payload)
		if ws.peerClosed = err == nil; ws.peerClosed {
			return frame // The answer repeats the client's code.
		}
		return err
	}
	return err
}

func (ws *WebSocket) deliver(m Message) error {
	if ws.onMessage == nil {
		return nil
	}
	return ws.onMessage(ws, m)
}

// readFrame reads to the end of the next frame, or returns errWouldBlock if that has not
// arrived. It returns a control frame's payload, a whole message if the frame ends one,
// and otherwise opContinuation. It returns a message again until endMessage is called.
func (r *messageReader) readFrame(in *Buffer, terms *webSocketTerms) (op opcode, payload []byte, err error) {
	if r.owed == 0 && !r.final {
		rest := in.Bytes()[r.next:]
		h, headerSize, err := parseHeader(rest)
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

// bytesPerPong is how much output a congested client must take to earn a pong. It is far
// more than a pong's size, so the backlog shrinks however fast the client pings.
const bytesPerPong = 1 << 10

func (ws *WebSocket) answerPing(payload []byte) {
	if ws.c.Congested() {
		if ws.pongs == nil {
			ws.pongs = new(pongBacklog)
		}
		b, sent := ws.pongs, ws.c.Stats().BytesOut
		if b.owed = sent < b.nextAt; b.owed {
			b.payload = append(b.payload[:0], payload...)
			return
		}
		b.nextAt = sent + bytesPerPong
	} else {
		ws.pongs = nil
	}
	ws.writeFrame(opPong, payload)
}

// sendOwedPong is called when congestion ends.
func (ws *WebSocket) sendOwedPong() {
	if b := ws.pongs; b != nil && b.owed {
		ws.writeFrame(opPong, b.payload)
	}
	ws.pongs = nil
}
