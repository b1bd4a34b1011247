// Command bench measures reactor beside its peers and prints Markdown tables.
//
// Machines drift, so no figure is compared with one taken long before. Every
// server runs in a process of its own, with one loop, on one core, with
// GOMAXPROCS=2 so that a loop blocked in a system call leaves a P free. This
// process is the load: it runs on another core and visits the servers in turn,
// 100 ms at a time. A ratio is the median of the rounds' ratios, and the best
// peer is the one against which it is worst for reactor.
//
// Run it in its own directory, on Linux with two cores or more:
//
//	go run .
//	go run . -workload echo,single -servers reactor,gnet -rounds 10
//	go build -o old ./servers/reactor; go run . -extra old=./old
package main

import (
	"errors"
	"flag"
	"fmt"
	"log"
	"os"
	"os/signal"
	"slices"
	"strings"
	"syscall"
	"time"
)

// A bench is the settings and the programs of one run.
type bench struct {
	rounds   int
	profiles string   // directory for CPU profiles, if any
	dir      string   // holds what is built
	servers  []server // those chosen
	cores    cores
}

func main() {
	log.SetFlags(0)
	if err := run(); err != nil {
		log.Fatal("bench: ", err)
	}
}

func run() (err error) {
	b := &bench{servers: servers}
	chosen := workloads
	var extras []server
	flag.Func("workload", "run only these `names`: "+strings.Join(names(workloads), ","), func(s string) (err error) {
		chosen, err = pick(workloads, s)
		return err
	})
	flag.Func("servers", "run only these `names`: "+strings.Join(names(servers), ","), func(s string) (err error) {
		b.servers, err = pick(servers, s)
		return err
	})
	flag.Func("extra", "add another build of servers/reactor, as `name=path`; may be repeated", func(s string) error {
		name, path, _ := strings.Cut(s, "=")
		if name == "" || path == "" || slices.Contains(names(slices.Concat(servers, extras)), name) {
			return errors.New("want a new name, = and a path")
		}
		extras = append(extras, server{name: name, role: subject, path: path})
		return nil
	})
	flag.IntVar(&b.rounds, "rounds", 30, "visits to each server")
	flag.StringVar(&b.profiles, "cpuprofile", "", "write each server's CPU profile into `directory`")
	svg := flag.String("svg", "", "draw the chart into `file`")
	flag.Parse()
	if b.rounds < 1 || flag.NArg() > 0 {
		return errors.New("want at least one round, and no arguments but flags")
	}
	b.servers = slices.Concat(b.servers, extras)

	if b.cores, err = findCores(); err != nil {
		return err
	}
	if b.dir, err = os.MkdirTemp("", "reactor-bench"); err != nil {
		return err
	}
	defer os.RemoveAll(b.dir)
	go b.cleanUpOnSignal()

	printHeader(b.rounds)
	tables, err := b.runAll(chosen)
	printSummary(tables)
	if *svg != "" {
		err = errors.Join(err, os.WriteFile(*svg, chart(tables), 0o666))
	}
	return err
}

// runAll goes on after a workload fails, so that one failure does not cost the whole run.
func (b *bench) runAll(chosen []workload) (tables []*table, failed error) {
	start := time.Now()
	for i, w := range chosen {
		log.Printf("[%d/%d, %v] %s", i+1, len(chosen), time.Since(start).Round(time.Second), w.name)
		t := &table{workload: w}
		err := errors.Join(pinSelf(b.cores.all), w.run(b, t))
		switch {
		case errors.Is(err, errSkipped):
			log.Printf("%s: %v", w.name, err)
		case err != nil:
			log.Printf("%s FAILED: %v", w.name, err)
			failed = errors.Join(failed, fmt.Errorf("%s: %w", w.name, err))
		default:
			t.print()
			tables = append(tables, t)
		}
	}
	log.Printf("done in %v", time.Since(start).Round(time.Second))
	return tables, failed
}

var errSkipped = errors.New("skipped")

func (b *bench) cleanUpOnSignal() {
	c := make(chan os.Signal, 1)
	signal.Notify(c, os.Interrupt, syscall.SIGTERM)
	<-c
	os.RemoveAll(b.dir)
	os.Exit(1) // the kernel ends the children
}

func names[T fmt.Stringer](all []T) (s []string) {
	for _, v := range all {
		s = append(s, v.String())
	}
	return s
}

// pick returns those of all that a list with commas names.
func pick[T fmt.Stringer](all []T, list string) (picked []T, err error) {
	for name := range strings.SplitSeq(list, ",") {
		i := slices.Index(names(all), name)
		if i < 0 {
			return nil, fmt.Errorf("unknown name %q", name)
		}
		picked = append(picked, all[i])
	}
	return picked, nil
}
