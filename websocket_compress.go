package reactor

import (
	"bytes"
	"compress/flate"
	"slices"
	"strings"
	"sync"
)

// This file agrees to permessage-deflate, from RFC 7692, and compresses messages. Neither
// side keeps its context from one message to the next. So a connection holds no state for it,
// the large state of compress/flate is pooled, and one compressed frame suits a whole group.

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
