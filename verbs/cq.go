package verbs

import (
	"context"
	"unsafe"

	"github.com/rdmaloop/rdmaloop/internal/errs"
	"github.com/rdmaloop/rdmaloop/internal/fdwait"
	"github.com/rdmaloop/rdmaloop/internal/handle"
	"github.com/rdmaloop/rdmaloop/internal/provider"
)

type (
	channelHandle = handle.Of[provider.CompChannel]
	cqHandle      = handle.Of[provider.CQ]
)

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

// Next returns a CQ that has fired, or false if there is none now. It never
// blocks. Arm that CQ again and then poll it until it is empty; it may be empty already.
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

// Wait returns the next CQ that fires. It holds no thread while it waits, and ends with ctx or Close.
func (c *CompChannel) Wait(ctx context.Context) (*CQ, error) {
	return fdwait.Next(ctx, &c.waiter, c.inner, c.Next)
}

// Close releases the channel and ends every Wait. It fails while the channel has CQs.
func (c *CompChannel) Close() error {
	return closeFailed("completion channel", "close its CQs", c.waiter.Close(c.inner))
}

// CQ is a completion queue.
type CQ struct {
	cqHandle
	inner   provider.CQ
	device  *Device
	channel *CompChannel
}

// NewCQ makes a queue of at least that many entries. Give it one for every send
// and receive slot of its QPs: a CQ that overruns is lost, with [AsyncCQError].
// The channel may be nil if the CQ will only be polled.
func (d *Device) NewCQ(entries int, channel *CompChannel) (*CQ, error) {
	if err := errs.Within("the number of entries", entries, 1, d.info.MaxCQEntries, d.info.Name); err != nil {
		return nil, d.createFailed("CQ", err)
	}
	var rawChannel provider.CompChannel
	if channel != nil {
		if channel.device != d {
			return nil, d.createFailed("CQ", errs.Invalid("the completion channel belongs to %s", channel.device))
		}
		rawChannel = channel.inner
	}
	inner, err := d.raw().NewCQ(entries, rawChannel)
	if err != nil {
		return nil, d.createFailed("CQ", err)
	}
	cq := &CQ{cqHandle: handle.To(inner), inner: inner, device: d, channel: channel}
	d.cqs.put(inner, cq)
	return cq, nil
}

// Entries returns the capacity, which may exceed what was asked for.
func (cq *CQ) Entries() int { return cq.inner.Entries() }

// Arm asks for one event on the CQ's channel, for the next completion added.
// Those already in the queue raise none, so poll after arming.
func (cq *CQ) Arm() error {
	if cq.channel == nil {
		return errs.Invalid("arm CQ: it was created without a completion channel")
	}
	return failed("arm CQ", cq.inner.Arm())
}

// Poll moves the oldest completions into the slice, and returns how many. Fewer
// than len(into) means that the queue is now empty. It never blocks. The error
// is the queue's own; check [Completion.Err] for each work request's.
func (cq *CQ) Poll(into []Completion) (int, error) {
	// The two types have one layout, which a test holds.
	raw := unsafe.Slice((*provider.Completion)(unsafe.Pointer(unsafe.SliceData(into))), len(into))
	n, err := cq.inner.Poll(raw)
	return n, failed("poll CQ", err)
}

// Wait is like Poll, but waits for at least one completion, holding no thread,
// until ctx ends. It arms the CQ and consumes its channel's events, so the CQ
// needs a channel of its own and one waiter at a time. Closing that channel ends it.
func (cq *CQ) Wait(ctx context.Context, into []Completion) (int, error) {
	if len(into) == 0 {
		return 0, errs.Invalid("wait for completions: the slice has no room for one")
	}
	for armed := false; ; armed = !armed {
		n, err := cq.Poll(into)
		switch {
		case n > 0 || err != nil:
			return n, err
		case armed:
			_, err = cq.channel.Wait(ctx)
		default:
			err = cq.Arm()
		}
		if err != nil {
			return 0, err
		}
	}
}

// Close releases the CQ and the completions in it. It fails while QPs use the CQ.
func (cq *CQ) Close() error {
	if err := cq.inner.Close(); err != nil {
		return closeFailed("CQ", "close its QPs", err)
	}
	cq.device.cqs.remove(cq.inner)
	return nil
}
