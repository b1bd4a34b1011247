package main

import (
	"slices"

	"github.com/reactor/reactor"
)

// info is short enough to send whole, whichever sections INFO asks for. ioredis
// holds its commands back until it has seen that the server is not loading.
const info = "# Server\r\nredis_version:" + version + "\r\nredis_mode:standalone\r\n\r\n" +
	"# Persistence\r\nloading:0\r\n"

// settings say that nothing is saved. redis-benchmark warns if it cannot read them.
var settings = []pair{
	{"save", bulk(nil)},
	{"appendonly", bulk([]byte("no"))},
}

// config answers CONFIG GET, for whole names only.
func config(c *reactor.Conn, proto protocol, subcommand []byte, names [][]byte) {
	if !is(subcommand, "GET") {
		unknown(c, "subcommand", subcommand)
		return
	}
	if !arity(c, names, 1, maxArgs) {
		return
	}
	var found []pair
	for _, setting := range settings {
		if slices.ContainsFunc(names, func(name []byte) bool { return is(name, setting.name) }) {
			found = append(found, setting)
		}
	}
	c.Write(proto.pairs(found))
}
