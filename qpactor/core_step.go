package qpactor

import "github.com/rdmaloop/rdmaloop/internal/lane"

// step is a slow call that an actor makes on a lane, which is a queue of calls that run off the
// reactor. The reactor itself must never wait. A step is "out" until its result is back on the
// reactor. The teardown waits until no step is out, so a step may use the actor's id and QP.
type step struct {
	owner *core
	call  func() error
	err   error

	// A step from runOnLane has done, which gets the result. A step from runStep may have next.
	done func(error)
	next func()
}

// runStep runs a slow call that the actor cannot do without: an error stops the actor. If the call
// succeeds and the actor is not ending, next then runs on the reactor. next may be nil. Once the
// actor has stopped, runStep does nothing. Reactor only.
func (c *core) runStep(l *lane.Lane, call func() error, next func()) {
	c.startStep(l, &step{owner: c, call: call, next: next})
}

// runQuickStep is runStep for a call that cannot block, which the reactor makes itself at once.
func (c *core) runQuickStep(call func() error, next func()) {
	if c.life.HasStopped() {
		return
	}
	c.steps++
	var err error
	if !c.isDoomed() {
		err = call()
	}
	c.finishStep(err, next)
}

// runOnLane runs a slow call whose failure the actor survives, and then done on the reactor. Once
// the actor has stopped, it does nothing. Reactor only.
func (c *core) runOnLane(l *lane.Lane, call func() error, done func(error)) {
	c.startStep(l, &step{owner: c, call: call, done: done})
}

func (c *core) startStep(l *lane.Lane, s *step) {
	if c.life.HasStopped() {
		return
	}
	// A step is counted until its next has returned. So if a step is already counted here, the new
	// step continues its work, and goes ahead of new work in the lane: an opening that has begun
	// should finish first.
	followsAnother := s.done == nil && c.steps > 0
	c.steps++
	if followsAnother {
		l.Continue(s)
	} else {
		l.Start(s)
	}
}

// Run makes the slow call, on the lane. An actor that is ending has no use for runStep's calls.
func (s *step) Run() {
	if s.done != nil || !s.owner.isDoomed() {
		s.err = s.owner.namespace.Do(s.call)
	}
}

// Finish takes the result from the lane to the reactor.
func (s *step) Finish() { s.owner.reactor.RunOrPost(s.finishOnReactor) }

func (s *step) finishOnReactor() {
	if s.done == nil {
		s.owner.finishStep(s.err, s.next)
		return
	}
	s.done(s.err)
	s.owner.stepDone(nil)
}

// finishStep takes the result of a call that the actor cannot do without.
func (c *core) finishStep(err error, next func()) {
	switch {
	case err != nil || c.isDoomed():
		c.stop(err)
	case next != nil:
		next()
	}
	c.stepDone(nil)
}

// stepDone stops counting a step, and reports whether the actor can go on. Otherwise it moves the
// teardown on, which may have been waiting for this step.
func (c *core) stepDone(err error) (goOn bool) {
	c.steps--
	if err != nil || c.isDoomed() {
		c.stop(err)
		return false
	}
	return true
}
