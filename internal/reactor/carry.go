package reactor

import (
	"sync/atomic"
	"time"

	"github.com/rdmaloop/rdmaloop/internal/actor"
	"github.com/rdmaloop/rdmaloop/internal/goroutine"
)

const (
	// While actors are being carried, a timer looks this often for one that has
	// taken longer than blockedAfter. Together they bound how long it delays others.
	watchEvery   = 4 * time.Millisecond
	blockedAfter = time.Millisecond

	// The callbacks of one turn may take quickTurn for nothing, and for each message quickMessage, which a hand-off would
	// cost too. Each unit of time beyond that stops the carrying for overrunCost units, once overruns have used up overrunGrace.
	quickTurn    = 100 * time.Microsecond
	quickMessage = 500 * time.Nanosecond
	overrunCost  = 200
	overrunGrace = 8 * time.Millisecond
)

// carrier lets a pooled reactor, which runs on a worker, call quick callbacks itself. Handing them to
// another worker would wake a thread and move their state to another core, which costs more than the rest of a
// small message's path. If a callback blocks, the loop passes to a new worker, and the old one stays with the actor.
type carrier struct {
	// since is when the present carrying began, or 0. Whoever resets it drives the loop from then on.
	since atomic.Int64
	// runner is the goroutine.ID of the latest to carry.
	runner atomic.Uint64
	// lastWoke is when a turn last woke an actor, and paidAt when the
	// overruns so far will have been paid for. They belong to the reactor.
	lastWoke, paidAt time.Duration

	watch atomic.Int32
	timer *time.Timer
}

// The timer runs until a whole period has passed without a carrying.
const (
	watchOff int32 = iota
	watchIdle
	watchNeeded
)

// admits reports whether to carry the actors that are woken now. Under sparse traffic the timer would cost more than it saves.
func (c *carrier) admits(now time.Duration) bool {
	steady := now-c.lastWoke < watchEvery
	// Even on a coarse clock, no two carryings begin at the same time.
	c.lastWoke = max(now, c.lastWoke+1)
	return steady && now >= c.paidAt-overrunGrace*overrunCost
}

// charge accounts for a carrying that held the loop from began until now.
func (c *carrier) charge(began, now time.Duration) {
	if overrun := min(now-began, watchEvery+blockedAfter) - quickTurn; overrun > 0 {
		c.paidAt = max(c.paidAt, now) + overrun*overrunCost
	}
}

// carry runs the turns of the actors that so many completions have woken, if that pays.
// It reports false if the calling goroutine no longer drives the loop.
func (r *Reactor) carry(polled int) (driving bool) {
	s, c := r.Scheduler, &r.carrier
	if r.inline || s.Batch.Len() == 0 || !c.admits(r.now()) || !s.Enlist() {
		return true
	}
	// Whoever relieves this goroutine begins a new turn, and must not find half of the last one unposted.
	r.Queues.Submit()
	began := c.lastWoke
	c.runner.Store(uint64(goroutine.Current()))
	var unfinished *actor.Actor
	// If a callback calls runtime.Goexit, the timer finds that as it would a blocked one.
	defer func() { s.Retire(unfinished) }()
	for range s.Batch.Len() {
		unfinished = s.Batch.Pop()
		c.since.Store(int64(began))
		if c.watch.Load() != watchNeeded && c.watch.Swap(watchNeeded) == watchOff {
			c.timer.Reset(watchEvery)
		}
		if !s.Run(unfinished) {
			unfinished = nil
		}
		if !c.since.CompareAndSwap(int64(began), 0) {
			return false
		}
		if unfinished != nil {
			s.Batch.Push(unfinished)
			unfinished = nil
		}
	}
	c.charge(began+time.Duration(polled)*quickMessage, r.now())
	return true
}

// relieve takes the loop from a goroutine that has been carrying for at least limit.
func (r *Reactor) relieve(limit time.Duration) {
	c := &r.carrier
	began := c.since.Load()
	if began == 0 {
		return
	}
	if now := r.now(); (limit == 0 || now-time.Duration(began) >= limit) && c.since.CompareAndSwap(began, 0) {
		c.charge(time.Duration(began), now)
		if r.standIn.present {
			r.giveBack(true)
		} else {
			r.start()
		}
	}
}

func (r *Reactor) checkCarrier() {
	c := &r.carrier
	r.relieve(blockedAfter)
	if c.watch.CompareAndSwap(watchNeeded, watchIdle) || c.since.Load() != 0 || !c.watch.CompareAndSwap(watchIdle, watchOff) {
		c.timer.Reset(watchEvery)
	}
}
