package queues

import (
	"math"

	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// This file has what only a UD link needs: address handles, and the repair of a QP after a failed
// send.

// RoomForAddress reports whether the batch can take another call of Address. If not, it can after
// the next post.
func (link *Link) RoomForAddress() bool { return len(link.Device.batch.AHs) <= math.MaxUint16 }

// Address has wr, the latest request, sent through ah. The caller must have checked RoomForAddress,
// and must keep the address handle open while the request needs it.
func (link *Link) Address(wr *provider.SendWR, ah provider.AH) {
	batch := &link.Device.batch
	count := len(batch.AHs)
	if count == 0 || batch.AHs[count-1] != ah {
		batch.AHs = append(batch.AHs, ah)
	}
	wr.AH = uint16(len(batch.AHs) - 1)
}

// KeepDatagrams has datagrams wait for their receives, on a device that has a buffer for that. lost
// is told how many did not fit in the buffer. It runs on any goroutine, and must not call the
// provider. Any goroutine may call KeepDatagrams.
func (link *Link) KeepDatagrams(lost func(count uint64)) {
	if keeper, ok := link.raw.(provider.DatagramKeeper); ok {
		keeper.KeepDatagrams(lost)
	}
}

// SendsAfter returns how many sends were added after the one that wc completes.
func (link *Link) SendsAfter(wc *verbs.Completion) int {
	return int((link.sent - 1 - uint32(wc.ID)) & indexMask)
}

// SkipFailedSend forgets the failure of a send that did not stop the QP, and frees the slots up to
// that send.
func (link *Link) SkipFailedSend() {
	link.confirmed = link.answered
	link.sendsFailed = false
	link.freeConfirmed()
}

// Suspend stops a link whose QP is going to be revived. The link keeps the receives that are handed
// back meanwhile, and Resume posts them.
func (link *Link) Suspend() {
	link.stopped = true
	link.suspended = true
}

// Revive brings the QP of a suspended link back to RTS after a failed send. Such a send leaves a
// NIC's QP in SQE, and a Soft-RoCE QP in ERROR. allAnswered says whether every send has had its
// completion.
//
// From ERROR, or with sends unanswered, the way leads through RESET. That empties both queues, but
// keeps the QP's number and its groups. Revive reports whether it went that way. It is slow.
func (link *Link) Revive(port uint8, qkey uint32, allAnswered bool) (wasReset bool, err error) {
	current, err := link.QP.Query()
	switch {
	case err != nil:
		return false, err
	case allAnswered && current.State == verbs.StateRTS:
		return false, nil
	case allAnswered && current.State == verbs.StateSQE:
		return false, link.QP.Modify(verbs.QPAttr{State: verbs.StateRTS}, verbs.AttrState)
	}
	attr := verbs.QPAttr{PKeyIndex: current.PKeyIndex, Port: port, QKey: qkey}
	for range maxResets {
		if err := link.QP.Modify(verbs.QPAttr{State: verbs.StateReset}, verbs.AttrState); err != nil {
			return true, err
		}
		err = link.moveToRTS(attr)
		if err == nil || !link.isInError() {
			break
		}
	}
	return true, err
}

// maxResets is how often Revive resets a QP. Soft-RoCE can put a QP back into ERROR just after it
// was reset.
const maxResets = 3

func (link *Link) isInError() bool {
	current, err := link.QP.Query()
	return err == nil && current.State == verbs.StateError
}

// moveToRTS takes a UD QP from RESET to RTS.
func (link *Link) moveToRTS(attr verbs.QPAttr) error {
	transitions := []struct {
		state verbs.QPState
		mask  verbs.QPAttrMask
	}{
		{state: verbs.StateInit, mask: verbs.AttrPKeyIndex | verbs.AttrPort | verbs.AttrQKey},
		{state: verbs.StateRTR},
		{state: verbs.StateRTS, mask: verbs.AttrSendPSN},
	}
	for _, to := range transitions {
		attr.State = to.state
		if err := link.QP.Modify(attr, verbs.AttrState|to.mask); err != nil {
			return err
		}
	}
	return nil
}

// Resume undoes Suspend. Call it after Revive, with that call's wasReset, and from AfterPolling.
// The link must have no tracked requests.
func (link *Link) Resume(wasReset bool) {
	link.freed = link.sent
	link.confirmed = link.sent
	link.answered = link.sent
	link.sendsFailed = false
	link.stopped = false
	link.suspended = false
	if wasReset {
		// The reset has dropped the receives that were posted, without completing them.
		link.recv.posted = 0
		for slot, buf := range link.recv.slots {
			if buf != nil {
				link.Repost(uint32(slot), buf)
			}
		}
	}
	link.endSuspension()
}

// endSuspension posts the receives that were held back or, if the link is stopped, frees them.
func (link *Link) endSuspension() {
	heldBack := link.heldBack
	link.heldBack = nil
	link.suspended = false
	for _, spent := range heldBack {
		link.Repost(spent.Slot, spent.Buf)
	}
}
