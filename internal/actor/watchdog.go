package actor

import (
	"sync/atomic"
	"time"

	"go.uber.org/zap"
)

const blockedAfter = 100 * time.Millisecond

// watchdog names an inline callback that holds up the reactor, while it still
// does. Without a logger it is nil and costs nothing.
type watchdog struct {
	log   *zap.Logger
	timer *time.Timer
	armed atomic.Bool
	// current is the actor in its turn, and visit counts turns.
	current atomic.Pointer[Actor]
	visit   atomic.Uint64

	seen, reported atomic.Uint64
}

func newWatchdog(log *zap.Logger) *watchdog {
	if !log.Core().Enabled(zap.WarnLevel) {
		return nil
	}
	w := &watchdog{log: log}
	w.timer = time.AfterFunc(time.Hour, w.check)
	w.timer.Stop()
	return w
}

func (w *watchdog) enter(a *Actor) {
	if w != nil {
		w.watch(a)
	}
}

func (w *watchdog) watch(a *Actor) {
	w.visit.Add(1)
	w.current.Store(a)
	if !w.armed.Load() {
		w.arm()
	}
}

func (w *watchdog) arm() {
	if w.armed.CompareAndSwap(false, true) {
		w.timer.Reset(blockedAfter)
	}
}

func (w *watchdog) leave() {
	if w != nil {
		w.current.Store(nil)
	}
}

func (w *watchdog) check() {
	a, visit := w.current.Load(), w.visit.Load()
	if w.seen.Swap(visit) == visit && a != nil && w.reported.Swap(visit) != visit {
		w.log.Warn("an inline callback is blocking the reactor; hand slow work to a goroutine, or use pool dispatch",
			zap.Stringer("actor", a.behaviour), zap.Duration("for", blockedAfter))
	}
	w.armed.Store(false)
	if w.current.Load() != nil {
		w.arm()
	}
}

func (w *watchdog) stop() {
	if w != nil {
		w.timer.Stop()
	}
}
