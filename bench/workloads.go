package main

import (
	"slices"
	"time"

	"github.com/reactor/reactor/bench/internal/load"
	"github.com/reactor/reactor/bench/internal/serve"
)

// A workload is one table of the report.
type workload struct {
	name    string
	label   string                     // in the chart
	about   string                     // above the table
	run     func(*bench, *table) error // measures one start of each server
	metrics []metric
	compare []comparison // what the summary shows

	maxStarts int // if not 0, for a workload that is slow and steady
}

func (w workload) String() string { return w.name }

var (
	rate        = metric{name: "rate", unit: "messages/s", higher: true}
	cpu         = metric{name: "CPU", unit: "µs/message"}
	p99         = metric{name: "p99", unit: "µs"}
	busy        = metric{name: "busy", unit: "% of a core", aside: true} // well under 100: the load set the rate
	switches    = metric{name: "context switches", unit: "a second", aside: true}
	lost        = metric{name: "lost", unit: "%", aside: true}
	idleCPU     = metric{name: "CPU when idle", unit: "µs/s", aside: true}
	resident    = metric{name: "memory", unit: "B/connection"}
	uncollected = metric{name: "memory before collecting", unit: "B/connection"}
	sleepP50    = metric{name: "sleep p50", unit: "µs"}
	sleepP99    = metric{name: "sleep p99", unit: "µs"}
	pipeP50     = metric{name: "pipe p50", unit: "µs"}
	pipeP99     = metric{name: "pipe p99", unit: "µs"}
	gcTime      = metric{name: "runtime.GC", unit: "µs"}
	heap        = metric{name: "heap", unit: "B/timer"}
	grown       = metric{name: "memory", unit: "MiB"}
	descriptors = metric{name: "descriptors", unit: "each"}
	opened      = metric{name: "connections", unit: "in all", aside: true}
	answers     = metric{name: "answers", unit: "in 3 s", aside: true}
	strangerP99 = metric{name: "a stranger's p99", unit: "µs"}
	staleness   = metric{name: "staleness", unit: "s"}
	allocations = metric{name: "allocations", unit: "in all", aside: true}

	trafficMetrics = []metric{rate, cpu, p99, busy, switches}
	memoryMetrics  = []metric{resident, uncollected}
	kvMetrics      = []metric{rate.of("SET"), cpu.of("SET"), p99.of("SET"), rate.of("GET"), cpu.of("GET"), p99.of("GET")}
	kvComparisons  = []comparison{{metric: rate.of("SET")}, {metric: cpu.of("SET")}, {metric: rate.of("GET"), headline: true}, {metric: cpu.of("GET")}}

	peers     = []string{"gnet", "gnet-opt", "nbio", "netpoll", "net"}
	onlyNet   = []string{"net"}
	withFloor = append([]string{"floor"}, peers...)
	crowd     = load.Config{Conns: 1000, Size: 512}
	workers   = load.Config{Conns: 64, Size: 512}
	churn     = load.Config{Conns: 64, Size: 512, Churn: true}
	pipelined = load.Config{Conns: 64, Size: serve.Request, Depth: 16}
)

func nanos(name string) metric { return metric{name: name, unit: "ns"} }

var workloads = slices.Concat(pushWorkloads(), webSocketWorkloads(), bridgeWorkloads(), eventWorkloads(), clientWorkloads(), centrifugeWorkloads(), broadcastWorkloads, excessWorkloads, backendWorkloads, basicWorkloads)

var basicWorkloads = []workload{{
	name: "echo", label: "Echo, 1,000 connections", about: "Echo, 1,000 connections, 512 B",
	run:     scenario{Config: crowd, mode: serve.Echo, against: withFloor}.traffic,
	metrics: trafficMetrics,
	compare: []comparison{{metric: cpu, headline: true}, {metric: cpu, against: "floor"}, {metric: p99}},
}, {
	name: "single", label: "Echo, 1 connection", about: "Echo, 1 connection, 64 B",
	run:     scenario{Config: load.Config{Conns: 1, Size: 64}, mode: serve.Echo, against: peers, also: []server{variant("reactor-no-polling", subject, "-no-polling")}}.traffic,
	metrics: trafficMetrics,
	compare: []comparison{{metric: rate, headline: true}, {metric: cpu}},
}, {
	name: "large", label: "Echo, 64 KiB", about: "Echo, 16 connections, 64 KiB",
	run:     scenario{Config: load.Config{Conns: 16, Size: 64 << 10}, mode: serve.Echo, against: withFloor}.traffic,
	metrics: trafficMetrics,
	compare: []comparison{{metric: cpu, headline: true}},
}, {
	name: "pipeline", label: "Pipelined replies",
	about:   "64 connections, 16 pipelined requests of 32 B, whose replies every handler writes one by one; p99 is for all 16",
	run:     scenario{Config: pipelined, mode: serve.Pipeline, against: peers}.traffic,
	metrics: trafficMetrics,
	compare: []comparison{{metric: rate, headline: true}},
}, {
	name: "pipeline-batched", label: "Pipelined, peers batch by hand",
	about:   "As pipeline, but the peers' handlers gather their replies into one write; reactor's still writes one by one",
	run:     scenario{Config: pipelined, mode: serve.Batch, against: peers}.traffic,
	metrics: trafficMetrics,
	compare: []comparison{{metric: rate, headline: true}, {metric: cpu}},
}, {
	name: "async", label: "Replies from goroutines", about: "64 connections, 512 B, each reply written by a new goroutine",
	run:     scenario{Config: workers, mode: serve.Async, against: peers}.traffic,
	metrics: trafficMetrics,
	compare: []comparison{{metric: rate, headline: true}},
}, {
	name: "churn", label: "A connection per message", about: "A new connection for every message of 512 B, 64 at a time; the client closes",
	run:     scenario{Config: churn, mode: serve.Echo, against: withFloor}.traffic,
	metrics: trafficMetrics,
	compare: []comparison{{metric: cpu, headline: true}},
}, {
	name: "idle", label: "10,000 idle connections",
	about: "10,000 idle connections, each after one message of 512 B: growth of resident memory, after and before debug.FreeOSMemory",
	run:   scenario{Config: load.Config{Conns: 10_000, Size: 512}, mode: serve.Echo, against: peers, also: []server{variant("reactor-timeouts", subject, "-mode", serve.Timed)}}.memory, maxStarts: 3,
	metrics: memoryMetrics,
	compare: []comparison{{metric: resident, headline: true}, {metric: uncollected}},
}, {
	name: "light", label: "1,000 messages a second", about: "1,000 messages of 512 B a second over 16 connections, and then none",
	run:     scenario{Config: load.Config{Conns: 16, Size: 512, Pace: time.Millisecond}, mode: serve.Echo, against: peers}.light,
	metrics: []metric{rate, cpu, p99, idleCPU},
	compare: []comparison{{metric: cpu, against: "net"}, {metric: cpu, headline: true}},
}, {
	name: "task", label: "A task for a loop",
	about: "A task handed to a loop and back, on two cores, against gnet's Execute and a goroutine that ranges over a channel. " +
		"From a goroutine: it waits for each task. Between loops: two pass a task to and fro. Streamed: a goroutine does not wait",
	run:     program{rivals: []string{"gnet", "channel"}, unpinned: true}.run,
	metrics: []metric{nanos("from a goroutine"), nanos("between loops"), nanos("streamed")},
	compare: []comparison{
		{metric: nanos("from a goroutine"), against: "gnet", headline: true}, {metric: nanos("from a goroutine"), against: "channel"},
		{metric: nanos("between loops"), against: "gnet"}, {metric: nanos("streamed"), against: "gnet"},
	},
}, {
	name: "inloop", about: "InLoop from a stack 20 calls deep: on another goroutine while the loop is busy or asleep, on the loop, and on a loop with WithLockOSThread",
	run:     program{unpinned: true}.run,
	metrics: []metric{nanos("off the loop"), nanos("off a sleeping loop"), nanos("on the loop"), nanos("on a locked loop")},
	compare: []comparison{{metric: nanos("off the loop")}, {metric: nanos("on the loop")}, {metric: nanos("on a locked loop")}},
}, {
	name: "timers", label: "1,000,000 timers",
	about: "1,000,000 pending timers against time.AfterFunc, called on the loop and from another goroutine. " +
		"Reset is to a random delay, extend to a later one; none fires",
	run: microAgainst("time"),
	metrics: []metric{
		nanos("add on loop"), nanos("stop on loop"), nanos("reset on loop"),
		nanos("add off loop"), nanos("stop off loop"), nanos("reset off loop"), nanos("extend"), heap,
	},
	compare: []comparison{
		{metric: nanos("add on loop"), headline: true}, {metric: nanos("add off loop")},
		{metric: nanos("stop on loop"), headline: true}, {metric: nanos("stop off loop")},
		{metric: nanos("reset on loop"), headline: true}, {metric: nanos("reset off loop")},
		{metric: nanos("extend")},
		{metric: heap, headline: true},
	},
}, {
	name: "buffer", label: "Buffer",
	about: "Buffer against bytes.Buffer. Copy: 512 B in and out. Small: 16 writes and reads of 32 B. " +
		"Stream: 1,460 B in, frames of 1,000 B out. Lines: 16 lines in and out",
	run:     microAgainst("bytes"),
	metrics: []metric{nanos("copy"), nanos("small"), nanos("stream"), nanos("lines"), allocations},
	compare: []comparison{
		{metric: nanos("copy")}, {metric: nanos("small")},
		{metric: nanos("stream"), headline: true}, {metric: nanos("lines"), headline: true},
	},
}, {
	name: "tls", label: "TLS echo", about: "TLS 1.3 echo, 256 connections, 512 B, against crypto/tls on package net",
	run:     scenario{Config: load.Config{Conns: 256, Size: 512}, mode: serve.TLS, against: onlyNet}.traffic,
	metrics: trafficMetrics,
	compare: []comparison{{metric: cpu, headline: true}},
}, {
	name: "tls-idle", label: "Idle TLS connections", about: "As idle, with 2,000 TLS 1.3 connections",
	run: scenario{Config: load.Config{Conns: 2000, Size: 512}, mode: serve.TLS, against: onlyNet}.memory, maxStarts: 3,
	metrics: memoryMetrics,
	compare: []comparison{{metric: resident, headline: true}},
}, {
	name: "udp", label: "UDP echo", about: "UDP echo, 8 sockets, each with a burst of 16 datagrams of 64 B in flight; p99 is for a burst",
	run:     scenario{Config: load.Config{Conns: 8, Size: 64, Depth: 16}, mode: serve.UDP, against: []string{"gnet", "gnet-opt", "net"}}.traffic,
	metrics: []metric{rate, cpu, p99, busy, lost},
	compare: []comparison{{metric: rate, headline: true}},
}, {
	name: "echo-unpinned", label: "Echo, unpinned", about: "As echo, with nothing pinned and each library's loops for several cores",
	run:     scenario{Config: crowd, mode: serve.Echo, against: peers, unpinned: true}.traffic,
	metrics: trafficMetrics,
	compare: []comparison{{metric: cpu, headline: true}, {metric: rate}, {metric: p99}},
}, {
	name: "async-unpinned", label: "Replies from goroutines, unpinned", about: "As async, with nothing pinned and each library's loops for several cores",
	run:     scenario{Config: workers, mode: serve.Async, against: peers, unpinned: true}.traffic,
	metrics: trafficMetrics,
	compare: []comparison{{metric: rate, headline: true}, {metric: cpu}},
}, {
	name: "churn-unpinned", label: "A connection per message, unpinned", about: "As churn, with nothing pinned and each library's loops for several cores",
	run:     scenario{Config: churn, mode: serve.Echo, against: peers, unpinned: true}.traffic,
	metrics: trafficMetrics,
	compare: []comparison{{metric: cpu, headline: true}, {metric: rate}},
}, {
	name: "spare-core", about: "One loop that is kept busy while another core is mostly idle: 64 connections, whose messages each take " + serve.WorkTime.String(),
	run:     scenario{Config: load.Config{Conns: 64, Size: 512, Sleepy: true}, mode: serve.Busy, against: onlyNet, loops: 1, unpinned: true}.traffic,
	metrics: trafficMetrics,
	compare: []comparison{{metric: cpu}},
}, {
	name: "wakeup",
	about: "A bystander goroutine's delay in waking from a sleep of 1 ms and from a read of a pipe, and the length of a collection, " +
		"with GOMAXPROCS=2 and two loops kept busy by 64 connections whose messages each take " + serve.WorkTime.String(),
	run:     scenario{Config: load.Config{Conns: 64, Size: 512, Sleepy: true}, mode: serve.Busy, against: onlyNet, unpinned: true}.wakeup,
	metrics: []metric{sleepP50, sleepP99, pipeP50, pipeP99, gcTime, rate, busy},
	compare: []comparison{{metric: sleepP50}, {metric: sleepP99}, {metric: pipeP99}, {metric: gcTime}},
}, {
	name: "kv", label: "examples/kv", about: "examples/kv against redis-server under redis-benchmark, 50 connections",
	run: kv{requests: 10_000, depth: 1}.run, metrics: kvMetrics, compare: kvComparisons,
}, {
	name: "kv-pipelined", label: "examples/kv, pipelined", about: "As kv, with -P 16",
	run: kv{requests: 100_000, depth: 16}.run, metrics: kvMetrics, compare: kvComparisons,
}}
