package qpactor

import (
	"time"

	"github.com/rdmaloop/rdmaloop/internal/reactor"
)

// alarm is a timer that belongs to the reactor, and whose func runs there. Unlike a time.Timer it
// can always be stopped: a func that has been posted to the reactor but has not yet run is dropped.
type alarm struct{ timer *time.Timer }

// set runs f after that time, in place of any call that is pending.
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
