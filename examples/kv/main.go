// Kv is an in-memory key-value server that speaks the Redis protocol.
//
//	go run ./examples/kv
//	redis-cli -p 7003 set greeting hello ex 60
//
// It shows a parser that resumes where its input ran out (parse.go), pipelining
// and slow work off the loop (commands.go), state that belongs to one connection
// (session.go), and state and timers that the loops share (store.go).
//
// Inline commands are split at spaces and tabs, without quoting. There is no
// authentication, and no limit on the memory that keys take.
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

const usage = `Usage: kv [-addr HOST:PORT]

Kv serves keys from memory over the Redis protocol (RESP2 and RESP3), until
SIGINT or SIGTERM.

Commands:
  SET key value [EX seconds | PX milliseconds | KEEPTTL]
  SETEX key seconds value
  PSETEX key milliseconds value
  GET key           DEL key [key ...]
  INCR key          INCRBY key amount
  DECR key          DECRBY key amount
  PING [message]    ECHO message
  SLEEP seconds     (up to 5; holds up only the connection that asks)

For clients, which send these on their own:
  HELLO [2|3 [AUTH default password] [SETNAME name]]    (any password will do)
  CLIENT SETNAME name    CLIENT SETINFO LIB-NAME|LIB-VER value
  SELECT 0               CONFIG GET save|appendonly
  INFO                   QUIT

`

const grace = maxSleep + 5*time.Second // for the replies that are owed at shutdown

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	context.AfterFunc(ctx, stop) // so that a second signal kills
	if err := run(ctx, os.Args[1:], os.Stdout); err != nil {
		fmt.Fprintln(os.Stderr, "kv:", err)
		os.Exit(1)
	}
}

func run(ctx context.Context, args []string, stdout io.Writer) error {
	flags := flag.NewFlagSet("kv", flag.ContinueOnError)
	addr := flags.String("addr", "127.0.0.1:7003", "listen on `HOST:PORT`; port 0 picks a free one")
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
	// The parser refuses a longer request first, and can say why.
	a, err := r.Listen("tcp", *addr, newStore().serve, reactor.WithInputLimit(2*maxRequest))
	if err != nil {
		return err
	}
	host, port, _ := net.SplitHostPort(a.Addr().String())
	fmt.Fprintln(stdout, "kv: listening on", a.Addr())
	fmt.Fprintln(stdout, "try: redis-cli -h", host, "-p", port, "ping")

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
