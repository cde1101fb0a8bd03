package queues

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"syscall"

	"go.uber.org/zap"

	"github.com/rdmaloop/rdmaloop/cmevents"
)

// A device ends in up to three steps. Fail ends its links. Once it has no users, or when the loop
// stops, retire takes it off the reactor. Then destroy frees its objects, on a lane.

// Removed fails the device because it is being removed from the system. Reactor only.
func (d *Device) Removed() {
	d.Fail(fmt.Errorf("%s: %w", d.Info.Name, cmevents.ErrDeviceRemoved))
}

// Fail ends every link on the device with cause. Later users of the RDMA device get a fresh Device.
// Reactor only.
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
	d.removeSources()
	for _, link := range d.numbers.all() {
		link.abandon(cause)
	}
	for _, cq := range d.attachedCQs {
		cq.fail(cause)
	}
	d.retireIfUnused()
}

func (d *Device) removeSources() {
	if d.channelSource != nil {
		d.channelSource.Remove()
	}
	if d.asyncSource != nil {
		d.asyncSource.Remove()
	}
	d.channelSource = nil
	d.asyncSource = nil
	d.channelState = channelWatched
}

func (d *Device) retireIfUnused() {
	d.mu.Lock()
	unused := d.users == 0
	d.mu.Unlock()
	if unused {
		d.retire()
	}
}

// retire takes the device off the reactor, and has it destroyed. Reactor only.
func (d *Device) retire() {
	d.mu.Lock()
	alreadyRetired := d.retired
	d.retired = true
	if d.failure == nil {
		d.failure = ErrClosed
	}
	d.mu.Unlock()
	if alreadyRetired {
		return
	}

	s := d.set
	s.mu.Lock()
	if s.devices[d.Verbs] == d {
		delete(s.devices, d.Verbs)
	}
	s.mu.Unlock()
	d.removeSources()
	if d.trimTimer != nil {
		d.trimTimer.Stop()
	}
	for _, srq := range slices.Clone(d.attachedSRQs) {
		srq.detach()
	}
	// A caller further up the stack may be ranging over these lists, so they are replaced by
	// copies.
	s.active = slices.DeleteFunc(slices.Clone(s.active), func(cq *completionQueue) bool { return cq.device == d })
	s.attached = slices.DeleteFunc(slices.Clone(s.attached), func(other *Device) bool { return other == d })
	s.lanes.Teardown.Go(d.destroy)
}

// destroy frees all that the loop has on the device, each object before those that it depends on.
// It is slow.
func (d *Device) destroy() {
	d.preventOpen()
	d.dropSpares()
	d.mu.Lock()
	cqs := d.cqs
	srqs := slices.Collect(maps.Values(d.shared))
	regions := slices.Collect(maps.Keys(d.regions))
	d.mu.Unlock()

	var err error
	for _, srq := range srqs {
		err = errors.Join(err, srq.destroy())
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

// preventOpen waits for an Open that is under way. If there has been none, it makes later ones
// fail.
func (d *Device) preventOpen() { d.openOnce.Do(func() { d.openErr = ErrClosed }) }

func (d *Device) closePD() error {
	err := d.PD.Close()
	if errors.Is(err, syscall.EBUSY) {
		d.set.noteLeftOpen(fmt.Errorf("the loop's protection domain on %s stays open, with its memory pinned: "+
			"close the MRs and other objects that you made on it before the loop: %w", d.Info.Name, err))
	}
	return err
}
