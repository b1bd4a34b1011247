// Command buffer compares reactor.Buffer with bytes.Buffer.
//
// Each pattern is written twice, since an interface or a type parameter would
// keep the compiler from inlining as it does for a real caller.
package main

import (
	"bytes"
	"runtime"
	"testing"
	"time"

	"github.com/reactor/reactor"
	"github.com/reactor/reactor/bench/internal/micro"
)

var (
	data    = make([]byte, 1460)
	scratch = make([]byte, 512)
	lines   = bytes.Repeat([]byte("Header-Name: a value of some length\r\n"), 16)
	sink    []byte // keeps the reads from being optimised away
)

var ours = map[string]func(*reactor.Buffer){
	"copy": func(b *reactor.Buffer) {
		b.Write(data[:512])
		b.Read(scratch)
	},
	"small": func(b *reactor.Buffer) {
		for range 16 {
			b.Write(data[:32])
		}
		for range 16 {
			sink, _ = b.Next(32)
		}
	},
	"stream": func(b *reactor.Buffer) {
		b.Write(data)
		for b.Len() >= 1000 {
			sink, _ = b.Next(1000)
		}
	},
	"lines": func(b *reactor.Buffer) {
		b.Write(lines)
		for b.Len() > 0 {
			sink, _ = b.Line()
		}
	},
}

var theirs = map[string]func(*bytes.Buffer){
	"copy": func(b *bytes.Buffer) {
		b.Write(data[:512])
		b.Read(scratch)
	},
	"small": func(b *bytes.Buffer) {
		for range 16 {
			b.Write(data[:32])
		}
		for range 16 {
			sink = b.Next(32)
		}
	},
	"stream": func(b *bytes.Buffer) {
		b.Write(data)
		for b.Len() >= 1000 {
			sink = b.Next(1000)
		}
	},
	"lines": func(b *bytes.Buffer) {
		b.Write(lines)
		for b.Len() > 0 {
			line := b.Next(bytes.IndexByte(b.Bytes(), '\n') + 1) // ReadBytes would allocate
			if line = line[:len(line)-1]; len(line) > 0 && line[len(line)-1] == '\r' {
				line = line[:len(line)-1]
			}
			sink = line
		}
	},
}

func main() {
	micro.Main(map[string]func() micro.Values{"reactor": measure(ours), "bytes": measure(theirs)})
}

func measure[B any](patterns map[string]func(*B)) func() micro.Values {
	const runs = 100_000
	return func() micro.Values {
		v := micro.Values{}
		for name, pattern := range patterns {
			b := new(B)
			batch := func() {
				for range runs {
					pattern(b)
				}
			}
			v["allocations"] += testing.AllocsPerRun(1, batch) // which warms up first
			start := time.Now()
			batch()
			v[name] = float64(time.Since(start)) / runs
		}
		runtime.KeepAlive(sink)
		return v
	}
}
