package qpactor

import (
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"unsafe"

	"github.com/rdmaloop/rdmaloop/internal/queues"
	"github.com/rdmaloop/rdmaloop/internal/sys"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor/internal/memory"
)

// Region is memory with a registration of its own. [Memory.Expose] makes one of new memory,
// [Memory.Register] and [Register] of the caller's memory, [RegisterDevice] of a GPU's, and
// [Memory.Grant] of one buffer. Its parts are sent, read into and written from with no copy.
//
// If a region has [Rights], peers reach it without any callback running on this side. Until it is
// revoked, it is open to every peer of its [Memory] that has or guesses its key, and not only to
// the peer that was sent the descriptor.
//
// A region outlives any connection, and whoever made it must close it. Any goroutine may call its
// methods.
type Region struct {
	// These fields do not change once the region has been made.
	size int
	// mem is set for host memory, and onDevice for device memory.
	mem      []byte
	onDevice *deviceRange
	rights   Rights
	origin   memory.Origin
	// loops is set for a region from Register or RegisterDevice, which may be registered with any
	// of their devices. hasSeveralDevices is set if one of them had several at the time.
	loops             []*loop.Loop
	hasSeveralDevices bool
	// source is the buffer that a grant holds.
	source Buffer
	// remote is the descriptor of any region that has no loops.
	remote Remote

	// readOnly is set once a device has been found unable to write to the memory.
	readOnly atomic.Bool

	// changing is held across the slow calls that register, deregister and free the region. The
	// reactor never waits for it. It is taken before mu.
	changing sync.Mutex

	// mu guards the remaining fields.
	mu    sync.Mutex
	state memory.State[*registration]
	// pinFailures has why the region could not be pinned, for each device where that is so.
	pinFailures map[*queues.Device]error
	// done is made by the first call of Done, since most grants never have one.
	done chan struct{}
}

// Bytes returns the memory, or nil after Close and for device memory. Peers that have the right can
// change it at any moment.
func (r *Region) Bytes() []byte {
	if !r.isOpen() {
		return nil
	}
	return r.mem
}

// Buffer returns the part of the region that starts at offset and has length bytes. The second
// argument is a length, whereas that of [Buffer.Slice] is an end. Buffer panics if the part does
// not lie within the region.
//
// The part belongs to the region: sending or releasing it never frees anything.
func (r *Region) Buffer(offset, length int) Buffer {
	if offset < 0 || length < 0 || length > r.size-offset {
		panic(fmt.Sprintf("qpactor: Region.Buffer(%d, %d) is out of range for %d bytes; "+
			"it takes an offset and a length", offset, length, r.size))
	}
	whole := Buffer{first: unsafe.SliceData(r.mem), length: r.size, region: r}
	return whole.Slice(offset, offset+length)
}

// Remote returns the descriptor to send to a peer of the region's [Memory].
//
// A region from the function [Register] or [RegisterDevice] has one descriptor for each loop and
// device, so call [Region.RemoteOn] for it. For such a region Remote works only if it was given one
// loop, which has one device. Otherwise the result opens nothing: marshalling it, slicing it, or
// using it in an operation fails with an error that says to call RemoteOn.
func (r *Region) Remote() Remote {
	if r.loops == nil {
		return r.remote
	}
	return r.soleRemote()
}

// soleRemote returns the descriptor of a region from Register if it has exactly one, and otherwise
// the mark that makes every use fail.
func (r *Region) soleRemote() Remote {
	r.mu.Lock()
	defer r.mu.Unlock()
	if all := r.state.Registrations(); len(r.loops) == 1 && len(all) == 1 && !r.hasSeveralDevices {
		return all[0].remote
	}
	return Remote{Addr: ambiguousAddr}
}

// RemoteOn returns the descriptor to send to a peer of m, such as that of a connection whose Memory
// is m. It fails unless m is the region's own Memory, or belongs to a loop that was given to
// [Register] or [RegisterDevice]. It is slow if the region has yet to be pinned for m, which it
// tries even if that has failed before.
func (r *Region) RemoteOn(m Memory) (Remote, error) {
	if reg := r.registrationOn(m.device); reg != nil {
		return reg.remote, nil
	}
	if !r.isOpen() {
		return Remote{}, fmt.Errorf("describe a region to a peer: %w", errRevoked)
	}
	reg, err := r.ensureRegistered(m)
	if err != nil {
		return Remote{}, fmt.Errorf("describe a region to a peer: %w", err)
	}
	return reg.remote, nil
}

func (r *Region) isOpen() bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.state.IsOpen()
}

// hold keeps the region registered and mapped until a Drop. It reports false if the region is
// closed.
func (r *Region) hold() bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.state.Hold()
}

// regionHold is a Region as a holder. The separate type keeps Drop out of the public API.
type regionHold Region

// Drop ends a hold. It may run on the reactor, so it leaves the freeing of the region to a
// goroutine.
func (h *regionHold) Drop() {
	h.mu.Lock()
	defer h.mu.Unlock()
	if mustFree := h.state.Drop(); mustFree {
		(*Region)(h).freeInBackground()
	}
}

// Revoke ends all remote access, and keeps the bytes. A peer that uses the descriptor afterwards
// fails, and loses its connection. Parts of a revoked region can still be sent, read into and
// written from, by way of a copy, unless they are device memory. The end of a loop or a device also
// revokes its registration.
//
// While sends, operations or grants use the region, Revoke does nothing and returns [ErrInUse].
func (r *Region) Revoke() error {
	r.changing.Lock()
	defer r.changing.Unlock()
	return r.revoke()
}

// revoke deregisters the region from every device. The caller holds r.changing.
func (r *Region) revoke() error {
	r.mu.Lock()
	registrations, ok := r.state.Revoke()
	r.mu.Unlock()
	if !ok {
		return fmt.Errorf("revoke region: %w", ErrInUse)
	}
	var failures error
	for _, reg := range registrations {
		if err := reg.deregister(); err != nil {
			failures = errors.Join(failures, err)
			r.add(reg)
		}
	}
	return failures
}

// Close revokes the region, and unmaps it if it came from Expose. From then on, any use of its
// parts fails with [ErrReleased]. Close may be repeated.
//
// Sends, operations and grants that already use the region finish first. In that case Close returns
// at once, peers keep their access meanwhile, and [Region.Done] tells when the region is free.
//
// A peer that is still using the region loses its connection. So wait until each peer has said that
// it is done, or until its OnClose has run.
func (r *Region) Close() error {
	r.mu.Lock()
	mustFree := r.state.Close()
	r.mu.Unlock()
	if !mustFree {
		return nil
	}
	return r.free()
}

// freeInBackground finishes a Close that had to wait. If that fails, Done stays open until the
// owner's next Close or the end of the loop tries again.
func (r *Region) freeInBackground() {
	go func() { _ = r.free() }()
}

// free revokes a closed region and gives up its memory. If a device fails to deregister the region
// it may still touch the memory, which is therefore kept for a later try.
func (r *Region) free() (err error) {
	r.changing.Lock()
	defer r.changing.Unlock()
	if err := r.revoke(); err != nil {
		return err
	}
	r.mu.Lock()
	canFree := r.state.CanFree()
	r.mu.Unlock()
	if !canFree {
		return nil
	}

	switch {
	case r.origin == memory.Mapped:
		err = sys.Unmap(r.mem)
	case r.origin == memory.Supplied && r.onDevice != nil && r.onDevice.Dmabuf != nil:
		err = r.onDevice.Dmabuf.Close()
	}
	r.source.drop()

	r.mu.Lock()
	defer r.mu.Unlock()
	r.state.SetFreed()
	if r.done != nil {
		close(r.done)
	}
	return err
}

// Done returns a channel that is closed once the region is closed and no device touches it any
// more. Only then may the caller unmap or reuse memory that it registered. If a device fails to
// deregister the region, the channel stays open until another Close succeeds or the loop ends.
func (r *Region) Done() <-chan struct{} {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.done == nil {
		r.done = make(chan struct{})
		if r.state.IsFreed() {
			close(r.done)
		}
	}
	return r.done
}
