package reactor

import (
	"sync/atomic"

	"github.com/rdmaloop/rdmaloop/internal/actor"
)

// A send leaves at once if waiting would gain nothing. A goroutine that sends more than a header and a body while the
// worker sleeps is streaming, and so is a callback that sends more than a few times. Batches serve those better.
const (
	senderPosts   = 2
	callbackPosts = 4
)

// earlyPosts is how many more sends may be posted one by one.
type earlyPosts struct {
	// These belong to the reactor.
	bySenders, byCallbacks int
	// allowed tells any goroutine whether a callback that the reactor runs should ask.
	allowed atomic.Bool
}

// allowEarlyPosts says whether the pass has at most one message, so that its replies have nothing to wait for.
func (r *Reactor) allowEarlyPosts(alone bool) {
	r.early.byCallbacks = 0
	if r.early.allowed.Load() != alone {
		r.early.allowed.Store(alone)
	}
}

// ExpectMore says that more messages wait behind the present one, so that replies should gather. Reactor only.
func (r *Reactor) ExpectMore() { r.allowEarlyPosts(false) }

// PostsEarly reports whether Push or PushLocked would do anything for a callback that the reactor runs.
func (r *Reactor) PostsEarly() bool { return r.early.allowed.Load() }

// Push follows the queuing of work. The caller posts that itself if the turn is free, or if it holds the turn in a pass with
// one message. So it must hold no actor's lock. Any goroutine may call it.
func (r *Reactor) Push() {
	if r.turn.isFree() || r.early.allowed.Load() {
		r.push()
	}
}

// PushLocked is Push for the reactor, in a callback of a, given PostsEarly. It unlocks a meanwhile.
func (r *Reactor) PushLocked(a *actor.Actor) { a.BorrowLocked(r.postForCallback) }

func (r *Reactor) push() {
	if r.Scheduler.Borrow(r.postForCallback) {
		return
	}
	switch {
	case r.dirty.Load() == nil:
	case r.turn.take():
		r.Scheduler.Excuse(r.postForSender)
	default:
		r.rouse()
	}
}

func (r *Reactor) postForCallback() {
	r.early.byCallbacks++
	if r.early.byCallbacks == callbackPosts {
		r.ExpectMore()
	}
	r.flush()
}

func (r *Reactor) postForSender() {
	r.early.bySenders++
	if r.early.bySenders > senderPosts {
		r.turn.release()
		r.Wake()
		return
	}
	r.flush()
	r.pace.sentByOthers(&r.Traffic)
	r.release()
}

// SendNow posts all that is queued, if the caller is in a callback that the reactor runs. Any other caller's sends are on their way already.
func (r *Reactor) SendNow() { r.Scheduler.Borrow(r.flush) }
