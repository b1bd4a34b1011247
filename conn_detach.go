package reactor

import "net"

// Detach takes the connection off its loop, and returns at once. Reading stops
// and queued output is sent, within the close timeout. Then OnClose gets nil,
// and f is called on a goroutine of its own with a blocking connection, which f
// must close, and the input that OnData had not consumed. If the connection fails
// first, OnClose gets the error and f is not called.
//
// nc is a *net.TCPConn or *net.UnixConn whose socket keeps its options or, under
// TLS, a *tls.Conn that goes on with the session, and unread is then plain text.
// Either can be adopted again. A plain one has the socket's own addresses, so if they
// came from a PROXY header, ask c for them.
func (c *Conn) Detach(f func(nc net.Conn, unread []byte)) error {
	if f == nil {
		return errNoFunc
	}
	c.mu.Lock()
	defer c.unlock()
	if !c.writable() {
		return net.ErrClosed
	}
	c.apply(detachCalled)
	c.ensureExtras().detached = f
	return nil
}

// takeForDetach returns the call of the user's function, or nil after a failure.
func (c *Conn) takeForDetach() func() {
	nc, err := c.sock().netConn()
	if err != nil {
		c.abortWith(err)
		return nil
	}
	f, nc, unread := c.extras.detached, c.transport.detach(nc), []byte(nil)
	if c.in != nil {
		unread = c.in.Bytes()
	}
	return func() { f(nc, unread) }
}
