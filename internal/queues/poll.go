package queues

import (
	"unsafe"

	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/slots"
	"github.com/rdmaloop/rdmaloop/internal/wire"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// All of this file runs on the reactor.

const (
	pollBatch = 128
	// While a CQ fills each poll, so many follow one another with no post between them, so that more messages share a doorbell or a frame.
	pollsPerPost = 5
	// More completions than this in one poll are a load, whatever they are.
	fewCompletions = 32
)

// fetched is the result of the latest poll. It belongs to the turn and not to a goroutine's stack,
// because a callback can cost the goroutine its turn, and the next holder then routes the rest.
type fetched struct {
	// from is nil once all are routed.
	from        *completionQueue
	next, count uint
	// emptied is set if the CQ is known to hold nothing that came before the present pass.
	emptied     bool
	err         error
	completions [pollBatch]verbs.Completion
}

// raw is the completions as a provider fills them in. The two types have one layout, which a test of package verbs holds.
func (f *fetched) raw() []provider.Completion {
	return (*[pollBatch]provider.Completion)(unsafe.Pointer(&f.completions))[:]
}

// HeatAll has every CQ polled, armed or not.
func (s *Set) HeatAll() {
	for _, d := range s.attached {
		for _, cq := range d.polled {
			cq.heat()
		}
	}
}

// Poll posts what has been gathered, and polls the hot CQs in turn until one has completions. It returns how many. Route must follow.
func (s *Set) Poll() int {
	f := &s.fetched
	if f.from != nil {
		f.emptied = false
		s.Submit()
		return max(int(f.count-f.next), 1)
	}
	if s.streak > 0 && s.latest < len(s.hot) {
		s.hot[s.latest].poll()
		if f.count > 0 {
			return s.countStreak()
		}
		// The peers may only be waiting for what has yet to be posted, so this is no sign of idleness.
		s.streak = 0
		s.endRouting()
	}
	if len(s.hot) == 0 {
		s.Submit()
	}
	// A device that fails meanwhile can take its CQs away.
	for left := len(s.hot); left > 0 && len(s.hot) > 0; left-- {
		s.latest++
		if s.latest >= len(s.hot) {
			s.latest = 0
		}
		s.hot[s.latest].postAndPoll()
		if f.count > 0 {
			return s.countStreak()
		}
		s.endRouting()
	}
	return 0
}

// countStreak decides whether the next poll goes on with the same CQ, and returns the size of this one.
func (s *Set) countStreak() int {
	f := &s.fetched
	s.streak++
	// On a crowded device, each connection must still be in the cache when its requests are posted.
	if f.count < pollBatch || s.streak == pollsPerPost || f.from.device.crowded() {
		s.streak = 0
	}
	return int(f.count)
}

// Messages counts the messages among the completions that wait for Route, and stops at two. A receive
// of no more than a managed frame's header is taken for a control frame, which has no callback. A large poll counts as two.
func (s *Set) Messages() (count int) {
	f := &s.fetched
	if f.count-f.next > fewCompletions {
		return 2
	}
	for i := f.next; i < f.count && count < 2; i++ {
		if c := &f.completions[i%pollBatch]; c.ID&queueMask != fromSendQueue && c.Length > wire.HeaderSize {
			count++
		}
	}
	return count
}

// Route gives the completions of the latest poll to their owners. It reports false, and stops, if a callback has cost the caller the turn.
func (s *Set) Route() (hasTurn bool) {
	f := &s.fetched
	for f.next < f.count {
		c := &f.completions[f.next%pollBatch]
		f.next++
		key, index := slots.Key(c.ID>>keyShift), uint32(c.ID&indexMask)
		if c.ID&queueMask == fromSharedQueue {
			if q, ok := s.shared.Get(key); ok && !q.completed(c, index) {
				return false
			}
			continue
		}
		k, ok := s.links.Get(key)
		if !ok {
			continue
		}
		if c.ID&queueMask == fromSendQueue {
			k.sendCompleted(c, index)
			continue
		}
		hasTurn = true
		switch buf := k.recv.take(index); {
		case buf == nil:
		case k.needsCare(c):
			hasTurn = k.recvCompletedWithCare(c, buf, index)
		default:
			hasTurn = k.owner.Received(c, buf, index)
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

// endRouting does what waits for a poll's last completion to be routed.
func (s *Set) endRouting() {
	f := &s.fetched
	cq := f.from
	f.from = nil
	if f.err != nil {
		cq.fail(f.err)
	}
	if f.count > 0 && len(cq.device.starving.waiters) > 0 {
		cq.device.starving.feed()
	}
	if f.emptied {
		cq.emptied++
	}
	if cq.barriers.Len() > 0 {
		cq.passBarriers(f.emptied)
	}
}

// Arm arms the hot CQs and routes what came before that. It gives up once it has routed more than most completions.
// It runs no callback, so the caller must not be in a pass.
func (s *Set) Arm(most int) {
	s.fetched.emptied, s.streak = false, 0
	s.Route()
	for polled := 0; len(s.hot) > 0 && polled <= most; {
		last := len(s.hot) - 1
		cq := s.hot[last]
		if !cq.armed && cq.failure == nil {
			if err := cq.verbs.Arm(); err != nil {
				cq.fail(err)
			}
			cq.armed = true
		}
		// Arming says nothing of entries that came before it.
		cq.hot, s.hot = false, s.hot[:last]
		cq.poll()
		polled += int(s.fetched.count)
		s.Route()
		if polled > most {
			cq.heat()
		}
	}
}

// Armed reports whether a descriptor will announce the next completion of every CQ.
func (s *Set) Armed() bool { return len(s.hot) == 0 }

// poll fetches the CQ's next completions.
func (cq *completionQueue) poll() {
	if cq.failure != nil {
		cq.note(0, nil)
		return
	}
	cq.note(cq.raw.Poll(cq.device.set.fetched.raw()))
}

// postAndPoll is Submit and then poll, with one call for this CQ's device where that allows it.
func (cq *completionQueue) postAndPoll() {
	d := cq.device
	for _, other := range d.set.attached {
		if other != d {
			other.submit()
		}
	}
	if cq.failure == nil && d.gather() {
		d.post(cq)
		return
	}
	d.submit()
	cq.poll()
}

// note takes the result of a poll.
func (cq *completionQueue) note(count int, err error) {
	f := &cq.device.set.fetched
	f.from, f.next, f.count, f.emptied, f.err = cq, 0, uint(count), count < pollBatch, err
	cq.polled += uint64(count)
	if cq.device.crowded() {
		cq.device.warm(f.completions[:count])
	}
}
