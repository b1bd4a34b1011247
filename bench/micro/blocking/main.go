// Command blocking measures a small blocking Write from deep in a stack.
package main

import (
	"context"
	"io"
	"time"

	"github.com/reactor/reactor/bench/internal/micro"
	"github.com/reactor/reactor/bench/internal/serve"
)

func main() {
	ours, theirs := micro.Pair()
	micro.Main(map[string]func() micro.Values{
		"net": func() micro.Values { return measure(100, ours, theirs) },
		"reactor": func() micro.Values {
			return measure(100, micro.Adopt(micro.Loop(), ours).BlockingWriter(context.Background()), theirs)
		},
	})
}

func measure(depth int, w io.Writer, peer io.Reader) micro.Values {
	if depth > 0 {
		return measure(depth-1, w, peer)
	}
	const rounds, writes, size = 200, 64, 64
	var took time.Duration
	buf := make([]byte, writes*size)
	for range rounds {
		start := time.Now()
		for range writes {
			serve.Must(w.Write(buf[:size]))
		}
		took += time.Since(start)
		serve.Must(io.ReadFull(peer, buf))
	}
	return micro.Values{"write": float64(took) / rounds / writes}
}
