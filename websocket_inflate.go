package reactor

import (
	"bytes"
	"compress/flate"
	"io"
	"slices"
	"sync"
)

// This file inflates a peer's messages. Inflating is slow, and a peer can make it much
// slower by sending tiny blocks. So a long payload is inflated by a worker, while the
// connection is paused. A loop has one such worker at a time, which bounds their memory.

const (
	// mostInflatedOnLoop is the longest payload that the loop inflates itself. The slowest input
	// needs a few milliseconds for this much.
	mostInflatedOnLoop = 8 << 10

	// maxFinalBlocks bounds how often one message can restart the decompressor, which copies
	// its window each time. The RFC allows more blocks after a final one, but clients send none.
	maxFinalBlocks = 16

	// emptyFinalBlock tells compress/flate that its input has ended where it should.
	emptyFinalBlock = "\x01" + flushMarker

	deflateWindow = 32 << 10
)

// inflate delivers a compressed message, now or after a pause.
func (ws *WebSocket) inflate(m Message) error {
	if len(m.Data) <= mostInflatedOnLoop {
		f := inflaters.Get().(*inflater)
		defer f.recycle()
		m, err := ws.inflateWith(f, m, nil)
		if err != nil {
			return err
		}
		return ws.deliver(m)
	}
	m.Data = bytes.Clone(m.Data)
	c, job := ws.c, &inflation{ws: ws, message: m, held: int64(len(m.Data))}
	c.mu.Lock()
	defer c.unlock()
	if c.stage < aborted {
		ws.ensureExtras().inflation, ws.reader.inflating = job, true
		c.setPause(pausedForProtocol, true)
		c.ch.loop.inflating.start(job, &c.ch.loop.workers)
	}
	return nil
}

// inflateWith is inflater.message under the WebSocket's terms. It takes c.mu.
func (ws *WebSocket) inflateWith(f *inflater, m Message, goOn func() bool) (Message, error) {
	terms := ws.terms.Value()
	if terms.keepsWindow {
		ws.c.mu.Lock()
		x := ws.ensureExtras()
		f.out = append(f.out, x.window...)
		ws.c.mu.Unlock()
		defer func() {
			ws.c.mu.Lock()
			defer ws.c.mu.Unlock()
			x.window = append(x.window[:0], f.window()...)
		}()
	}
	return f.message(m, terms.messageLimit, goOn)
}

// An inflation is a message that a worker is to inflate.
type inflation struct {
	ws *WebSocket // fixed

	// Guarded by the Conn's mu.
	message  Message // compressed, until the worker has finished
	err      error
	inflater *inflater // holds the inflated message
	held     int64
	canceled bool
}

// cancel frees the message at once, or stops the worker that has it. It needs the Conn's mu.
func (j *inflation) cancel() {
	if j != nil {
		j.message, j.inflater, j.canceled = Message{}, nil, true
	}
}

func (j *inflation) run(*worker) {
	c := j.ws.c
	c.mu.Lock()
	m, canceled := j.message, j.canceled
	c.mu.Unlock()
	if canceled {
		return
	}
	f := inflaters.Get().(*inflater)
	inflated, err := j.ws.inflateWith(f, m, func() bool {
		c.mu.Lock()
		defer c.unlock()
		j.hold(len(m.Data) + cap(f.out))
		return !j.canceled
	})
	c.mu.Lock()
	defer c.unlock()
	if !j.canceled {
		j.message, j.err, j.inflater = inflated, err, f
		j.hold(cap(f.out))
		c.setPause(pausedForProtocol, false)
		c.pending |= pendingOffer
	}
}

// hold counts the inflation's memory towards the limit.
func (j *inflation) hold(size int) {
	if j.held = int64(size); !j.ws.c.scheduled { // A visit does this at its end.
		j.ws.c.in.charge()
	}
}

// deliverInflated delivers the result of an inflation. It takes c.mu.
func (ws *WebSocket) deliverInflated() error {
	ws.c.mu.Lock()
	j := ws.extras.inflation
	ws.extras.inflation, ws.reader.inflating = nil, false
	ws.c.mu.Unlock()
	if j == nil { // The connection has been aborted.
		return nil
	}
	defer j.inflater.recycle()
	if j.err != nil {
		return j.err
	}
	return ws.deliver(j.message)
}

// An inflater decompresses one message at a time.
type inflater struct {
	flate  io.Reader
	source deflatedSource
	out    []byte
}

var inflaters = sync.Pool{New: func() any {
	f := new(inflater)
	f.flate = flate.NewReader(&f.source)
	return f
}}

// message returns m inflated and checked. Its Data expires at recycle. If goOn is not nil, it is
// asked now and then whether the result is still wanted.
func (f *inflater) message(m Message, limit int, goOn func() bool) (Message, error) {
	f.source = deflatedSource{later: m.Data, ending: flushMarker + emptyFinalBlock, goOn: goOn}
	start := len(f.out) // It may begin with the window of earlier messages.
	err := f.inflate(start + limit)
	if len(f.out) > start+limit {
		err = tooBig(limit)
	}
	if m.Data = slices.Clip(f.out[start:]); err == nil && m.check() != nil {
		err = badText()
	}
	return m, err
}

func (f *inflater) recycle() {
	if raceEnabled {
		scribble(f.out)
	}
	if cap(f.out) > largestPooled {
		f.out = nil
	}
	*f = inflater{flate: f.flate, out: f.out[:0]}
	inflaters.Put(f)
}

func (f *inflater) window() []byte { return f.out[max(0, len(f.out)-deflateWindow):] }

// inflate reads all the source into out. It stops as soon as that passes limit.
func (f *inflater) inflate(limit int) error {
	// What is left after a final block may be one byte, the start of an empty block.
	for finalBlocks := 0; f.source.payloadLeft() > min(finalBlocks, 1); finalBlocks++ {
		if finalBlocks == maxFinalBlocks {
			return &CloseError{Code: closeTooBig, Reason: "the message has too many final blocks"}
		}
		f.flate.(flate.Resetter).Reset(&f.source, f.window())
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

// A deflatedSource reads a payload, a piece at a time, and then its ending. It has ReadByte,
// so compress/flate neither wraps it in a buffer nor reads past a final block.
type deflatedSource struct {
	piece, later []byte
	ending       string
	goOn         func() bool // asked before each piece; or nil
}

func (s *deflatedSource) payloadLeft() int { return len(s.piece) + len(s.later) }

func (s *deflatedSource) ReadByte() (byte, error) {
	if len(s.piece) == 0 {
		var one [1]byte
		_, err := s.Read(one[:])
		return one[0], err
	}
	b := s.piece[0]
	s.piece = s.piece[1:]
	return b, nil
}

func (s *deflatedSource) Read(p []byte) (n int, err error) {
	if len(s.piece) == 0 && len(s.later) > 0 {
		if s.goOn != nil && !s.goOn() {
			return 0, io.EOF
		}
		size := min(len(s.later), mostInflatedOnLoop)
		s.piece, s.later = s.later[:size], s.later[size:]
	}
	switch {
	case len(s.piece) > 0:
		n = copy(p, s.piece)
		s.piece = s.piece[n:]
	case len(s.ending) > 0:
		n = copy(p, s.ending)
		s.ending = s.ending[n:]
	default:
		err = io.EOF
	}
	return n, err
}
