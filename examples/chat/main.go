// Chat passes each line that a member sends to all the others. A connection's
// first line is its name.
//
//	go run ./examples/chat
//	nc 127.0.0.1 7001    # in two terminals
//
// It shows a Group whose members are on several loops, and a timer that belongs to a
// connection. A member that talks faster than the loops can send is paused. A member that falls
// behind in reading is dropped, so that nobody waits for it.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"net"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/reactor/reactor"
)

const usage = `Usage: chat [-addr HOST:PORT]

Chat passes each line that a member sends to all the others, until SIGINT or
SIGTERM. A connection's first line is its name.

`

const grace = 5 * time.Second // for the goodbyes to be delivered

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	context.AfterFunc(ctx, stop) // so that a second signal kills
	if err := run(ctx, os.Args[1:], os.Stdout); err != nil {
		fmt.Fprintln(os.Stderr, "chat:", err)
		os.Exit(1)
	}
}

func run(ctx context.Context, args []string, stdout io.Writer) error {
	flags := flag.NewFlagSet("chat", flag.ContinueOnError)
	addr := flags.String("addr", "127.0.0.1:7001", "listen on `HOST:PORT`; port 0 picks a free one")
	flags.SetOutput(io.Discard) // main reports errors
	switch err := flags.Parse(args); {
	case errors.Is(err, flag.ErrHelp):
		fmt.Fprint(stdout, usage)
		flags.SetOutput(stdout)
		flags.PrintDefaults()
		return nil
	case err != nil:
		return fmt.Errorf("%w; try -h", err)
	case flags.NArg() > 0:
		return fmt.Errorf("unexpected argument %q; try -h", flags.Arg(0))
	}

	r, err := reactor.New()
	if err != nil {
		return err
	}
	defer r.Close()
	a, err := r.Listen("tcp", *addr, new(room).serve,
		// Not WithIdleTimeout: broadcasts to a silent member would keep it alive.
		reactor.WithReadTimeout(silenceTimeout),
		reactor.WithOutputLimit(maxBacklog))
	if err != nil {
		return err
	}
	host, port, _ := net.SplitHostPort(a.Addr().String())
	fmt.Fprintln(stdout, "chat: listening on", a.Addr())
	fmt.Fprintln(stdout, "try, in two terminals: nc", host, port)

	select {
	case <-ctx.Done():
	case <-r.Done():
		return r.Err()
	}
	fmt.Fprintf(stdout, "stopping within %v; signal again to kill\n", grace)
	ctx, cancel := context.WithTimeout(context.Background(), grace)
	defer cancel()
	if err := r.Shutdown(ctx); err != nil {
		return fmt.Errorf("connections were cut short: %w", err)
	}
	return nil
}
