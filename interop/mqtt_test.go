package interop

import (
	"bufio"
	"bytes"
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/eclipse/paho.mqtt.golang/packets"
	"github.com/reactor/reactor"
	"github.com/reactor/reactor/interop/internal/rig"
)

// An mqttBroker takes publications from one client, and decodes them with paho's packets.
type mqttBroker struct {
	flags    []string // how mosquitto_pub reaches it
	payloads [][]byte // complete once closed has its value
	closed   chan error
}

func (b *mqttBroker) setup(*reactor.Conn) reactor.Handler {
	return reactor.Handler{
		OnData:  reactor.Blocking(b.serve),
		OnClose: func(_ *reactor.Conn, err error) { b.closed <- err },
	}
}

func (b *mqttBroker) serve(_ context.Context, c *reactor.Conn, r *bufio.Reader) error {
	packet, err := packets.ReadPacket(r)
	if err != nil {
		return err
	}
	switch p := packet.(type) {
	case *packets.ConnectPacket:
		return packets.NewControlPacket(packets.Connack).Write(c)
	case *packets.PublishPacket:
		b.payloads = append(b.payloads, p.Payload)
		ack := packets.NewControlPacket(packets.Puback).(*packets.PubackPacket)
		ack.MessageID = p.MessageID
		return ack.Write(c)
	case *packets.DisconnectPacket:
		return nil // The client closes the connection.
	}
	return fmt.Errorf("unexpected packet: %v", packet)
}

func startMQTTBroker(t *testing.T, secure bool, inputLimit int) *mqttBroker {
	b := &mqttBroker{closed: make(chan error, 1)}
	opts := []reactor.SocketOption{reactor.WithInputLimit(inputLimit)}
	if secure {
		source := httptest.NewTLSServer(nil) // It has a certificate for 127.0.0.1.
		source.Close()
		caFile := filepath.Join(t.TempDir(), "ca.pem")
		if err := os.WriteFile(caFile, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: source.Certificate().Raw}), 0o600); err != nil {
			t.Fatal(err)
		}
		opts = append(opts, reactor.WithTLS(&tls.Config{Certificates: source.TLS.Certificates}))
		b.flags = []string{"--cafile", caFile}
	}
	r, err := reactor.New(reactor.WithLoops(1))
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { r.Close(); <-r.Done() })
	a, err := r.Listen("tcp", "127.0.0.1:0", b.setup, opts...)
	if err != nil {
		t.Fatal(err)
	}
	b.flags = append(b.flags, "-h", "127.0.0.1", "-p", fmt.Sprint(a.Addr().(*net.TCPAddr).Port))
	return b
}

func TestBlockingServesMosquittoPub(t *testing.T) {
	mosquittoPub := rig.Need(t, "mosquitto_pub")
	large := make([]byte, 3<<20)
	rand.NewChaCha8([32]byte{}).Read(large)
	var lines []byte
	for i := range 2000 {
		lines = fmt.Appendln(lines, i, strings.Repeat("x", i%300))
	}
	for name, test := range map[string]struct {
		flag  string
		stdin []byte
		limit int
		want  [][]byte
		err   error
	}{
		"pipelined":            {"--stdin-line", lines, 4096, bytes.Split(bytes.TrimSuffix(lines, []byte("\n")), []byte("\n")), nil},
		"large":                {"--stdin-file", large, 4 << 20, [][]byte{large}, nil},
		"over the input limit": {"--stdin-file", large, 4096, nil, reactor.ErrInputLimit},
	} {
		for _, secure := range []bool{false, true} {
			t.Run(fmt.Sprintf("%s/TLS=%v", name, secure), func(t *testing.T) {
				b := startMQTTBroker(t, secure, test.limit)
				ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
				defer cancel()
				client := exec.CommandContext(ctx, mosquittoPub, append(b.flags, "-V", "311", "-q", "1", "-t", "news", test.flag)...)
				client.Stdin = bytes.NewReader(test.stdin)
				if out, err := client.CombinedOutput(); err != nil && test.err == nil {
					t.Fatalf("mosquitto_pub: %v\n%s", err, out)
				}
				if err := rig.Receive(t, b.closed); !errors.Is(err, test.err) {
					t.Fatalf("OnClose got %v, want %v", err, test.err)
				}
				if !slices.EqualFunc(b.payloads, test.want, bytes.Equal) {
					t.Fatalf("got %d payloads that differ from the %d that were sent", len(b.payloads), len(test.want))
				}
			})
		}
	}
}

// Real clients neither trickle nor stop half way on request, so this one is made of paho's packets.
func TestBlockingDecodesMQTTThatTricklesAndStopsHalfWay(t *testing.T) {
	publish := packets.NewControlPacket(packets.Publish).(*packets.PublishPacket)
	publish.Qos, publish.MessageID, publish.TopicName, publish.Payload = 1, 1, "news", bytes.Repeat([]byte("abc"), 100)
	var stream bytes.Buffer
	publish.Write(&stream)
	publish.Write(&stream)
	stream.Truncate(stream.Len() - 100)

	source := httptest.NewTLSServer(nil)
	source.Close()
	roots := x509.NewCertPool()
	roots.AddCert(source.Certificate())

	for _, secure := range []bool{false, true} {
		synctest.Test(t, func(t *testing.T) {
			r, err := reactor.New(reactor.WithSynctest())
			if err != nil {
				t.Fatal(err)
			}
			defer r.Close()
			client, server, err := reactor.Pipe()
			if err != nil {
				t.Fatal(err)
			}
			defer client.Close()
			var opts []reactor.SocketOption
			if secure {
				opts = append(opts, reactor.WithTLS(&tls.Config{Certificates: source.TLS.Certificates}))
				client = tls.Client(client, &tls.Config{RootCAs: roots, ServerName: "127.0.0.1"})
			}
			b := &mqttBroker{closed: make(chan error, 1)}
			if _, err := r.NextLoop().Adopt(server, b.setup, opts...); err != nil {
				t.Fatal(err)
			}
			for _, next := range stream.Bytes() {
				client.Write([]byte{next})
				synctest.Wait()
			}
			client.(interface{ CloseWrite() error }).CloseWrite()
			if err := <-b.closed; !errors.Is(err, io.ErrUnexpectedEOF) {
				t.Errorf("TLS %v: OnClose got %v, want %v", secure, err, io.ErrUnexpectedEOF)
			}
			if len(b.payloads) != 1 || !bytes.Equal(b.payloads[0], publish.Payload) {
				t.Errorf("TLS %v: got the payloads %q, want only %q", secure, b.payloads, publish.Payload)
			}
		})
	}
}
