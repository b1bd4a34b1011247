package reactor

import (
	"bytes"
	"cmp"
	"net"
	"sync"
	"time"
)

// A carrier is the net.Conn beneath a tls.Conn. It passes bytes to and from
// memory, and takes no lock but its own, which is never held while crypto/tls is
// called.
type carrier struct {
	// Fixed before the tls.Conn is first used.
	local, remote net.Addr

	mu      sync.Mutex
	opening *handshake   // while that has a goroutine, which Read and Write then serve
	unread  []byte       // for Read to give
	readErr error        // for Read to give after that; nil means errWouldBlock
	wire    *outbox      // for Write to fill; nil unless the connection is calling crypto/tls
	reading bool         // The connection is in a call that reads.
	later   func() error // to run when that is over
}

// Read gives errWouldBlock, a temporary net.Error, after which tls.Conn's Read
// can be called again. Its handshake cannot, so that one waits instead.
func (k *carrier) Read(p []byte) (int, error) {
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.opening != nil {
		k.opening.awaitInput(k)
	}
	if len(k.unread) == 0 {
		return 0, cmp.Or(k.readErr, errWouldBlock)
	}
	n := copy(p, k.unread)
	if k.unread = k.unread[n:]; len(k.unread) == 0 {
		k.unread = nil
	}
	return n, nil
}

// Write takes everything: to tls.Conn, any failed write is final.
func (k *carrier) Write(p []byte) (int, error) {
	k.mu.Lock()
	defer k.mu.Unlock()
	switch {
	case k.opening != nil:
		k.opening.output = append(k.opening.output, p...)
	case k.wire != nil:
		k.wire.write(p)
	}
	return len(p), nil
}

// beginReading is connect for a call that is to read input, and then readErr.
func (k *carrier) beginReading(input []byte, readErr error, wire *outbox) {
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.unread == nil {
		k.unread = input
	} else {
		k.unread = append(k.unread, input...)
	}
	k.readErr, k.wire, k.reading = cmp.Or(readErr, errWouldBlock), wire, true
}

// endReading copies what is left of input that was only lent. It returns the
// function that was put off, if any.
func (k *carrier) endReading(lent bool) (later func() error) {
	k.mu.Lock()
	defer k.mu.Unlock()
	if len(k.unread) == 0 {
		k.unread = nil
	} else if lent {
		k.unread = bytes.Clone(k.unread)
	}
	later, k.later, k.wire, k.reading = k.later, nil, nil, false
	return later
}

// connect begins a call of crypto/tls, whose output is to go to wire.
func (k *carrier) connect(wire *outbox) {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.wire = wire
}

// putOff keeps f for later if the connection is reading, and reports whether it did.
func (k *carrier) putOff(f func() error) bool {
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.reading {
		k.later = f
	}
	return k.reading
}

// The rest of net.Conn. A config's functions can ask for the addresses.

func (k *carrier) LocalAddr() net.Addr              { return k.local }
func (k *carrier) RemoteAddr() net.Addr             { return k.remote }
func (k *carrier) Close() error                     { return nil }
func (k *carrier) SetDeadline(time.Time) error      { return nil }
func (k *carrier) SetReadDeadline(time.Time) error  { return nil }
func (k *carrier) SetWriteDeadline(time.Time) error { return nil }
