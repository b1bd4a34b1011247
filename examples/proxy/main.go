// Proxy relays TCP connections to another address.
//
//	go run ./examples/echo
//	go run ./examples/proxy -to 127.0.0.1:7000
//	nc 127.0.0.1 7002
//
// Each side sees what the other side did. A half-close is passed on as a half-close, and a
// failure as a reset. A slow reader slows the sender, so the proxy's memory stays flat. At
// shutdown, open streams get time to finish.
//
// With -rate, each direction of each connection is limited to that many bytes a second.
package main

import (
	"cmp"
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"log"
	"net"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/reactor/reactor"
)

const usage = `Usage: proxy [-addr HOST:PORT] [-rate BYTES] -to HOST:PORT

Proxy relays TCP connections. After SIGINT or SIGTERM it accepts no more, and
gives the open ones 30 seconds to finish.

`

var grace = 30 * time.Second // a variable, so that tests need not wait this long

// proxyTo returns the setup for accepted connections. A rate of 0 is no limit.
func proxyTo(addr string, rate int64) func(*reactor.Conn) reactor.Handler {
	return func(client *reactor.Conn) reactor.Handler {
		// Dial returns at once, and what the client sends meanwhile is queued.
		// Sharing a loop saves waking another for each write.
		server, err := client.Loop().Dial("tcp", addr, func(server *reactor.Conn) reactor.Handler {
			limitRate(server, rate)
			return reactor.Relay(server, client)
		})
		if err != nil {
			client.Abort(err)
			return reactor.Handler{}
		}
		limitRate(client, rate)
		return logged(reactor.Relay(client, server))
	}
}

// burst is how long a connection may save up its allowance for. That makes up for pauses
// which end late.
const burst = 50 * time.Millisecond

// limitRate has c read at no more than rate bytes a second, unless rate is 0.
func limitRate(c *reactor.Conn, rate int64) {
	if rate == 0 {
		return
	}
	// One read is then no more than one burst, so even a low rate is smooth. A relay leaves no
	// input unconsumed, so the limit has no other effect. This fails only if c has ended.
	perBurst := rate / int64(time.Second/burst)
	c.SetOptions(reactor.WithInputLimit(int(min(max(perBurst, 1), 64<<10))))

	var paidUntil time.Time // when the rate will have allowed all that has been read
	c.PaceReads(func(n int) time.Duration {
		if earliest := time.Now().Add(-burst); paidUntil.Before(earliest) {
			paidUntil = earliest
		}
		paidUntil = paidUntil.Add(time.Duration(n) * time.Second / time.Duration(rate))
		return time.Until(paidUntil)
	})
}

// logged adds a line in the log for a client that fails. Its error says why, also
// if it was the server's side that failed first.
func logged(h reactor.Handler) reactor.Handler {
	passOn := h.OnClose
	h.OnClose = func(c *reactor.Conn, err error) {
		if passOn(c, err); err != nil {
			log.Printf("%v: %v", c.RemoteAddr(), err)
		}
	}
	return h
}

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	context.AfterFunc(ctx, stop) // so that a second signal kills
	if err := run(ctx, os.Args[1:], os.Stdout); err != nil {
		fmt.Fprintln(os.Stderr, "proxy:", err)
		os.Exit(1)
	}
}

func run(ctx context.Context, args []string, stdout io.Writer) error {
	flags := flag.NewFlagSet("proxy", flag.ContinueOnError)
	addr := flags.String("addr", "127.0.0.1:7002", "listen on `HOST:PORT`; port 0 picks a free one")
	to := flags.String("to", "", "relay to `HOST:PORT` (required)")
	rate := flags.Int64("rate", 0, "limit each direction of a connection to `BYTES` a second; 0 is no limit")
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
	case *rate < 0:
		return errors.New("-rate must not be negative; try -h")
	case *to == "":
		return errors.New("-to is required; try -h")
	}
	_, toPort, _ := net.SplitHostPort(*to)
	if n, err := net.LookupPort("tcp", toPort); err != nil || n == 0 {
		return fmt.Errorf("-to %q is not HOST:PORT", *to)
	}

	r, err := reactor.New()
	if err != nil {
		return err
	}
	defer r.Close()
	a, err := r.Listen("tcp", *addr, proxyTo(*to, *rate))
	if err != nil {
		return err
	}
	if *to == a.Addr().String() {
		return errors.New("-to is the proxy's own address")
	}
	host, port, _ := net.SplitHostPort(a.Addr().String())
	fmt.Fprintln(stdout, "proxy: listening on", a.Addr())
	fmt.Fprintf(stdout, "try, to reach %s: nc %s %s\n", *to, host, port)

	select {
	case <-ctx.Done():
	case <-r.Done():
		return r.Err()
	}
	fmt.Fprintf(stdout, "stopping within %v; signal again to kill\n", grace)
	ctx, cancel := context.WithTimeout(context.Background(), grace)
	defer cancel()
	// During Drain, a client that was only just accepted can still reach the server.
	if err := cmp.Or(r.Drain(ctx), r.Shutdown(ctx)); err != nil {
		return fmt.Errorf("connections were cut short: %w", err)
	}
	return nil
}
