//go:build unix

package main

import "testing"

const denied = `"code":103`

// mayRead checks each way of reading a channel.
func (c *rawClient) mayRead(channel string, allowed bool) {
	c.t.Helper()
	for _, method := range []string{"subscribe", "history", "presence", "presence_stats"} {
		if c.call(method, `{"channel":%q}`, channel); allowed {
			c.expect(`"` + method + `":`)
		} else {
			c.expect(denied)
		}
	}
}

func TestAUserReadsOnlyPublicChannelsAndThoseInItsToken(t *testing.T) {
	eachBroker(t, func(t *testing.T, flags []string) {
		s := spawn(t, flags...)
		ann, eve := s.connect(tokenWith("channels", []string{"user:ann", "*"})), s.login("eve")
		for channel, allowed := range map[string]bool{"user:ann": true, "news": true, "user:eve": false, "user:an": false} {
			ann.mayRead(channel, allowed)
		}
		for channel, allowed := range map[string]bool{"user:ann": false, "news": true, "News": false, "news,": false, "*": false} {
			eve.mayRead(channel, allowed)
		}
		s.publish("user:ann", `"private"`)
		ann.expect("private")
		s.publish("news", `"public"`)
		ann.expect("public")
		eve.expect("public")
	})
}

func TestThePublicChannelsAreAList(t *testing.T) {
	for list, channels := range map[string]map[string]bool{
		"a, b c,": {"a": true, "b c": true, "b": false, "news": false},
		"*":       {"a": true, "news": true},
		"":        {"a": false, "news": false},
	} {
		c := spawn(t, "-public", list).login("eve")
		for channel, allowed := range channels {
			c.mayRead(channel, allowed)
		}
	}
}

func TestARefreshedTokenGrantsAndRevokesChannels(t *testing.T) {
	eachBroker(t, func(t *testing.T, flags []string) {
		s := spawn(t, flags...)
		c := s.connect(tokenWith("channels", []string{"kept", "revoked"}))
		for _, channel := range []string{"kept", "revoked", "news"} {
			c.mayRead(channel, true)
		}
		c.mayRead("granted", false)
		c.call("refresh", `{"token":%q}`, tokenWith("channels", []string{"kept", "granted"}))
		c.expect(`"channel":"revoked","unsubscribe":{"code":2000`)
		c.expect(`"refresh":`)
		c.mayRead("revoked", false)
		c.mayRead("granted", true)
		s.publish("revoked", `"secret"`)
		for _, channel := range []string{"kept", "granted", "news"} {
			s.publish(channel, "1")
			c.expect(`"channel":"` + channel + `"`)
		}
	})
}
