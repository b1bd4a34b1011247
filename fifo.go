package reactor

// A fifo is a queue in a slice. The zero value is empty.
type fifo[T any] struct {
	items []T
	taken int // items[taken:] are in the queue
}

// keptCapacity is the largest slice that an empty queue keeps for reuse.
const keptCapacity = 16 << 10

func (q *fifo[T]) len() int { return len(q.items) - q.taken }

func (q *fifo[T]) push(item T) {
	if len(q.items) == cap(q.items) && q.taken > len(q.items)/2 {
		n := copy(q.items, q.items[q.taken:])
		clear(q.items[n:])
		q.items, q.taken = q.items[:n], 0
	}
	q.items = append(q.items, item)
}

// pop removes and returns the first item. The queue must not be empty.
func (q *fifo[T]) pop() (item T) {
	item, q.items[q.taken] = q.items[q.taken], item
	q.taken++
	if q.taken == len(q.items) {
		q.items, q.taken = q.items[:0], 0
		if cap(q.items) > keptCapacity {
			q.items = nil
		}
	}
	return item
}

// first returns the first item. The queue must not be empty.
func (q *fifo[T]) first() T { return q.items[q.taken] }
