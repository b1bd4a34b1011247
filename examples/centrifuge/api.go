package main

import (
	"bytes"
	"crypto/sha256"
	"crypto/subtle"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"unicode/utf8"

	"github.com/centrifugal/centrifuge"
)

const (
	maxRequest = 256 << 10 // bytes
	maxChannel = 255       // bytes, the most that centrifuge lets a client subscribe to
)

// An api is the route by which the application's backend publishes.
type api struct {
	node  *centrifuge.Node
	rules *rules
	key   string
}

type publishRequest struct {
	Channel        string          `json:"channel"`
	Data           json.RawMessage `json:"data"`
	IdempotencyKey string          `json:"idempotency_key"` // Requests with the same one publish once.
}

func (a api) publish(w http.ResponseWriter, r *http.Request) {
	if subtle.ConstantTimeCompare([]byte(r.Header.Get("X-API-Key")), []byte(a.key)) != 1 {
		http.Error(w, "want the header X-API-Key, with the server's -api-key", http.StatusUnauthorized)
		return
	}
	body, err := io.ReadAll(http.MaxBytesReader(w, r.Body, maxRequest))
	if _, tooLarge := errors.AsType[*http.MaxBytesError](err); tooLarge {
		http.Error(w, fmt.Sprintf("a request may have %d bytes at the most", maxRequest), http.StatusRequestEntityTooLarge)
		return
	}
	var request publishRequest
	if err == nil {
		err = request.parse(body)
	}
	if err == nil && a.rules.reserves(request.Channel) {
		err = fmt.Errorf("with Redis, a channel cannot begin with %q", reservedPrefix)
	}
	if err != nil {
		http.Error(w, `want {"channel": NAME, "data": JSON}: `+err.Error(), http.StatusBadRequest)
		return
	}
	result, err := a.node.Publish(request.Channel, request.Data,
		centrifuge.WithHistory(historySize, historyTTL), centrifuge.WithIdempotencyKey(fixedLength(request.IdempotencyKey)))
	if err != nil {
		slog.Error("cannot publish", "err", err)
		http.Error(w, "the broker is away, and may or may not have the message", http.StatusServiceUnavailable)
		return
	}
	w.Header().Set("Content-Type", "application/json")
	json.NewEncoder(w).Encode(map[string]any{"result": map[string]any{"offset": result.Offset, "epoch": result.Epoch}})
}

// fixedLength returns a digest of an idempotency key, or "" for none. centrifuge joins the key to
// its channel with "_" or ".", so keys of different lengths could make two channels collide.
func fixedLength(key string) string {
	if key == "" {
		return ""
	}
	return fmt.Sprintf("%x", sha256.Sum256([]byte(key)))
}

func (p *publishRequest) parse(body []byte) error {
	if !utf8.Valid(body) { // Package json lets it through, and it would fail every JSON subscriber.
		return errors.New("the body is not UTF-8")
	}
	decoder := json.NewDecoder(bytes.NewReader(body))
	decoder.DisallowUnknownFields() // Centrifugo has more, which must not seem to work here.
	switch err := decoder.Decode(p); {
	case err != nil:
		return err
	case len(bytes.TrimSpace(body[decoder.InputOffset():])) > 0:
		return errors.New("something follows the object")
	case p.Channel == "" || len(p.Channel) > maxChannel:
		return fmt.Errorf("the channel must have 1 to %d bytes", maxChannel)
	case p.Data == nil:
		return errors.New("data is missing")
	}
	return nil
}
