//go:build unix

package main

import (
	"bufio"
	"context"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/golang-jwt/jwt/v5"
	"github.com/gorilla/websocket"
)

const patience = time.Minute // reached only by a test that fails

// With this set, the test binary is the program.
const asProgram = "CENTRIFUGE_TEST_AS_PROGRAM"

const testSecret, testKey = "a secret that has just 32 bytes.", "the key"

func TestMain(m *testing.M) {
	if os.Getenv(asProgram) != "" {
		main()
		return
	}
	for _, name := range []string{"CENTRIFUGE_REDIS", "CENTRIFUGE_SECRET", "CENTRIFUGE_API_KEY"} {
		os.Unsetenv(name) // The tests must not reach a developer's own Redis.
	}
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

func await[T any](t *testing.T, ch <-chan T) T {
	t.Helper()
	select {
	case v := <-ch:
		return v
	case <-time.After(patience):
		t.Fatal("nothing came")
		panic("unreachable")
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

// need skips a test for which something is not installed, except in CI.
func need(t *testing.T, what string, err error) {
	t.Helper()
	if err != nil && os.Getenv("CI") == "true" {
		t.Fatalf("CI needs %s: %v", what, err)
	} else if err != nil {
		t.Skipf("this test needs %s", what)
	}
}

func program(t *testing.T, name string) string {
	t.Helper()
	path, err := exec.LookPath(name)
	need(t, name, err)
	return path
}

// startRedis runs a real server on a port of loopback.
func startRedis(t *testing.T, flags ...string) (addr string, process *os.Process) {
	ln := must(net.Listen("tcp", "127.0.0.1:0"))
	addr = ln.Addr().String()
	ln.Close()
	_, port, _ := net.SplitHostPort(addr)
	cmd := exec.Command(program(t, "redis-server"), "--bind", "127.0.0.1", "--port", port, "--dir", t.TempDir(), "--save", "")
	cmd.Args = append(cmd.Args, flags...)
	equal(t, cmd.Start(), nil)
	t.Cleanup(func() { cmd.Process.Kill(); cmd.Wait() })
	becomes(t, func() bool { nc, err := net.Dial("tcp", addr); return err == nil && nc.Close() == nil }, true)
	return addr, cmd.Process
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

func trusting(certFile string) *tls.Config {
	config := &tls.Config{RootCAs: x509.NewCertPool(), ServerName: "127.0.0.1"}
	config.RootCAs.AppendCertsFromPEM(must(os.ReadFile(certFile)))
	return config
}

func eachScheme(t *testing.T, f func(t *testing.T, flags []string)) {
	t.Run("ws", func(t *testing.T) { f(t, nil) })
	t.Run("wss", func(t *testing.T) { f(t, withTLS(t)) })
}

func eachBroker(t *testing.T, f func(t *testing.T, flags []string)) {
	t.Run("memory", func(t *testing.T) { f(t, nil) })
	t.Run("redis", func(t *testing.T) { addr, _ := startRedis(t); f(t, []string{"-redis", addr}) })
}

// An instance is a server in a process of its own.
type instance struct {
	t              *testing.T
	addr, endpoint string
	stdout         *bufio.Reader
	tls            *tls.Config // for clients; nil without TLS
	client         *http.Client
	process        *os.Process
	wait           func() error
}

var known = []string{"-addr", "127.0.0.1:0", "-secret", testSecret, "-api-key", testKey}

// spawn runs the program with testSecret and testKey. Any flags for TLS come first.
func spawn(t *testing.T, flags ...string) *instance {
	cmd := exec.Command(must(os.Executable()), append(known, flags...)...)
	cmd.Env, cmd.Stderr = append(os.Environ(), asProgram+"=1", "GORACE=atexit_sleep_ms=0 halt_on_error=1"), t.Output()
	s := &instance{t: t, stdout: bufio.NewReader(must(cmd.StdoutPipe())), wait: sync.OnceValue(cmd.Wait)}
	equal(t, cmd.Start(), nil)
	s.process = cmd.Process
	t.Cleanup(func() {
		s.process.Kill()
		if err := s.wait(); cmd.ProcessState.ExitCode() > 0 {
			t.Error("the server failed:", err)
		}
	})
	s.addr, s.endpoint = s.printed("centrifuge: listening on "), s.printed("connect to: ")
	if len(flags) > 1 && flags[0] == "-cert" {
		s.tls = trusting(flags[1])
	}
	s.client = &http.Client{Timeout: patience, Transport: &http.Transport{TLSClientConfig: s.tls.Clone(), ForceAttemptHTTP2: true}}
	t.Cleanup(s.client.CloseIdleConnections)
	return s
}

// start runs the program in this process.
func start(t *testing.T) *instance {
	r, w := io.Pipe()
	ctx, cancel := context.WithCancel(context.Background())
	done := make(chan error, 1)
	go func() { done <- run(ctx, known, w); w.Close() }()
	t.Cleanup(func() { cancel(); equal(t, await(t, done), nil) })
	s := &instance{t: t, stdout: bufio.NewReader(r)}
	s.addr, s.endpoint = s.printed("centrifuge: listening on "), s.printed("connect to: ")
	go io.Copy(io.Discard, r)
	return s
}

// printed returns the rest of the next line of output.
func (s *instance) printed(prefix string) string {
	s.t.Helper()
	line, err := s.stdout.ReadString('\n')
	rest, ok := strings.CutPrefix(line, prefix)
	if !ok {
		s.t.Fatalf("got %q, %v; want a line that begins %q", line, err, prefix)
	}
	return strings.TrimSpace(rest)
}

func (s *instance) terminate() { s.process.Signal(syscall.SIGTERM) }

func (s *instance) post(key, body string) (status int, answer string) {
	scheme, _, _ := strings.Cut(strings.Replace(s.endpoint, "ws", "http", 1), ":")
	request := must(http.NewRequest("POST", scheme+"://"+s.addr+"/api/publish", strings.NewReader(body)))
	request.Header.Set("X-API-Key", key)
	response := must(s.client.Do(request))
	defer response.Body.Close()
	return response.StatusCode, string(must(io.ReadAll(response.Body)))
}

func (s *instance) publish(channel, data string) {
	s.t.Helper()
	status, _ := s.post(testKey, fmt.Sprintf(`{"channel":%q,"data":%s}`, channel, data))
	equal(s.t, status, http.StatusOK)
}

func tokenFor(user string, life time.Duration, channels ...string) string {
	return must(newToken([]byte(testSecret), user, life, channels...))
}

// tokenWith returns a token of ann's that has one more claim.
func tokenWith(claim string, value any) string {
	claims := jwt.MapClaims{"sub": "ann", "exp": time.Now().Add(time.Hour).Unix(), claim: value}
	return must(jwt.NewWithClaims(jwt.SigningMethodHS256, claims).SignedString([]byte(testSecret)))
}

// A rawClient speaks the JSON protocol by hand, for what the SDKs hide.
type rawClient struct {
	t *testing.T
	*websocket.Conn
	replies []string // the rest of the last message
}

func (s *instance) dial() *rawClient {
	c, _, err := (&websocket.Dialer{TLSClientConfig: s.tls, HandshakeTimeout: patience}).Dial(s.endpoint, nil)
	equal(s.t, err, nil)
	s.t.Cleanup(func() { c.NetConn().Close() })
	c.SetReadDeadline(time.Now().Add(patience))
	return &rawClient{t: s.t, Conn: c}
}

func (s *instance) connect(token string) *rawClient {
	c := s.dial()
	c.call("connect", `{"token":%q}`, token)
	c.expect(`"connect":`)
	return c
}

// login returns a client that is subscribed to channels.
func (s *instance) login(user string, channels ...string) *rawClient {
	c := s.connect(tokenFor(user, time.Hour, channels...))
	for _, channel := range channels {
		c.call("subscribe", `{"channel":%q}`, channel)
		c.expect(`"subscribe":`)
	}
	return c
}

func (c *rawClient) call(method, format string, args ...any) {
	equal(c.t, c.WriteMessage(websocket.TextMessage, fmt.Appendf(nil, `{"id":1,%q:%s}`, method, fmt.Sprintf(format, args...))), nil)
}

// next returns the next reply or push, and answers pings.
func (c *rawClient) next() (reply string, err error) {
	for reply == "" {
		if len(c.replies) == 0 {
			_, message, err := c.ReadMessage()
			if err != nil {
				return "", err
			}
			c.replies = strings.Split(string(message), "\n")
		}
		if reply, c.replies = c.replies[0], c.replies[1:]; reply == "{}" {
			c.WriteMessage(websocket.TextMessage, []byte(reply))
			reply = ""
		}
	}
	return reply, nil
}

// expect wants the next reply, or else the error, to hold text.
func (c *rawClient) expect(text string) string {
	c.t.Helper()
	got, err := c.next()
	if err != nil {
		got = err.Error()
	}
	if !strings.Contains(got, text) {
		c.t.Fatalf("got %.200s, want %.200s in it", got, text)
	}
	return got
}
