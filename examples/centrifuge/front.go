//go:build !stock

package main

import (
	"crypto/tls"
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"time"

	"github.com/centrifugal/centrifuge"
	"github.com/reactor/reactor"
)

// A front is the part of the server that holds connections.
type front struct {
	*LoopHandler
	listener net.Listener
}

// newFront takes ln over. config is nil without TLS.
func newFront(node *centrifuge.Node, ln net.Listener, config *tls.Config, origins []string) (_ *front, err error) {
	loops, err := reactor.New(reactor.WithStallWarning(time.Second))
	if err != nil {
		return nil, err
	}
	defer func() {
		if err != nil {
			loops.Close()
		}
	}()
	f := &front{LoopHandler: NewLoopHandler(node, loops, reactor.WithOrigins(origins...))}

	// Upgrade checks its options before the request, so a trial finds a bad origin now.
	trial := httptest.NewRecorder()
	if _, err := loops.NextLoop().Upgrade(trial, new(http.Request), new(transport).setup, f.options...); trial.Code == http.StatusInternalServerError {
		return nil, fmt.Errorf("-origins: %w", err)
	}
	var options []reactor.SocketOption
	if config != nil {
		options = append(options, reactor.WithTLS(config))
	}
	f.listener, err = loops.Listener(ln, options...)
	return f, err
}

func (f *front) close() { f.loops.Close() }
