package reactor

import (
	"crypto/rand"
	"encoding/binary"
	"errors"
	"math"
	"math/bits"
	"slices"
)

// This file encodes, parses and masks frames, and checks that their text is UTF-8. The format is
// from section 5 of RFC 6455:
//
//	| FIN RSV1 RSV2 RSV3 opcode:4 | MASK length:7 | 0, 2 or 8 more bytes of length | key:32 | payload
//
// A client masks its payloads with the key. A server's frames have neither mask nor key.

type opcode byte

const (
	opContinuation opcode = 0
	opText         opcode = 1
	opBinary       opcode = 2
	opClose        opcode = 8
	opPing         opcode = 9
	opPong         opcode = 10
)

func (op opcode) isControl() bool { return op >= opClose }

const (
	// In the first byte.
	finalBit      = 0x80
	compressedBit = 0x40 // RSV1, as RFC 7692 uses it
	unusedBits    = 0x30
	opcodeBits    = 0x0f

	// In the second byte.
	maskedBit      = 0x80
	maxShortLength = 125 // also the most that a control frame carries
	length16       = 126
	length64       = 127

	maxServerHeader = 10
	maxClientHeader = maxServerHeader + 4
)

func appendHeader(b []byte, first byte, length int) []byte {
	switch {
	case length <= maxShortLength:
		return append(b, first, byte(length))
	case length <= math.MaxUint16:
		return binary.BigEndian.AppendUint16(append(b, first, length16), uint16(length))
	}
	return binary.BigEndian.AppendUint64(append(b, first, length64), uint64(length))
}

func appendFrame(b []byte, op opcode, payload []byte) []byte {
	b = slices.Grow(b, maxServerHeader+len(payload))
	return append(appendHeader(b, finalBit|byte(op), len(payload)), payload...)
}

var errNotFrames = errors.New("a WebSocket takes only whole, uncompressed messages: use WriteMessage or Message.AppendFrame")

// checkFrames returns an error unless bufs, taken together, are frames that a server may send
// between any two messages. A close frame is not one of those, since messages could follow it.
func checkFrames(bufs [][]byte) error {
	input, message, text := pieces{rest: bufs}, opContinuation, textWhole
	for input.more() {
		var header [maxServerHeader]byte
		whole := input.fill(header[:2])
		op, final, length := opcode(header[0]&^finalBit), header[0]&finalBit != 0, uint64(header[1])
		switch length {
		case length16:
			whole = input.fill(header[2:4])
			length = uint64(binary.BigEndian.Uint16(header[2:]))
			whole = whole && length > maxShortLength
		case length64:
			whole = input.fill(header[2:])
			length = binary.BigEndian.Uint64(header[2:])
			whole = whole && length > math.MaxUint16
		}
		switch {
		case !whole || header[1]&maskedBit != 0:
			return errNotFrames
		case (op == opPing || op == opPong) && final && length <= maxShortLength:
		case op == opContinuation && message != opContinuation:
		case (op == opText || op == opBinary) && message == opContinuation:
			message = op
		default:
			return errNotFrames
		}
		for length > 0 {
			if !input.more() {
				return errNotFrames
			}
			p := input.take(length)
			if length -= uint64(len(p)); message == opText && !op.isControl() {
				text = text.after(p)
			}
		}
		if final && !op.isControl() {
			if message = opContinuation; text != textWhole {
				return errNotUTF8
			}
		}
	}
	if message != opContinuation {
		return errNotFrames
	}
	return nil
}

// pieces reads several slices as one.
type pieces struct {
	rest [][]byte
	at   int // in rest[0]
}

// more reports whether there is another byte.
func (ps *pieces) more() bool {
	for len(ps.rest) > 0 && ps.at == len(ps.rest[0]) {
		ps.rest, ps.at = ps.rest[1:], 0
	}
	return len(ps.rest) > 0
}

// take returns up to n bytes. It must follow more.
func (ps *pieces) take(n uint64) []byte {
	p := ps.rest[0][ps.at:]
	p = p[:min(n, uint64(len(p)))]
	ps.at += len(p)
	return p
}

// fill reads into p, and reports whether there was enough.
func (ps *pieces) fill(p []byte) bool {
	for len(p) > 0 && ps.more() {
		p = p[copy(p, ps.take(uint64(len(p)))):]
	}
	return len(p) == 0
}

// A frameHeader is the start of a frame.
type frameHeader struct {
	length            int64
	key               maskKey
	op                opcode
	final, compressed bool
}

// parseHeader returns the header at the start of p and its size, which is 0 if p does
// not hold all of it yet. It refuses whatever is wrong regardless of earlier frames.
func parseHeader(p []byte, masked bool) (h frameHeader, size int, err error) {
	if len(p) < 2 {
		return h, 0, nil
	}
	h.op, h.final, h.compressed = opcode(p[0]&opcodeBits), p[0]&finalBit != 0, p[0]&compressedBit != 0
	h.length = int64(p[1] &^ maskedBit)
	switch {
	case p[0]&unusedBits != 0, h.compressed && h.op != opText && h.op != opBinary:
		return h, 0, protocolError("a reserved bit is set")
	case h.op > opBinary && h.op < opClose, h.op > opPong:
		return h, 0, protocolError("the opcode is reserved")
	case masked && p[1]&maskedBit == 0:
		return h, 0, protocolError("the frame is not masked")
	case !masked && p[1]&maskedBit != 0:
		return h, 0, protocolError("the server's frame is masked")
	case h.op.isControl() && (!h.final || h.length > maxShortLength):
		return h, 0, protocolError("a control frame is fragmented or too long")
	}
	keyAt, least := 2, int64(0)
	switch h.length {
	case length16:
		keyAt, least = 4, maxShortLength+1
	case length64:
		keyAt, least = 10, math.MaxUint16+1
	}
	if size = keyAt; masked {
		size += 4
	}
	if len(p) < size {
		return h, 0, nil
	}
	switch h.length {
	case length16:
		h.length = int64(binary.BigEndian.Uint16(p[2:]))
	case length64:
		h.length = int64(binary.BigEndian.Uint64(p[2:])) // The top bit, which must be 0, makes this negative.
	}
	if h.length < least {
		return h, 0, protocolError("the length is not in its shortest form")
	}
	if masked {
		h.key = maskKey(binary.LittleEndian.Uint32(p[keyAt:]))
	}
	return h, size, nil
}

// appendMasked appends a client's copy of a server's frames to b, each with a fresh key.
func appendMasked(b, frames []byte) []byte {
	for len(frames) > 0 {
		h, size, _ := parseHeader(frames, false)
		var random [4]byte
		rand.Read(random[:])
		start := len(b)
		b = append(append(slices.Grow(b, size+len(random)+int(h.length)), frames[:size]...), random[:]...)
		b[start+1] |= maskedBit
		b, frames = append(b, frames[size:][:h.length]...), frames[size+int(h.length):]
		key := maskKey(binary.LittleEndian.Uint32(random[:]))
		key.unmask(b[len(b)-int(h.length):]) // Masking is the same operation.
	}
	return b
}

// A maskKey is a frame's masking key, rotated so that its lowest byte applies to the next byte
// of payload.
type maskKey uint32

// unmask unmasks p in place, and advances the key past it. It also reports whether p
// is now all ASCII, which costs next to nothing here and saves most text a second pass.
func (key *maskKey) unmask(p []byte) (ascii bool) {
	wide, seen := uint64(*key)<<32|uint64(*key), uint64(0)
	for ; len(p) >= 64; p = p[64:] {
		block := (*[64]byte)(p)
		seen |= xorWord(block[0:], wide) | xorWord(block[8:], wide) | xorWord(block[16:], wide) | xorWord(block[24:], wide)
		seen |= xorWord(block[32:], wide) | xorWord(block[40:], wide) | xorWord(block[48:], wide) | xorWord(block[56:], wide)
	}
	for ; len(p) >= 8; p = p[8:] {
		seen |= xorWord(p, wide)
	}
	for i := range p {
		p[i] ^= byte(wide)
		seen |= uint64(p[i])
		wide = bits.RotateLeft64(wide, -8)
	}
	*key = maskKey(wide)
	return seen&highBits == 0
}

func xorWord(p []byte, key uint64) uint64 {
	word := binary.LittleEndian.Uint64(p) ^ key
	binary.LittleEndian.PutUint64(p, word)
	return word
}

// highBits has the top bit of each byte in a word. ASCII text has none of these bits set.
const highBits = 0x8080808080808080

// A textState is the state of UTF-8 validation after some of a message's bytes, which may end
// within a character. It is the state of an automaton for the syntax in section 4 of RFC 3629.
// Its value is the position of its own six bits in each word of textTable.
type textState uint8

const (
	textBad   textState = 6 * iota // No byte leads out of this state.
	textWhole                      // between characters
	textNeeds1
	textNeeds2
	textNeeds3
	textAfterE0 // These four allow only some continuation bytes.
	textAfterED
	textAfterF0
	textAfterF4
)

// textTable has, for each byte, the next state after every state. So a byte costs one shift.
var textTable = func() (table [256]uint64) {
	for _, rule := range []struct {
		from        textState
		first, last int
		to          textState
	}{
		{textWhole, 0x00, 0x7f, textWhole},
		{textWhole, 0xc2, 0xdf, textNeeds1},
		{textWhole, 0xe0, 0xe0, textAfterE0},
		{textWhole, 0xe1, 0xec, textNeeds2},
		{textWhole, 0xed, 0xed, textAfterED},
		{textWhole, 0xee, 0xef, textNeeds2},
		{textWhole, 0xf0, 0xf0, textAfterF0},
		{textWhole, 0xf1, 0xf3, textNeeds3},
		{textWhole, 0xf4, 0xf4, textAfterF4},
		{textAfterE0, 0xa0, 0xbf, textNeeds1},
		{textAfterED, 0x80, 0x9f, textNeeds1},
		{textAfterF0, 0x90, 0xbf, textNeeds2},
		{textAfterF4, 0x80, 0x8f, textNeeds2},
		{textNeeds3, 0x80, 0xbf, textNeeds2},
		{textNeeds2, 0x80, 0xbf, textNeeds1},
		{textNeeds1, 0x80, 0xbf, textWhole},
	} {
		for b := rule.first; b <= rule.last; b++ {
			table[b] |= uint64(rule.to) << rule.from
		}
	}
	return table
}()

// after returns the state after p. Unlike utf8.Valid it can resume, and it does not branch
// on each character: see the benchmark row ws-text-utf8.
func (s textState) after(p []byte) textState {
	const stateBits = 63
	state := uint64(s)
	for ; len(p) >= 16; p = p[16:] {
		if (binary.LittleEndian.Uint64(p)|binary.LittleEndian.Uint64(p[8:]))&highBits == 0 {
			state = textTable[0] >> (state & stateBits) // Sixteen ASCII bytes have the same effect as one.
			continue
		}
		for i := 0; i < 16; i += 4 {
			four := (*[4]byte)(p[i:])
			state = textTable[four[0]] >> (state & stateBits)
			state = textTable[four[1]] >> (state & stateBits)
			state = textTable[four[2]] >> (state & stateBits)
			state = textTable[four[3]] >> (state & stateBits)
		}
	}
	for _, b := range p {
		state = textTable[b] >> (state & stateBits)
	}
	return textState(state & stateBits)
}
