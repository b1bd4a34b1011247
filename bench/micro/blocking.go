package main

import (
	"context"
	"io"
	"time"

	"github.com/reactor/reactor/bench/internal/serve"
)

// blockingSides measure a small blocking Write from deep in a stack.
var blockingSides = sides{
	"net": func() values {
		ours, theirs := pair()
		return writeFromDepth(100, ours, theirs)
	},
	"reactor": func() values {
		ours, theirs := pair()
		return writeFromDepth(100, adopt(runningLoop(), ours).BlockingWriter(context.Background()), theirs)
	},
}

func writeFromDepth(depth int, w io.Writer, peer io.Reader) values {
	if depth > 0 {
		return writeFromDepth(depth-1, w, peer)
	}
	const rounds, writes, size = 200, 64, 64
	var took time.Duration
	buf := make([]byte, writes*size)
	for range rounds {
		took += timed(func() {
			for range writes {
				serve.Must(w.Write(buf[:size]))
			}
		})
		serve.Must(io.ReadFull(peer, buf))
	}
	return values{"write": per(took, rounds*writes)}
}
