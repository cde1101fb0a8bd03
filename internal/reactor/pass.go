package reactor

import "github.com/rdmaloop/rdmaloop/internal/actor"

// lightPass is the most completions after which the reactor still counts as nearly idle, and so may
// go on to spin or sleep. A pass with more is heavy, and another follows it at once.
const lightPass = 4

// pass is the reactor's unit of work. It posts what has been gathered, polls one CQ's completions,
// and routes them to their owners, which run callbacks.
//
// If a callback has cost the caller the turn, hasTurn is false, and the caller must return without
// touching the reactor's state.
func (r *Reactor) pass(holder *actor.Holder) (polled int, hasTurn bool) {
	// Actors that have queued work add it to the batch, which Poll posts before it polls.
	r.flushDirty()
	polled = r.Queues.Poll()

	// The reply to a lone message has nothing to wait for, so its callback may post it at once.
	messages := r.Queues.Messages() + r.Scheduler.Woken()
	r.allowEarlyPosts(messages <= 1)

	r.Scheduler.BeginPass(holder, polled)
	if !r.Queues.Route() {
		return polled, false
	}
	if !r.Scheduler.EndPass() {
		return polled, false
	}
	// The callbacks may have left work in their actors' outboxes.
	r.flushDirty()
	return polled, true
}

// flush moves all queued work into the devices' batches, and posts those.
func (r *Reactor) flush() {
	r.flushDirty()
	r.Queues.Submit()
}
