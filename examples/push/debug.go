package main

import (
	"encoding/json"
	"net/http"
	"net/http/pprof"
	"runtime"
)

// debugRoutes are for operators. They are not http.DefaultServeMux, where expvar and pprof
// would serve the command line, with any secret in it.
func (s *server) debugRoutes() http.Handler {
	mux := http.NewServeMux()
	mux.HandleFunc("/debug/vars", s.vars)
	mux.HandleFunc("/debug/pprof/", pprof.Index)
	mux.HandleFunc("/debug/pprof/profile", pprof.Profile)
	mux.HandleFunc("/debug/pprof/symbol", pprof.Symbol)
	mux.HandleFunc("/debug/pprof/trace", pprof.Trace)
	return mux
}

// vars gives the server's figures in expvar's format.
func (s *server) vars(w http.ResponseWriter, _ *http.Request) {
	var memory runtime.MemStats
	runtime.ReadMemStats(&memory)
	w.Header().Set("Content-Type", "application/json; charset=utf-8")
	json.NewEncoder(w).Encode(map[string]any{
		"memstats": &memory,
		"push":     map[string]any{"reactor": s.loops.Stats(), "topics": s.hub.count(), "goroutines": runtime.NumGoroutine()},
	})
}
