package queues

import (
	"fmt"
	"math"

	"github.com/rdmaloop/rdmaloop/internal/bufpool"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// RoomForAddress reports whether the batch can take another Address. If not, it can in the next turn.
func (k *Link) RoomForAddress() bool { return len(k.Device.batch.AHs) <= math.MaxUint16 }

// SendsAfter returns how many sends were added after the one that c completes.
func (k *Link) SendsAfter(c *verbs.Completion) int {
	return int((k.sent - 1 - uint32(c.ID)) & indexMask)
}

// SlotOf returns the slot of the receive that c completes.
func SlotOf(c *verbs.Completion) uint32 { return uint32(c.ID & indexMask) }

// Revive brings a UD QP back to RTS after a failed send, which leaves a NIC's
// in SQE and Soft-RoCE's in ERROR. From ERROR, or unless every send has been
// answered, the way leads through RESET, which empties both queues but keeps
// the QP's number and groups. The link must be stopped. It is slow.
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

// SpareReceives returns n buffers for slots whose own were given up while the link was stopped. It is slow.
func (k *Link) SpareReceives(n, size int) ([]*bufpool.Buffer, error) {
	buffers, err := k.Device.receiveBuffers(n, size)
	if err != nil {
		putAll(buffers)
		return nil, fmt.Errorf("get receive buffers: %w", err)
	}
	return buffers, nil
}

// Resume undoes Stop after Revive and AfterPolling. The link must have tracked nothing.
func (k *Link) Resume(wasReset bool) {
	k.freed, k.confirmed, k.answered = k.sent, k.sent, k.sent
	k.stopped, k.sendsFailed = false, false
	k.inFlight.Store(0)
	if !wasReset {
		return
	}
	k.recv.posted = 0
	for slot, buf := range k.recv.slots {
		if buf != nil {
			k.Repost(uint32(slot), buf)
		}
	}
}
