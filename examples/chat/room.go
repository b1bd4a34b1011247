package main

import (
	"errors"
	"log"
	"strings"
	"sync"
	"time"
	"unicode"
	"unicode/utf8"

	"github.com/reactor/reactor"
)

const (
	maxName    = 32      // characters
	maxLine    = 4096    // bytes
	maxBacklog = 1 << 20 // bytes by which a member may fall behind, beyond what the kernel holds
)

// Variables, so that tests need not wait this long.
var (
	loginTimeout   = 30 * time.Second
	silenceTimeout = 30 * time.Minute
)

// A room is shared by all the loops, so it has a lock.
type room struct {
	mu      sync.Mutex
	members map[string]*reactor.Conn
}

func newRoom() *room { return &room{members: make(map[string]*reactor.Conn)} }

// serve sets up one connection. Its callbacks run on one loop, so they share
// name without a lock.
func (r *room) serve(c *reactor.Conn) reactor.Handler {
	var name string // empty until login

	// A member's output comes from the others, so pausing its input would not
	// slow that, and would stop the read timeout's clock.
	c.ThrottleBy()
	c.WriteString("* what is your name?\n")
	login := c.AfterFunc(loginTimeout, func() { dismiss(c, "no name given in time") })

	// reactor.Lines with a limit, which also holds for a line that comes in one read.
	lines := func(in *reactor.Buffer) ([]byte, bool, error) {
		line, ok := in.Line()
		if len(line) > maxLine || !ok && in.Len() > maxLine+len("\r") {
			dismiss(c, "line too long")
			return nil, false, nil
		}
		return line, ok, nil
	}
	return reactor.Handler{
		OnData: reactor.Frames(lines, func(c *reactor.Conn, line []byte) error {
			text := strings.TrimSpace(strings.Map(printable, string(line)))
			switch {
			case text == "": // a way to stay without speaking
			case name != "":
				r.broadcast(c, "<"+name+"> "+text+"\n")
			case utf8.RuneCountInString(text) > maxName || strings.ContainsFunc(text, unicode.IsSpace):
				c.WriteString("* a name is one short word; try another\n")
			case !r.join(text, c):
				c.WriteString("* that name is taken; try another\n")
			default:
				name = text
				login.Stop()
				r.broadcast(c, "* "+name+" joined\n")
			}
			return nil
		}),
		OnShutdown: func(c *reactor.Conn) error {
			c.WriteString("* goodbye: the server is stopping\n")
			return c.Close()
		},
		OnClose: func(c *reactor.Conn, err error) {
			if err != nil {
				log.Printf("dropped %v %q: %v", c.RemoteAddr(), name, err)
			}
			if name != "" {
				r.leave(name)
				r.broadcast(c, "* "+name+" left\n")
			}
		},
	}
}

// dismiss says why c is being closed. Closing delivers that first.
func dismiss(c *reactor.Conn, why string) {
	c.WriteString("* goodbye: " + why + "\n")
	c.CloseWithError(errors.New(why))
}

// printable keeps one member from steering another's terminal. strings.Map,
// which calls it, also replaces invalid UTF-8.
func printable(r rune) rune {
	switch {
	case r == '\t':
		return ' '
	case unicode.In(r, unicode.Cc, unicode.Bidi_Control, unicode.Zl, unicode.Zp):
		return utf8.RuneError
	}
	return r
}

// join reports whether name was free.
func (r *room) join(name string, c *reactor.Conn) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.members[name] != nil {
		return false
	}
	r.members[name] = c
	c.WriteString("* welcome, " + name + "\n") // under the lock, to precede any broadcast
	return true
}

func (r *room) leave(name string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	delete(r.members, name)
}

// broadcast holds the lock throughout, so that everyone sees one order. That is
// safe because a Write never blocks and never runs a callback.
func (r *room) broadcast(from *reactor.Conn, line string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, c := range r.members {
		if c != from {
			// Past maxBacklog this aborts c. That is for c's OnClose, not the sender.
			c.WriteString(line)
		}
	}
}
