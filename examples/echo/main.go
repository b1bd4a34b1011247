// Echo sends back whatever it receives, over TCP or TLS.
//
//	go run ./examples/echo
//	nc 127.0.0.1 7000
//
// The server is the function echo; the rest is flags and signals. Slow readers,
// half-close and delivering the last bytes at shutdown need no code.
package main

import (
	"context"
	"crypto/tls"
	"errors"
	"flag"
	"fmt"
	"io"
	"net"
	"os"
	"os/signal"
	"runtime"
	"syscall"
	"time"

	"github.com/reactor/reactor"
)

const usage = `Usage: echo [-addr HOST:PORT] [-loops N] [-cert FILE -key FILE]

Echo sends back whatever it receives, until SIGINT or SIGTERM.

`

const grace = 10 * time.Second // for output to be delivered at shutdown

func echo(*reactor.Conn) reactor.Handler {
	return reactor.Handler{OnData: func(c *reactor.Conn, in *reactor.Buffer) error {
		_, err := in.WriteTo(c)
		return err
	}}
}

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	context.AfterFunc(ctx, stop) // so that a second signal kills
	if err := run(ctx, os.Args[1:], os.Stdout); err != nil {
		fmt.Fprintln(os.Stderr, "echo:", err)
		os.Exit(1)
	}
}

func run(ctx context.Context, args []string, stdout io.Writer) error {
	flags := flag.NewFlagSet("echo", flag.ContinueOnError)
	addr := flags.String("addr", "127.0.0.1:7000", "listen on `HOST:PORT`; port 0 picks a free one")
	loops := flags.Int("loops", runtime.GOMAXPROCS(0), "serve on `N` loops; with 0, on the one that accepts")
	cert := flags.String("cert", "", "speak TLS, with the certificate chain in this PEM `FILE`")
	key := flags.String("key", "", "the PEM `FILE` with the certificate's private key")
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
	case (*cert == "") != (*key == ""):
		return errors.New("-cert and -key go together")
	}

	var opts []reactor.SocketOption
	if *cert != "" {
		pair, err := tls.LoadX509KeyPair(*cert, *key)
		if err != nil {
			return fmt.Errorf("loading -cert and -key: %w", err)
		}
		opts = append(opts, reactor.WithTLS(&tls.Config{Certificates: []tls.Certificate{pair}}))
	}
	r, err := reactor.New(reactor.WithLoops(*loops))
	if err != nil {
		return err
	}
	defer r.Close()
	a, err := r.Listen("tcp", *addr, echo, opts...)
	if err != nil {
		return err
	}
	fmt.Fprintln(stdout, "echo: listening on", a.Addr())
	if *cert != "" {
		fmt.Fprintln(stdout, "try: openssl s_client -quiet -connect", a.Addr())
	} else {
		host, port, _ := net.SplitHostPort(a.Addr().String())
		fmt.Fprintln(stdout, "try: nc", host, port)
	}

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
