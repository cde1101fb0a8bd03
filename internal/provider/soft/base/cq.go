//go:build linux

package base

import (
	"fmt"
	"net"
	"sync"
	"sync/atomic"
	"syscall"

	"github.com/rdmaloop/rdmaloop/internal/errs"
	"github.com/rdmaloop/rdmaloop/internal/fifo"
	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/engine"
)

// maxUndrivenPolls is how many polls in a row may return entries without driving the engine, which
// means reading the sockets of the CQ's QPs. Otherwise a steady supply of send completions would
// keep the sockets from ever being read.
const maxUndrivenPolls = 8

var errOverrun = fmt.Errorf("the CQ overran; give it an entry for every request of its QPs: %w", syscall.EOVERFLOW)

// cqEntry is a completion, with the slots of a work queue that become free when it is polled.
type cqEntry struct {
	provider.Completion
	// usedSlots is the work queue's count of slots in use, and frees is what to subtract from it.
	usedSlots *atomic.Int32
	frees     int32
}

// set copies the fields that this provider uses one by one. A copy of the whole completion would
// stall on the narrow stores that have just built it.
func (e *cqEntry) set(c *provider.Completion, usedSlots *atomic.Int32, frees int32) {
	e.ID = c.ID
	e.Status = c.Status
	e.Opcode = c.Opcode
	e.VendorError = c.VendorError
	e.Length = c.Length
	e.Immediate = c.Immediate
	e.QPNumber = c.QPNumber
	e.SourceQP = c.SourceQP
	e.Flags = c.Flags
	e.usedSlots = usedSlots
	e.frees = frees
}

// cq implements provider.CQ.
type cq struct {
	engine *engine.Engine
	// channel is nil if the CQ is only polled.
	channel  *compChannel
	capacity int
	life     Lifetime
	// skipDrive spares the next Poll its system calls. Either the engine has just been driven, or
	// the CQ has just been armed, so that the channel will show whatever is new.
	skipDrive atomic.Bool

	// mu guards the fields from entries to undrivenPolls.
	mu              sync.Mutex
	entries         fifo.Queue[cqEntry]
	overrun, closed bool
	// armed may also be read without mu.
	armed atomic.Bool
	// undrivenPolls counts the polls since one drove the engine.
	undrivenPolls int

	dev *Device
}

// NewCQ makes a completion queue of exactly that many entries. The channel may be nil.
func (d *Device) NewCQ(entries int, channel provider.CompChannel) (provider.CQ, error) {
	if err := errs.Within("the CQ's size", entries, 1, MaxCQEntries, DeviceName); err != nil {
		return nil, err
	}
	if channel == nil {
		e, err := d.Engines.AcquirePolled()
		if err != nil {
			return nil, err
		}
		return &cq{engine: e, capacity: entries, dev: d}, nil
	}
	c, ok := channel.(*compChannel)
	if !ok || c.dev != d {
		return nil, errs.Invalid("the channel is another device's")
	}
	if err := d.Retain(&c.life); err != nil {
		return nil, err
	}
	return &cq{engine: c.engine, channel: c, capacity: entries, dev: d}, nil
}

func (c *cq) Entries() int { return c.capacity }

func (c *cq) Arm() error {
	c.mu.Lock()
	closed := c.closed
	if !closed && c.channel != nil && !c.armed.Load() {
		c.armed.Store(true)
		c.channel.armedCQs.Add(1)
		c.undrivenPolls = 0
		c.skipDrive.Store(true)
	}
	c.mu.Unlock()
	if closed {
		return net.ErrClosed
	}
	c.channel.prepareForSleep()
	return nil
}

// awaited reports whether the CQ is on e, and its owner may be asleep until it gets an entry.
func (c *cq) awaited(e *engine.Engine) bool {
	return c.engine == e && c.armed.Load() && c.channel.holds.Load() == 0
}

// disarmLocked reports whether the CQ was armed.
func (c *cq) disarmLocked() bool {
	if !c.armed.Load() {
		return false
	}
	c.armed.Store(false)
	c.channel.armedCQs.Add(-1)
	return true
}

// Poll returns the oldest entries. If there are none, it first drives the engine, so messages are
// read from their sockets on the goroutine that will handle them.
func (c *cq) Poll(into []provider.Completion) (int, error) {
	// The load spares most polls the swap, which costs more.
	skipDrive := c.skipDrive.Load() && c.skipDrive.Swap(false)
	c.mu.Lock()
	defer c.mu.Unlock()
	c.undrivenPolls++
	driveDue := c.entries.Len() == 0 || c.undrivenPolls > maxUndrivenPolls
	if driveDue && !skipDrive && !c.closed {
		c.undrivenPolls = 0
		c.mu.Unlock()
		c.engine.Drive(engine.Polling)
		c.channel.prepareForSleep()
		c.mu.Lock()
	}
	switch {
	case c.closed:
		return 0, net.ErrClosed
	case c.overrun && c.entries.Len() == 0:
		return 0, errOverrun
	}
	n := min(len(into), c.entries.Len())
	c.takeLocked(into[:n])
	return n, nil
}

// takeLocked moves the oldest entries to into, and frees their slots. Adjacent entries from one
// work queue share one atomic operation.
func (c *cq) takeLocked(into []provider.Completion) {
	var frees int32
	for i := range into {
		entry := c.entries.At(0)
		into[i] = entry.Completion
		frees += entry.frees
		if i == len(into)-1 || c.entries.At(1).usedSlots != entry.usedSlots {
			entry.usedSlots.Add(-frees)
			frees = 0
		}
		c.entries.Drop()
	}
}

// push adds a completion, whose poll takes frees from usedSlots. Once the CQ has overrun, it drops
// the completion instead and reports false.
func (c *cq) push(completion *provider.Completion, usedSlots *atomic.Int32, frees int32) bool {
	c.mu.Lock()
	if !c.overrun && c.entries.Len() == c.capacity {
		c.overrun = true
		c.dev.raise(provider.AsyncEvent{Type: provider.AsyncCQError, CQ: c})
	}
	added := !c.overrun
	if added {
		c.entries.Add().set(completion, usedSlots, frees)
	} else {
		usedSlots.Add(-frees)
	}
	if c.disarmLocked() {
		c.channel.notify(c)
	}
	c.mu.Unlock()
	return added
}

func (c *cq) Close() error {
	if first, err := c.dev.Retire(&c.life, "QPs"); !first {
		return err
	}
	c.mu.Lock()
	c.closed = true
	c.disarmLocked()
	// Unpolled entries may hold slots of an SRQ, which can outlive this CQ.
	c.takeLocked(make([]provider.Completion, c.entries.Len()))
	c.entries.Trim()
	c.mu.Unlock()
	c.dev.retract(provider.AsyncEvent{CQ: c})
	if c.channel == nil {
		return c.dev.Engines.ReleasePolled()
	}
	c.channel.retract(c)
	c.dev.Release(&c.channel.life)
	return nil
}
