package qpactor

import (
	"time"

	"github.com/rdmaloop/rdmaloop/internal/reactor"
)

// alarm is one pending call on the reactor, to which it belongs. Unlike a timer's, its stop is never too late.
type alarm struct{ timer *time.Timer }

// set replaces the pending call.
func (a *alarm) set(r *reactor.Reactor, after time.Duration, f func()) {
	a.stop()
	var timer *time.Timer
	timer = r.After(after, func() {
		if a.timer == timer {
			a.timer = nil
			f()
		}
	})
	a.timer = timer
}

func (a *alarm) isSet() bool { return a.timer != nil }

func (a *alarm) stop() {
	if a.timer != nil {
		a.timer.Stop()
		a.timer = nil
	}
}
