package reactor

// nap has the waiter's own thread sleep until the next completion. That is one sleep, where the worker's and the wake-up of
// the waiter's goroutine are two or three. It ends the nap as soon as there is anything for the worker.
func (r *Reactor) nap() {
	w := &r.waiters
	r.flush()
	if !r.Queues.Armed() {
		// That may itself find the answer, so another pass comes first.
		r.Queues.Arm(lightPass)
		w.nap.goOnUntil(r.now())
		return
	}
	if starved() || !admitBlocker() {
		w.nap.giveUp()
		return
	}
	defer blockers.Add(-1)
	r.yieldIfDue(r.now())
	w.readers.Reset()
	w.readers.Add(int(r.sleeper.bell))
	r.napping.Store(true)
	othersWait := r.pending() || r.turn.isWanted()
	if !othersWait && r.Queues.Armed() {
		r.Queues.AwaitMuted(&w.readers, max(w.nap.began+w.nap.limit-r.now(), 0))
	}
	r.napping.Store(false)
	if othersWait || w.readers.Ready(0) {
		w.nap.giveUp()
	} else {
		w.nap.goOnUntil(r.now())
	}
}

// rouse ends a waiter's nap, if there is one, for work that has just been queued or a worker that has woken. Any goroutine may call it.
func (r *Reactor) rouse() {
	if r.napping.Load() && r.napping.Swap(false) {
		r.sleeper.raiseBell()
	}
}
