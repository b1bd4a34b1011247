package load

import (
	"bufio"
	"bytes"
	"encoding/binary"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/netip"
	"slices"
	"time"
)

// Streams are event streams that all get what one more connection posts. Their Result counts a
// message once for each stream.
type Streams struct {
	Config
	addr      netip.AddrPort
	publisher member
	members   []member // Each one's reader gives the body of its response.
	seq       int
}

// EventStreams connects to a server in mode Events.
func EventStreams(addr netip.AddrPort, cfg Config) (*Streams, error) {
	cfg.Depth = 1
	socket, err := connectSpinner(addr, false)
	if err != nil {
		return nil, err
	}
	s := &Streams{Config: cfg, addr: addr, publisher: newMember(socket, Config{Secure: cfg.Secure})}
	if err := s.Join(cfg.Conns); err != nil {
		s.Close()
		return nil, err
	}
	return s, nil
}

// Join opens n more streams, each on a connection of its own.
func (s *Streams) Join(n int) (err error) {
	for ; n > 0 && err == nil; n-- {
		err = s.join()
	}
	return err
}

func (s *Streams) join() error {
	socket, err := connectSpinner(s.addr, false)
	if err != nil {
		return err
	}
	s.members = append(s.members, newMember(socket, s.Config))
	m := &s.members[len(s.members)-1]
	if s.HTTP2 {
		return m.getOverHTTP2(s.addr)
	}
	fmt.Fprintf(m.conn, "GET /events HTTP/1.1\r\nHost: %v\r\nAccept: text/event-stream\r\n\r\n", s.addr)
	return m.readOK()
}

// readOK reads the head of a response.
func (m *member) readOK() error {
	response, err := http.ReadResponse(m.in, nil)
	if err == nil && response.StatusCode != http.StatusOK {
		return errors.New(response.Status)
	}
	return err
}

// Run posts a message whenever every stream has the last.
func (s *Streams) Run(r *Result, more func(time.Duration) bool) error {
	for r.begin(); r.Messages == 0 || more(r.now()); s.seq++ {
		text := hex.EncodeToString(payload(s.seq, s.Size/2))
		sent, want := r.now(), []byte("data: "+text+"\n\n")
		if _, err := fmt.Fprintf(s.publisher.conn, "POST /events HTTP/1.1\r\nHost: %v\r\nContent-Length: %d\r\n\r\n%s", s.addr, len(text), text); err != nil {
			return err
		}
		for _, m := range slices.Backward(s.members) { // as in Audience.collect
			if err := m.expectEvent(want); err != nil {
				return err
			}
		}
		if err := s.publisher.readOK(); err != nil {
			return err
		}
		r.record(len(s.members), sent)
	}
	return nil
}

// expectEvent reads an event that fits the member's buffer, and any heartbeats before it.
func (m *member) expectEvent(want []byte) error {
	const heartbeat = ":\n\n"
	for {
		switch got, err := m.in.Peek(len(want)); {
		case err != nil:
			return err
		case bytes.Equal(got, want):
			_, err = m.in.Discard(len(want))
			return err
		case !bytes.HasPrefix(got, []byte(heartbeat)):
			return errMismatch
		}
		m.in.Discard(len(heartbeat))
	}
}

// Close closes every connection.
func (s *Streams) Close() {
	s.publisher.socket.Close()
	for _, m := range s.members {
		m.socket.Close()
	}
}

// The rest is as much of HTTP/2 (RFC 9113) as one response needs. The client of net/http would
// take more of the load's core than either server takes of its own.

const h2Data, h2Headers, h2Reset, h2Settings, h2GoAway, h2WindowUpdate = 0, 1, 3, 4, 7, 8

func appendH2Frame(b []byte, kind, flags byte, stream uint32, payload []byte) []byte {
	b = binary.BigEndian.AppendUint32(b, uint32(len(payload))<<8|uint32(kind))
	return append(binary.BigEndian.AppendUint32(append(b, flags), stream), payload...)
}

// getOverHTTP2 asks for "/", with windows so large that they need no update, and makes m.in give the body.
func (m *member) getOverHTTP2(addr netip.AddrPort) error {
	const initialWindow, window, ack, whole = 4, 1 << 30, 1, 5 // whole ends the headers and the stream.
	host := addr.String()
	fields := append([]byte{0x82, 0x87, 0x84, 0x01, byte(len(host))}, host...) // GET, https, / and the authority, in HPACK
	out := []byte("PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n")
	out = appendH2Frame(out, h2Settings, 0, 0, binary.BigEndian.AppendUint32([]byte{0, initialWindow}, window))
	out = appendH2Frame(out, h2WindowUpdate, 0, 0, binary.BigEndian.AppendUint32(nil, window))
	if _, err := m.conn.Write(appendH2Frame(out, h2Headers, whole, 1, fields)); err != nil {
		return err
	}
	body := &h2Body{frames: m.in}
	if err := body.skipTo(h2Headers); err != nil {
		return err
	}
	if status, err := m.in.Peek(1); err != nil || status[0] != 0x88 {
		return errors.Join(errors.New("the status is not 200"), err)
	}
	m.in.Discard(body.left)
	m.in, body.left = bufio.NewReaderSize(body, m.in.Size()), 0
	_, err := m.conn.Write(appendH2Frame(nil, h2Settings, ack, 0, nil))
	return err
}

// An h2Body reads the payloads of DATA frames, which have no padding.
type h2Body struct {
	frames *bufio.Reader
	left   int // of the current frame
}

// skipTo reads up to the payload of the next frame of that kind.
func (b *h2Body) skipTo(want byte) error {
	for {
		header, err := b.frames.Peek(9)
		if err != nil {
			return err
		}
		size, kind := int(binary.BigEndian.Uint32(header)>>8), header[3]
		b.frames.Discard(len(header))
		switch kind {
		case want:
			b.left = size
			return nil
		case h2Reset, h2GoAway:
			return io.ErrUnexpectedEOF
		}
		b.frames.Discard(size)
	}
}

func (b *h2Body) Read(p []byte) (int, error) {
	for b.left == 0 {
		if err := b.skipTo(h2Data); err != nil {
			return 0, err
		}
	}
	n, err := b.frames.Read(p[:min(len(p), b.left)])
	b.left -= n
	return n, err
}
