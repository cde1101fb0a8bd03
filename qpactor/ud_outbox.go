package qpactor

import (
	"github.com/rdmaloop/rdmaloop/internal/fifo"
	"github.com/rdmaloop/rdmaloop/qpactor/internal/ahcache"
	"github.com/rdmaloop/rdmaloop/qpactor/internal/flow"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// datagramOutbox is an endpoint's send queue. It holds each datagram from the send that accepted it
// until it is settled, which means that it has left or failed. Any goroutine adds to it, and the
// reactor posts from it. The actor's lock guards it.
//
// A datagram usually goes from queued to inFlight. If its address handle has yet to be made, it
// steps aside into pending and comes back through resolved, so that a peer that is slow to find
// holds up no other.
type datagramOutbox struct {
	// queued has the datagrams in the order in which they were accepted.
	queued fifo.Queue[outgoingDatagram]
	// resolved has the datagrams that have waited for their address handle, and have got it.
	resolved fifo.Queue[outgoingDatagram]
	// inFlight has the datagrams that have been posted, in the order in which they will complete.
	inFlight fifo.Queue[outgoingDatagram]
	// retries has the datagrams that a failed QP gave back unsent.
	retries fifo.Queue[outgoingDatagram]
	// pending has the address handles that are being made, each with the datagrams that wait for
	// it.
	pending map[*ahcache.Entry]*pendingHandle
	handles *ahcache.Cache

	// silentPaths has the paths whose latest handle was overdue, and then failed. silentBytes is
	// the cost of all datagrams that wait for silent peers. ud_pending.go explains both.
	silentPaths map[verbs.AHAttr]struct{}
	silentBytes int

	// failure is the first failure that Endpoint.Flush has yet to report.
	failure error
	waiters []*sendsWaiter

	// These are totals since the endpoint opened. Every accepted datagram ends up as sent or
	// unsent.
	accepted    uint64
	sent        uint64
	unsent      uint64
	bytesSent   uint64
	handlesMade uint64
}

// outgoingDatagram is one entry of the outbox. It keeps its bytes until it is settled, because it
// may have to be posted again.
type outgoingDatagram struct {
	claim flow.Claim
	extra sendExtra
	content
	to Peer
	// serial is the number of datagrams that were accepted before this one.
	serial uint64
	// handle is nil until the datagram counts as a user of that entry in the cache.
	handle *ahcache.Entry
}

// payload returns the datagram's bytes, which are always in one piece.
func (d *outgoingDatagram) payload() []byte {
	if d.indirect {
		return d.one[0].bytes()
	}
	return d.small[:d.claim.Size]
}

func (d *outgoingDatagram) discardContent() {
	if d.indirect {
		d.resources().Discard(nil)
	}
}

func (o *datagramOutbox) init(maxHandles int) {
	o.pending = map[*ahcache.Entry]*pendingHandle{}
	o.handles = ahcache.New(maxHandles)
	o.silentPaths = map[verbs.AHAttr]struct{}{}
}

// outstanding returns how many datagrams have been accepted and are not settled yet.
func (o *datagramOutbox) outstanding() int { return int(o.accepted - o.sent - o.unsent) }

// nextQueue returns the queue to post from, or nil if nothing is ready to be posted. Datagrams that
// have come further go first, which keeps the datagrams to any one peer in order.
func (o *datagramOutbox) nextQueue() *fifo.Queue[outgoingDatagram] {
	switch {
	case o.retries.Len() > 0:
		return &o.retries
	case o.resolved.Len() > 0:
		return &o.resolved
	case o.queued.Len() > 0:
		return &o.queued
	}
	return nil
}

// releaseExpiredHandles takes expired address handles away from the datagrams that wait to be
// posted. Each of those then looks up its handle again when it reaches the front of its queue.
func (o *datagramOutbox) releaseExpiredHandles() {
	for _, queue := range []*fifo.Queue[outgoingDatagram]{&o.retries, &o.resolved, &o.queued} {
		for i := range queue.Len() {
			d := queue.At(i)
			if d.handle != nil && d.handle.Expired() {
				o.handles.Release(d.handle)
				d.handle = nil
			}
		}
	}
}
