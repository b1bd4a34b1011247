package load

import (
	"bytes"
	"cmp"
	"compress/flate"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"github.com/reactor/reactor/bench/internal/raw"
	"github.com/reactor/reactor/bench/internal/serve"
	"golang.org/x/sys/unix"
)

// An Excess is a heavy load on a WebSocket server that has one common room, and a room of its
// own for each client that asks for no topic. The common room gets one volley after another.
type Excess struct {
	Config       // the common room's members, and the size of its messages
	Senders  int // members that each send one message in a volley
	Copies   int // how many times the server publishes each; 0 means 1
	Flooders int // clients in rooms of their own that send pings, empty fragments or tiny messages without rest
}

// A Toll is what an Excess cost the server's users.
type Toll struct {
	Waits   []time.Duration // of a bystander in a room of its own, for each answer
	Volleys []time.Duration // from the start of each until every member had all of it
}

const (
	// The bystander asks by the clock, and not after each answer, so that a stall counts for
	// as many waits as would have fallen in it.
	askEvery = 2 * time.Millisecond

	// volleyPatience is long, since a server that shares its time badly must still get a figure.
	volleyPatience = 2 * time.Minute
)

// Run keeps up the load for d, and then until the last volley has arrived.
func (e Excess) Run(addr netip.AddrPort, d time.Duration) (toll Toll, err error) {
	room, err := Fanout(addr, serve.Push, e.Config)
	if err != nil {
		return toll, err
	}
	defer room.Close()
	others, err := Fanout(addr, serve.Push, Config{Conns: 1 + e.Flooders, NoTopic: true})
	if err != nil {
		return toll, err
	}
	defer others.Close()
	request, members, err := room.tallies()
	if err != nil {
		return toll, err
	}
	buf := make([]byte, 256<<10)
	flooders := make([]flooder, e.Flooders)
	for i := range flooders {
		flooders[i] = flooder{fd: others.members[1+i].socket.fd, frames: floods[i%len(floods)]}
	}
	for i := range 16 * len(flooders) { // The flood is under way before anything is timed.
		if err := flooders[i%len(flooders)].pump(buf); err != nil {
			return toll, err
		}
	}

	stranger, question := tally{socket: others.members[0].socket, frame: []byte{wsBinary, 1, '?'}}, []byte{wsBinary, 0x81, 0, 0, 0, 0, '?'}
	var (
		asked    []time.Duration
		lacking  []*tally // the members that have yet to get all of this volley
		due      int      // messages that each member has once it does
		launched time.Duration
	)
	for start, step := time.Now(), 0; err == nil; step++ {
		now := time.Since(start)
		sending := now < d || len(lacking) > 0
		switch {
		case !sending && len(toll.Waits) == len(asked):
			return toll, nil
		case now-launched > volleyPatience:
			return toll, fmt.Errorf("%d members and %d answers are still to come after %v", len(lacking), len(asked)-len(toll.Waits), volleyPatience)
		case sending && len(lacking) == 0:
			lacking, due, launched = slices.Clone(members), due+e.Senders*max(e.Copies, 1), now
			for _, sender := range members[:e.Senders] {
				if _, err := sender.socket.Write(request); err != nil {
					return toll, err
				}
			}
		}
		if sending && now >= time.Duration(len(asked))*askEvery {
			asked = append(asked, now)
			_, err = stranger.socket.Write(question)
		}
		if len(toll.Waits) < len(asked) {
			for err = cmp.Or(err, stranger.drain(buf)); len(toll.Waits) < stranger.count; {
				toll.Waits = append(toll.Waits, time.Since(start)-asked[len(toll.Waits)])
			}
		}
		if len(flooders) > 0 && step%64 == 0 {
			err = cmp.Or(err, flooders[step/64%len(flooders)].pump(buf))
		}
		if len(lacking) > 0 {
			i := step % len(lacking)
			if err = cmp.Or(err, lacking[i].drain(buf)); lacking[i].count >= due {
				lacking[i], lacking = lacking[len(lacking)-1], lacking[:len(lacking)-1]
			}
			if len(lacking) == 0 {
				toll.Volleys = append(toll.Volleys, time.Since(start)-launched)
			}
		}
	}
	return toll, err
}

// tallies returns the frame for a sender, and a tally of the server's form of it for each member.
// With compression the message is zeros, and a first exchange shows how the server deflates them.
func (a *Audience) tallies() (request []byte, members []*tally, err error) {
	message := payload(0, a.Size)
	request, published := maskedFrame(wsBinary, message), serverFrame(wsBinary, message)
	if a.Compression == Required {
		message = make([]byte, a.Size)
		var deflated bytes.Buffer
		w := serve.Must(flate.NewWriter(&deflated, flate.BestCompression))
		w.Write(message)
		w.Flush()
		request = maskedFrame(wsBinary|wsDeflated, deflated.Bytes()[:deflated.Len()-4]) // RFC 7692 leaves off the end of the flush.
		if _, err := a.members[0].conn.Write(request); err != nil {
			return nil, nil, err
		}
		got, err := a.collectDeflated(wsBinary, message)
		if err != nil {
			return nil, nil, err
		}
		published = serverFrame(wsBinary|wsDeflated, got)
	}
	for _, m := range a.members {
		members = append(members, &tally{socket: m.socket, frame: published})
	}
	return request, members, nil
}

// A tally counts the copies of one frame that come on a socket, and answers pings between them.
type tally struct {
	socket *spinner
	frame  []byte
	count  int
	rest   []byte // of the frame that has begun
	pinged bool   // That frame is a ping.
}

// drain takes in what has come, without waiting.
func (t *tally) drain(buf []byte) error {
	got, err := receive(t.socket.fd, buf)
	for len(got) > 0 && err == nil {
		if len(t.rest) == 0 {
			if t.rest, t.pinged = t.frame, got[0] == wsPing; t.pinged {
				t.rest = []byte{wsPing, 0}
				t.socket.Write(wsPong)
			}
		}
		n := min(len(got), len(t.rest))
		if t.rest, err = consume(t.rest, got[:n]); err == nil && len(t.rest) == 0 && !t.pinged {
			t.count++
		}
		got = got[n:]
	}
	return err
}

// receive returns what has come on a socket, which may be nothing.
func receive(fd int, buf []byte) ([]byte, error) {
	n, errno := raw.Recv(fd, buf)
	if n == 0 && errno != unix.EAGAIN {
		return nil, errors.New("the server dropped a client")
	}
	return buf[:n], nil
}

// floods are runs of the cheapest frames that a client can send, with masks of zero.
var floods = func() [][]byte {
	run := func(frame ...byte) []byte { return bytes.Repeat(frame, 10_000) }
	return [][]byte{
		run(wsPing, 0x80, 0, 0, 0, 0),
		slices.Concat([]byte{wsBinary &^ 0x80, 0x80, 0, 0, 0, 0}, run(0, 0x80, 0, 0, 0, 0), []byte{0x80, 0x80, 0, 0, 0, 0}),
		run(wsBinary, 0x81, 0, 0, 0, 0, '!'),
	}
}()

// A flooder sends the same frames over and over. It reads its answers, so that the server has
// no cause to pause it, but does not check them: a server may skip a pong.
type flooder struct {
	fd     int
	frames []byte
	sent   int
}

func (f *flooder) pump(buf []byte) error {
	n, _ := raw.Send(f.fd, f.frames[f.sent:]) // If the socket has failed, so does receive.
	f.sent = (f.sent + n) % len(f.frames)
	_, err := receive(f.fd, buf)
	return err
}
