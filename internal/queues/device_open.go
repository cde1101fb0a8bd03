package queues

import (
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"
	"time"

	"github.com/rdmaloop/rdmaloop/internal/bufpool"
	"github.com/rdmaloop/rdmaloop/internal/handle"
	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/sys"
	"github.com/rdmaloop/rdmaloop/internal/topology"
	"github.com/rdmaloop/rdmaloop/verbs"
)

const (
	// One link's sends may hold 1/32 of the memory limit, but at least 32 KiB and at most 8 MiB, so
	// that a stalled peer cannot take the buffers of all the others.
	linkShareDivisor = 32
	minLinkShare     = 32 << 10
	maxLinkShare     = 8 << 20

	// alignReceivesFrom is the least size of a receive buffer whose payload is aligned. Receives
	// are many and stay posted, so only large ones are worth the bytes that alignment wastes.
	alignReceivesFrom = 16 * bufpool.Alignment

	// trimEvery is how long buffers and SRQs may lie unused before their memory is given back.
	trimEvery = 10 * time.Second
)

// Vetted may be added to the rights given to PD.Register. It says that the memory is known to be
// fit for those rights, which spares Register a look at the process's memory map.
const Vetted = verbs.Access(provider.AccessVetted)

// Device returns the loop's state for dev, opened. The caller must Release it. It is slow.
func (s *Set) Device(dev *verbs.Device) (*Device, error) {
	if dev == nil {
		return nil, errors.New("no RDMA device is tied to this address")
	}
	d, err := s.acquire(dev)
	if d == nil && err == nil {
		d, err = s.queryAndReserve(dev)
	}
	if err != nil {
		return nil, err
	}
	if err := d.Open(); err != nil {
		d.Release()
		return nil, err
	}
	return d, nil
}

// Reserve returns this loop's state for the same RDMA device as other, which may be another loop's.
// The caller must Release it. Reserve never waits, so any goroutine may call it, but the result may
// not be open yet: call [Device.Open] before using its PD.
func (s *Set) Reserve(other *Device) (*Device, error) {
	return s.reserve(other.Verbs, other.MaxTransfer)
}

func (s *Set) acquire(dev *verbs.Device) (*Device, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.acquireLocked(dev)
}

// acquireLocked acquires the loop's state for dev. If the loop has none that is usable, it returns
// nil and no error.
func (s *Set) acquireLocked(dev *verbs.Device) (*Device, error) {
	if s.sealed {
		return nil, ErrClosed
	}
	d := s.devices[dev]
	if d == nil || d.Acquire() != nil {
		return nil, nil
	}
	return d, nil
}

// queryAndReserve asks dev for its largest transfer and reserves the loop's state for dev, unless
// another caller has done so in the meantime. It is slow.
func (s *Set) queryAndReserve(dev *verbs.Device) (*Device, error) {
	s.queryMu.Lock()
	defer s.queryMu.Unlock()
	d, err := s.acquire(dev)
	if d != nil || err != nil {
		return d, err
	}
	return s.reserve(dev, queryMaxTransfer(dev))
}

// queryMaxTransfer asks the device's first port for the most bytes of one request. It is slow.
func queryMaxTransfer(dev *verbs.Device) int {
	port, err := handle.Get[provider.Device](dev).Port(1)
	if err != nil || port.MaxMessageSize == 0 {
		return bufpool.MaxSize
	}
	return int(min(port.MaxMessageSize, bufpool.MaxSize))
}

// reserve acquires the loop's state for dev, and makes it first if there is none.
func (s *Set) reserve(dev *verbs.Device, maxTransfer int) (*Device, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	d, err := s.acquireLocked(dev)
	if d != nil || err != nil {
		return d, err
	}
	d = s.newDevice(dev, maxTransfer)
	s.devices[dev] = d
	return d, nil
}

// newDevice returns a Device with one user. It fills in all that needs no slow call.
func (s *Set) newDevice(dev *verbs.Device, maxTransfer int) *Device {
	d := &Device{
		Traits:      *s.newTraits(dev),
		Verbs:       dev,
		MaxTransfer: maxTransfer,
		set:         s,
		raw:         handle.Get[provider.Device](dev),
		users:       1,
		shared:      map[sharedSpec]*sharedQueue{},
		regions:     map[io.Closer]struct{}{},
		sinks:       map[*bufpool.Pool]struct{}{},
		batchNumber: 1,
	}
	d.chainPoster, _ = d.raw.(provider.ChainPoster)
	d.LinkShare = int(min(max(d.Budgets.Limit()/linkShareDivisor, minLinkShare), maxLinkShare))
	const noPeerAccess = 0
	d.Sends = d.newPool(noPeerAccess, bufpool.Alignment)
	d.Reads = d.newPool(noPeerAccess, bufpool.Alignment)
	d.Receives = d.newPool(noPeerAccess, alignReceivesFrom)
	return d
}

// newPool makes a pool whose slabs are registered on the device, with the given rights for peers.
func (d *Device) newPool(remote verbs.Access, alignFrom int) *bufpool.Pool {
	// Nobody looks at a pool's bytes before their completion, so they may land in any order.
	access := remote | verbs.AccessLocalWrite | verbs.AccessRelaxedOrdering | Vetted
	register := func(mem []byte) (uint32, io.Closer, error) {
		if err := d.Open(); err != nil {
			return 0, nil, err
		}
		mr, err := d.PD.Register(mem, access)
		if err != nil {
			return 0, nil, err
		}
		return mr.LKey(), slabMR{MR: mr}, nil
	}
	return bufpool.NewPool(register, d.Budgets, alignFrom)
}

// slabMR is the registration of a pool's slab. It is a bufpool.Relocated, because the device's
// address for a slab can differ from the process's. That is so for a link's private pool for READs
// (see sink), on a device that reuses keys.
type slabMR struct{ *verbs.MR }

// Addr returns the slab's address as the device knows it.
func (mr slabMR) Addr() uint64 { return mr.Remote().Addr }

// Open makes the device's PD and event channels, once. The first call is slow, and so is any call
// that has to wait for it. After a failure, later users of the RDMA device get a fresh Device.
func (d *Device) Open() error {
	d.openOnce.Do(func() {
		d.openErr = d.open()
		if d.openErr == nil {
			d.set.host.Post(d.attach)
			return
		}
		d.mu.Lock()
		defer d.mu.Unlock()
		if d.failure == nil {
			d.failure = d.openErr
		}
	})
	return d.openErr
}

func (d *Device) open() (err error) {
	d.Place = topology.System.NIC(d.Info.Name)
	d.PD, err = d.Verbs.NewPD()
	if err != nil {
		return err
	}
	d.channel, err = d.Verbs.NewCompChannel()
	if err != nil {
		return err
	}
	d.eventHolder, _ = handle.Get[provider.CompChannel](d.channel).(provider.EventHolder)
	d.async, err = d.Verbs.NewAsyncQueue()
	return err
}

// attach has the reactor serve a device that has just been opened. Reactor only.
func (d *Device) attach() {
	s := d.set
	s.attached = append(s.attached, d)
	var channelErr, asyncErr error
	d.channelSource, channelErr = s.host.Watch(d.channel.FD(), sys.Readable, d.readChannel)
	d.asyncSource, asyncErr = s.host.Watch(d.async.FD(), sys.Readable, d.readAsync)
	if err := errors.Join(channelErr, asyncErr); err != nil {
		d.Fail(fmt.Errorf("watch device %s: %w", d.Info.Name, err))
		return
	}
	d.trimTimer = s.host.After(trimEvery, d.trim)
}

// trim gives back the SRQs and the buffers that have lain unused. Reactor only.
func (d *Device) trim() {
	if d.Err() != nil {
		return
	}
	d.dropIdleSharedQueues()
	d.set.lanes.Memory.Go(d.trimPools)
	d.trimTimer.Reset(trimEvery)
}

// trimPools deregisters the idle slabs of all the device's pools. It is slow.
func (d *Device) trimPools() {
	pools := []*bufpool.Pool{d.Sends, d.Receives, d.Reads}
	d.mu.Lock()
	pools = slices.AppendSeq(pools, maps.Keys(d.sinks))
	d.mu.Unlock()
	for _, pool := range pools {
		pool.Trim()
	}
}
