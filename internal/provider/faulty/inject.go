package faulty

import (
	"maps"
	"net/netip"
	"slices"
	"syscall"

	"github.com/rdmaloop/rdmaloop/internal/provider"
)

// RemoveDevices takes every device away. A removed device's QPs fail and complete nothing more, and
// its ids and async queues get an event. Calls that need the device fail, but Close still works.
func (p *Provider) RemoveDevices() {
	p.routing.Lock()
	ids := values(p, p.ids)
	for _, i := range ids {
		// This makes the id remember its device now, before RestoreDevices can replace it.
		i.boundDevice()
	}
	p.mu.Lock()
	p.removed = true
	var removed []*device
	for _, d := range p.devices {
		if !d.removed.Swap(true) {
			removed = append(removed, d)
		}
	}
	p.mu.Unlock()
	for _, i := range ids {
		// The kernel tells an id nothing until it has been accepted.
		if slices.Contains(removed, i.boundDevice()) && !i.unaccepted.Load() {
			i.report(provider.Event{Type: provider.EventDeviceRemoval, ID: i})
		}
	}
	p.routing.Unlock()

	for _, d := range removed {
		d.raise(provider.AsyncEvent{Type: provider.AsyncDeviceFatal})
	}
	for _, q := range values(p, p.qps) {
		if slices.Contains(removed, q.device) {
			q.enterError()
		}
	}
}

// RestoreDevices adds the removed devices again, as new ones.
func (p *Provider) RestoreDevices() {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.removed {
		p.removed = false
		clear(p.devices)
	}
}

// BreakQP fails a QP as its device would, with a fatal event and the error state. It reports false
// if the QP does not belong to a [Provider].
func BreakQP(of provider.QP) bool {
	q, ok := of.(*qp)
	if ok {
		q.fail()
	}
	return ok
}

// MigratePaths gives every QP an asynchronous event that asks for no action.
func (p *Provider) MigratePaths() {
	for _, q := range values(p, p.qps) {
		q.device.raise(provider.AsyncEvent{Type: provider.AsyncPathMigrated, QP: q})
	}
}

// RaisePortEvent raises an event on the first port of every device. The ports do not change.
func (p *Provider) RaisePortEvent(kind provider.AsyncType) {
	for _, d := range values(p, p.devices) {
		d.raise(provider.AsyncEvent{Type: kind, Port: 1})
	}
}

// BreakCQs fails every CQ as an overrun would: it gives nothing more, and its QPs fail.
func (p *Provider) BreakCQs() {
	for _, c := range values(p, p.cqs) {
		if !c.broken.Swap(true) {
			c.device.raise(provider.AsyncEvent{Type: provider.AsyncCQError, CQ: c})
		}
	}
	for _, q := range values(p, p.qps) {
		if q.sendCQ.broken.Load() || q.recvCQ.broken.Load() {
			q.fail()
		}
	}
}

// BreakSRQs fails every SRQ, and with it its QPs.
func (p *Provider) BreakSRQs() {
	broken := values(p, p.srqs)
	for _, s := range broken {
		s.device.raise(provider.AsyncEvent{Type: provider.AsyncSRQError, SRQ: s})
	}
	for _, q := range values(p, p.qps) {
		if slices.Contains(broken, q.srq) {
			q.fail()
		}
	}
}

// DropGroup ends every membership of a group with a multicast error, and returns how many it ended.
func (p *Provider) DropGroup(group netip.Addr) (dropped int) {
	for _, i := range values(p, p.ids) {
		if !i.loseGroup(group) {
			continue
		}
		dropped++
		p.routing.Lock()
		i.report(provider.Event{
			Type:   provider.EventMulticastError,
			ID:     i,
			Group:  group,
			Status: statusOf(syscall.ENETRESET),
		})
		p.routing.Unlock()
	}
	return dropped
}

// raise gives e to each of the device's async queues.
func (d *device) raise(e provider.AsyncEvent) {
	d.provider.mu.Lock()
	queues := slices.Collect(maps.Keys(d.provider.async))
	d.provider.mu.Unlock()
	for _, q := range queues {
		if q.device == d {
			q.events.Push(e)
		}
	}
}
