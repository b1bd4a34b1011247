// Package serve is what the benchmark's servers share: their flags, and their
// side of the conversation with the harness on standard input and output.
package serve

import (
	"bufio"
	"context"
	"encoding/binary"
	"flag"
	"fmt"
	"hash/crc32"
	"io"
	"log"
	"net"
	"os"
	"runtime/debug"
	"runtime/pprof"
	"slices"
	"strings"
	"syscall"
)

// The modes. In each of them a server returns the bytes that it was sent.
const (
	Echo     = "echo"     // as they come
	Pipeline = "pipeline" // in one write for every Request bytes
	Batch    = "batch"    // as Pipeline, but the handler gathers the replies into one write
	Async    = "async"    // from a new goroutine
	Busy     = "busy"     // after a call of Work
	TLS      = "tls"      // under TLS 1.3
	UDP      = "udp"      // in datagrams
	Timed    = "timed"    // with an idle and a read timeout
	Go       = "go"       // as the reply of slow work that takes no time
	Await    = "await"    // after such work
	Framed   = "framed"   // by a decoder that blocks, one whole length-prefixed message at a time
	Relay    = "relay"    // from Backend, to which it relays them
)

// The other modes.
const (
	// A connection's first byte is Member or Stranger, and is sent back. Every Size bytes
	// that a member then sends go to all members. A stranger gets an echo.
	Broadcast = "broadcast"
	Stalled   = "stalled" // as Broadcast, with the kernel holding only SmallBuffer for each

	Push          = "push"    // each WebSocket message goes to all clients
	WebSocketEcho = "ws-echo" // each WebSocket message comes back
	WebSocketText = "ws-text" // each is checked to be UTF-8, and answered with its Excerpt
	Sum           = "sum"     // every Size bytes are answered with their checksum

	Events = "events" // GET opens an event stream, and the body of a POST goes to all streams
	Client = "client" // the program dials WebSockets and receives; see Clients
)

// The first bytes of mode Broadcast.
const Member, Stranger = 'm', 's'

// SmallBuffer is SO_SNDBUF and SO_RCVBUF in mode Stalled.
const SmallBuffer = 4096

// Request is the length of a pipelined request, and of its reply.
const Request = 32

// Copies is how many times a hub with -publishers publishes each message.
const Copies = 500

// Addr is where every server listens.
const Addr = "127.0.0.1:0"

// The flags, valid after Init.
var (
	Mode      string
	Loops     int
	Size      int
	Backend   string
	Cert, Key string
	Compress  bool
)

// Init parses the flags and exits unless -mode is one of modes.
func Init(modes ...string) {
	log.SetFlags(0)
	log.SetPrefix(os.Args[0] + ": ")
	flag.StringVar(&Mode, "mode", Echo, "one of "+strings.Join(modes, ", "))
	flag.IntVar(&Loops, "loops", 1, "event loops; 0 for the library's own choice on several cores")
	flag.IntVar(&Size, "size", 512, "`bytes` in a message, for servers that must size a buffer per connection")
	flag.StringVar(&Backend, "backend", "", "relay to `address`")
	flag.StringVar(&Cert, "cert", "", "serve wss with the certificate in `file`")
	flag.StringVar(&Key, "key", "", "its key is in `file`")
	flag.BoolVar(&Compress, "compress", false, "in mode push, agree to permessage-deflate")
	profile := flag.String("cpuprofile", "", "write a CPU profile to `file`")
	flag.Parse()
	if !slices.Contains(modes, Mode) {
		log.Fatalf("no mode %q", Mode)
	}
	if *profile != "" {
		Check(pprof.StartCPUProfile(Must(os.Create(*profile))))
	}
}

// Ready announces the port, obeys the harness, and exits when standard input closes.
func Ready(addr net.Addr) {
	fmt.Println("listening on", addr)
	in := os.Stdin
	if Mode == Busy {
		in = polledStdin()
	}
	var b bystander
	for lines := bufio.NewScanner(in); lines.Scan(); {
		switch verb, arg, _ := strings.Cut(lines.Text(), " "); verb {
		case "collect":
			debug.FreeOSMemory()
			debug.FreeOSMemory() // a sync.Pool survives one collection
			fmt.Println("collected")
		case "watch":
			b.watch()
		case "stamp":
			b.stamp(arg)
		case "report":
			b.report()
		}
	}
	pprof.StopCPUProfile()
	os.Exit(0)
}

// Listen returns the cheapest listener that package net can make: no
// keep-alive options to set on each connection, and no Multipath TCP layer.
func Listen() net.Listener {
	lc := net.ListenConfig{KeepAlive: -1}
	lc.SetMultipathTCP(false)
	return Must(lc.Listen(context.Background(), "tcp", Addr))
}

// Shrink makes the kernel hold little output for a socket, in mode Stalled.
func Shrink(fd uintptr) {
	if Mode == Stalled {
		Check(syscall.SetsockoptInt(int(fd), syscall.SOL_SOCKET, syscall.SO_SNDBUF, SmallBuffer))
	}
}

// Gather appends to out the reply to each request in data.
func Gather(out, data []byte) []byte {
	for request := range slices.Chunk(data, Request) {
		out = append(out, request...)
	}
	return out
}

// Excerpt is the reply to a message in mode WebSocketText.
func Excerpt(message []byte) []byte { return message[len(message)-128:][:64] }

// Answer returns the binary reply to a message in mode WebSocketEcho or WebSocketText.
func Answer(message []byte) []byte {
	if Mode == WebSocketText {
		return Excerpt(message)
	}
	return message
}

// EchoFrame copies one message of mode Framed from r to w, straight from r's buffer.
func EchoFrame(w io.Writer, r *bufio.Reader) error {
	header, err := r.Peek(4)
	if err != nil {
		return err
	}
	frame, err := r.Peek(4 + int(binary.BigEndian.Uint32(header)))
	if err != nil {
		return err
	}
	r.Discard(len(frame))
	_, err = w.Write(frame)
	return err
}

// Check exits if err is not nil.
func Check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

// Must returns v, or exits if err is not nil.
func Must[T any](v T, err error) T {
	Check(err)
	return v
}

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

// Checksum appends the reply to message in mode Sum.
func Checksum(out, message []byte) []byte {
	return binary.BigEndian.AppendUint32(out, crc32.Checksum(message, castagnoli))
}
