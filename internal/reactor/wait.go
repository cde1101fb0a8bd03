package reactor

import (
	"errors"
	"sync"
	"time"

	"github.com/rdmaloop/rdmaloop/internal/actor"
	"github.com/rdmaloop/rdmaloop/internal/goroutine"
	"github.com/rdmaloop/rdmaloop/internal/sys"
)

const (
	// longestAwait bounds the spin of a waiter, during which the descriptors are not served.
	longestAwait = time.Millisecond
	// longestNap bounds its whole stay, during which it does not see its context end.
	longestNap = 2 * time.Millisecond
)

// workers maps the goroutine.ID of the worker of every loop in the process to its *Reactor.
var workers sync.Map

var errInlineWait = errors.New("an inline callback cannot wait for its own loop or another; use the callback form, or pool dispatch")

// MayWait comes before a wait for the loop, with no actor's lock held. It fails in an inline callback of any loop: a
// wait there for its own loop would never end, and two loops that waited for each other would deadlock.
func (r *Reactor) MayWait() error {
	// A callback may hold its own loop's turn whichever loop it waits for, and this loop's if it runs in Await.
	if entry, isWorker := workers.Load(goroutine.Current()); isWorker {
		own := entry.(*Reactor)
		own.SendNow()
		if own.inline {
			return errInlineWait
		}
		own.Scheduler.GiveUpTurn()
	}
	r.SendNow()
	r.Scheduler.GiveUpTurn()
	return nil
}

// waiters is the state of the goroutines that poll while they wait. It belongs to the reactor.
type waiters struct {
	// A waiter spins and then naps, each for as long as that has been bringing answers.
	spin, nap spinner
	calls     uint64
	// guest is kept for the next waiter, so that a wait allocates nothing. It is nil once a waiter has lost the turn.
	guest   *actor.Holder
	readers sys.Readers
}

// Await is for a goroutine that has just sent, and is about to wait for the answer. If the turn is free, the caller takes it
// and polls, which spares it and the worker a wake-up. It returns once answered reports true, or own, which may be nil,
// has had its callbacks, or work has come for anybody else.
func (r *Reactor) Await(own *actor.Actor, answered func() bool) {
	if r.MayWait() != nil || r.inline || answered() || !r.turn.take() {
		return
	}
	r.waiters.calls++
	if r.early.bySenders > 0 && r.beginWait() && !r.pollFor(own, answered) {
		return
	}
	r.release()
}

// beginWait reports whether a waiter is to spin or nap at all.
func (r *Reactor) beginWait() bool {
	w, now := &r.waiters, r.now()
	for _, way := range [...]*spinner{&w.spin, &w.nap} {
		if way.allows(w.calls) {
			way.begin(now)
		}
	}
	return w.spin.active || w.nap.active
}

// pollFor polls for Await, and reports whether the caller still holds the turn.
func (r *Reactor) pollFor(own *actor.Actor, answered func() bool) (hasTurn bool) {
	guest := r.waiters.guest
	r.waiters.guest = nil
	if guest == nil {
		guest = &actor.Holder{IsGuest: true}
	}
	guest.Own, guest.Served = own, false
	guest.MakePasses(func() { hasTurn = r.pollAs(guest, answered) })
	if hasTurn {
		guest.Own, r.waiters.guest = nil, guest
	}
	return hasTurn
}

func (r *Reactor) pollAs(guest *actor.Holder, answered func() bool) (hasTurn bool) {
	w := &r.waiters
	r.early.bySenders = 0
	r.Queues.HeatAll()
	r.Queues.Mute()
	for heard := r.Traffic.MessagesIn; w.spin.active || w.nap.active; {
		_, hasTurn = r.pass(guest)
		if !hasTurn {
			return false
		}
		othersWait := r.Traffic.MessagesIn != heard || r.Scheduler.Pending() || r.hasPosted.Load()
		switch {
		case guest.Served || answered():
			w.spin.succeed()
			w.nap.succeed()
		case othersWait:
			// The worker would have served that better.
			w.spin.giveUp()
			w.nap.giveUp()
		case w.spin.active:
			r.flush()
			sys.YieldCPU()
			w.spin.goOnUntil(r.now())
		default:
			r.nap()
		}
	}
	r.pace.awaited(&r.Traffic)
	return true
}
