//go:build linux

package soft

import (
	"errors"
	"net"

	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/provider/fdqueue"
)

type eventChannel struct {
	dev    *device
	pump   *pump
	events *fdqueue.Queue[provider.Event]
	life   lifetime
}

func (d *device) NewEventChannel() (provider.EventChannel, error) {
	events, err := fdqueue.New[provider.Event]()
	if err != nil {
		return nil, err
	}
	p, err := d.pump.acquire()
	if err != nil {
		return nil, errors.Join(err, events.Close())
	}
	return &eventChannel{dev: d, pump: p, events: events}, nil
}

func (c *eventChannel) FD() int { return c.events.FD() }

func (c *eventChannel) Next() (provider.Event, bool, error) {
	c.dev.cm.Lock()
	defer c.dev.cm.Unlock()
	event, ok, err := c.events.Next()
	if !ok {
		return event, false, err
	}
	subject := chargedTo(event)
	subject.unfetched.Add(-1)
	if child, _ := event.ID.(*id); child != subject {
		// A request joins a channel only now, so it follows a listener that migrates.
		child.channel, err = c, c.dev.use(&c.life)
	}
	if subject.listener != nil {
		subject.listener.throttle()
	}
	return event, true, err
}

// chargedTo returns the id whose closing or migration takes the event along.
func chargedTo(event provider.Event) *id {
	subject, ok := event.Listener.(*id)
	if !ok {
		subject, _ = event.ID.(*id)
	}
	return subject
}

func (c *eventChannel) Close() error {
	if first, err := c.dev.retire(&c.life, "ids"); !first {
		return err
	}
	return errors.Join(c.events.Close(), c.dev.pump.release())
}

// report queues an event about i, or about the request that the event names.
func (i *id) report(event provider.Event) {
	if event.ID == nil {
		event.ID = i
	}
	i.mu.Lock()
	defer i.mu.Unlock()
	if !i.closed {
		i.unfetched.Add(1)
		i.channel.events.Push(event)
	}
}

// withdraw takes i's unfetched events off its channel.
func (i *id) withdraw() []provider.Event {
	if i.unfetched.Load() == 0 {
		return nil
	}
	return i.channel.events.Extract(func(event provider.Event) bool { return chargedTo(event) == i })
}

func (i *id) Migrate(to provider.EventChannel) error {
	return i.locked(func() error {
		target, ok := to.(*eventChannel)
		if !ok || target.dev != i.dev {
			return invalid("the channel is another provider's")
		}
		if err := i.dev.use(&target.life); err != nil {
			return err
		}
		i.mu.Lock()
		defer i.mu.Unlock()
		for _, event := range i.withdraw() {
			target.events.Push(event)
		}
		i.dev.unuse(&i.channel.life)
		i.channel = target
		return nil
	})
}

// locked runs one of an open id's methods.
func (i *id) locked(method func() error) error {
	i.dev.cm.Lock()
	defer i.dev.cm.Unlock()
	if i.closed {
		return net.ErrClosed
	}
	return method()
}
