package queues

import (
	"time"

	"github.com/rdmaloop/rdmaloop/internal/bufpool"
)

// This file hands out registered buffers without ever blocking. A pool that is empty grows on a
// lane.

// growthRetry is how long links wait, after a pool has failed to grow, before they try again.
const growthRetry = 20 * time.Millisecond

// bufferWait holds the links that wait for a buffer while a pool grows. It belongs to the reactor.
type bufferWait struct {
	links []*Link
	// growing is set while a lane grows the pool, and for growthRetry after that has failed.
	growing bool
	// err is why the latest growth failed, or nil if it succeeded.
	err error
}

// Buffer returns a buffer of at least size bytes, which the caller owns. pool must be one of the
// device's pools, or the link's ReadPool.
//
// Buffer returns nil if the pool is empty, or if the link already holds Device.LinkShare bytes of
// buffers. The owner should try again after its next Sent or BufferAvailable.
func (link *Link) Buffer(pool *bufpool.Pool, size int) *bufpool.Buffer {
	d := link.Device
	if int(link.ownedBytes) >= d.LinkShare {
		return nil
	}
	if buf := pool.TryGet(size); buf != nil {
		return buf
	}
	link.waitForGrowth(pool, size)
	return nil
}

// waitForGrowth adds the link to those that wait, and has the pool grow unless a growth is under
// way.
func (link *Link) waitForGrowth(pool *bufpool.Pool, size int) {
	d := link.Device
	wait := &d.bufferWait
	if link.sink != nil && pool == link.sink.pool {
		wait = &link.sink.bufferWait
	}
	if link.bufferWait == nil {
		link.bufferWait = wait
		wait.links = append(wait.links, link)
	}
	if wait.growing {
		return
	}
	wait.growing = true
	d.set.lanes.Memory.Go(func() {
		err := pool.Grow(size, bufpool.Essential)
		d.set.host.Post(func() { d.growthEnded(wait, err) })
	})
}

// growthEnded has the waiting links try again: at once if the pool has grown, and otherwise after a
// pause.
func (d *Device) growthEnded(wait *bufferWait, err error) {
	retry := func() {
		wait.growing = false
		wait.wakeAll()
	}
	wait.err = err
	if err == nil {
		retry()
		return
	}
	d.set.Shortages.Sends.Add(1)
	d.set.host.After(growthRetry, retry)
}

// wakeAll tells the owner of each waiting link to try again, and empties the list.
func (wait *bufferWait) wakeAll() {
	links := wait.links
	for _, link := range links {
		link.bufferWait = nil
		link.owner.BufferAvailable()
	}
	clear(links)
	wait.links = links[:0]
}

// WaitsForBuffer reports whether the link is waiting for a pool to grow.
func (link *Link) WaitsForBuffer() bool { return link.bufferWait != nil }

// BufferError returns why the pool that the link is waiting for could not grow, or nil.
func (link *Link) BufferError() error {
	if link.bufferWait == nil {
		return nil
	}
	return link.bufferWait.err
}

// Owns reports whether buf is from one of the device's three pools. Any goroutine may call it.
func (d *Device) Owns(buf *bufpool.Buffer) bool {
	pool := buf.Pool()
	return pool == d.Sends || pool == d.Receives || pool == d.Reads
}

// TryReceiveBuffer returns a receive buffer to replace one that the user keeps, or nil if memory is
// short or none is free. The caller owns the buffer. Any goroutine may call it, and it never
// blocks.
func (d *Device) TryReceiveBuffer(size int) *bufpool.Buffer {
	return d.optionalBuffer(d.Receives, size)
}

// TrySendBuffer returns a send buffer that would save a copy, or nil if memory is short or none is
// free. The caller owns the buffer. Any goroutine may call it, and it never blocks.
func (d *Device) TrySendBuffer(size int) *bufpool.Buffer { return d.optionalBuffer(d.Sends, size) }

// optionalBuffer returns a free buffer while memory is plentiful, or nil. If the pool is empty, it
// starts to grow the pool for the next call.
func (d *Device) optionalBuffer(pool *bufpool.Pool, size int) *bufpool.Buffer {
	if !d.Budgets.Roomy() {
		return nil
	}
	buf := pool.TryGet(size)
	if buf == nil && d.growingOptional.CompareAndSwap(false, true) {
		d.set.lanes.Memory.Go(func() {
			// A failure means only that messages go on being copied.
			_ = pool.Grow(size, bufpool.Optional)
			d.growingOptional.Store(false)
		})
	}
	return buf
}
