package actor

import "github.com/rdmaloop/rdmaloop/internal/goroutine"

// Holder is a goroutine that holds the loop's turn and makes passes. If a callback costs it the turn, the value stays with that goroutine.
type Holder struct {
	// IsGuest is set for a goroutine of the user's that holds the turn while it waits. It runs no callbacks but those of Own, which may be nil.
	IsGuest bool
	Own     *Actor
	// Served is set once Own has had something to do.
	Served bool

	// id is the goroutine, and running the actor that it runs or has last run in this pass. Only it writes them, and others may peek.
	id      goroutine.ID
	running *Actor
}

// MakePasses calls passes, which gives h to BeginPass. If a callback panics or calls runtime.Goexit, the loop
// goes on without this goroutine. One deferred call here covers every callback, so that no message pays for its own.
func (h *Holder) MakePasses(passes func()) {
	h.id = goroutine.Current()
	returned := false
	defer func() {
		if !returned {
			rescue(h.running, recover())
		}
	}()
	passes()
	returned = true
}

// mayRun reports whether the holder runs callbacks of a, which has something to do.
func (h *Holder) mayRun(a *Actor) bool {
	if !h.IsGuest {
		return true
	}
	h.Served = h.Served || a == h.Own
	return a == h.Own
}

// peek returns the actor that the reactor may be running, and on which goroutine. Any goroutine may call it, and must lock that
// actor to find out for sure. So an old value does no harm, and no message need pay for an atomic store. Go reads each word whole.
//
//go:norace
//go:noinline
func (p *pass) peek() (*Actor, goroutine.ID) {
	h := p.holder
	if h == nil {
		return nil, 0
	}
	return h.running, h.id
}
