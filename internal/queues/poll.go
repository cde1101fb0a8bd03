package queues

import (
	"unsafe"

	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/slots"
	"github.com/rdmaloop/rdmaloop/internal/wire"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// This file fetches completions and routes them to their owners. All of it runs on the reactor.

const (
	// pollBatch is the most completions that one poll fetches, and so the most that one pass
	// routes.
	pollBatch = 128
	// pollsPerPost is how many polls may follow one another with no post between them, while each
	// comes back full. More messages then share a doorbell, or a frame.
	pollsPerPost = 5
	// maxCountedCompletions is the largest poll that Messages looks through. A larger one shows
	// that the loop is under load, whatever it holds.
	maxCountedCompletions = 32
)

// fetched is the result of the latest poll. It is kept in the Set and not on a goroutine's stack,
// because a callback can cost that goroutine the turn, and the next holder must then route the
// rest.
type fetched struct {
	// from is the CQ that was polled. It is nil once all its completions have been routed.
	from *completionQueue
	// The completions from next up to count have yet to be routed.
	next, count uint
	// emptied is set if the CQ is known to hold nothing that came before the present pass.
	emptied     bool
	err         error
	completions [pollBatch]verbs.Completion
}

// raw returns the array of completions as the type that a provider fills in. A test in package
// verbs makes sure that the two types have the same layout.
func (f *fetched) raw() []provider.Completion {
	return (*[pollBatch]provider.Completion)(unsafe.Pointer(&f.completions))[:]
}

// Poll posts what has been gathered, and polls the active CQs in rotation until one has
// completions. It returns how many that one had. Route must follow. Reactor only.
func (s *Set) Poll() int {
	f := &s.fetched
	if f.from != nil {
		// The previous goroutine lost the turn while it was routing. This pass finishes its poll.
		f.emptied = false
		s.Submit()
		return max(int(f.count-f.next), 1)
	}
	if s.fullPolls > 0 && s.lastPolled < len(s.active) {
		// The last poll came back full, so the same CQ is polled again before the next post.
		s.active[s.lastPolled].poll()
		if f.count > 0 {
			return s.countFullPolls()
		}
		// The peers may only be waiting for what has yet to be posted, so the loop is not idle.
		s.fullPolls = 0
		s.endRouting()
	}
	if len(s.active) == 0 {
		s.Submit()
	}
	// A post can find that its device has failed, which takes that device's CQs out of the list.
	for left := len(s.active); left > 0 && len(s.active) > 0; left-- {
		s.lastPolled++
		if s.lastPolled >= len(s.active) {
			s.lastPolled = 0
		}
		s.active[s.lastPolled].postAndPoll()
		if f.count > 0 {
			return s.countFullPolls()
		}
		s.endRouting()
	}
	return 0
}

// postAndPoll posts the batches of all devices, and then polls this CQ. Where this CQ's device
// allows it, one call does both for that device.
func (cq *completionQueue) postAndPoll() {
	d := cq.device
	for _, other := range d.set.attached {
		if other != d {
			other.submit()
		}
	}
	if cq.failure == nil && d.completeBatch() {
		d.post(cq)
		return
	}
	d.submit()
	cq.poll()
}

// poll fetches the CQ's next completions, without posting.
func (cq *completionQueue) poll() {
	if cq.failure != nil {
		cq.notePoll(0, nil)
		return
	}
	count, err := cq.raw.Poll(cq.device.set.fetched.raw())
	cq.notePoll(count, err)
}

// notePoll records the result of a poll of this CQ, for Route.
func (cq *completionQueue) notePoll(count int, err error) {
	f := &cq.device.set.fetched
	f.from = cq
	f.next = 0
	f.count = uint(count)
	f.emptied = count < pollBatch
	f.err = err
	cq.polled += uint64(count)
	if cq.device.exceedsCache() {
		cq.device.prefetchReceivers(f.completions[:count])
	}
}

// countFullPolls decides whether the next Poll stays with the same CQ and puts off the post. It
// returns the number of completions in the present poll.
func (s *Set) countFullPolls() int {
	f := &s.fetched
	s.fullPolls++
	// With many links, the post must come while the connections of this poll are still in the
	// cache.
	if f.count < pollBatch || s.fullPolls == pollsPerPost || f.from.device.exceedsCache() {
		s.fullPolls = 0
	}
	return int(f.count)
}

// Messages tells whether the completions that wait for Route hold no message, one, or several, by
// returning 0, 1 or 2. A receive that is no longer than a managed frame's header is taken for a
// control frame, which has no callback and so does not count. Reactor only.
func (s *Set) Messages() (count int) {
	const several = 2
	f := &s.fetched
	if f.count-f.next > maxCountedCompletions {
		return several
	}
	for i := f.next; i < f.count && count < several; i++ {
		wc := &f.completions[i%pollBatch]
		if wc.ID&queueMask != fromSendQueue && wc.Length > wire.HeaderSize {
			count++
		}
	}
	return count
}

// Route gives the completions of the latest poll to their owners, which may run callbacks. If one
// of those costs the caller the turn, Route stops at once and reports false. Reactor only.
func (s *Set) Route() (hasTurn bool) {
	f := &s.fetched
	for f.next < f.count {
		// The remainder changes nothing, and spares the bounds check.
		wc := &f.completions[f.next%pollBatch]
		f.next++
		key := slots.Key(wc.ID >> keyShift)
		index := uint32(wc.ID & indexMask)

		if wc.ID&queueMask == fromSharedQueue {
			srq, ok := s.shared.Get(key)
			if ok && !srq.recvCompleted(wc, index) {
				return false
			}
			continue
		}
		link, ok := s.links.Get(key)
		if !ok {
			// The link has been destroyed.
			continue
		}
		if wc.ID&queueMask == fromSendQueue {
			link.sendCompleted(wc, index)
			continue
		}

		buf := link.recv.take(index)
		if buf == nil {
			continue
		}
		if link.isUnusualRecv(wc) {
			hasTurn = link.unusualRecvCompleted(wc, buf, index)
		} else {
			hasTurn = link.owner.Received(wc, buf, index)
		}
		if !hasTurn {
			return false
		}
	}
	if f.from != nil {
		s.endRouting()
	}
	return true
}

// endRouting does the work that has to wait until a poll's last completion has been routed.
func (s *Set) endRouting() {
	f := &s.fetched
	cq := f.from
	f.from = nil
	if f.err != nil {
		cq.fail(f.err)
	}
	// Completions may have freed buffers.
	if f.count > 0 && len(cq.device.bufferWait.links) > 0 {
		cq.device.bufferWait.wakeAll()
	}
	if f.emptied {
		cq.timesEmptied++
	}
	if cq.barriers.Len() > 0 {
		cq.passBarriers(f.emptied)
	}
}
