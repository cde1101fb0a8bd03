package queues

import "time"

// overrunWindow is how soon after the receives ran out a QP must stop for that to be the likely cause.
const overrunWindow = 500 * time.Millisecond

// overrunSigns tells whether a link's own receive queue was empty when its QP stopped. On kernel iWARP
// a message that finds no receive ends the connection without a word, and this is the only evidence.
type overrunSigns struct {
	// fresh counts the receives posted since the CQ was last seen empty, for the emptied'th
	// time. They may have come too late for a message that the next poll shows.
	fresh   int32
	emptied uint64
	// ranOut is set if the latest message may have taken the last receive. It came at
	// the time at, when the link had made sent requests.
	ranOut bool
	at     time.Time
	sent   uint32
	// flushed is set once the QP has flushed a receive, and outlived if that was long after at.
	flushed, outlived bool
}

func (o *overrunSigns) posted(emptied uint64, n int) {
	if o.emptied != emptied {
		o.fresh, o.emptied = 0, emptied
	}
	o.fresh += int32(n)
}

func (o *overrunSigns) received(k *Link) {
	// A driver posts a list one receive at a time, so the rest can be too late although the first was taken.
	left := k.recv.posted - k.stagedRecvs
	onlyFreshAreLeft := o.emptied == k.cq.emptied && left <= o.fresh
	o.ranOut = left == 0 || onlyFreshAreLeft
	if o.ranOut {
		o.at, o.sent = time.Now(), k.sent
	}
}

func (o *overrunSigns) sawFlush() {
	if !o.flushed {
		o.flushed, o.outlived = true, time.Since(o.at) > overrunWindow
	}
}

// NoReceiveWasLeft reports, after Drain, whether a QP that does not wait for receives had used them all when
// it stopped. Receives that were posted just too late do not count, unless a later send shows that the QP lived on.
func (k *Link) NoReceiveWasLeft() bool {
	o := k.overrun
	return o != nil && o.ranOut && (!o.flushed || !o.outlived && int32(k.confirmed-o.sent) <= 0)
}
