package main

import (
	"bytes"
	"runtime"
	"testing"

	"github.com/reactor/reactor"
)

var (
	segment = make([]byte, 1460)
	scratch = make([]byte, 512)
	lines   = bytes.Repeat([]byte("Header-Name: a value of some length\r\n"), 16)
	sink    []byte // keeps the reads from being optimised away
)

var reactorPatterns = map[string]func(*reactor.Buffer){
	"copy": func(b *reactor.Buffer) {
		b.Write(segment[:512])
		b.Read(scratch)
	},
	"small": func(b *reactor.Buffer) {
		for range 16 {
			b.Write(segment[:32])
		}
		for range 16 {
			sink, _ = b.Next(32)
		}
	},
	"stream": func(b *reactor.Buffer) {
		b.Write(segment)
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

var bytesPatterns = map[string]func(*bytes.Buffer){
	"copy": func(b *bytes.Buffer) {
		b.Write(segment[:512])
		b.Read(scratch)
	},
	"small": func(b *bytes.Buffer) {
		for range 16 {
			b.Write(segment[:32])
		}
		for range 16 {
			sink = b.Next(32)
		}
	},
	"stream": func(b *bytes.Buffer) {
		b.Write(segment)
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

// bufferSides compare reactor.Buffer with bytes.Buffer.
//
// Each pattern is written twice, since an interface or a type parameter would
// keep the compiler from inlining as it does for a real caller.
var bufferSides = sides{"reactor": timePatterns(reactorPatterns), "bytes": timePatterns(bytesPatterns)}

func timePatterns[B any](patterns map[string]func(*B)) func() values {
	const runs = 100_000
	return func() values {
		v := values{}
		for name, pattern := range patterns {
			b := new(B)
			batch := func() {
				for range runs {
					pattern(b)
				}
			}
			v["allocations"] += testing.AllocsPerRun(1, batch) // which warms up first
			v[name] = per(timed(batch), runs)
		}
		runtime.KeepAlive(sink)
		return v
	}
}
