//go:build linux

package soft

import (
	"errors"
	"fmt"
	"net"
	"sync"
	"sync/atomic"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/rdmaloop/rdmaloop/internal/fifo"
	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/sys"
)

// compChannel's descriptor is its engine's, so the owner wakes straight from a socket.
type compChannel struct {
	engine *engine
	life   lifetime

	mu     sync.Mutex
	events fifo.Queue[*cq]
	signal sys.EventFD
	raised bool
	closed bool
	// fetching counts the holds, and the calls of Next that are driving. Their callers will find new events with no signal.
	fetching int
}

func (d *device) NewCompChannel() (provider.CompChannel, error) {
	signal, err := sys.NewEventFD()
	if err != nil {
		return nil, err
	}
	e, err := newEngine(d)
	if err != nil {
		return nil, errors.Join(err, signal.Close())
	}
	if err := e.control(unix.EPOLL_CTL_ADD, int(signal), sys.Readable); err != nil {
		return nil, errors.Join(err, signal.Close(), e.close())
	}
	return &compChannel{engine: e, signal: signal}, nil
}

func (c *compChannel) FD() int { return c.engine.fd }

func (c *compChannel) Next() (provider.CQ, bool, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.events.Len() == 0 && !c.closed {
		c.fetching++
		c.mu.Unlock()
		c.engine.drive()
		c.mu.Lock()
		c.fetching--
	}
	if c.closed {
		return nil, false, net.ErrClosed
	}
	if c.events.Len() == 0 {
		return nil, false, nil
	}
	queue := c.events.Pop()
	queue.fresh.Store(true)
	c.updateSignal()
	return queue, true, nil
}

func (c *compChannel) HoldEvents() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.fetching++
}

func (c *compChannel) ReleaseEvents() (waiting bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.fetching--
	return c.events.Len() > 0
}

func (c *compChannel) notify(queue *cq) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.events.Push(queue)
	if c.fetching == 0 {
		c.updateSignal()
	}
}

func (c *compChannel) retract(queue *cq) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for range c.events.Len() {
		if other := c.events.Pop(); other != queue {
			c.events.Push(other)
		}
	}
	c.updateSignal()
}

func (c *compChannel) updateSignal() {
	switch want := c.events.Len() > 0; {
	case want && !c.raised:
		c.signal.Raise()
	case !want && c.raised:
		c.signal.Clear()
	}
	c.raised = c.events.Len() > 0
}

func (c *compChannel) Close() error {
	if first, err := c.engine.dev.retire(&c.life, "CQs"); !first {
		return err
	}
	c.mu.Lock()
	c.closed = true
	c.mu.Unlock()
	return errors.Join(c.engine.close(), c.signal.Close())
}

// entry is a completion, and the queue slots that polling it frees.
type entry struct {
	provider.Completion
	slots *atomic.Int32
	frees int32
}

type cq struct {
	engine   *engine
	channel  *compChannel
	capacity int
	life     lifetime
	// fresh spares the next Poll its system calls: either the engine has just
	// run, or the CQ has just been armed and the channel will show what is new.
	fresh atomic.Bool

	mu                     sync.Mutex
	entries                fifo.Queue[entry]
	armed, overrun, closed bool
	// undriven counts the polls since one drove the engine.
	undriven int
}

// maxUndriven keeps a steady supply of send completions from shutting out the sockets.
const maxUndriven = 8

var errOverrun = fmt.Errorf("the CQ overran; give it an entry for every request of its QPs: %w", syscall.EOVERFLOW)

func (d *device) NewCQ(entries int, channel provider.CompChannel) (provider.CQ, error) {
	if err := checkRange("the CQ's size", entries, 1, maxCQEntries); err != nil {
		return nil, err
	}
	if channel == nil {
		e, err := d.polled.acquire()
		if err != nil {
			return nil, err
		}
		return &cq{engine: e, capacity: entries}, nil
	}
	c, ok := channel.(*compChannel)
	if !ok || c.engine.dev != d {
		return nil, invalid("the channel is another device's")
	}
	if err := d.use(&c.life); err != nil {
		return nil, err
	}
	return &cq{engine: c.engine, channel: c, capacity: entries}, nil
}

func (c *cq) Entries() int { return c.capacity }

func (c *cq) Arm() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closed {
		return net.ErrClosed
	}
	if c.channel != nil && !c.armed {
		c.armed, c.undriven = true, 0
		c.fresh.Store(true)
	}
	return nil
}

func (c *cq) Poll(into []provider.Completion) (int, error) {
	fresh := c.fresh.Load() && c.fresh.Swap(false)
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.undriven++; !fresh && !c.closed && (c.entries.Len() == 0 || c.undriven > maxUndriven) {
		c.undriven = 0
		c.mu.Unlock()
		c.engine.drive()
		c.mu.Lock()
	}
	switch {
	case c.closed:
		return 0, net.ErrClosed
	case c.overrun && c.entries.Len() == 0:
		return 0, errOverrun
	}
	n := min(len(into), c.entries.Len())
	c.take(into[:n])
	return n, nil
}

// take fills into with the oldest entries. A run of them from one queue frees its slots in one step.
func (c *cq) take(into []provider.Completion) {
	var frees int32
	for i := range into {
		e := c.entries.At(0)
		into[i] = e.Completion
		frees += e.frees
		if i == len(into)-1 || c.entries.At(1).slots != e.slots {
			e.slots.Add(-frees)
			frees = 0
		}
		c.entries.Drop()
	}
}

// push reports false once the CQ has overrun.
func (c *cq) push(e entry) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	if !c.overrun && c.entries.Len() == c.capacity {
		c.overrun = true
		c.engine.dev.raise(provider.AsyncEvent{Type: provider.AsyncCQError, CQ: c})
	}
	if c.overrun {
		e.slots.Add(-e.frees)
	} else {
		c.entries.Push(e)
	}
	if c.armed {
		c.armed = false
		c.channel.notify(c)
	}
	return !c.overrun
}

func (c *cq) Close() error {
	d := c.engine.dev
	if first, err := d.retire(&c.life, "QPs"); !first {
		return err
	}
	c.mu.Lock()
	c.closed = true
	c.take(make([]provider.Completion, c.entries.Len()))
	c.entries.Trim()
	c.mu.Unlock()
	d.retract(provider.AsyncEvent{CQ: c})
	if c.channel == nil {
		return d.polled.release()
	}
	c.channel.retract(c)
	d.unuse(&c.channel.life)
	return nil
}
