package reactor

import "net"

// A transport stands between a connection and its socket:
//
//	socket -> decode -> OnData        Write -> outbox -> encode -> wire -> socket
//
// It works only on buffers. The connection makes the system calls, and calls these methods
// under its lock.
type transport interface {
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

// plainTransport passes bytes as they are.
type plainTransport struct{}

func (plainTransport) direct() bool                        { return true }
func (plainTransport) isOpen() bool                        { return true }
func (plainTransport) detach(socket net.Conn) net.Conn     { return socket }
func (plainTransport) status() transportStatus             { return transportNeedsInput }
func (plainTransport) heldInput() int                      { return 0 }
func (plainTransport) readSpace(area *readArea) []byte     { return area.space() }
func (plainTransport) discard(_, _ []byte) error           { return nil }
func (plainTransport) takeCallback() func() error          { return nil }
func (plainTransport) encode(out *outbox) (*outbox, error) { return out, nil }
func (plainTransport) wire() *outbox                       { return nil }
func (plainTransport) end() bool                           { return false }
func (plainTransport) hasEnded() bool                      { return false }
func (plainTransport) hasAlerted() bool                    { return false }
func (plainTransport) stop()                               {}

func (plainTransport) handshake([]byte, error, net.Addr, net.Addr) (bool, error) { return true, nil }

func (plainTransport) decode(_, input []byte, readErr error) (int, error) { return len(input), readErr }
