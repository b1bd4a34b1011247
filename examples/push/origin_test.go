//go:build unix

package main

import (
	"net/http"
	"strings"
	"testing"
)

// expectOrigins checks that /ws, /events and /publish all let in just the origins that are marked.
// In an origin, OWN stands for the server's address, and a space begins a second header line.
func expectOrigins(t *testing.T, s *instance, origins map[string]bool) {
	t.Helper()
	client := &http.Client{Timeout: patience, Transport: &http.Transport{TLSClientConfig: s.tls}} // It speaks HTTP/1.1.
	defer client.CloseIdleConnections()
	for origin, allowed := range origins {
		status := func(method, path string, headers ...string) int {
			request := must(http.NewRequest(method, s.url+path+"?topic=a", nil))
			request.Header = header(headers)
			request.Header["Origin"] = strings.Split(strings.ReplaceAll(origin, "OWN", s.addr), " ")
			response := must(client.Do(request))
			response.Body.Close()
			if cors, want := response.Header.Get("Access-Control-Allow-Origin"), request.Header.Get("Origin"); path != "/ws" && (allowed && cors != want || !allowed && cors != "") {
				t.Errorf("Origin %q, allowed %v: %s %s gave Access-Control-Allow-Origin %q", origin, allowed, method, path, cors)
			}
			return response.StatusCode
		}
		got := [...]int{status("GET", "/ws", upgrade...), status("GET", "/events"), status("POST", "/publish"), status("OPTIONS", "/events"), status("OPTIONS", "/publish")}
		want := [...]int{403, 403, 403, 403, 403}
		if allowed {
			want = [...]int{101, 200, 204, 204, 204}
		}
		if got != want {
			t.Errorf("Origin %q: /ws, /events, /publish and two preflights gave %v, want %v", origin, got, want)
		}
	}
}

func TestAllRoutesGiveOneAnswerToAnOrigin(t *testing.T) {
	eachScheme(t, func(t *testing.T, flags []string) {
		list := "HTTPS://Upper.Test,https://port.test:443,https://slash.test/,ws://plain.test,https://[::1]:8443,app://local"
		expectOrigins(t, start(t, append(flags, "-origins", list)...), map[string]bool{
			"https://upper.test": true, "https://port.test": true, "https://slash.test": true, "http://plain.test": true,
			"https://UPPER.test:443/": true, "wss://port.test": true, "http://plain.test:80": true,
			"https://[::1]:8443": true, "app://local": true,
			"http://upper.test": false, "https://port.test:444": false, "https://a.port.test": false, "https://[::1]": false,
			"https://slash.test/path": false, "https://user@slash.test": false, "https://slash.test?q": false, "https://slash.test#f": false,
			"https://OWN": true, "wss://OWN": true, "http://OWN": flags == nil,
			"ftp://OWN": false, "//OWN": false, "https://OWN/path": false, "https://user@OWN": false,
			"": false, "null": false, "*": false, "https://port.test https://other.test": false,
		})
	})
	expectOrigins(t, start(t, "-origins", "*"), map[string]bool{"https://a.test": true, "null": true, "": true, "a b": true})
}

func TestAllRoutesGiveOneAnswerToASubdomain(t *testing.T) {
	expectOrigins(t, start(t, "-origins", "https://*.Example.test:443/,http://*.port.test:8080"), map[string]bool{
		"https://a.example.test": true, "https://a.b.EXAMPLE.test:443": true, "wss://a.example.test": true, "http://a.port.test:8080": true,
		"https://example.test": false, "https://.example.test": false, "https://badexample.test": false, "https://a.example.test.other.test": false,
		"http://a.example.test": false, "https://a.example.test:444": false, "http://a.port.test": false, "https://other.test/.example.test": false,
	})
}
