package reactor

// This file has the unexported methods that a protocol built on a connection, such as
// WebSocket, needs.

// A farewell supplies a protocol's last output, such as a WebSocket's close frame. A graceful
// close ends the output and queues the farewell without releasing mu in between, so no other
// output can follow the farewell.
type farewell interface {
	// lastOutput gets the reason to close, and whether Shutdown or Drain has asked the
	// connection to finish. It returns what to send, and the error for OnClose.
	lastOutput(cause error, stopping bool) (output []byte, forOnClose error)
}

// queueFarewell queues the result of beginClose, unless the connection has failed.
func (c *Conn) queueFarewell(output []byte) {
	if len(output) > 0 && c.stage == established {
		c.outbox().write(output)
		c.recount()
	}
}

// holdOutput holds back all later output until release is called. The argument of release is
// sent ahead of that output. Both holdOutput and release take mu.
func (c *Conn) holdOutput() (release func(first []byte)) {
	c.mu.Lock()
	defer c.unlock()
	if !c.writable() {
		return func([]byte) {}
	}
	place := c.outbox().reserve()
	return func(first []byte) {
		c.mu.Lock()
		defer c.unlock()
		c.fillPlace(c.out, place, first)
		c.recount()
	}
}

// setDecodedInput says how much memory OnData holds outside its Buffer for an unfinished
// message. It counts towards the memory limit from the end of this visit. It takes mu.
func (c *Conn) setDecodedInput(size int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.ensureExtras().decoded = size
}

func (c *Conn) decodedInput() int64 {
	if c.extras == nil {
		return 0
	}
	return int64(c.extras.decoded)
}

// traffic is what a connection knows of its peer's progress. It counts bytes on the wire.
type traffic struct {
	received int64
	sent     int64 // to the kernel
	taken    int64 // acknowledged by the peer; where the kernel does not say, all that was sent

	throttled bool // Input waits only because the peer has not read its own output.
	paused    bool // Input waits for any other reason, which is no fault of the peer.
	working   bool // New output would wait for the reply of a Go.
}

// traffic is for a connection that has not closed, on its loop. It takes mu.
func (c *Conn) traffic() traffic {
	c.mu.Lock()
	defer c.mu.Unlock()
	unacked, _ := c.sock().unacked()
	throttled := c.pauses == pausedForSink && c.Congested()
	return traffic{
		received: c.bytesIn, sent: c.bytesOut, taken: c.bytesOut - int64(unacked),
		throttled: throttled, paused: c.pauses != 0 && !throttled, working: c.inFlight() > 0,
	}
}

// readNow visits the connection as if the poller had reported input. It is for a timer of
// the loop, and not for one of the connection's own callbacks. It takes mu.
func (c *Conn) readNow() { c.handle(Readable) }
