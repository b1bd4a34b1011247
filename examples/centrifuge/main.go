// Centrifuge is a realtime server with login, many channels on one socket, presence, and
// recovery after a reconnect.
//
//	go run -C examples/centrifuge .
//
// The protocol and the client SDKs are those of github.com/centrifugal/centrifuge. The
// connections live on reactor's loops (transport.go). The application consists of the rules for
// clients (node.go), their tokens (token.go), and an HTTP route for publishing (api.go).
package main

import (
	"cmp"
	"context"
	"crypto/rand"
	"crypto/tls"
	"errors"
	"flag"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"os"
	"os/signal"
	"strings"
	"syscall"
	"time"
)

const usage = `Usage: centrifuge [flags]

Centrifuge serves the clients of github.com/centrifugal/centrifuge until SIGINT or
SIGTERM. It then closes them over 5 seconds, with a code that makes them reconnect.

  GET  /connection/websocket  is for clients, in JSON or Protobuf. They log in with a
                              JWT, may read the channels that -public or the JWT's
                              claim "channels" names, and may not publish
  POST /api/publish           takes {"channel": NAME, "data": JSON}, and the header
                              X-API-Key

`

const grace, requestGrace = 15 * time.Second, 2 * time.Second

// minSecret is the size of HS256's hash, in bytes. Any user can test guesses at the secret against
// a token of their own.
const minSecret = 32

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	context.AfterFunc(ctx, stop) // so that a second signal kills
	if err := run(ctx, os.Args[1:], os.Stdout); err != nil && err != flag.ErrHelp {
		fmt.Fprintln(os.Stderr, "centrifuge:", err)
		os.Exit(1)
	}
}

type settings struct{ addr, cert, key, origins, redis, secret, audience, public, apiKey string }

func parse(args []string, stdout io.Writer) (s settings, err error) {
	flags := flag.NewFlagSet("centrifuge", flag.ContinueOnError)
	flags.StringVar(&s.addr, "addr", "127.0.0.1:7005", "listen on `HOST:PORT`; port 0 picks a free one")
	flags.StringVar(&s.cert, "cert", "", "serve HTTPS and wss with the certificate in `FILE`, which may be renewed meanwhile")
	flags.StringVar(&s.key, "key", "", "the certificate's private key is in `FILE`")
	flags.StringVar(&s.origins, "origins", "", "also let in pages from this `LIST` with commas, such as https://app.example, https://*.app.example or *")
	flags.StringVar(&s.redis, "redis", "", "share channels, history and presence through the Redis at `HOST:PORT`, or at a redis:// URL; by default $CENTRIFUGE_REDIS")
	flags.StringVar(&s.secret, "secret", "", "check clients' JWTs (HS256, with sub and exp) with `SECRET`, of 32 bytes or more; by default $CENTRIFUGE_SECRET, or a random one")
	flags.StringVar(&s.audience, "audience", "", "accept JWTs whose aud has `NAME`, beside those with no aud")
	flags.StringVar(&s.public, "public", "news", "let every user read the channels in this `LIST` with commas, or all with *")
	flags.StringVar(&s.apiKey, "api-key", "", "make /api/publish require `KEY`; by default $CENTRIFUGE_API_KEY, or a random one")
	flags.SetOutput(io.Discard) // main reports errors
	if err := checkValues(flags, args); err != nil {
		return s, err
	}
	err = flags.Parse(args)
	// These are not the flags' defaults, which -h would print.
	s.redis = cmp.Or(s.redis, os.Getenv("CENTRIFUGE_REDIS"))
	s.secret = cmp.Or(s.secret, os.Getenv("CENTRIFUGE_SECRET"))
	s.apiKey = cmp.Or(s.apiKey, os.Getenv("CENTRIFUGE_API_KEY"))
	switch {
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
	case s.secret != "" && len(s.secret) < minSecret:
		return s, fmt.Errorf("the secret must have at least %d bytes; make one with: openssl rand -hex 32", minSecret)
	}
	return s, nil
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
		if f := named(args[i-1]); f != nil && !strings.Contains(args[i-1], "=") && named(args[i]) != nil {
			return fmt.Errorf("-%s needs a value; try -h", f.Name)
		}
	}
	return nil
}

// list splits a flag at its commas.
func list(value string) (items []string) {
	for item := range strings.SplitSeq(value, ",") {
		if item = strings.TrimSpace(item); item != "" {
			items = append(items, item)
		}
	}
	return items
}

func run(ctx context.Context, args []string, stdout io.Writer) error {
	set, err := parse(args, stdout)
	if err != nil {
		return err
	}
	secret, apiKey := []byte(cmp.Or(set.secret, rand.Text()+rand.Text())), cmp.Or(set.apiKey, rand.Text())
	var config *tls.Config
	secure := ""
	if set.cert != "" {
		if config, err = newTLSConfig(set.cert, set.key); err != nil {
			return err
		}
		secure = "s"
	}
	rules := &rules{secret: secret, audience: set.audience, public: list(set.public), withRedis: set.redis != ""}
	node, err := newNode(rules, set.redis)
	if err != nil {
		return err
	}
	defer func() {
		ctx, cancel := context.WithTimeout(context.Background(), requestGrace)
		defer cancel()
		node.Shutdown(ctx)
	}()
	ln, err := net.Listen("tcp", set.addr)
	if err != nil {
		return err
	}
	defer ln.Close()
	front, err := newFront(node, ln, config, strings.Fields(strings.ReplaceAll(set.origins, ",", " ")))
	if err != nil {
		return err
	}
	defer front.close()

	mux := http.NewServeMux()
	mux.Handle("GET /connection/websocket", front)
	mux.HandleFunc("POST /api/publish", api{node, rules, apiKey}.publish)
	web := &http.Server{
		Handler: mux, MaxHeaderBytes: 16 << 10,
		ReadHeaderTimeout: 10 * time.Second, ReadTimeout: time.Minute, WriteTimeout: time.Minute,
		HTTP2: &http.HTTP2Config{WriteByteTimeout: time.Minute},
	}
	defer web.Close()
	failed := make(chan error, 1)
	go func() { failed <- web.Serve(front.listener) }()

	addr := front.listener.Addr()
	fmt.Fprintln(stdout, "centrifuge: listening on", addr)
	fmt.Fprintf(stdout, "connect to: ws%s://%s/connection/websocket\n", secure, addr)
	if set.secret == "" { // What the operator chose stays out of the logs.
		token, err := newToken(secret, "demo", 24*time.Hour, "news")
		if err != nil {
			return err
		}
		fmt.Fprintln(stdout, "token, for a day:", token)
	}
	if set.apiKey == "" {
		fmt.Fprintf(stdout, `publish with: curl -H 'X-API-Key: %s' -d '{"channel":"news","data":"hello"}' http%s://%s/api/publish`+"\n", apiKey, secure, addr)
	}

	select {
	case <-ctx.Done():
	case err := <-failed:
		return err
	}
	fmt.Fprintf(stdout, "stopping within %v; signal again to kill\n", grace)
	stop(web, front)
	return nil
}

// stop ends publishing first. Clients go on getting other instances' messages until they are closed.
func stop(web *http.Server, front *front) {
	ctx, cancel := context.WithTimeout(context.Background(), grace-requestGrace) // The node has the rest.
	defer cancel()
	requests, cancelRequests := context.WithTimeout(ctx, requestGrace)
	defer cancelRequests()
	web.Shutdown(requests)
	web.Close()
	if err := front.Shutdown(ctx); err != nil {
		slog.Warn("some clients were not closed in time", "err", err)
	}
}
