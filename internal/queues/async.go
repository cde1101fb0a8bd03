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

// asyncBudget is how many of a device's asynchronous events one turn takes.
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

func (d *Device) routeAsync(e verbs.AsyncEvent) {
	switch kind := provider.AsyncType(e.Type); {
	case kind == provider.AsyncDeviceFatal:
		d.Removed()
	case kind == provider.AsyncCQError:
		for _, cq := range d.polled {
			if cq.verbs == e.CQ {
				cq.fail(errors.New("the device reported it as overrun or corrupt"))
			}
		}
	case kind == provider.AsyncSRQError:
		for _, q := range d.sharedQueues {
			if q.verbs == e.SRQ {
				q.fail(errors.New("the device reported an error on it"))
			}
		}
	case kind == provider.AsyncSRQLimitReached:
		for _, q := range d.sharedQueues {
			if q.verbs == e.SRQ {
				q.ranLow()
			}
		}
	case e.QP != nil:
		if k := d.numbers.find(e.QP.Number()); k != nil && k.QP == e.QP {
			k.asyncEvent(e)
		}
	case e.Port != 0:
		d.set.log.Info("port event", zap.String("device", d.Info.Name), zap.Stringer("event", e.Type))
		// An RC QP's path is the CM's business, but the owner of a UD QP keeps addresses and groups itself.
		for _, k := range d.numbers.all() {
			if k.QP.Type() == verbs.UD {
				k.owner.Async(e)
			}
		}
	}
}
