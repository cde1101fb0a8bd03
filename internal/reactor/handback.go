package reactor

// RunOrPost is Post for a lane that hands back the result of a slow call. If the turn is free, and nothing that was posted
// earlier waits, the caller takes the turn and runs f itself, which spares the worker a wake-up. So it must hold no lock.
func (r *Reactor) RunOrPost(f func()) {
	if r.hasPosted.Load() || !r.turn.take() {
		r.Post(f)
		return
	}
	r.Queues.Submit()
	f()
	r.release()
}
