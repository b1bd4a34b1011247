package main

import (
	"strconv"
	"time"

	"github.com/reactor/reactor/bench/internal/load"
	"github.com/reactor/reactor/bench/internal/serve"
)

// These measure what one party's excess costs the others on its loop. Each baseline is reactor
// too, under a load that differs in one thing.

var (
	bystanderP50 = metric{name: "a bystander's p50", unit: "ms"}
	bystanderP99 = metric{name: "a bystander's p99", unit: "ms"}
	delivery     = metric{name: "broadcast", unit: "ms"}

	excessMetrics = []metric{bystanderP50, bystanderP99, delivery}
)

// rooms returns the README's room with other arguments.
func rooms(name string, role role, args ...string) server {
	return server{name: name, role: role, pkg: "./servers/reactorrooms", args: args}
}

const askedByTheClock = ". A bystander in a room of its own asks for an echo every 2 ms"

var excessWorkloads = []workload{{
	name: "ws-flooders",
	about: "100 clients flood pings, empty fragments or tiny messages, while another room of 8,000 gets one message of 256 B at a time; " +
		"against a room of 100, and against no flood" + askedByTheClock,
	run: excess{
		Excess:  load.Excess{Config: load.Config{Conns: 8000, Size: 256}, Senders: 1, Flooders: 100},
		servers: []server{rooms("reactor", subject), rooms("100", yardstick), rooms("quiet", yardstick)},
		vary:    map[string]func(*load.Excess){"100": roomOf100, "quiet": func(e *load.Excess) { e.Flooders = 0 }},
	}.run,
	maxStarts: 3, metrics: excessMetrics, compare: []comparison{{metric: bystanderP99, against: "100"}, {metric: delivery, against: "quiet"}},
}, {
	name:  "ws-inflaters",
	about: "50 members each send 1 kB that inflates to 1 MiB, again and again, to a room of 5,000 with compression, against a room of 100" + askedByTheClock,
	run: excess{
		Excess:  load.Excess{Config: load.Config{Conns: 5000, Size: 1 << 20, Compression: load.Required}, Senders: 50},
		servers: []server{rooms("reactor", subject), rooms("100", yardstick)},
		vary:    map[string]func(*load.Excess){"100": roomOf100},
	}.run,
	maxStarts: 3, metrics: excessMetrics, compare: []comparison{{metric: bystanderP99, against: "100"}},
}, {
	name:  "ws-publishers",
	about: "500 goroutines each publish 64 KiB to a room of 200 and call Wait, against one goroutine that does so 500 times" + askedByTheClock,
	run: excess{
		Excess:  load.Excess{Config: load.Config{Conns: 200, Size: 64 << 10}, Senders: 1, Copies: serve.Copies},
		servers: []server{rooms("reactor", subject, "-publishers", strconv.Itoa(serve.Copies)), rooms("one", yardstick, "-publishers", "1")},
	}.run,
	maxStarts: 3, metrics: excessMetrics, compare: []comparison{{metric: bystanderP99, against: "one"}},
}}

func roomOf100(e *load.Excess) { e.Conns = 100 }

// An excess is a load, and the servers that each get it alone.
type excess struct {
	load.Excess
	servers []server
	vary    map[string]func(*load.Excess) // how a baseline's load differs, by its name
}

// run keeps up the load for half a second for each of -rounds.
func (e excess) run(b *bench, t *table) error {
	return scenario{Config: e.Config, mode: serve.Push, also: e.servers}.alone(b, t, func(p *process, r *row) error {
		defer p.stop()
		own := e.Excess
		if vary := e.vary[r.name]; vary != nil {
			vary(&own)
		}
		toll, err := own.Run(p.addr, time.Duration(b.rounds)*time.Second/2)
		r.add(bystanderP50, micros(quantile(toll.Waits, 0.5))/1000)
		r.add(bystanderP99, micros(quantile(toll.Waits, 0.99))/1000)
		r.add(delivery, micros(quantile(toll.Volleys, 0.5))/1000)
		return err
	})
}
