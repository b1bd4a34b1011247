package main

import (
	"errors"
	"math"
	"strconv"
	"sync"
	"time"

	"github.com/reactor/reactor"
)

var (
	errNotInteger = errors.New("value is not an integer or out of range")
	errOverflow   = errors.New("increment would overflow")
)

// A store is shared by all the loops, so it has a lock.
type store struct {
	mu      sync.Mutex
	entries map[string]*entry // pointers, so that overwriting need not copy the key
}

type entry struct {
	// The value as GET sends it, in one Write. It is replaced, never changed,
	// so that the Write needs no lock.
	reply []byte

	timer    *reactor.Timer // nil if the key does not expire
	deadline time.Time
}

func newStore() *store { return &store{entries: make(map[string]*entry)} }

// find returns key's entry, or nil. It frees one that has expired. It needs mu.
func (s *store) find(key []byte) *entry {
	e := s.entries[string(key)]
	if e != nil && e.timer != nil && !time.Now().Before(e.deadline) {
		s.remove(key, e)
		return nil
	}
	return e
}

func (s *store) remove(key []byte, e *entry) {
	e.timer.Stop()
	delete(s.entries, string(key))
}

// get returns key's reply, or null if there is no such key.
func (s *store) get(key, null []byte) (reply []byte) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if e := s.find(key); e != nil {
		return e.reply
	}
	return null
}

// keepTTL, in place of a lifetime, leaves a key's expiry as it is.
const keepTTL time.Duration = -1

// set keeps reply under key: for ttl, or for good if that is 0.
func (s *store) set(key, reply []byte, ttl time.Duration, loop *reactor.Loop) {
	s.mu.Lock()
	defer s.mu.Unlock()
	e := s.find(key)
	if e == nil {
		e = new(entry)
		s.entries[string(key)] = e
	}
	if ttl == keepTTL {
		e.reply = reply
		return
	}
	e.timer.Stop()
	*e = entry{reply: reply}
	if ttl > 0 {
		name := string(key) // key expires with the callback
		e.deadline = time.Now().Add(ttl)
		// The loop's timer, since a connection's would stop when it closes.
		e.timer = loop.AfterFunc(ttl, func() {
			s.mu.Lock()
			defer s.mu.Unlock()
			// Not a plain delete: another loop may have just set the key again.
			s.find([]byte(name))
		})
	}
}

// del returns how many of keys there were.
func (s *store) del(keys [][]byte) (n int64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, key := range keys {
		if e := s.find(key); e != nil {
			s.remove(key, e)
			n++
		}
	}
	return n
}

// add adds delta to key's value, which starts at 0. The expiry stays as it is.
func (s *store) add(key []byte, delta int64) (int64, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	e := s.find(key)
	if e == nil {
		e = &entry{reply: bulk([]byte("0"))}
		s.entries[string(key)] = e
	}
	n, ok := integer(unbulk(e.reply))
	switch {
	case !ok:
		return 0, errNotInteger
	case delta > 0 && n > math.MaxInt64-delta, delta < 0 && n < math.MinInt64-delta:
		return 0, errOverflow
	}
	var digits [20]byte
	e.reply = bulk(strconv.AppendInt(digits[:0], n+delta, 10))
	return n + delta, nil
}
