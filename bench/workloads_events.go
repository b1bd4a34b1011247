package main

import (
	"github.com/reactor/reactor/bench/internal/load"
	"github.com/reactor/reactor/bench/internal/serve"
)

var eventHubs = []server{
	{name: "reactor", role: subject, pkg: "./servers/reactorevents"},
	{name: "net", pkg: "./servers/netevents"},
	{name: "net-1P", pkg: "./servers/netevents", env: onOneP},
}

// eventWorkloads count a message once for each stream that gets it.
func eventWorkloads() (all []workload) {
	for _, w := range []struct {
		name, over string
		http2      bool
	}{
		{"events", "HTTP/1.1 without TLS", false},
		{"events-h2", "HTTP/2 under TLS, each on a connection of its own", true},
	} {
		hub := func(conns int) scenario {
			return scenario{Config: load.Config{Conns: conns, Size: 256, Secure: w.http2, HTTP2: w.http2}, mode: serve.Events, also: eventHubs}
		}
		all = append(all, workload{
			name: w.name, about: "One message of 256 B at a time to 1,000 event streams on " + w.over + ", against a net/http handler with a channel for each",
			run: hub(1000).traffic, metrics: trafficMetrics, compare: []comparison{{metric: cpu}},
		}, workload{
			name: w.name + "-idle", about: "4,000 idle event streams on " + w.over + ": growth of resident memory, with no forced collection",
			run: hub(4000).subscribers, maxStarts: 3, metrics: []metric{resident}, compare: []comparison{{metric: resident}},
		})
	}
	return all
}
