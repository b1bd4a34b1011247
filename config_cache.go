package reactor

import (
	"net"
	"sync/atomic"
)

// A configCache lets connections that were made by calls of their own share a
// connConfig, as those of a listener do.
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
	cfg = new(*cfg)
	cache.recent[cache.next.Add(1)%uint32(len(cache.recent))].Store(cfg)
	return cfg
}

// An addrCache lets the connections that came to one address share it.
type addrCache struct{ last atomic.Pointer[net.TCPAddr] }

func (cache *addrCache) share(addr net.Addr) net.Addr {
	tcp, ok := addr.(*net.TCPAddr)
	if !ok {
		return addr
	}
	if last := cache.last.Load(); last != nil && last.AddrPort() == tcp.AddrPort() {
		return last
	}
	cache.last.Store(tcp)
	return tcp
}
