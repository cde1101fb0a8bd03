package qpactor

import (
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/rdmaloop/rdmaloop/internal/queues"
	"github.com/rdmaloop/rdmaloop/internal/sys"
	"github.com/rdmaloop/rdmaloop/loop"
)

// Region is memory with a registration of its own: the library's from [Memory.Expose], the caller's
// from [Memory.Register] or [Register], or one buffer's from [Memory.Grant]. Its parts are sent, read into and written from
// with no copy. With rights, peers reach it without this side's handlers. Until it is revoked,
// every peer of its [Memory] that holds or guesses its key can, not just the one that was sent the descriptor.
//
// A region outlives any connection. Its maker must close it.
type Region struct {
	// These never change. loops may register it with further devices.
	mem    []byte
	rights Rights
	mapped bool
	loops  []*loop.Loop
	// source is the buffer that a grant holds.
	source Buffer
	remote Remote

	readOnly atomic.Bool
	freed    sync.Once

	// changing is held across registering and deregistering, and never by the reactor. It is taken before mu.
	changing sync.Mutex
	revoked  bool

	mu            sync.Mutex
	registrations []*registration
	// holds counts the sends, operations and grants that use the memory.
	holds  int
	closed bool
	// done is made when it is first asked for, since most grants never are. over is set once it is due.
	done chan struct{}
	over bool
}

// Bytes returns the memory, or nil after Close. Peers with the right can change it at any moment.
func (r *Region) Bytes() []byte {
	if !r.isOpen() {
		return nil
	}
	return r.mem
}

// Buffer returns length bytes of the region from offset on. Sending or releasing
// it never frees the region. Like slicing, it panics if they are out of range.
func (r *Region) Buffer(offset, length int) Buffer {
	return Buffer{data: r.mem, region: r}.Slice(offset, offset+length)
}

// Remote returns the descriptor to send to a peer. A region from [Register]
// has one for each Memory, which [Region.RemoteOn] gives; here it gives the zero value.
func (r *Region) Remote() Remote { return r.remote }

// RemoteOn returns the descriptor for the peers of m, which must be the region's Memory or belong to one of its loops.
func (r *Region) RemoteOn(m Memory) (Remote, error) {
	g := r.registrationOn(m.device)
	if g == nil {
		var err error
		if g, err = r.registerLate(m); err != nil {
			return Remote{}, fmt.Errorf("describe a region to a peer: %w", err)
		}
	}
	return g.remote, nil
}

// registerLate registers the region with a device that has come, or come back, since it was made.
func (r *Region) registerLate(m Memory) (*registration, error) {
	r.changing.Lock()
	defer r.changing.Unlock()
	switch g := r.registrationOn(m.device); {
	case g != nil:
		return g, nil
	case r.revoked || !r.isOpen():
		return nil, fmt.Errorf("it is revoked: %w", ErrReleased)
	case !slices.Contains(r.loops, m.loop):
		return nil, errors.New("it is not registered with that Memory; give its loop to qpactor.Register")
	}
	return r.registerOn(m.device)
}

func (r *Region) registrationOn(d *queues.Device) *registration {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, g := range r.registrations {
		if g.device == d {
			return g
		}
	}
	return nil
}

func (r *Region) isGrant() bool { return !r.source.isZero() }

func (r *Region) isOpen() bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return !r.closed
}

func (r *Region) hold() bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	if !r.closed {
		r.holds++
	}
	return !r.closed
}

// regionHold is a Region as the sends and operations that use it see it.
type regionHold Region

// Drop may run on the reactor, so it leaves the slow part of a Close that had to wait to a goroutine.
func (h *regionHold) Drop() {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.holds--
	if h.holds == 0 && h.closed {
		// After a failure Done stays open, and the owner's next Close or the loop's end tries again.
		go func() { _ = (*Region)(h).free() }()
	}
}

// Revoke ends all remote access, and keeps the bytes. A peer that uses the descriptor afterwards
// fails, and loses its connection. The end of the loop or the device revokes too. Parts of a revoked
// region still work, by a copy. While sends, operations or grants use the region it gives [ErrInUse], and does nothing.
func (r *Region) Revoke() error {
	r.changing.Lock()
	defer r.changing.Unlock()
	r.mu.Lock()
	all, inUse := r.registrations, r.holds > 0 && !r.revoked && len(r.registrations) > 0
	if !inUse {
		r.registrations, r.revoked = nil, true
	}
	r.mu.Unlock()
	if inUse {
		return fmt.Errorf("revoke region: %w", ErrInUse)
	}
	var err error
	for _, g := range all {
		if failure := g.deregister(); failure != nil {
			// Its key still works, so a later Revoke must not report success without trying it again.
			err = errors.Join(err, failure)
			r.mu.Lock()
			r.registrations = append(r.registrations, g)
			r.mu.Unlock()
		}
	}
	return err
}

// Close revokes the region, and unmaps it if it came from Expose. From then on its
// parts give [ErrReleased]. Sends, operations and grants that already use it finish first: then
// Close returns at once, peers keep their access meanwhile, and [Region.Done] tells when it is over.
//
// A peer that is still using it loses its connection, so wait until each has said
// that it is done, or its OnClose has come. Close may be repeated.
func (r *Region) Close() error {
	r.mu.Lock()
	inUse := r.holds > 0
	r.closed = true
	r.mu.Unlock()
	if inUse {
		return nil
	}
	return r.free()
}

// free leaves the memory alone if a device may still touch it. Close can then be tried again.
func (r *Region) free() (err error) {
	if err := r.Revoke(); err != nil {
		return err
	}
	r.freed.Do(func() {
		if r.mapped {
			err = sys.Unmap(r.mem)
		}
		r.source.drop()
		r.mu.Lock()
		defer r.mu.Unlock()
		r.over = true
		if r.done != nil {
			close(r.done)
		}
	})
	return err
}

// Done returns a channel that is closed once the region is closed and no device
// touches it any more. Only then may the caller unmap or reuse memory that it registered.
// If a device fails to deregister it, that takes another Close, or the end of the loop.
func (r *Region) Done() <-chan struct{} {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.done == nil {
		r.done = make(chan struct{})
		if r.over {
			close(r.done)
		}
	}
	return r.done
}
