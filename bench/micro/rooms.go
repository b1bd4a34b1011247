package main

import (
	"math/rand/v2"
	"net"
	"runtime"
	"time"

	"github.com/reactor/reactor"
)

type room struct {
	group   reactor.Group
	members []*reactor.Conn
}

// roomsSides measure a publish among very many groups of one or two members.
var roomsSides = sides{
	"reactor": func() values { return publishAmongRooms(func(r *room, p []byte) { r.group.Write(p) }) },
	"Conn.Write": func() values {
		return publishAmongRooms(func(r *room, p []byte) {
			for _, c := range r.members {
				c.Write(p)
			}
		})
	},
}

// publishAmongRooms publishes from a callback to rooms at random. The time in all includes the loop's
// sends. The peers need not read, since their sockets hold all that they get.
func publishAmongRooms(publish func(*room, []byte)) values {
	const (
		rooms, conns     = 100_000, 2000
		batches, inBatch = 300, 100
		size             = 128
	)
	l, rng := runningLoop(), rand.New(rand.NewPCG(1, 1))
	members, peers, all := make([]*reactor.Conn, conns), make([]net.Conn, conns), make([]room, rooms)
	defer runtime.KeepAlive(peers)
	for i := range members {
		ours, theirs := pair()
		members[i], peers[i] = adopt(l, ours), theirs
	}
	for i := range all {
		first := rng.IntN(conns - 1)
		all[i].members = members[first:][:1+i%2]
		for _, c := range all[i].members {
			all[i].group.Add(c)
		}
	}
	message, deliveries := make([]byte, size), 0
	var inWrite time.Duration
	start := time.Now()
	for range batches {
		onLoop(l, func() {
			start := time.Now()
			for range inBatch {
				r := &all[rng.IntN(rooms)]
				publish(r, message)
				deliveries += len(r.members)
			}
			inWrite += time.Since(start)
		})
		for l.Stats().BytesOut < int64(deliveries*size) {
			onLoop(l, func() {})
		}
	}
	return values{"in Write": per(inWrite, batches*inBatch), "in all": per(time.Since(start), batches*inBatch)}
}
