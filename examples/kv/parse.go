package main

import (
	"bytes"
	"errors"

	"github.com/reactor/reactor"
)

const (
	maxRequest = 32 << 20 // bytes in an array, framing included
	maxInline  = 64 << 10 // bytes in an inline command
	maxArgs    = 4096
	maxDigits  = 10 // in a length, so that leading zeros cannot go on for ever
)

var (
	errMalformed = errors.New("malformed request")
	errTooLarge  = errors.New("request too large")
)

// A parser finds requests: a line of words, or an array of strings such as
// "*2\r\n$3\r\nGET\r\n$1\r\nk\r\n". An unfinished one stays in the Buffer. The
// parser remembers how far it got, so a request costs the same in any number of
// pieces, and it does so in offsets, since the Buffer may move between calls.
type parser struct {
	pos   int    // how much of the array has been parsed
	count int    // how many strings it announced
	spans []span // those found so far

	args [][]byte // the last whole request, as views into the Buffer
}

type span struct{ start, end int }

// next consumes one request into p.args, or returns false if in holds no whole one.
func (p *parser) next(in *reactor.Buffer) (bool, error) {
	p.args = p.args[:0]
	switch first, ok := in.Peek(1); {
	case !ok:
		return false, nil
	case first[0] == '*':
		return p.array(in)
	}
	return p.inline(in)
}

func (p *parser) inline(in *reactor.Buffer) (bool, error) {
	line, ok := in.Line()
	if len(line) > maxInline || !ok && in.Len() > maxInline+len("\r") {
		return false, errTooLarge
	}
	for word := range bytes.FieldsFuncSeq(line, func(r rune) bool { return r == ' ' || r == '\t' }) {
		if len(p.args) == maxArgs {
			return false, errTooLarge
		}
		p.args = append(p.args, word)
	}
	return ok, nil
}

func (p *parser) array(in *reactor.Buffer) (bool, error) {
	b := in.Bytes()
	if p.pos == 0 {
		count, size, err := header(b, '*', maxArgs)
		if size == 0 {
			return false, err
		}
		p.count, p.pos = count, size
	}
	for len(p.spans) < p.count {
		n, size, err := header(b[p.pos:], '$', maxRequest)
		if size == 0 {
			return false, err
		}
		start := p.pos + size
		end := start + n
		switch {
		case end+2 > maxRequest:
			return false, errTooLarge
		case end+2 > len(b):
			return false, nil // n is only a claim: memory grows as the bytes come
		case b[end] != '\r' || b[end+1] != '\n':
			return false, errMalformed
		}
		p.spans, p.pos = append(p.spans, span{start, end}), end+2
	}
	for _, s := range p.spans {
		p.args = append(p.args, b[s.start:s.end])
	}
	in.Discard(p.pos)
	p.spans, p.pos = p.spans[:0], 0
	return true, nil
}

// header parses a line such as "$12\r\n" at the start of b, and returns the number
// and the line's size. The size is 0 if the line is unfinished or wrong.
func header(b []byte, kind byte, limit int) (n, size int, err error) {
	if len(b) > 0 && b[0] != kind {
		return 0, 0, errMalformed
	}
	i := 1
	for ; i < len(b) && i <= maxDigits && '0' <= b[i] && b[i] <= '9'; i++ {
		if n = n*10 + int(b[i]-'0'); n > limit {
			return 0, 0, errTooLarge
		}
	}
	switch {
	case i+2 > len(b):
		return 0, 0, nil
	case i == 1 || b[i] != '\r' || b[i+1] != '\n':
		return 0, 0, errMalformed
	}
	return n, i + 2, nil
}
