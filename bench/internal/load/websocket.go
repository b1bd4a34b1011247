package load

import (
	"bufio"
	"bytes"
	"compress/flate"
	"crypto/tls"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/reactor/reactor/bench/internal/serve"
)

// The first byte of a whole message's frame, and the bit that marks it as compressed.
const wsText, wsBinary, wsPing, wsDeflated = 0x81, 0x82, 0x89, 0x40

// wsPong is a client's answer to an empty ping.
var wsPong = []byte{0x8a, 0x80, 0, 0, 0, 0}

// newMember wraps a socket, in TLS if cfg asks for that.
func newMember(s *spinner, cfg Config) member {
	m := member{socket: s, conn: s}
	if cfg.Secure { // The server is a child process, with a certificate that was just made up.
		config := &tls.Config{InsecureSkipVerify: true, MinVersion: tls.VersionTLS13}
		if cfg.HTTP2 {
			config.NextProtos = []string{"h2"}
		}
		m.conn = tls.Client(s, config)
	}
	m.in = bufio.NewReaderSize(m.conn, max(512, min(cfg.Depth*(cfg.Size+4), 8<<10)))
	return m
}

// upgrade makes the opening handshake.
func (m *member) upgrade(addr netip.AddrPort, cfg Config) error {
	topic, offer := "t", ""
	if cfg.NoTopic {
		topic = ""
	}
	if cfg.Compression != NoOffer {
		offer = "Sec-WebSocket-Extensions: permessage-deflate; server_no_context_takeover; client_no_context_takeover\r\n"
	}
	fmt.Fprintf(m.conn, "GET /ws?topic=%s HTTP/1.1\r\nHost: %v\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n"+
		"Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n%s\r\n", topic, addr, offer)
	response, err := http.ReadResponse(m.in, nil)
	if err != nil {
		return err
	}
	m.compressed = response.Header.Get("Sec-WebSocket-Extensions") != ""
	switch {
	case response.StatusCode != http.StatusSwitchingProtocols:
		return errors.New(response.Status)
	case cfg.Compression == Required && !m.compressed:
		return errors.New("the server declined compression")
	}
	return nil
}

// frameHeader begins the frame of a message of at least 126 bytes. mask is 0x80 or 0.
func frameHeader(first, mask byte, size int) []byte {
	if size >= 1<<16 {
		return binary.BigEndian.AppendUint64([]byte{first, mask | 127}, uint64(size))
	}
	return binary.BigEndian.AppendUint16([]byte{first, mask | 126}, uint16(size))
}

// serverFrame returns a server's frame for such a message.
func serverFrame(first byte, message []byte) []byte {
	return append(frameHeader(first, 0, len(message)), message...)
}

// maskedFrame returns a client's frame for such a message.
func maskedFrame(first byte, message []byte) []byte {
	key := []byte{0x37, 0xfa, 0x21, 0x3d}
	frame := append(frameHeader(first, 0x80, len(message)), key...)
	for i, b := range message {
		frame = append(frame, b^key[i%4])
	}
	return frame
}

// nextFrame reads a message that fits the member's buffer, and answers any pings before it.
// The payload is valid until the next read.
func (m *member) nextFrame() (first byte, payload []byte, err error) {
	header, err := m.in.Peek(2)
	for err == nil && header[0] == wsPing {
		m.in.Discard(2)
		m.conn.Write(wsPong)
		header, err = m.in.Peek(2)
	}
	if err != nil {
		return 0, nil, err
	}
	start, size := 2, int(header[1])
	if size == 126 {
		if header, err = m.in.Peek(4); err != nil {
			return 0, nil, err
		}
		start, size = 4, int(binary.BigEndian.Uint16(header[2:]))
	}
	frame, err := m.in.Peek(start + size)
	if err != nil {
		return 0, nil, err
	}
	m.in.Discard(len(frame))
	return frame[0], frame[start:], nil
}

// variety is how many different messages a load goes round, where it has to prepare them.
const variety = 13

// document returns a JSON array of that size, whose records have the given note.
func document(seq, size int, note string) []byte {
	text := []byte("[")
	for i := 0; ; i++ {
		n := int(binary.BigEndian.Uint16(payload(seq*97+2*i, 2)))
		record := fmt.Sprintf(`{"id":%d,"price":%d.%02d,"side":%q,"note":"%s"},`, seq*1000+i, n/100, n%100, []string{"buy", "sell"}[n%2], note)
		if len(text)+len(record) > size {
			return append(text[:len(text)-1], strings.Repeat(" ", size-len(text))+"]"...)
		}
		text = append(text, record...)
	}
}

// An exchange is a frame to send, and the message that is to come back.
type exchange struct{ frame, reply []byte }

type webSocketLoad struct {
	members   []member
	sent      []time.Duration
	exchanges [variety]exchange
	seq       int
}

// WebSockets connects to a server in mode WebSocketEcho or WebSocketText.
func WebSockets(addr netip.AddrPort, mode string, cfg Config) (Load, error) {
	cfg.Depth = 1
	l := &webSocketLoad{sent: make([]time.Duration, cfg.Conns)}
	for i := range l.exchanges {
		if message := payload(i, cfg.Size); mode == serve.WebSocketEcho {
			l.exchanges[i] = exchange{maskedFrame(wsBinary, message), message}
		} else {
			message = document(i, cfg.Size, cfg.Note)
			l.exchanges[i] = exchange{maskedFrame(wsText, message), serve.Excerpt(message)}
		}
	}
	for range cfg.Conns {
		s, err := connectSpinner(addr, false)
		if err == nil {
			l.members = append(l.members, newMember(s, cfg))
			err = l.members[len(l.members)-1].upgrade(addr, cfg)
		}
		if err != nil {
			l.Close()
			return nil, err
		}
	}
	return l, nil
}

// Run goes round the connections in order, with one message under way on each.
func (l *webSocketLoad) Run(r *Result, more func(time.Duration) bool) error {
	r.begin()
	for sending, lap := true, 0; sending; lap, l.seq = lap+1, l.seq+1 {
		sending = lap == 0 || more(r.now())
		for i := range l.members {
			m := &l.members[i]
			if lap > 0 {
				first, got, err := m.nextFrame()
				if err != nil {
					return err
				} else if first != wsBinary || !bytes.Equal(got, l.exchanges[(l.seq-1+i)%variety].reply) {
					return errMismatch
				}
				r.record(1, l.sent[i])
			}
			if sending {
				l.sent[i] = r.now()
				if _, err := m.conn.Write(l.exchanges[(l.seq+i)%variety].frame); err != nil {
					return err
				}
			}
		}
	}
	return nil
}

func (l *webSocketLoad) Close() {
	for _, m := range l.members {
		m.socket.Close()
	}
}

// shareDocument publishes JSON, and has every member read it.
func (a *Audience) shareDocument() error {
	want := document(a.seq, a.Size, "filled")
	a.seq++
	if _, err := a.members[0].conn.Write(maskedFrame(wsText, want)); err != nil {
		return err
	}
	_, err := a.collectDeflated(wsText, want)
	return err
}

// collectDeflated has every member read a message, and returns its last compressed form. A member that
// agreed to compression must get it compressed. Only a payload that differs from the last member's is inflated.
func (a *Audience) collectDeflated(kind byte, want []byte) (checked []byte, err error) {
	for _, m := range slices.Backward(a.members) {
		first, got, err := m.nextFrame()
		switch {
		case err != nil:
			return nil, err
		case !m.compressed && first == kind && bytes.Equal(got, want):
		case !m.compressed || first != kind|wsDeflated:
			return nil, errMismatch
		case checked == nil || !bytes.Equal(got, checked):
			checked = bytes.Clone(got)
			const ending = "\x00\x00\xff\xff\x01\x00\x00\xff\xff" // what RFC 7692 leaves off, and a last block
			text, err := io.ReadAll(flate.NewReader(io.MultiReader(bytes.NewReader(got), strings.NewReader(ending))))
			if err != nil || !bytes.Equal(text, want) {
				return nil, errors.Join(errMismatch, err)
			}
		}
	}
	return checked, nil
}
