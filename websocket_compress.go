package reactor

import (
	"bytes"
	"compress/flate"
	"io"
	"slices"
	"strings"
	"sync"
)

// This file is permessage-deflate, from RFC 7692. Neither side keeps its context from one
// message to the next. So a connection holds no state for it, the large state of
// compress/flate is pooled, and one compressed frame suits every member of a group.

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

func answerOffer(offer string) (answer string) {
	extension, parameters, hasParameters := strings.Cut(offer, ";")
	if trimSpace(extension) != "permessage-deflate" {
		return ""
	}
	answer = "permessage-deflate; server_no_context_takeover; client_no_context_takeover"
	if !hasParameters {
		return answer
	}
	var seen []string
	for parameter := range strings.SplitSeq(parameters, ";") {
		name, value, hasValue := strings.Cut(parameter, "=")
		name, value = trimSpace(name), trimSpace(value)
		if len(value) > 2 && value[0] == '"' && value[len(value)-1] == '"' {
			value = value[1 : len(value)-1]
		}
		switch {
		case slices.Contains(seen, name):
			return ""
		case (name == "server_no_context_takeover" || name == "client_no_context_takeover") && !hasValue:
		case name == "client_max_window_bits" && (!hasValue || slices.Contains(windowSizes, value)):
		case name == "server_max_window_bits" && value == "15": // compress/flate has no smaller window.
			answer += "; server_max_window_bits=15"
		default:
			return ""
		}
		seen = append(seen, name)
	}
	return answer
}

const (
	// smallestCompressed is the size below which compression saves too little for its cost.
	smallestCompressed = 256

	// flushMarker ends every message's DEFLATE data, and is left off on the wire.
	flushMarker = "\x00\x00\xff\xff"

	// emptyFinalBlock tells compress/flate that its input has ended where it should.
	emptyFinalBlock = "\x01" + flushMarker

	deflateWindow = 32 << 10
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

// frame returns m as a compressed frame, which expires at the next call. It returns nil
// if m does not shrink.
func (d *deflater) frame(m Message) []byte {
	if d.out.Reset(); d.out.Cap() > largestPooled {
		d.out = bytes.Buffer{}
	}
	var space [maxServerHeader]byte
	d.out.Write(space[:]) // The header's size is not known until the payload's is.
	d.flate.Reset(&d.out)
	d.flate.Write(m.Data) // Writing to a bytes.Buffer cannot fail.
	d.flate.Flush()
	frame := d.out.Bytes()[:d.out.Len()-len(flushMarker)]
	length := len(frame) - len(space)
	if length >= len(m.Data) {
		return nil
	}
	header := appendHeader(space[:0], finalBit|compressedBit|byte(m.opcode()), length)
	frame = frame[len(space)-len(header):]
	copy(frame, header)
	return frame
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

func (ws *WebSocket) deliverCompressed(m Message) (err error) {
	f := inflaters.Get().(*inflater)
	defer f.recycle()
	if m.Data, err = f.inflate(m.Data, ws.reader.limit); err != nil {
		return err
	}
	if m.check() != nil {
		return badText()
	}
	return ws.deliver(m)
}

func (f *inflater) recycle() {
	if raceEnabled {
		scribble(f.out)
	}
	if cap(f.out) > largestPooled {
		f.out = nil
	}
	f.source = deflatedSource{}
	inflaters.Put(f)
}

// maxFinalBlocks bounds how often one message can restart the decompressor, which copies
// its window each time. The RFC allows more blocks after a final one; clients send none.
const maxFinalBlocks = 16

// inflate returns the message that payload holds, which expires at recycle. It stops as
// soon as the message passes limit.
func (f *inflater) inflate(payload []byte, limit int) ([]byte, error) {
	f.source, f.out = deflatedSource{payload, flushMarker + emptyFinalBlock}, f.out[:0]
	// What is left after a final block may be one byte, the start of an empty block.
	for finalBlocks := 0; len(f.source.payload) > min(finalBlocks, 1); finalBlocks++ {
		if finalBlocks == maxFinalBlocks {
			return nil, &CloseError{Code: closeTooBig, Reason: "the message has too many final blocks"}
		}
		f.flate.(flate.Resetter).Reset(&f.source, f.out[max(0, len(f.out)-deflateWindow):])
		if err := f.readToFinalBlock(limit); err != nil {
			return nil, err
		}
	}
	return slices.Clip(f.out), nil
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

// A deflatedSource reads a payload and then its ending. It has ReadByte, so
// compress/flate neither wraps it in a buffer nor reads past a final block.
type deflatedSource struct {
	payload []byte
	ending  string
}

func (s *deflatedSource) ReadByte() (b byte, err error) {
	switch {
	case len(s.payload) > 0:
		b, s.payload = s.payload[0], s.payload[1:]
	case len(s.ending) > 0:
		b, s.ending = s.ending[0], s.ending[1:]
	default:
		err = io.EOF
	}
	return b, err
}

func (s *deflatedSource) Read(p []byte) (n int, err error) {
	switch {
	case len(s.payload) > 0:
		n = copy(p, s.payload)
		s.payload = s.payload[n:]
	case len(s.ending) > 0:
		n = copy(p, s.ending)
		s.ending = s.ending[n:]
	default:
		err = io.EOF
	}
	return n, err
}
