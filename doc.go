// Package reactor is an event-loop network library in the manner of muduo. It aims to be as
// safe as package net and as cheap as a bare epoll loop. It is for servers that hold very many
// connections: WebSocket push beside net/http, proxies, and front ends for slower backends.
//
// # The model
//
// A [Loop] is one goroutine that waits for many sockets and runs their callbacks. A [Reactor]
// is a base loop that accepts, and a pool of loops that serve. Each [Conn] stays on one loop,
// and a [Handler] holds its callbacks:
//
//	r.Listen("tcp", "127.0.0.1:7000", func(c *reactor.Conn) reactor.Handler {
//		return reactor.Handler{OnData: func(c *reactor.Conn, in *reactor.Buffer) error {
//			_, err := in.WriteTo(c)
//			return err
//		}}
//	})
//
// Every method is safe to call from any goroutine, except those of [Buffer]. Callbacks run one
// at a time on their loop. They never run from inside one of your own calls, except for the
// function that you give to [Loop.RunInLoop]. Callbacks must not block: give slow work to
// [Conn.Go] or [Conn.Await].
//
// # Reading
//
// OnData gets a Buffer. Bytes that OnData does not consume are offered again, followed by the
// next input. [Frames] builds an OnData that splits the input into whole messages. Slices from
// the Buffer are valid only until the callback returns. A decoder that needs an io.Reader runs
// under [Blocking].
//
// # Writing
//
// [Conn.Write] never blocks: it queues what the kernel cannot take. While too much is queued
// the connection stops reading, so a peer that does not read cannot fill your memory. When the
// output comes from something other than the connection's own input, slow that producer with
// [Conn.ThrottleBy], [Conn.Congested] or [Conn.BlockingWriter]. [Conn.PaceReads] limits the
// rate of a connection's input.
//
// # Many connections
//
// A [Group] sends a message to all its members and stores only one copy of it. [Adoptable] and
// [Loop.Adopt] move a connection from net/http to a loop, with its TLS session. On a public
// port, use [Reactor.Listener] in place of Adoptable: it adds a connection limit and the PROXY
// protocol. [Relay] joins two connections. [WithMemoryLimit] bounds the buffered input and
// output of all connections together.
//
// # WebSockets and event streams
//
// [Loop.Upgrade] answers a request of net/http and serves it as a [WebSocket], with heartbeats
// and, if asked, compression. [Loop.ServeEvents] serves it as Server-Sent Events.
// [Group.WriteMessage] encodes a broadcast once for each. [Loop.DialWebSocket] and
// [Loop.ConnectWebSocket] are the client. Such a connection knows its protocol, and refuses
// whatever would break it.
//
// # Closing
//
// [Conn.Close] and [Reactor.Shutdown] first deliver the queued output; [Conn.Abort] and
// [Reactor.Close] do not. OnClose comes exactly once, last, and with an error if any output was
// lost. [Reactor.Drain] closes the inbound connections gracefully before Shutdown, while
// backends can still be reached.
//
// # Testing
//
// [Pipe] connects a test to a handler. With [WithSynctest], the loops keep the fake
// time of a testing/synctest bubble.
//
// # Platforms
//
// Linux is the target. macOS and the BSDs get a poller on poll(2) that is meant for development: it is
// tested on Linux under the build tag reactor_poll, and only compiled for the others. On Windows and
// wasm the package compiles and Buffer works, but [New] and [NewLoop] return errors.ErrUnsupported.
package reactor

//go:generate go run mksyscall.go
