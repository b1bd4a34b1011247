package main

import (
	"expvar"
	"net/http"
	_ "net/http/pprof" // It adds itself to http.DefaultServeMux, as expvar does.
	"runtime"
)

// vars is "push" in /debug/vars.
var vars = expvar.NewMap("push")

// debugRoutes are for operators alone. They show the command line, and so any token.
func (s *server) debugRoutes() http.Handler {
	vars.Set("reactor", expvar.Func(func() any { return s.loops.Stats() }))
	vars.Set("topics", expvar.Func(func() any { return s.hub.count() }))
	vars.Set("goroutines", expvar.Func(func() any { return runtime.NumGoroutine() }))
	return http.DefaultServeMux
}
