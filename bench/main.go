// Command bench measures reactor beside its peers and prints Markdown tables.
//
// Machines drift, so no figure is compared with one taken long before. Every
// server runs in a process of its own, with one loop, on one core, with
// GOMAXPROCS=2 so that a loop blocked in a system call leaves a P free. This
// process is the load: it runs on another core and visits the servers in turn.
// One start of a program can be 15% off the next, so each server is started
// several times. The best peer is the one against which reactor does worst.
//
// Run it in its own directory, on Linux with two cores or more:
//
//	go run .
//	go run . -workload echo,single -servers reactor,gnet
//	go run . -workload echo -servers reactor -commits HEAD,cc447c0
package main

import (
	"errors"
	"flag"
	"fmt"
	"log"
	"os"
	"os/signal"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"
)

// A bench is the settings and the programs of one run.
type bench struct {
	starts   int           // of each server
	rounds   int           // visits to a server after each start
	limit    time.Duration // of the whole run, or 0
	only     []string      // the names of the servers that take part, or nil for all
	commits  []commit
	profiles string            // directory for CPU profiles, if any
	dir      string            // holds what is built
	built    map[string]string // the path of each program that has been built, by name
	entered  map[string]bool   // the names of the servers that some workload has offered
	cores    cores
}

func main() {
	log.SetFlags(0)
	if err := run(); err != nil {
		log.Fatal("bench: ", err)
	}
}

func run() (err error) {
	b := &bench{built: map[string]string{}, entered: map[string]bool{}}
	chosen := workloads
	flag.Func("workload", "run only these `names`: "+strings.Join(names(workloads), ","), func(s string) (err error) {
		chosen, err = pick(workloads, s)
		return err
	})
	flag.Func("servers", "run only the servers with these `names`, and those of -commits", func(s string) error {
		b.only = strings.Split(s, ",")
		return nil
	})
	commits := flag.String("commits", "", "compare with reactor as it was at these git `revisions`")
	flag.IntVar(&b.starts, "starts", 10, "starts of each server; with 0, the programs are only built")
	flag.IntVar(&b.rounds, "rounds", 6, "visits to each server after each start")
	flag.DurationVar(&slice, "visit", slice, "length of a visit")
	flag.DurationVar(&b.limit, "time", 0, "make fewer starts where that is needed to end in about this `long`")
	flag.StringVar(&b.dir, "keep", "", "keep what is built in `directory`, so that the next run begins sooner")
	flag.StringVar(&b.profiles, "cpuprofile", "", "write each server's last CPU profile into `directory`")
	svg := flag.String("svg", "", "draw the chart into `file`")
	documents := flag.String("update", "", "put the figures into the tables of these Markdown `files`")
	flag.Parse()
	if b.starts < 0 || b.rounds < 1 || slice <= 0 || flag.NArg() > 0 {
		return errors.New("want at least one round, no negative numbers, and no arguments but flags")
	}

	if b.cores, err = findCores(); err != nil {
		return err
	}
	if b.dir == "" {
		if b.dir, err = os.MkdirTemp("", "reactor-bench"); err != nil {
			return err
		}
		defer os.RemoveAll(b.dir)
		go b.cleanUpOnSignal()
	} else if b.dir, err = filepath.Abs(b.dir); err != nil {
		return err
	}
	if b.commits, err = b.checkOut(*commits); err != nil {
		return err
	}

	printHeader(b)
	tables, err := b.runAll(chosen)
	printSummary(tables)
	printCommits(tables, b.commits)
	for path := range strings.FieldsFuncSeq(*documents, func(r rune) bool { return r == ',' }) {
		err = errors.Join(err, update(path, tables))
	}
	if *svg != "" && len(tables) > 0 {
		err = errors.Join(err, os.WriteFile(*svg, chart(tables), 0o666))
	}
	for _, name := range b.only {
		if !b.entered[name] {
			err = errors.Join(err, fmt.Errorf("none of these workloads has a server %q", name))
		}
	}
	return err
}

// runAll goes on after a workload fails, so that one failure does not cost the whole run.
func (b *bench) runAll(chosen []workload) (tables []*table, failed error) {
	start := time.Now()
	for i, w := range chosen {
		log.Printf("[%d/%d, %v] %s", i+1, len(chosen), time.Since(start).Round(time.Second), w.name)
		t, err := b.measure(w, (b.limit-time.Since(start))/time.Duration(len(chosen)-i))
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

// measure runs w once for each start. Under -time it stops when another start would take
// more than its share, but not before the third, unless w is steady.
func (b *bench) measure(w workload, share time.Duration) (*table, error) {
	fewest, most := 3, b.starts
	if w.maxStarts > 0 {
		fewest, most = 1, min(most, w.maxStarts)
	}
	t, began := &table{workload: w}, time.Now()
	for {
		if err := errors.Join(pinSelf(b.cores.all), w.run(b, t)); err != nil {
			return nil, err
		}
		t.start++
		used := time.Since(began)
		if t.start >= most || b.limit > 0 && t.start >= fewest && used+used/time.Duration(t.start) > share {
			return t, nil
		}
	}
}

var (
	errSkipped   = errors.New("skipped")
	errOnlyBuilt = fmt.Errorf("built, and %w", errSkipped)
)

// chosen reports whether the server of that name takes part.
func (b *bench) chosen(name string) bool {
	b.entered[name] = true
	return b.only == nil || slices.Contains(b.only, name)
}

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
