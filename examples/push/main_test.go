//go:build unix

package main

import (
	"bufio"
	"bytes"
	"context"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"encoding/pem"
	"flag"
	"fmt"
	"io"
	"math"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime/debug"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	gorilla "github.com/gorilla/websocket"
	"github.com/reactor/reactor"
)

const patience = time.Minute // reached only by a test that fails

// With this set, the test binary is the program.
const asProgram = "PUSH_TEST_AS_PROGRAM"

func TestMain(m *testing.M) {
	if os.Getenv(asProgram) != "" {
		main()
		return
	}
	os.Unsetenv("PUSH_TOKEN")
	os.Unsetenv("PUSH_REDIS") // The tests must not reach a developer's own Redis.
	m.Run()
}

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func equal[T comparable](t *testing.T, got, want T) {
	t.Helper()
	if got != want {
		t.Fatalf("got %.200s, want %.200s", fmt.Sprint(got), fmt.Sprint(want))
	}
}

// becomes polls for a value that has no event.
func becomes[T comparable](t *testing.T, get func() T, want T) {
	t.Helper()
	for start := time.Now(); get() != want; time.Sleep(5 * time.Millisecond) {
		if time.Since(start) > patience {
			t.Fatalf("got %v, want %v", get(), want)
		}
	}
}

// program returns the path of another project's program, which may be missing except in CI.
func program(t *testing.T, name string) string {
	t.Helper()
	path, err := exec.LookPath(name)
	if err != nil && os.Getenv("CI") == "true" {
		t.Fatalf("CI needs %s: %v", name, err)
	} else if err != nil {
		t.Skipf("%s is not installed", name)
	}
	return path
}

// An instance is a running server.
type instance struct {
	t                *testing.T
	addr, url, debug string
	tls              *tls.Config // for clients; nil without TLS
	client           *http.Client
	stop             func() error

	// These are set for a process of its own.
	pid int
	log *strings.Builder // to be read after stop
}

// withTLS returns the flags for a new certificate.
func withTLS(t *testing.T) []string {
	key, dir := must(ecdsa.GenerateKey(elliptic.P256(), nil)), t.TempDir()
	template := &x509.Certificate{IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1)}, NotAfter: time.Now().Add(24 * time.Hour)}
	for name, block := range map[string]*pem.Block{
		"cert": {Type: "CERTIFICATE", Bytes: must(x509.CreateCertificate(rand.Reader, template, template, key.Public(), key))},
		"key":  {Type: "PRIVATE KEY", Bytes: must(x509.MarshalPKCS8PrivateKey(key))},
	} {
		equal(t, os.WriteFile(filepath.Join(dir, name), pem.EncodeToMemory(block), 0o600), nil)
	}
	return []string{"-cert", filepath.Join(dir, "cert"), "-key", filepath.Join(dir, "key")}
}

func eachScheme(t *testing.T, f func(t *testing.T, flags []string)) {
	t.Run("ws", func(t *testing.T) { f(t, nil) })
	t.Run("wss", func(t *testing.T) { f(t, withTLS(t)) })
}

var onFreePorts = []string{"-addr", "127.0.0.1:0", "-debug", "127.0.0.1:0"}

// start runs the program in this process. Its stop acts as a signal.
func start(t *testing.T, flags ...string) *instance {
	ctx, cancel := context.WithCancel(context.Background())
	r, w := io.Pipe()
	done := make(chan error, 1)
	go func() {
		done <- run(ctx, append(onFreePorts, flags...), w)
		w.Close()
	}()
	return newInstance(t, flags, r, func() error { cancel(); return <-done })
}

// spawn runs the program as a process of its own. Its stop sends SIGTERM.
func spawn(t *testing.T, flags ...string) *instance {
	cmd := exec.Command(must(os.Executable()), append(onFreePorts, flags...)...)
	r, w := io.Pipe()
	cmd.Env, cmd.Stdout = append(os.Environ(), asProgram+"=1", "GORACE=atexit_sleep_ms=0"), w
	log := new(strings.Builder)
	cmd.Stderr = log
	equal(t, cmd.Start(), nil)
	done := make(chan error, 1)
	go func() { done <- cmd.Wait(); w.Close() }()
	s := newInstance(t, flags, r, func() error { cmd.Process.Signal(syscall.SIGTERM); return <-done })
	s.pid, s.log = cmd.Process.Pid, log
	return s
}

func newInstance(t *testing.T, flags []string, stdout io.Reader, stop func() error) *instance {
	s := &instance{t: t, stop: sync.OnceValue(stop)}
	t.Cleanup(func() { s.stop() })
	lines := bufio.NewReader(stdout)
	for _, field := range []*string{&s.addr, &s.url, &s.debug} {
		line, err := lines.ReadString('\n')
		if err != nil {
			t.Fatal("the program ended:", s.stop())
		}
		*field = strings.TrimSuffix(regexp.MustCompile(`\S+$`).FindString(strings.TrimSpace(line)), "/")
	}
	go io.Copy(io.Discard, lines)
	if len(flags) > 1 && flags[0] == "-cert" {
		s.tls = &tls.Config{RootCAs: x509.NewCertPool(), ServerName: "127.0.0.1"}
		s.tls.RootCAs.AppendCertsFromPEM(must(os.ReadFile(flags[1])))
	}
	s.client = &http.Client{Timeout: patience, Transport: &http.Transport{TLSClientConfig: s.tls.Clone(), ForceAttemptHTTP2: true}}
	t.Cleanup(s.client.CloseIdleConnections)
	return s
}

// header takes names and values in turn.
func header(pairs []string) http.Header {
	h := http.Header{}
	for ; len(pairs) > 0; pairs = pairs[2:] {
		h.Set(pairs[0], pairs[1])
	}
	return h
}

func (s *instance) ask(method, path, body string, headers ...string) (*http.Response, string) {
	request := must(http.NewRequest(method, s.url+path, strings.NewReader(body)))
	request.Header = header(headers)
	response := must(s.client.Do(request))
	defer response.Body.Close()
	return response, string(must(io.ReadAll(response.Body)))
}

func (s *instance) status(method, path, body string, headers ...string) int {
	response, _ := s.ask(method, path, body, headers...)
	return response.StatusCode
}

func (s *instance) publish(topic, text string) {
	s.t.Helper()
	equal(s.t, s.status("POST", "/publish?topic="+topic, text, "Content-Type", "text/plain; charset=utf-8"), http.StatusNoContent)
}

type figures struct {
	Reactor            reactor.Stats
	Topics, Goroutines int
}

func (s *instance) figures() figures {
	response := must(s.client.Get(s.debug))
	defer response.Body.Close()
	var all struct{ Push figures }
	equal(s.t, json.NewDecoder(response.Body).Decode(&all), nil)
	return all.Push
}

// A subscriber is a client on gorilla/websocket.
type subscriber struct {
	t *testing.T
	*gorilla.Conn
}

func (s *instance) dial(topic string, headers ...string) (*gorilla.Conn, error) {
	dialer := gorilla.Dialer{TLSClientConfig: s.tls, HandshakeTimeout: patience}
	c, _, err := dialer.Dial(strings.Replace(s.url, "http", "ws", 1)+"/ws?topic="+topic, header(headers))
	return c, err
}

func (s *instance) subscribe(topic string, headers ...string) subscriber {
	c := must(s.dial(topic, headers...))
	s.t.Cleanup(func() { c.NetConn().Close() })
	c.SetReadDeadline(time.Now().Add(patience))
	return subscriber{s.t, c}
}

func (c subscriber) expect(kind int, message string) {
	c.t.Helper()
	gotKind, got, err := c.ReadMessage()
	if err != nil || gotKind != kind || !bytes.Equal(got, []byte(message)) {
		c.t.Fatalf("got kind %d, %.60q, %v; want kind %d, %.60q", gotKind, got, err, kind, message)
	}
}

func (c subscriber) expectClose(code int) {
	c.t.Helper()
	if _, got, err := c.ReadMessage(); !gorilla.IsCloseError(err, code) {
		c.t.Fatalf("got %.60q, %v; want close code %d", got, err, code)
	}
}

func TestHelpAndBadCommandLines(t *testing.T) {
	var help strings.Builder
	equal(t, run(t.Context(), []string{"-h"}, &help), flag.ErrHelp)
	if !strings.HasPrefix(help.String(), "Usage: push") || !strings.Contains(help.String(), "127.0.0.1:7004") {
		t.Errorf("help = %q", &help)
	}
	taken := start(t).addr
	ctx, cancel := context.WithCancel(t.Context())
	cancel() // so that run returns even if it sees nothing wrong
	for args, want := range map[string]string{
		"-nope": "-nope", "stray": "argument 3", "-cert a": "together", "-cert a -key b": "no such file", "-loops -1": "-loops",
		"-origins a.test": "WithOrigins", "-subprotocols a/b": "WithSubprotocols",
		"-token=": "-token is empty", "-compress -loops -compress": "-loops needs a value",
		"-memory -1": "-memory", "-redis ftp://a": "-redis", "-addr " + taken: "in use", "-debug " + taken: "-debug",
	} {
		var out strings.Builder
		if err := run(ctx, strings.Fields("-addr 127.0.0.1:0 "+args), &out); err == nil || !strings.Contains(err.Error(), want) || out.Len() > 0 {
			t.Errorf("%s: error %v, output %q; want only an error with %q", args, err, &out, want)
		}
	}
}

func TestOnSIGTERMSubscribersGetWhatIsQueuedAndThen1001(t *testing.T) {
	eachScheme(t, func(t *testing.T, flags []string) {
		s, large := spawn(t, flags...), strings.Repeat("x", maxMessage)
		c := s.subscribe("a")
		for range 7 {
			s.publish("a", large)
		}
		s.client.CloseIdleConnections()
		s.beginStopping()
		for range 7 {
			c.expect(gorilla.TextMessage, large)
		}
		c.expectClose(gorilla.CloseGoingAway)
		c.Close()
		equal(t, s.stop(), nil)
	})
}

func TestTheCheckOfFlagsIsNeitherCountedNorLogged(t *testing.T) {
	equal(t, start(t, "-origins", "https://a.test").figures().Reactor.Refused, 0)
	bad := exec.Command(must(os.Executable()), "-addr", "127.0.0.1:0", "-origins", "a.test")
	bad.Env = append(os.Environ(), asProgram+"=1")
	if out, err := bad.CombinedOutput(); err == nil || !regexp.MustCompile(`^push: -origins.*\n$`).Match(out) {
		t.Errorf("got %q, %v; want one line about -origins, and a failure", out, err)
	}
}

func TestTheMemoryLimitFollowsGOMEMLIMITUnlessTheFlagSetsIt(t *testing.T) {
	t.Setenv("GOMEMLIMIT", "24MiB")
	for limit, flags := range map[int][]string{6 << 20: nil, 2 << 20: {"-memory", "2"}} {
		s := spawn(t, flags...)
		c := s.subscribe("a")
		for i := 0; s.figures().Reactor.ClosedLimit == 0 && i < 100; i++ {
			s.publish("a", strings.Repeat("x", maxMessage/4))
		}
		c.Close()
		equal(t, s.stop(), nil)
		if want := fmt.Sprintf("WithMemoryLimit limit=%d\n", limit); !strings.Contains(s.log.String(), want) {
			t.Errorf("%v: got the log %q, want %q in it", flags, s.log, want)
		}
	}
}

// Clients that wait for Redis have a budget of their own, which follows the same limit.
func TestTheBudgetForRedisFollowsTheMemoryLimit(t *testing.T) {
	limit := func(args ...string) int64 { return must(parse(args, io.Discard)).memoryLimit() }
	defer debug.SetMemoryLimit(debug.SetMemoryLimit(math.MaxInt64))
	equal(t, limit(), 1<<30)
	debug.SetMemoryLimit(8 << 30)
	equal(t, [...]int64{limit(), limit("-memory", "0"), limit("-memory", "3")}, [...]int64{2 << 30, 0, 3 << 20})
}
