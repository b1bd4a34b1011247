//go:build unix && !race

package main

import (
	"io"
	"math"
	"strings"
	"testing"
)

// One careless argument to fmt moves execute's scratch space to the heap, and
// then every command pays for it. The race detector can move it too.
func TestAllocationsPerCommand(t *testing.T) {
	const depth = 500 // The cost of the exchange itself rounds to nothing.
	_, _, addr := oneLoop(t)
	c := dial(t, addr)
	exchange(t, c, "SET n 100000\r\n", "+OK\r\n")
	for _, tt := range []struct {
		request, like string
		want          float64
	}{
		{"SET k v", "+OK\r\n", 1},
		{"GET k", "$1\r\nv\r\n", 0},
		{"GET missing", "$-1\r\n", 0},
		{"INCR n", ":100001\r\n", 1},
	} {
		requests := []byte(strings.Repeat(encode(strings.Fields(tt.request)...), depth))
		replies := make([]byte, depth*len(tt.like))
		total := testing.AllocsPerRun(5, func() {
			c.Write(requests)
			if _, err := io.ReadFull(c, replies); err != nil {
				t.Fatalf("%s: %v", tt.request, err)
			}
		})
		if got := math.Round(total / depth); got != tt.want {
			t.Errorf("%s: %v allocations, want %v", tt.request, got, tt.want)
		}
	}
}
