package queues

import (
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/rdmaloop/rdmaloop/cmevents"
	"github.com/rdmaloop/rdmaloop/internal/bufpool"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// Creating the QP is the slowest part of an accept. So while requests keep coming, each accept is
// followed by the making of a spare QP like the one that it used, which the next link of that shape
// takes.
//
// A spare holds a QP and its rings, and nothing else: no buffers, no room in a CQ, and no claim on
// its SRQ or its device. Whoever destroys a CQ, an SRQ or a device, or runs short of anything, must
// drop the spares first.

const (
	// spareLifetime is how long a spare waits to be taken. Requests that are further apart get no
	// spares, and none are made for this long after a shortage.
	spareLifetime = time.Second
	// maxSpares bounds the spares of one loop on one device.
	maxSpares = 8
)

// Demand tracks the requests that one listener gets, to tell whether spares are worth making. Any
// goroutine may use it, and the zero value is ready. The lock spares.mu guards its fields.
type Demand struct {
	lastAccept time.Time
	ended      bool
}

// spare is a QP that was made ahead of its request. The lock spares.mu guards qp and expiry, which
// are nil while the QP is being made.
type spare struct {
	qpShape
	qp     *verbs.QP
	demand *Demand
	expiry *time.Timer
}

// spares holds the spares of the whole process, because all loops share the limits on locked memory
// and on a device's QPs.
var spares struct {
	// making is held for reading while a spare is made, and for writing while spares are dropped.
	// So a drop misses none.
	making sync.RWMutex
	// dropped counts the spares that were destroyed unused.
	dropped atomic.Uint64

	// mu guards the rest. The list includes the spares that are being made.
	mu           sync.Mutex
	all          []*spare
	lastShortage time.Time
}

// Accepted notes that one of the listener's requests has been accepted, with a link that was made
// for id from spec. If more requests are likely, it has a spare made. It never waits.
func (demand *Demand) Accepted(id *cmevents.ID, spec LinkSpec, link *Link) {
	if shortcutsOf(id).Adopter == nil {
		return
	}
	now := time.Now()
	spares.mu.Lock()
	keepsComing := now.Sub(demand.lastAccept) < spareLifetime
	demand.lastAccept = now
	spares.mu.Unlock()
	if !keepsComing {
		return
	}
	// A lane with a backlog would gain nothing by doing the work of later requests first.
	setup := link.Device.set.lanes.Setup
	if setup.Load().Queued > 0 {
		return
	}
	s := &spare{qpShape: link.shapeFor(spec), demand: demand}
	srq := link.shared
	setup.Go(func() { s.create(srq) })
}

// End destroys the spares that were made for the listener, and prevents more. It is slow.
func (demand *Demand) End() {
	spares.mu.Lock()
	demand.ended = true
	spares.mu.Unlock()
	dropSpares(func(s *spare) bool { return s.demand == demand })
}

// create makes the spare's QP, on srq if that is not nil. It gives up silently at the first
// obstacle, because the link that would have taken the QP then simply makes its own. It is slow.
func (s *spare) create(srq *sharedQueue) {
	spares.making.RLock()
	defer spares.making.RUnlock()
	if !s.device.takesNewLinks(srq) {
		return
	}
	if !s.enrol() {
		return
	}
	qp := s.createQP()
	spares.mu.Lock()
	defer spares.mu.Unlock()
	if qp == nil {
		removeSpareLocked(slices.Index(spares.all, s))
		return
	}
	s.qp = qp
	s.expiry = time.AfterFunc(spareLifetime, func() {
		dropSpares(func(other *spare) bool { return other == s })
	})
}

// takesNewLinks reports whether links can still be made on the device and on srq, which may be nil.
func (d *Device) takesNewLinks(srq *sharedQueue) bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.failure == nil && (srq == nil || d.shared[srq.spec] == srq)
}

// enrol adds the spare to the list, and reports false if the bounds on spares do not allow that.
func (s *spare) enrol() bool {
	spares.mu.Lock()
	defer spares.mu.Unlock()
	onDevice := 0
	for _, other := range spares.all {
		if other.device == s.device {
			onDevice++
		}
	}
	recentShortage := time.Since(spares.lastShortage) < spareLifetime
	if s.demand.ended || onDevice >= maxSpares || recentShortage {
		return false
	}
	spares.all = append(spares.all, s)
	return true
}

// createQP charges the budgets and makes the QP, or returns nil. It must not free memory to make
// room, as chargeAndCreate does: that would drop the spares, and so wait for this very call.
func (s *spare) createQP() *verbs.QP {
	budgets := s.device.Budgets
	budgets.ShedFirst(dropAllSpares)
	if err := budgets.Charge(s.ringBytes(), bufpool.Optional); err != nil {
		return nil
	}
	qp, err := s.device.PD.NewQP(s.config)
	if err != nil {
		budgets.Refund(s.ringBytes())
	}
	return qp
}

// takeSpare returns a spare QP of that shape, or nil. The QP is in RESET, and its rings are charged
// to the budgets.
func takeSpare(shape qpShape) *verbs.QP {
	spares.mu.Lock()
	defer spares.mu.Unlock()
	i := slices.IndexFunc(spares.all, func(s *spare) bool { return s.qp != nil && s.qpShape == shape })
	if i < 0 {
		return nil
	}
	s := removeSpareLocked(i)
	s.expiry.Stop()
	return s.qp
}

// dropSpares destroys the device's spares. It must come before the destruction of the device's PD,
// or of any of its CQs and SRQs. It is slow.
func (d *Device) dropSpares() { dropSpares(func(s *spare) bool { return s.device == d }) }

// dropAllSpares destroys every spare because something has run short. None are made for a while, so
// that the caller can have what they held. It is slow.
func dropAllSpares() {
	spares.mu.Lock()
	spares.lastShortage = time.Now()
	spares.mu.Unlock()
	dropSpares(func(*spare) bool { return true })
}

// dropSpares destroys the spares that match. It is slow.
func dropSpares(match func(*spare) bool) {
	spares.making.Lock()
	defer spares.making.Unlock()
	var unused []*spare
	spares.mu.Lock()
	for i, s := range slices.Backward(spares.all) {
		if match(s) {
			unused = append(unused, removeSpareLocked(i))
		}
	}
	spares.mu.Unlock()
	for _, s := range unused {
		s.expiry.Stop()
		s.destroyUnused(s.qp)
		spares.dropped.Add(1)
	}
}

func removeSpareLocked(i int) *spare {
	s := spares.all[i]
	spares.all = slices.Delete(spares.all, i, i+1)
	return s
}
