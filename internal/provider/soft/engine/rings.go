//go:build linux

package engine

import "slices"

// Work in shared rings shows in memory, and in no descriptor. So an engine keeps a list of the
// rings that have been busy lately, and looks at those itself. All other rings rest: their peers
// ring a doorbell, which is in the epoll set and puts the rings back in the list. The engine's
// serving lock guards all that is in this file.

const (
	// maxIdlePolls is how many times in a row rings may be polled in vain before they leave the
	// list. That many polls cost about as much as one ring of the doorbell.
	maxIdlePolls = 256
	// shortList is the length up to which the list keeps even rings that are idle or resting.
	shortList = 8
)

// Rings is the owner of a doorbell, which is a [Watch] for a connection's shared rings.
type Rings interface {
	// Poll serves the rings, and may use e's buffers until it returns. Afterwards they are not
	// resting, as far as e is concerned.
	Poll(e *Engine) RingsState
	// Rest has the doorbell rung as soon as there is work in the rings, which may be at once.
	Rest(e *Engine)
	// Awaited reports whether e's owner may be asleep until the connection has a completion. It
	// takes no lock.
	Awaited(e *Engine) bool
}

// RingsState is what a poll has found.
type RingsState uint8

// Rings were idle or had work, or have been closed.
const (
	RingsIdle RingsState = iota
	RingsWorked
	RingsClosed
)

// listing is what one engine knows about one connection's rings.
type listing struct {
	rings           Rings
	listed, resting bool
	idlePolls       int
}

// list has the rings behind a doorbell polled, because it has rung.
func (e *Engine) list(doorbell *Watch) {
	l := &doorbell.listings[doorbell.Side(e)]
	l.idlePolls = 0
	l.resting = false
	if !l.listed {
		l.rings = doorbell.Rings
		l.listed = true
		e.listed = append(e.listed, l)
		e.hasListed.Store(true)
	}
}

// pollRings polls the listed rings in rotation, until each has been polled once or bytesPerDrive
// have been read. It reports whether any had work.
func (e *Engine) pollRings() (worked bool) {
	e.bytesRead = 0
	anyLeft := false
	for range e.listed {
		e.lastPolled++
		if e.lastPolled >= len(e.listed) {
			e.lastPolled = 0
		}
		l := e.listed[e.lastPolled]
		if e.poll(l) {
			worked = true
		}
		if !l.listed {
			anyLeft = true
		}
		if e.bytesRead >= bytesPerDrive {
			break
		}
	}
	if anyLeft {
		e.dropUnlisted()
	}
	if worked {
		e.progress.Add(1)
	}
	return worked
}

func (e *Engine) poll(l *listing) (worked bool) {
	l.resting = false
	switch l.rings.Poll(e) {
	case RingsWorked:
		l.idlePolls = 0
		return true
	case RingsClosed:
		l.listed = false
	case RingsIdle:
		l.idlePolls++
		if l.idlePolls >= maxIdlePolls && len(e.listed) > shortList {
			e.rest(l)
			l.listed = false
		}
	}
	return false
}

func (e *Engine) rest(l *listing) {
	if !l.resting {
		l.resting = true
		l.rings.Rest(e)
	}
}

// RestAwaited makes FD announce the work of each connection that the owner may be about to sleep
// for. It must follow whatever can make [Rings.Awaited] true, and each Drive while that can be so.
// The caller must hold no QP's or CQ's lock.
func (e *Engine) RestAwaited() {
	if !e.hasListed.Load() {
		return
	}
	e.serving.Lock()
	defer e.serving.Unlock()
	e.restAwaited()
}

func (e *Engine) restAwaited() {
	for _, l := range e.listed {
		if l.rings.Awaited(e) {
			e.rest(l)
			l.listed = len(e.listed) <= shortList
		}
	}
	e.dropUnlisted()
}

// restAll empties the list.
func (e *Engine) restAll() {
	for _, l := range e.listed {
		e.rest(l)
		l.listed = false
	}
	e.dropUnlisted()
}

func (e *Engine) dropUnlisted() {
	e.listed = slices.DeleteFunc(e.listed, func(l *listing) bool { return !l.listed })
	if len(e.listed) == 0 {
		e.hasListed.Store(false)
	}
}
