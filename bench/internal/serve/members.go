package serve

import "sync"

// Members are a peer's subscribers, in the order in which they joined. None leaves
// during a measurement.
type Members[T any] struct {
	mu  sync.Mutex
	all []T
}

// Add adds a member.
func (m *Members[T]) Add(member T) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.all = append(m.all, member)
}

// All returns the members, which the caller must not change.
func (m *Members[T]) All() []T {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.all
}
