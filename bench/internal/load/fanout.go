package load

import (
	"bufio"
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"time"

	"github.com/reactor/reactor/bench/internal/raw"
	"github.com/reactor/reactor/bench/internal/serve"
	"golang.org/x/sys/unix"
)

// An Audience is members that all get what the first of them publishes. Its Result
// counts a message once for each member.
type Audience struct {
	Config
	addr       netip.AddrPort
	mode       string
	webSocket  bool
	members    []member
	seq        int
	out, frame []byte
}

type member struct {
	socket     *spinner
	conn       net.Conn // the socket, or TLS over it
	in         *bufio.Reader
	compressed bool // The server has agreed to that.
}

// Fanout connects to a server in mode Broadcast, Stalled or Push.
func Fanout(addr netip.AddrPort, mode string, cfg Config) (*Audience, error) {
	cfg.Depth = max(cfg.Depth, 1)
	a := &Audience{Config: cfg, addr: addr, mode: mode, webSocket: mode == serve.Push}
	if err := a.Join(cfg.Conns); err != nil {
		a.Close()
		return nil, err
	}
	return a, nil
}

// Join adds n members.
func (a *Audience) Join(n int) (err error) {
	for ; n > 0 && err == nil; n-- {
		err = a.join()
	}
	return err
}

func (a *Audience) join() error {
	s, err := connectSpinner(a.addr, a.mode == serve.Stalled)
	if err != nil {
		return err
	}
	if a.members = append(a.members, newMember(s, a.Config)); !a.webSocket {
		return s.introduce(serve.Member)
	}
	return a.members[len(a.members)-1].upgrade(a.addr, a.Config)
}

// publish sends the next n messages in one write.
func (a *Audience) publish(n int) error {
	a.out = a.out[:0]
	for range n {
		if a.webSocket { // This is a binary frame, whose mask is zero.
			a.out = append(binary.BigEndian.AppendUint16(append(a.out, 0x82, 0x80|126), uint16(a.Size)), 0, 0, 0, 0)
		}
		a.out = append(a.out, payload(a.seq, a.Size)...)
		a.seq++
	}
	_, err := a.members[0].conn.Write(a.out)
	return err
}

// collect has every member read the last Depth messages.
func (a *Audience) collect() error {
	a.frame = a.frame[:0]
	for seq := a.seq - a.Depth; seq < a.seq; seq++ {
		if a.webSocket {
			a.frame = binary.BigEndian.AppendUint16(append(a.frame, 0x82, 126), uint16(a.Size))
		}
		a.frame = append(a.frame, payload(seq, a.Size)...)
	}
	size := len(a.frame) / a.Depth
	// Waiting for the last member first keeps the load out of the server's way. Reading
	// right behind it would have the two cores fight over each socket.
	for _, m := range slices.Backward(a.members) {
		for want := a.frame; len(want) > 0; {
			if _, err := m.in.Peek(1); err != nil {
				return err
			}
			got, _ := m.in.Peek(min(m.in.Buffered(), len(want)))
			if a.webSocket && !bytes.HasPrefix(want, got) { // A ping may have come between two messages.
				got = got[:min(len(got), (len(want)-1)%size+1)]
			}
			if a.webSocket && len(want)%size == 0 && got[0] == 0x89 {
				m.in.Discard(2)
				m.conn.Write(wsPong)
				continue
			}
			var err error
			if want, err = consume(want, got); err != nil {
				return err
			}
			m.in.Discard(len(got))
		}
	}
	return nil
}

// share publishes a burst, and waits until every member has it.
func (a *Audience) share() error {
	if a.Compression != NoOffer {
		return a.shareDocument()
	}
	if err := a.publish(a.Depth); err != nil {
		return err
	}
	return a.collect()
}

// Run publishes a burst whenever every member has the last.
func (a *Audience) Run(r *Result, more func(time.Duration) bool) error {
	for r.begin(); r.Messages == 0 || more(r.now()); {
		sent := r.now()
		if err := a.share(); err != nil {
			return err
		}
		r.record(a.Depth*len(a.members), sent)
	}
	return nil
}

// Stall publishes a burst and calls f before any member reads. Since small buffers
// are slow to drain, only two then check it all, and the rest that it begins.
func (a *Audience) Stall(f func() error) error {
	all := a.members
	defer func() { a.members = all }()
	if err := a.publish(a.Depth); err != nil {
		return err
	}
	if err := f(); err != nil {
		return err
	}
	for _, m := range all {
		if start, err := m.in.Peek(16); err != nil || !bytes.Equal(start, payload(0, 16)) {
			return errors.Join(errMismatch, err)
		}
	}
	a.members = []member{all[0], all[len(all)-1]}
	return a.collect()
}

// Flood keeps Depth messages under way to the first member for d, while all read what
// they can. Its latencies are those of a stranger, who asks for one echo at a time.
func (a *Audience) Flood(r *Result, d time.Duration) error {
	stranger, err := connectSpinner(a.addr, false)
	if err != nil {
		return err
	}
	defer stranger.Close()
	if err := stranger.introduce(serve.Stranger); err != nil {
		return err
	}
	received, buf := make([]int, len(a.members)), make([]byte, 64<<10)
	drain := func(i int) error {
		n, errno := raw.Recv(a.members[i].socket.fd, buf)
		if n == 0 && errno != unix.EAGAIN {
			return fmt.Errorf("a member was dropped: %w", errno)
		}
		for got := buf[:n]; len(got) > 0; {
			want := payload(received[i]/a.Size, a.Size)[received[i]%a.Size:]
			part := min(len(want), len(got))
			if !bytes.Equal(got[:part], want[:part]) {
				return errMismatch
			}
			got, received[i] = got[part:], received[i]+part
		}
		return nil
	}
	r.begin()
	var asked time.Duration // 0 between an answer and the next question
	for i := 0; err == nil && r.Elapsed < d; i++ {
		if err = drain(i % len(a.members)); i%8 != 0 {
			continue
		}
		switch now := r.now(); {
		case asked == 0 && now > r.Elapsed+time.Millisecond: // It does not hog the server.
			asked = now
			stranger.Write([]byte{0})
		case asked != 0 && now-asked > patience:
			return errSilent
		}
		if n, _ := raw.Recv(stranger.fd, buf); n > 0 {
			r.record(0, asked)
			asked = 0
		}
		if err = errors.Join(err, drain(0)); a.seq-received[0]/a.Size < a.Depth {
			err = errors.Join(err, a.publish(a.Depth-a.seq+received[0]/a.Size))
		}
	}
	for i := 0; i < len(received) && err == nil; i++ { // Every member must be getting them.
		for began := time.Now(); received[i] == 0 && err == nil; {
			if err = drain(i); time.Since(began) > patience {
				return errSilent
			}
		}
	}
	return err
}

// Close closes every member.
func (a *Audience) Close() {
	for _, m := range a.members {
		m.socket.Close()
	}
}
