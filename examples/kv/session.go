package main

import (
	"errors"
	"slices"
	"sync/atomic"

	"github.com/reactor/reactor"
)

// version is the release of Redis whose replies kv follows. Clients expect one.
const version = "7.0.0"

var (
	errClientName = errors.New("client names cannot contain spaces, newlines or special characters")

	lastID atomic.Int64
)

// A session is what one connection has agreed with its client. Only that
// connection's loop uses it, so it needs no lock.
type session struct {
	id    int64
	proto protocol
}

func newSession() *session { return &session{id: lastID.Add(1), proto: resp2} }

// hello answers HELLO [version [AUTH user password] [SETNAME name]]. A request
// that fails leaves the protocol as it was.
func (s *session) hello(c *reactor.Conn, args [][]byte) {
	proto := s.proto
	if len(args) > 0 {
		n, ok := integer(args[0])
		if !ok {
			refuse(c, errNotInteger)
			return
		}
		if n != 2 && n != 3 {
			c.WriteString("-NOPROTO unsupported protocol version\r\n")
			return
		}
		proto, args = protocol(n), args[1:]
	}
	for len(args) > 0 {
		switch {
		case len(args) >= 3 && is(args[0], "AUTH"):
			// A Redis without passwords also lets its default user in with any.
			if string(args[1]) != "default" {
				c.WriteString("-WRONGPASS the only user is default\r\n")
				return
			}
			args = args[3:]
		case len(args) >= 2 && is(args[0], "SETNAME"):
			if !checkName(c, args[1]) {
				return
			}
			args = args[2:]
		default:
			refuse(c, errSyntax)
			return
		}
	}
	s.proto = proto
	c.Write(proto.pairs([]pair{
		{"server", bulk([]byte("kv"))},
		{"version", bulk([]byte(version))},
		{"proto", appendNumber(nil, ':', int64(proto))},
		{"id", appendNumber(nil, ':', s.id)},
		{"mode", bulk([]byte("standalone"))},
		{"role", bulk([]byte("master"))},
		{"modules", appendNumber(nil, '*', 0)},
	}))
}

// client answers CLIENT. It refuses MAINT_NOTIFICATIONS as Redis does: clients try
// that on their own, and take the error to mean that no notices will come.
func client(c *reactor.Conn, subcommand []byte, args [][]byte) {
	switch {
	case is(subcommand, "SETNAME"):
		if arity(c, args, 1, 1) && checkName(c, args[0]) {
			c.WriteString("+OK\r\n")
		}
	case is(subcommand, "SETINFO"):
		if !arity(c, args, 2, 2) {
			return
		}
		if !is(args[0], "LIB-NAME") && !is(args[0], "LIB-VER") {
			refuse(c, errSyntax)
		} else if checkName(c, args[1]) {
			c.WriteString("+OK\r\n")
		}
	default:
		unknown(c, "subcommand", subcommand)
	}
}

// selectDatabase answers SELECT. There is only database 0, and to accept another
// would mix keys that the client means to keep apart.
func selectDatabase(c *reactor.Conn, index []byte) {
	switch n, ok := integer(index); {
	case !ok:
		refuse(c, errNotInteger)
	case n != 0:
		c.WriteString("-ERR DB index is out of range\r\n")
	default:
		c.WriteString("+OK\r\n")
	}
}

// checkName reports whether Redis would take name for a client, and replies if it
// would not. No command here lists the clients, so their names are not kept.
func checkName(c *reactor.Conn, name []byte) bool {
	if slices.ContainsFunc(name, func(b byte) bool { return b <= ' ' || b > '~' }) {
		refuse(c, errClientName)
		return false
	}
	return true
}
