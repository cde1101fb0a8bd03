package queues

import (
	"errors"
	"slices"
	"syscall"
	"time"

	"github.com/rdmaloop/rdmaloop/internal/bufpool"
	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/slots"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// This file has an SRQ's part in the path of a message. srq_life.go makes and ends an SRQ,
// srq_growth.go adds buffers to it, and srq_watch.go frees it from half-arrived messages.

// sharedSpec is the shape of an SRQ. A device has one SRQ for each shape in use. The fields are
// those of RecvDepth, RecvLead and RecvSize in a LinkSpec.
type sharedSpec struct{ depth, lead, size int }

// sharedQueue is an SRQ that starts with few buffers, and gains more with its links and its load.
// Each group of its fields says who may touch it.
type sharedQueue struct {
	// These belong to the reactor.
	receives
	// buffers counts all the queue's buffers, and lent counts those of them that owners hold.
	buffers, lent int
	// standIns counts the buffers that were added for receives which may have been lost (see
	// addStandIn). The queue cannot tell whether those were lost, so it does not rely on the extra
	// buffers.
	standIns int
	// toPost holds the slots whose buffers go into the next batch, and vacant those that have no
	// buffer.
	toPost, vacant []uint32
	// completions counts the receives that have completed.
	completions uint64
	// links counts the started links that use the queue.
	links int
	// growing is set while more buffers are being fetched, and for a while after that has failed.
	growing bool
	// watching is set while a limit event is being followed up, and lowAgain if another came
	// meanwhile.
	watching, lowAgain bool
	// frozen is set while the links are being probed, because nothing completes.
	frozen bool
	// dryUntil is when the queue last ceased to be empty.
	dryUntil time.Time
	// attached is set once the reactor has begun to serve the queue, and detached once it has
	// stopped.
	attached, detached bool
	// key finds the queue in the set's table.
	key     slots.Key
	failure error

	// These never change.
	device *Device
	spec   sharedSpec
	verbs  *verbs.SRQ
	raw    provider.SRQ

	// The device's lock guards these. users counts the links that hold the queue, started or not.
	users int
	// idle is set if the queue has had no user since the last trim, and broken is set once it has
	// failed.
	idle, broken bool
}

// recvCompleted routes a completion to the link whose QP took the receive. It reports whether the
// caller still holds the turn.
func (srq *sharedQueue) recvCompleted(wc *verbs.Completion, slot uint32) (hasTurn bool) {
	buf := srq.take(slot)
	if buf == nil {
		return true
	}
	srq.lent++
	srq.completions++
	// The queue grows when no more than a quarter of its buffers are left with the device.
	if 4*srq.surelyPosted() <= srq.sureBuffers() {
		srq.grow()
	}
	link := srq.device.numbers.find(wc.QPNumber)
	switch {
	case link == nil || link.shared != srq || wc.Status == verbs.StatusFlushed:
		// A flush tells the owner nothing new, and may be left over from an earlier QP of that
		// number.
		srq.repost(slot, buf)
	case wc.Status == verbs.StatusSuccess:
		link.hasReceived = true
		return link.owner.Received(wc, buf, slot)
	default:
		link.recvFailed(wc, buf, slot)
	}
	return true
}

// surelyPosted returns how many receives are posted, assuming that all the receives which may have
// been lost really were.
func (srq *sharedQueue) surelyPosted() int { return int(srq.posted) - srq.standIns }

// sureBuffers returns how many buffers are in circulation, on the same assumption.
func (srq *sharedQueue) sureBuffers() int { return srq.buffers - srq.standIns }

// isMostlyLent reports whether owners hold more than three quarters of the buffers.
func (srq *sharedQueue) isMostlyLent() bool {
	return 4*srq.lent > 3*min(srq.sureBuffers(), srq.spec.depth)
}

// repost takes back a buffer that was lent, for the next batch.
func (srq *sharedQueue) repost(slot uint32, buf *bufpool.Buffer) {
	srq.lent--
	srq.slots[slot] = buf
	srq.toPost = append(srq.toPost, slot)
}

// addToBatch adds the receives of toPost, which must not be empty, to the batch as one chain with
// no gaps.
func (srq *sharedQueue) addToBatch() {
	if srq.surelyPosted() <= 0 {
		srq.dryUntil = time.Now()
	}
	batch := &srq.device.batch
	first := len(batch.Recvs)
	batch.Recvs = slices.Grow(batch.Recvs, len(srq.toPost))[:first+len(srq.toPost)]
	added := batch.Recvs[first:][:len(srq.toPost)]
	for i, slot := range srq.toPost {
		srq.fillRequest(&added[i], slot, srq.slots[slot])
		added[i].Next = 1
	}
	added[0].Queue = srq.queue
	added[len(added)-1].Next = 0
	srq.toPost = srq.toPost[:0]
}

// noteRefusal frees the buffers of the receives that the device has refused, which are those of the
// queue's chain from that index of the batch on. It returns a func that tells the owners, if need
// be.
func (srq *sharedQueue) noteRefusal(index uint32, err error) (tellOwners func()) {
	for {
		wr := &srq.device.batch.Recvs[index]
		if !wr.Taken {
			srq.vacate(uint32(wr.ID & indexMask))
		}
		if wr.Next == 0 {
			break
		}
		index++
	}
	return func() {
		// A full ring means only that a stand-in was not needed.
		ringIsFull := errors.Is(err, syscall.ENOMEM) && srq.posted != 0
		if !ringIsFull {
			srq.fail(explainPostError(err))
		}
	}
}

// vacate takes the buffer of a slot out of circulation. A full ring shows that a stand-in was not
// needed, so if there are stand-ins, their count falls too.
func (srq *sharedQueue) vacate(slot uint32) {
	srq.take(slot).Put()
	srq.vacant = append(srq.vacant, slot)
	srq.buffers--
	srq.standIns = max(srq.standIns-1, 0)
}
