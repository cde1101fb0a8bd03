package queues

import (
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
	switch {
	case k.shared != nil && !k.shared.gone:
		k.shared.refilled(slot, buf)
	case k.suspended:
		k.unposted = append(k.unposted, Spent{buf, slot})
	case k.stopped || k.shared != nil:
		buf.Put()
	default:
		k.stage()
		st, b := &k.Device.staged, &k.Device.batch
		index := int32(len(st.recvs))
		if k.recvs.count == 0 {
			k.recvs.first = index
		} else {
			st.recvs[k.recvs.last].next = index
		}
		k.recvs.last = index
		k.recvs.count++
		k.recv.slots[slot] = buf
		k.recv.posted++
		sgeIndex := uint32(len(b.SGEs))
		k.recv.describe(&extend(&st.recvs).RecvWR, extend(&b.SGEs), sgeIndex, slot, buf)
	}
}

func (k *Link) gatherRecvs() {
	d := k.Device
	list := d.addList(k)
	list.QP, list.Recv, list.First, list.Count = k.raw, true, int32(len(d.batch.Recvs)), k.recvs.count
	if k.overrun != nil {
		k.overrun.posted(k.cq.emptied, int(k.recvs.count))
	}
	for at := k.recvs.first; k.recvs.count > 0; k.recvs.count-- {
		staged := &d.staged.recvs[at]
		d.batch.Recvs = append(d.batch.Recvs, staged.RecvWR)
		at = staged.next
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

func (k *Link) recvCompleted(c *verbs.Completion, slot uint32) (hasTurn bool) {
	buf := k.recv.take(slot)
	if buf == nil {
		return true
	}
	if c.Status != verbs.StatusSuccess {
		k.recvFailed(c, buf, slot)
	} else {
		if k.overrun != nil {
			k.overrun.received(k)
		}
		if !k.owner.Received(c, buf, slot) {
			// Only an open link runs a callback, and Drain looks for itself at what had come before it.
			return false
		}
	}
	if k.drained != nil {
		k.checkDrained()
	}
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
