package reactor

import (
	"crypto/tls"
	"errors"
	"fmt"
	"math"
	"net"
	"net/netip"
	"slices"
	"sync/atomic"
	"time"
)

// An origin identifies the exported call that made a socket. As a bit set, it lists the calls
// that accept an option.
type origin uint16

const (
	byListen origin = 1 << iota
	byServe
	byListener
	byDial
	byConnect
	byAdopt
	byUpgrade
	byServeEvents
	byDialWebSocket
	byConnectWebSocket
	byListenPacket
	bySetOptions
	notUnix // in SocketOption.fits: only for TCP and UDP

	accepted     = byListen | byServe | byListener
	dialled      = byDial | byConnect | byDialWebSocket | byConnectWebSocket
	anyWebSocket = byUpgrade | byDialWebSocket | byConnectWebSocket
	anyStream    = accepted | dialled | byAdopt
	anyTime      = anyStream&^byListener | bySetOptions // A Listener's connections do not stay on a loop.
)

// A socketConfig holds the arguments and options of one call that makes sockets.
type socketConfig struct {
	connConfig
	maxConns, backlog      int
	keepAlive              time.Duration // negative: as package net set it
	minBackoff, maxBackoff time.Duration
	isPipe                 bool
	reusePort, nagle       bool
	tls                    *tls.Config
	dialer                 *net.Dialer
	input                  []byte
	proxies                []netip.Prefix // the trusted prefixes; not nil after WithProxyProtocol
	pick                   func([]*Loop, net.Addr) *Loop
	afterClose             func() // for the Acceptor to call, with no lock held; or nil

	// These are for a connection with a protocol.
	protocol protocol
	session  *tls.ConnectionState // what net/http knows of its TLS, or nil
	webSocketConfig
}

// A connConfig is the part of a socketConfig that a connection keeps. It has only what the call
// and its options have set, so that the connections of alike calls can share it.
type connConfig struct {
	origin       origin
	unix         bool
	unsentChosen bool                 // WithUnsentLimit was given.
	secure       bool                 // It speaks TLS from the first byte.
	followed     bool                 // It came from a Listener, so its source counts it even while it is off a loop.
	host         string               // as dialled
	source       connSource           // or nil
	setup        *func(*Conn) Handler // nil once it has been called; a pointer, so that configs can be compared

	idleTimeout, readTimeout, openTimeout, closeTimeout time.Duration
	heartbeat                                           time.Duration
	lowMark, highMark, inputLimit, outputLimit          int
	maxInFlight, unsentLimit, publishRate               int
}

// A connSource, such as an Acceptor or a Connector, makes connections and is told when they
// close.
type connSource interface {
	// connClosed is called on the connection's loop, with no lock held, before OnClose. For a
	// followed connection that is off its loop, the carrier's Close calls it.
	connClosed()
}

func newSocketConfig(by origin, network string, setup func(*Conn) Handler, opts []SocketOption) (*socketConfig, error) {
	switch {
	case by == byListenPacket:
		if network != "udp" && network != "udp4" && network != "udp6" {
			return nil, net.UnknownNetworkError(network)
		}
	case network != "tcp" && network != "tcp4" && network != "tcp6" && network != "unix":
		return nil, net.UnknownNetworkError(network)
	case setup == nil:
		return nil, errNoSetup
	}
	cfg := defaultSocketConfig(by)
	cfg.unix, cfg.setup = network == "unix", &setup
	return cfg, cfg.applyAll(by, opts)
}

const defaultInputLimit = 16 << 20

func defaultSocketConfig(by origin) *socketConfig {
	cfg := &socketConfig{
		connConfig: connConfig{
			origin:       by,
			openTimeout:  10 * time.Second,
			closeTimeout: 30 * time.Second,
			lowMark:      64 << 10,
			highMark:     256 << 10,
			inputLimit:   defaultInputLimit,
			outputLimit:  64 << 20,
			maxInFlight:  1,
		},
		maxConns:   math.MaxInt,
		keepAlive:  -1,
		minBackoff: 100 * time.Millisecond,
		maxBackoff: 30 * time.Second,
	}
	if by&accepted != 0 {
		cfg.keepAlive = defaultKeepAlive
	}
	return cfg
}

func (cfg *socketConfig) applyAll(by origin, opts []SocketOption) error {
	for _, opt := range opts {
		var err error
		switch {
		case opt.apply == nil:
			return errors.New("zero SocketOption")
		case opt.fits&by == 0:
			err = errors.New("does not fit this call")
		case opt.fits&notUnix != 0 && cfg.unix && !cfg.isPipe:
			err = errors.New("does not fit a Unix socket")
		default:
			err = opt.apply(cfg)
		}
		if err != nil {
			return fmt.Errorf("%s: %w", opt.name, err)
		}
	}
	return nil
}

// trusts reports whether a peer is a trusted proxy, and so must begin with a PROXY header.
func (cfg *socketConfig) trusts(peer net.Addr) bool {
	tcp, isTCP := peer.(*net.TCPAddr)
	if cfg.proxies == nil || !isTCP {
		return cfg.proxies != nil && cfg.unix
	}
	ip := tcp.AddrPort().Addr().Unmap().WithZone("")
	return slices.ContainsFunc(cfg.proxies, func(p netip.Prefix) bool { return p.Contains(ip) })
}

// tune sets the TCP options on a connection, or on a listener whose connections inherit them.
func (cfg *socketConfig) tune(s socket) error {
	if cfg.unix {
		return nil
	}
	if err := s.setNoDelay(!cfg.nagle); err != nil || cfg.keepAlive < 0 {
		return err
	}
	return s.setKeepAlive(cfg.keepAlive)
}

// tuneDialled is tune for a socket that package net has not given its defaults.
func (cfg *socketConfig) tuneDialled(s socket) error {
	if err := cfg.tune(s); err != nil || cfg.keepAlive >= 0 {
		return err
	}
	return s.setKeepAlive(defaultKeepAlive)
}

// beforeBind sets the options of a socket that is about to listen.
func (cfg *socketConfig) beforeBind(s socket) error {
	if cfg.reusePort {
		if err := s.setReusePort(); err != nil {
			return err
		}
	}
	if cfg.origin == byListen && optionsAreInherited {
		return cfg.tune(s)
	}
	return nil
}

// A configCache lets connections from separate calls of Dial or Adopt share one connConfig, as the
// connections of a listener do. Without it, an idle connection takes a third more memory
// (benchmark: idle).
type configCache struct {
	recent [8]atomic.Pointer[connConfig]
	next   atomic.Uint32
}

// share returns a copy of cfg that must not be changed.
func (cache *configCache) share(cfg *connConfig) *connConfig {
	for i := range cache.recent {
		if known := cache.recent[i].Load(); known != nil && *known == *cfg {
			return known
		}
	}
	kept := new(*cfg)
	cache.recent[cache.next.Add(1)%uint32(len(cache.recent))].Store(kept)
	return kept
}

// An addrCache lets the connections that came to one address share it. On a wildcard listener that
// saves 13% of their memory (benchmark: idle, run as if on one).
type addrCache struct{ last atomic.Pointer[net.Addr] }

func (cache *addrCache) share(addr net.Addr) *net.Addr {
	tcp, ok := addr.(*net.TCPAddr)
	if !ok {
		return new(addr)
	}
	last := cache.last.Load()
	if last == nil || (*last).(*net.TCPAddr).AddrPort() != tcp.AddrPort() {
		last = new(addr)
		cache.last.Store(last)
	}
	return last
}
