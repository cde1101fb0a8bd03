package queues

import (
	"fmt"
	"slices"

	"go.uber.org/zap"

	"github.com/rdmaloop/rdmaloop/internal/handle"
	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// useShared returns the device's SRQ of that shape, and makes it first if there is none. The caller
// must call removeUser in the end. It is slow.
func (d *Device) useShared(spec sharedSpec) (*sharedQueue, error) {
	d.createMu.Lock()
	defer d.createMu.Unlock()
	d.mu.Lock()
	srq := d.shared[spec]
	if srq != nil {
		srq.users++
		srq.idle = false
	}
	d.mu.Unlock()
	if srq != nil {
		return srq, nil
	}
	return d.newSharedQueue(spec)
}

// newSharedQueue makes an SRQ with one user, and hands it to the reactor. It is slow.
func (d *Device) newSharedQueue(spec sharedSpec) (*sharedQueue, error) {
	// If memory is short, the queue starts with fewer buffers than it would like.
	buffers, err := d.getReceiveBuffers(spec.firstBuffers(), spec.size)
	if len(buffers) < min(spec.depth, minSharedBuffers) {
		putAll(buffers)
		return nil, err
	}
	srq := &sharedQueue{receives: newReceives(spec.lead, spec.size), device: d, spec: spec, users: 1}
	err = d.chargeAndCreate(srq.ringBytes(), func() (err error) {
		srq.verbs, err = d.PD.NewSRQ(verbs.SRQConfig{Depth: spec.depth, SGE: 1})
		return err
	})
	if err != nil {
		putAll(buffers)
		return nil, err
	}
	srq.raw = handle.Get[provider.SRQ](srq.verbs)
	// Borrowing fails only for a closed queue, and nobody else has this one yet.
	srq.queue, _ = d.borrow(provider.List{SRQ: srq.raw, Recv: true})
	if stack, ok := srq.raw.(provider.ReceiveStack); ok {
		// The order does not matter to a loop, and the newest buffer is likely to be in the cache.
		stack.FillNewestFirst()
	}
	d.mu.Lock()
	d.shared[spec] = srq
	d.mu.Unlock()
	srq.addBuffers(buffers)
	d.set.host.Post(srq.attach)
	return srq, nil
}

func (srq *sharedQueue) ringBytes() int { return srq.device.Info.SRQRingBytes(srq.spec.depth, 1) }

// maxCompletions returns the room that the queue needs in a CQ: enough for a full ring, and as many
// again that wait to be polled. It returns 0 for a nil queue.
func (srq *sharedQueue) maxCompletions() int {
	if srq == nil {
		return 0
	}
	return 2 * srq.raw.Depth()
}

// attach has the reactor serve the queue, and posts its first receives. Reactor only.
func (srq *sharedQueue) attach() {
	d := srq.device
	// The table cannot be full. It holds millions, and there is one SRQ for each shape and device.
	srq.key, _ = d.set.shared.Add(srq)
	srq.id = uint64(srq.key)<<keyShift | fromSharedQueue
	srq.attached = true
	d.attachedSRQs = append(d.attachedSRQs, srq)
	// A device may raise the limit event at once for an empty queue, so the receives go first.
	d.submit()
	d.set.lanes.Setup.Go(srq.armLimit)
}

// removeUser undoes useShared. A queue that has failed is dropped with its last user.
func (srq *sharedQueue) removeUser() {
	d := srq.device
	d.mu.Lock()
	defer d.mu.Unlock()
	srq.users--
	if srq.users == 0 && srq.broken {
		d.set.host.Post(srq.drop)
	}
}

// fail ends the queue's links. Later links of the same shape get a new queue. Reactor only.
func (srq *sharedQueue) fail(cause error) {
	d := srq.device
	d.mu.Lock()
	// A queue that is no longer in the device's map is being dropped already, and the queues of a
	// failed device are destroyed with it.
	if !srq.broken && d.shared[srq.spec] == srq && d.failure == nil {
		srq.broken = true
		delete(d.shared, srq.spec)
		if srq.users == 0 {
			d.set.host.Post(srq.drop)
		}
	}
	d.mu.Unlock()
	srq.failure = fmt.Errorf("the shared receive queue on %s failed: %w", d.Info.Name, cause)
	for _, link := range d.numbers.all() {
		if link.shared == srq {
			link.abandon(srq.failure)
		}
	}
}

// dropIdleSharedQueues drops the SRQs that have had no user since the last call. Reactor only.
func (d *Device) dropIdleSharedQueues() {
	for _, srq := range slices.Clone(d.attachedSRQs) {
		d.mu.Lock()
		drop := srq.idle && !srq.broken
		srq.idle = srq.users == 0
		if drop {
			delete(d.shared, srq.spec)
		}
		d.mu.Unlock()
		if drop {
			srq.drop()
		}
	}
}

// drop has an SRQ destroyed that has no users, and is no longer in the device's map. Reactor only.
func (srq *sharedQueue) drop() {
	d := srq.device
	srq.detach()
	d.mu.Lock()
	for _, cq := range d.cqs {
		if cq.reservedFor[srq] {
			delete(cq.reservedFor, srq)
			cq.room += srq.maxCompletions()
		}
	}
	// The lane counts as a user of the device until the queue has been destroyed.
	d.users++
	d.mu.Unlock()
	d.set.lanes.Teardown.Go(func() {
		defer d.Release()
		if err := srq.destroy(); err != nil {
			d.set.log.Warn("could not destroy a shared receive queue", zap.Error(err))
		}
	})
}

// detach takes the queue off the reactor. Buffers that are handed back later go to their pool.
func (srq *sharedQueue) detach() {
	srq.detached = true
	if srq.attached {
		d := srq.device
		d.set.shared.Remove(srq.key)
		d.attachedSRQs = slices.DeleteFunc(d.attachedSRQs, func(other *sharedQueue) bool { return other == srq })
	}
}

// destroy closes the SRQ and frees its buffers. It is slow.
func (srq *sharedQueue) destroy() error {
	d := srq.device
	d.dropSpares()
	d.giveBack(srq.queue, provider.List{SRQ: srq.raw, Recv: true})
	err := srq.verbs.Close()
	d.Budgets.Refund(srq.ringBytes())
	srq.release()
	return err
}
