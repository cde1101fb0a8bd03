package actor

import "time"

// Timers is the set of an actor's pending timers. The actor's lock guards it,
// and the zero value is empty.
type Timers struct{ pending map[*Timer]struct{} }

// Timer runs a func as one of an actor's tasks. Its methods take the actor's lock.
type Timer struct {
	actor *Actor
	set   *Timers
	post  func(task func()) bool
	run   func()
	clock *time.Timer
	// epoch tells a firing that was stopped or reset on its way to the mailbox.
	epoch uint64
}

// New makes a stopped timer that hands run to post, with a locked.
func (ts *Timers) New(a *Actor, post func(task func()) bool, run func()) *Timer {
	return &Timer{actor: a, set: ts, post: post, run: run}
}

// StopAll stops every timer. The actor must be locked.
func (ts *Timers) StopAll() {
	for t := range ts.pending {
		t.stop()
	}
}

// Stop reports whether it kept the func from running.
func (t *Timer) Stop() bool {
	t.actor.Lock()
	defer t.actor.Unlock()
	return t.stop()
}

func (t *Timer) stop() bool {
	if t.clock == nil {
		return false
	}
	t.clock.Stop()
	t.clock = nil
	t.epoch++
	delete(t.set.pending, t)
	return true
}

// Reset runs the func after d, and reports whether it replaced a pending run.
func (t *Timer) Reset(d time.Duration) bool {
	t.actor.Lock()
	defer t.actor.Unlock()
	wasPending := t.stop()
	if t.actor.sealed {
		return wasPending
	}
	if t.set.pending == nil {
		t.set.pending = map[*Timer]struct{}{}
	}
	t.set.pending[t] = struct{}{}
	epoch := t.epoch
	t.clock = time.AfterFunc(d, func() {
		t.actor.Lock()
		defer t.actor.Unlock()
		t.post(func() { t.fire(epoch) })
	})
	return wasPending
}

func (t *Timer) fire(epoch uint64) {
	t.actor.Lock()
	due := t.epoch == epoch && t.stop()
	t.actor.Unlock()
	if due {
		t.run()
	}
}
