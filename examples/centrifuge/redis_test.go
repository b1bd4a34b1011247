//go:build unix

package main

import (
	"context"
	"errors"
	"io"
	"strings"
	"testing"
)

func TestABadCommandLineDoesNotShowASecret(t *testing.T) {
	addr, _ := startRedis(t, "--requirepass", "sword/@#fish")
	ctx, cancel := context.WithCancel(t.Context())
	cancel() // so that run returns even if it sees nothing wrong
	for _, args := range []string{
		"-redis redis://:sword/fish@ADDR", "-redis :sword/fish@ADDR", "-redis redis://:sword%fish@ADDR",
		"-redis redis://:sword?fish@ADDR", "-redis redis://:sword#fish@ADDR", "-redis redis://:swordfish",
		"-redis redis://:swordfish@ADDR:x", "-redis redis://:swordfish@ADDR/x", "-redis sword://fish@ADDR",
		"-redis redis://ADDR/0&password=swordfish", "-redis redis://:swordfish@ADDR", "-redis redis://:swordfish@ADDR?io_timeout=x",
		// In these, the start of the password passes for a port or a host.
		"-redis redis://ADDR/swordfish@ADDR", "-redis redis://ADDR?swordfish@ADDR", "-redis redis://:sword@ADDR#fish@ADDR",
		"redis://:swordfish@ADDR", "-api-key sword fish", "-origins -api-key=swordfish",
	} {
		err := run(ctx, strings.Fields("-addr 127.0.0.1:0 "+strings.ReplaceAll(args, "ADDR", addr)), io.Discard)
		if err == nil {
			t.Errorf("%s: got no error", args)
		}
		for ; err != nil; err = errors.Unwrap(err) {
			if text := strings.ReplaceAll(err.Error(), "password", ""); strings.Contains(text, "sword") || strings.Contains(text, "fish") {
				t.Errorf("%s: the error shows the secret: %v", args, err)
			}
		}
	}
	spawn(t, "-redis", "redis://:sword%2F%40%23fish@"+addr).publish("news", `"percent-encoded, it works"`)
}

func TestDeploymentsOnDifferentDatabasesAreApart(t *testing.T) {
	addr, _ := startRedis(t)
	type deployment struct {
		client    *rawClient
		publisher *instance
	}
	all := map[string]deployment{}
	for name, urls := range map[string][2]string{
		"zero": {addr, "redis://" + addr + "/0"},
		"one":  {"redis://" + addr + "/1", "redis://" + addr + "/01"},
		"two":  {"redis://" + addr + "/2", "redis://" + addr + "?db=2"},
	} {
		all[name] = deployment{spawn(t, "-redis", urls[0]).login(name, "news"), spawn(t, "-redis", urls[1])}
	}
	for _, round := range []string{"first ", "second "} {
		for name, d := range all {
			d.publisher.publish("news", `"`+round+name+`"`)
		}
		for name, d := range all {
			d.client.expect(round + name)
		}
	}
	for _, d := range all {
		d.client.call("presence_stats", `{"channel":"news"}`)
		d.client.expect(`"num_clients":1,`)
	}
}
