package faulty

import (
	"maps"
	"net/netip"
	"slices"
	"syscall"

	"github.com/rdmaloop/rdmaloop/internal/provider"
)

// RemoveDevices takes every device away. Its QPs fail and complete nothing
// more, its ids and subscribers are told, and all calls on it but Close fail.
func (p *Provider) RemoveDevices() {
	p.routing.Lock()
	ids := all(p, p.ids)
	for _, i := range ids {
		i.tie()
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
		if slices.Contains(removed, i.tie()) && !i.unaccepted.Load() {
			i.report(provider.Event{Type: provider.EventDeviceRemoval, ID: i})
		}
	}
	p.routing.Unlock()

	for _, d := range removed {
		d.raise(provider.AsyncEvent{Type: provider.AsyncDeviceFatal})
	}
	for _, q := range all(p, p.qps) {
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

// BreakQP fails a QP as its device would. It reports false if that is not one of a [Provider].
func BreakQP(of provider.QP) bool {
	q, ok := of.(*qp)
	if ok {
		q.fail()
	}
	return ok
}

// MigratePaths gives every QP an asynchronous event that asks for no action.
func (p *Provider) MigratePaths() {
	for _, q := range all(p, p.qps) {
		q.device.raise(provider.AsyncEvent{Type: provider.AsyncPathMigrated, QP: q})
	}
}

// BreakCQs fails every CQ as an overrun would: it gives nothing more, and its QPs fail.
func (p *Provider) BreakCQs() {
	for _, c := range all(p, p.cqs) {
		if !c.broken.Swap(true) {
			c.device.raise(provider.AsyncEvent{Type: provider.AsyncCQError, CQ: c})
		}
	}
	for _, q := range all(p, p.qps) {
		if q.sendCQ.broken.Load() || q.recvCQ.broken.Load() {
			q.fail()
		}
	}
}

// BreakSRQs fails every SRQ, and with it its QPs.
func (p *Provider) BreakSRQs() {
	broken := all(p, p.srqs)
	for _, s := range broken {
		s.device.raise(provider.AsyncEvent{Type: provider.AsyncSRQError, SRQ: s})
	}
	for _, q := range all(p, p.qps) {
		if slices.Contains(broken, q.srq) {
			q.fail()
		}
	}
}

// DropGroup ends every membership of a group with a multicast error, and returns their number.
func (p *Provider) DropGroup(group netip.Addr) (dropped int) {
	for _, i := range all(p, p.ids) {
		if !i.loseGroup(group) {
			continue
		}
		dropped++
		p.routing.Lock()
		i.report(provider.Event{Type: provider.EventMulticastError, ID: i, Group: group, Status: -int32(syscall.ENETRESET)})
		p.routing.Unlock()
	}
	return dropped
}

func (d *device) raise(e provider.AsyncEvent) {
	d.p.mu.Lock()
	queues := slices.Collect(maps.Keys(d.p.async))
	d.p.mu.Unlock()
	for _, q := range queues {
		if q.device == d {
			q.events.Push(e)
		}
	}
}
