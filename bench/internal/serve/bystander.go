package serve

import (
	"encoding/json"
	"os"
	"runtime"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"github.com/reactor/reactor/bench/internal/raw"
	"golang.org/x/sys/unix"
)

// WorkTime is how long Work takes.
const WorkTime = 200 * time.Microsecond

// Work computes for long enough that the load outruns every loop of a server.
func Work() {
	for start := time.Now(); time.Since(start) < WorkTime; {
	}
}

// Delays is the answer to "report": what the rest of a busy process suffered since "watch".
type Delays struct {
	Sleep []time.Duration // beyond each time.Sleep of 1 ms
	Pipe  []time.Duration // from the harness's write of each stamp until it was read
	GC    time.Duration   // one runtime.GC
}

// A bystander stands for the goroutines that share a process with the loops.
type bystander struct {
	delays  Delays
	stop    atomic.Bool
	sleeper sync.WaitGroup
}

func (b *bystander) watch() {
	b.delays = Delays{}
	b.stop.Store(false)
	b.sleeper.Go(func() {
		for !b.stop.Load() {
			start := time.Now()
			time.Sleep(time.Millisecond)
			b.delays.Sleep = append(b.delays.Sleep, time.Since(start)-time.Millisecond)
		}
	})
}

func (b *bystander) stamp(sent string) {
	b.delays.Pipe = append(b.delays.Pipe, raw.Monotonic()-time.Duration(Must(strconv.ParseInt(sent, 10, 64))))
}

func (b *bystander) report() {
	b.stop.Store(true)
	b.sleeper.Wait()
	start := time.Now()
	runtime.GC()
	b.delays.GC = time.Since(start)
	Check(json.NewEncoder(os.Stdout).Encode(b.delays))
}

// polledStdin returns standard input as a file whose reads wait in Go's poller.
func polledStdin() *os.File {
	Check(unix.SetNonblock(0, true))
	return os.NewFile(0, "stdin")
}
