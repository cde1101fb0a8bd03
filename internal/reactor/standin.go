package reactor

import (
	"github.com/rdmaloop/rdmaloop/internal/actor"
	"github.com/rdmaloop/rdmaloop/internal/sys"
)

// standIn is the state of the goroutines that poll in a sleeping reactor's place. It belongs to the reactor.
type standIn struct {
	spinner
	offers  uint64
	present bool
}

// StandIn is for a goroutine that has just sent, and is about to wait for the answer. If the reactor is
// asleep the caller spins in its place, which spares both of them a wake-up. It returns once answered
// reports true, or it has run the callbacks of own, which may be nil, or a message or posted work has come for anybody else.
func (r *Reactor) StandIn(own *actor.Actor, answered func() bool) {
	s, woken := &r.standIn, &r.Scheduler.Batch
	if r.inline || r.MayWait() != nil || !r.sleeper.asleep.Load() || answered() || !r.takeOver() {
		return
	}
	for heard := r.Traffic.MessagesIn; ; sys.YieldCPU() {
		polled := r.Queues.Poll()
		if done, mine := answered(), woken.Len() == 1 && *woken.At(0) == own; done || mine {
			s.end(r.now())
			if mine && !r.carry(polled) {
				return
			}
			break
		}
		if r.flush(); r.Traffic.MessagesIn != heard || r.Scheduler.Pending() || r.hasPosted.Load() {
			// The reactor would have served that better, so the spin counts as failed.
			s.end(s.began + s.limit)
			break
		}
		if !s.goOn(r.now(), s.offers) {
			break
		}
	}
	r.flush()
	r.Queues.Unmute()
	r.Queues.Arm(lightTurn)
	r.finishTurn()
	r.pace.awaited(&r.Traffic)
	r.giveBack(!r.Queues.Armed())
}

// takeOver makes the caller the reactor, if something has been sent during this sleep and such spins have been paying.
func (r *Reactor) takeOver() bool {
	if !r.driving.TryLock() {
		return false
	}
	s := &r.standIn
	if s.offers++; r.kicks == 0 || !s.goOn(r.now(), s.offers) || !r.sleeper.asleep.CompareAndSwap(true, false) {
		s.active = false
		r.driving.Unlock()
		return false
	}
	s.present, r.kicks = true, 0
	r.Queues.HeatAll()
	r.Queues.Mute()
	return true
}

// giveBack returns the loop to its sleeping goroutine, and wakes that if there is work that no descriptor will announce.
func (r *Reactor) giveBack(unfinished bool) {
	r.standIn.present = false
	r.sleeper.asleep.Store(true)
	unfinished = unfinished || r.pending()
	r.driving.Unlock()
	if unfinished {
		r.sleeper.wake()
	}
}
