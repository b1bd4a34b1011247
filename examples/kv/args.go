package main

import (
	"bytes"
	"errors"
	"math"
	"strconv"
	"time"

	"github.com/reactor/reactor"
)

var (
	errSyntax = errors.New("syntax error")
	errExpiry = errors.New("invalid expire time")
)

// arity reports whether the number of args is in range, and replies if it is not.
func arity(c *reactor.Conn, args [][]byte, least, most int) bool {
	if len(args) < least || len(args) > most {
		c.WriteString("-ERR wrong number of arguments\r\n")
		return false
	}
	return true
}

// expiry returns the lifetime that SET's options ask for, or 0 if there are none.
func expiry(opts [][]byte) (time.Duration, error) {
	switch {
	case len(opts) == 0:
		return 0, nil
	case len(opts) == 1 && is(opts[0], "KEEPTTL"):
		return keepTTL, nil
	case len(opts) == 2 && is(opts[0], "EX"):
		return lifetime(opts[1], time.Second)
	case len(opts) == 2 && is(opts[0], "PX"):
		return lifetime(opts[1], time.Millisecond)
	}
	return 0, errSyntax
}

// lifetime parses a positive number of units that fits in a Duration.
func lifetime(arg []byte, unit time.Duration) (time.Duration, error) {
	n, ok := integer(arg)
	if !ok || n <= 0 || n > int64(math.MaxInt64/unit) {
		return 0, errExpiry
	}
	return time.Duration(n) * unit, nil
}

// is reports whether arg is word in either case. Comparing the lengths keeps out
// the letters beyond ASCII that fold to K and S.
func is(arg []byte, word string) bool {
	return len(arg) == len(word) && bytes.EqualFold(arg, []byte(word))
}

// upper appends as much of name as fits in dst, in capitals.
func upper(dst, name []byte) []byte {
	for _, b := range name[:min(len(name), cap(dst))] {
		if 'a' <= b && b <= 'z' {
			b -= 'a' - 'A'
		}
		dst = append(dst, b)
	}
	return dst
}

// integer parses b if it is a number in its plainest form: not "+1" or "01".
func integer(b []byte) (int64, bool) {
	var plain [20]byte
	if len(b) > len(plain) {
		return 0, false
	}
	n, err := strconv.ParseInt(string(b), 10, 64)
	return n, err == nil && bytes.Equal(b, strconv.AppendInt(plain[:0], n, 10))
}
