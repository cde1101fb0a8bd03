package queues

import (
	"errors"
	"fmt"
	"syscall"

	"github.com/rdmaloop/rdmaloop/cmevents"
	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/slots"
	"github.com/rdmaloop/rdmaloop/internal/sys"
)

// This file posts a device's batch, in which the requests for one queue form a chain. A provider
// either takes the chains as they are (postChains), or needs each copied into a list of adjacent
// requests (postLists). Except for giveBack and borrow, it runs on the reactor.

// Submit posts all that has been gathered, with one call for each device. Reactor only.
func (s *Set) Submit() {
	for _, d := range s.attached {
		d.submit()
	}
}

// submit posts the device's batch, if there is anything in it.
func (d *Device) submit() {
	if d.completeBatch() {
		d.post(nil)
	}
}

// completeBatch adds the receives that the SRQs have got back, and reports whether the batch then
// holds anything.
func (d *Device) completeBatch() bool {
	for _, srq := range d.attachedSRQs {
		if len(srq.toPost) > 0 {
			srq.addToBatch()
		}
	}
	// One test covers both lengths.
	return len(d.batch.Sends)|len(d.batch.Recvs) != 0
}

// post posts the batch and begins a new one. It tells the owners of any requests that were refused.
// If cq is not nil, it also polls that CQ.
func (d *Device) post(cq *completionQueue) {
	for _, link := range d.toldOfPost {
		link.notePosting()
	}
	var refusals []func()
	if d.chainPoster != nil {
		refusals = d.postChains(cq)
	} else {
		refusals = d.postLists()
	}
	d.batch.Reset()
	d.batchNumber++
	if len(d.toldOfPost) > 0 {
		d.watchTails()
	}
	if d.postRaisedEvents {
		d.postRaisedEvents = false
		d.readChannel(sys.Readable)
	}
	// Owners may add requests when they hear of a refusal, so they are told once the batch is free.
	for _, tellOwners := range refusals {
		tellOwners()
	}
	if cq != nil && d.chainPoster == nil {
		cq.poll()
	}
}

// postChains posts the batch as it stands and, if cq is not nil, polls that CQ in the same call. It
// returns a func for each refusal, which tells the owners.
func (d *Device) postChains(cq *completionQueue) (refusals []func()) {
	var refused bool
	if cq == nil {
		refused, _, _ = d.chainPoster.PostChains(&d.batch, nil, nil)
	} else {
		var polled int
		var err error
		refused, polled, err = d.chainPoster.PostChains(&d.batch, cq.raw, d.set.fetched.raw())
		cq.notePoll(polled, err)
	}
	if !refused {
		return nil
	}
	return d.findRefusedChains()
}

// postLists posts the batch to a device that takes only lists of requests, one list for each chain.
// It returns a func for each refusal, which tells the owners.
func (d *Device) postLists() (refusals []func()) {
	batch := &d.batch
	lists := &d.lists
	d.eachChain(func(id uint64, first uint32) {
		// Reset has left the list empty.
		list := extend(&lists.Lists)
		d.nameQueue(list, id)
		lists.AddChain(batch, first, list)
	})
	// The lists share the batch's payloads. As one statement, this pays for one write barrier.
	lists.SGEs, lists.Inline, lists.AHs = batch.SGEs, batch.Inline, batch.AHs

	// The post may itself complete requests. Their events are held back from the descriptor, and
	// post fetches them directly.
	if d.eventHolder != nil {
		d.eventHolder.HoldEvents()
	}
	d.raw.Post(lists)
	if d.eventHolder != nil {
		d.postRaisedEvents = d.eventHolder.ReleaseEvents()
	}

	for i := range lists.Lists {
		if lists.Lists[i].Err != nil {
			refusals = d.findRefusedLists()
			break
		}
	}
	lists.Reset()
	return refusals
}

// eachChain visits the first request of each chain, in the order in which the chains are posted.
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

// nameQueue makes an empty list name the queue of the request with that id.
func (d *Device) nameQueue(list *provider.List, id uint64) {
	key := slots.Key(id >> keyShift)
	list.Recv = id&queueMask != fromSendQueue
	if id&queueMask == fromSharedQueue {
		srq, _ := d.set.shared.Get(key)
		list.SRQ = srq.raw
		return
	}
	link, _ := d.set.links.Get(key)
	list.QP = link.raw
}

// findRefusedChains notes each request at which postChains stopped.
func (d *Device) findRefusedChains() (refusals []func()) {
	batch := &d.batch
	note := func(id uint64, index int) {
		var queue provider.List
		d.nameQueue(&queue, id)
		err := d.chainPoster.Refusal(batch, index, queue)
		refusals = append(refusals, d.noteRefusal(id, uint32(index), err))
	}
	for i := range batch.Recvs {
		if wr := &batch.Recvs[i]; wr.Errno != 0 {
			note(wr.ID, i)
		}
	}
	for i := range batch.Sends {
		if wr := &batch.Sends[i]; wr.Errno != 0 {
			note(wr.ID, i)
		}
	}
	return refusals
}

// findRefusedLists notes each request at which postLists stopped.
func (d *Device) findRefusedLists() (refusals []func()) {
	next := 0
	d.eachChain(func(id uint64, first uint32) {
		list := &d.lists.Lists[next]
		next++
		if list.Err == nil {
			return
		}
		// This index is right only for a chain with no gaps. An SRQ's chain has none, and only an
		// SRQ uses the index.
		stoppedAt := first + uint32(min(list.Posted, list.Count-1))
		if list.SRQ != nil {
			d.batch.Recvs[stoppedAt].Taken = list.Posted == list.Count
		}
		refusals = append(refusals, d.noteRefusal(id, stoppedAt, list.Err))
	})
	return refusals
}

// noteRefusal records that a post stopped at the request with that id, and that index in the batch.
// It returns a func that tells the owners of the links concerned.
func (d *Device) noteRefusal(id uint64, index uint32, err error) (tellOwners func()) {
	key := slots.Key(id >> keyShift)
	if id&queueMask == fromSharedQueue {
		srq, _ := d.set.shared.Get(key)
		return srq.noteRefusal(index, err)
	}
	link, _ := d.set.links.Get(key)
	return link.noteRefusal(err)
}

// explainPostError takes EIO for the removal of the device. A doorbell can fail in that way before
// the removal has been reported.
func explainPostError(err error) error {
	if errors.Is(err, syscall.EIO) {
		return fmt.Errorf("%w: %w", cmevents.ErrDeviceRemoved, err)
	}
	return err
}

// anyQueue is the name of every queue on a device that takes only lists. There the name serves only
// to mark the first request of a chain.
const anyQueue provider.Queue = 1

// borrow returns the name by which a chain addresses the queue. The queue cannot be destroyed until
// giveBack.
func (d *Device) borrow(queue provider.List) (provider.Queue, error) {
	if d.chainPoster == nil {
		return anyQueue, nil
	}
	return d.chainPoster.Borrow(queue)
}

// giveBack undoes borrow. A name of 0 stands for a queue that was never borrowed.
func (d *Device) giveBack(name provider.Queue, queue provider.List) {
	if name != 0 && d.chainPoster != nil {
		d.chainPoster.GiveBack(queue)
	}
}
