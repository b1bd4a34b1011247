package reactor

import (
	"cmp"
	"math/rand/v2"
	"net"
	"sync"
	"time"
)

// A Connector keeps a connection to one address, dialling again whenever it
// closes or cannot be made, until Close or the end of its loop.
type Connector struct {
	// Fixed.
	loop             *Loop
	network, address string
	cfg              *socketConfig

	// mu guards what follows. Its holder may take a Conn's lock.
	mu       sync.Mutex
	conn     *Conn // the current attempt; nil between attempts
	openedAt int64 // when it reached OnOpen; 0 if it has not
	backoff  time.Duration
	retry    *Timer
	closed   bool
}

// Connect is Dial with reconnection. Each attempt is a new Conn, with its own
// call of setup and its own OnClose, which tells why it failed or ended. Output
// is not carried from one to the next.
//
// The wait between attempts grows as [WithReconnectDelay] says. It starts over
// after a connection that stayed open for at least the first wait, so a server
// that accepts and hangs up is not hammered.
func (l *Loop) Connect(network, address string, setup func(*Conn) Handler, opts ...SocketOption) (*Connector, error) {
	cfg, err := newDialConfig(byConnect, network, address, setup, opts)
	if err != nil {
		return nil, opError("Connect", err)
	}
	k := &Connector{loop: l, network: network, address: address, cfg: cfg}
	cfg.source = k
	if err := k.dial(); err != nil {
		return nil, opError("Connect", err)
	}
	return k, nil
}

// Conn returns the current connection if it has opened, and otherwise nil.
func (k *Connector) Conn() *Conn {
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.openedAt == 0 {
		return nil
	}
	return k.conn
}

// Close stops reconnecting and closes the current connection as [Conn.Close]
// does. A second Close returns net.ErrClosed.
func (k *Connector) Close() error {
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.closed {
		return net.ErrClosed
	}
	k.closed = true
	k.retry.Stop()
	if k.conn != nil {
		k.conn.Close()
	}
	return nil
}

func (k *Connector) dial() (err error) {
	k.mu.Lock()
	defer k.mu.Unlock()
	if !k.closed {
		k.conn, err = k.loop.dial(k.network, k.address, k.cfg)
	}
	return err
}

func (k *Connector) connOpened(*Conn) {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.openedAt = cmp.Or(k.openedAt, clock())
}

func (k *Connector) connClosed() {
	k.mu.Lock()
	defer k.mu.Unlock()
	first, limit := k.cfg.minBackoff, k.cfg.maxBackoff
	if k.backoff == 0 || k.openedAt != 0 && clock() >= after(k.openedAt, first) {
		k.backoff = first
	} else {
		k.backoff += min(k.backoff, limit-k.backoff)
	}
	k.conn, k.openedAt = nil, 0
	if !k.closed {
		// Jitter keeps the clients of a restarted server from returning together.
		wait := k.backoff - rand.N(k.backoff/2+1)
		k.retry = k.loop.AfterFunc(wait, func() { k.dial() }) // fails only when the loop is stopping
	}
}
