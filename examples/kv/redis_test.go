//go:build unix

package main

import (
	"bufio"
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"testing"
	"time"
)

// script is run against both servers. Spaces separate the arguments, so a space at
// the end stands for an empty one. CLIENT SETINFO is left to TestCommands, since
// Redis has it only from 7.2.
var script = []string{
	"PING", "ping hi", "ECHO hi", "ECHO ", "ECHO a\r\n+OK",
	"GET k", "SET k v", "get k", "GET K", "SET k ", "GET k", "SET k $-1\r\n\x00\xff", "GET k",
	"DEL k k other", "GET k", "DEL k",

	"SET k a EX 1000", "GET k", "SET k b px 1000000", "GET k", "SET k c KEEPTTL", "GET k",
	"SETEX k 1000 d", "GET k", "PSETEX k 1000000 e", "GET k", "SET new f keepttl", "GET new",
	"SET k v EX 0", "SET k v PX -1", "SET k v PX 1.5", "SET k v EX 9223372036854775807",
	"SET k v PX", "SET k v EX 1 PX 1", "SET k v EX 1 KEEPTTL", "SET k v \u212aEEPTTL", "SET k v other",
	"SETEX k 0 v", "SETEX k v 1", "PSETEX k -1 v", "GET k",

	"INCR n", "INCRBY n 10", "INCRBY n -3", "INCRBY n 0", "DECR n", "DECRBY n 10", "DECRBY n -1", "GET n",
	"DECR down", "INCR k", "DECRBY k 1", "INCRBY none x", "INCRBY none +1", "INCRBY none 01", "INCRBY none ",
	"INCRBY none 9223372036854775808", "DECRBY none -9223372036854775808", "GET none",
	"INCRBY high 9223372036854775807", "INCR high", "DECRBY high -1", "INCRBY high -9223372036854775808",
	"INCRBY low -9223372036854775808", "DECR low", "INCRBY low -1", "GET low", "INCR low",

	"HELLO", "HELLO 1", "HELLO 4", "HELLO 4294967299", "HELLO x\r\n+OK", "HELLO 2 x\r\n+OK", "HELLO 3 SETNAME",
	"HELLO 3 AUTH default", "HELLO 2 AUTH nobody secret", "GET none",
	"HELLO 3 AUTH nobody secret", "HELLO 3 SETNAME a\nb", "GET none",
	"CLIENT SETNAME me", "client setname ", "CLIENT SETNAME a\r\n+OK", "CLIENT x\r\n+OK",
	"SELECT 0", "SELECT 1", "SELECT -1", "SELECT x",
	"INFO", "INFO server", "INFO server persistence",
	"CONFIG GET save", "config get appendonly", "CONFIG GET other", "CONFIG GET save other save", "CONFIG x\r\n+OK",

	"GET", "GET a b", "SET k", "SETEX k 1", "PSETEX k 1 v v", "DEL", "INCR", "DECR", "DECR a b", "INCRBY n",
	"DECRBY n 1 1", "ECHO", "PING a b", "CLIENT", "CLIENT SETNAME", "CLIENT SETNAME a b", "SELECT", "SELECT 0 0",
	"CONFIG", "CONFIG GET", "x\r\n+OK",

	"hello 3 auth default secret setname me", "GET none", "HELLO 2 SETNAME me", "GET none", "QUIT now",
}

func TestRepliesMatchRedis(t *testing.T) {
	for name, opening := range map[string][]string{"RESP2": nil, "RESP3": {"HELLO 3"}} {
		t.Run(name, func(t *testing.T) {
			theirs := dialRedis(t)
			addr, _ := start(t)
			ours := dial(t, addr)
			ourReplies, theirReplies := bufio.NewReader(ours), bufio.NewReader(theirs)
			for _, line := range append(opening, script...) {
				args := strings.Split(line, " ")
				io.WriteString(io.MultiWriter(ours, theirs), encode(args...))
				got, want := readReply(t, ourReplies), readReply(t, theirReplies)
				if g, w := essence(args[0], got), essence(args[0], want); g != w {
					t.Errorf("%q: got %q, want %q\nkv sent %.300q\nRedis sent %.300q", line, g, w, got, want)
				}
			}
			for server, r := range map[string]io.Reader{"kv": ourReplies, "Redis": theirReplies} {
				if rest, err := io.ReadAll(r); err != nil || len(rest) > 0 {
					t.Errorf("after QUIT, %s sent %q, %v; want a clean EOF", server, rest, err)
				}
			}
		})
	}
}

var (
	helloOwn  = regexp.MustCompile(`(server|version)\r\n\$\d+\r\n[\w.]+|(id)\r\n:\d+`)
	infoShape = regexp.MustCompile(`^([$=])\d+\r\n(txt:)?(# Server\r\nredis_version:)\d+\.\d+\.\d+\r\n` +
		`(?:# \w+\r\n|[^:\r\n]+:[^\r\n]*\r\n|\r\n)*$`)
)

// essence returns the part of a reply that two servers must agree on. That is all of
// it, but for an error's wording and what a server says about itself.
func essence(command, reply string) string {
	switch {
	case reply[0] == '-':
		word, _, _ := strings.Cut(reply, " ")
		return word
	case strings.EqualFold(command, "HELLO"):
		return helloOwn.ReplaceAllString(reply, "$1$2")
	case strings.EqualFold(command, "INFO"):
		return infoShape.ReplaceAllString(reply, "$1$2$3")
	}
	return reply
}

// readReply returns the bytes of one whole reply.
func readReply(t *testing.T, r *bufio.Reader) string {
	t.Helper()
	reply, err := r.ReadString('\n')
	if err != nil || !strings.HasSuffix(reply, "\r\n") {
		t.Fatalf("read %q, %v; want a line that ends in CRLF", reply, err)
	}
	n, _ := strconv.Atoi(strings.TrimSpace(reply[1:]))
	switch kind := reply[0]; {
	case (kind == '$' || kind == '=') && n >= 0:
		body := make([]byte, n+2)
		if got, err := io.ReadFull(r, body); err != nil {
			t.Fatalf("after %q, read %.200q, %v; want %d bytes", reply, body[:got], err, len(body))
		}
		reply += string(body)
	case kind == '%':
		n *= 2
		fallthrough
	case kind == '*':
		for range n {
			reply += readReply(t, r)
		}
	}
	return reply
}

// dialRedis connects to a redis-server of the test's own, which like kv has one
// database and saves nothing.
func dialRedis(t *testing.T) net.Conn {
	t.Helper()
	dir, err := os.MkdirTemp("", "kv") // The name of t.TempDir can be too long for a socket.
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { os.RemoveAll(dir) })
	socket := filepath.Join(dir, "redis")
	cmd := command(t, "redis-server", "--port", "0", "--unixsocket", socket, "--dir", dir, "--databases", "1", "--save", "")
	cmd.Stderr = t.Output()
	pipe, err := cmd.StdoutPipe()
	if err != nil {
		t.Fatal(err)
	}
	if err := cmd.Start(); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { cmd.Process.Kill(); cmd.Wait() })

	var log strings.Builder
	for lines := bufio.NewScanner(pipe); !strings.Contains(strings.ToLower(log.String()), "ready to accept"); {
		if !lines.Scan() {
			t.Fatalf("redis-server ended before it was ready:\n%s", &log)
		}
		fmt.Fprintln(&log, lines.Text())
	}
	c, err := net.Dial("unix", socket)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { c.Close() })
	c.SetDeadline(time.Now().Add(patience))
	return c
}
