// Command netevents is a hub of event streams on net/http alone, with a channel for each client.
//
// It encodes an event once, flushes only when a client's channel is empty, and sends no chunks.
// It has no heartbeat and no write deadline, which would each cost a timer.
package main

import (
	"bytes"
	"io"
	"log"
	"net/http"

	"github.com/reactor/reactor/bench/internal/serve"
)

var clients serve.Members[chan []byte]

func main() {
	serve.Init(serve.Events)
	serve.HTTP(func(w http.ResponseWriter, r *http.Request) {
		if r.Method == http.MethodPost {
			publish(serve.Must(io.ReadAll(r.Body)))
		} else {
			stream(w, r)
		}
	})
}

func publish(text []byte) {
	var event []byte
	for line := range bytes.SplitSeq(text, []byte("\n")) {
		event = append(append(append(event, "data: "...), line...), '\n')
	}
	event = append(event, '\n')
	for _, client := range clients.All() {
		select {
		case client <- event:
		default: // A real hub would drop this client.
			log.Fatal("a client has fallen behind")
		}
	}
}

func stream(w http.ResponseWriter, r *http.Request) {
	events, flusher, left := make(chan []byte, 16), w.(http.Flusher), r.Context().Done()
	clients.Add(events)
	w.Header().Set("Content-Type", "text/event-stream")
	w.Header().Set("Cache-Control", "no-cache")
	if r.ProtoMajor == 1 {
		w.Header().Set("Transfer-Encoding", "identity")
	}
	for {
		if len(events) == 0 {
			flusher.Flush()
		}
		select {
		case event := <-events:
			w.Write(event)
		case <-left:
			return
		}
	}
}
