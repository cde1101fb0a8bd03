//go:build linux

package engine

import (
	"sync"
	"time"
)

// Alarm is a timer that its owner's lock guards: the caller of each method holds that lock. Once it
// is stopped it does not fire, even if its time had already come. The zero value is stopped.
type Alarm struct {
	timer *time.Timer
}

// Running reports whether the alarm is set and has yet to fire.
func (a *Alarm) Running() bool { return a.timer != nil }

// Set has fire called after a delay, on a goroutine of its own that holds mu, the owner's lock. It
// replaces any earlier setting.
func (a *Alarm) Set(delay time.Duration, mu *sync.Mutex, fire func()) {
	a.Stop()
	var timer *time.Timer
	timer = time.AfterFunc(delay, func() {
		mu.Lock()
		defer mu.Unlock()
		if a.timer == timer {
			a.timer = nil
			fire()
		}
	})
	a.timer = timer
}

// Stop cancels the alarm, if it is running.
func (a *Alarm) Stop() {
	if a.timer != nil {
		a.timer.Stop()
		a.timer = nil
	}
}
