package actor

import (
	"sync/atomic"
	"time"

	"go.uber.org/zap"
)

const (
	// watchEvery and blockedAfter together bound how long a callback that blocks holds up a loop that has workers.
	watchEvery = 4 * time.Millisecond
	// reportAfter is how long one may hold up an inline loop before the log names it.
	reportAfter = 100 * time.Millisecond
)

// watchdog looks for a callback that blocks the reactor. If the loop has workers it takes the turn away, and otherwise it logs the
// actor. Its timer runs until a whole period has passed without a callback, so an idle loop has none.
type watchdog struct {
	scheduler *Scheduler
	log       *zap.Logger
	// timer is nil for an inline loop whose log would not show the report.
	timer         *time.Timer
	period, limit time.Duration
	state         atomic.Int32
	// reported is the beginning of the run that was last logged.
	reported atomic.Int64
	// actors counts those that were ever made. The watchdog finds an actor by peek, so only this orders its making before its locking.
	actors atomic.Uint64
}

const (
	watchOff int32 = iota
	watchIdle
	watchNeeded
)

func (w *watchdog) init(s *Scheduler, log *zap.Logger) {
	w.scheduler, w.log = s, log
	w.period, w.limit = watchEvery, blockedAfter
	if s.pool == nil {
		w.period, w.limit = reportAfter, reportAfter
	}
	if s.pool == nil && !log.Core().Enabled(zap.WarnLevel) {
		w.state.Store(watchNeeded)
		return
	}
	w.timer = time.AfterFunc(time.Hour, w.check)
	w.timer.Stop()
}

// watch comes before the reactor runs the first actor of a pass, and may come before others.
func (w *watchdog) watch() {
	if w.state.Load() != watchNeeded {
		w.start()
	}
}

func (w *watchdog) start() {
	if w.state.Swap(watchNeeded) == watchOff {
		w.timer.Reset(w.period)
	}
}

func (w *watchdog) check() {
	wasNeeded := w.state.CompareAndSwap(watchNeeded, watchIdle)
	a, _ := w.scheduler.peek()
	switch {
	case a != nil && w.inspect(a):
		w.timer.Reset(w.limit)
	case a != nil || wasNeeded || !w.state.CompareAndSwap(watchIdle, watchOff):
		w.timer.Reset(w.period)
	}
}

// inspect deals with a run that has blocked, and reports whether there is one that yet may. It times each run that it
// meets, so an actor is sampled in proportion to the time for which it holds the loop.
func (w *watchdog) inspect(a *Actor) (lookAgain bool) {
	s := w.scheduler
	_ = w.actors.Load()
	a.Lock()
	if !a.hasTurn || !a.inCallback {
		a.Unlock()
		return false
	}
	a.startTiming()
	began := a.began
	blocked := s.now()-began >= w.limit
	if blocked && s.pool != nil {
		s.blocks += callbacksPerBlock
		a.record.blocked()
		s.takeTurnFrom(a)
	}
	a.Unlock()
	if blocked && s.pool == nil && w.reported.Swap(int64(began)) != int64(began) {
		w.log.Warn("an inline callback is blocking the reactor; hand slow work to a goroutine, or use pool dispatch",
			zap.Stringer("actor", a.behaviour), zap.Duration("for", reportAfter))
	}
	return !blocked
}

func (w *watchdog) stop() {
	if w.timer != nil {
		w.timer.Stop()
	}
}
