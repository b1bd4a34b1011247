package main

import (
	"slices"

	"github.com/reactor/reactor/bench/internal/load"
	"github.com/reactor/reactor/bench/internal/serve"
)

var (
	reactorWS = server{name: "reactor", role: subject, pkg: "./servers/reactorws"}
	gwsPeers  = []server{{name: "gws", pkg: "./servers/gws"}, {name: "gws-1P", pkg: "./servers/gws", env: onOneP}}

	// Each has the number of Ps with which it did better.
	wsEchoers = []server{
		reactorWS, gwsPeers[1],
		{name: "gorilla-1P", pkg: "./servers/gorilla", env: onOneP},
		{name: "nbio", pkg: "./servers/nbiows"},
	}
)

// compressing returns the hubs that are written in Go, with compression on.
func compressing() (all []server) {
	for _, hub := range hubs {
		if hub.pkg != "" {
			hub.args = append(slices.Clone(hub.args), "-compress")
			all = append(all, hub)
		}
	}
	return all
}

func webSocketWorkloads() (all []workload) {
	for _, scheme := range []string{"ws", "wss"} {
		all = append(all, workload{
			name: scheme + "-echo", label: "Echo, " + scheme, about: "WebSocket echo over " + scheme + ", 1,000 connections, binary messages of 512 B",
			run:     scenario{Config: load.Config{Conns: 1000, Size: 512, Secure: scheme == "wss"}, mode: serve.WebSocketEcho, also: wsEchoers}.traffic,
			metrics: trafficMetrics, compare: []comparison{{metric: cpu, headline: true}},
		})
	}
	text := func(note string) scenario {
		return scenario{Config: load.Config{Conns: 4, Size: 64 << 10, Note: note}, mode: serve.WebSocketText, also: append([]server{reactorWS}, gwsPeers...)}
	}
	uncompressed := hubs[0]
	uncompressed.name, uncompressed.role = "without", peer
	return append(all, workload{
		name: "ws-text", about: "Receiving, unmasking and checking 64 KiB of ASCII JSON, which is answered with 64 B; 4 connections",
		run: text("the order was filled").traffic, metrics: trafficMetrics, compare: []comparison{{metric: cpu}},
	}, workload{
		name: "ws-text-utf8", about: "As ws-text, with Cyrillic and Japanese in every record",
		run: text("заказ выполнен, 注文は完了しました").traffic, metrics: trafficMetrics, compare: []comparison{{metric: cpu}},
	}, workload{
		name: "ws-deflate", label: "Push, compressed", about: "examples/push over ws, 1,000 subscribers, 2 KiB of JSON that every server compresses once, at level 1",
		run:     scenario{Config: load.Config{Conns: 1000, Size: 2 << 10, Compression: load.Required}, mode: serve.Push, also: compressing()}.traffic,
		metrics: trafficMetrics, compare: []comparison{{metric: cpu, headline: true}},
	}, workload{
		name: "ws-deflate-idle", about: "As ws-idle, with compression agreed against declined",
		run: scenario{Config: load.Config{Conns: 8000, Size: 2 << 10, Compression: load.Offered}, mode: serve.Push,
			also: []server{compressing()[0], uncompressed}}.subscribers,
		maxStarts: 3, metrics: []metric{resident}, compare: []comparison{{metric: resident}},
	})
}

// bridgeWorkloads are for a server whose connections cannot move to the loop. The same server
// with Adoptable is there as "moved".
func bridgeWorkloads() []workload {
	bridged, moved := reactorWS, reactorWS
	bridged.args, moved.name, moved.role = []string{"-bridged"}, "moved", yardstick
	servers := []server{bridged, moved, {name: "gorilla", pkg: "./servers/gorilla"}, {name: "gorilla-1P", pkg: "./servers/gorilla", env: onOneP}}
	clients := func(mode string, conns, size int) scenario {
		return scenario{Config: load.Config{Conns: conns, Size: size, Secure: true}, mode: mode, also: servers}
	}
	return []workload{{
		name: "bridged", about: "Push over wss without Adoptable, 1,000 subscribers, one message of 256 B at a time",
		run: clients(serve.Push, 1000, 256).traffic, metrics: trafficMetrics, compare: []comparison{{metric: cpu}},
	}, {
		name: "bridged-echo", about: "As wss-echo, without Adoptable",
		run: clients(serve.WebSocketEcho, 1000, 512).traffic, metrics: trafficMetrics, compare: []comparison{{metric: cpu}},
	}, {
		name: "bridged-idle", about: "4,000 idle subscribers over wss without Adoptable: growth of resident memory, with no forced collection",
		run: clients(serve.Push, 4000, 256).subscribers, maxStarts: 3, metrics: []metric{resident}, compare: []comparison{{metric: resident}},
	}}
}

// clientWorkloads measure programs that dial. The load is their server.
func clientWorkloads() []workload {
	clients := []server{{name: "reactor", role: subject, pkg: "./servers/reactorclient"}}
	for _, name := range []string{"gorilla", "gws"} {
		pkg := "./servers/" + name + "client"
		clients = append(clients, server{name: name, pkg: pkg}, server{name: name + "-1P", pkg: pkg, env: onOneP})
	}
	feed := func(conns, depth int) scenario {
		return scenario{Config: load.Config{Conns: conns, Size: 256, Depth: depth}, mode: serve.Client, also: clients}
	}
	return []workload{{
		name: "client", about: "1,000 WebSocket clients without TLS, which each receive one binary message of 256 B at a time",
		run: feed(1000, 1).traffic, metrics: trafficMetrics, compare: []comparison{{metric: cpu}},
	}, {
		name: "client-burst", about: "As client, with 16 clients and bursts of 64",
		run: feed(16, 64).traffic, metrics: trafficMetrics, compare: []comparison{{metric: cpu}},
	}, {
		name: "client-idle", about: "8,000 idle WebSocket clients without TLS: growth of resident memory, with no forced collection",
		run: feed(8000, 1).subscribers, maxStarts: 3, metrics: []metric{resident}, compare: []comparison{{metric: resident}},
	}}
}
