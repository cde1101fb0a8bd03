package reactor

import (
	"time"
	"unsafe"

	"github.com/rdmaloop/rdmaloop/cmevents"
	"github.com/rdmaloop/rdmaloop/internal/bufpool"
	"github.com/rdmaloop/rdmaloop/internal/lane"
	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/queues"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// These are the former names of what is now in package queues.
type (
	Traits   = queues.Traits
	LinkSpec = queues.LinkSpec
	Cargo    = queues.Cargo
	Spent    = queues.Spent
	Small    = queues.Small
	Device   struct{ queues.Device }
	Link     struct{ *queues.Link }
)

// SlotOf is queues.SlotOf.
var SlotOf = queues.SlotOf

type compatLanes struct {
	lane.Set
	Connect, Address *lane.Lane
	entries          map[Sweeper]*SweepEntry
}

func withCompat(s lane.Set) compatLanes {
	return compatLanes{s, s.Blocking, s.Blocking, map[Sweeper]*SweepEntry{}}
}

// Traits is Queues.Traits.
func (r *Reactor) Traits(dev *verbs.Device) *Traits { return r.Queues.Traits(dev) }

// Device is Queues.Device.
func (r *Reactor) Device(dev *verbs.Device) (*Device, error) {
	d, err := r.Queues.Device(dev)
	return (*Device)(unsafe.Pointer(d)), err
}

// IsIWARP reports whether the device's transport is iWARP.
func (d *Device) IsIWARP() bool { return d.Info.Transport == provider.TransportIWARP }

// NewLink is queues.Device.NewLink.
func (d *Device) NewLink(id *cmevents.ID, spec LinkSpec, owner queues.LinkOwner) (*Link, error) {
	k, err := d.Device.NewLink(id, spec, owner)
	if err != nil {
		return nil, err
	}
	return &Link{k}, nil
}

// Gather is queues.Link.Gather for a pool's buffer.
func (k *Link) Gather(wr *provider.SendWR, buf *bufpool.Buffer, offset, length int) {
	k.Link.Gather(wr, queues.SpanOf(buf, offset, length))
}

type enrolled struct {
	r *Reactor
	Sweeper
}

func (e enrolled) Sweep(elapsed time.Duration) time.Duration {
	limit := e.Sweeper.Sweep(elapsed)
	if limit == 0 {
		delete(e.r.Lanes.entries, e.Sweeper)
	}
	return limit
}

// Enrol is SweepWithin for a sweeper that has no entry.
func (r *Reactor) Enrol(s Sweeper, limit time.Duration) {
	r.Lanes.entries[s] = &SweepEntry{Sweeper: enrolled{r, s}}
	r.SweepWithin(r.Lanes.entries[s], limit)
}

// SweepFor sweeps all who were enrolled, once, soon enough for limit.
func (r *Reactor) SweepFor(limit time.Duration) {
	for _, e := range r.Lanes.entries {
		r.SweepWithin(e, limit)
	}
}

// AfterSends is queues.Link.AfterSends for work alone.
func (k *Link) AfterSends(work queues.Work) { k.Link.AfterSends(Cargo{Work: work}) }
