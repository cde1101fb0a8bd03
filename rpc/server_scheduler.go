package rpc

import (
	"slices"
	"sync"
	"time"

	"github.com/rdmaloop/rdmaloop/internal/fifo"
	"github.com/rdmaloop/rdmaloop/internal/window"
)

// windowRule is tighter than a connection's own, because a call that joins waits behind the window
// twice: with its slices, and with its answer.
var windowRule = window.Rule{Least: 1 << 20, Slack: 30 * time.Microsecond}

// scheduler deals the slices of a session's transfers to its connections. That one mechanism gives
// fairness, cancelling, striping and failover. It has two rules:
//
//   - Every transfer may have one slice under way. A connection serves those in order, so the
//     transfers take turns.
//   - Further slices go only to a connection whose window has room. So a newcomer finds a short
//     queue, and a quicker rail gets more slices.
//
// It has no goroutine. Whoever brings a transfer or a result starts the next slices. Its lock is
// taken after the session's, and is never held while a slice is started.
type scheduler struct {
	mu sync.Mutex
	// waiting holds, in turn, the transfers that have bytes yet to start.
	waiting fifo.Queue[*transfer]
	conns   []*serverConn
}

// add lets a connection, which is on that device of the client, carry slices.
func (s *scheduler) add(conn *serverConn, device deviceNumber) {
	s.mu.Lock()
	defer s.mu.Unlock()
	conn.device = device
	s.conns = append(s.conns, conn)
}

func (s *scheduler) remove(conn *serverConn) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.conns = slices.DeleteFunc(s.conns, func(other *serverConn) bool { return other == conn })
}

// addKeys lets a call's transfers use more of the client's devices. It returns how many descriptors
// it has added.
func (s *scheduler) addKeys(call *Call, sets []keySet) (added int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, set := range sets {
		if call.keysFor(set.device) == nil {
			call.offer.keys = append(call.offer.keys, newOfferKeys(set))
			added += len(set.parts)
		}
	}
	// The oldest sets are for devices that have gone.
	call.offer.keys = slices.Delete(call.offer.keys, 0, max(len(call.offer.keys)-2*maxKeySets, 0))
	return added
}

// keysFor returns the call's keys for a device of the client, or nil. It needs the scheduler's
// lock.
func (c *Call) keysFor(device deviceNumber) *offerKeys {
	for i := range c.offer.keys {
		if c.offer.keys[i].device == device {
			return &c.offer.keys[i]
		}
	}
	return nil
}

// takeWhole returns all of a transfer as one slice, if it is short enough, and otherwise nil. The
// caller must move that itself, and so polls for the result, which spares other threads a wake-up.
func (s *scheduler) takeWhole(t *transfer) *slice {
	call := t.call
	conn := call.conn
	if t.size > longTransfer || conn.session.hasRails() {
		return nil
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	keys := call.keysFor(conn.device)
	mostSegments := t.rest.Len() + len(keys.parts)
	isOneSlice := conn.window.InFlight() == 0 || t.size <= conn.window.SliceSize()
	if !isOneSlice || mostSegments > maxSliceSegments {
		return nil
	}
	whole := t.cut(conn, keys, t.size)
	conn.window.Start(whole.size, time.Now)
	return whole
}

// begin starts a transfer, whose done is signalled when it is over.
func (s *scheduler) begin(t *transfer) {
	s.mu.Lock()
	*s.waiting.AddFront() = t
	s.runAndUnlock()
}

// stop starts no more slices of a transfer. It does nothing if all have been started.
func (s *scheduler) stop(t *transfer, cause error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if t.rest.Len() > 0 {
		t.fail(cause)
		s.dropLocked(t)
		t.signalIfOver()
	} else {
		t.stopped = cause
	}
}

func (s *scheduler) dropLocked(t *transfer) {
	s.waiting.DeleteFunc(func(other **transfer) bool { return *other == t })
}

func (t *transfer) signalIfOver() {
	if t.out == 0 && t.rest.Len() == 0 {
		t.done <- struct{}{}
	}
}

// advanceAndUnlock counts one of the things that a slice is due. After the last it ends the slice,
// and starts others in its place.
func (s *scheduler) advanceAndUnlock(sl *slice) {
	sl.due--
	if sl.due > 0 {
		s.mu.Unlock()
		return
	}
	t := sl.transfer
	sl.conn.window.Finish(sl.size, time.Now)
	wasWaiting := t.rest.Len() > 0
	if sl.end() {
		sl.conn.session.server.counts.slicesResent.Add(1)
	}
	sl.recycle()
	switch isWaiting := t.rest.Len() > 0; {
	case isWaiting && !wasWaiting:
		*s.waiting.AddFront() = t
	case wasWaiting && !isWaiting:
		s.dropLocked(t)
	}
	t.signalIfOver()
	s.runAndUnlock()
}

// run starts all the slices that the rules allow.
func (s *scheduler) run() {
	s.mu.Lock()
	s.runAndUnlock()
}

func (s *scheduler) runAndUnlock() {
	for {
		next := s.nextSliceLocked()
		s.mu.Unlock()
		if next == nil {
			return
		}
		next.start()
		s.mu.Lock()
	}
}

// nextSliceLocked cuts a slice from the first transfer that may start one, and sends that transfer
// to the back of the line. It returns nil if none may.
func (s *scheduler) nextSliceLocked() *slice {
	for range s.waiting.Len() {
		t := s.waiting.Pop()
		conn := s.pickConnLocked(t)
		if conn == nil {
			s.waiting.Push(t)
			continue
		}
		next := t.cut(conn, t.call.keysFor(conn.device), conn.window.SliceSize())
		conn.window.Start(next.size, time.Now)
		if t.rest.Len() > 0 {
			s.waiting.Push(t)
		}
		return next
	}
	return nil
}

// pickConnLocked returns the connection for a transfer's next slice, or nil if that must wait.
func (s *scheduler) pickConnLocked(t *transfer) (best *serverConn) {
	for _, conn := range s.conns {
		mayStart := t.out == 0 || conn.window.HasRoom()
		if mayStart && s.mayCarryLocked(conn, t.call) && (best == nil || t.prefers(conn, best)) {
			best = conn
		}
	}
	return best
}

// mayCarryLocked reports whether a call's slices may go on a connection. Bulk data keeps off the
// main connection, except for one short offer at a time, or if no rail can take it.
func (s *scheduler) mayCarryLocked(conn *serverConn, call *Call) bool {
	if !call.conn.session.hasRails() {
		return conn == call.conn
	}
	if call.keysFor(conn.device) == nil {
		return false
	}
	if conn.role == roleBulk || call.Offered() <= bulkSize {
		return true
	}
	if call.Offered() <= shortOffer && conn.window.InFlight() == 0 {
		return true
	}
	canTakeIt := func(other *serverConn) bool { return other.role == roleBulk && call.keysFor(other.device) != nil }
	return !slices.ContainsFunc(s.conns, canTakeIt)
}

// prefers reports whether a is better than b for the transfer's next slice. A connection with room
// is best, then one that is nearer to the handler's memory, and then one with less under way.
func (t *transfer) prefers(a, b *serverConn) bool {
	if a.window.HasRoom() != b.window.HasRoom() {
		return a.window.HasRoom()
	}
	if a.role != b.role && a.window.InFlight() == b.window.InFlight() && t.call.Offered() > bulkSize {
		return a.role == roleBulk
	}
	// A distance can cost a system call, and two connections on one device are equally far.
	if a.actor.Memory() != b.actor.Memory() {
		buffer := t.rest.At(0).Buffer
		distanceOfA := a.actor.Memory().DistanceTo(buffer)
		distanceOfB := b.actor.Memory().DistanceTo(buffer)
		if distanceOfA != distanceOfB {
			return distanceOfA < distanceOfB
		}
	}
	return a.window.InFlight() < b.window.InFlight()
}
