package main

// This file is the application's rules: who may connect, and what a client may do.

import (
	"context"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/centrifugal/centrifuge"
)

// A client can recover the last historySize messages of a channel, unless nothing has
// been published there for historyTTL.
const (
	historySize = 1000
	historyTTL  = 5 * time.Minute
)

// rules are what the operator has set.
type rules struct {
	secret    []byte
	audience  string   // that a token must name, if it names any
	public    []string // channels that every user may read, or "*"
	withRedis bool
}

func (r *rules) reserves(channel string) bool {
	return r.withRedis && strings.HasPrefix(channel, reservedPrefix)
}

// newNode returns a running node. Without a Redis address, it keeps everything in memory.
func newNode(rules *rules, redisAddress string) (*centrifuge.Node, error) {
	node, err := centrifuge.New(centrifuge.Config{
		LogLevel:   centrifuge.LogLevelWarn,
		LogHandler: func(e centrifuge.LogEntry) { slog.Warn(e.Message, "fields", e.Fields) },
		// A whole history is recovered in one reply, and a client whose reply did not fit
		// would be closed at every attempt. The transport is what limits a slow client.
		ClientQueueMaxSize: (historySize + 100) * maxRequest,
		HistoryMetaTTL:     24 * time.Hour, // Each channel leaves a record for this long.
	})
	if err != nil {
		return nil, err
	}
	if redisAddress != "" {
		if err := useRedis(node, redisAddress); err != nil {
			return nil, fmt.Errorf("-redis: %w", err)
		}
	}
	node.OnConnecting(rules.login)
	node.OnConnect(rules.apply)
	return node, node.Run()
}

// A grant is the channels that a client's latest token names. The client's context holds it.
type grant struct{ channels atomic.Pointer[[]string] }

type grantKey struct{}

func (g *grant) set(channels []string) { g.channels.Store(&channels) }

func (r *rules) mayRead(g *grant, channel string) bool {
	return slices.Contains(r.public, "*") || slices.Contains(r.public, channel) || slices.Contains(*g.channels.Load(), channel)
}

func (r *rules) login(ctx context.Context, e centrifuge.ConnectEvent) (centrifuge.ConnectReply, error) {
	token, err := r.checkToken(e.Token)
	if err != nil {
		return centrifuge.ConnectReply{}, err
	}
	g := new(grant)
	g.set(token.Channels)
	return centrifuge.ConnectReply{
		Context:     context.WithValue(ctx, grantKey{}, g),
		Credentials: &centrifuge.Credentials{UserID: token.Subject, ExpireAt: token.ExpiresAt.Unix()}, ClientSideRefresh: true,
		WriteDelay: time.Millisecond, WriteWithTimer: true, // so that an idle client needs no goroutine
	}, nil
}

// apply sets what a client that has logged in may do.
func (r *rules) apply(client *centrifuge.Client) {
	g := client.Context().Value(grantKey{}).(*grant)
	client.OnRefresh(func(e centrifuge.RefreshEvent, reply centrifuge.RefreshCallback) {
		switch token, err := r.checkToken(e.Token); {
		case err == centrifuge.ErrorTokenExpired:
			reply(centrifuge.RefreshReply{Expired: true}, nil)
		case err != nil || token.Subject != client.UserID():
			reply(centrifuge.RefreshReply{}, centrifuge.DisconnectInvalidToken)
		default:
			g.set(token.Channels)
			for _, channel := range client.Channels() {
				if !r.mayRead(g, channel) {
					client.Unsubscribe(channel)
				}
			}
			reply(centrifuge.RefreshReply{ExpireAt: token.ExpiresAt.Unix()}, nil)
		}
	})
	client.OnSubscribe(func(e centrifuge.SubscribeEvent, reply centrifuge.SubscribeCallback) {
		switch {
		case !r.mayRead(g, e.Channel):
			reply(centrifuge.SubscribeReply{}, centrifuge.ErrorPermissionDenied)
		case r.reserves(e.Channel):
			reply(centrifuge.SubscribeReply{}, centrifuge.ErrorUnknownChannel)
		default:
			reply(centrifuge.SubscribeReply{Options: centrifuge.SubscribeOptions{EnableRecovery: true, EmitPresence: true}}, nil)
		}
	})
	client.OnPublish(func(_ centrifuge.PublishEvent, reply centrifuge.PublishCallback) {
		reply(centrifuge.PublishReply{}, centrifuge.ErrorPermissionDenied)
	})
	client.OnPresence(func(e centrifuge.PresenceEvent, reply centrifuge.PresenceCallback) {
		reply(centrifuge.PresenceReply{}, mustBeSubscribed(client, e.Channel))
	})
	client.OnPresenceStats(func(e centrifuge.PresenceStatsEvent, reply centrifuge.PresenceStatsCallback) {
		reply(centrifuge.PresenceStatsReply{}, mustBeSubscribed(client, e.Channel))
	})
	client.OnHistory(func(e centrifuge.HistoryEvent, reply centrifuge.HistoryCallback) {
		reply(centrifuge.HistoryReply{}, mustBeSubscribed(client, e.Channel))
	})
}

func mustBeSubscribed(client *centrifuge.Client, channel string) error {
	if !client.IsSubscribed(channel) {
		return centrifuge.ErrorPermissionDenied
	}
	return nil
}
