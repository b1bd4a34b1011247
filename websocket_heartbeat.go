package reactor

import "time"

// This file finds clients that have vanished without closing their connections.

// ErrHeartbeat ends a WebSocket whose client did not answer a ping; see [WithHeartbeat]. It
// also matches os.ErrDeadlineExceeded.
var ErrHeartbeat = timeoutError("heartbeat")

// A heartbeat has one timer. A message only records the time, and the timer's function works
// out whether the client has really been silent. Only the loop uses it.
type heartbeat struct {
	timer Timer
	since int64  // when the client was last heard; after a ping, its last sign of life
	probe *probe // nil unless a ping is unanswered
}

// A probe follows a ping on its way to the client, which may be behind much other output.
// Its fields count the connection's bytes from the start.
type probe struct {
	received int64 // the bytes received when the ping was written
	pingAt   int64 // the output that is ahead of the ping
	taken    int64 // the output that the client had acknowledged at the last check
}

// looksPerPeriod is how often a probe asks the kernel, which has no event for an acknowledgement.
const looksPerPeriod = 4

func (ws *WebSocket) startHeartbeat() {
	if period := ws.terms.Value().heartbeat; period > 0 {
		ws.heartbeat.timer = ws.c.Loop().plainTimers.idle(ws.beat)
		ws.heartbeat.timer.Reset(period)
		ws.noteHeard()
	}
}

func (ws *WebSocket) stopHeartbeat() {
	if ws.terms.Value().heartbeat > 0 {
		ws.heartbeat.timer.Stop()
	}
}

func (ws *WebSocket) noteHeard() { ws.heartbeat.since, ws.heartbeat.probe = ws.c.Loop().now, nil }

// beat is the timer's function.
func (ws *WebSocket) beat() {
	hb, period, now := &ws.heartbeat, ws.terms.Value().heartbeat, ws.c.Loop().now
	left := func() time.Duration { return period - time.Duration(now-hb.since) }
	if hb.probe != nil && left() <= 0 {
		ws.c.readNow() // A loop that is behind may not have seen the answer yet.
	}
	if closing, _, _ := ws.c.ending(); closing {
		return // The close timeout has taken over.
	}
	if hb.probe != nil {
		ws.followProbe(now, left() <= 0)
	}
	switch {
	case hb.probe == nil && left() > 0:
		hb.timer.Reset(left())
	case hb.probe == nil && ws.c.traffic().working: // A ping would wait behind the reply.
		hb.timer.Reset(period / looksPerPeriod)
	case hb.probe == nil:
		ws.ping(now)
		hb.timer.Reset(period / looksPerPeriod)
	case left() > 0:
		hb.timer.Reset(min(left(), period/looksPerPeriod))
	default:
		ws.c.Abort(ErrHeartbeat)
	}
}

func (ws *WebSocket) ping(now int64) {
	queued, t := ws.c.Buffered(), ws.c.traffic()
	ws.heartbeat.since = now
	ws.heartbeat.probe = &probe{received: t.received, pingAt: t.sent + int64(queued), taken: t.taken}
	ws.writeFrame(opPing, nil)
}

// followProbe looks for signs of life other than a frame.
func (ws *WebSocket) followProbe(now int64, overdue bool) {
	hb, t := &ws.heartbeat, ws.c.traffic()
	p := hb.probe
	switch {
	case t.received != p.received: // Part of a TLS record has come.
		ws.noteHeard()
	case t.taken > p.taken && (p.taken < p.pingAt || t.throttled):
		hb.since = now // The client is reading, and either has not reached the ping or is throttled, so its pong is unread.
	case t.paused && overdue:
		hb.probe = nil // Its answer may be waiting unread, so it gets another ping.
	}
	p.taken = t.taken
}
