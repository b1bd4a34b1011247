package serve

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"errors"
	"net"
	"net/http"
	"os"
	"time"
)

// TLSConfig returns a TLS 1.3 configuration with a new self-signed certificate.
func TLSConfig() *tls.Config {
	key := Must(ecdsa.GenerateKey(elliptic.P256(), rand.Reader))
	template := &x509.Certificate{Subject: pkix.Name{CommonName: "bench"}, NotAfter: time.Now().Add(time.Hour)}
	der := Must(x509.CreateCertificate(rand.Reader, template, template, key.Public(), key))
	return &tls.Config{
		MinVersion:   tls.VersionTLS13,
		Certificates: []tls.Certificate{{Certificate: [][]byte{der}, PrivateKey: key}},
	}
}

// WriteCertificate puts a new certificate and its key in two files.
func WriteCertificate(cert, key string) error {
	made := TLSConfig().Certificates[0]
	return errors.Join(
		os.WriteFile(cert, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: made.Certificate[0]}), 0o600),
		os.WriteFile(key, pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: Must(x509.MarshalPKCS8PrivateKey(made.PrivateKey))}), 0o600))
}

// HTTP serves h on package net, under TLS if there is a certificate.
func HTTP(h http.HandlerFunc) { HTTPOn(Listen(), h) }

// HTTPOn is HTTP on a listener of the caller's.
func HTTPOn(ln net.Listener, h http.HandlerFunc) {
	go Ready(ln.Addr())
	if Cert != "" {
		Check(http.ServeTLS(ln, h, Cert, Key))
	}
	Check(http.Serve(ln, h))
}
