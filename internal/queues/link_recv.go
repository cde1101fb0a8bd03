package queues

import (
	"slices"

	"github.com/rdmaloop/rdmaloop/internal/bufpool"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// Spent is a receive buffer that is ready to be reposted.
type Spent struct {
	Buf  *bufpool.Buffer
	Slot uint32
}

// Repost hands back the buffer lent for slot, or another of its size.
func (k *Link) Repost(slot uint32, buf *bufpool.Buffer) {
	bufpool.Poison(buf.Mem)
	if k.shared != nil && !k.shared.gone {
		k.shared.refilled(slot, buf)
		return
	}
	d, b := k.Device, &k.Device.batch
	index := len(b.Recvs)
	if k.stopped || k.shared != nil || index >= cap(b.Recvs) {
		k.repostSlowly(slot, buf)
		return
	}
	b.Recvs = b.Recvs[:index+1]
	wr := &b.Recvs[index]
	k.recv.describe(wr, slot, buf)
	if k.recvs.batch == d.batchNumber {
		b.Recvs[k.recvs.last].Next = uint32(index) - k.recvs.last
	} else {
		k.recvs.batch, wr.Queue = d.batchNumber, k.recv.queue
	}
	k.recvs.last = uint32(index)
	k.recv.slots[slot] = buf
	if k.overrun != nil {
		k.noteStagedRecv()
	}
}

// repostSlowly is Repost for a link that posts no more receives, or a batch that must grow.
func (k *Link) repostSlowly(slot uint32, buf *bufpool.Buffer) {
	switch b := &k.Device.batch; {
	case k.suspended:
		k.unposted = append(k.unposted, Spent{buf, slot})
	case k.stopped || k.shared != nil:
		buf.Put()
	default:
		b.Recvs = slices.Grow(b.Recvs, 1)
		k.Repost(slot, buf)
	}
}

func (k *Link) noteStagedRecv() {
	if k.stagedRecvs == 0 {
		k.Device.afterPost = append(k.Device.afterPost, k)
	}
	k.stagedRecvs++
}

// notePosting is for a link in afterPost, just before the post.
func (k *Link) notePosting() {
	if k.stagedRecvs > 0 {
		k.overrun.posted(k.cq.emptied, int(k.stagedRecvs))
		k.stagedRecvs = 0
	}
}

// ReceivesAreLow reports whether mailboxes hold most of the SRQ's buffers.
func (k *Link) ReceivesAreLow() bool { return k.shared != nil && k.shared.short() }

// NoteShortage says that a message had to be copied because ReceivesAreLow.
func (k *Link) NoteShortage() {
	k.Device.set.Shortages.Receives.Add(1)
	k.shared.grow()
}

// RanDry reports whether the SRQ has been empty since the owner's last sweep,
// so that the peer may have gone unheard. Call it from Sweep.
func (k *Link) RanDry() bool {
	q := k.shared
	return q != nil && (q.surelyPosted() <= 0 || q.frozen || q.dryUntil.After(k.Device.set.sweptSince))
}

// needsCare reports whether a receive has failed, or its link watches for an overrun or is draining.
func (k *Link) needsCare(c *verbs.Completion) bool {
	return c.Status != verbs.StatusSuccess || k.overrun != nil || k.drained != nil
}

// recvCompletedWithCare takes a receive that needsCare.
func (k *Link) recvCompletedWithCare(c *verbs.Completion, buf *bufpool.Buffer, slot uint32) (hasTurn bool) {
	if c.Status != verbs.StatusSuccess {
		k.recvFailed(c, buf, slot)
	} else {
		if k.overrun != nil {
			k.overrun.received(k)
		}
		if !k.owner.Received(c, buf, slot) {
			return false
		}
	}
	k.checkDrained()
	return true
}

func (k *Link) recvFailed(c *verbs.Completion, buf *bufpool.Buffer, slot uint32) {
	if k.overrun != nil {
		k.overrun.sawFlush()
	}
	k.owner.Failed(c, true)
	// An RC QP has failed for good, and a NIC would flush the receive again at once.
	k.stopped = k.stopped || k.QP.Type() == verbs.RC
	k.Repost(slot, buf)
}
