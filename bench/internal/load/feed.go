package load

import (
	"bufio"
	"crypto/sha1"
	"encoding/base64"
	"encoding/binary"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"time"

	"github.com/reactor/reactor/bench/internal/serve"
)

// An Upstream is a WebSocket server that sends every client the same messages.
type Upstream struct {
	Config
	ln      *net.TCPListener
	control *spinner
	clients []net.Conn
	seq     int
	out     []byte
}

// Feed has the program at addr, which is in mode Client, dial WebSockets to this process.
func Feed(addr netip.AddrPort, cfg Config) (*Upstream, error) {
	cfg.Depth = max(cfg.Depth, 1)
	control, err := connectSpinner(addr, false)
	if err != nil {
		return nil, err
	}
	u := &Upstream{Config: cfg, ln: serve.Listen().(*net.TCPListener), control: control}
	if err := u.Join(cfg.Conns); err != nil {
		u.Close()
		return nil, err
	}
	return u, nil
}

// Join asks for n more clients, one at a time.
func (u *Upstream) Join(n int) (err error) {
	for ; n > 0 && err == nil; n-- {
		err = u.join()
	}
	return err
}

func (u *Upstream) join() error {
	fmt.Fprintf(u.control, "ws://%v/\n", u.ln.Addr()) // If this fails, so does Accept.
	u.ln.SetDeadline(time.Now().Add(patience))
	c, err := u.ln.Accept()
	if err != nil {
		return err
	}
	u.clients = append(u.clients, c)
	c.SetReadDeadline(time.Now().Add(patience))
	request, err := http.ReadRequest(bufio.NewReaderSize(c, 512))
	if err != nil {
		return err
	}
	accept := sha1.Sum([]byte(request.Header.Get("Sec-WebSocket-Key") + "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"))
	fmt.Fprintf(c, "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Accept: %s\r\n\r\n",
		base64.StdEncoding.EncodeToString(accept[:]))
	_, err = u.control.Read(make([]byte, 1))
	return err
}

// Run sends each client a burst in one write, whenever the program has reported all of the last.
func (u *Upstream) Run(r *Result, more func(time.Duration) bool) error {
	for r.begin(); r.Messages == 0 || more(r.now()); {
		var sum uint32
		u.out = u.out[:0]
		for range u.Depth {
			message := payload(u.seq, u.Size)
			u.out, sum = append(append(u.out, frameHeader(wsBinary, 0, u.Size)...), message...), sum+serve.Digest(message)
			u.seq++
		}
		sent := r.now()
		for _, c := range u.clients {
			if _, err := c.Write(u.out); err != nil {
				return err
			}
		}
		var report [4]byte
		if _, err := io.ReadFull(u.control, report[:]); err != nil {
			return err
		} else if binary.BigEndian.Uint32(report[:]) != sum*uint32(len(u.clients)) {
			return errMismatch
		}
		r.record(u.Depth*len(u.clients), sent)
	}
	return nil
}

// Close closes every connection.
func (u *Upstream) Close() {
	u.ln.Close()
	u.control.Close()
	for _, c := range u.clients {
		c.Close()
	}
}
