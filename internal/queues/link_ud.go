package queues

import (
	"math"

	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// RoomForAddress reports whether the batch can take another Address. If not, it can after the next post.
func (k *Link) RoomForAddress() bool { return len(k.Device.batch.AHs) <= math.MaxUint16 }

// SendsAfter returns how many sends were added after the one that c completes.
func (k *Link) SendsAfter(c *verbs.Completion) int {
	return int((k.sent - 1 - uint32(c.ID)) & indexMask)
}

// KeepDatagrams has datagrams wait for their receives, on a device that has a buffer for that. lost is
// as in provider.DatagramKeeper. Any goroutine may call it.
func (k *Link) KeepDatagrams(lost func(count uint64)) {
	if keeper, ok := k.raw.(provider.DatagramKeeper); ok {
		keeper.KeepDatagrams(lost)
	}
}

// CarryOn frees the slots up to a send that has just failed without stopping the QP.
func (k *Link) CarryOn() {
	k.confirmed, k.sendsFailed = k.answered, false
	k.freeConfirmed()
}

// Suspend is Stop for a UD QP that will be revived. The link keeps the receives that it cannot post for Resume.
func (k *Link) Suspend() { k.stopped, k.suspended = true, true }

// Revive brings a UD QP back to RTS after a failed send, which leaves a NIC's
// in SQE and Soft-RoCE's in ERROR. From ERROR, or unless every send has been
// answered, the way leads through RESET, which empties both queues but keeps
// the QP's number and groups. The link must be suspended. It is slow.
func (k *Link) Revive(port uint8, qkey uint32, answered bool) (wasReset bool, err error) {
	now, err := k.QP.Query()
	switch {
	case err != nil:
		return false, err
	case answered && now.State == verbs.StateRTS:
		return false, nil
	case answered && now.State == verbs.StateSQE:
		return false, k.QP.Modify(verbs.QPAttr{State: verbs.StateRTS}, verbs.AttrState)
	}
	for _, step := range []struct {
		state verbs.QPState
		mask  verbs.QPAttrMask
	}{
		{verbs.StateReset, 0},
		{verbs.StateInit, verbs.AttrPKeyIndex | verbs.AttrPort | verbs.AttrQKey},
		{verbs.StateRTR, 0},
		{verbs.StateRTS, verbs.AttrSendPSN},
	} {
		attr := verbs.QPAttr{State: step.state, PKeyIndex: now.PKeyIndex, Port: port, QKey: qkey}
		if err := k.QP.Modify(attr, verbs.AttrState|step.mask); err != nil {
			return true, err
		}
	}
	return true, nil
}

// Resume undoes Suspend after Revive and AfterPolling. The link must have tracked nothing.
func (k *Link) Resume(wasReset bool) {
	k.freed, k.confirmed, k.answered = k.sent, k.sent, k.sent
	k.stopped, k.suspended, k.sendsFailed = false, false, false
	if wasReset {
		k.recv.posted = 0
		for slot, buf := range k.recv.slots {
			if buf != nil {
				k.Repost(uint32(slot), buf)
			}
		}
	}
	k.endSuspension()
}

// endSuspension posts the receives that were kept back or, if the link is stopped, frees them.
func (k *Link) endSuspension() {
	unposted := k.unposted
	k.suspended, k.unposted = false, nil
	for _, s := range unposted {
		k.Repost(s.Slot, s.Buf)
	}
}
