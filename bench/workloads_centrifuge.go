package main

import (
	"github.com/reactor/reactor/bench/internal/load"
	"github.com/reactor/reactor/bench/internal/serve"
)

// centrifugeMode is a scenario's mode for examples/centrifuge, which is not told of it.
const centrifugeMode = "centrifuge"

// centrifuges are one application, with the same settings: on reactor's loops, on
// centrifuge's own handler, and on that with its options for saving memory.
func centrifuges() []server {
	ours := server{name: "reactor", role: subject, pkg: "../examples/centrifuge", foreign: true,
		args: []string{"-addr", serve.Addr, "-secret", load.CentrifugeSecret, "-api-key", load.CentrifugeSecret}}
	stock := ours
	stock.name, stock.role, stock.tags = "stock", peer, "stock"
	tuned := stock
	tuned.name, tuned.env = "stock-tuned", []string{"STOCK_TUNED=1"}
	return []server{ours, stock, tuned}
}

func centrifugeWorkloads() (all []workload) {
	for _, scheme := range []string{"wss", "ws"} {
		clients := func(conns int) scenario {
			return scenario{Config: load.Config{Conns: conns, Size: 256, Secure: scheme == "wss"}, mode: centrifugeMode, also: centrifuges()}
		}
		all = append(all, workload{
			name: "centrifuge-" + scheme, label: "centrifuge, " + scheme,
			about: "examples/centrifuge over " + scheme + " against centrifuge's own handler, 500 clients on five channels, one message of 256 B at a time",
			run:   clients(500).traffic, metrics: trafficMetrics, compare: []comparison{{metric: cpu}},
		}, workload{
			name: "centrifuge-" + scheme + "-idle", label: "Idle centrifuge clients, " + scheme,
			about: "4,000 idle clients of examples/centrifuge over " + scheme + ", on five channels: growth of resident memory, with no forced collection",
			run:   clients(4000).centrifugeClients, maxStarts: 2, metrics: []metric{resident},
			compare: []comparison{{metric: resident, against: "stock"}, {metric: resident, against: "stock-tuned"}},
		})
	}
	return all
}

// centrifugeClients measures how much a server grows for each, and then that all are served.
func (s scenario) centrifugeClients(b *bench, t *table) error {
	return s.joiners(b, t, 200, func(p *process, first load.Config) (joinable, error) { return load.Centrifuge(p.addr, first) })
}
