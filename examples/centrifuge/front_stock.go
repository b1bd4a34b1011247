//go:build stock

package main

// With the tag stock, the same application runs on centrifuge's own WebSocket handler
// and package net. The benchmark compares the two builds.

import (
	"context"
	"crypto/tls"
	"errors"
	"net"
	"os"

	"github.com/centrifugal/centrifuge"
)

type front struct {
	*centrifuge.WebsocketHandler
	listener net.Listener
}

func newFront(node *centrifuge.Node, ln net.Listener, config *tls.Config, origins []string) (*front, error) {
	if len(origins) > 0 {
		return nil, errors.New("-origins does not work with the tag stock")
	}
	if config != nil {
		ln = tls.NewListener(ln, config)
	}
	var settings centrifuge.WebsocketConfig
	if os.Getenv("STOCK_TUNED") != "" { // These give the least memory for an idle client.
		settings = centrifuge.WebsocketConfig{ReadBufferSize: 512, UseWriteBufferPool: true, ProcessCommandsOffReadLoop: true}
	}
	return &front{centrifuge.NewWebsocketHandler(node, settings), ln}, nil
}

// Shutdown leaves the clients to the node, which closes them all at once.
func (*front) Shutdown(context.Context) error { return nil }

func (*front) close() {}
