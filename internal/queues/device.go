package queues

import (
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"go.uber.org/zap"

	"github.com/rdmaloop/rdmaloop/cmevents"
	"github.com/rdmaloop/rdmaloop/internal/bufpool"
	"github.com/rdmaloop/rdmaloop/internal/handle"
	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/sys"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// Memory that has lain unused for this long is given back.
const trimEvery = 10 * time.Second

// Device is what one loop's QPs share on one device.
type Device struct {
	Traits
	Verbs *verbs.Device
	PD    *verbs.PD
	// Sends, Receives and Reads are kept apart so that none can starve another. None is open to peers.
	Sends, Receives, Reads *bufpool.Pool
	// LinkShare is how many bytes of send buffers one link may hold.
	LinkShare int
	// MaxTransfer is the most bytes that one request moves.
	MaxTransfer int

	set     *Set
	raw     provider.Device
	channel *verbs.CompChannel
	async   *verbs.AsyncQueue
	// holder is the channel, if its events can be held back.
	holder provider.EventHolder
	// poster is the device, if it takes chains as they are.
	poster provider.ChainPoster

	opening sync.Once
	openErr error

	// making is held while a CQ or SRQ is made, and never by the reactor.
	making        sync.Mutex
	growingSpares atomic.Bool

	mu      sync.Mutex
	users   int
	failure error
	retired bool
	cqs     []*completionQueue
	shared  map[sharedSpec]*sharedQueue
	regions map[io.Closer]struct{}
	// sinks is the pools that links have for themselves.
	sinks map[*bufpool.Pool]struct{}

	// These belong to the reactor.
	batch       provider.Batch
	batchNumber batchNumber
	// lists is the batch as a device that is no poster gets it.
	lists provider.Batch
	// afterPost is the links that must hear of the batch's post, and ownEvents is set if that has itself completed something.
	afterPost                  []*Link
	ownEvents                  bool
	polled                     []*completionQueue
	sharedQueues               []*sharedQueue
	numbers                    numberTable
	starving                   starvation
	channelSource, asyncSource Source
	muted                      bool
	tails                      tailWatch
	trimTimer                  *time.Timer
}

// describe fills in all that needs no call of the device.
func (d *Device) describe() {
	d.Traits = *d.set.newTraits(d.Verbs)
	d.batchNumber = 1
	d.poster, _ = d.raw.(provider.ChainPoster)
	d.shared, d.regions = map[sharedSpec]*sharedQueue{}, map[io.Closer]struct{}{}
	d.LinkShare = int(min(max(d.Budgets.Limit()/32, 32<<10), 8<<20))
	d.Sends, d.Reads = d.newPool(0, bufpool.Alignment), d.newPool(0, bufpool.Alignment)
	// Receives are many and stay posted, so only large ones are worth what alignment costs.
	d.Receives = d.newPool(0, 16*bufpool.Alignment)
	d.sinks = map[*bufpool.Pool]struct{}{}
}

func (d *Device) open() (err error) {
	if d.PD, err = d.Verbs.NewPD(); err != nil {
		return err
	}
	if d.channel, err = d.Verbs.NewCompChannel(); err != nil {
		return err
	}
	d.holder, _ = handle.Get[provider.CompChannel](d.channel).(provider.EventHolder)
	d.async, err = d.Verbs.NewAsyncQueue()
	return err
}

// Vetted goes with the rights for PD.Register, and says that the memory is known to be fit for them. That spares it a look at the process's map.
const Vetted = verbs.Access(provider.AccessVetted)

func (d *Device) newPool(remote verbs.Access, alignFrom int) *bufpool.Pool {
	// Nobody looks at a pool's bytes before their completion, so the order in which they land does not matter.
	access := remote | verbs.AccessLocalWrite | verbs.AccessRelaxedOrdering | Vetted
	return bufpool.NewPool(func(mem []byte) (uint32, io.Closer, error) {
		if err := d.Open(); err != nil {
			return 0, nil, err
		}
		mr, err := d.PD.Register(mem, access)
		if err != nil {
			return 0, nil, err
		}
		return mr.LKey(), slabMR{mr}, nil
	}, d.Budgets, alignFrom)
}

// slabMR is a bufpool.Relocated, as a sink's slabs are on a device that reuses keys.
type slabMR struct{ *verbs.MR }

func (mr slabMR) Addr() uint64 { return mr.Remote().Addr }

func (d *Device) attach() {
	d.set.attached = append(d.set.attached, d)
	var channelErr, asyncErr error
	d.channelSource, channelErr = d.set.host.Watch(d.channel.FD(), sys.Readable, d.readChannel)
	d.asyncSource, asyncErr = d.set.host.Watch(d.async.FD(), sys.Readable, d.readAsync)
	if err := errors.Join(channelErr, asyncErr); err != nil {
		d.Fail(fmt.Errorf("watch device %s: %w", d.Info.Name, err))
		return
	}
	d.trimTimer = d.set.host.After(trimEvery, d.trim)
}

func (d *Device) trim() {
	if d.Err() != nil {
		return
	}
	d.dropIdleSharedQueues()
	d.set.lanes.Memory.Go(func() {
		d.mu.Lock()
		pools := slices.AppendSeq([]*bufpool.Pool{d.Sends, d.Receives, d.Reads}, maps.Keys(d.sinks))
		d.mu.Unlock()
		for _, pool := range pools {
			pool.Trim()
		}
	})
	d.trimTimer.Reset(trimEvery)
}

// Removed is Fail for a device that is going away. Reactor only.
func (d *Device) Removed() {
	d.Fail(fmt.Errorf("%s: %w", d.Info.Name, cmevents.ErrDeviceRemoved))
}

// Fail ends every link on the device. Later users get fresh state. Reactor only.
func (d *Device) Fail(cause error) {
	d.mu.Lock()
	first := d.failure == nil
	if first {
		d.failure = cause
	}
	d.mu.Unlock()
	if !first {
		return
	}
	d.set.log.Warn("device failed", zap.String("device", d.Info.Name), zap.Error(cause))
	d.unwatch()
	for _, k := range d.numbers.all() {
		k.abandon(cause)
	}
	for _, cq := range d.polled {
		cq.fail(cause)
	}
	d.retireIfUnused()
}

func (d *Device) retireIfUnused() {
	d.mu.Lock()
	unused := d.users == 0
	d.mu.Unlock()
	if unused {
		d.retire()
	}
}

func (d *Device) unwatch() {
	for _, source := range []Source{d.channelSource, d.asyncSource} {
		if source != nil {
			source.Remove()
		}
	}
	d.channelSource, d.asyncSource, d.muted = nil, nil, false
}

// Err returns why the device can no longer be used, or nil.
func (d *Device) Err() error {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.failure
}

// Acquire keeps the device's queues from being destroyed until Release.
func (d *Device) Acquire() error {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.failure == nil {
		d.users++
	}
	return d.failure
}

// Release undoes Acquire or Set.Device.
func (d *Device) Release() {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.users--; d.users == 0 && d.failure != nil {
		d.set.host.Post(d.retireIfUnused)
	}
}

// Keep has the device close region before its PD, unless Forget comes first.
func (d *Device) Keep(region io.Closer) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.failure == nil {
		d.regions[region] = struct{}{}
	}
	return d.failure
}

// Forget undoes Keep.
func (d *Device) Forget(region io.Closer) {
	d.mu.Lock()
	defer d.mu.Unlock()
	delete(d.regions, region)
}

// retire takes the device off the reactor and has it destroyed. Reactor only.
func (d *Device) retire() {
	s := d.set
	d.mu.Lock()
	again := d.retired
	if d.retired = true; d.failure == nil {
		d.failure = ErrClosed
	}
	d.mu.Unlock()
	if again {
		return
	}
	s.mu.Lock()
	if s.open[d.Verbs] == d {
		delete(s.open, d.Verbs)
	}
	s.mu.Unlock()
	d.unwatch()
	if d.trimTimer != nil {
		d.trimTimer.Stop()
	}
	for _, q := range slices.Clone(d.sharedQueues) {
		q.detach()
	}
	s.hot = slices.DeleteFunc(slices.Clone(s.hot), func(cq *completionQueue) bool { return cq.device == d })
	s.attached = slices.DeleteFunc(slices.Clone(s.attached), func(other *Device) bool { return other == d })
	s.lanes.Teardown.Go(d.close)
}

func (d *Device) close() {
	d.preventOpen()
	d.dropSpares()
	d.mu.Lock()
	cqs, shared, regions := d.cqs, slices.Collect(maps.Values(d.shared)), slices.Collect(maps.Keys(d.regions))
	d.mu.Unlock()
	var err error
	for _, q := range shared {
		err = errors.Join(err, q.destroy())
	}
	for _, cq := range cqs {
		err = errors.Join(err, cq.verbs.Close())
		d.Budgets.Refund(cq.ringBytes)
	}
	for _, region := range regions {
		err = errors.Join(err, region.Close())
	}
	d.Sends.Close()
	d.Receives.Close()
	d.Reads.Close()
	if d.channel != nil {
		err = errors.Join(err, d.channel.Close())
	}
	if d.PD != nil {
		err = errors.Join(err, d.closePD())
	}
	if d.async != nil {
		err = errors.Join(err, d.async.Close())
	}
	if err != nil {
		d.set.log.Warn("could not release all of a device", zap.String("device", d.Info.Name), zap.Error(err))
	}
}

func (d *Device) closePD() error {
	err := d.PD.Close()
	if errors.Is(err, syscall.EBUSY) {
		d.set.leftOpen(fmt.Errorf("the loop's protection domain on %s stays open, with its memory pinned: close the MRs "+
			"and other objects that you made on it before the loop: %w", d.Info.Name, err))
	}
	return err
}
