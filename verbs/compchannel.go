package verbs

import (
	"context"

	"github.com/rdmaloop/rdmaloop/internal/fdwait"
	"github.com/rdmaloop/rdmaloop/internal/handle"
	"github.com/rdmaloop/rdmaloop/internal/provider"
)

type channelHandle = handle.Of[provider.CompChannel]

// CompChannel reports which of its armed CQs have gained a completion.
type CompChannel struct {
	channelHandle
	inner  provider.CompChannel
	device *Device
	waiter fdwait.Waiter
}

// NewCompChannel makes a completion channel, which any number of the device's CQs can share.
func (d *Device) NewCompChannel() (*CompChannel, error) {
	inner, err := d.raw().NewCompChannel()
	if err != nil {
		return nil, d.createFailed("completion channel", err)
	}
	return &CompChannel{channelHandle: handle.To(inner), inner: inner, device: d}, nil
}

// FD returns a descriptor that is readable while [CompChannel.Next] may have an
// event, or -1 after Close. Watch it, but do not read or close it.
func (c *CompChannel) FD() int { return c.waiter.FD(c.inner) }

// Next returns a CQ that has raised an event, or false if there is none now. It never blocks. Arm
// that CQ again, and then poll it until it is empty. It may be empty already.
func (c *CompChannel) Next() (*CQ, bool, error) {
	for {
		raw, ok, err := c.inner.Next()
		if !ok || err != nil {
			return nil, false, failed("get completion event", err)
		}
		if cq := c.device.cqs.get(raw); cq != nil {
			return cq, true, nil
		}
	}
}

// Wait blocks until a CQ raises an event, and returns that CQ. It fails when ctx ends or the
// channel is closed. It occupies no thread while it waits.
func (c *CompChannel) Wait(ctx context.Context) (*CQ, error) {
	return fdwait.Next(ctx, &c.waiter, c.inner, c.Next)
}

// Close releases the channel, and makes every Wait return. It fails while the channel has CQs.
func (c *CompChannel) Close() error {
	return closeFailed("completion channel", "close its CQs", c.waiter.Close(c.inner))
}
