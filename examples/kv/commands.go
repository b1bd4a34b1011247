package main

import (
	"bytes"
	"context"
	"fmt"
	"math"
	"strconv"
	"time"

	"github.com/reactor/reactor"
)

const maxSleep = 5 * time.Second

// serve sets up one connection. Frames stops between requests while the client
// is behind with its replies or a SLEEP is running, and the replies to a
// pipeline leave in one system call.
func (s *store) serve(c *reactor.Conn) reactor.Handler {
	var p parser
	peer := newSession()
	split := func(in *reactor.Buffer) ([]byte, bool, error) {
		ok, err := p.next(in)
		if err != nil {
			// The error closes the connection, which delivers this first.
			c.WriteString("-ERR Protocol error: " + err.Error() + "\r\n")
		}
		return nil, ok, err // the request is in p.args
	}
	return reactor.Handler{OnData: reactor.Frames(split, func(c *reactor.Conn, _ []byte) error {
		if len(p.args) > 0 {
			s.execute(c, peer, p.args[0], p.args[1:])
		}
		clear(p.args) // or an idle connection would pin its last request
		return nil
	})}
}

// execute answers one request. It ignores errors from Write: they mean that c is
// closing already.
func (s *store) execute(c *reactor.Conn, peer *session, name []byte, args [][]byte) {
	var scratch [24]byte
	switch command := upper(scratch[:0], name); string(command) {
	case "GET":
		if arity(c, args, 1, 1) {
			// A value is never changed, so any number of slow clients can share it.
			c.WriteShared(s.get(args[0], peer.proto.null()))
		}
	case "SET":
		if !arity(c, args, 2, maxArgs) {
			return
		}
		ttl, err := expiry(args[2:])
		if err != nil {
			refuse(c, err)
			return
		}
		s.set(args[0], bulk(args[1]), ttl, c.Loop())
		c.WriteString("+OK\r\n")
	case "SETEX":
		s.setFor(c, args, time.Second)
	case "PSETEX":
		s.setFor(c, args, time.Millisecond)
	case "DEL":
		if arity(c, args, 1, maxArgs) {
			c.Write(appendNumber(scratch[:0], ':', s.del(args)))
		}
	case "INCR":
		if arity(c, args, 1, 1) {
			s.count(c, args[0], 1)
		}
	case "DECR":
		if arity(c, args, 1, 1) {
			s.count(c, args[0], -1)
		}
	case "INCRBY":
		s.countBy(c, args, 1)
	case "DECRBY":
		s.countBy(c, args, -1)
	case "PING":
		if len(args) == 0 {
			c.WriteString("+PONG\r\n")
			return
		}
		fallthrough
	case "ECHO":
		if arity(c, args, 1, 1) {
			c.Write(bulk(args[0]))
		}
	case "SLEEP":
		if arity(c, args, 1, 1) {
			c.Go(args[0], sleep)
		}
	case "HELLO":
		peer.hello(c, args)
	case "CLIENT":
		if arity(c, args, 1, maxArgs) {
			client(c, args[0], args[1:])
		}
	case "SELECT":
		if arity(c, args, 1, 1) {
			selectDatabase(c, args[0])
		}
	case "INFO":
		c.Write(peer.proto.text(info))
	case "CONFIG":
		if arity(c, args, 1, maxArgs) {
			config(c, peer.proto, args[0], args[1:])
		}
	case "QUIT":
		c.WriteString("+OK\r\n")
		c.Close() // This delivers the replies so far, and drops any later requests.
	default:
		if string(command) == "POST" || bytes.HasPrefix(command, []byte("HOST:")) {
			// Any web page can make a browser send HTTP here, with commands in the body.
			c.Close()
			return
		}
		unknown(c, "command", name)
	}
}

// setFor answers SETEX or PSETEX, which differ only in the unit of time.
func (s *store) setFor(c *reactor.Conn, args [][]byte, unit time.Duration) {
	if !arity(c, args, 3, 3) {
		return
	}
	ttl, err := lifetime(args[1], unit)
	if err != nil {
		refuse(c, err)
		return
	}
	s.set(args[0], bulk(args[2]), ttl, c.Loop())
	c.WriteString("+OK\r\n")
}

// count adds delta to key's value, and replies with the sum.
func (s *store) count(c *reactor.Conn, key []byte, delta int64) {
	var scratch [24]byte
	if n, err := s.add(key, delta); err != nil {
		refuse(c, err)
	} else {
		c.Write(appendNumber(scratch[:0], ':', n))
	}
}

// countBy answers INCRBY if sign is 1, and DECRBY if it is -1.
func (s *store) countBy(c *reactor.Conn, args [][]byte, sign int64) {
	if !arity(c, args, 2, 2) {
		return
	}
	switch n, ok := integer(args[1]); {
	case !ok:
		refuse(c, errNotInteger)
	case sign < 0 && n == math.MinInt64: // This number has no opposite.
		refuse(c, errOverflow)
	default:
		s.count(c, args[0], sign*n)
	}
}

// sleep stands for any slow work. It runs on a goroutine, and its reply keeps its
// place among the others. ctx ends if the connection fails.
func sleep(ctx context.Context, arg []byte, reply *reactor.Buffer) error {
	seconds, err := strconv.ParseFloat(string(arg), 64)
	if err != nil || math.IsNaN(seconds) || seconds < 0 || seconds > maxSleep.Seconds() {
		fmt.Fprintf(reply, "-ERR SLEEP takes 0 to %g seconds\r\n", maxSleep.Seconds())
		return nil
	}
	select {
	case <-time.After(time.Duration(seconds * float64(time.Second))):
		reply.WriteString("+OK\r\n")
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}
