package reactor

import (
	"encoding/binary"
	"math"
	"math/bits"
	"slices"
	"unicode/utf8"
)

// This file is the format of a frame, from section 5 of RFC 6455:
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

// A frameHeader is the start of a client's frame.
type frameHeader struct {
	length            int64
	key               maskKey
	op                opcode
	final, compressed bool
}

// parseHeader returns the header at the start of p and its size, which is 0 if p does
// not hold all of it yet. It refuses whatever is wrong regardless of earlier frames.
func parseHeader(p []byte) (h frameHeader, size int, err error) {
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
	case p[1]&maskedBit == 0:
		return h, 0, protocolError("the frame is not masked")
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
	if len(p) < keyAt+4 {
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
	h.key = maskKey(binary.LittleEndian.Uint32(p[keyAt:]))
	return h, keyAt + 4, nil
}

// A maskKey has the byte that applies next in its lowest bits.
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
	return seen&0x8080808080808080 == 0
}

func xorWord(p []byte, key uint64) uint64 {
	word := binary.LittleEndian.Uint64(p) ^ key
	binary.LittleEndian.PutUint64(p, word)
	return word
}

// checkPartialText reports whether p could be the start of UTF-8 text, and how many
// bytes at its end belong to a character that is not complete yet.
func checkPartialText(p []byte) (incomplete int, ok bool) {
	for n := 1; n < utf8.UTFMax && n <= len(p); n++ {
		// FullRune is false only for bytes that could still become a valid character.
		if !utf8.FullRune(p[len(p)-n:]) {
			incomplete = n
			break
		}
	}
	return incomplete, utf8.Valid(p[:len(p)-incomplete])
}
