package reactor

import "github.com/rdmaloop/rdmaloop/internal/actor"

// lightPass is the most completions of a pass that leaves the reactor nearly idle.
const lightPass = 4

// pass posts what has been gathered, polls, and routes the completions, whose callbacks it runs where that pays.
// If a callback has cost the caller the turn, it must leave the loop alone.
func (r *Reactor) pass(h *actor.Holder) (polled int, hasTurn bool) {
	r.flushDirty()
	polled = r.Queues.Poll()
	r.allowEarlyPosts(r.Queues.Messages()+r.Scheduler.Woken() <= 1)
	r.Scheduler.BeginPass(h, polled)
	if !r.Queues.Route() || !r.Scheduler.EndPass() {
		return polled, false
	}
	r.flushDirty()
	return polled, true
}

// flush posts all that is queued.
func (r *Reactor) flush() {
	r.flushDirty()
	r.Queues.Submit()
}
