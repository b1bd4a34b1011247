package main

// This file is the tokens with which clients log in.

import (
	"errors"
	"slices"
	"time"

	"github.com/centrifugal/centrifuge"
	"github.com/golang-jwt/jwt/v5"
)

// claims are what a token says.
type claims struct {
	jwt.RegisteredClaims
	Channels []string `json:"channels,omitempty"` // that the user may read, beside the public ones
}

// checkToken returns a token's claims. Its error makes an SDK fetch a new token if
// this one has only expired, and give up otherwise.
func (r *rules) checkToken(token string) (*claims, error) {
	var c claims
	_, err := jwt.ParseWithClaims(token, &c, func(*jwt.Token) (any, error) { return r.secret, nil },
		jwt.WithValidMethods([]string{jwt.SigningMethodHS256.Alg()}), jwt.WithExpirationRequired())
	switch {
	case len(c.Audience) > 0 && (r.audience == "" || !slices.Contains(c.Audience, r.audience)):
		return nil, centrifuge.DisconnectInvalidToken // It is for another service that has the same secret.
	case errors.Is(err, jwt.ErrTokenExpired):
		return nil, centrifuge.ErrorTokenExpired
	case err != nil || c.Subject == "":
		return nil, centrifuge.DisconnectInvalidToken
	}
	return &c, nil
}

// newToken makes a token as an application's backend would, once the user has logged in.
func newToken(secret []byte, user string, life time.Duration, channels ...string) (string, error) {
	c := claims{jwt.RegisteredClaims{Subject: user, ExpiresAt: jwt.NewNumericDate(time.Now().Add(life))}, channels}
	return jwt.NewWithClaims(jwt.SigningMethodHS256, c).SignedString(secret)
}
