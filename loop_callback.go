package reactor

import (
	"net"
	"runtime/pprof"
)

// This file is how a loop runs code that is not its own.

// callback runs a user's function outside any visit. peer may be nil.
func (l *Loop) callback(peer net.Addr, f func()) {
	l.enterCallback(peer)
	f()
	l.leaveCallback()
}

func (l *Loop) enterCallback(peer net.Addr) {
	l.callbacks++
	l.inCallback.Store(true)
	if l.stalls != nil {
		l.stalls.enter(peer)
	}
}

func (l *Loop) leaveCallback() {
	l.inCallback.Store(false)
	if l.stalls != nil {
		l.stalls.leave()
	}
	if len(l.toWake) > 0 {
		wakeForSends(l.toWake, 0)
		l.toWake = nil
	}
}

// spawn starts a goroutine that Shutdown waits for.
func (l *Loop) spawn(f func()) {
	l.helpers.Add(1)
	go func() {
		defer l.helpers.Add(-1)
		pprof.SetGoroutineLabels(l.workerLabels)
		f()
	}()
}
