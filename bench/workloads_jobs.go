package main

import (
	"github.com/reactor/reactor/bench/internal/load"
	"github.com/reactor/reactor/bench/internal/serve"
)

// These are the jobs that people come to an event loop for. In push and broadcast, a
// message is counted once for each member that gets it.

func pushWorkloads() (all []workload) {
	for _, scheme := range []string{"wss", "ws"} {
		hub := func(conns, depth int) scenario {
			return scenario{Config: load.Config{Conns: conns, Size: 256, Depth: depth, Secure: scheme == "wss"}, mode: serve.Push, also: hubs}
		}
		all = append(all, workload{
			name: scheme, label: "Push, " + scheme, about: "examples/push over " + scheme + ", 1,000 subscribers, one message of 256 B at a time",
			run: hub(1000, 1).traffic, metrics: trafficMetrics,
			compare: []comparison{{metric: cpu, headline: true}, {metric: cpu, against: "bun", headline: true}},
		}, workload{
			name: scheme + "-burst", label: "Push, " + scheme + ", bursts", about: "As " + scheme + ", in bursts of 16",
			run: hub(1000, 16).traffic, metrics: trafficMetrics,
			compare: []comparison{{metric: cpu, headline: true}, {metric: cpu, against: "bun", headline: true}},
		}, workload{
			name: scheme + "-idle", label: "Idle subscribers, " + scheme,
			about: "8,000 idle subscribers over " + scheme + ": growth of resident memory, with no forced collection",
			run:   hub(8000, 1).subscribers, maxStarts: 3, metrics: []metric{resident},
			compare: []comparison{{metric: resident, headline: true}, {metric: resident, against: "gorilla"}, {metric: resident, against: "bun"}},
		})
	}
	return all
}

var (
	broadcasters = []string{"gnet", "gnet-opt", "nbio", "net"}
	netOnOneP    = []server{{name: "net-1P", pkg: "./servers/net", env: onOneP}}
	oneMessage   = load.Config{Conns: 1000, Size: 256}
	burst        = load.Config{Conns: 1000, Size: 256, Depth: 16}
)

var broadcastWorkloads = []workload{{
	name: "broadcast", label: "Broadcast", about: "1,000 members, one message of 256 B at a time",
	run: scenario{Config: oneMessage, mode: serve.Broadcast, against: broadcasters, also: netOnOneP}.traffic, metrics: trafficMetrics,
	compare: []comparison{{metric: cpu, headline: true}},
}, {
	name: "burst", label: "Broadcast, bursts", about: "As broadcast, in bursts of 16 that every server publishes one by one",
	run: scenario{Config: burst, mode: serve.Broadcast, against: broadcasters, also: netOnOneP}.traffic, metrics: trafficMetrics,
	compare: []comparison{{metric: cpu, headline: true}},
}, {
	name: "burst-loops", about: "As burst, on two loops that share the server's core",
	run:     scenario{Config: burst, mode: serve.Broadcast, loops: 2, also: []server{variant("one loop", peer, "-loops", "1")}}.traffic,
	metrics: trafficMetrics, compare: []comparison{{metric: cpu}},
}, {
	name: "burst-latest", about: "1,000 WebSockets that keep up, and bursts of 256 messages of 128 B: members by AddLatest against members by Add",
	run:     scenario{Config: load.Config{Conns: 1000, Size: 128, Depth: 256}, mode: serve.Push, also: []server{rooms("reactor", subject, "-latest"), rooms("Add", peer)}}.traffic,
	metrics: trafficMetrics, compare: []comparison{{metric: cpu}},
}, {
	name: "stalled", label: "5,000 stalled members",
	about: "5,000 members that read nothing, and 8 messages of 64 KiB: growth of resident memory, the connections included",
	run:   scenario{Config: load.Config{Conns: 5000, Size: 64 << 10, Depth: 8}, mode: serve.Stalled, against: broadcasters}.stalled, maxStarts: 3,
	metrics: []metric{grown}, compare: []comparison{{metric: grown, against: "net", headline: true}},
}, {
	name: "flood", about: "10,000 members, a publisher that always has 16 messages of 256 B on their way back to itself, and a stranger who asks for an echo, which reactor sends through a group of one",
	run: scenario{Config: load.Config{Conns: 10_000, Size: 256, Depth: 16}, mode: serve.Broadcast, against: broadcasters}.flood, maxStarts: 3,
	metrics: []metric{strangerP99, answers, busy}, compare: []comparison{{metric: strangerP99}},
}, {
	name: "audience", about: "As broadcast, with 10,000 members against 1,000",
	run: scenario{Config: load.Config{Conns: 10_000, Size: 256}, mode: serve.Broadcast,
		also: []server{{name: "1,000", pkg: "./servers/reactor", conns: 1000}}}.traffic,
	metrics: trafficMetrics, compare: []comparison{{metric: cpu}},
}, {
	name: "publish", about: "One Write of 256 B to a Group of 10,000 members against one of 10, alone and with a member that joins for it",
	run:     program{rivals: []string{"10"}, env: onOneP, newOnly: true}.run,
	metrics: []metric{nanos("Write"), nanos("Add, Write and Remove")},
	compare: []comparison{{metric: nanos("Write")}, {metric: nanos("Add, Write and Remove")}},
}, {
	name: "quiet", about: "Conn.Write of 16 B in a callback, by a member of 1,000 quiet groups against a member of none",
	run: microAgainst("none"), metrics: []metric{nanos("Write")}, compare: []comparison{{metric: nanos("Write")}},
}, {
	name: "rooms", about: "A publish of 128 B among 100,000 groups of one or two members, against a Conn.Write to each member",
	run: microAgainst("Conn.Write"), metrics: []metric{nanos("in all"), nanos("in Write")}, compare: []comparison{{metric: nanos("in all")}},
}, {
	name: "latest", about: "A 200 kB/s reader of a 1 MB/s feed, for 4 s: the oldest message that it gets, by AddLatest against Add",
	run: microAgainst("Add"), maxStarts: 1, metrics: []metric{staleness}, compare: []comparison{{metric: staleness}},
}}

// relayed leaves the load's core to the backend while it waits.
func relayed(cfg load.Config) scenario {
	cfg.Sleepy = true
	return scenario{Config: cfg, mode: serve.Relay, against: onlyNet}
}

var backendWorkloads = []workload{{
	name: "relay", label: "Relay, 512 B", about: "Relay against io.Copy, 256 connections, 512 B each way",
	run: relayed(load.Config{Conns: 256, Size: 512}).traffic, metrics: trafficMetrics,
	compare: []comparison{{metric: cpu, headline: true}},
}, {
	name: "relay-bulk", label: "Relay, 1 MiB", about: "As relay, with 4 connections and 1 MiB each way",
	run: relayed(load.Config{Conns: 4, Size: 1 << 20}).traffic, metrics: trafficMetrics,
	compare: []comparison{{metric: cpu, headline: true}},
}, {
	name: "relay-stream", label: "Relay, one way", about: "As relay-bulk, but each MiB is answered with its checksum alone",
	run: relayed(load.Config{Conns: 4, Size: 1 << 20, Summed: true}).traffic, metrics: trafficMetrics,
	compare: []comparison{{metric: cpu, headline: true}},
}, {
	name: "relay-churn", label: "Relay, a connection per message", about: "As relay, with a new connection for every message, 64 at a time",
	run: relayed(churn).traffic, metrics: trafficMetrics,
	compare: []comparison{{metric: cpu, headline: true}},
}, {
	name: "relay-idle", label: "Idle relays", about: "5,000 idle relays, or for package net as many as the limit on descriptors allows",
	run: relayed(load.Config{Conns: 5000, Size: 512}).memory, maxStarts: 3, metrics: []metric{resident, descriptors, opened},
	compare: []comparison{{metric: resident, headline: true}, {metric: descriptors}},
}, {
	name: "go", label: "Slow work through Go",
	about: "64 connections, 512 B, each request through Go with empty work; net's handler just blocks, and gnet's starts a goroutine",
	run:   scenario{Config: workers, mode: serve.Go, against: []string{"net", "gnet", "gnet-opt"}}.traffic, metrics: trafficMetrics,
	compare: []comparison{{metric: cpu, against: "net", headline: true}, {metric: cpu, against: "gnet"}, {metric: cpu, against: "gnet-opt"}},
}, {
	name: "await", about: "As go, through Await against Go",
	run:     scenario{Config: workers, mode: serve.Await, also: []server{variant("Go", peer, "-mode", serve.Go)}}.traffic,
	metrics: trafficMetrics, compare: []comparison{{metric: cpu}},
}, {
	name: "decoder", label: "Blocking decoders",
	about: "Length-prefixed echo by a decoder that blocks, 1,000 connections, 512 B: Blocking, netpoll's Reader, and a goroutine for each connection",
	run: scenario{Config: load.Config{Conns: 1000, Size: 512, Framed: true}, mode: serve.Framed, against: []string{"netpoll", "net"},
		also: []server{
			{name: "netpoll-1P", pkg: "./servers/netpoll", env: onOneP}, netOnOneP[0],
		}}.traffic,
	metrics: trafficMetrics, compare: []comparison{{metric: cpu, headline: true}, {metric: cpu, against: "netpoll"}, {metric: cpu, against: "net"}},
}, {
	name: "decoder-idle", about: "10,000 idle connections, each after one message of 512 B, with Blocking against a plain OnData",
	run: scenario{Config: load.Config{Conns: 10_000, Size: 512, Framed: true}, mode: serve.Framed,
		also: []server{variant("without", peer, "-mode", serve.Echo)}}.memory,
	maxStarts: 3, metrics: memoryMetrics, compare: []comparison{{metric: resident}},
}, {
	name: "inflight", about: "Finishing one Go, and starting the next, with 100,000 in flight against 1,000",
	run: microAgainst("1,000"), metrics: []metric{nanos("finish")}, compare: []comparison{{metric: nanos("finish")}},
}, {
	name: "blocking", label: "BlockingWriter", about: "BlockingWriter against a net.Conn, 64 B to a peer that keeps up, from a stack 100 deep",
	run: microAgainst("net"), metrics: []metric{nanos("write")}, compare: []comparison{{metric: nanos("write")}},
}, {
	name: "replies", about: "Stored values as replies, with the client's time included: 256 KiB by Write, and 16 of 512 B at a time by WriteShared",
	run: microAgainst("net"), metrics: []metric{nanos("256 KiB"), nanos("512 B, pipelined")},
	compare: []comparison{{metric: nanos("256 KiB")}, {metric: nanos("512 B, pipelined")}},
}, {
	name: "writers", about: "Goroutines that pipeline requests of 32 B on one dialled connection, by plain Writes against batching by hand",
	run:     microWithBackend("by hand"),
	metrics: []metric{nanos("CPU, 64 goroutines"), nanos("time, 64 goroutines"), nanos("time, 1 goroutine")},
	compare: []comparison{{metric: nanos("CPU, 64 goroutines")}, {metric: nanos("time, 64 goroutines")}, {metric: nanos("time, 1 goroutine")}},
}}
