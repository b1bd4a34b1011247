package reactor

// drain refuses new sockets, asks the present ones to finish, and has the loop
// call drained when they have. Only its first call counts.
func (l *Loop) drain(drained func()) {
	l.mu.Lock()
	if l.drained != nil {
		l.mu.Unlock()
		return
	}
	if l.drained = drained; l.sockets == 0 {
		l.queue(drained)
	}
	l.mu.Unlock()
	for _, o := range l.owners() {
		o.shutdown()
	}
}

func (l *Loop) owners() (owners []owner) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, s := range l.channels.slots {
		if s.value != nil {
			owners = append(owners, s.value.owner)
		}
	}
	return owners
}
