package reactor

import (
	"compress/flate"
	"io"
	"iter"
	"slices"
	"sync"
)

// This file inflates a client's messages. Inflating is slow, and a client can make it much
// slower by sending tiny blocks. So a long payload is inflated in steps, between which the
// loop can serve its other connections.

const (
	// inflateStep is how much compressed input one step takes. The slowest input needs a few
	// milliseconds for this much.
	inflateStep = 8 << 10

	// maxFinalBlocks bounds how often one message can restart the decompressor, which copies
	// its window each time. The RFC allows more blocks after a final one, but clients send none.
	maxFinalBlocks = 16

	// emptyFinalBlock tells compress/flate that its input has ended where it should.
	emptyFinalBlock = "\x01" + flushMarker

	deflateWindow = 32 << 10
)

// inflateMessage takes the next step with a compressed message, and delivers it if that was the
// last. Until then ws.inflater is not nil, and the caller must pass the same message again.
func (ws *WebSocket) inflateMessage(m Message) (err error) {
	if ws.inflater == nil {
		ws.inflater = inflaters.Get().(*inflater)
	}
	if m.Data, err = ws.inflater.step(m.Data, ws.terms.Value().messageLimit); err == errWouldBlock {
		ws.c.setDecodedInput(cap(ws.inflater.out))
		return nil
	}
	defer ws.releaseInflater()
	switch {
	case err != nil:
		return err
	case m.check() != nil:
		return badText()
	}
	return ws.deliver(m)
}

func (ws *WebSocket) releaseInflater() {
	if f := ws.inflater; f != nil {
		if f.stop != nil {
			ws.c.setDecodedInput(0)
		}
		ws.inflater = nil
		f.recycle()
	}
}

// An inflater decompresses one message at a time. compress/flate cannot resume after its
// input has run out, so a message of several steps is read by a coroutine, which waits
// inside the source for the next step's input.
type inflater struct {
	flate  io.Reader
	source deflatedSource
	out    []byte
	err    error
	resume func() (struct{}, bool) // nil unless there is a coroutine
	stop   func()
}

var inflaters = sync.Pool{New: func() any {
	f := new(inflater)
	f.flate = flate.NewReader(&f.source)
	return f
}}

// step returns the message that payload holds, which expires at recycle, or errWouldBlock
// if more steps are needed. The payload may move between steps.
func (f *inflater) step(payload []byte, limit int) ([]byte, error) {
	if f.resume == nil {
		f.source = deflatedSource{ungranted: len(payload), ending: flushMarker + emptyFinalBlock}
	}
	f.source.grant(payload)
	if f.resume == nil && f.source.ungranted > 0 {
		f.resume, f.stop = iter.Pull(func(yield func(struct{}) bool) {
			f.source.wait = yield
			f.err = f.inflate(limit)
		})
	}
	if f.resume == nil {
		f.err = f.inflate(limit)
	} else if _, waiting := f.resume(); waiting {
		return nil, errWouldBlock
	}
	return slices.Clip(f.out), f.err
}

func (f *inflater) recycle() {
	if f.stop != nil {
		f.stop()
	}
	if raceEnabled {
		scribble(f.out)
	}
	if cap(f.out) > largestPooled {
		f.out = nil
	}
	*f = inflater{flate: f.flate, out: f.out[:0]}
	inflaters.Put(f)
}

// inflate reads all the source into out. It stops as soon as that passes limit.
func (f *inflater) inflate(limit int) error {
	// What is left after a final block may be one byte, the start of an empty block.
	for finalBlocks := 0; f.source.payloadLeft() > min(finalBlocks, 1); finalBlocks++ {
		if finalBlocks == maxFinalBlocks {
			return &CloseError{Code: closeTooBig, Reason: "the message has too many final blocks"}
		}
		f.flate.(flate.Resetter).Reset(&f.source, f.out[max(0, len(f.out)-deflateWindow):])
		if err := f.readToFinalBlock(limit); err != nil {
			return err
		}
	}
	return nil
}

func (f *inflater) readToFinalBlock(limit int) error {
	for {
		if len(f.out) == cap(f.out) {
			f.out = slices.Grow(f.out, min(max(len(f.out), 4<<10), limit+1-len(f.out)))
		}
		n, err := f.flate.Read(f.out[len(f.out):min(cap(f.out), limit+1)])
		f.out = f.out[:len(f.out)+n]
		switch {
		case len(f.out) > limit:
			return tooBig(limit)
		case err == io.EOF:
			return nil
		case err != nil:
			return &CloseError{Code: closeBadData, Reason: "the compressed data is corrupt"}
		}
	}
}

// A deflatedSource reads a payload, a step at a time, and then its ending. It has ReadByte,
// so compress/flate neither wraps it in a buffer nor reads past a final block.
type deflatedSource struct {
	granted   []byte // what is left of this step's input
	ungranted int    // how much of the payload is for later steps
	ending    string
	wait      func(struct{}) bool // returns after the next grant; false if there will be none
}

func (s *deflatedSource) payloadLeft() int { return len(s.granted) + s.ungranted }

func (s *deflatedSource) grant(payload []byte) {
	s.granted = payload[len(payload)-s.ungranted:][:min(s.ungranted, inflateStep)]
	s.ungranted -= len(s.granted)
}

func (s *deflatedSource) ReadByte() (byte, error) {
	if len(s.granted) == 0 {
		var one [1]byte
		_, err := s.Read(one[:])
		return one[0], err
	}
	b := s.granted[0]
	s.granted = s.granted[1:]
	return b, nil
}

func (s *deflatedSource) Read(p []byte) (n int, err error) {
	if len(s.granted) == 0 && s.ungranted > 0 {
		if s.granted = nil; !s.wait(struct{}{}) { // Even an empty slice would keep the input alive.
			return 0, io.EOF
		}
	}
	switch {
	case len(s.granted) > 0:
		n = copy(p, s.granted)
		s.granted = s.granted[n:]
	case len(s.ending) > 0:
		n = copy(p, s.ending)
		s.ending = s.ending[n:]
	default:
		err = io.EOF
	}
	return n, err
}
