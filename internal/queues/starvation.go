package queues

import (
	"time"

	"github.com/rdmaloop/rdmaloop/internal/bufpool"
)

const starvedRetry = 20 * time.Millisecond

// starvation is the links that wait for a buffer while a pool grows off the reactor.
type starvation struct {
	waiters []*Link
	growing bool
	// err is why the last growth failed.
	err error
}

// Buffer returns a buffer from one of the device's pools, or from the link's ReadPool. Given nil, the owner
// tries again after its Sent or BufferAvailable.
func (k *Link) Buffer(pool *bufpool.Pool, size int) *bufpool.Buffer {
	d := k.Device
	if int(k.pinned) >= d.LinkShare {
		return nil
	}
	if buf := pool.TryGet(size); buf != nil {
		return buf
	}
	s := &d.starving
	if k.sink != nil && pool == k.sink.pool {
		s = &k.sink.starvation
	}
	if k.starving == nil {
		k.starving = s
		s.waiters = append(s.waiters, k)
	}
	if !s.growing {
		s.growing = true
		d.set.lanes.Memory.Go(func() {
			err := pool.Grow(size, bufpool.Essential)
			d.set.host.Post(func() { d.grown(s, err) })
		})
	}
	return nil
}

// Starving reports whether the link waits for a pool to grow.
func (k *Link) Starving() bool { return k.starving != nil }

// Shortage returns why the link has been left waiting for a buffer, or nil.
func (k *Link) Shortage() error {
	if k.starving == nil {
		return nil
	}
	return k.starving.err
}

func (d *Device) grown(s *starvation, err error) {
	resume := func() {
		s.growing = false
		s.feed()
	}
	s.err = err
	if err == nil {
		resume()
		return
	}
	d.set.Shortages.Sends.Add(1)
	d.set.host.After(starvedRetry, resume)
}

func (s *starvation) feed() {
	waiters := s.waiters
	for _, k := range waiters {
		k.starving = nil
		k.owner.BufferAvailable()
	}
	clear(waiters)
	s.waiters = waiters[:0]
}

// Owns reports whether buf is registered with the device.
func (d *Device) Owns(buf *bufpool.Buffer) bool {
	pool := buf.Pool()
	return pool == d.Sends || pool == d.Receives || pool == d.Reads
}

// SpareReceive returns a receive buffer to replace one that a user keeps, or nil
// if they are short. Any goroutine may call it, and it never blocks.
func (d *Device) SpareReceive(size int) *bufpool.Buffer { return d.spare(d.Receives, size) }

// SpareSend returns a send buffer that would save a copy, or nil. A nil has more
// registered for next time, while memory is plentiful. Any goroutine may call it, and it never blocks.
func (d *Device) SpareSend(size int) *bufpool.Buffer { return d.spare(d.Sends, size) }

func (d *Device) spare(pool *bufpool.Pool, size int) *bufpool.Buffer {
	if !d.Budgets.Roomy() {
		return nil
	}
	buf := pool.TryGet(size)
	if buf == nil && d.growingSpares.CompareAndSwap(false, true) {
		d.set.lanes.Memory.Go(func() {
			// Failing only means that messages go on being copied.
			_ = pool.Grow(size, bufpool.Optional)
			d.growingSpares.Store(false)
		})
	}
	return buf
}
