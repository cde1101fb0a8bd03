//go:build linux

package engine

import (
	"slices"
	"sync/atomic"
)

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

func (l *listing) rest(e *Engine) {
	if !l.resting {
		l.resting = true
		l.rings.Rest(e)
	}
}

// ringList holds the rings that an engine polls. Work in rings shows in memory, and in no
// descriptor, so the engine looks at those that have been busy lately. All other rings rest: their
// peers ring a doorbell, which is in the epoll set and puts the rings back in the list.
//
// The engine's serving lock guards the list, but any goroutine may read its atomic fields.
type ringList struct {
	listed []*listing
	// lastPolled is an index into listed.
	lastPolled int
	notEmpty   atomic.Bool
	// progress counts the polls that found work.
	progress atomic.Uint32
}

func (r *ringList) isEmpty() bool { return len(r.listed) == 0 }

// add lists the rings behind a doorbell, because it has rung.
func (r *ringList) add(e *Engine, doorbell *Watch) {
	l := &doorbell.listings[doorbell.Side(e)]
	l.idlePolls = 0
	l.resting = false
	if !l.listed {
		l.rings = doorbell.Rings
		l.listed = true
		r.listed = append(r.listed, l)
		r.notEmpty.Store(true)
	}
}

// poll polls the rings in rotation, until each has been polled once or bytesPerDrive have been
// read. It reports whether any had work.
func (r *ringList) poll(e *Engine) (worked bool) {
	e.bytesRead = 0
	anyUnlisted := false
	for range r.listed {
		r.lastPolled++
		if r.lastPolled >= len(r.listed) {
			r.lastPolled = 0
		}
		l := r.listed[r.lastPolled]
		if r.pollOne(e, l) {
			worked = true
		}
		if !l.listed {
			anyUnlisted = true
		}
		if e.bytesRead >= bytesPerDrive {
			break
		}
	}
	if anyUnlisted {
		r.dropUnlisted()
	}
	if worked {
		r.progress.Add(1)
	}
	return worked
}

func (r *ringList) pollOne(e *Engine, l *listing) (worked bool) {
	l.resting = false
	switch l.rings.Poll(e) {
	case RingsWorked:
		l.idlePolls = 0
		return true
	case RingsClosed:
		l.listed = false
	case RingsIdle:
		l.idlePolls++
		if l.idlePolls >= maxIdlePolls && len(r.listed) > shortList {
			l.rest(e)
			l.listed = false
		}
	}
	return false
}

// restAwaited rests the rings that e's owner may be about to sleep for.
func (r *ringList) restAwaited(e *Engine) {
	for _, l := range r.listed {
		if l.rings.Awaited(e) {
			l.rest(e)
			l.listed = len(r.listed) <= shortList
		}
	}
	r.dropUnlisted()
}

// restAll empties the list.
func (r *ringList) restAll(e *Engine) {
	for _, l := range r.listed {
		l.rest(e)
		l.listed = false
	}
	r.dropUnlisted()
}

func (r *ringList) dropUnlisted() {
	r.listed = slices.DeleteFunc(r.listed, func(l *listing) bool { return !l.listed })
	if r.isEmpty() {
		r.notEmpty.Store(false)
	}
}
