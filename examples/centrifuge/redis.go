package main

// This file connects a node to Redis.

import (
	"cmp"
	"errors"
	"fmt"
	"net/url"
	"strconv"
	"strings"

	"github.com/centrifugal/centrifuge"
)

// reservedPrefix is how centrifuge names a channel's position in Redis. The history of the
// channel "meta.news" would have the same key as the position of "news", and break that channel.
const reservedPrefix = "meta."

// errRedisAddress stands for any parser's error, since those quote the address and its password.
var errRedisAddress = errors.New("want HOST:PORT or redis[s]://[USER:PASSWORD@]HOST:PORT[/DATABASE][?OPTIONS], with the password and any other @ percent-encoded")

// parseRedis takes HOST:PORT, or a URL such as rediss://user:password@host:6379/2.
func parseRedis(address string) (config centrifuge.RedisShardConfig, _ error) {
	hasScheme := strings.Contains(address, "://")
	if !hasScheme {
		address = "redis://" + address
	}
	// A password with a bare /, ? or # ends the host early, and a part of it could pass for an address.
	_, rest, _ := strings.Cut(address, "://")
	if end := strings.IndexAny(rest, "/?#"); end >= 0 && strings.Contains(rest[end:], "@") {
		return config, errRedisAddress
	}
	u, err := url.Parse(address)
	if err != nil || !hasScheme && u.Port() == "" {
		return config, errRedisAddress
	}
	database := u.Query().Get("db")
	if u.Scheme != "unix" {
		database, u.Path = cmp.Or(database, strings.Trim(u.Path, "/")), ""
	}
	if config.DB, err = strconv.Atoi(cmp.Or(database, "0")); err != nil || config.DB < 0 {
		return config, errRedisAddress
	}
	config.Address = u.String()
	return config, nil
}

// prefixFor keeps deployments apart by their database numbers, which pub/sub itself ignores.
func prefixFor(database int) string {
	if database == 0 {
		return "centrifuge"
	}
	return fmt.Sprint("centrifuge-", database)
}

func useRedis(node *centrifuge.Node, address string) error {
	config, err := parseRedis(address)
	if err != nil {
		return err
	}
	shard, err := centrifuge.NewRedisShard(node, config)
	if err != nil {
		return err
	}
	shards, prefix := []*centrifuge.RedisShard{shard}, prefixFor(config.DB)
	broker, err := centrifuge.NewRedisBroker(node, centrifuge.RedisBrokerConfig{Shards: shards, Prefix: prefix})
	if err != nil {
		return err
	}
	presence, err := centrifuge.NewRedisPresenceManager(node, centrifuge.RedisPresenceManagerConfig{Shards: shards, Prefix: prefix})
	if err != nil {
		return err
	}
	node.SetBroker(broker)
	node.SetPresenceManager(presence)
	return nil
}
