package reactor

import (
	"sync/atomic"
	"time"
)

const (
	// While actors are being carried, a timer looks this often for one that has
	// taken longer than blockedAfter. Together they bound how long it delays others.
	watchEvery   = 4 * time.Millisecond
	blockedAfter = time.Millisecond

	// A turn may take quickTurn for nothing. Each unit of time beyond that stops
	// the carrying for overrunCost units, once overruns have used up overrunGrace.
	quickTurn    = 100 * time.Microsecond
	overrunCost  = 200
	overrunGrace = 8 * time.Millisecond
)

// carrier lets a pooled reactor, which runs on a worker, call a lone actor's callbacks itself.
// Handing them to another worker would wake a thread, which costs more than the rest of a small
// message's path. If a callback blocks, the loop passes to a new worker, and the old one stays with the actor.
type carrier struct {
	// since is when the present carrying began, or 0. Whoever resets it drives the loop from then on.
	since atomic.Int64
	// lastLone is when a turn last woke a lone actor, and paidAt when the
	// overruns so far will have been paid for. They belong to the reactor.
	lastLone, paidAt time.Duration

	watch atomic.Int32
	timer *time.Timer
}

// The timer runs until a whole period has passed without a carrying.
const (
	watchOff int32 = iota
	watchIdle
	watchNeeded
)

// admits reports whether to carry an actor that is woken now. Under sparse traffic the timer would cost more than it saves.
func (c *carrier) admits(now time.Duration) bool {
	steady := now-c.lastLone < watchEvery
	// Even on a coarse clock, no two carryings begin at the same time.
	c.lastLone = max(now, c.lastLone+1)
	return steady && now >= c.paidAt-overrunGrace*overrunCost
}

// charge accounts for a carrying that held the loop from began until now.
func (c *carrier) charge(began, now time.Duration) {
	if overrun := min(now-began, watchEvery+blockedAfter) - quickTurn; overrun > 0 {
		c.paidAt = max(c.paidAt, now) + overrun*overrunCost
	}
}

// carryLoneActor runs the turn of the only actor that has been woken, if there is one and
// that pays. It reports false if the calling goroutine no longer drives the loop.
func (r *Reactor) carryLoneActor() (driving bool) {
	if !r.Scheduler.HasLone() {
		return true
	}
	c := &r.carrier
	if !c.admits(r.now()) {
		return true
	}
	a := r.Scheduler.TakeLone()
	if a == nil {
		return true
	}
	began := c.lastLone
	c.since.Store(int64(began))
	if c.watch.Load() != watchNeeded && c.watch.Swap(watchNeeded) == watchOff {
		c.timer.Reset(watchEvery)
	}
	// If a callback calls runtime.Goexit, the timer finds that as it would a blocked one.
	r.Scheduler.Run(a)
	if !c.since.CompareAndSwap(int64(began), 0) {
		return false
	}
	c.charge(began, r.now())
	return true
}

// relieve passes the loop to a new worker if the present one has been in an actor's turn for at least limit.
func (r *Reactor) relieve(limit time.Duration) {
	c := &r.carrier
	began := c.since.Load()
	if began == 0 {
		return
	}
	if now := r.now(); (limit == 0 || now-time.Duration(began) >= limit) && c.since.CompareAndSwap(began, 0) {
		c.charge(time.Duration(began), now)
		r.start()
	}
}

func (r *Reactor) checkCarrier() {
	c := &r.carrier
	r.relieve(blockedAfter)
	if c.watch.CompareAndSwap(watchNeeded, watchIdle) || c.since.Load() != 0 || !c.watch.CompareAndSwap(watchIdle, watchOff) {
		c.timer.Reset(watchEvery)
	}
}
