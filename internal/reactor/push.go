package reactor

import (
	"sync/atomic"

	"github.com/rdmaloop/rdmaloop/internal/actor"
)

// A send normally waits in the device's batch for the next pass, so that many share one post. This
// file posts it early, from the sender's own goroutine, where waiting would gain nothing.

const (
	// maxSenderPosts is how many times in a row other goroutines post for themselves while the
	// worker sleeps. It allows for a header and a body. A longer series is a stream, which batches
	// serve better.
	maxSenderPosts = 2
	// maxCallbackPosts is how many sends the callback of a lone message posts one by one. After
	// that it too is taken to be streaming.
	maxCallbackPosts = 4
)

// earlyPosts counts the sends that have been posted one by one. The counts belong to the reactor.
// Only the reactor writes allowed, but any goroutine may read it.
type earlyPosts struct {
	// bySenders counts the sends of other goroutines, since the worker last went to sleep or a
	// waiter last began to poll.
	bySenders int
	// byCallbacks counts the sends of callbacks in the present pass.
	byCallbacks int
	// allowed is set while a callback that the reactor runs should post its sends at once.
	allowed atomic.Bool
}

// allowEarlyPosts sets whether the callbacks of the present pass post their sends at once.
func (r *Reactor) allowEarlyPosts(allow bool) {
	r.early.byCallbacks = 0
	// An atomic store costs far more than a load, and the value seldom changes.
	if r.early.allowed.Load() != allow {
		r.early.allowed.Store(allow)
	}
}

// ExpectMore says that more messages wait behind the present one, so that their replies should be
// posted together. Reactor only.
func (r *Reactor) ExpectMore() { r.allowEarlyPosts(false) }

// PostsEarly reports whether a callback that the reactor runs should post its sends at once, by
// PushLocked. Any goroutine may call it.
func (r *Reactor) PostsEarly() bool { return r.early.allowed.Load() }

// PushLocked posts all that is queued. The caller must be the reactor, in a callback of the actor
// a, and PostsEarly must have reported true. It holds the actor's lock, which is released during
// the post.
func (r *Reactor) PushLocked(a *actor.Actor) { a.WithTurnLocked(r.postForCallback) }

func (r *Reactor) postForCallback() {
	r.early.byCallbacks++
	if r.early.byCallbacks == maxCallbackPosts {
		r.ExpectMore()
	}
	r.flush()
}

// Push sees to it that the work which the caller has queued gets posted. The caller posts it itself
// if the turn is free, or if it holds the turn in a pass with one message. Otherwise the holder's
// next pass does. Any goroutine may call Push, but must hold no actor's lock.
func (r *Reactor) Push() {
	if r.turn.isFree() || r.early.allowed.Load() {
		r.push()
	}
}

// push is the part of Push that is skipped while the reactor is busy.
func (r *Reactor) push() {
	if r.Scheduler.WithTurn(r.postForCallback) {
		return
	}
	if r.dirty.Load() == nil {
		return
	}
	if r.turn.take() {
		r.Scheduler.Untimed(r.postForSender)
	} else {
		r.wakeWaiter()
	}
}

// postForSender posts for a goroutine that has just taken the free turn, and releases the turn. A
// stream of sends is left to the worker.
func (r *Reactor) postForSender() {
	r.early.bySenders++
	if r.early.bySenders > maxSenderPosts {
		r.turn.release()
		r.Wake()
		return
	}
	r.flush()
	r.idle.noteSenderPost(&r.Traffic)
	r.release()
}

// SendNow posts all that is queued, if the caller is in a callback that the reactor runs. For any
// other caller it does nothing, because that caller's sends are on their way already. The caller
// must hold no actor's lock.
func (r *Reactor) SendNow() { r.Scheduler.WithTurn(r.flush) }
