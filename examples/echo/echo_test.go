//go:build unix

package main

import (
	"bytes"
	"crypto/ed25519"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"
)

func random(n int) []byte {
	b := make([]byte, n)
	rand.NewChaCha8([32]byte{1}).Read(b)
	return b
}

func TestEchoesEverythingAfterHalfClose(t *testing.T) {
	want := random(8 << 20)
	for _, loops := range []string{"0", "3"} {
		addr, stop := start(t, "-loops", loops)
		c := dial(t, addr)
		go func() {
			c.Write(want)
			c.CloseWrite()
		}()
		if got, err := io.ReadAll(c); err != nil || !bytes.Equal(got, want) {
			t.Errorf("-loops %s: %d bytes, %v; want the same %d", loops, len(got), err, len(want))
		}
		if err := stop(); err != nil {
			t.Error(err)
		}
	}
}

func TestSocat(t *testing.T) {
	addr, _ := start(t)
	// Without -t, socat gives up half a second after its input ends.
	cmd := command(t, "socat", "-t", "60", "-b", "65536", "-", "TCP:"+addr)
	want := random(64 << 20)
	var got bytes.Buffer
	got.Grow(len(want) + bytes.MinRead)
	cmd.Stdin, cmd.Stdout, cmd.Stderr = bytes.NewReader(want), &got, t.Output()
	if err := cmd.Run(); err != nil || !bytes.Equal(got.Bytes(), want) {
		t.Errorf("%d bytes, %v; want the same %d", got.Len(), err, len(want))
	}
}

func certificate(t *testing.T) (certFile, keyFile string) {
	write := func(kind string, der []byte, err error) string {
		name := filepath.Join(t.TempDir(), "file.pem")
		if err == nil {
			err = os.WriteFile(name, pem.EncodeToMemory(&pem.Block{Type: kind, Bytes: der}), 0o600)
		}
		if err != nil {
			t.Fatal(err)
		}
		return name
	}
	key := ed25519.NewKeyFromSeed(random(ed25519.SeedSize))
	template := &x509.Certificate{
		IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1)},
		NotBefore:   time.Now().Add(-time.Hour),
		NotAfter:    time.Now().Add(time.Hour),
	}
	template.Subject.CommonName = "echo"
	der, err := x509.CreateCertificate(rand.NewChaCha8([32]byte{2}), template, template, key.Public(), key)
	certFile = write("CERTIFICATE", der, err)
	der, err = x509.MarshalPKCS8PrivateKey(key)
	return certFile, write("PRIVATE KEY", der, err)
}

func TestOpenSSL(t *testing.T) {
	cert, key := certificate(t)
	for _, version := range []string{"-tls1_2", "-tls1_3"} {
		t.Run(version[1:], func(t *testing.T) {
			addr, stop := start(t, "-cert", cert, "-key", key)
			// With -quiet it outlasts its input, and ends when the server closes.
			cmd := command(t, "openssl", "s_client", "-quiet", version, "-connect", addr,
				"-CAfile", cert, "-verify_ip", "127.0.0.1", "-verify_return_error")
			want := random(256 << 10)
			var stderr strings.Builder
			cmd.Stdin, cmd.Stderr = bytes.NewReader(want), &stderr
			out, err := cmd.StdoutPipe()
			if err != nil {
				t.Fatal(err)
			}
			if err := cmd.Start(); err != nil {
				t.Fatal(err)
			}
			got := make([]byte, len(want))
			if n, err := io.ReadFull(out, got); err != nil || !bytes.Equal(got, want) {
				t.Errorf("%d bytes, %v; want the same %d", n, err, len(want))
			}
			if err := errors.Join(stop(), cmd.Wait()); err != nil {
				t.Errorf("closing: %v\n%s", err, &stderr)
			}
		})
	}
}

func TestSIGTERMStopsGracefully(t *testing.T) {
	cmd, addr := spawn(t, ".")
	c := dial(t, addr)
	io.WriteString(c, "hi")
	if _, err := io.ReadFull(c, make([]byte, 1)); err != nil {
		t.Fatal(err)
	}
	cmd.Process.Signal(syscall.SIGTERM)
	if rest, err := io.ReadAll(c); string(rest) != "i" || err != nil {
		t.Errorf("read %q, %v; want the rest and a clean EOF", rest, err)
	}
	c.Close()
	if err := cmd.Wait(); err != nil {
		t.Error(err)
	}
}

func TestSecondSignalKills(t *testing.T) {
	cmd, addr := spawn(t, ".")
	// A client that does not read its echo holds up the shutdown, once it has been accepted.
	c := dial(t, addr)
	io.WriteString(c, "x")
	if _, err := io.ReadFull(c, make([]byte, 1)); err != nil {
		t.Fatal(err)
	}
	for chunk := random(64 << 10); ; {
		c.SetWriteDeadline(time.Now().Add(200 * time.Millisecond))
		if _, err := c.Write(chunk); err != nil {
			break
		}
	}
	done := make(chan error, 1)
	go func() { done <- cmd.Wait() }()
	for { // signals that come close together count as one
		cmd.Process.Signal(syscall.SIGTERM)
		select {
		case err := <-done:
			if cmd.ProcessState.Sys().(syscall.WaitStatus).Signal() != syscall.SIGTERM {
				t.Errorf("exit: %v; want death by SIGTERM", err)
			}
			return
		case <-time.After(10 * time.Millisecond):
		}
	}
}
