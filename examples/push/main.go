// Push is a pub/sub server for WebSockets and Server-Sent Events.
//
//	go run -C examples/push .
//	curl -H 'Content-Type: text/plain' -d hello '127.0.0.1:7004/publish?topic=lobby'
//
// The loops accept connections and do their TLS handshakes. Package net/http does the routing
// and HTTP/2 (routes.go). Each subscriber's connection then moves back to a loop, where it
// needs no goroutine. Only an event stream on HTTP/2 stays with net/http. A topic is a Group
// (hub.go), and instances can share topics (redis.go).
package main

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"flag"
	"fmt"
	"io"
	"log/slog"
	"math"
	"net"
	"net/http"
	"os"
	"os/signal"
	"runtime"
	"runtime/debug"
	"strconv"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/reactor/reactor"
)

const usage = `Usage: push [flags]

Push passes each message to all the subscribers of its topic, until SIGINT or
SIGTERM. They then get what is queued for them, and a WebSocket gets close code 1001.

  GET  /ws?topic=T       subscribes by WebSocket; what the client sends is published
  GET  /events?topic=T   subscribes by Server-Sent Events
  POST /publish?topic=T  publishes the body, as text if it is text/plain
  GET  /healthz          gives 200, or 503 while Redis is away
  GET  /                 is a page to try it with

With -token, a client that publishes needs the header Authorization: Bearer TOKEN.
/ws also takes &token=TOKEN. A WebSocket that sends without it is closed with 1008.

A 204 from /publish means that this instance's subscribers have the message queued.
While Redis is away, /publish gives 503, and a WebSocket client that sends is closed
with code 1013. If the subscription to Redis fails, so are all subscribers, within 3
seconds, and /ws and /events give 503. A message that was on its way as Redis went
may arrive though /publish gave 503.

`

const grace, requestGrace = 10 * time.Second, 2 * time.Second

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	context.AfterFunc(ctx, stop) // so that a second signal kills
	if err := run(ctx, os.Args[1:], os.Stdout); err != nil && err != flag.ErrHelp {
		fmt.Fprintln(os.Stderr, "push:", err)
		os.Exit(1)
	}
}

type settings struct {
	addr, cert, key, token, redis, debug string
	origins, subprotocols                []string
	compress                             bool
	loops                                int
	memory                               *int64 // in bytes; nil leaves the limit to the library
}

func parse(args []string, stdout io.Writer) (s settings, err error) {
	flags := flag.NewFlagSet("push", flag.ContinueOnError)
	flags.StringVar(&s.addr, "addr", "127.0.0.1:7004", "listen on `HOST:PORT`; port 0 picks a free one")
	flags.IntVar(&s.loops, "loops", runtime.GOMAXPROCS(0), "serve subscribers on `N` event loops")
	flags.StringVar(&s.cert, "cert", "", "serve HTTPS, HTTP/2 and wss with the certificate in `FILE`")
	flags.StringVar(&s.key, "key", "", "the certificate's private key is in `FILE`")
	flags.StringVar(&s.token, "token", "", "let only the clients that show `TOKEN` publish; by default $PUSH_TOKEN")
	flags.Func("origins", "also let in pages from this `LIST` with commas, such as https://app.example, https://*.app.example or *", appendTo(&s.origins))
	flags.Func("subprotocols", "choose the first subprotocol in this `LIST` with commas that a client offers", appendTo(&s.subprotocols))
	flags.BoolVar(&s.compress, "compress", false, "compress messages for the clients that offer permessage-deflate")
	flags.StringVar(&s.redis, "redis", "", "share topics with other instances through the Redis at `HOST:PORT`, or at a redis:// URL; by default $PUSH_REDIS")
	flags.Func("memory", "drop the subscribers that hold the most when all hold `MiB`; 0 for no limit; by default a quarter of $GOMEMLIMIT, or else 1024", s.setMemory)
	flags.StringVar(&s.debug, "debug", "", "serve /debug/vars and /debug/pprof on `HOST:PORT`")
	flags.SetOutput(io.Discard) // main reports errors
	if err := checkValues(flags, args); err != nil {
		return s, err
	}
	switch err := flags.Parse(args); {
	case err == flag.ErrHelp:
		fmt.Fprint(stdout, usage)
		flags.SetOutput(stdout)
		flags.PrintDefaults()
		return s, err
	case err != nil:
		return s, fmt.Errorf("%w; try -h", err)
	case flags.NArg() > 0: // It may be a secret that has lost its flag.
		return s, fmt.Errorf("argument %d is not a flag; try -h", len(args)-flags.NArg()+1)
	case (s.cert == "") != (s.key == ""):
		return s, errors.New("-cert and -key go together")
	case s.loops < 0:
		return s, errors.New("-loops is out of range")
	}
	// These are not the flags' defaults, which -h would print.
	s.token, s.redis = cmp.Or(s.token, os.Getenv("PUSH_TOKEN")), cmp.Or(s.redis, os.Getenv("PUSH_REDIS"))
	flags.Visit(func(f *flag.Flag) {
		if f.Name == "token" && s.token == "" {
			err = errors.New("-token is empty; leave it out to let anyone publish")
		}
	})
	return s, err
}

// checkValues finds a flag that would take the next flag for its value, as after a shell variable
// that is not set. An error about that value could show a secret.
func checkValues(flags *flag.FlagSet, args []string) error {
	named := func(arg string) *flag.Flag {
		if name, _, _ := strings.Cut(arg, "="); strings.HasPrefix(name, "-") {
			return flags.Lookup(strings.TrimLeft(name, "-"))
		}
		return nil
	}
	for i := 1; i < len(args); i++ {
		if f := named(args[i-1]); f != nil && f.Name != "compress" && !strings.Contains(args[i-1], "=") && named(args[i]) != nil {
			return fmt.Errorf("-%s needs a value; try -h", f.Name)
		}
	}
	return nil
}

// appendTo returns the parser of a flag that is a list with commas.
func appendTo(list *[]string) func(string) error {
	return func(value string) error {
		*list = append(*list, strings.Fields(strings.ReplaceAll(value, ",", " "))...)
		return nil
	}
}

func (s *settings) setMemory(text string) error {
	mib, err := strconv.ParseInt(text, 0, 64)
	if err != nil || mib < 0 || mib > math.MaxInt64>>20 {
		return errors.New("want a number of MiB")
	}
	s.memory = new(mib << 20)
	return nil
}

// memoryLimit returns the limit that the loops have, in bytes.
func (s settings) memoryLimit() int64 {
	if s.memory != nil {
		return *s.memory
	}
	if limit := debug.SetMemoryLimit(-1); limit < math.MaxInt64 { // as reactor.WithMemoryLimit documents
		return limit / 4
	}
	return 1 << 30
}

func (s settings) loopOptions() []reactor.Option {
	options := []reactor.Option{reactor.WithLoops(s.loops), reactor.WithStallWarning(time.Second)}
	if s.memory != nil {
		options = append(options, reactor.WithMemoryLimit(*s.memory))
	}
	return options
}

// upgradeOptions returns what each WebSocket is opened with.
func (s settings) upgradeOptions() []reactor.SocketOption {
	options := []reactor.SocketOption{
		reactor.WithMessageLimit(maxMessage), reactor.WithOutputLimit(maxLag),
		reactor.WithOrigins(s.origins...), reactor.WithSubprotocols(s.subprotocols...),
	}
	if s.compress {
		options = append(options, reactor.WithCompression())
	}
	return options
}

func run(ctx context.Context, args []string, stdout io.Writer) error {
	set, err := parse(args, stdout)
	if err != nil {
		return err
	}
	if err := checkOptions(set.upgradeOptions()); err != nil {
		return err
	}
	loops, err := reactor.New(set.loopOptions()...)
	if err != nil {
		return err
	}
	defer loops.Close()
	s := &server{
		loops: loops, options: set.upgradeOptions(), origins: set.origins, token: set.token,
		hub: &hub{topics: map[string]*topic{}}, bodies: semaphore.NewWeighted(maxBodies),
	}
	web := &http.Server{
		Handler: s.routes(), MaxHeaderBytes: 16 << 10,
		ReadHeaderTimeout: 10 * time.Second, ReadTimeout: requestTimeout, WriteTimeout: requestTimeout,
		HTTP2: &http.HTTP2Config{
			// Uploads that wait for their turn must not use up the window that they share with others.
			MaxConcurrentStreams: 60, MaxReceiveBufferPerStream: 64 << 10, MaxReceiveBufferPerConnection: 60 * 64 << 10,
			WriteByteTimeout: requestTimeout, // Only net/http can end a connection that is wholly stalled.
		},
	}
	defer web.Close()
	var listening []reactor.SocketOption
	scheme := "http"
	if set.cert != "" {
		certificate, err := tls.LoadX509KeyPair(set.cert, set.key)
		if err != nil {
			return err
		}
		config := &tls.Config{Certificates: []tls.Certificate{certificate}, NextProtos: []string{"h2", "http/1.1"}}
		listening, scheme = append(listening, reactor.WithTLS(config)), "https"
	}
	if set.redis != "" {
		if err := s.hub.connect(set.redis, set.memoryLimit()); err != nil {
			return fmt.Errorf("-redis: %w", err)
		}
		defer s.hub.disconnect()
	}

	var private net.Listener
	if set.debug != "" {
		if private, err = net.Listen("tcp", set.debug); err != nil {
			return fmt.Errorf("-debug: %w", err)
		}
		operators := &http.Server{Handler: s.debugRoutes(), ReadHeaderTimeout: 10 * time.Second}
		defer operators.Close()
		go operators.Serve(private)
	}
	ln, err := net.Listen("tcp", set.addr)
	if err != nil {
		return err
	}
	if ln, err = loops.Listener(ln, listening...); err != nil {
		return err
	}
	failed := make(chan error, 1)
	go func() { failed <- web.Serve(ln) }()
	fmt.Fprintln(stdout, "push: listening on", ln.Addr())
	fmt.Fprintf(stdout, "try, in two tabs: %s://%s/\n", scheme, ln.Addr())
	if private != nil {
		fmt.Fprintf(stdout, "figures: http://%s/debug/vars\n", private.Addr())
	}

	select {
	case <-ctx.Done():
	case err := <-failed:
		return cmp.Or(loops.Err(), err) // A loop that fails ends the listener too.
	case <-loops.Done():
		return loops.Err()
	}
	fmt.Fprintf(stdout, "stopping within %v; signal again to kill\n", grace)
	s.stop(ln, web)
	return loops.Err()
}

// stop lets each message that was accepted reach its subscribers before they go. The Shutdown of
// web comes last, since it would end the event streams on HTTP/2 while messages are on their way.
func (s *server) stop(ln net.Listener, web *http.Server) {
	ctx, cancel := context.WithTimeout(context.Background(), grace)
	defer cancel()
	ln.Close()
	s.stopPublishing()
	flushing, cancelFlushing := context.WithTimeout(ctx, grace/2) // The rest is for telling senders of a loss.
	defer cancelFlushing()
	s.hub.flush(flushing)
	if err := s.loops.Shutdown(ctx); err != nil {
		slog.Warn("reset the subscribers that were not reading", "err", err)
	}
	s.hub.flush(ctx) // Other instances still want what clients sent meanwhile.
	responses, cancelResponses := context.WithTimeout(ctx, requestGrace)
	defer cancelResponses()
	web.Shutdown(responses)
}
