// Package rig is what the tests of this module share.
package rig

import (
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"sync"
	"testing"
	"time"

	"github.com/reactor/reactor"
)

// Patience is how long a test waits. Only one that fails waits so long.
const Patience = 90 * time.Second

// Check ends the test if err is not nil.
func Check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// Must returns v, or panics if err is not nil.
func Must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

// Receive returns the next value of ch, or ends the test if none comes.
func Receive[T any](t *testing.T, ch <-chan T) T {
	t.Helper()
	select {
	case v := <-ch:
		return v
	case <-time.After(Patience):
		t.Fatal("timed out")
		panic("unreachable")
	}
}

// Eventually returns once cond is true, or ends the test.
func Eventually(t *testing.T, what string, cond func() bool) {
	t.Helper()
	for start := time.Now(); !cond(); time.Sleep(time.Millisecond) {
		if time.Since(start) > Patience {
			t.Fatalf("timed out until %s", what)
		}
	}
}

// Need returns the path of another project's program. If that or one of the files is
// missing, it skips the test, except in CI, where the test fails.
func Need(t *testing.T, program string, files ...string) string {
	t.Helper()
	path, err := exec.LookPath(program)
	for _, name := range files {
		_, missing := os.Stat(name)
		err = errors.Join(err, missing)
	}
	if err != nil && os.Getenv("CI") == "true" {
		t.Fatal(err)
	} else if err != nil {
		t.Skip(err)
	}
	return path
}

// Reactor returns a Reactor with two loops, which ends with the test.
func Reactor(t *testing.T, opts ...reactor.Option) *reactor.Reactor {
	r := Must(reactor.New(append(opts, reactor.WithLoops(2))...))
	t.Cleanup(func() { r.Close(); <-r.Done() })
	return r
}

// Listen returns a listener on a free port of 127.0.0.1, which ends with the test.
func Listen(t *testing.T) *net.TCPListener {
	ln := Must(net.Listen("tcp", "127.0.0.1:0"))
	t.Cleanup(func() { ln.Close() })
	return ln.(*net.TCPListener)
}

// Start runs cmd until the test ends, and returns its output, which a test that fails shows.
func Start(t *testing.T, cmd *exec.Cmd) *Log {
	output := new(Log)
	cmd.Stdout, cmd.Stderr, cmd.WaitDelay = output, output, time.Second
	Check(t, cmd.Start())
	t.Cleanup(func() {
		cmd.Process.Kill()
		if cmd.Wait(); t.Failed() {
			t.Logf("%s printed:\n%s", cmd.Path, output)
		}
	})
	return output
}

// Certificates returns configs for a server on 127.0.0.1 and a client that trusts it.
func Certificates() (server, client *tls.Config) {
	lender := httptest.NewTLSServer(nil)
	defer lender.Close()
	server = &tls.Config{Certificates: lender.TLS.Certificates, NextProtos: []string{"h2", "http/1.1"}}
	return server, &tls.Config{RootCAs: lender.Client().Transport.(*http.Transport).TLSClientConfig.RootCAs}
}

// WriteCertificate puts the server's half of [Certificates] in dir, as cert.pem and key.pem.
func WriteCertificate(t *testing.T, dir string) (certFile, keyFile string) {
	server, _ := Certificates()
	made := server.Certificates[0]
	write := func(name, kind string, der []byte) string {
		path := filepath.Join(dir, name)
		Check(t, os.WriteFile(path, pem.EncodeToMemory(&pem.Block{Type: kind, Bytes: der}), 0o600))
		return path
	}
	return write("cert.pem", "CERTIFICATE", made.Certificate[0]),
		write("key.pem", "PRIVATE KEY", Must(x509.MarshalPKCS8PrivateKey(made.PrivateKey)))
}

// A Log collects text from any goroutine.
type Log struct {
	mu   sync.Mutex
	text []byte
}

// Write adds p to the log.
func (l *Log) Write(p []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.text = append(l.text, p...)
	return len(p), nil
}

// String returns all that has been written.
func (l *Log) String() string {
	l.mu.Lock()
	defer l.mu.Unlock()
	return string(l.text)
}

// Await waits until the log matches pattern, and returns the last submatch.
func (l *Log) Await(t *testing.T, pattern string) string {
	t.Helper()
	re := regexp.MustCompile(pattern)
	Eventually(t, "the output matches "+pattern, func() bool { return re.MatchString(l.String()) })
	return re.FindStringSubmatch(l.String())[re.NumSubexp()]
}

// Listings returns the Go blocks of a Markdown file, whose path is relative to the repository.
// Only a test in a directory just below this module's can call it.
func Listings(path string) (all []string) {
	text := Must(os.ReadFile(filepath.Join("..", "..", path)))
	for _, block := range regexp.MustCompile("(?s)```go\n(.*?)```").FindAllSubmatch(text, -1) {
		all = append(all, string(block[1]))
	}
	return all
}
