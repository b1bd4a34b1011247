package reactor

import (
	"errors"
	"os"
	"sync/atomic"
	"time"
)

// Stats describes one loop, or all the loops of a Reactor. The counters are always on and each
// loop has its own. Fields are read one by one, not as one snapshot.
type Stats struct {
	Conns   int64 // connections now open, opening or closing
	Bridged int64 // those of Conns that goroutines serve, because they could not move to a loop
	Queued  int64 // bytes of output that now wait for the kernel, apart from those still in a Group's log
	Tasks   int64 // tasks now waiting to run
	Timers  int64 // timers now pending, including the library's own for timeouts

	// Memory is the capacity of the input and output that connections now hold, with about 100
	// bytes for each piece of output. It includes the logs of groups.
	//
	// Shared output counts once, on one of the loops that use it. Memory leaves out the buffers of
	// the kernel and of crypto/tls, the Conn and Loop structures, requests and replies that Go work
	// still has, the rest of an array from which WriteShared got a slice, and garbage.
	Memory int64

	Accepted int64         // connections that an Acceptor has given to the loop
	Refused  int64         // requests that Upgrade or ServeEvents answered with an error
	BytesIn  int64         // bytes received, counting TLS framing and datagrams
	BytesOut int64         // bytes that the kernel took, counted in the same way
	Busy     time.Duration // time spent working rather than waiting, a callback under way included

	// Closed connections, by the error that OnClose got. A connection that a Listener hands to
	// Accept has not closed.
	ClosedClean   int64 // nil
	ClosedNetwork int64 // a system call's error: reset, refused, unreachable
	ClosedTimeout int64 // os.ErrDeadlineExceeded
	ClosedLimit   int64 // ErrInputLimit, ErrOutputLimit or ErrMemoryLimit
	ClosedPanic   int64 // a panic in a callback or in Go work
	ClosedOther   int64 // Abort, Quit, a callback's own error, a TLS failure

	_ struct{} // fields may be added
}

type counters struct {
	conns, bridged, refused     atomic.Int64
	accepted, bytesIn, bytesOut atomic.Int64

	closedClean, closedNetwork, closedTimeout atomic.Int64
	closedLimit, closedPanic, closedOther     atomic.Int64
}

func (c *counters) countClose(err error) {
	reason := &c.closedOther
	switch _, isSyscall := errors.AsType[*os.SyscallError](err); {
	case err == nil:
		reason = &c.closedClean
	case isPanic(err):
		reason = &c.closedPanic
	case errors.Is(err, ErrInputLimit), errors.Is(err, ErrOutputLimit), errors.Is(err, ErrMemoryLimit):
		reason = &c.closedLimit
	case errors.Is(err, os.ErrDeadlineExceeded):
		reason = &c.closedTimeout
	case isSyscall:
		reason = &c.closedNetwork
	}
	reason.Add(1)
}

// Stats returns the loop's figures.
func (l *Loop) Stats() (s Stats) {
	s.add(l)
	return s
}

func (s *Stats) add(l *Loop) {
	l.mu.Lock()
	s.Tasks += int64(l.tasks.len())
	s.Timers += int64(l.wheel.count)
	s.Busy += time.Duration(l.busy)
	if l.busyFrom != 0 {
		s.Busy += time.Duration(l.clock() - l.busyFrom)
	}
	l.mu.Unlock()
	c := &l.counters
	s.Conns += c.conns.Load()
	s.Bridged += c.bridged.Load()
	s.Refused += c.refused.Load()
	s.Queued += l.account.queued.Load()
	s.Memory += l.account.memory.Load()
	s.Accepted += c.accepted.Load()
	s.BytesIn += c.bytesIn.Load()
	s.BytesOut += c.bytesOut.Load()
	s.ClosedClean += c.closedClean.Load()
	s.ClosedNetwork += c.closedNetwork.Load()
	s.ClosedTimeout += c.closedTimeout.Load()
	s.ClosedLimit += c.closedLimit.Load()
	s.ClosedPanic += c.closedPanic.Load()
	s.ClosedOther += c.closedOther.Load()
}
