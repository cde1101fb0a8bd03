package queues

import (
	"slices"

	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/slots"
	"github.com/rdmaloop/rdmaloop/internal/sys"
)

// This file gives a device its batch. But for giveBack, it runs on the reactor.

// gather completes the batch, and reports whether there is anything in it.
func (d *Device) gather() bool {
	for _, q := range d.sharedQueues {
		if len(q.refill) > 0 {
			q.gather()
		}
	}
	return len(d.batch.Sends)|len(d.batch.Recvs) != 0
}

// submit posts the batch, in one call.
func (d *Device) submit() {
	if d.gather() {
		d.post(nil)
	}
}

// post posts the batch and then, unless it is nil, polls cq. It tells those whose requests were refused.
func (d *Device) post(cq *completionQueue) {
	for _, k := range d.afterPost {
		k.notePosting()
	}
	var refusals []func()
	if d.poster != nil {
		refusals = d.postChains(cq)
	} else {
		refusals = d.postLists()
	}
	d.batch.Reset()
	d.batchNumber++
	if len(d.afterPost) > 0 {
		d.watchTails()
	}
	if d.ownEvents {
		d.ownEvents = false
		d.readChannel(sys.Readable)
	}
	// Owners may add more when they hear, which needs the batch.
	for _, tell := range refusals {
		tell()
	}
	if cq != nil && d.poster == nil {
		cq.poll()
	}
}

func (d *Device) postChains(cq *completionQueue) (refusals []func()) {
	var refused bool
	if cq == nil {
		refused, _, _ = d.poster.PostChains(&d.batch, nil, nil)
	} else {
		var polled int
		var err error
		refused, polled, err = d.poster.PostChains(&d.batch, cq.raw, d.set.fetched.raw())
		cq.note(polled, err)
	}
	if !refused {
		return nil
	}
	b := &d.batch
	for i := range b.Recvs {
		if wr := &b.Recvs[i]; wr.Errno != 0 {
			refusals = append(refusals, d.refuse(wr.ID, uint32(i), d.poster.Refusal(b, i, d.queueOf(wr.ID))))
		}
	}
	for i := range b.Sends {
		if wr := &b.Sends[i]; wr.Errno != 0 {
			refusals = append(refusals, d.refuse(wr.ID, uint32(i), d.poster.Refusal(b, i, d.queueOf(wr.ID))))
		}
	}
	return refusals
}

// postLists posts the batch to a device that takes only lists. A CQ in which that itself completes something is hot afterwards.
func (d *Device) postLists() (refusals []func()) {
	b, lists := &d.batch, &d.lists
	d.eachChain(func(id uint64, first uint32) { lists.AddChain(b, first, d.queueOf(id)) })
	lists.SGEs, lists.Inline, lists.AHs = b.SGEs, b.Inline, b.AHs
	if d.holder != nil {
		d.holder.HoldEvents()
	}
	d.raw.Post(lists)
	d.ownEvents = d.holder != nil && d.holder.ReleaseEvents()
	if slices.ContainsFunc(lists.Lists, func(list provider.List) bool { return list.Err != nil }) {
		refusals = d.refuseLists()
	}
	lists.Reset()
	return refusals
}

func (d *Device) refuseLists() (refusals []func()) {
	next := 0
	d.eachChain(func(id uint64, first uint32) {
		list := &d.lists.Lists[next]
		next++
		if list.Err == nil {
			return
		}
		// Only an SRQ asks where the post stopped, and its chain has no gaps.
		at := first + uint32(min(list.Posted, list.Count-1))
		if list.SRQ != nil {
			d.batch.Recvs[at].Taken = list.Posted == list.Count
		}
		refusals = append(refusals, d.refuse(id, at, list.Err))
	})
	return refusals
}

// eachChain visits the first request of each chain, in the order of their posting.
func (d *Device) eachChain(visit func(id uint64, first uint32)) {
	for i := range d.batch.Recvs {
		if wr := &d.batch.Recvs[i]; wr.Queue != 0 {
			visit(wr.ID, uint32(i))
		}
	}
	for i := range d.batch.Sends {
		if wr := &d.batch.Sends[i]; wr.Queue != 0 {
			visit(wr.ID, uint32(i))
		}
	}
}

// queueOf returns a list that names the queue of the request with that id.
func (d *Device) queueOf(id uint64) provider.List {
	key := slots.Key(id >> keyShift)
	if id&queueMask == fromSharedQueue {
		q, _ := d.set.shared.Get(key)
		return provider.List{SRQ: q.raw, Recv: true}
	}
	k, _ := d.set.links.Get(key)
	return provider.List{QP: k.raw, Recv: id&queueMask == fromRecvQueue}
}

// refuse notes that a post stopped at the request with that id and index, and returns a func that tells the owners of its links.
func (d *Device) refuse(id uint64, index uint32, err error) (tell func()) {
	key := slots.Key(id >> keyShift)
	if id&queueMask == fromSharedQueue {
		q, _ := d.set.shared.Get(key)
		return q.refused(index, err)
	}
	k, _ := d.set.links.Get(key)
	return k.refused(err)
}

// borrow returns the name under which chains go to a queue. On a device that takes only lists, all have one name.
func (d *Device) borrow(queue provider.List) (provider.Queue, error) {
	if d.poster == nil {
		return 1, nil
	}
	return d.poster.Borrow(queue)
}

// giveBack undoes borrow, so that the queue can be destroyed.
func (d *Device) giveBack(name provider.Queue, queue provider.List) {
	if name != 0 && d.poster != nil {
		d.poster.GiveBack(queue)
	}
}
