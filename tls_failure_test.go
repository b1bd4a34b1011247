//go:build unix

package reactor_test

import (
	"bytes"
	"crypto/aes"
	"crypto/cipher"
	"crypto/hkdf"
	"crypto/sha256"
	"crypto/tls"
	"encoding/binary"
	"encoding/hex"
	"io"
	"net"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/reactor/reactor"
)

// These tests are of TLS peers that fail, are refused, or do unusual things.

func TestATicketFromAServerWithNoNameIsStored(t *testing.T) {
	ln, got := tls.NewListener(listen(t, "unix"), serverTLS()), make(chan string, 1)
	cache := tls.NewLRUClientSessionCache(1)
	must(newLoop(t).Dial("unix", ln.Addr().String(), use(reactor.Handler{OnData: func(_ *reactor.Conn, in *reactor.Buffer) error {
		got <- in.String()
		return nil
	}}), reactor.WithTLS(&tls.Config{InsecureSkipVerify: true, ClientSessionCache: cache})))
	accept(t, ln).send("hello")
	equal(t, await(t, got), "hello")
	eventually(t, "the ticket is stored", func() bool { _, found := cache.Get(ln.Addr().String()); return found })
}

// A recordWriter makes the TLS 1.3 records that crypto/tls never sends, in place
// of a client that has just shaken hands.
type recordWriter struct {
	secret []byte
	seq    uint64
	out    []byte
}

func takeOverClient(t *testing.T, raw peer) *recordWriter {
	var keys bytes.Buffer
	cfg := clientTLS()
	cfg.KeyLogWriter = &keys
	if suite := raw.secure(cfg).Conn.(*tls.Conn).ConnectionState().CipherSuite; suite != tls.TLS_AES_128_GCM_SHA256 {
		t.Skip("needs AES-GCM, not", tls.CipherSuiteName(suite))
	}
	secret := regexp.MustCompile(`CLIENT_TRAFFIC_SECRET_0 \w+ (\w+)`).FindStringSubmatch(keys.String())[1]
	return &recordWriter{secret: must(hex.DecodeString(secret))}
}

// derive is HKDF-Expand-Label of RFC 8446.
func (w *recordWriter) derive(label string, size int) []byte {
	label = "tls13 " + label
	return must(hkdf.Expand(sha256.New, w.secret, string([]byte{0, byte(size), byte(len(label))})+label+"\x00", size))
}

func (w *recordWriter) record(kind byte, content []byte) {
	aead, nonce := must(cipher.NewGCM(must(aes.NewCipher(w.derive("key", 16))))), w.derive("iv", 12)
	binary.BigEndian.PutUint64(nonce[4:], binary.BigEndian.Uint64(nonce[4:])^w.seq)
	header := binary.BigEndian.AppendUint16([]byte{23, 3, 3}, uint16(len(content)+1+aead.Overhead()))
	w.out = aead.Seal(append(w.out, header...), nonce, append(content, kind), header)
	w.seq++
}

// keyUpdates puts n of them in one record.
func (w *recordWriter) keyUpdates(n int) {
	w.record(22, bytes.Repeat([]byte{24, 0, 0, 1, 1}, n))
	w.secret, w.seq = w.derive("traffic upd", 32), 0
}

func TestTwoKeyUpdatesInOneRecordEndThatConnectionAlone(t *testing.T) {
	s := serve(t, echoHandler, reactor.WithTLS(serverTLS()))
	raw := dial(t, s.Addr())
	w := takeOverClient(t, raw)
	w.keyUpdates(2)
	raw.sendAll(w.out)
	wantErrText(t, s.closeErr(), "tls:")
	dial(t, s.Addr()).secure(clientTLS()).ping()
}

func TestKeyUpdatesCannotMakeAVisitLong(t *testing.T) {
	const groups = 300
	sizes := make(chan int, groups)
	s := serve(t, reactor.Handler{OnData: func(c *reactor.Conn, in *reactor.Buffer) error {
		sizes <- in.Len()
		return discard(c, in)
	}}, reactor.WithTLS(serverTLS()))
	raw := dial(t, s.Addr())
	w := takeOverClient(t, raw)
	for range groups {
		for range 15 {
			w.keyUpdates(1)
		}
		w.record(23, []byte("x"))
	}
	release := hold(t, s.conn().Loop())
	must(raw.Write(w.out))
	release()
	for got := 0; got < groups; {
		size := await(t, sizes)
		atMost(t, size, 60) // One read brings over a hundred.
		got += size
	}
}

func TestAnAlertReachesThePeer(t *testing.T) {
	eachVersion(t, func(t *testing.T, client *tls.Config) {
		for _, before := range []string{"", "a good record, whose echo cannot be sent"} {
			s := serve(t, echoHandler, reactor.WithTLS(serverTLS()))
			raw := dial(t, s.Addr())
			wire := &tap{Conn: raw, write: raw.Write}
			p := peer{t, wire}.secure(client)
			var held bytes.Buffer
			wire.write = held.Write
			p.send(before)
			p.send("damaged")
			held.Bytes()[held.Len()-1]++
			p.Write(noise(200 * KiB)) // Unread input must not turn the close into a reset.
			must(held.WriteTo(raw))
			wantErrText(t, errOf(io.ReadAll(p)), "remote error: tls: bad record MAC")
			raw.Close()
			wantErrText(t, s.closeErr(), "bad record MAC")
		}
	})
}

func TestADiallerHearsThatItsCertificateIsRequired(t *testing.T) {
	strict := serverTLS()
	strict.ClientAuth = tls.RequireAnyClientCert
	for name, start := range map[string]func(*testing.T) net.Addr{
		"reactor": func(t *testing.T) net.Addr { return serve(t, echoHandler, reactor.WithTLS(strict)).Addr() },
		"package net": func(t *testing.T) net.Addr {
			ln := tls.NewListener(listen(t, "tcp"), strict)
			go func() {
				for nc, err := ln.Accept(); err == nil; nc, err = ln.Accept() {
					nc.(*tls.Conn).Handshake()
					nc.Close()
				}
			}()
			return ln.Addr()
		},
	} {
		t.Run(name, func(t *testing.T) {
			addr, l, s := start(t), newLoop(t), newSpy(t, reactor.Handler{})
			for _, size := range []int{1, MiB} {
				for _, then := range []func(*reactor.Conn){func(*reactor.Conn) {}, (*reactor.Conn).PauseRead, func(c *reactor.Conn) { c.Close() }} {
					c := must(l.Dial("tcp", addr.String(), s.setup, reactor.WithTLS(clientTLS())))
					c.Write(noise(size))
					then(c)
					fallsAsleep(t, l)
					c.ResumeRead()
					wantErrText(t, s.closeErr(), "certificate required")
				}
			}
		})
	}
}

func TestShutdownCancelsAStartTLSThatThePeerIgnores(t *testing.T) {
	s := serve(t, reactor.Handler{OnOpen: func(c *reactor.Conn) error {
		c.WriteString("go ahead\n")
		return c.StartTLS(serverTLS(), reactor.TLSServer)
	}}, reactor.WithOpenTimeout(0))
	p, _ := s.connect()
	ok(t, shutdown(s.r))
	wantErr(t, s.closeErr(), net.ErrClosed)
	p.expect("go ahead\n")
	p.expectReset()
}

func TestNothingThatATLSClientSendsSpoilsAClose(t *testing.T) {
	s := serve(t, echoHandler, reactor.WithTLS(serverTLS()))
	raw := dial(t, s.Addr())
	p, c := raw.secure(clientTLS()), s.conn()
	c.Write(noise(16 * MiB))
	c.Close()
	raw.send("this is no record")
	p.expectRest(noise(16 * MiB))
	raw.Close()
	ok(t, s.closeErr())
}

func TestInputThatCameBeforeAResetDuringTheHandshakeIsDelivered(t *testing.T) {
	var got strings.Builder
	entered, proceed := make(chan struct{}), make(chan struct{})
	server, client := serverTLS(), clientTLS()
	server.ClientAuth, client.Certificates = tls.RequireAnyClientCert, server.Certificates
	server.VerifyConnection = func(tls.ConnectionState) error { close(entered); <-proceed; return nil }
	banner := noise(16 * KiB)
	s := serve(t, reactor.Handler{OnData: collect(&got), OnOpen: func(c *reactor.Conn) error {
		c.WriteString("header")
		c.Write(banner)
		return nil
	}}, reactor.WithTLS(server))
	raw := dial(t, s.Addr())
	p := raw.secure(client)
	await(t, entered)
	p.send("last words")
	raw.reset()
	fallsAsleep(t, s.r.Loops()[0])
	close(proceed)
	wantErrText(t, s.closeErr(), "")
	equal(t, got.String(), "last words")
}

func TestACorruptRecordBeforeAResetIsAnError(t *testing.T) {
	s := serve(t, reactor.Handler{OnData: discard}, reactor.WithTLS(serverTLS()))
	raw := dial(t, s.Addr())
	p := raw.secure(clientTLS())
	c := s.conn()
	fallsAsleep(t, c.Loop())
	release := hold(t, c.Loop())
	p.send("good")
	raw.send("\x17\x03\x03\x00\x20" + strings.Repeat("x", 32))
	raw.reset()
	release()
	wantErrText(t, s.closeErr(), "")
}

func TestAPeerCannotProlongAFailedHandshakeByTalking(t *testing.T) {
	s := serve(t, echoHandler, reactor.WithTLS(serverTLS()), reactor.WithCloseTimeout(0))
	p := dial(t, s.Addr())
	p.send("\x16\x03\x01\x00\x04\x01\x00\x00\x00") // an empty ClientHello
	for sent := 0; len(s.closed) == 0; sent++ {
		atMost(t, sent, 200)
		time.Sleep(50 * time.Millisecond)
		p.Write([]byte{0})
	}
	wantErrText(t, s.closeErr(), "TLS handshake")
}
