//go:build linux

package base

import (
	"errors"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"github.com/rdmaloop/rdmaloop/internal/fifo"
	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/engine"
	"github.com/rdmaloop/rdmaloop/internal/sys"
)

// compChannel implements provider.CompChannel and provider.EventHolder. Its descriptor is the epoll
// set of its engine, which watches the QPs' sockets. So a socket that becomes ready wakes the
// channel's owner directly.
type compChannel struct {
	engine *engine.Engine
	life   Lifetime

	// mu guards the fields from events to holds.
	mu sync.Mutex
	// events lists the armed CQs that have gained an entry.
	events fifo.Queue[*cq]
	// signal makes the descriptor readable while events wait, and raised is its state.
	signal sys.EventFD
	raised bool
	closed bool
	// holds counts the unreleased calls of HoldEvents, and the calls of Next that are driving the
	// engine. Those callers are sure to look for new events, so no signal is raised while holds is
	// above zero. It may be read, and raised, without mu.
	holds atomic.Int32

	// armedCQs counts the channel's CQs that are armed.
	armedCQs atomic.Int32
	// hasWake is set once Wait has added its eventfd to the engine. Only Wait touches it.
	hasWake bool

	dev *Device
}

// NewCompChannel makes a completion channel, with an engine of its own.
func (d *Device) NewCompChannel() (provider.CompChannel, error) {
	signal, err := sys.NewEventFD()
	if err != nil {
		return nil, err
	}
	e, err := d.Engines.NewEngine()
	if err != nil {
		return nil, errors.Join(err, signal.Close())
	}
	if err := e.AddSignal(signal); err != nil {
		return nil, errors.Join(err, signal.Close(), e.Close())
	}
	return &compChannel{engine: e, signal: signal, dev: d}, nil
}

func (c *compChannel) FD() int { return c.engine.FD() }

// Next returns the oldest event. If none waits, it first has the engine read the sockets, which may
// raise one.
func (c *compChannel) Next() (provider.CQ, bool, error) {
	defer c.prepareForSleep()
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.events.Len() == 0 && !c.closed {
		c.holds.Add(1)
		c.mu.Unlock()
		c.engine.Drive(engine.Woken)
		c.mu.Lock()
		c.holds.Add(-1)
	}
	if c.closed {
		return nil, false, net.ErrClosed
	}
	if c.events.Len() == 0 {
		return nil, false, nil
	}
	queue := c.events.Pop()
	queue.skipDrive.Store(true)
	c.updateSignalLocked()
	return queue, true, nil
}

func (c *compChannel) HoldEvents() { c.holds.Add(1) }

func (c *compChannel) ReleaseEvents() (waiting bool) {
	c.mu.Lock()
	c.holds.Add(-1)
	waiting = c.events.Len() > 0
	c.mu.Unlock()
	c.prepareForSleep()
	return waiting
}

func (c *compChannel) InMemory() bool { return c.engine.InMemory() }

func (c *compChannel) Progress() uint32 { return c.engine.Progress() }

func (c *compChannel) Wait(wake int, limit time.Duration) error {
	if !c.hasWake {
		if err := c.engine.AddSignal(sys.EventFD(wake)); err != nil {
			return err
		}
		c.hasWake = true
	}
	c.engine.Wait(limit)
	return nil
}

// prepareForSleep makes the descriptor announce whatever shared rings bring for an armed CQ. Each
// call ends with it if the owner may sleep next. It does nothing for a nil channel. The caller must
// hold no lock.
func (c *compChannel) prepareForSleep() {
	if c != nil && c.armedCQs.Load() > 0 && c.holds.Load() == 0 {
		c.engine.RestAwaited()
	}
}

// notify adds an event for queue.
func (c *compChannel) notify(queue *cq) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.events.Push(queue)
	if c.holds.Load() == 0 {
		c.updateSignalLocked()
	}
}

// retract drops the unread events for queue.
func (c *compChannel) retract(queue *cq) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.events.DeleteFunc(func(event **cq) bool { return *event == queue })
	c.updateSignalLocked()
}

func (c *compChannel) updateSignalLocked() {
	waiting := c.events.Len() > 0
	switch {
	case waiting && !c.raised:
		c.signal.Raise()
	case !waiting && c.raised:
		c.signal.Clear()
	}
	c.raised = waiting
}

func (c *compChannel) Close() error {
	if first, err := c.dev.Retire(&c.life, "CQs"); !first {
		return err
	}
	c.mu.Lock()
	c.closed = true
	c.mu.Unlock()
	return errors.Join(c.engine.Close(), c.signal.Close())
}
