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

// A room is shared by all the loops.
type room struct {
	members reactor.Group
	names   sync.Map // those that are taken
}

// serve sets up one connection. Its callbacks run on one loop, so they share
// name without a lock.
func (r *room) serve(c *reactor.Conn) reactor.Handler {
	var name string // empty until login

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
			case strings.HasPrefix(strings.ToLower(text), "host:"):
				// Any web page can make a browser send HTTP here, with a name and lines in the body.
				dismiss(c, "this is not an HTTP server")
			case utf8.RuneCountInString(text) > maxName || strings.ContainsFunc(text, unicode.IsSpace):
				c.WriteString("* a name is one short word; try another\n")
			case !r.claim(text):
				c.WriteString("* that name is taken; try another\n")
			default:
				name = text
				login.Stop()
				c.WriteString("* welcome, " + name + "\n")
				r.members.Add(c)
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
				r.names.Delete(name)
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

// claim reports whether name was free.
func (r *room) claim(name string) bool {
	_, taken := r.names.LoadOrStore(name, true)
	return !taken
}

// broadcast sends line to all but its source. A member that is more than
// maxBacklog behind is aborted, which is for its own OnClose and not the sender.
func (r *room) broadcast(from *reactor.Conn, line string) {
	r.members.WriteIf([]byte(line), func(c *reactor.Conn) bool { return c != from })
}
