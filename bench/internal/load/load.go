// Package load holds the benchmark's clients. Each runs on the caller's
// goroutine in a closed loop, allocates nothing for each connection's message, and checks
// every byte that comes back.
package load

import (
	"bytes"
	"errors"
	"math/rand/v2"
	"net/netip"
	"time"

	"golang.org/x/sys/unix"
)

// A Load is a set of connections to one server.
type Load interface {
	// Run sends while more, given the time since the start, returns true,
	// and then waits for the replies outstanding.
	Run(r *Result, more func(time.Duration) bool) error
	Close()
}

// Config describes a Load.
type Config struct {
	Conns       int
	Size        int           // bytes in a message
	Depth       int           // messages sent at once on a connection; 0 means 1
	Pace        time.Duration // TCP: one message in all per Pace, not as many as possible
	Churn       bool          // TCP: a new connection for every message
	Secure      bool          // Fanout: under TLS
	NoTopic     bool          // Fanout: the WebSockets ask for no topic
	HTTP2       bool          // EventStreams: on HTTP/2, which needs Secure
	Summed      bool          // TCP: the reply is the request's checksum
	Framed      bool          // TCP: the first 4 bytes of a message are the length of the rest
	Note        string        // WebSockets: the free text in each record of JSON
	Compression Offer         // Fanout: if it is offered, the messages are JSON
	Sleepy      bool          // TCP: wait in the kernel, leaving the core to the server
}

// An Offer says whether a WebSocket client asks for compression.
type Offer int

// A server may decline compression that is only Offered.
const (
	NoOffer Offer = iota
	Offered
	Required
)

// A Result is what one Run saw.
type Result struct {
	Messages  int
	Lost      int // datagrams
	Elapsed   time.Duration
	Latencies []time.Duration // of each exchange of Depth messages

	start time.Time
}

func (r *Result) begin() { *r = Result{Latencies: r.Latencies[:0], start: time.Now()} }

func (r *Result) now() time.Duration { return time.Since(r.start) }

// record counts an exchange of n messages that began at sent and has just ended.
func (r *Result) record(n int, sent time.Duration) {
	r.Elapsed = r.now()
	r.Messages += n
	r.Latencies = append(r.Latencies, r.Elapsed-sent)
}

// patience is how long a server may stay silent.
const patience = 10 * time.Second

var (
	errMismatch = errors.New("the reply differs from the request")
	errSilent   = errors.New("no reply for " + patience.String())
)

// Messages are windows onto noise, so that they differ without being written.
const windows = 4093

var noise = func() []byte {
	p := make([]byte, windows+1<<20)
	rand.NewChaCha8([32]byte{}).Read(p)
	return p
}()

func payload(seq, size int) []byte { return noise[seq%windows:][:size] }

// consume checks that got is a prefix of want, and returns the rest.
func consume(want, got []byte) ([]byte, error) {
	rest, ok := bytes.CutPrefix(want, got)
	if !ok {
		return nil, errMismatch
	}
	return rest, nil
}

func sockaddr(a netip.AddrPort) *unix.SockaddrInet4 {
	return &unix.SockaddrInet4{Addr: a.Addr().As4(), Port: int(a.Port())}
}
