package reactor

import "sync/atomic"

// An account is what the outboxes of one loop hold.
type account struct {
	queued atomic.Int64
}
