//go:build unix

package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"strings"
	"testing"
	"time"

	"github.com/reactor/reactor"
)

func random(n int) string {
	b := make([]byte, n)
	rand.NewChaCha8([32]byte{1}).Read(b)
	return string(b)
}

// exchange sends requests while it reads, and checks the replies.
func exchange(t *testing.T, c net.Conn, requests, want string) {
	t.Helper()
	go io.WriteString(c, requests)
	got := make([]byte, len(want))
	if n, err := io.ReadFull(c, got); err != nil || string(got) != want {
		t.Fatalf("%.60q: read %.200q, %v; want %.200q", requests, got[:n], err, want)
	}
}

func expectRest(t *testing.T, c net.Conn, want string) {
	t.Helper()
	if got, err := io.ReadAll(c); err != nil || string(got) != want {
		t.Errorf("read %.200q, %v; want %.200q and a clean EOF", got, err, want)
	}
}

func TestCommands(t *testing.T) {
	const (
		arity      = "-ERR wrong number of arguments"
		notInteger = "-ERR value is not an integer or out of range"
		badExpiry  = "-ERR invalid expire time"
		badSleep   = "-ERR SLEEP takes 0 to 5 seconds"
	)
	script := [][2]string{
		{"PING", "+PONG"}, {"\r\npInG hi", "$2\r\nhi"}, {"echo hi", "$2\r\nhi"},
		{"get k", "$-1"}, {"set k v", "+OK"}, {"get k", "$1\r\nv"}, {"get K", "$-1"},
		{"set k w eX 9223372036", "+OK"}, {"get k", "$1\r\nw"}, {"incr k", notInteger},
		{"set k v ex 0", badExpiry}, {"set k v ex x", badExpiry}, {"set k v ex 9223372037", badExpiry},
		{"set k v ex", "-ERR syntax error"}, {"set k v nx", "-ERR syntax error"}, {"get k", "$1\r\nw"},
		{"set k w pX 9223372036854", "+OK"}, {"set k v px 9223372036855", badExpiry}, {"setex k -1 v", badExpiry},
		{"incr n", ":1"}, {"incr n", ":2"}, {"get n", "$1\r\n2"}, {"del k n n other", ":2"},
		{"set n 01", "+OK"}, {"incr n", notInteger},
		{"set n -9223372036854775808", "+OK"}, {"incr n", ":-9223372036854775807"},
		{"set n 9223372036854775806", "+OK"}, {"incr n", ":9223372036854775807"},
		{"incr n", "-ERR increment would overflow"}, {"get n", "$19\r\n9223372036854775807"},
		{"incrby m 5", ":5"}, {"decr m", ":4"}, {"decrby m 6", ":-2"}, {"incrby m x", notInteger},
		{"decrby m 9223372036854775807", "-ERR increment would overflow"}, {"del m", ":1"},
		{"client setinfo lib-name x", "+OK"}, {"client setinfo LIB-VER 1", "+OK"}, {"client setinfo lib-ver", arity},
		{"client setinfo other x", "-ERR syntax error"}, {"client setinfo lib-name \xff", "-ERR " + errClientName.Error()},
		{encode("client", "x\r\n+OK"), `-ERR unknown subcommand "x\r\n+OK"`},
		{"sleep 0.01", "+OK"}, {"sleep 6", badSleep}, {"sleep -1", badSleep}, {"sleep nan", badSleep},
		{"get", arity}, {"set k", arity}, {"del", arity}, {"incr a b", arity},
		{"echo", arity}, {"ping a b", arity}, {"sleep", arity},
		{encode("x\r\n+OK\xff"), `-ERR unknown command "x\r\n+OK\xff"`},
		{strings.Repeat("x", 999), `-ERR unknown command "` + strings.Repeat("x", 64) + `"`},
		{"del n", ":1"},
	}
	addr, _ := start(t)
	c := dial(t, addr)
	var requests, replies string
	for _, step := range script {
		exchange(t, c, step[0]+"\r\n", step[1]+"\r\n")
		requests += step[0] + "\r\n"
		replies += step[1] + "\r\n"
	}
	// The same as one pipeline, from a client that has already half-closed.
	io.WriteString(c, requests)
	c.CloseWrite()
	expectRest(t, c, replies)
}

func TestLargeBinaryValue(t *testing.T) {
	addr, _ := start(t)
	value := random(5 << 20)
	exchange(t, dial(t, addr), encode("SET", "\x00\r\n", value), "+OK\r\n")
	// Together these replies exceed the output limit, so they must be paced.
	const n = 15
	c, reply := dial(t, addr), fmt.Sprintf("$%d\r\n%s\r\n", len(value), value)
	io.WriteString(c, strings.Repeat(encode("GET", "\x00\r\n"), n))
	for range n {
		exchange(t, c, "", reply)
	}
}

func TestBadRequestGetsAReplyAndAClose(t *testing.T) {
	addr, _ := start(t)
	for _, tt := range []struct {
		request string
		err     error
	}{
		{"*1\r\nnonsense\r\nPING\r\n", errMalformed},
		{"*1\r\n$99999999\r\n" + random(1<<20), errTooLarge},
		{strings.Repeat("x", 1<<20), errTooLarge},
	} {
		c := dial(t, addr)
		go io.WriteString(c, "PING\r\n"+tt.request)
		expectRest(t, c, "+PONG\r\n-ERR Protocol error: "+tt.err.Error()+"\r\n")
	}
}

// Any web page can make a browser send such a request, to any port of loopback.
func TestTheBodyOfAnHTTPRequestIsNotRun(t *testing.T) {
	addr, _ := start(t)
	const body = "Content-Length: 13\r\n\r\nSET k owned\r\n"
	for head, want := range map[string]string{
		"POST / HTTP/1.1\r\nHost: a\r\n": "",
		"post / HTTP/1.0\r\n":            "",
		"PUT / HTTP/1.1\r\nHost: a\r\n":  "-ERR unknown command \"PUT\"\r\n",
		"GET / HTTP/1.1\r\nhost:a\r\n":   "-ERR wrong number of arguments\r\n",
	} {
		c := dial(t, addr)
		io.WriteString(c, head+body+"QUIT\r\n")
		expectRest(t, c, want)
		exchange(t, dial(t, addr), "GET k\r\n", "$-1\r\n")
	}
	exchange(t, dial(t, addr), "SET POST Host:\r\nGET POST\r\n", "+OK\r\n$5\r\nHost:\r\n")
}

func TestShutdownDeliversASlowReply(t *testing.T) {
	addr, stop := start(t)
	c := dial(t, addr)
	exchange(t, c, "PING\r\nSLEEP 0.2\r\n", "+PONG\r\n")
	go stop()
	expectRest(t, c, "+OK\r\n")
	c.Close()
	if err := stop(); err != nil {
		t.Error(err)
	}
}

// oneLoop serves a store that the test can look into.
func oneLoop(t *testing.T) (s *store, r *reactor.Reactor, addr string) {
	r, err := reactor.New(reactor.WithLoops(0))
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { r.Close() })
	s = newStore()
	a, err := r.Listen("tcp", "127.0.0.1:0", s.serve)
	if err != nil {
		t.Fatal(err)
	}
	return s, r, a.Addr().String()
}

func TestSleepHoldsUpOnlyItsConnection(t *testing.T) {
	_, r, addr := oneLoop(t)
	sleeper, other := dial(t, addr), dial(t, addr)
	exchange(t, sleeper, "PING\r\nSLEEP 5\r\nSET k v\r\n", "+PONG\r\n")
	exchange(t, other, "GET k\r\n", "$-1\r\n")
	r.Close()
	if got, _ := io.ReadAll(sleeper); len(got) > 0 {
		t.Errorf("the sleeper had finished first: %q", got)
	}
}

func TestSleepEndsWithItsContext(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	if err := sleep(ctx, []byte("5"), new(reactor.Buffer)); !errors.Is(err, context.Canceled) {
		t.Errorf("sleep = %v", err)
	}
}

func TestExpiry(t *testing.T) {
	s, r, addr := oneLoop(t)
	c := dial(t, addr)
	exchange(t, c, "SET gone v EX 1\nSET counted 1 EX 1\nINCR counted\n"+
		"SET kept v EX 1\nSET kept w\nSET again v EX 1\nDEL again\nINCR again\nGET gone\n",
		"+OK\r\n+OK\r\n:2\r\n+OK\r\n+OK\r\n+OK\r\n:1\r\n:1\r\n$1\r\nv\r\n")
	c.Close() // expiry must not depend on the connection

	// This timer is due after the keys' own, and nobody asks for them meanwhile.
	left := make(chan int)
	r.BaseLoop().AfterFunc(time.Second+10*time.Millisecond, func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		left <- len(s.entries)
	})
	if n := <-left; n != 2 {
		t.Errorf("%d keys are held, want 2", n)
	}
	exchange(t, dial(t, addr), "GET gone\nGET counted\nGET kept\nGET again\n", "$-1\r\n$-1\r\n$1\r\nw\r\n$1\r\n1\r\n")
}

func TestEachWayToSetAnExpiry(t *testing.T) {
	s, _, addr := oneLoop(t)
	c := dial(t, addr)
	for _, requests := range []string{
		"SET k v EX 3600\n", "SET k v PX 3600000\n", "SETEX k 3600 v\n", "PSETEX k 3600000 v\n",
		"SET k old EX 3600\nSET k v KEEPTTL\n",
	} {
		earliest := time.Now().Add(time.Hour)
		exchange(t, c, requests+"GET k\n", strings.Repeat("+OK\r\n", strings.Count(requests, "\n"))+"$1\r\nv\r\n")
		latest := time.Now().Add(time.Hour)
		s.mu.Lock()
		got := s.entries["k"].deadline
		s.mu.Unlock()
		if got.Before(earliest) || got.After(latest) {
			t.Errorf("%q: the key expires at %v, want %v to %v", requests, got, earliest, latest)
		}
	}
}

func TestOverwritingStopsTheTimer(t *testing.T) {
	s, r, _ := oneLoop(t)
	key := []byte("k")
	for range 10 {
		s.set(key, bulk(nil), time.Hour, r.BaseLoop())
	}
	if n := r.Stats().Timers; n != 1 {
		t.Errorf("%d timers for one key", n)
	}
	s.del([][]byte{key})
	if n := r.Stats().Timers; n != 0 {
		t.Errorf("%d timers for no key", n)
	}
}

func TestRedisTools(t *testing.T) {
	t.Run("direct", func(t *testing.T) {
		addr, _ := start(t)
		tryRedisTools(t, addr)
	})
	t.Run("proxied", func(t *testing.T) {
		addr, _ := start(t)
		_, addr = spawn(t, "../proxy", "-to", addr)
		tryRedisTools(t, addr)
	})
}

func tryRedisTools(t *testing.T, addr string) {
	host, port, _ := net.SplitHostPort(addr)
	tool := func(stdin, name, args string) string {
		t.Helper()
		cmd := command(t, name, append([]string{"-h", host, "-p", port}, strings.Fields(args)...)...)
		var warnings strings.Builder
		cmd.Stdin, cmd.Stderr = strings.NewReader(stdin), &warnings
		out, err := cmd.Output()
		if err != nil || warnings.Len() > 0 {
			t.Fatalf("%s %s: error %v, warnings %q; want neither\n%.200s", name, args, err, &warnings, out)
		}
		return string(out)
	}
	cli := func(stdin, args, want string) {
		t.Helper()
		if got := strings.TrimSuffix(tool(stdin, "redis-cli", args), "\n"); got != want {
			t.Errorf("redis-cli %s: %.60q, want %.60q", args, got, want)
		}
	}
	value := random(3 << 20)
	cli("", "ping", "PONG")
	cli(value, "-x set big", "OK")
	cli("", "get big", value)
	cli("", "del big", "1")
	cli("", "-3 --no-raw get big", "(nil)")
	cli("", "-3 --no-raw config get appendonly", `1# "appendonly" => "no"`)
	cli("set k v\nget k\n", "", "OK\nv") // In this mode it first tries COMMAND DOCS.

	out := tool("", "redis-benchmark", "-P 16 -c 8 -n 2048 -t ping,set,get,incr --csv")
	for _, name := range []string{"PING_INLINE", "SET", "GET", "INCR"} {
		if !strings.Contains(out, `"`+name+`"`) {
			t.Errorf("no result for %s in:\n%s", name, out)
		}
	}
	cli("", "get counter:__rand_int__", "2048")
}

func TestStalledReadersShareAValue(t *testing.T) {
	_, r, addr := oneLoop(t)
	value := random(15 << 20)
	exchange(t, dial(t, addr), encode("SET", "k", value), "+OK\r\n")
	var readers []net.Conn
	for range 10 {
		readers = append(readers, dial(t, addr))
		exchange(t, readers[len(readers)-1], "GET k\r\n", "$15728640\r\n")
	}
	if held := r.Stats().Memory; held > 16<<20 {
		t.Errorf("%d bytes are held for one value of %d", held, 15<<20)
	}
	exchange(t, readers[0], "", value+"\r\n")
}
