package main

// This file gives /events and /publish the rule for origins that reactor.WithOrigins gives /ws.

import (
	"cmp"
	"net/http"
	"net/url"
	"slices"
	"strings"
)

// forOrigins refuses the pages that may not use the server, and lets the others read its answer.
func (s *server) forOrigins(next http.HandlerFunc) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Vary", "Origin")
		if !allowsOrigin(s.origins, r) {
			http.Error(w, "the Origin is another site", http.StatusForbidden)
			return
		}
		if page := r.Header.Get("Origin"); page != "" {
			w.Header().Set("Access-Control-Allow-Origin", page)
		}
		next(w, r)
	}
}

// preflight answers a browser that asks whether another site's page may set headers.
func preflight(w http.ResponseWriter, _ *http.Request) {
	w.Header().Set("Access-Control-Allow-Headers", "Authorization, Content-Type")
	w.Header().Set("Access-Control-Max-Age", "600")
	w.WriteHeader(http.StatusNoContent)
}

// allowsOrigin keeps the pages of other sites out, unless patterns names them.
func allowsOrigin(patterns []string, r *http.Request) bool {
	lines := r.Header.Values("Origin")
	if len(lines) == 0 || slices.Contains(patterns, "*") {
		return true // Only browsers send an Origin.
	}
	page := parseOrigin(lines[0])
	if page == (origin{}) || len(lines) > 1 {
		return false
	}
	// A plain request may be from an https page, through a proxy that has ended its TLS.
	if page == parseOrigin("https://"+r.Host) || r.TLS == nil && page == parseOrigin("http://"+r.Host) {
		return true
	}
	return slices.ContainsFunc(patterns, func(pattern string) bool { return parseOrigin(pattern).covers(page) })
}

// An origin is a site, spelt in one way.
type origin struct{ scheme, host, port string }

// parseOrigin returns the zero origin for text that is anything but a site.
func parseOrigin(text string) origin {
	u, err := url.Parse(text)
	if err != nil || u.Scheme == "" || u.Hostname() == "" || u.User != nil || u.RequestURI() != "/" || u.Fragment != "" {
		return origin{}
	}
	host := strings.ToLower(u.Hostname())
	switch u.Scheme {
	case "http", "ws":
		return origin{"http", host, cmp.Or(u.Port(), "80")}
	case "https", "wss":
		return origin{"https", host, cmp.Or(u.Port(), "443")}
	}
	return origin{u.Scheme, host, u.Port()}
}

// covers reports whether page is o, or a subdomain at any depth if o's host begins with "*.".
func (o origin) covers(page origin) bool {
	if strings.HasPrefix(o.host, "*.") {
		if subdomain, ok := strings.CutSuffix(page.host, o.host[1:]); ok && subdomain != "" {
			page.host = o.host
		}
	}
	return page == o
}
