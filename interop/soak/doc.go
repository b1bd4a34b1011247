// Package soak has no code of its own. Its test runs the README's chat room, as printed, with
// ordinary talkers beside clients that misbehave. It needs Linux, and takes about 15 seconds. For a
// long run with another seed, and its figures:
//
//	go test -C interop ./soak -v -timeout 0 -soak 10m -seed 2
package soak
