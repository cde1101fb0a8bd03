package queues

import (
	"errors"
	"fmt"
	"slices"
	"syscall"
	"time"

	"go.uber.org/zap"

	"github.com/rdmaloop/rdmaloop/internal/bufpool"
	"github.com/rdmaloop/rdmaloop/internal/handle"
	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/slots"
	"github.com/rdmaloop/rdmaloop/verbs"
)

type sharedSpec struct{ depth, lead, size int }

// sharedQueue is an SRQ that starts with few buffers, and gains more with its links and its load.
type sharedQueue struct {
	// These belong to the reactor.
	receives
	// buffers counts those in circulation, and lent those that wait in mailboxes.
	buffers, lent int
	// spares counts those that may only stand in for receives that were lost.
	spares int
	// refill is the slots to post next, and vacant those that have no buffer.
	refill, vacant []uint32
	completions    uint64
	links          int
	growing        bool
	// watching is set while a limit event is being followed up, lowAgain if another
	// has come meanwhile, and frozen while the links are being challenged.
	watching, lowAgain, frozen bool
	// dryUntil is when the queue last ceased to be empty.
	dryUntil       time.Time
	attached, gone bool
	key            slots.Key
	failure        error

	device *Device
	spec   sharedSpec
	verbs  *verbs.SRQ
	raw    provider.SRQ

	// The device's lock guards these.
	users        int
	idle, broken bool
}

// mostCompletions allows for a full ring and as many again waiting to be polled.
func (q *sharedQueue) mostCompletions() int {
	if q == nil {
		return 0
	}
	return 2 * q.raw.Depth()
}

// useShared returns the device's SRQ of that shape, which the caller must leave. It is slow.
func (d *Device) useShared(spec sharedSpec) (*sharedQueue, error) {
	d.making.Lock()
	defer d.making.Unlock()
	d.mu.Lock()
	q := d.shared[spec]
	if q != nil {
		q.users++
		q.idle = false
	}
	d.mu.Unlock()
	if q != nil {
		return q, nil
	}

	buffers, err := d.receiveBuffers(spec.firstBuffers(), spec.size)
	if len(buffers) < min(spec.depth, 2) {
		putAll(buffers)
		return nil, err
	}
	var srq *verbs.SRQ
	if err := d.withRing(d.Info.SRQRingBytes(spec.depth, 1), func() (err error) {
		srq, err = d.PD.NewSRQ(verbs.SRQConfig{Depth: spec.depth, SGE: 1})
		return err
	}); err != nil {
		putAll(buffers)
		return nil, err
	}
	q = &sharedQueue{receives: newReceives(spec.lead, spec.size), device: d, spec: spec,
		verbs: srq, raw: handle.Get[provider.SRQ](srq), users: 1}
	// Nobody else has the SRQ yet, so it is open.
	q.queue, _ = d.borrow(provider.List{SRQ: q.raw, Recv: true})
	if stack, ok := q.raw.(provider.ReceiveStack); ok {
		stack.FillNewestFirst()
	}
	d.mu.Lock()
	d.shared[spec] = q
	d.mu.Unlock()
	q.adopt(buffers)
	d.set.host.Post(q.attach)
	return q, nil
}

func (q *sharedQueue) leave() {
	d := q.device
	d.mu.Lock()
	defer d.mu.Unlock()
	if q.users--; q.users == 0 && q.broken {
		d.set.host.Post(q.drop)
	}
}

func (q *sharedQueue) attach() {
	// The table holds millions; an SRQ is made per shape and device.
	q.key, _ = q.device.set.shared.Add(q)
	q.id, q.attached = uint64(q.key)<<keyShift|fromSharedQueue, true
	q.device.sharedQueues = append(q.device.sharedQueues, q)
	// A device may raise the limit event at once for an empty queue, so the receives go first.
	q.device.submit()
	q.device.set.lanes.Setup.Go(q.armLimit)
}

func (q *sharedQueue) adopt(buffers []*bufpool.Buffer) {
	for _, buf := range buffers {
		slot := uint32(len(q.slots))
		if n := len(q.vacant); n > 0 {
			slot, q.vacant = q.vacant[n-1], q.vacant[:n-1]
		} else {
			q.slots = append(q.slots, nil)
		}
		q.buffers++
		q.lent++
		q.refilled(slot, buf)
	}
}

func (q *sharedQueue) refilled(slot uint32, buf *bufpool.Buffer) {
	q.lent--
	q.slots[slot] = buf
	q.refill = append(q.refill, slot)
}

func (q *sharedQueue) gather() {
	if q.surelyPosted() <= 0 {
		q.dryUntil = time.Now()
	}
	batch := &q.device.batch
	first := len(batch.Recvs)
	batch.Recvs = slices.Grow(batch.Recvs, len(q.refill))[:first+len(q.refill)]
	added := batch.Recvs[first:][:len(q.refill)]
	for i, slot := range q.refill {
		q.describe(&added[i], slot, q.slots[slot])
		added[i].Next = 1
	}
	added[0].Queue, added[len(added)-1].Next = q.queue, 0
	q.refill = q.refill[:0]
}

func (q *sharedQueue) refused(at uint32, err error) (tell func()) {
	// The chain has no gaps, and its requests from at on were not taken.
	for more := true; more; at++ {
		wr := &q.device.batch.Recvs[at]
		more = wr.Next != 0
		if wr.Taken {
			continue
		}
		slot := uint32(wr.ID & indexMask)
		q.take(slot).Put()
		q.vacant = append(q.vacant, slot)
		q.buffers, q.spares = q.buffers-1, max(q.spares-1, 0)
	}
	return func() {
		// A full ring only means that a spare was not needed.
		if !errors.Is(err, syscall.ENOMEM) || q.posted == 0 {
			q.fail(postError(err))
		}
	}
}

func (q *sharedQueue) completed(c *verbs.Completion, slot uint32) (hasTurn bool) {
	buf := q.take(slot)
	if buf == nil {
		return true
	}
	q.lent++
	q.completions++
	if 4*q.surelyPosted() <= q.buffers-q.spares {
		q.grow()
	}
	k := q.device.numbers.find(c.QPNumber)
	switch {
	// A flush says nothing new, and may be left over from an earlier QP of that number.
	case k == nil || k.shared != q || c.Status == verbs.StatusFlushed:
		q.refilled(slot, buf)
	case c.Status == verbs.StatusSuccess:
		k.heard = true
		return k.owner.Received(c, buf, slot)
	default:
		k.recvFailed(c, buf, slot)
	}
	return true
}

// short reports whether mailboxes hold so many buffers that the next message must be copied.
func (q *sharedQueue) short() bool { return 4*q.lent > 3*min(q.buffers-q.spares, q.spec.depth) }

func (q *sharedQueue) surelyPosted() int { return int(q.posted) - q.spares }

func (q *sharedQueue) fail(cause error) {
	d := q.device
	d.mu.Lock()
	first := !q.broken && d.shared[q.spec] == q && d.failure == nil
	if first {
		q.broken = true
		delete(d.shared, q.spec)
		if q.users == 0 {
			d.set.host.Post(q.drop)
		}
	}
	d.mu.Unlock()
	q.failure = fmt.Errorf("the shared receive queue on %s failed: %w", d.Info.Name, cause)
	for _, k := range d.numbers.all() {
		if k.shared == q {
			k.abandon(q.failure)
		}
	}
}

func (d *Device) dropIdleSharedQueues() {
	for _, q := range slices.Clone(d.sharedQueues) {
		d.mu.Lock()
		drop := q.idle && !q.broken
		if q.idle = q.users == 0; drop {
			delete(d.shared, q.spec)
		}
		d.mu.Unlock()
		if drop {
			q.drop()
		}
	}
}

// drop destroys an SRQ that has no users and is no longer on offer.
func (q *sharedQueue) drop() {
	d := q.device
	q.detach()
	d.mu.Lock()
	for _, cq := range d.cqs {
		if cq.charged[q] {
			delete(cq.charged, q)
			cq.room += q.mostCompletions()
		}
	}
	d.users++
	d.mu.Unlock()
	d.set.lanes.Teardown.Go(func() {
		defer d.Release()
		if err := q.destroy(); err != nil {
			d.set.log.Warn("could not destroy a shared receive queue", zap.Error(err))
		}
	})
}

func (q *sharedQueue) detach() {
	q.gone = true
	if q.attached {
		q.device.set.shared.Remove(q.key)
		q.device.sharedQueues = slices.DeleteFunc(q.device.sharedQueues, func(other *sharedQueue) bool { return other == q })
	}
}

func (q *sharedQueue) destroy() error {
	q.device.dropSpares()
	q.device.giveBack(q.queue, provider.List{SRQ: q.raw, Recv: true})
	err := q.verbs.Close()
	q.device.Budgets.Refund(q.device.Info.SRQRingBytes(q.spec.depth, 1))
	q.release()
	return err
}
