// This is a server around the topic of docs/broadcast.md, with which the test compiles it.
package main

import (
	"fmt"
	"log"
	"net"
	"net/http"
	"sync"
	"sync/atomic"
	"time"

	"github.com/reactor/reactor"
)

var (
	news       topic
	subscriber atomic.Pointer[reactor.Conn]
	outage     sync.Mutex // keeps the subscriber away, so that it is sure to miss messages
	publishing sync.Mutex
	published  int
)

func main() {
	loops, err := reactor.New()
	check(err)
	http.HandleFunc("GET /{$}", func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, "<!doctype html>") })
	http.HandleFunc("GET /events", func(w http.ResponseWriter, r *http.Request) {
		outage.Lock()
		outage.Unlock()
		fmt.Printf("%s after %q\n", r.Proto, r.Header.Get("Last-Event-ID"))
		check(loops.NextLoop().ServeEvents(w, r, func(c *reactor.Conn) reactor.Handler {
			subscriber.Store(c)
			c.Write([]byte("retry: 10\n\n"))
			check(news.resume(c, r.Header.Get("Last-Event-ID")))
			return reactor.Handler{}
		}))
	})
	http.HandleFunc("POST /publish", publishHundred)
	ln, err := net.Listen("tcp", "127.0.0.1:0")
	check(err)
	plain, err := net.Listen("tcp", "127.0.0.1:0")
	check(err)
	fmt.Printf("listening on http://%v/ https://%v/\n", plain.Addr(), ln.Addr())
	go func() { check(http.Serve(plain, nil)) }()
	check(http.ServeTLS(reactor.Adoptable(ln), nil, "cert.pem", "key.pem"))
}

// publishHundred ends the stream after ten messages, if it is asked to. The last eighty are
// spread out, so that the subscriber tends to come back among them.
func publishHundred(_ http.ResponseWriter, r *http.Request) {
	publishing.Lock()
	defer publishing.Unlock()
	publish(10, 0)
	outage.Lock()
	switch r.FormValue("end") {
	case "abort":
		subscriber.Load().Abort(nil)
	case "close":
		subscriber.Load().Close()
	}
	publish(10, 0)
	outage.Unlock()
	publish(80, time.Millisecond)
}

func publish(n int, pause time.Duration) {
	for range n {
		check(news.publish(fmt.Sprint("message ", published)))
		published++
		time.Sleep(pause)
	}
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
