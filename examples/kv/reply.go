package main

import (
	"bytes"
	"strconv"

	"github.com/reactor/reactor"
)

// refuse replies with err. Its text must not come from the network, since a line
// break in it would forge a second reply.
func refuse(c *reactor.Conn, err error) {
	c.WriteString("-ERR " + err.Error() + "\r\n")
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
