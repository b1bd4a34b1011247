package main

// This file is the application's rules: who may connect, and what a client may do.

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"time"

	"github.com/centrifugal/centrifuge"
	"github.com/golang-jwt/jwt/v5"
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
	audience  string // that a token must name, if it names any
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
		HistoryMetaTTL:     24 * time.Hour, // Clients choose channels, and each leaves a record for this long.
	})
	if err != nil {
		return nil, err
	}
	if redisAddress != "" {
		if err := useRedis(node, redisAddress); err != nil {
			return nil, fmt.Errorf("-redis: %w", err)
		}
	}
	node.OnConnecting(func(_ context.Context, e centrifuge.ConnectEvent) (centrifuge.ConnectReply, error) {
		user, err := rules.checkToken(e.Token)
		return centrifuge.ConnectReply{
			Credentials: user, ClientSideRefresh: true,
			WriteDelay: time.Millisecond, WriteWithTimer: true, // so that an idle client needs no goroutine
		}, err
	})
	node.OnConnect(rules.apply)
	return node, node.Run()
}

func (r *rules) apply(client *centrifuge.Client) {
	client.OnRefresh(func(e centrifuge.RefreshEvent, reply centrifuge.RefreshCallback) {
		switch user, err := r.checkToken(e.Token); {
		case err == centrifuge.ErrorTokenExpired:
			reply(centrifuge.RefreshReply{Expired: true}, nil)
		case err != nil || user.UserID != client.UserID():
			reply(centrifuge.RefreshReply{}, centrifuge.DisconnectInvalidToken)
		default:
			reply(centrifuge.RefreshReply{ExpireAt: user.ExpireAt}, nil)
		}
	})
	// To keep users out of some channels, check client.UserID() and e.Channel here.
	client.OnSubscribe(func(e centrifuge.SubscribeEvent, reply centrifuge.SubscribeCallback) {
		if r.reserves(e.Channel) {
			reply(centrifuge.SubscribeReply{}, centrifuge.ErrorUnknownChannel)
			return
		}
		reply(centrifuge.SubscribeReply{Options: centrifuge.SubscribeOptions{EnableRecovery: true, EmitPresence: true}}, nil)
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

// checkToken returns whom a token names. Its error makes an SDK fetch a new token if
// this one has only expired, and give up otherwise.
func (r *rules) checkToken(token string) (*centrifuge.Credentials, error) {
	var claims jwt.RegisteredClaims
	_, err := jwt.ParseWithClaims(token, &claims, func(*jwt.Token) (any, error) { return r.secret, nil },
		jwt.WithValidMethods([]string{jwt.SigningMethodHS256.Alg()}), jwt.WithExpirationRequired())
	switch {
	case len(claims.Audience) > 0 && (r.audience == "" || !slices.Contains(claims.Audience, r.audience)):
		return nil, centrifuge.DisconnectInvalidToken // It is for another service that has the same secret.
	case errors.Is(err, jwt.ErrTokenExpired):
		return nil, centrifuge.ErrorTokenExpired
	case err != nil || claims.Subject == "":
		return nil, centrifuge.DisconnectInvalidToken
	}
	return &centrifuge.Credentials{UserID: claims.Subject, ExpireAt: claims.ExpiresAt.Unix()}, nil
}

// newToken makes a token as an application's backend would, once the user has logged in.
func newToken(secret []byte, user string, life time.Duration) (string, error) {
	claims := jwt.RegisteredClaims{Subject: user, ExpiresAt: jwt.NewNumericDate(time.Now().Add(life))}
	return jwt.NewWithClaims(jwt.SigningMethodHS256, claims).SignedString(secret)
}
