//go:build linux

package soak

import (
	"bytes"
	"cmp"
	"compress/flate"
	"context"
	"encoding/binary"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	gorilla "github.com/gorilla/websocket"
)

// A pest is a way for a client to misbehave. The client sends its bytes again and again.
type pest struct {
	name     string
	clients  int
	compress bool // All its clients have compression, and not only some.
	sends    []byte
	piece    int           // the most bytes in one write, or 0 for all
	pause    time.Duration // after each write
	once     bool          // It sends nothing further.
	read     func(context.Context, net.Conn)
}

var (
	largeFlood = pest{name: "floods with large messages", clients: 2, sends: frame(final|gorilla.BinaryMessage, noise(MiB)), read: readAll}
	pests      = []pest{
		largeFlood,
		{name: "floods with tiny messages", clients: 2, sends: bytes.Repeat(frame(final|gorilla.BinaryMessage, noise(1)), 2000), read: readAll},
		{name: "floods with pings", clients: 2, sends: bytes.Repeat(frame(final|gorilla.PingMessage, noise(125)), 100), read: readAll},
		{name: "floods with pings and never reads", clients: 2, sends: bytes.Repeat(frame(final|gorilla.PingMessage, noise(125)), 100)},
		{name: "floods and never reads", clients: 2, sends: frame(final|gorilla.BinaryMessage, noise(64*KiB))},
		{name: "sends highly compressible messages", clients: 2, compress: true, sends: bytes.Repeat(frame(final|deflated|gorilla.BinaryMessage, deflate(make([]byte, MiB))), 16), read: readAll},
		// These send a pong at times, by which they pass the heartbeat and learn that they were dropped.
		{name: "never reads", clients: 3, sends: frame(final|gorilla.PongMessage, nil), pause: 100 * time.Millisecond},
		{name: "trickles", clients: 3, sends: frame(final|gorilla.BinaryMessage, noise(200)), piece: 1, pause: 10 * time.Millisecond, read: readSlowly},
		// Together these hold more than the default memory limit, which is a quarter of GOMEMLIMIT.
		{name: "leaves a message unfinished", clients: 150, sends: frame(final|gorilla.BinaryMessage, noise(MiB))[:MiB], once: true, read: readAll},
		{name: "leaves a compressed message unfinished", clients: 150, compress: true, sends: frame(deflated|gorilla.BinaryMessage, deflate(make([]byte, MiB-1))), once: true, read: readAll},
	}
)

const final, deflated = 0x80, 0x40 // bits of a frame's first byte

// frame returns what a client sends, with a mask of zero.
func frame(first byte, payload []byte) []byte {
	const masked = 0x80
	var header []byte
	switch n := len(payload); {
	case n < 126:
		header = []byte{first, masked | byte(n)}
	case n < 64*KiB:
		header = binary.BigEndian.AppendUint16([]byte{first, masked | 126}, uint16(n))
	default:
		header = binary.BigEndian.AppendUint64([]byte{first, masked | 127}, uint64(n))
	}
	return append(append(header, 0, 0, 0, 0), payload...)
}

// noise returns bytes that do not compress.
func noise(n int) []byte {
	p := make([]byte, n)
	rand.NewChaCha8([32]byte{}).Read(p)
	return p
}

func deflate(p []byte) []byte {
	var out bytes.Buffer
	w := must(flate.NewWriter(&out, flate.BestCompression))
	w.Write(p)
	w.Flush()
	return bytes.TrimSuffix(out.Bytes(), []byte{0, 0, 0xff, 0xff}) // RFC 7692 leaves these out.
}

func readAll(_ context.Context, nc net.Conn) { io.Copy(io.Discard, nc) }

func readSlowly(ctx context.Context, nc net.Conn) {
	for some := make([]byte, KiB); sleep(ctx, 10*time.Millisecond); {
		if _, err := nc.Read(some); err != nil {
			return
		}
	}
}

// sleep reports whether ctx has outlasted d.
func sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-time.After(d):
	case <-ctx.Done():
	}
	return ctx.Err() == nil
}

// visit misbehaves on one connection, until the room drops it or ctx ends. It returns the bytes sent.
func (p pest) visit(ctx context.Context, nc net.Conn) (sent int) {
	var reading sync.WaitGroup
	defer reading.Wait()
	ctx, leave := context.WithCancel(ctx)
	defer leave()
	context.AfterFunc(ctx, func() { nc.Close() })
	if p.read != nil {
		reading.Go(func() { p.read(ctx, nc); leave() })
	}
	for {
		for piece := range slices.Chunk(p.sends, cmp.Or(p.piece, len(p.sends))) {
			n, err := nc.Write(piece)
			if sent += n; err != nil || !sleep(ctx, p.pause) {
				return sent
			}
		}
		if p.once {
			<-ctx.Done()
			return sent
		}
	}
}

// A scene is a time during which some pests are in the room.
type scene struct {
	pests  []pest
	length time.Duration
}

// scenes divides the soak. The room's defences depend on what most of its members do, so the pests
// come one kind at a time, then in mixes, and then all together.
func scenes(random *rand.Rand) (all []scene) {
	const mixes = 3
	for _, p := range pests {
		cast := []pest{p}
		if p.pause > 0 { // Without a flood, nothing piles up for those that do not read.
			cast = append(cast, largeFlood)
		}
		all = append(all, scene{cast, *length / 2 / time.Duration(len(pests))})
	}
	for range mixes {
		mix := []pest{largeFlood}
		for _, i := range random.Perm(len(pests) - 1)[:3] {
			mix = append(mix, pests[1+i])
		}
		all = append(all, scene{mix, *length / 4 / mixes})
	}
	return append(all, scene{pests, *length / 4})
}

// play returns an account of what each pest did. A client that is dropped comes back.
func (s scene) play(ctx context.Context, r *room, random *rand.Rand, fail func(error)) string {
	ctx, end := context.WithCancel(ctx)
	tallies := make([]struct{ sent, drops atomic.Int64 }, len(s.pests))
	var arriving, playing sync.WaitGroup
	for i, p := range s.pests {
		for range p.clients {
			compress := p.compress || random.IntN(2) == 0
			arriving.Add(1)
			playing.Go(func() {
				arrived := sync.OnceFunc(arriving.Done)
				for {
					c, err := r.join(compress)
					if arrived(); err != nil {
						fail(fmt.Errorf("a client that %s could not join: %w", p.name, err))
						return
					}
					if tallies[i].sent.Add(int64(p.visit(ctx, c.NetConn()))); ctx.Err() != nil {
						return
					}
					tallies[i].drops.Add(1)
				}
			})
		}
	}
	arriving.Wait() // However busy the machine is, every client has its time in the room.
	sleep(ctx, s.length)
	end()
	playing.Wait()
	var report strings.Builder
	fmt.Fprintf(&report, "for %v:", s.length)
	for i, p := range s.pests {
		fmt.Fprintf(&report, "\n\t%3d × %s: %d KiB sent, %d drops", p.clients, p.name, tallies[i].sent.Load()/KiB, tallies[i].drops.Load())
	}
	return report.String()
}
