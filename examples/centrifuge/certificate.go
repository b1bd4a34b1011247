package main

import (
	"bytes"
	"cmp"
	"crypto/tls"
	"log/slog"
	"os"
	"sync"
)

// A certificate follows its two files, so that a renewal needs no restart.
type certificate struct {
	certFile, keyFile string

	mu              sync.Mutex
	certPEM, keyPEM []byte // as last read, whether or not they made a pair
	current         *tls.Certificate
}

// newTLSConfig returns an error if the files do not make a pair now.
func newTLSConfig(certFile, keyFile string) (*tls.Config, error) {
	c := &certificate{certFile: certFile, keyFile: keyFile}
	if err := c.reload(); err != nil {
		return nil, err
	}
	return &tls.Config{GetCertificate: c.get, NextProtos: []string{"h2", "http/1.1"}}, nil
}

// get reads the files for each handshake, which costs little beside the handshake and
// does not run on a loop. While only one of them has been replaced, the last pair serves.
func (c *certificate) get(*tls.ClientHelloInfo) (*tls.Certificate, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if err := c.reload(); err != nil {
		slog.Warn("keeping the last certificate", "err", err)
	}
	return c.current, nil
}

// reload returns an error only once for the same contents.
func (c *certificate) reload() error {
	certPEM, certErr := os.ReadFile(c.certFile)
	keyPEM, keyErr := os.ReadFile(c.keyFile)
	if c.current != nil && bytes.Equal(certPEM, c.certPEM) && bytes.Equal(keyPEM, c.keyPEM) {
		return nil
	}
	c.certPEM, c.keyPEM = certPEM, keyPEM
	pair, err := tls.X509KeyPair(certPEM, keyPEM)
	if err == nil {
		c.current = &pair
	}
	return cmp.Or(certErr, keyErr, err)
}
