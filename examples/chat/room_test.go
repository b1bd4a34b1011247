//go:build unix

package main

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"net"
	"strings"
	"syscall"
	"testing"
	"time"
)

type client struct {
	*net.TCPConn
	t  *testing.T
	in *bufio.Reader
}

func connect(t *testing.T, addr string) client {
	t.Helper()
	nc := dial(t, addr)
	c := client{nc, t, bufio.NewReader(nc)}
	c.expect("* what is your name?")
	return c
}

// login adds a member, whom the others must hear of.
func login(t *testing.T, addr, name string, others ...client) client {
	t.Helper()
	c := connect(t, addr)
	c.say(name)
	c.expect("* welcome, " + name)
	for _, other := range others {
		other.expect("* " + name + " joined")
	}
	return c
}

func (c client) say(line string) {
	c.t.Helper()
	if _, err := io.WriteString(c, line+"\n"); err != nil {
		c.t.Fatal(err)
	}
}

func (c client) line() string {
	c.t.Helper()
	line, err := c.in.ReadString('\n')
	if err != nil {
		c.t.Fatalf("read %q, %v", line, err)
	}
	return line[:len(line)-1]
}

func (c client) expect(want string) {
	c.t.Helper()
	if got := c.line(); got != want {
		c.t.Fatalf("read %.80q, want %.80q", got, want)
	}
}

func (c client) expectGoodbye(why string) {
	c.t.Helper()
	c.expect("* goodbye: " + why)
	if rest, err := io.ReadAll(c.in); len(rest) > 0 || err != nil {
		c.t.Fatalf("read %.80q, %v; want a clean EOF", rest, err)
	}
	c.Close()
}

func shorten(t *testing.T, timeout *time.Duration) {
	old := *timeout
	*timeout = 400 * time.Millisecond
	t.Cleanup(func() { *timeout = old })
}

func TestEveryoneSeesOneOrder(t *testing.T) {
	addr, _ := start(t)
	var all []client
	for _, name := range []string{"a", "b", "c", "d"} {
		all = append(all, login(t, addr, name, all...))
	}
	const n = 200
	for i := range n {
		all[0].say(fmt.Sprint(i))
		all[1].say(fmt.Sprint(i, "\r"))
	}
	next := map[string]int{}
	for range 2 * n {
		line := all[2].line()
		all[3].expect(line)
		from, text, _ := strings.Cut(line, " ")
		if text != fmt.Sprint(next[from]) {
			t.Fatalf("read %q, want number %d", line, next[from])
		}
		next[from]++
	}
	for i := range n {
		all[0].expect(fmt.Sprint("<b> ", i))
	}
}

func TestNames(t *testing.T) {
	addr, _ := start(t)
	a := login(t, addr, "a")
	b := connect(t, addr)
	b.say("\na")
	b.expect("* that name is taken; try another")
	for _, bad := range []string{"two words", strings.Repeat("x", maxName+1)} {
		b.say(bad)
		b.expect("* a name is one short word; try another")
	}
	b.say("b")
	b.expect("* welcome, b")
	a.expect("* b joined")
	a.Close()
	b.expect("* a left")
	login(t, addr, "a", b)
}

// Any web page can make a browser send such a request, to any port of loopback.
func TestTheBodyOfAnHTTPRequestDoesNotJoin(t *testing.T) {
	addr, _ := start(t)
	a := login(t, addr, "a")
	for _, host := range []string{"Host: a.test", "host:a.test"} {
		page := connect(t, addr)
		page.say("POST / HTTP/1.1\r\n" + host + "\r\nContent-Length: 11\r\n\r\npage\nhello")
		page.expect("* a name is one short word; try another")
		page.expectGoodbye("this is not an HTTP server")
	}
	login(t, addr, "b", a).say("Host: a member may say this")
	a.expect("<b> Host: a member may say this")
}

func TestControlCharactersAreReplaced(t *testing.T) {
	addr, _ := start(t)
	a, b := login(t, addr, "a"), connect(t, addr)
	b.say("b\x1b[2J")
	a.expect("* b\ufffd[2J joined")
	b.say("é\t\r\x00\x7f\u009b\x9b\xff\u202e世")
	a.expect("<b\ufffd[2J> é " + strings.Repeat("\ufffd", 7) + "世")
}

func TestLineLimit(t *testing.T) {
	addr, _ := start(t)
	a := login(t, addr, "a")
	longest := strings.Repeat("x", maxLine)
	for _, tooLong := range []string{longest + "x\nunheard\n", longest + "xx"} {
		b := login(t, addr, "b", a)
		b.say(longest + "\r")
		a.expect("<b> " + longest)
		io.WriteString(b, tooLong)
		b.expectGoodbye("line too long")
		a.expect("* b left")
	}
}

func TestLoginDeadline(t *testing.T) {
	shorten(t, &loginTimeout)
	addr, _ := start(t)
	a := login(t, addr, "a")
	late := connect(t, addr)
	io.WriteString(late, "unfinished")
	late.expectGoodbye("no name given in time")
	login(t, addr, "b", a) // a has outlived its own deadline
}

func TestBroadcastsDoNotKeepASilentMemberAlive(t *testing.T) {
	shorten(t, &silenceTimeout)
	addr, _ := start(t)
	silent := login(t, addr, "silent")
	talker := login(t, addr, "talker", silent)
	for {
		talker.say("anyone?")
		if _, err := silent.in.ReadString('\n'); errors.Is(err, syscall.ECONNRESET) {
			break
		} else if err != nil {
			t.Fatal(err)
		}
	}
	talker.expect("* silent left")
}

func TestStalledMemberIsDropped(t *testing.T) {
	addr, _ := start(t)
	stalled := login(t, addr, "stalled")
	reader := login(t, addr, "reader")
	publisher := login(t, addr, "publisher", reader)
	text := strings.Repeat("x", maxLine-10)
	for i, dropped := 0, false; !dropped; i++ {
		if i*len(text) > 64<<20 {
			t.Fatal("the stalled member is still there")
		}
		publisher.say(fmt.Sprint(text, i))
		got := reader.line()
		if dropped = got == "* stalled left"; dropped {
			got = reader.line()
		}
		if got != fmt.Sprint("<publisher> ", text, i) {
			t.Fatalf("message %d is wrong: %.80q", i, got)
		}
	}
	publisher.expect("* stalled left")
	publisher.say("still here")
	reader.expect("<publisher> still here")
	if _, err := io.Copy(io.Discard, stalled.in); !errors.Is(err, syscall.ECONNRESET) {
		t.Errorf("the stalled member got %v, want a reset", err)
	}
}

func TestShutdownSaysGoodbye(t *testing.T) {
	addr, stop := start(t)
	member, newcomer := login(t, addr, "a"), connect(t, addr)
	go stop()
	member.expectGoodbye("the server is stopping")
	newcomer.expectGoodbye("the server is stopping")
	if err := stop(); err != nil {
		t.Error(err)
	}
}

func TestAMemberThatTalksFasterThanTheLoopsSendLosesNothing(t *testing.T) {
	addr, _ := start(t)
	talker := login(t, addr, "talker")
	listener := login(t, addr, "listener", talker)
	const lines = 20_000 // One read of these puts the group behind.
	var all strings.Builder
	for i := range lines {
		fmt.Fprintln(&all, i)
	}
	talker.say(all.String())
	for i := range lines {
		listener.expect(fmt.Sprint("<talker> ", i))
	}
}
