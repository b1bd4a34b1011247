package reactor

import (
	"bytes"
	"cmp"
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"math"
	"net"
	"net/netip"
	"runtime"
	"runtime/debug"
	"time"
)

// An Option configures [New] or [NewLoop]. A bad value is an error from that call, and the error
// names the option.
type Option struct {
	name  string
	apply func(*loopConfig) error
}

type loopConfig struct {
	timeSource
	alone         bool // for NewLoop
	loops         int
	timerCapacity int
	timerTick     time.Duration
	busyPoll      time.Duration
	stallWarning  time.Duration
	memoryLimit   int64
	lockOSThread  bool
	log           logger
}

func newLoopConfig(alone bool, opts []Option) (*loopConfig, error) {
	cfg := &loopConfig{
		timeSource:    realTime,
		alone:         alone,
		loops:         runtime.GOMAXPROCS(0),
		timerCapacity: 256,
		timerTick:     time.Millisecond,
		busyPoll:      50 * time.Microsecond,
		memoryLimit:   1 << 30,
	}
	if limit := debug.SetMemoryLimit(-1); limit != math.MaxInt64 { // A negative value only asks.
		cfg.memoryLimit = limit / 4
	}
	for _, opt := range opts {
		if opt.apply == nil {
			return nil, errors.New("reactor: zero Option")
		}
		if err := opt.apply(cfg); err != nil {
			return nil, opError(opt.name, err)
		}
	}
	cfg.log.timeSource, cfg.log.lines = cfg.timeSource, make(map[string]logLine)
	return cfg, nil
}

// WithLoops sets the number of loops that serve connections, beside the base loop that accepts
// them. With 0 the base loop serves too. The default is GOMAXPROCS. NewLoop does not accept
// this option.
func WithLoops(n int) Option {
	return Option{"WithLoops", func(cfg *loopConfig) error {
		if cfg.alone {
			return errors.New("does not fit NewLoop")
		}
		return setAtLeast(&cfg.loops, n, 0)
	}}
}

// WithTimerCapacity sets the slots in each level of a loop's timing wheel, from 2 to 65536, rounded
// up to a power of two. More slots cost memory and move long timers between levels less often; they
// never limit the number of timers or their delay. The default is 256.
func WithTimerCapacity(slots int) Option {
	return Option{"WithTimerCapacity", func(cfg *loopConfig) error {
		return setBetween(&cfg.timerCapacity, slots, 2, 65536)
	}}
}

// WithTimerTick sets the resolution of timers. On an idle loop, a timer is late by at most one
// tick. An idle loop does not wake for ticks. The default is 1ms.
func WithTimerTick(d time.Duration) Option {
	return Option{"WithTimerTick", func(cfg *loopConfig) error { return setAtLeast(&cfg.timerTick, d, 1) }}
}

// WithBusyPoll sets how long a loop may keep polling before it sleeps, up to 1ms; 0 turns that
// off. A loop polls only while a single peer keeps answering within that time, and stops
// polling when the answers come later. The default is 50µs.
func WithBusyPoll(d time.Duration) Option {
	return Option{"WithBusyPoll", func(cfg *loopConfig) error {
		return setBetween(&cfg.busyPoll, d, 0, time.Millisecond)
	}}
}

// WithMemoryLimit limits Stats.Memory, which is the buffered input and output of all the
// connections of a Reactor, or of a Loop from NewLoop. When memory use passes the limit,
// connections are aborted with [ErrMemoryLimit] until seven eighths of the limit are in use. Memory
// use can exceed the limit by at most a quarter, by one Write, or by what one callback publishes. The
// first abort logs a warning. The default is a quarter of GOMEMLIMIT if that is set, and otherwise
// 1 GiB. 0 is no limit.
//
// The connections that have gone longest without progress are aborted first, starting with
// those that hold the most. A connection that holds nothing is never aborted. A connection is
// also spared if the kernel will take at least half of what it holds. A connection that is
// making progress is aborted only if the stalled connections hold less than half of the memory,
// or if it holds a quarter of the limit itself. Those that read their output, and the members of
// groups, answer only for their own input while unfinished input takes more memory than their output does.
//
// A shared message counts once towards the limit, but it counts in full for each connection
// that has it queued, because any one of them keeps it in memory. So a message of over half the
// limit can abort a whole group.
func WithMemoryLimit(bytes int64) Option {
	return Option{"WithMemoryLimit", func(cfg *loopConfig) error { return setAtLeast(&cfg.memoryLimit, bytes, 0) }}
}

// WithStallWarning logs a warning when a callback has run for d. The warning is logged once,
// while the callback is still running, with the peer's address and the loop's stack. Getting
// that stack stops the world, as a goroutine dump does. The check uses no CPU on an idle loop,
// and adds no system call to a message. The default, 0, is off.
func WithStallWarning(d time.Duration) Option {
	return Option{"WithStallWarning", func(cfg *loopConfig) error { return setAtLeast(&cfg.stallWarning, d, 0) }}
}

// WithLockOSThread gives each loop an OS thread of its own for as long as it runs, for callbacks
// that depend on thread-local state. Waking such a loop costs more.
func WithLockOSThread() Option {
	return Option{"WithLockOSThread", func(cfg *loopConfig) error {
		cfg.lockOSThread = true
		return nil
	}}
}

// WithLogger sets the logger for panics in callbacks, and for errors that no caller can
// receive, such as a failed accept. The default is slog.Default().
func WithLogger(l *slog.Logger) Option {
	return Option{"WithLogger", func(cfg *loopConfig) error { return setPointer(&cfg.log.chosen, l) }}
}

func setAtLeast[T int | int64 | time.Duration](field *T, v, least T) error {
	if v < least {
		return fmt.Errorf("%v is less than %v", v, least)
	}
	*field = v
	return nil
}

func setBetween[T int | time.Duration](field *T, v, least, most T) error {
	if v > most {
		return fmt.Errorf("%v is more than %v", v, most)
	}
	return setAtLeast(field, v, least)
}

func setPointer[T any](field **T, v *T) error {
	if v == nil {
		return errors.New("nil")
	}
	*field = v
	return nil
}

// A SocketOption configures the sockets of one call, such as Listen, Dial, Adopt, Upgrade or
// ServeEvents. Unless its documentation says otherwise, an option applies to all such calls except
// Listener and ListenPacket, and a zero timeout means no timeout. [Conn.SetOptions] changes some
// options on a single connection. A call returns an error that names the option if the value is
// bad, or if the option does not apply to that call.
type SocketOption struct {
	name  string
	fits  origin
	apply func(*socketConfig) error
}

// WithIdleTimeout aborts an open connection on which no byte has moved in either direction for
// d. Output counts as moved when the peer has acknowledged it. If output is stalled in the
// kernel, the abort can take up to 1.5 times d. The default is none.
func WithIdleTimeout(d time.Duration) SocketOption {
	return SocketOption{"WithIdleTimeout", anyTime, func(cfg *socketConfig) error { return setAtLeast(&cfg.idleTimeout, d, 0) }}
}

// WithReadTimeout aborts an open connection that has received nothing for d. Time during which
// reading is paused does not count, and the count continues when reading resumes. After the
// peer's EOF, the timeout no longer applies. The default is none.
func WithReadTimeout(d time.Duration) SocketOption {
	return SocketOption{"WithReadTimeout", anyTime, func(cfg *socketConfig) error { return setAtLeast(&cfg.readTimeout, d, 0) }}
}

// WithOpenTimeout limits resolving, connecting, the PROXY header and the TLS handshake, taken
// together. The default is 10s.
func WithOpenTimeout(d time.Duration) SocketOption {
	return SocketOption{"WithOpenTimeout", anyTime | byListener, func(cfg *socketConfig) error { return setAtLeast(&cfg.openTimeout, d, 0) }}
}

// WithCloseTimeout aborts a closing connection whose peer has acknowledged no output for d. No
// other timeout applies to a closing connection, and a peer that keeps sending can keep it open
// for all of d. Once a WebSocket has found its peer's close frame, EOF or reset, d starts again with
// each of the last messages. It looks 64 KiB ahead for the first two. The default is 30s.
func WithCloseTimeout(d time.Duration) SocketOption {
	return SocketOption{"WithCloseTimeout", anyTime | byListener, func(cfg *socketConfig) error { return setAtLeast(&cfg.closeTimeout, d, 0) }}
}

// WithWatermarks sets when a connection is congested; see [Conn.Congested]. It becomes
// congested when more than high bytes of output are queued, and stays so until at most low
// bytes are queued. The values must satisfy 0 <= low <= high. A queued file, or a reply of Go,
// counts as somewhat more than its size. The defaults are 64 KiB and 256 KiB.
func WithWatermarks(low, high int) SocketOption {
	return SocketOption{"WithWatermarks", anyTime, func(cfg *socketConfig) error {
		return cmp.Or(setAtLeast(&cfg.lowMark, low, 0), setAtLeast(&cfg.highMark, high, low))
	}}
}

// WithInputLimit aborts a connection with [ErrInputLimit] if OnData leaves more than n bytes
// unconsumed while reading is not paused. The default is 16 MiB.
//
// The limit does not apply to a frame that arrives whole, so check a frame's size in the
// [SplitFunc]. Under [Blocking], it is how much one call of serve may read. A paused connection
// can hold one read, of up to 64 KiB, whatever n is. Under [Conn.PaceReads], no read is larger
// than n.
func WithInputLimit(n int) SocketOption {
	return SocketOption{"WithInputLimit", anyTime, func(cfg *socketConfig) error { return setAtLeast(&cfg.inputLimit, n, 1) }}
}

// WithOutputLimit aborts a connection with [ErrOutputLimit] if a Write finds more than n bytes
// queued that the kernel will not take. The largest queued Write does not count, so one message of
// any size is fine. Keep n well above the high watermark. The default is 64 MiB.
func WithOutputLimit(n int) SocketOption {
	return SocketOption{"WithOutputLimit", anyTime, func(cfg *socketConfig) error { return setAtLeast(&cfg.outputLimit, n, 1) }}
}

// WithMaxInFlight pauses reading while n calls of [Conn.Go] are unfinished. With
// the default, 1, each request sees the effects of the one before it.
func WithMaxInFlight(n int) SocketOption {
	return SocketOption{"WithMaxInFlight", anyTime, func(cfg *socketConfig) error { return setAtLeast(&cfg.maxInFlight, n, 1) }}
}

// WithMaxConns makes Listen, Serve or Listener stop accepting while n of the listener's
// connections are open; newcomers wait in the backlog. The default is no limit.
func WithMaxConns(n int) SocketOption {
	return SocketOption{"WithMaxConns", accepted, func(cfg *socketConfig) error { return setAtLeast(&cfg.maxConns, n, 1) }}
}

// WithBacklog sets how many connections the kernel holds for Listen, Serve or Listener to
// accept. The default for Listen, and the ceiling, is the system's maximum.
func WithBacklog(n int) SocketOption {
	return SocketOption{"WithBacklog", accepted, func(cfg *socketConfig) error { return setBetween(&cfg.backlog, n, 1, math.MaxInt32) }}
}

// WithLoopPicker makes Listen, Serve or Listener put each connection on the loop that pick
// returns. pick runs on the base loop and must not change the slice. If its result is not one
// of loops, or without this option, the loops take turns. [FewestConns] is a ready-made pick
// function.
func WithLoopPicker(pick func(loops []*Loop, remote net.Addr) *Loop) SocketOption {
	return SocketOption{"WithLoopPicker", accepted, func(cfg *socketConfig) error {
		cfg.pick = pick
		if pick == nil {
			return errors.New("nil")
		}
		return nil
	}}
}

// WithReusePort lets Listen or ListenPacket share its port with other sockets that set
// SO_REUSEPORT, in any process of the same user. Linux spreads clients among them.
func WithReusePort() SocketOption {
	return SocketOption{"WithReusePort", byListen | byListenPacket | notUnix, func(cfg *socketConfig) error {
		cfg.reusePort = true
		return nil
	}}
}

// WithKeepAlive sets the idle time before the first TCP keep-alive probe, and between probes, in
// whole seconds rounded up; 0 turns them off. The default is 15s when accepting, the dialer's when
// dialling, and unchanged on Adopt.
func WithKeepAlive(period time.Duration) SocketOption {
	return SocketOption{"WithKeepAlive", anyStream | notUnix, func(cfg *socketConfig) error {
		return setBetween(&cfg.keepAlive, period, 0, math.MaxInt16*time.Second)
	}}
}

// WithNagle lets TCP hold small writes back while earlier ones are unacknowledged. By default
// TCP_NODELAY is set, as in package net.
func WithNagle() SocketOption {
	return SocketOption{"WithNagle", anyStream | notUnix, func(cfg *socketConfig) error {
		cfg.nagle = true
		return nil
	}}
}

// WithUnsentLimit makes the kernel refuse output while it holds n bytes that it has not yet
// sent to the peer. Without this option the kernel buffers megabytes for a slow peer.
// [Conn.Congested] and [Group.AddLatest] cannot see those bytes, and a Group cannot share them
// among its members. Bytes that are in flight do not count, so a fast link stays full.
//
// This is TCP_NOTSENT_LOWAT. It has no effect on a Unix socket, or on the BSDs. On macOS it only
// delays the report that a socket has room, so the kernel still takes a whole buffer. A value of 0
// is the system's own setting. That is the default, except for WebSockets, event streams and
// [Group.AddLatest].
func WithUnsentLimit(n int) SocketOption {
	return SocketOption{"WithUnsentLimit", anyTime, func(cfg *socketConfig) error {
		cfg.unsentChosen = true
		return setBetween(&cfg.unsentLimit, n, 0, math.MaxInt32)
	}}
}

// WithTLS makes a connection speak TLS from the first byte: as the client in the calls that dial,
// which fill in an empty ServerName from the address, and otherwise as the server. Upgrade and
// ServeEvents do not accept this option. The handler sees plain text, and OnOpen follows the
// handshake. The config's functions run on the handshake's goroutine, and may block. The exceptions
// are Time, Rand and a ClientSessionCache's Put, which can also run on the loop and so must not block.
// Time and Rand also must not call the Conn's methods or panic. Renegotiation is not supported.
func WithTLS(cfg *tls.Config) SocketOption {
	return SocketOption{"WithTLS", anyStream, func(sc *socketConfig) error {
		sc.tls, sc.secure = cfg, true
		return checkTLS(cfg, sc.tlsRole())
	}}
}

// WithDialer makes a call that dials use a copy of d, for its source address,
// resolver or socket hook. SO_LINGER has no effect: use Close or Abort.
func WithDialer(d *net.Dialer) SocketOption {
	return SocketOption{"WithDialer", dialled, func(cfg *socketConfig) error {
		if d == nil {
			return errors.New("nil")
		}
		cfg.dialer = new(*d)
		return nil
	}}
}

// WithReconnectDelay sets how long a Connector waits before it dials again. The delay starts at
// first, and doubles with each failure up to limit. The actual wait is a random time between
// half the delay and all of it. The defaults are 100ms and 30s.
func WithReconnectDelay(first, limit time.Duration) SocketOption {
	return SocketOption{"WithReconnectDelay", byConnect | byConnectWebSocket, func(cfg *socketConfig) error {
		return cmp.Or(setAtLeast(&cfg.minBackoff, first, 1), setAtLeast(&cfg.maxBackoff, limit, first))
	}}
}

// WithInput gives Adopt bytes that were already read from the socket. It copies them. They go
// to OnData, or with WithTLS to the handshake, ahead of any further input. For a *tls.Conn they
// are decrypted text.
func WithInput(p []byte) SocketOption {
	p = bytes.Clone(p)
	return SocketOption{"WithInput", byAdopt, func(cfg *socketConfig) error {
		cfg.input = p
		return nil
	}}
}

// WithProxyProtocol makes Listen, Serve, Listener or Adopt read a PROXY header, version 1 or 2,
// from each peer within trusted. The header is read before TLS and before setup, and the
// connection then reports the header's addresses. After a LOCAL or UNKNOWN header, it reports
// the socket's own addresses. A loop picker always sees the socket's own address. TLVs are
// skipped.
//
// A trusted peer whose header is bad, or does not come within the open timeout, is closed with
// no call of setup. Any other peer is served as it is, and its bytes are never taken for a
// header. On TCP there must be at least one prefix. On a Unix socket every peer is trusted.
// Drain and Shutdown wait for a trusted peer that has not yet sent its header.
func WithProxyProtocol(trusted ...netip.Prefix) SocketOption {
	trusted = append([]netip.Prefix{}, trusted...)
	return SocketOption{"WithProxyProtocol", accepted | byAdopt, func(cfg *socketConfig) error {
		cfg.proxies = trusted
		if len(trusted) == 0 && !cfg.unix {
			return errors.New("no prefix is trusted")
		}
		for _, p := range trusted {
			if !p.IsValid() || p.Addr().Is4In6() {
				return fmt.Errorf("%v is not a plain IPv4 or IPv6 prefix", p)
			}
		}
		return nil
	}}
}
