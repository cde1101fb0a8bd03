package actor

import (
	"sync/atomic"
	"time"

	"go.uber.org/zap"
)

const (
	// watchEvery is how often the watchdog looks at a loop that has workers.
	watchEvery = 4 * time.Millisecond
	// blockedAfter is how long a run may go on, once it is being timed, before it counts as
	// blocked.
	blockedAfter = time.Millisecond
	// longestBlock is therefore how long a callback that blocks can hold up such a loop. These are
	// the 5 ms that loop.Config.Workers promises.
	longestBlock = watchEvery + blockedAfter

	// reportAfter is how long a callback may hold up a loop that has no workers before the log
	// names its actor, as loop.Config.Inline promises.
	reportAfter = 100 * time.Millisecond
)

// watchdog looks for a callback that blocks the reactor. If the loop has workers, it takes the turn
// from that callback, and otherwise it logs the actor. Its timer stops once a whole period has
// passed without a callback, so it costs an idle loop nothing.
//
// The reactor and the timer's goroutine share the atomic fields. The other fields never change
// after init.
type watchdog struct {
	scheduler *Scheduler
	log       *zap.Logger
	// timer is nil if the loop has no workers and its log would not show the report.
	timer *time.Timer
	// period is the time between two checks, and limit is how long a timed run may take.
	period, limit time.Duration
	state         atomic.Int32
	// lastReported is the timedFrom of the run that was last logged, so that none is logged twice.
	lastReported atomic.Int64
	// actorsMade serves only as a memory barrier. The watchdog finds an actor by peek, which does
	// not synchronize, so nothing else would order the making of an actor before the watchdog locks
	// it.
	actorsMade atomic.Uint64
}

// The values of watchdog.state.
const (
	// watchOff means that the timer is stopped.
	watchOff int32 = iota
	// watchIdle means that the timer runs, and that no run has been admitted since the last check.
	watchIdle
	// watchNeeded means that a run has been admitted since the last check.
	watchNeeded
)

func (w *watchdog) init(s *Scheduler, log *zap.Logger) {
	w.scheduler = s
	w.log = log
	w.period = watchEvery
	w.limit = blockedAfter
	if s.pool == nil {
		w.period = reportAfter
		w.limit = reportAfter
	}
	if s.pool == nil && !log.Core().Enabled(zap.WarnLevel) {
		// With no timer to change it, this state makes watch do nothing for good.
		w.state.Store(watchNeeded)
		return
	}
	// The timer is made stopped, so its period does not matter. watch starts it.
	w.timer = time.AfterFunc(time.Hour, w.check)
	w.timer.Stop()
}

// watch makes sure that the timer runs. The reactor calls it at least before the first run of each
// pass.
func (w *watchdog) watch() {
	if w.state.Load() != watchNeeded {
		w.start()
	}
}

// start is the slow path of watch.
func (w *watchdog) start() {
	previous := w.state.Swap(watchNeeded)
	if previous == watchOff {
		w.timer.Reset(w.period)
	}
}

// check is the timer's func. It inspects the present run, if there is one, and sets the timer again
// unless the loop has been idle for a whole period.
func (w *watchdog) check() {
	wasNeeded := w.state.CompareAndSwap(watchNeeded, watchIdle)
	a, _ := w.scheduler.peek()
	if a != nil && w.inspect(a) {
		w.timer.Reset(w.limit)
		return
	}
	wasIdle := a == nil && !wasNeeded
	// The swap fails if the reactor has admitted a run in the meantime.
	if wasIdle && w.state.CompareAndSwap(watchIdle, watchOff) {
		return
	}
	w.timer.Reset(w.period)
}

// inspect deals with the actor's run if that has blocked the reactor. It reports whether the
// reactor is in a callback that has not yet reached the limit.
//
// It starts timing each run that it meets, so an actor is sampled in proportion to the time for
// which it holds the reactor.
func (w *watchdog) inspect(a *Actor) (lookAgain bool) {
	s := w.scheduler
	_ = w.actorsMade.Load()
	a.Lock()
	if !a.hasTurn || !a.inCallback {
		a.Unlock()
		return false
	}
	a.startTiming()
	timedFrom := a.timedFrom
	blocked := s.now()-timedFrom >= w.limit
	if blocked && s.pool != nil {
		s.loopDebt += loopDebtPerBlock
		a.history.noteBlocked()
		s.takeTurnFrom(a)
	}
	a.Unlock()
	if blocked && s.pool == nil {
		w.reportOnce(a, timedFrom)
	}
	return !blocked
}

// reportOnce logs the run that has been timed from timedFrom, unless it has been logged already.
func (w *watchdog) reportOnce(a *Actor, timedFrom time.Duration) {
	previous := w.lastReported.Swap(int64(timedFrom))
	if previous == int64(timedFrom) {
		return
	}
	w.log.Warn("an inline callback is blocking the reactor; hand slow work to a goroutine, or use pool dispatch",
		zap.Stringer("actor", a.behaviour), zap.Duration("for", reportAfter))
}

func (w *watchdog) stop() {
	if w.timer != nil {
		w.timer.Stop()
	}
}
