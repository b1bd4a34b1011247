package reactor

import (
	"cmp"
	"crypto/tls"
	"errors"
	"fmt"
)

// A TLSRole says which side of a TLS handshake a connection takes.
type TLSRole uint8

// The roles for [Conn.StartTLS].
const (
	TLSServer TLSRole = iota + 1
	TLSClient
)

func (cfg *socketConfig) tlsRole() TLSRole {
	if cfg.origin&dialled != 0 {
		return TLSClient
	}
	return TLSServer
}

func checkTLS(cfg *tls.Config, role TLSRole) error {
	switch {
	case cfg == nil:
		return errors.New("nil config")
	case role != TLSServer && role != TLSClient:
		return fmt.Errorf("unknown role %d", role)
	case role == TLSServer && len(cfg.Certificates) == 0 && cfg.GetCertificate == nil && cfg.GetConfigForClient == nil:
		return errors.New("a server's config needs Certificates, GetCertificate or GetConfigForClient")
	case role == TLSClient && cfg.Renegotiation != tls.RenegotiateNever:
		return fmt.Errorf("renegotiation: %w", errors.ErrUnsupported)
	}
	return nil
}

// clientConfig returns the config for one connection to host.
func clientConfig(cfg *tls.Config, host string, beneath *carrier) *tls.Config {
	cfg = cfg.Clone()
	cfg.ServerName = cmp.Or(cfg.ServerName, host)
	if cfg.ClientSessionCache != nil {
		cfg.ClientSessionCache = sessionCache{cfg.ClientSessionCache, beneath}
	}
	return cfg
}

// A sessionCache puts off storing a ticket that comes after the handshake, as
// those of TLS 1.3 do: crypto/tls finds it on the loop, with the Conn locked.
type sessionCache struct {
	tls.ClientSessionCache
	beneath *carrier
}

func (s sessionCache) Put(key string, state *tls.ClientSessionState) {
	// A connection has one key, so it is enough to keep the latest.
	if put := func() error { s.ClientSessionCache.Put(key, state); return nil }; !s.beneath.putOff(put) {
		put()
	}
}
