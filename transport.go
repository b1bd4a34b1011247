package reactor

import (
	"crypto/tls"
	"net"
)

// A transport stands between a connection and its socket:
//
//	socket -> decode -> OnData        Write -> outbox -> encode -> wire -> socket
//
// The connection calls these methods under its lock.
type transport interface {
	// These reach the connection's socket. A bridge has none, and does their work itself.
	recv(s socket, p []byte) (int, error)
	send(s socket, box *outbox) (n, offered int, err error)
	closeWrite(s socket) error
	control(s socket, f func(socket)) (called bool)

	// close is called once, at the end. reset says that the peer must not see a clean EOF.
	close(reset bool)

	// session returns a function, to call without the lock, for the state of TLS. It returns nil
	// if no handshake has been completed.
	session() func() tls.ConnectionState

	// direct reports whether bytes pass unchanged, so that they may bypass it.
	direct() bool

	// isOpen reports whether the handshake, if there is one, has succeeded.
	isOpen() bool

	status() transportStatus

	// heldInput returns the memory taken by input that is not yet decoded.
	heldInput() int

	// readSpace returns where the socket is to be read to.
	readSpace(*readArea) []byte

	// handshake takes the result of a read, and reports whether the transport has opened.
	handshake(input []byte, readErr error, local, remote net.Addr) (done bool, err error)

	// decode takes the result of a read, and puts input for the handler in text,
	// which is the read area's space. It gives bytes or an error, never both.
	decode(text, input []byte, readErr error) (int, error)

	// discard is decode for input that nobody wants. An error says that the peer has
	// refused the connection.
	discard(text, input []byte) error

	// takeCallback returns a function of the user's that decode has deferred, or nil.
	takeCallback() func() error

	// encode returns the outbox to send from, to which it may have moved some of out.
	encode(out *outbox) (*outbox, error)

	// encodeNow moves p to the wire if it can do so at once, and returns how much it has moved.
	encodeNow(p []byte) (int, error)

	// wire returns the output that the transport holds, which may be nil.
	wire() *outbox

	// end adds whatever marks the end of the stream, once, and reports whether it did.
	end() bool
	hasEnded() bool

	// hasAlerted reports whether the queued output includes an alert that tells the peer of the
	// transport's failure.
	hasAlerted() bool

	// stop cancels a handshake that is under way.
	stop()

	// detach returns a blocking connection that continues the stream on socket.
	detach(socket net.Conn) net.Conn
}

type transportStatus uint8

const (
	transportNeedsInput transportStatus = iota // It can do nothing until the socket is read.
	transportHasWork                           // It holds input, which no event will announce.
	transportBusy                              // A goroutine is at work, and will schedule a visit.
)

// plainTransport passes bytes as they are. The other transports embed it, and replace what differs.
type plainTransport struct{}

func (plainTransport) recv(s socket, p []byte) (int, error)         { return s.recv(p) }
func (plainTransport) send(s socket, box *outbox) (int, int, error) { return s.sendFront(box) }
func (plainTransport) closeWrite(s socket) error                    { return s.closeWrite() }
func (plainTransport) close(bool)                                   {}
func (plainTransport) session() func() tls.ConnectionState          { return nil }

func (plainTransport) control(s socket, f func(socket)) bool {
	if s != noSocket {
		f(s)
	}
	return s != noSocket
}

func (plainTransport) direct() bool                        { return true }
func (plainTransport) isOpen() bool                        { return true }
func (plainTransport) detach(socket net.Conn) net.Conn     { return socket }
func (plainTransport) status() transportStatus             { return transportNeedsInput }
func (plainTransport) heldInput() int                      { return 0 }
func (plainTransport) readSpace(area *readArea) []byte     { return area.space() }
func (plainTransport) discard(_, _ []byte) error           { return nil }
func (plainTransport) takeCallback() func() error          { return nil }
func (plainTransport) encode(out *outbox) (*outbox, error) { return out, nil }
func (plainTransport) encodeNow([]byte) (int, error)       { return 0, nil }
func (plainTransport) wire() *outbox                       { return nil }
func (plainTransport) end() bool                           { return false }
func (plainTransport) hasEnded() bool                      { return false }
func (plainTransport) hasAlerted() bool                    { return false }
func (plainTransport) stop()                               {}

func (plainTransport) handshake([]byte, error, net.Addr, net.Addr) (bool, error) { return true, nil }

func (plainTransport) decode(_, input []byte, readErr error) (int, error) { return len(input), readErr }
