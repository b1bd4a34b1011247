//go:build unix

package reactor_test

import (
	"bytes"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"sync"
	"testing"

	"github.com/reactor/reactor"
	"golang.org/x/sys/unix"
)

// A groupModel does random things to groups and their members, and works out the exact
// bytes that each peer is owed.
type groupModel struct {
	t       *testing.T
	rng     *rand.Rand
	r       *reactor.Reactor
	opts    []reactor.SocketOption
	file    *os.File
	groups  [8]reactor.Group
	members []*modelMember // those that are still written to
	all     []*modelMember
	unstall chan struct{} // Stalled peers wait until this is closed.
}

type modelMember struct {
	c           *reactor.Conn
	s           *server
	in          [8]bool
	secure      bool
	hasHadWork  bool
	owed        chan []byte // A nil slice stands for the start of TLS.
	read        <-chan error
	outstanding sync.WaitGroup // counts what is in owed
}

const modelSteps = 1500

var errWrongBytes = errors.New("wrong bytes")

func (m *modelMember) owe(p []byte) {
	m.outstanding.Add(1)
	m.owed <- p
}

// check reads what is owed, and then the end of the stream.
func (m *modelMember) check(nc net.Conn) (err error) {
	defer nc.Close()
	for want := range m.owed {
		if err == nil && want == nil {
			tc := tls.Client(nc, clientTLS())
			nc, err = tc, tc.Handshake()
		} else if err == nil {
			got := make([]byte, len(want))
			var n int
			if n, err = io.ReadFull(nc, got); !bytes.Equal(got[:n], want[:n]) {
				err = errWrongBytes
			}
		}
		if err != nil {
			nc.Close()
		}
		m.outstanding.Done()
	}
	if err != nil {
		return err
	}
	if rest, err := io.ReadAll(nc); len(rest) == 0 {
		return err
	}
	return errWrongBytes
}

func (g *groupModel) connect() {
	m := &modelMember{secure: g.rng.IntN(3) == 0, owed: make(chan []byte, 4*modelSteps)}
	opts, stalls := g.opts, g.rng.IntN(3) == 0
	if m.secure {
		opts = append([]reactor.SocketOption{reactor.WithTLS(serverTLS())}, opts...)
	}
	m.s = serveOn(g.t, g.r, "tcp", reactor.Handler{}, opts...)
	p := dial(g.t, m.s.Addr())
	if m.secure {
		p = p.secure(clientTLS())
	}
	m.c = m.s.conn()
	if stalls {
		setOption(g.t, m.c, unix.SOL_SOCKET, unix.SO_SNDBUF, 32*KiB)
	}
	m.read = async(func() error {
		if stalls {
			<-g.unstall
		}
		return m.check(p.Conn)
	})
	for i := range g.groups {
		if m.in[i] = g.rng.IntN(3) > 0; m.in[i] {
			g.groups[i].Add(m.c)
		}
	}
	g.members, g.all = append(g.members, m), append(g.all, m)
}

func (g *groupModel) message() []byte {
	return allNoise()[g.rng.IntN(MiB):][:1+g.rng.IntN(2<<g.rng.IntN(16))]
}

func (g *groupModel) oweMembers(group int, p []byte, want func(*reactor.Conn) bool) {
	for _, m := range g.members {
		if m.in[group] && want(m.c) {
			m.owe(p)
		}
	}
}

// step may run on a loop, so it waits for none.
func (g *groupModel) step() {
	i, index, p := g.rng.IntN(len(g.groups)), g.rng.IntN(len(g.members)), g.message()
	group, m := &g.groups[i], g.members[index]
	switch op := g.rng.IntN(100); {
	case op < 45:
		group.Write(p)
		g.oweMembers(i, p, everyone)
	case op < 60:
		wanted, odds := make(map[*reactor.Conn]bool), 1+g.rng.IntN(9)
		for _, m := range g.members {
			wanted[m.c] = g.rng.IntN(10) < odds
		}
		want := func(c *reactor.Conn) bool { return wanted[c] }
		group.WriteIf(p, want)
		g.oweMembers(i, p, want)
	case op < 63: // The publishers write equal messages, so their order makes no difference.
		var publishers sync.WaitGroup
		for range 3 {
			i := g.rng.IntN(len(g.groups))
			publishers.Go(func() { g.groups[i].Write(p) })
			g.oweMembers(i, p, everyone)
		}
		publishers.Wait()
	case op < 72:
		group.Add(m.c)
		m.in[i] = true
	case op < 77:
		group.Remove(m.c)
		m.in[i] = false
	case op < 87:
		m.c.Write(p)
		m.owe(p)
	case op < 90:
		m.c.WriteShared(p, p)
		m.owe(p)
		m.owe(p)
	case op < 92:
		m.c.SendFile(g.file, 0, int64(len(p)))
		m.owe(noise(len(p)))
	case op < 94:
		m.c.Go(p, echoWork)
		m.owe(p)
		m.hasHadWork = true
	case op < 96:
		m.c.Buffered()
	case op < 98 && !m.secure && !m.hasHadWork:
		m.c.StartTLS(serverTLS(), reactor.TLSServer)
		m.owe(nil)
		m.secure = true
	case op == 98 && g.rng.IntN(2) == 0 && len(g.members) > 4:
		g.members = append(g.members[:index:index], g.members[index+1:]...)
		if g.rng.IntN(2) == 0 {
			m.c.Close()
			break
		}
		m.c.Detach(func(nc net.Conn, _ []byte) { nc.Write(p); nc.Close() })
		m.owe(p)
	}
}

func (g *groupModel) run() {
	loops := g.r.Loops()
	for steps := 0; steps < modelSteps; {
		if len(g.members) < 14 {
			g.connect()
			continue
		}
		n := 1 + g.rng.IntN(30)
		burst := func() {
			for range n {
				g.step()
			}
		}
		switch l := loops[g.rng.IntN(len(loops))]; g.rng.IntN(3) {
		case 0:
			burst()
		case 1:
			onLoop(g.t, l, burst)
		default:
			release := hold(g.t, l)
			burst()
			release()
		}
		steps += n
	}
}

func TestGroupsAgreeWithAModel(t *testing.T) {
	for seed, limits := range []struct {
		output int
		memory int64
	}{{64 * MiB, 0}, {64 * MiB, 0}, {512 * KiB, 0}, {64 * MiB, MiB}} {
		t.Run(fmt.Sprintf("seed %d limits %v", seed, limits), func(t *testing.T) {
			g := &groupModel{
				t: t, rng: rand.New(rand.NewPCG(uint64(seed), 18)), file: noiseFile(t, 64*KiB), unstall: make(chan struct{}),
				r:    newReactor(t, reactor.WithLoops(3), reactor.WithMemoryLimit(limits.memory)),
				opts: []reactor.SocketOption{reactor.WithOutputLimit(limits.output), reactor.WithOpenTimeout(patience), reactor.WithCloseTimeout(patience)},
			}
			g.run()
			for _, l := range g.r.Loops() {
				fallsAsleep(t, l)
			}
			heap, counted := heapInUse(), int(g.r.Stats().Memory)
			close(g.unstall)
			for _, m := range g.all {
				m.outstanding.Wait()
			}
			eventually(t, "nothing is held", func() bool { return g.r.Stats().Memory == 0 })
			alive, limited := heap-heapInUse(), limits.memory > 0 || limits.output < MiB
			atMost(t, alive, counted*9/8+256*KiB)
			atLeast(t, alive, counted*7/8-512*KiB) // The buffers of crypto/tls have grown meanwhile.
			if limits.memory > 0 {
				atMost(t, int64(counted), limits.memory)
			} else if !limited {
				atLeast(t, counted, 2*MiB)
			}

			aborted := 0
			for _, m := range g.members {
				m.c.Close()
			}
			for i, m := range g.all {
				close(m.owed)
				readErr, closeErr := await(t, m.read), m.s.closeErr()
				byLimit := errors.Is(closeErr, reactor.ErrOutputLimit) || errors.Is(closeErr, reactor.ErrMemoryLimit)
				if limited && byLimit && errors.Is(readErr, unix.ECONNRESET) {
					aborted++
				} else if readErr != nil || closeErr != nil {
					t.Errorf("member %d: its peer got %v, and OnClose %v", i, readErr, closeErr)
				}
			}
			equal(t, aborted > 0, limited)
			atMost(t, aborted, len(g.all)-4)
			for i := range g.groups {
				equal(t, g.groups[i].Len(), 0)
			}
		})
	}
}
