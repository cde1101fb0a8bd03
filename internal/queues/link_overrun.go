package queues

import "time"

// overrunWindow is how soon after the receives ran out a QP must stop, for that to be the likely
// cause.
const overrunWindow = 500 * time.Millisecond

// overrunDetector works out whether a link's own receive queue was empty when its QP stopped. On
// kernel iWARP, a message that finds no receive ends the connection with no error, and this is the
// only evidence of why. It belongs to the reactor.
type overrunDetector struct {
	// fresh counts the receives that have been posted since the CQ was last seen empty. They may
	// have come too late for a message that the next poll shows.
	fresh int32
	// freshSince is the CQ's timesEmptied when that count began.
	freshSince uint64
	// ranOut is set if the latest message may have taken the last receive. If so, ranOutAt is when
	// it came, and sentAtRanOut is how many requests the link had made by then.
	ranOut       bool
	ranOutAt     time.Time
	sentAtRanOut uint32
	// flushed is set once the QP has flushed a receive. flushedLate is set if the first flush came
	// more than overrunWindow after ranOutAt.
	flushed, flushedLate bool
}

// NoReceiveWasLeft reports whether a QP that does not wait for receives had used them all when it
// stopped. Receives that were posted just too late do not count, unless a later send shows that the
// QP lived on. Call it after Drain.
func (link *Link) NoReceiveWasLeft() bool {
	o := link.overrun
	if o == nil || !o.ranOut {
		return false
	}
	if !o.flushed {
		return true
	}
	laterSendSucceeded := int32(link.confirmed-o.sentAtRanOut) > 0
	return !o.flushedLate && !laterSendSucceeded
}

// noteStagedRecv counts a receive that has been added to the batch.
func (link *Link) noteStagedRecv() {
	if link.stagedRecvs == 0 {
		link.Device.toldOfPost = append(link.Device.toldOfPost, link)
	}
	link.stagedRecvs++
}

// notePosting counts the link's receives in the batch as fresh. It is called just before the post.
func (link *Link) notePosting() {
	if link.stagedRecvs > 0 {
		link.overrun.notePosted(link.cq.timesEmptied, link.stagedRecvs)
		link.stagedRecvs = 0
	}
}

func (o *overrunDetector) notePosted(timesEmptied uint64, count int32) {
	if o.freshSince != timesEmptied {
		o.fresh = 0
		o.freshSince = timesEmptied
	}
	o.fresh += count
}

// noteReceived decides whether the message that the link has just received may have taken its last
// receive.
func (o *overrunDetector) noteReceived(link *Link) {
	left := link.recv.posted - link.stagedRecvs
	// A driver posts a list one receive at a time. So the rest of the fresh receives can have come
	// too late even though the first receive of the list was in time.
	onlyFreshAreLeft := o.freshSince == link.cq.timesEmptied && left <= o.fresh
	o.ranOut = left == 0 || onlyFreshAreLeft
	if o.ranOut {
		o.ranOutAt = time.Now()
		o.sentAtRanOut = link.sent
	}
}

func (o *overrunDetector) noteFlush() {
	if !o.flushed {
		o.flushed = true
		o.flushedLate = time.Since(o.ranOutAt) > overrunWindow
	}
}
