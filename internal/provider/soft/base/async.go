//go:build linux

package base

import (
	"slices"

	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/provider/fdqueue"
)

// asyncQueue is one subscription to a device's asynchronous events.
type asyncQueue struct {
	*fdqueue.Queue[provider.AsyncEvent]
	dev *Device
}

// NewAsyncQueue subscribes to the device's asynchronous events.
func (d *Device) NewAsyncQueue() (provider.AsyncQueue, error) {
	events, err := fdqueue.New[provider.AsyncEvent]()
	if err != nil {
		return nil, err
	}
	queue := &asyncQueue{Queue: events, dev: d}
	d.mu.Lock()
	defer d.mu.Unlock()
	d.asyncQueues = append(d.asyncQueues, queue)
	return queue, nil
}

func (a *asyncQueue) Close() error {
	d := a.dev
	d.mu.Lock()
	defer d.mu.Unlock()
	d.asyncQueues = slices.DeleteFunc(d.asyncQueues, func(other *asyncQueue) bool { return other == a })
	return a.Queue.Close()
}

// raise gives event to every subscriber.
func (d *Device) raise(event provider.AsyncEvent) {
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, queue := range d.asyncQueues {
		queue.Push(event)
	}
}

// retract drops the unread events about the QP, CQ or SRQ that subject names.
func (d *Device) retract(subject provider.AsyncEvent) {
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, queue := range d.asyncQueues {
		queue.Extract(func(e provider.AsyncEvent) bool {
			return e.QP == subject.QP && e.CQ == subject.CQ && e.SRQ == subject.SRQ
		})
	}
}
