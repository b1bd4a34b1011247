package main

import (
	"bytes"
	"fmt"
	"strconv"

	"github.com/reactor/reactor"
)

// A protocol is a version of RESP. Strings, numbers and errors are the same in
// both, so one stored reply serves every client.
type protocol int

const (
	resp2 protocol = 2
	resp3 protocol = 3
)

var null2, null3 = []byte("$-1\r\n"), []byte("_\r\n")

// null returns the reply for a missing value. Like a stored reply, it never changes.
func (p protocol) null() []byte {
	if p == resp3 {
		return null3
	}
	return null2
}

// text returns a reply that is meant for people. RESP3 marks it, so that redis-cli
// prints it without quotes.
func (p protocol) text(s string) []byte {
	if p == resp2 {
		return bulk([]byte(s))
	}
	return fmt.Appendf(nil, "=%d\r\ntxt:%s\r\n", len("txt:")+len(s), s)
}

type pair struct {
	name  string
	reply []byte
}

// pairs returns a map. RESP2 has none, so there names and values alternate in an array.
func (p protocol) pairs(all []pair) []byte {
	kind, n := byte('%'), len(all)
	if p == resp2 {
		kind, n = '*', 2*n
	}
	reply := appendNumber(nil, kind, int64(n))
	for _, one := range all {
		reply = append(append(reply, bulk([]byte(one.name))...), one.reply...)
	}
	return reply
}

// refuse replies with err. Its text must not come from the network, since a line
// break in it would forge a second reply.
func refuse(c *reactor.Conn, err error) {
	c.WriteString("-ERR " + err.Error() + "\r\n")
}

// unknown refuses a name. It quotes it, so that it cannot forge a second reply.
func unknown(c *reactor.Conn, what string, name []byte) {
	fmt.Fprintf(c, "-ERR unknown %s %+.64q\r\n", what, name)
}

func appendNumber(dst []byte, kind byte, n int64) []byte {
	return append(strconv.AppendInt(append(dst, kind), n, 10), "\r\n"...)
}

// bulk returns a copy of value in the form of a reply: "$5\r\nhello\r\n".
func bulk(value []byte) []byte {
	var scratch [24]byte
	head := appendNumber(scratch[:0], '$', int64(len(value)))
	reply := make([]byte, 0, len(head)+len(value)+2)
	return append(append(append(reply, head...), value...), "\r\n"...)
}

// unbulk returns the value in a reply that bulk made.
func unbulk(reply []byte) []byte {
	return reply[bytes.IndexByte(reply, '\n')+1 : len(reply)-2]
}
