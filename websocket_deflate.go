package reactor

import (
	"bytes"
	"compress/flate"
	"io"
	"slices"
	"strings"
	"sync"
)

// This file is permessage-deflate, from RFC 7692: it negotiates, compresses and inflates. Both
// sides are asked to keep no context from one message to the next. So the large state of
// compress/flate is pooled, and one compressed frame suits a whole group. A connection holds a
// window only if it has dialled a server that keeps its context anyway.

// acceptDeflate returns the answer to the first of a client's offers that can be met, or "".
func acceptDeflate(offers []string) string {
	for offer := range listItems(offers) {
		if answer := answerOffer(offer); answer != "" {
			return answer
		}
	}
	return ""
}

var windowSizes = []string{"8", "9", "10", "11", "12", "13", "14", "15"}

// withoutContext is a client's offer, and the start of a server's answer.
const withoutContext = "permessage-deflate; server_no_context_takeover; client_no_context_takeover"

// deflateParameters returns the parameters of an offer or an answer. ok is false unless that is for
// permessage-deflate, and valid.
func deflateParameters(extension string) (values map[string]string, ok bool) {
	parts := slices.Collect(splitOutsideQuotes(extension, ';'))
	if parts[0] != "permessage-deflate" {
		return nil, false
	}
	values = make(map[string]string)
	for _, parameter := range parts[1:] {
		name, value, hasValue := strings.Cut(parameter, "=")
		name, value = trimSpace(name), trimSpace(value)
		if len(value) > 2 && value[0] == '"' && value[len(value)-1] == '"' {
			value = value[1 : len(value)-1]
		}
		switch _, repeated := values[name]; {
		case repeated:
			return nil, false
		case (name == "server_no_context_takeover" || name == "client_no_context_takeover" || name == "client_max_window_bits") && !hasValue:
		case (name == "server_max_window_bits" || name == "client_max_window_bits") && slices.Contains(windowSizes, value):
		default:
			return nil, false
		}
		values[name] = value
	}
	return values, true
}

func answerOffer(offer string) string {
	values, ok := deflateParameters(offer)
	switch bits := values["server_max_window_bits"]; {
	case ok && bits == "":
		return withoutContext
	case ok && bits == "15": // compress/flate has no smaller window.
		return withoutContext + "; server_max_window_bits=15"
	}
	return ""
}

// readDeflateAnswer reports whether a server's answer agrees to our offer. Some servers keep their
// context although the offer asks them not to.
func readDeflateAnswer(answer string) (agreed, keepsWindow bool) {
	values, ok := deflateParameters(answer)
	_, forgets := values["server_no_context_takeover"]
	bits, limitsUs := values["client_max_window_bits"]
	return ok && (!limitsUs || bits == "15"), !forgets
}

const (
	// smallestCompressed is the size below which compression saves too little for its cost.
	smallestCompressed = 256

	// flushMarker ends every message's DEFLATE data, and is left off on the wire.
	flushMarker = "\x00\x00\xff\xff"
)

// deflatedLimit returns how long a message of limit bytes may be while it is compressed.
// Data that does not shrink can take nine bits a byte.
func deflatedLimit(limit int) int { return limit + limit/8 + 64 }

// A deflater compresses one message at a time.
type deflater struct {
	flate *flate.Writer
	out   bytes.Buffer
}

var deflaters = sync.Pool{New: func() any {
	// At any other level, Reset clears 640 KiB of tables for each message.
	w, _ := flate.NewWriter(nil, flate.BestSpeed)
	return &deflater{flate: w}
}}

// appendDeflated appends m to b as a compressed frame, unless m does not shrink.
func appendDeflated(b []byte, m Message) (_ []byte, shrank bool) {
	d := deflaters.Get().(*deflater)
	defer deflaters.Put(d)
	if d.out.Reset(); d.out.Cap() > largestPooled {
		d.out = bytes.Buffer{}
	}
	d.flate.Reset(&d.out)
	d.flate.Write(m.Data) // Writing to a bytes.Buffer cannot fail.
	d.flate.Flush()
	payload := d.out.Bytes()[:d.out.Len()-len(flushMarker)]
	if len(payload) >= len(m.Data) {
		return b, false
	}
	return append(appendHeader(b, finalBit|compressedBit|byte(m.opcode()), len(payload)), payload...), true
}

// Inflating a message is slow, and a peer can make it much slower by sending tiny blocks. So a long
// payload is inflated by a worker, while the connection is paused. A loop has one such worker at a
// time, which bounds their memory.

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
	c := ws.c
	c.mu.Lock()
	defer c.unlock()
	if c.stage < aborted {
		c.ch.loop.inflating.start(ws.hold(m), &c.ch.loop.workers)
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

// run is the job that inflates the message.
func (h *heldMessage) run(*worker) {
	c := h.ws.c
	c.mu.Lock()
	m, dropped := h.message, h.dropped
	c.mu.Unlock()
	if dropped {
		return
	}
	f := inflaters.Get().(*inflater)
	inflated, err := h.ws.inflateWith(f, m, func() bool {
		c.mu.Lock()
		defer c.unlock()
		h.count(len(m.Data) + cap(f.out))
		return !h.dropped
	})
	c.mu.Lock()
	defer c.unlock()
	if !h.dropped {
		h.message, h.err, h.inflater = inflated, err, f
		h.count(cap(f.out))
		h.release()
	}
}

// count counts the message's memory towards the limit.
func (h *heldMessage) count(size int) {
	if h.size = int64(size); !h.ws.c.scheduled { // A visit does this at its end.
		h.ws.c.in.charge()
	}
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
