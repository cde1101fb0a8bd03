package qpactor

import (
	"github.com/rdmaloop/rdmaloop/cmevents"
	"github.com/rdmaloop/rdmaloop/internal/lane"
	"github.com/rdmaloop/rdmaloop/internal/queues"
	"github.com/rdmaloop/rdmaloop/internal/reactor"
)

// This file chooses where the calls run that open and end a connection. They are slow on most
// providers, and so run on lanes. Where they never wait, the reactor makes them itself, because
// going to a lane and back would cost more than the call. All of this runs on the reactor.

// runSetupStep runs a step that opens the device, or makes the QP.
func (c *Conn) runSetupStep(call func() error, next func()) {
	if queues.AsQuick(c.id) != nil && c.hasItsQueues() {
		c.runQuickStep(call, next)
	} else {
		c.runStep(c.reactor.Lanes.Setup, call, next)
	}
}

// hasItsQueues reports whether the loop already has all that the connection needs but its QP.
func (c *Conn) hasItsQueues() bool {
	device := c.id.Device()
	if device == nil {
		return false
	}
	spec, _, err := c.settings.fitTo(c.reactor.Queues.Traits(device))
	return err == nil && c.reactor.Queues.HasQueuesFor(device, spec)
}

// runCMStep runs a step that is one call to the CM. It uses l if the call may block.
func (c *Conn) runCMStep(l *lane.Lane, call func() error, next func()) {
	if queues.AsQuick(c.id) == nil {
		c.runStep(l, call, next)
		return
	}
	c.runQuickStep(func() error { return callQuickly(c.reactor, c.id, (*connEvents)(c), call) }, next)
}

// runTeardownCall runs call, and afterwards runs next on the reactor. It returns before either.
func (c *Conn) runTeardownCall(call, next func()) {
	if queues.AsQuick(c.id) == nil {
		c.laneFor(c.reactor.Lanes.Teardown).Go(func() {
			call()
			c.reactor.Post(next)
		})
		return
	}
	// The caller may be in the middle of a pass, whose sends must be posted first.
	c.reactor.Post(func() {
		_ = callQuickly(c.reactor, c.id, (*connEvents)(c), func() error {
			call()
			return nil
		})
		if c.link != nil {
			c.link.FetchEvents()
		}
		next()
	})
}

// callQuickly makes a call on an id that is a queues.QuickID. If the call raises an event, that
// goes straight to handler, on the calling goroutine, and not through the loop's channel.
func callQuickly(r *reactor.Reactor, id *cmevents.ID, handler reactor.CMHandler, call func() error) error {
	quick := queues.AsQuick(id)
	quick.CatchEvent()
	err := call()
	if event, caught := quick.CaughtEvent(); caught {
		r.Counters.CMEvents.Add(1)
		handler.CMEvent(event)
	}
	return err
}
