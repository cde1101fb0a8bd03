package queues

import (
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/rdmaloop/rdmaloop/cmevents"
	"github.com/rdmaloop/rdmaloop/internal/bufpool"
	"github.com/rdmaloop/rdmaloop/internal/handle"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// To create its QP is the slowest part of an accept. So while requests keep coming, each accept is followed
// by the making of a spare QP like its own, and the next link of that shape takes it.
//
// A spare holds a QP and its rings, and nothing else: no buffers, no room in a CQ and no claim on its SRQ or
// device. Whoever destroys those, or runs short of anything, drops the spares first.

const (
	// spareLasts is how long a spare waits to be taken. Requests that are further apart get none.
	spareLasts = time.Second
	// mostSpares is for one loop and device.
	mostSpares = 8
)

// Demand is the requests that one listener gets. Any goroutine may use it, and the zero value is ready.
type Demand struct {
	// The lock of spares guards these.
	latest time.Time
	ended  bool
}

// qpAdopter is what a CM id's handle holds. It is nil where QPs are so cheap that spares would gain nothing.
type qpAdopter = interface{ AdoptQP(*verbs.QP) error }

type spare struct {
	qpShape
	qp     *verbs.QP
	demand *Demand
	expiry *time.Timer
}

// spares is for the whole process, since the loops share the limits on locked memory and on a device's QPs.
var spares struct {
	// making is held shared while a spare is made, and whole while some are dropped. So a drop misses none.
	making sync.RWMutex
	// dropped counts those that were destroyed unused.
	dropped atomic.Uint64

	mu sync.Mutex
	// all includes those being made, which have no qp yet.
	all          []*spare
	lastShortage time.Time
}

// Accepted follows the acceptance of one of d's requests, whose link was made for id from spec.
// It has a spare made if more requests are likely, and never waits.
func (d *Demand) Accepted(id *cmevents.ID, spec LinkSpec, k *Link) {
	if handle.Get[qpAdopter](id) == nil {
		return
	}
	now := time.Now()
	spares.mu.Lock()
	keepsComing := now.Sub(d.latest) < spareLasts
	d.latest = now
	spares.mu.Unlock()
	// A lane that is full has better work, and would gain nothing by doing that of later requests first.
	if setup := k.Device.set.lanes.Setup; keepsComing && setup.Load().Queued == 0 {
		s, shared := &spare{qpShape: k.shapeFor(spec), demand: d}, k.shared
		setup.Go(func() { s.make(shared) })
	}
}

// End destroys the spares that were made for d, and prevents more. It is slow.
func (d *Demand) End() {
	spares.mu.Lock()
	d.ended = true
	spares.mu.Unlock()
	dropSpares(func(s *spare) bool { return s.demand == d })
}

// make gives up at the first obstacle, and without a word: the link that would have taken the QP then makes its own. It is slow.
func (s *spare) make(shared *sharedQueue) {
	spares.making.RLock()
	defer spares.making.RUnlock()
	if !s.device.offers(shared) || !s.enrol() {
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
	s.expiry = time.AfterFunc(spareLasts, func() {
		dropSpares(func(other *spare) bool { return other == s })
	})
}

// offers reports whether new links can still be made on the device and on shared, which may be nil.
func (d *Device) offers(shared *sharedQueue) bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.failure == nil && (shared == nil || d.shared[shared.spec] == shared)
}

// enrol reports whether the spare is within the bounds.
func (s *spare) enrol() bool {
	spares.mu.Lock()
	defer spares.mu.Unlock()
	others := 0
	for _, other := range spares.all {
		if other.device == s.device {
			others++
		}
	}
	if s.demand.ended || others >= mostSpares || time.Since(spares.lastShortage) < spareLasts {
		return false
	}
	spares.all = append(spares.all, s)
	return true
}

// createQP returns nil if it cannot. Unlike withRing it frees no memory to make room, which would wait for this very call.
func (s *spare) createQP() *verbs.QP {
	budgets := s.device.Budgets
	budgets.ShedFirst(dropAllSpares)
	if budgets.Charge(s.ringBytes(), bufpool.Optional) != nil {
		return nil
	}
	qp, err := s.device.PD.NewQP(s.config)
	if err != nil {
		budgets.Refund(s.ringBytes())
	}
	return qp
}

// takeSpare returns a QP in RESET whose rings are charged to the budgets, or nil.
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

func removeSpareLocked(i int) *spare {
	s := spares.all[i]
	spares.all = slices.Delete(spares.all, i, i+1)
	return s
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
		s.destroy(s.qp)
		spares.dropped.Add(1)
	}
}

// dropAllSpares is for when something has run short. None are made for a while, so that the caller gets what they held. It is slow.
func dropAllSpares() {
	spares.mu.Lock()
	spares.lastShortage = time.Now()
	spares.mu.Unlock()
	dropSpares(func(*spare) bool { return true })
}

// dropSpares comes before the destruction of anything that they stand on. It is slow.
func (d *Device) dropSpares() { dropSpares(func(s *spare) bool { return s.device == d }) }

// destroy is for a QP that never was a link's. It is slow.
func (s qpShape) destroy(qp *verbs.QP) {
	if err := qp.Close(); err != nil {
		s.device.set.log.Warn("could not destroy a QP", zap.Uint32("qp", qp.Number()), zap.Error(err))
	}
	s.device.Budgets.Refund(s.ringBytes())
}
