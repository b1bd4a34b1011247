package load

import (
	"bufio"
	"bytes"
	"crypto/hmac"
	"crypto/sha256"
	"crypto/tls"
	"encoding/base64"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/netip"
	"slices"
	"strings"
	"time"
)

// CentrifugeSecret is both the -secret and the -api-key that examples/centrifuge must have.
const CentrifugeSecret = "the benchmark's secret, of over 32 bytes"

// centrifugeChannels is how many channels each client subscribes to.
const centrifugeChannels = 5

// Subscribers are clients of examples/centrifuge, in its JSON protocol, that are all on
// the same channels. Their Result counts a message once for each client.
type Subscribers struct {
	Config
	addr      netip.AddrPort
	publisher member
	clients   []member
	seq       int
	message   []byte
}

// Centrifuge connects to examples/centrifuge.
func Centrifuge(addr netip.AddrPort, cfg Config) (s *Subscribers, err error) {
	s = &Subscribers{Config: cfg, addr: addr}
	if err := s.Join(cfg.Conns); err != nil {
		s.Close()
		return nil, err
	}
	return s, nil
}

func (s *Subscribers) connect() (member, error) {
	socket, err := connectSpinner(s.addr, false)
	if err != nil {
		return member{}, err
	}
	m := member{socket: socket, conn: socket}
	if s.Secure { // The server is a child process, with a certificate that was just made up.
		m.conn = tls.Client(socket, &tls.Config{InsecureSkipVerify: true, MinVersion: tls.VersionTLS13})
	}
	m.in = bufio.NewReaderSize(m.conn, 1<<10)
	return m, nil
}

// Join adds n clients. It logs them in by groups, since the server holds each reply for a millisecond.
func (s *Subscribers) Join(n int) error {
	for ; n > 0; n -= 10 {
		before := len(s.clients)
		for range min(n, 10) {
			if err := s.join(); err != nil {
				return err
			}
		}
		for _, m := range s.clients[before:] {
			for replies := 0; replies < 1+centrifugeChannels; {
				message, err := s.read(m)
				if err != nil || bytes.Contains(message, []byte(`"error":`)) {
					return errors.Join(err, fmt.Errorf("logging in gave %q", message))
				}
				replies += bytes.Count(message, []byte(`{"id":`))
			}
		}
	}
	return nil
}

func (s *Subscribers) join() error {
	m, err := s.connect()
	if err != nil {
		return err
	}
	s.clients = append(s.clients, m)
	fmt.Fprintf(m.conn, "GET /connection/websocket HTTP/1.1\r\nHost: %v\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n"+
		"Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n\r\n", s.addr)
	if err := expectStatus(m, http.StatusSwitchingProtocols); err != nil {
		return err
	}
	commands := fmt.Appendf(nil, `{"id":1,"connect":{"token":%q}}`, token(len(s.clients)))
	for i := range centrifugeChannels {
		commands = fmt.Appendf(commands, "\n"+`{"id":%d,"subscribe":{"channel":"c%d"}}`, 2+i, i)
	}
	header := append(binary.BigEndian.AppendUint16([]byte{0x81, 0x80 | 126}, uint16(len(commands))), 0, 0, 0, 0) // The mask is zero.
	_, err = m.conn.Write(append(header, commands...))
	return err
}

// token returns a JWT for a user.
func token(user int) string {
	encode := base64.RawURLEncoding.EncodeToString
	signed := encode([]byte(`{"alg":"HS256"}`)) + "." + encode(fmt.Appendf(nil, `{"sub":"%d","exp":%d,"channels":["c0","c1","c2","c3","c4"]}`, user, time.Now().Add(time.Hour).Unix()))
	mac := hmac.New(sha256.New, []byte(CentrifugeSecret))
	mac.Write([]byte(signed))
	return signed + "." + encode(mac.Sum(nil))
}

func expectStatus(m member, status int) error {
	response, err := http.ReadResponse(m.in, nil)
	if err != nil {
		return err
	}
	if _, err = io.Copy(io.Discard, response.Body); response.StatusCode != status {
		return errors.New(response.Status)
	}
	return err
}

// read returns m's next message, which expires at the next call, and answers pings.
func (s *Subscribers) read(m member) ([]byte, error) {
	for {
		header, err := m.in.Peek(4) // No message is shorter than a ping, which is {}.
		if err != nil {
			return nil, err
		}
		skip, size := 2, int(header[1])
		if size == 126 {
			skip, size = 4, int(binary.BigEndian.Uint16(header[2:]))
		}
		if header[0] != 0x81 || header[1] > 126 {
			return nil, fmt.Errorf("want a text frame, got % x", header)
		}
		m.in.Discard(skip)
		s.message = slices.Grow(s.message[:0], size)[:size]
		if _, err := io.ReadFull(m.in, s.message); err != nil {
			return nil, err
		}
		message, pingFirst := bytes.CutPrefix(s.message, []byte("{}"))
		message, pingLast := bytes.CutSuffix(message, []byte("\n{}"))
		if pingFirst || pingLast {
			m.conn.Write([]byte("\x81\x82\x00\x00\x00\x00{}"))
		}
		if message = bytes.TrimSpace(message); len(message) > 0 {
			return message, nil
		}
	}
}

// Run publishes a message, to each channel in turn, whenever every client has the last.
func (s *Subscribers) Run(r *Result, more func(time.Duration) bool) (err error) {
	if s.publisher.socket == nil {
		if s.publisher, err = s.connect(); err != nil {
			return err
		}
	}
	for r.begin(); r.Messages == 0 || more(r.now()); s.seq++ {
		sent, channel := r.now(), s.seq%centrifugeChannels
		data := fmt.Sprintf(`"%08d%s"`, s.seq, strings.Repeat("x", s.Size-10))
		body := fmt.Sprintf(`{"channel":"c%d","data":%s}`, channel, data)
		s.publisher.conn.Write(fmt.Appendf(nil, "POST /api/publish HTTP/1.1\r\nHost: %v\r\nX-API-Key: %s\r\nContent-Length: %d\r\n\r\n%s",
			s.addr, CentrifugeSecret, len(body), body))
		if err := expectStatus(s.publisher, http.StatusOK); err != nil {
			return err
		}
		want := fmt.Appendf(nil, `{"push":{"channel":"c%d","pub":{"data":%s,"offset":%d`, channel, data, 1+s.seq/centrifugeChannels) // An epoch may follow.
		for _, m := range s.clients {
			if got, err := s.read(m); !bytes.HasPrefix(got, want) {
				return errors.Join(fmt.Errorf("%w: got %q, want %q", errMismatch, got, want), err)
			}
		}
		r.record(len(s.clients), sent)
	}
	return nil
}

// Close closes every connection.
func (s *Subscribers) Close() {
	for _, m := range append(s.clients, s.publisher) {
		if m.socket != nil {
			m.socket.Close()
		}
	}
}
