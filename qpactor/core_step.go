package qpactor

import "github.com/rdmaloop/rdmaloop/internal/lane"

// step is a slow call that an actor has out on a lane. The id and the QP stay until it is back.
type step struct {
	owner *core
	call  func() error
	err   error
	// A step with done leaves the result to that. Any other is one that the actor cannot do without, and next may follow it.
	done func(error)
	next func()
}

// runOnLane runs a slow call on l, and then done on the reactor. Once the actor is stopping it does nothing. Reactor only.
func (c *core) runOnLane(l *lane.Lane, call func() error, done func(error)) {
	c.startStep(l, &step{owner: c, call: call, done: done})
}

// runStep is runOnLane for a call that the actor cannot do without. next, which may be nil, runs if all is still well.
func (c *core) runStep(l *lane.Lane, call func() error, next func()) {
	c.startStep(l, &step{owner: c, call: call, next: next})
}

func (c *core) startStep(l *lane.Lane, s *step) {
	if c.stage >= stageStopping {
		return
	}
	c.steps++
	// A step counts until its next has returned.
	if s.done == nil && c.steps > 1 {
		l.Continue(s)
	} else {
		l.Start(s)
	}
}

func (s *step) Run() {
	if s.done != nil || !s.owner.isStopping() {
		s.err = s.owner.namespace.Do(s.call)
	}
}

func (s *step) Finish() { s.owner.reactor.RunOrPost(s.comeBack) }

// comeBack runs on the reactor.
func (s *step) comeBack() {
	switch c := s.owner; {
	case s.done != nil:
		s.done(s.err)
	case s.err != nil || c.isStopping():
		c.stop(s.err)
	case s.next != nil:
		s.next()
	}
	s.owner.stepDone(nil)
}

func (c *core) stepDone(err error) (goOn bool) {
	c.steps--
	if err != nil || c.isStopping() {
		c.stop(err)
		return false
	}
	return true
}
