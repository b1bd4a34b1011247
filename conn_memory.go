package reactor

// weigh finds what the suspect holds, which is nothing if it has gone. It takes the Conn's mu.
func (s *suspect) weigh() {
	c := s.conn()
	if c == nil {
		return
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if s.kept = c.keptAlive(); s.kept > 0 {
		s.share = int64(c.inputCharged) + c.out.box.fairShare() + c.transport.wire().fairShare()
		s.since = c.lastProgress()
	}
}

// evict aborts c. It spares a connection that now keeps alive at most half of weighed, or that gets
// down to half by sending. It also spares c if needed returns false. It takes c.mu.
func evict(c *Conn, weighed int64, needed func() bool) (aborted bool) {
	c.mu.Lock()
	defer c.settleAndUnlock()
	tooMuch := func() bool { return c.keptAlive() > weighed/2 }
	if aborted = c.out.stillHasAfterSending(tooMuch) && needed(); aborted {
		c.abortWith(ErrMemoryLimit)
	}
	return aborted
}
