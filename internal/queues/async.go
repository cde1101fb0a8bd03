package queues

import (
	"errors"
	"fmt"

	"go.uber.org/zap"

	"github.com/rdmaloop/rdmaloop/cmevents"
	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/sys"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// This file serves a device's asynchronous events. All of it runs on the reactor.

// asyncBudget is the most events that are fetched at a time, so that a flood of them does not
// starve the reactor's other sources.
const asyncBudget = 64

func (d *Device) readAsync(sys.Readiness) {
	for range asyncBudget {
		event, ok, err := d.async.Next()
		if err != nil {
			d.Fail(fmt.Errorf("device %s: %w: %w", d.Info.Name, cmevents.ErrDeviceRemoved, err))
		}
		if !ok {
			return
		}
		d.routeAsync(event)
	}
}

// routeAsync gives an event to the device, CQ, SRQ or links that it concerns.
func (d *Device) routeAsync(event verbs.AsyncEvent) {
	kind := provider.AsyncType(event.Type)
	switch {
	case kind == provider.AsyncDeviceFatal:
		d.Removed()
	case kind == provider.AsyncCQError:
		for _, cq := range d.attachedCQs {
			if cq.verbs == event.CQ {
				cq.fail(errors.New("the device reported it as overrun or corrupt"))
			}
		}
	case kind == provider.AsyncSRQError:
		for _, srq := range d.attachedSRQs {
			if srq.verbs == event.SRQ {
				srq.fail(errors.New("the device reported an error on it"))
			}
		}
	case kind == provider.AsyncSRQLimitReached:
		for _, srq := range d.attachedSRQs {
			if srq.verbs == event.SRQ {
				srq.limitReached()
			}
		}
	case event.QP != nil:
		link := d.numbers.find(event.QP.Number())
		if link != nil && link.QP == event.QP {
			link.asyncEvent(event)
		}
	case event.Port != 0:
		d.routePortEvent(event)
	}
}

// routePortEvent tells the owners of UD links, which keep their addresses and groups themselves.
// The path of an RC QP is the CM's business.
func (d *Device) routePortEvent(event verbs.AsyncEvent) {
	d.set.log.Info("port event", zap.String("device", d.Info.Name), zap.Stringer("event", event.Type))
	for _, link := range d.numbers.all() {
		if link.QP.Type() == verbs.UD {
			link.owner.Async(event)
		}
	}
}
