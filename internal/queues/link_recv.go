package queues

import (
	"slices"

	"github.com/rdmaloop/rdmaloop/internal/bufpool"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// SpentReceive is a receive buffer whose message has been consumed, with the slot for which it was
// lent.
type SpentReceive struct {
	Buf  *bufpool.Buffer
	Slot uint32
}

// Repost takes back the buffer that was lent for slot, or another of the same size, and has it
// posted with the device's next batch. The link owns the buffer from then on.
func (link *Link) Repost(slot uint32, buf *bufpool.Buffer) {
	bufpool.Poison(buf.Mem)
	if link.shared != nil && !link.shared.detached {
		link.shared.repost(slot, buf)
		return
	}
	d := link.Device
	batch := &d.batch
	index := len(batch.Recvs)
	if link.stopped || link.shared != nil || index >= cap(batch.Recvs) {
		link.repostSlowly(slot, buf)
		return
	}
	batch.Recvs = batch.Recvs[:index+1]
	wr := &batch.Recvs[index]
	link.recv.fillRequest(wr, slot, buf)
	if link.recvChain.batch == d.batchNumber {
		batch.Recvs[link.recvChain.last].Next = uint32(index) - link.recvChain.last
	} else {
		link.recvChain.batch = d.batchNumber
		wr.Queue = link.recv.queue
	}
	link.recvChain.last = uint32(index)
	link.recv.slots[slot] = buf
	if link.overrun != nil {
		link.noteStagedRecv()
	}
}

// repostSlowly has the rare cases of Repost: the link posts no more receives, its SRQ has gone, or
// the batch must grow.
func (link *Link) repostSlowly(slot uint32, buf *bufpool.Buffer) {
	switch {
	case link.suspended:
		link.heldBack = append(link.heldBack, SpentReceive{Buf: buf, Slot: slot})
	case link.stopped || link.shared != nil:
		buf.Put()
	default:
		batch := &link.Device.batch
		batch.Recvs = slices.Grow(batch.Recvs, 1)
		link.Repost(slot, buf)
	}
}

// isUnusualRecv reports whether a completion of the link's own receive queue needs more than a call
// of Received. It does if it has failed, if the link watches for an overrun, or if the link is
// draining.
func (link *Link) isUnusualRecv(wc *verbs.Completion) bool {
	return wc.Status != verbs.StatusSuccess || link.overrun != nil || link.onDrained != nil
}

// unusualRecvCompleted routes such a completion, and reports whether the caller still holds the
// turn.
func (link *Link) unusualRecvCompleted(wc *verbs.Completion, buf *bufpool.Buffer, slot uint32) (hasTurn bool) {
	if wc.Status != verbs.StatusSuccess {
		link.recvFailed(wc, buf, slot)
	} else {
		if link.overrun != nil {
			link.overrun.noteReceived(link)
		}
		if !link.owner.Received(wc, buf, slot) {
			return false
		}
	}
	link.checkDrained()
	return true
}

// recvFailed tells the owner of a failed receive, and takes its buffer back.
func (link *Link) recvFailed(wc *verbs.Completion, buf *bufpool.Buffer, slot uint32) {
	if link.overrun != nil {
		link.overrun.noteFlush()
	}
	const isReceive = true
	link.owner.Failed(wc, isReceive)
	if !link.stopped && link.QP.Type() == verbs.RC {
		// An RC QP has failed for good, and a NIC would flush the receive again at once.
		link.stopped = true
	}
	link.Repost(slot, buf)
}

// ReceivesAreLow reports whether inboxes hold most of the buffers of the link's SRQ. The owner must
// then copy a message that has to wait, and repost its buffer at once.
func (link *Link) ReceivesAreLow() bool { return link.shared != nil && link.shared.isMostlyLent() }

// NoteShortage counts a message that had to be copied because ReceivesAreLow, and has the SRQ grow.
func (link *Link) NoteShortage() {
	link.Device.set.Shortages.Receives.Add(1)
	link.shared.grow()
}

// RanDry reports whether the link's SRQ has been empty at any time since the owner's last sweep. If
// so, the peer may have sent without being heard. Call it only from the owner's Sweep.
func (link *Link) RanDry() bool {
	srq := link.shared
	if srq == nil {
		return false
	}
	isDry := srq.surelyPosted() <= 0 || srq.frozen
	return isDry || srq.dryUntil.After(link.Device.set.sweptSince)
}
