//go:build linux

package cm

import (
	"errors"

	"github.com/rdmaloop/rdmaloop/internal/errs"
	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/provider/fdqueue"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/base"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/engine"
)

// eventChannel implements provider.EventChannel.
type eventChannel struct {
	manager *Manager
	pump    *engine.Pump
	events  *fdqueue.Queue[provider.Event]
	life    base.Lifetime
}

// NewEventChannel opens a channel. The provider's background goroutine, the pump, runs until the
// channel is closed.
func (m *Manager) NewEventChannel() (provider.EventChannel, error) {
	events, err := fdqueue.New[provider.Event]()
	if err != nil {
		return nil, err
	}
	pump, err := m.base.Engines.AcquirePump()
	if err != nil {
		return nil, errors.Join(err, events.Close())
	}
	return &eventChannel{manager: m, pump: pump, events: events}, nil
}

func (c *eventChannel) FD() int { return c.events.FD() }

func (c *eventChannel) Next() (provider.Event, bool, error) {
	c.manager.mu.Lock()
	defer c.manager.mu.Unlock()
	event, ok, err := c.events.Next()
	if !ok {
		return event, false, err
	}
	owner := ownerOf(event)
	owner.unfetched.Add(-1)
	if request, _ := event.ID.(*id); request != owner {
		// A request's id gets its channel only now, so that it follows a listener that migrates.
		request.channel = c
		err = c.manager.base.Retain(&c.life)
	}
	// The listener may have paused because too many of its requests were unfetched.
	if owner.listener != nil {
		owner.listener.throttle()
	}
	return event, true, err
}

func (c *eventChannel) Close() error {
	dev := c.manager.base
	if first, err := dev.Retire(&c.life, "ids"); !first {
		return err
	}
	return errors.Join(c.events.Close(), dev.Engines.ReleasePump())
}

// ownerOf returns the id that an unfetched event follows when that id closes or migrates. That is
// the listener for a connect request, and otherwise the id that the event is about.
func ownerOf(event provider.Event) *id {
	if listener, ok := event.Listener.(*id); ok {
		return listener
	}
	subject, _ := event.ID.(*id)
	return subject
}

// report queues an event about i, or about the request that the event names. It does not need the
// manager's lock.
func (i *id) report(event provider.Event) {
	if event.ID == nil {
		event.ID = i
	}
	i.mu.Lock()
	defer i.mu.Unlock()
	switch {
	case i.closed:
	case i.catching && i.unfetched.Load() == 0:
		i.catching = false
		i.caught = new(event)
	default:
		i.catching = false
		i.unfetched.Add(1)
		i.channel.events.Push(event)
	}
}

func (i *id) CatchEvent() {
	i.mu.Lock()
	defer i.mu.Unlock()
	i.catching = true
}

func (i *id) CaughtEvent() *provider.Event {
	i.mu.Lock()
	defer i.mu.Unlock()
	event := i.caught
	i.catching = false
	i.caught = nil
	return event
}

// takeUnfetched removes i's events from its channel, and returns them. The caller holds i.mu as
// well as the manager's lock.
func (i *id) takeUnfetched() []provider.Event {
	if i.unfetched.Load() == 0 {
		return nil
	}
	return i.channel.events.Extract(func(event provider.Event) bool { return ownerOf(event) == i })
}

func (i *id) Migrate(to provider.EventChannel) error {
	return i.whileOpen(func() error {
		target, ok := to.(*eventChannel)
		if !ok || target.manager != i.manager {
			return errs.Invalid("the channel is another provider's")
		}
		if err := i.manager.base.Retain(&target.life); err != nil {
			return err
		}
		i.mu.Lock()
		defer i.mu.Unlock()
		for _, event := range i.takeUnfetched() {
			target.events.Push(event)
		}
		i.manager.base.Release(&i.channel.life)
		i.channel = target
		return nil
	})
}
