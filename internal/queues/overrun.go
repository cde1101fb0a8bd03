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
	// ranOut is set if the latest message may have taken the last receive. last then says more, and
	// lies outside the link so as to cost the message path no cache line.
	ranOut bool
	last   *emptying
}

type emptying struct {
	at time.Time
	// sent is the link's count of requests at that time.
	sent uint32
	// flushed is set once the QP has flushed a receive, and outlived if that was long afterwards.
	flushed, outlived bool
}

func (o *overrunSigns) posted(emptied uint64, n int) {
	if o.emptied != emptied {
		o.fresh, o.emptied = 0, emptied
	}
	o.fresh += int32(n)
}

func (o *overrunSigns) received(k *Link) {
	o.ranOut = k.recv.posted == 0 || o.emptied == k.cq.emptied && k.recv.posted == o.fresh
	if !o.ranOut {
		return
	}
	if o.last == nil {
		o.last = new(emptying)
	}
	*o.last = emptying{at: time.Now(), sent: k.sent}
}

func (o *overrunSigns) flushed() {
	if o.ranOut && !o.last.flushed {
		o.last.flushed, o.last.outlived = true, time.Since(o.last.at) > overrunWindow
	}
}

// NoReceiveWasLeft reports, after Drain, whether all the link's own receives had been used when its QP
// stopped. Receives that were posted just too late do not count, unless a later send shows that the QP lived on.
func (k *Link) NoReceiveWasLeft() bool {
	o := &k.overrun
	return o.ranOut && (!o.last.flushed || !o.last.outlived && int32(k.confirmed-o.last.sent) <= 0)
}
