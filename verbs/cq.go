package verbs

import (
	"context"
	"unsafe"

	"github.com/rdmaloop/rdmaloop/internal/errs"
	"github.com/rdmaloop/rdmaloop/internal/handle"
	"github.com/rdmaloop/rdmaloop/internal/provider"
)

type cqHandle = handle.Of[provider.CQ]

// CQ is a completion queue.
type CQ struct {
	cqHandle
	inner   provider.CQ
	device  *Device
	channel *CompChannel
}

// NewCQ makes a completion queue with at least the given number of entries. Give the CQ an entry
// for every send and receive slot of its QPs, because a CQ that overruns becomes unusable and
// raises [AsyncCQError]. The channel may be nil if the CQ will only be polled.
func (d *Device) NewCQ(entries int, channel *CompChannel) (*CQ, error) {
	if err := within("the number of entries", entries, 1, d.info.MaxCQEntries, d.info.Name); err != nil {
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

// Arm asks for one event on the CQ's channel when the next completion is added. Completions that
// are already in the queue raise no event, so poll after arming.
func (cq *CQ) Arm() error {
	if cq.channel == nil {
		return errs.Invalid("arm CQ: it was created without a completion channel")
	}
	return failed("arm CQ", cq.inner.Arm())
}

// Poll moves the oldest completions into the slice, and returns their number. A number below
// len(into) means that the queue is now empty. Poll never blocks. Its error reports a failure of
// the queue itself; check [Completion.Err] for the result of each work request.
func (cq *CQ) Poll(into []Completion) (int, error) {
	// The two Completion types have the same layout, which a test checks.
	raw := unsafe.Slice((*provider.Completion)(unsafe.Pointer(unsafe.SliceData(into))), len(into))
	n, err := cq.inner.Poll(raw)
	return n, failed("poll CQ", err)
}

// Wait blocks until the CQ has a completion, then moves completions into the slice and returns
// their number. It fails when ctx ends or the CQ's channel is closed, and occupies no thread while
// it waits. Wait arms the CQ and consumes the channel's events, so the CQ needs a channel of its
// own, and only one goroutine may wait at a time.
func (cq *CQ) Wait(ctx context.Context, into []Completion) (int, error) {
	if len(into) == 0 {
		return 0, errs.Invalid("wait for completions: the slice has no room for one")
	}
	for {
		if n, err := cq.Poll(into); n > 0 || err != nil {
			return n, err
		}
		if err := cq.Arm(); err != nil {
			return 0, err
		}
		// A completion that came just before the arming raises no event.
		if n, err := cq.Poll(into); n > 0 || err != nil {
			return n, err
		}
		if _, err := cq.channel.Wait(ctx); err != nil {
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
