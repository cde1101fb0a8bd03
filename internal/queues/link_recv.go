package queues

import (
	"github.com/rdmaloop/rdmaloop/internal/bufpool"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// Repost hands back the buffer lent for slot, or another of its size.
func (k *Link) Repost(slot uint32, buf *bufpool.Buffer) { k.RepostAll([]Spent{{buf, slot}}) }

// Spent is a receive buffer that is ready to be reposted.
type Spent struct {
	Buf  *bufpool.Buffer
	Slot uint32
}

// RepostAll is Repost for many, at less cost for each.
func (k *Link) RepostAll(spent []Spent) {
	if k.shared != nil && !k.shared.gone {
		for _, s := range spent {
			bufpool.Poison(s.Buf.Mem)
			k.shared.refilled(s.Slot, s.Buf)
		}
		return
	}
	if k.stopped || k.shared != nil {
		if k.suspended {
			k.unposted = append(k.unposted, spent...)
			return
		}
		for _, s := range spent {
			s.Buf.Put()
		}
		return
	}
	b := &k.Device.batch
	list := k.Device.addList(k)
	list.QP, list.Recv, list.First, list.Count = k.raw, true, int32(len(b.Recvs)), int32(len(spent))
	wrs, sges := k.recv.reserve(b, len(spent))
	if k.overrun != nil {
		k.overrun.posted(k.cq.emptied, len(spent))
	}
	first := uint32(len(b.SGEs) - len(spent))
	for i, s := range spent {
		bufpool.Poison(s.Buf.Mem)
		k.recv.slots[s.Slot] = s.Buf
		k.recv.describe(&wrs[i], &sges[i], first+uint32(i), s.Slot, s.Buf)
	}
}

// ReceivesAreLow reports whether mailboxes hold most of the SRQ's buffers.
func (k *Link) ReceivesAreLow() bool { return k.shared != nil && k.shared.short() }

// ShortOfReceives reports whether a message just received must be copied, and its buffer reposted at once.
func (k *Link) ShortOfReceives() bool {
	if !k.ReceivesAreLow() {
		return false
	}
	k.Device.set.Shortages.Receives.Add(1)
	k.shared.grow()
	return true
}

// RanDry reports whether the SRQ has been empty since the owner's last sweep,
// so that the peer may have gone unheard. Call it from Sweep.
func (k *Link) RanDry() bool {
	q := k.shared
	return q != nil && (q.surelyPosted() <= 0 || q.frozen || q.dryUntil.After(k.Device.set.sweptSince))
}

func (k *Link) recvCompleted(c *verbs.Completion, slot uint32) {
	buf := k.recv.take(slot)
	if buf == nil {
		return
	}
	if c.Status == verbs.StatusSuccess {
		if k.overrun != nil {
			k.overrun.received(k)
		}
		k.owner.Received(c, buf, slot)
	} else {
		k.recvFailed(c, buf, slot)
	}
	if k.drained != nil {
		k.checkDrained()
	}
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
